"""A compiler for functions that only ever run as part of a kernel.

numba would optimize each of them and make machine code of it, and then do both again in every
caller up to the kernel. Leaving all that to the kernel takes seconds off the first fit.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _UnoptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is there to be linked into a caller's."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class InliningCompiler(Compiler):  # type: ignore[misc]
    """numba's own pipeline, ending in an _UnoptimizedLibrary."""

    def compile_extra(self, function: Any) -> Any:
        """Type and lower `function`."""
        codegen = self.state.targetctx.codegen()
        self.state.library = _UnoptimizedLibrary(codegen, function.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Callers look a function up by its entry point. Any builtin of its own serves as that key.
        entry_point = object().__sizeof__
        self.state.targetctx.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)
