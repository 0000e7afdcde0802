"""Kernels as plain Python, for a debugger: what `NUMBA_DISABLE_JIT=1` runs.

numba computes in 64 bits whatever an array's type, and wraps a result when it stores it. NumPy's
scalars do neither: twice a uint8 of 200 is 144. So a kernel gets its arrays as views that behave
as numba's do, and one source gives the same result both ways.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


class _WideningArray(np.ndarray[Any, Any]):
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(item, np.integer) and item.itemsize < 8:
            return int(item)
        return np.float64(item) if isinstance(item, np.floating) else item

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, np.asarray(value).astype(self.dtype))


def _map_items(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to a value, or to everything within tuples, named or not."""
    if not isinstance(value, tuple):
        return change(value)
    return getattr(value, "_make", tuple)(_map_items(change, item) for item in value)


def _as_argument(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.view(np.recarray if value.dtype.names else _WideningArray)


def _as_result(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def interpret(function: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel `function`, run by Python with numba's arithmetic."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return _map_items(_as_result, function(*_map_items(_as_argument, arguments)))

    return run
