"""A SciPy sparse matrix as a table that is only ever dense a block at a time."""

from functools import cached_property
from typing import Any

from numpy.typing import NDArray


class SparseTable:
    """`table[rows]` and `table[:, columns]` are arrays. An absent cell is 0, and not missing."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix
        self.shape: tuple[int, int] = matrix.shape
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def _by_row(self) -> Any:
        return self._matrix.tocsr()

    @cached_property
    def _by_column(self) -> Any:
        return self._matrix.tocsc()

    def __getitem__(self, index: Any) -> NDArray[Any]:
        matrix = self._by_column if isinstance(index, tuple) else self._by_row
        block: NDArray[Any] = matrix[index].toarray()
        return block
