"""Bin edges from the survey's pooled counts, which every site works out alike."""

import math

import numpy as np

from drf_flower.compiled import Array, kernel
from drf_flower.forest.binning import place_edges

_MOST_DIGITS = 15  # a float holds no more


@kernel
def _group_cells(
    sizes: Array, may_start: Array, should_start: Array, floor: int, starts: Array
) -> int:
    """Fill `starts` so that the cells of each group hold `floor` rows. Returns their number."""
    n_groups, n_rows = 0, 0
    for cell in range(len(sizes)):
        if should_start[cell] and may_start[cell] and n_rows < floor and n_groups > 1:
            n_groups, n_rows = n_groups - 1, floor  # the group before takes what is left over
        if cell == 0 or (n_rows >= floor and may_start[cell]):
            starts[n_groups], n_rows = cell, 0
            n_groups += 1
        n_rows += sizes[cell]
    return n_groups - (n_groups > 1 and n_rows < floor)


def _natural_breaks(lows: Array, highs: Array, counts: Array, floor: int) -> Array:
    """A mask of the cells after a wide gap, or at an end of `floor` people of rare classes."""
    breaks = np.append(False, lows[1:] / 2 - highs[:-1] / 2 > (highs[-1] / 2 - lows[0] / 2) / 20)
    only_rare = counts[:, 0] == 0
    runs = np.flatnonzero(np.diff(only_rare, prepend=~only_rare[0]))
    is_long = only_rare[runs] & (np.add.reduceat(counts.sum(axis=1), runs) >= floor)
    breaks[runs[is_long | np.append(False, is_long[:-1])]] = True
    return breaks


def roundest(below: Array, above: Array) -> Array:
    """The number with the fewest decimal digits between each of `below` and `above`.

    If there is none it is `below`, which is then a point of the survey's public grid.
    """
    edges, open_gaps = below.copy(), np.flatnonzero(np.nextafter(below, np.inf) < above)
    largest = np.maximum(abs(below), abs(above))[open_gaps].clip(1e-280, 1e280)
    # Python's own powers of ten, so that every machine gets the same bits.
    exponents = np.floor(np.frexp(largest)[1] * math.log10(2)).astype(int) + 1
    for _ in range(_MOST_DIGITS + 1):
        if not len(open_gaps):
            break
        powers, inverse = np.unique(exponents, return_inverse=True)
        scale = np.array([float(10 ** abs(power)) for power in powers.tolist()])[inverse]
        up, down = np.where(exponents > 0, scale, 1), np.where(exponents > 0, 1, scale)
        low, high = below[open_gaps], above[open_gaps]
        in_units = (low / 2 + high / 2) / up * down
        whole, half = (np.rint(in_units * parts) / parts * up / down for parts in (1, 2))
        tried = np.where((low < whole) & (whole < high), whole, half)
        fits = (low < tried) & (tried < high)
        edges[open_gaps[fits]] = tried[fits]
        open_gaps, exponents = open_gaps[~fits], exponents[~fits] - 1
    return edges


def place_round_edges(
    lows: Array, highs: Array, counts: Array, floor: int, max_bins: int | None, edges: Array
) -> None:
    """Put one feature's edges between its cells: under a floor round ones, with it between them.

    Args:
        lows: Each cell's least value.
        highs: Each cell's greatest.
        counts: The people, as cells × channels.
        floor: The run's.
        max_bins: The most bins, if the lanes are not to be filled.
        edges: The feature's lanes of Bins.edges, to fill.
    """
    if len(lows) < 2:
        return
    if floor == 1:
        place_edges(lows, highs, counts, edges, max_bins)
        return
    # An edge just under a cell of one value would spell that value out.
    may_start = (lows < highs) | (np.nextafter(np.roll(highs, 1), np.inf) < lows)
    starts = np.empty(len(lows), np.int64)
    sizes, breaks = counts.sum(axis=1, dtype=np.int64), _natural_breaks(lows, highs, counts, floor)
    starts = starts[: _group_cells(sizes, may_start, breaks, floor, starts)]
    lows, highs = lows[starts], highs[np.append(starts[1:], len(highs)) - 1]
    place_edges(lows, highs, np.add.reduceat(counts, starts), edges, max_bins)
    placed = edges < np.inf
    gaps = np.searchsorted(highs, edges[placed], "right") - 1
    edges[placed] = roundest(highs[gaps], lows[gaps + 1])
