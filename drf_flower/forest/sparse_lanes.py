"""Lanes in which nearly all rows have the code of 0, with a list of the other rows.

Trees on such lanes split off a few rows at a time, so most of their nodes are large. A node's
histogram then follows from the short list and the node's totals, without a pass over its rows.
The grower takes the lists as an argument that is None unless the table was sparse.
"""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined
from drf_flower.forest.binning import Bins
from drf_flower.forest.sparse import starts_of
from drf_flower.limits import MAX_ROWS

_LISTED_SHARE = 0.25  # of a lane's rows at most; a longer list would serve only the top nodes
_BLOCK_CELLS = 2**20


class SparseLanes(NamedTuple):
    """The lists of all lanes, end to end."""

    usual: Array  # by lane: the code of 0
    sizes: Array  # by lane: the length of its list, or MAX_ROWS if it has none
    starts: Array
    rows: Array
    codes: Array  # beside `rows`
    # One thread's memory. By row: its position in the current node, or any number if it has none.
    places: Array


def list_lanes(bins: Bins, codes: Array) -> SparseLanes:
    """The lists for a table's `codes` under its `bins`. Each thread must add its own `places`."""
    usual, n_rows = (bins.edges < 0).sum(axis=1).astype(np.uint8), codes.shape[1]
    sizes, rows, listed_codes, step = [], [], [], max(1, _BLOCK_CELLS // n_rows)
    for first in range(0, len(codes), step):
        block = codes[first : first + step]
        cells = np.flatnonzero(block != usual[first : first + step, None])
        counts = np.bincount(cells // n_rows, minlength=len(block))
        is_listed = counts <= _LISTED_SHARE * n_rows
        cells = cells[np.repeat(is_listed, counts)]
        sizes.append(np.where(is_listed, counts, MAX_ROWS))
        rows.append((cells % n_rows).astype(np.uint32))
        listed_codes.append(block.ravel()[cells])
    all_sizes = np.concatenate(sizes)
    starts = starts_of(np.where(all_sizes < MAX_ROWS, all_sizes, 0))
    lists = np.concatenate(rows), np.concatenate(listed_codes)
    return SparseLanes(usual, all_sizes, starts, *lists, np.empty(0, np.uint32))


@inlined
def list_pays(lanes: SparseLanes, lane: int, n_cells: int, n_rows: int) -> bool:
    """Whether the list of `lane` and a histogram of `n_cells` beat a pass over `n_rows` rows."""
    return bool(lanes.sizes[lane] + n_cells // 2 < n_rows)
