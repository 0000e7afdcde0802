"""The survey: pooled counts of each column's values, from sealed sums, at any scale.

All floats lie on one line of 64-bit keys. The first round counts the rows in the cells of a public
grid, about one for each power of two. Each later round splits the cells that hold many pooled rows,
or rows of a rare class, into equal parts. Values such as 1e12 + 0…199 would stay in one part for
many rounds, so a crowded cell also gets its mean. A part that holds that mean and many of the rows
is then split into parts that widen with their distance from it.

Only pooled counts steer this, so any partition of the same rows gives the same cells.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
import numpy as np

from drf_flower.compiled import Array, flat, kernel, unsigned
from drf_flower.federation.fixed_point import count_type
from drf_flower.forest.sparse import stretches
from drf_flower.packet import Floats, Ints

ROUNDS = 4
_LARGEST_KEY = (0x7FF << 52) - 1  # that of the largest finite float
_EXPONENTS = np.union1d(np.arange(32, 2047, 32), np.arange(1023 - 16, 1023 + 48))
_MOST_PARTS = 2**21  # over all columns, in one round
_LEAST_PARTS_BITS = 3
_CROWDED_SHARE = 1 / 16
_LOW_BITS = 28  # an offset in a cell is summed in two halves, so that neither overflows
# Eight distances in each doubling, as (multiple, shift), from the farthest below to that above.
_RUNGS = [(m, 0) for m in range(8)] + [(m, shift) for shift in range(56) for m in range(8, 16)]
_MULTIPLES, _SHIFTS = np.array([(-m - 1, shift) for m, shift in reversed(_RUNGS)] + _RUNGS).T


def _keys(values: Array) -> Array:
    bits = np.abs(values).view(np.int64)
    return np.where(values < 0, -bits, bits)


def _values(keys: Array) -> Array:
    return np.asarray(np.copysign(np.abs(keys).view(np.float64), keys))


class Parts(NamedTuple):
    """The cells that one round counts, sorted by column and value."""

    columns: Array
    lows: Array
    highs: Array
    cells: Array  # the cell that each is a part of
    means: Array  # the number of the mean that its rows add to, or -1
    origins: Array  # by mean: the first key of its cell


@kernel
def _count_parts(
    matrix: tuple[Array, int, int],
    rows: Array,
    channels: Array,
    part_start: Array,
    parts: Parts,
    counts: Array,
    offsets: Array,
) -> None:
    """Add the `rows` of a `flat` matrix, whose column c has the parts from part_start[c] on."""
    cells, row_stride, column_stride = matrix
    for column in range(len(part_start) - 1):
        first, n_parts = part_start[column], part_start[column + 1] - part_start[column]
        for row in rows if n_parts else rows[:0]:
            value = np.float64(cells[unsigned(row * row_stride + column * column_stride)])
            at, size = first, n_parts
            while size > 1:
                half = size >> 1
                at += half * (parts.highs[unsigned(at + half - 1)] < value)
                size -= half
            if parts.lows[unsigned(at)] <= value <= parts.highs[unsigned(at)]:
                counts[unsigned(at), unsigned(channels[row])] += 1
                mean = parts.means[unsigned(at)]
                if mean >= 0:
                    bits = np.float64(abs(value)).view(np.int64)
                    offset = (-bits if value < 0 else bits) - parts.origins[mean]
                    offsets[mean, 0] += offset >> _LOW_BITS
                    offsets[mean, 1] += offset & (2**_LOW_BITS - 1)


class ValueCells(msgspec.Struct, frozen=True, eq=False, dict=True):
    """The occupied cells so far, sorted by column and value.

    Args:
        total_rows: A bound on any count.
        floor: A cell of fewer rows is not split.
        resolution: About how many cells a column should have.
        n_rounds: How many rounds found them.
        columns: Each cell's.
        lows: Its least possible value.
        highs: Its greatest.
        centres: A value to look near, or NaN.
        counts: Cells × channels, flattened. Channel 0 has all rows that are of no rare class.
        n_channels: How many the next round counts.
    """

    total_rows: int
    floor: int
    resolution: int
    n_rounds: int
    columns: Ints
    lows: Floats
    highs: Floats
    centres: Floats
    counts: Ints
    n_channels: int = 1

    @classmethod
    def unknown(cls, columns: Array, total_rows: int, floor: int, n_bins: int) -> Self:
        """One cell for each of `columns`, which are to get `n_bins` bins; the rest as above."""
        resolution = max(256, min(4 * n_bins, _MOST_PARTS // max(len(columns), 1)))
        highs = _values(np.full(len(columns), _LARGEST_KEY))
        nowhere, zeros = np.full(len(columns), np.nan), np.zeros(len(columns), np.int32)
        return cls(total_rows, floor, resolution, 0, columns, -highs, highs, nowhere, zeros)

    @cached_property
    def by_channel(self) -> Array:
        """The counts, as cells × channels."""
        return self.counts.reshape(len(self.columns), -1 if len(self.columns) else 1)

    @cached_property
    def sizes(self) -> Array:
        """The rows in each cell."""
        return np.asarray(np.einsum("ck->c", self.by_channel, dtype=np.int64))

    def of_column(self, column: int) -> tuple[Array, Array, Array]:
        """The least and the greatest value of each cell of `column`, and its counts by channel."""
        cells = slice(*np.searchsorted(self.columns, np.array([column, column + 1], np.int32)))
        return self.lows[cells], self.highs[cells], self.by_channel[cells]

    def _shares(self) -> Array:
        """Each cell's share of its column's rows, or of a rare channel's if that is larger."""
        shares = np.zeros(len(self.columns))
        for counts in self.by_channel.T:
            totals = np.bincount(self.columns, counts)[self.columns]
            shares = np.maximum(shares, counts / np.maximum(totals, 1))
        # The first round cannot tell rare rows, and they may lie in any of its cells.
        return np.maximum(shares, 1 / 64) if self.by_channel.shape[1] < self.n_channels else shares

    def _part_ends(self, firsts: Array, lasts: Array) -> tuple[Array, Array]:
        """The cells to split, repeated, and the last key of each of their parts, ascending."""
        if not self.n_rounds:
            rising = _EXPONENTS << 52
            grid = np.concatenate([-rising[::-1], [-1, 0], rising, [_LARGEST_KEY]])
            return np.repeat(np.arange(len(firsts)), len(grid)), np.tile(grid, len(firsts))
        wanted = self._shares() * self.resolution
        split = (wanted >= 2) & (self.sizes >= max(2, self.floor)) & (firsts < lasts)
        split |= self.by_channel.shape[1] < self.n_channels
        even = np.flatnonzero(split & np.isnan(self.centres))
        bits = np.frexp(np.minimum(wanted, 4 * self.sizes)[even])[1].clip(_LEAST_PARTS_BITS)
        shifts = np.maximum(np.frexp((lasts - firsts)[even].astype(np.float64))[1] - bits, 0)
        lowest = -(-firsts[even] >> shifts)
        n_ends = ((lasts[even] - 1) >> shifts) - lowest + 1
        ends = [stretches(lowest, n_ends) << np.repeat(shifts, n_ends)]
        cells = [np.repeat(even, n_ends)]

        near = np.flatnonzero(split & ~np.isnan(self.centres))
        ladders = (_keys(self.centres[near, None]) >> _SHIFTS) + _MULTIPLES << _SHIFTS
        ladders.sort()
        inside = (firsts[near, None] <= ladders) & (ladders < lasts[near, None])
        ends.append(ladders[inside])
        cells.append(np.repeat(near, inside.sum(axis=1)))

        # A cell ends on a round number. As a part of its own, a whole number needs no more rounds.
        ends += [lasts[split] - 1, lasts[split]]
        cells += [np.flatnonzero(split)] * 2
        order = np.argsort(np.concatenate(cells), kind="stable")
        return np.concatenate(cells)[order], np.concatenate(ends)[order]

    @cached_property
    def parts(self) -> Parts:
        """What the next round counts."""
        cell_firsts = _keys(self.lows)
        cells, lasts = self._part_ends(cell_firsts, _keys(self.highs))
        firsts = np.where(np.diff(cells, prepend=-1), cell_firsts[cells], np.roll(lasts, 1) + 1)
        kept = np.flatnonzero(firsts <= lasts)
        cells, firsts, lasts = cells[kept], firsts[kept], lasts[kept]
        crowded = self.sizes >= max(2 * self.floor, _CROWDED_SHARE * self.sizes.max(initial=0))
        crowded &= np.bincount(cells, minlength=len(crowded)) > 2**_LEAST_PARTS_BITS // 2
        crowded &= 0 < self.n_rounds < ROUNDS - 1
        means = np.where(crowded, np.cumsum(crowded) - 1, -1)[cells]
        ends = _values(firsts), _values(lasts)
        return Parts(self.columns[cells], *ends, cells, means, cell_firsts[crowded])

    def count(self, pieces: Iterable[tuple[Array, int, Array, Array]]) -> list[Array]:
        """A site's part of the next round's sum.

        Each of the `pieces` is a matrix, the column that it starts at, the numbers of its rows to
        count, and each row's channel.
        """
        parts = self.parts
        counts = np.zeros((len(parts.columns), self.n_channels), np.int32)
        offsets = np.zeros((len(parts.origins), 2), np.int64)
        for values, first_column, rows, channels in pieces:
            columns = first_column + np.arange(values.shape[1] + 1)
            part_start = np.searchsorted(parts.columns, columns.astype(np.int32))
            _count_parts(flat(values), rows, channels, part_start, parts, counts, offsets)
        return [counts.ravel().astype(count_type(self.total_rows)), offsets.ravel().view(np.uint64)]

    def refined(self, total: list[Array]) -> Self:
        """The cells that the `total` of all sites' counts shows."""
        parts, counts = self.parts, total[0].astype(np.int32).reshape(-1, self.n_channels)
        sizes = np.einsum("pk->p", counts)
        held = np.flatnonzero(sizes)
        centres = np.full(len(held), np.nan)
        heavy = (parts.means[held] >= 0) & (8 * sizes[held] >= self.sizes[parts.cells[held]])
        centres[heavy] = self._centres(held[heavy], total[1].view(np.int64).reshape(-1, 2))
        whole = np.flatnonzero(np.bincount(parts.cells, minlength=len(self.columns)) == 0)
        order = np.argsort(np.concatenate([whole, parts.cells[held]]), kind="stable")
        old_counts = self.by_channel[whole].reshape(len(whole), self.n_channels)
        return msgspec.structs.replace(
            self,
            n_rounds=self.n_rounds + 1,
            columns=np.concatenate([self.columns[whole], parts.columns[held]])[order],
            lows=np.concatenate([self.lows[whole], parts.lows[held]])[order],
            highs=np.concatenate([self.highs[whole], parts.highs[held]])[order],
            centres=np.concatenate([self.centres[whole], centres])[order],
            counts=np.concatenate([old_counts, counts[held]])[order].ravel(),
        )

    def _centres(self, heavy: Array, offsets: Array) -> Array:
        """For the `heavy` parts, their cell's mean if it is in or beside them, and else NaN."""
        parts = self.parts
        means, n_rows = parts.means[heavy], self.sizes[parts.cells[heavy]]
        high_half, rest = np.divmod(offsets[means, 0], n_rows)
        low_half = ((rest << _LOW_BITS) + offsets[means, 1]) // n_rows
        keys = parts.origins[means] + (high_half << _LOW_BITS) + low_half
        firsts, lasts = _keys(parts.lows[heavy]), _keys(parts.highs[heavy])
        nearest = keys.clip(firsts, lasts)
        return np.where(abs(keys - nearest) <= (lasts - firsts) // 64, _values(nearest), np.nan)
