"""Telling when a cached kernel is out of date, by following the names that its code uses."""

import inspect
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import numba
import numpy as np

# This package holds the compiler's options and the machine operations, which any kernel may use.
_COMPILER_SOURCE = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _ingredients(value: Any, seen: set[Any]) -> Iterator[bytes]:
    """What a kernel that uses `value` has compiled into it."""
    function = getattr(value, "py_func", None)
    if function is not None and function not in seen:
        seen.add(function)
        # Bytecode and not source, since the file may have changed since it was imported.
        names, scope = list[str](), function.__globals__
        for code in _code_within(function.__code__):
            literals = [item for item in code.co_consts if not isinstance(item, CodeType)]
            yield code.co_code + repr((literals, code.co_names)).encode()
            names += code.co_names
        used = [scope[name] for name in names if name in scope]
        modules = [vars(module) for module in used if inspect.ismodule(module)]
        used += [module[name] for module in modules for name in names if name in module]
        for item in (*used, *function.__annotations__.values(), function.__defaults__):
            yield from _ingredients(item, seen)
    elif isinstance(value, type) and hasattr(value, "_fields"):  # a named tuple's class
        yield repr(value._fields).encode()
        yield from _ingredients(tuple(value.__annotations__.values()), seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _ingredients(item, seen)
    elif isinstance(value, int | float | str | np.generic):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray):
        yield value.tobytes()


def fingerprint(dispatcher: Any) -> int:
    """A checksum of all that shapes the machine code of the kernel `dispatcher`.

    numba's cache watches only the kernel's own file. It would miss a change in a function, a
    constant or a named tuple from another file, and it ignores whether bounds are checked.
    """
    checksum = zlib.crc32(_COMPILER_SOURCE, bool(numba.config.BOUNDSCHECK))
    for ingredient in _ingredients(dispatcher, set()):
        checksum = zlib.crc32(ingredient, checksum)
    return checksum
