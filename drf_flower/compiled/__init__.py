"""How kernels are compiled and cached, and the few machine operations that they share.

A kernel is a function that numba compiles and Python calls. An inlined function is one that only
kernels call. Both release the GIL and allocate nothing: the caller passes in every array, scratch
space included. They can therefore run without numba's reference counting, which would cost more
than a small node's whole split search. They check no index, so their callers must.

To debug one, set NUMBA_BOUNDSCHECK=1, or NUMBA_DISABLE_JIT=1 to run it as Python.
"""

import functools
import gc
import getpass
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock
from llvmlite import ir
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from numpy.typing import NDArray

from drf_flower.compiled.cache import KernelCache
from drf_flower.compiled.fingerprint import fingerprint
from drf_flower.compiled.interpreted import interpret

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# An unsigned index spares numba's test for negative ones, a third of some inner loops.
unsigned: Any = np.uint64
signed: Any = np.int64

KEYS_AT_ONCE = 32  # as int16, they fill one 512-bit register or two of 256 bits

_OPTIONS = {"_nrt": False, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes millions of objects, and would spend a tenth of its time going over them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def kernel(function: Function) -> Function:
    """Compile `function` when Python first calls it, and cache the machine code on disk."""
    if numba.config.DISABLE_JIT:
        return cast(Function, interpret(function))
    dispatcher = numba.njit(**_OPTIONS)(function)
    compile_or_load = dispatcher.compile

    @functools.cache
    def lock_file() -> Path | None:
        # This waits for the first call, because only then is all that the kernel uses defined.
        # numba names its files by __qualname__. Users who share a folder each get their own, since
        # one may be unable to read, lock or replace another's.
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        function.__qualname__ += f"_{fingerprint(dispatcher):x}_{user}"
        try:
            dispatcher._cache = KernelCache(function)  # as `enable_caching` does
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            return None
        # Without fcntl a lock is a file's mere presence, so each kind has its own files.
        name = f"{function.__name__}_{user}_{FileLock.__name__}.lock"
        return Path(dispatcher.stats.cache_path, name)

    def in_turn(signature: Any) -> Any:
        # Of many sites that start together, one compiles and the others load its result. numba's
        # lock comes first, as it does when one kernel calls another, or threads could deadlock.
        with (
            global_compiler_lock,
            FileLock(path) if (path := lock_file()) else nullcontext(),
            _without_garbage_collection(),
        ):
            return compile_or_load(signature)

    dispatcher.compile = in_turn
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile `function` into each kernel that calls it. Python cannot call it."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def inlined_early(function: Function) -> Function:
    """As `inlined`, for a `function` with one caller that holds much of a large kernel.

    numba optimizes an inlined function with all that it calls, and then again in each caller. This
    pastes its body into the caller first. For a small function that would take longer to compile.
    """
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


@functools.cache
def _announce() -> None:
    logging.getLogger("drf_flower").warning("drf-flower is compiling its kernels for first use.")


class _Announcer(event.Listener):  # type: ignore[misc]
    """Says once why the first call is slow."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("drf_flower"):
            _announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def flat(matrix: Array) -> tuple[Array, int, int]:
    """The cells of `matrix` and its row and column strides, so one kernel serves any layout."""
    n_rows, n_columns = matrix.shape
    if matrix.flags.c_contiguous or abs(matrix.strides[0]) > abs(matrix.strides[1]):
        cells, strides = matrix.ravel("C"), (n_columns, 1)
    else:
        cells, strides = matrix.ravel("F"), (1, n_rows)
    cells.flags.writeable = False
    return cells, *strides


@inlined
def random_bits(seed: int, counter: int) -> Any:
    """SplitMix64's output number `counter` for `seed`. Draws need no state, and no order."""
    bits = unsigned(seed) + unsigned(counter) * unsigned(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> unsigned(30))) * unsigned(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> unsigned(27))) * unsigned(0x94D049BB133111EB)
    return bits ^ (bits >> unsigned(31))


@inlined
def random_below(seed: int, counter: int, bound: int) -> Any:
    """A whole number from 0 to `bound` - 1: draw number `counter` for `seed`."""
    return signed(signed(random_bits(seed, counter) >> unsigned(11)) * 2.0**-53 * bound)


def _machine_operation(typer: Callable[..., Any]) -> Callable[[Function], Function]:
    """Replace a function by `typer`'s LLVM code. Its Python body serves when the JIT is off."""
    return lambda twin: twin if numba.config.DISABLE_JIT else intrinsic(typer)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _llvm_prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32, pointer = ir.IntType(32), cgutils.voidptr_t
        address = builder.bitcast(_address(context, builder, signature, arguments), pointer)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The flags say: for reading, keep in all levels of the cache, data and not code.
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return numba.void(array, numba.intp), generate


@_machine_operation(_llvm_prefetch)
def prefetch(array: Array, index: int) -> None:
    """Start loading `array[index]` into the processor's cache. It changes no result."""


def _llvm_count_below(_: Any, keys: Any, start: Any, key: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(16), KEYS_AT_ONCE)
        address = _address(context, builder, signature, arguments)
        loaded = builder.load(builder.bitcast(address, vector.as_pointer()), align=2)
        first = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        zeros = ir.VectorType(ir.IntType(32), KEYS_AT_ONCE)(None)
        below = builder.icmp_signed("<", loaded, builder.shuffle_vector(first, first, zeros))
        count = builder.ctpop(builder.bitcast(below, ir.IntType(KEYS_AT_ONCE)))
        return builder.zext(count, ir.IntType(64))

    return numba.int64(keys, numba.intp, numba.int16), generate


@_machine_operation(_llvm_count_below)
def count_below(keys: Array, start: int, key: int) -> int:
    """How many of KEYS_AT_ONCE int16 `keys` from `start` are below `key`: one vector compare."""
    return int(np.count_nonzero(keys[start : start + KEYS_AT_ONCE] < key))
