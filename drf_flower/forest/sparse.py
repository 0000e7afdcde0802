"""Runs of unequal length laid end to end in one array, and the sparse table made of them."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.packet import Floats, Ints


def starts_of(sizes: Array) -> Array:
    """Where each stretch of these `sizes` starts, and last where all end."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def stretches(starts: Array, sizes: Array) -> Array:
    """The indices of all stretches with these `starts` and `sizes`, one after another."""
    offsets = starts_of(sizes)
    return np.asarray(np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1]))


class SparseRows(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """A sparse table: each row's number of entries, and the entries' columns and values."""

    sizes: Ints
    columns: Ints
    values: Floats

    @classmethod
    def of(cls, dense: Array) -> Self:
        """The nonzero cells of the matrix `dense`."""
        rows, columns = dense.nonzero()
        sizes = np.bincount(rows, minlength=len(dense)).astype(np.int32)
        return cls(sizes, columns.astype(np.int32), dense[rows, columns].astype(np.float64))

    @classmethod
    def empty(cls, n_rows: int) -> Self:
        """A table of `n_rows` rows with no entries."""
        return cls(np.zeros(n_rows, np.int32), np.empty(0, np.int32), np.empty(0))

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        """The rows of all `tables`, in order."""
        return cls(*map(np.concatenate, zip(*map(msgspec.structs.astuple, tables), strict=True)))

    @property
    def row_of_entry(self) -> Array:
        """The row that each entry is in."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def dense(self, width: int) -> Array:
        """The table as a matrix of `width` columns."""
        table = np.zeros((len(self.sizes), width))
        table[self.row_of_entry, self.columns] = self.values
        return table

    def take(self, rows: Array) -> Self:
        """The table of these `rows`, in their order."""
        entries = stretches(starts_of(self.sizes)[rows], self.sizes[rows])
        return type(self)(self.sizes[rows], self.columns[entries], self.values[entries])

    def first_column(self) -> Self:
        """The table without its other columns."""
        kept = self.columns == 0
        sizes = np.diff(starts_of(kept)[starts_of(self.sizes)]).astype(np.int32)
        return type(self)(sizes, self.columns[kept], self.values[kept])

    def shares(self) -> Self:
        """Each row divided by its sum, in single precision."""
        rows = self.row_of_entry
        shares = self.values / np.bincount(rows, self.values)[rows]
        return replace(self, values=shares.astype(np.float32).astype(np.float64))

    def check(self, what: str, n_rows: int, width: int, least: float, most: float) -> None:
        """Raise ValueError unless this is `n_rows` × `width`, with values from `least` to `most`.

        `what` names the table in the message, in the plural.
        """
        fits = len(self.sizes) == n_rows and within(self.sizes, 0, width)
        fits = fits and self.sizes.sum(dtype=np.int64) == len(self.columns) == len(self.values)
        require(fits, f"the {what} have the wrong sizes")
        require(within(self.columns, 0, width - 1), f"the {what} name an unknown class or feature")
        require(within(self.values, least, most), f"the {what} hold NaN or a value out of range")
