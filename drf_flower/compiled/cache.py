"""numba's cache of machine code on disk, without the wait before its first load."""

from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without first importing all that numba could compile, SciPy's BLAS included.

    That would be a fifth of a small command's time. numba imports it anyway before it compiles.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """The machine code for the signature `sig` in this `target_context`, if it is cached."""
        rtsys.initialize(target_context)  # the symbols that machine code may refer to
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
