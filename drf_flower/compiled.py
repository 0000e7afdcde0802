"""How kernels are compiled and cached, and the few machine operations that they share.

Kernels allocate nothing. They can therefore run without numba's reference counting, which would
cost more than a small node's whole split search.
"""

import functools
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# An unsigned index spares numba's test for negative ones, a third of some inner loops.
unsigned: Any = np.uint64
signed: Any = np.int64

KEYS_AT_ONCE = 32

_OPTIONS = {"_nrt": False, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# numba notices changes only in a kernel's own file, not in those whose functions it inlines.
_SHARED_SOURCE = zlib.crc32(
    b"".join(
        Path(__file__).parent.joinpath(name).read_bytes()
        for name in ("compiled.py", "forest/splitter.py")
    )
)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk."""
    function.__qualname__ += f"_{_SHARED_SOURCE:x}"
    try:
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return cast(Function, numba.njit(**_OPTIONS)(function))
    compile_or_load = dispatcher.compile

    def in_turn(signature: Any) -> Any:
        # Of many sites that start together, one compiles and the others load its result.
        with FileLock(Path(dispatcher.stats.cache_path, f"{function.__name__}.lock")):
            return compile_or_load(signature)

    dispatcher.compile = in_turn
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a function that only kernels call."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


@functools.cache
def _announce() -> None:
    logging.getLogger("drf_flower").warning("drf-flower is compiling its kernels for first use.")


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("drf_flower"):
            _announce()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def flat(matrix: Array) -> tuple[Array, int, int]:
    """A matrix's cells with its row and column strides, so that one kernel serves any layout."""
    n_rows, n_columns = matrix.shape
    if matrix.flags.c_contiguous or abs(matrix.strides[0]) > abs(matrix.strides[1]):
        cells, strides = matrix.ravel("C"), (n_columns, 1)
    else:
        cells, strides = matrix.ravel("F"), (1, n_rows)
    cells.flags.writeable = False
    return cells, *strides


@inlined
def random_bits(seed: int, counter: int) -> Any:
    """SplitMix64's output number `counter`."""
    bits = unsigned(seed) + unsigned(counter) * unsigned(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> unsigned(30))) * unsigned(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> unsigned(27))) * unsigned(0x94D049BB133111EB)
    return bits ^ (bits >> unsigned(31))


@inlined
def random_below(seed: int, counter: int, bound: int) -> Any:
    return signed(signed(random_bits(seed, counter) >> unsigned(11)) * 2.0**-53 * bound)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading array[index] into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32, pointer = ir.IntType(32), cgutils.voidptr_t
        address = builder.bitcast(_address(context, builder, signature, arguments), pointer)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return numba.void(array, numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def count_below(_: Any, keys: Any, start: Any, key: Any) -> Any:
    """How many of KEYS_AT_ONCE int16 keys from `start` are below `key`, as one vector compare."""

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
