"""Features of many lanes, such as a column of postcodes, with one 16-bit code for each row.

Searched lane by lane, such a feature takes a pass over a node's rows for each lane. With its *wide*
codes, one histogram serves all lanes. The grower takes them as an argument that is None unless the
table has such a feature. A cut that they find is then named by its lane, like any other.
"""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined
from drf_flower.forest.binning import EDGES_PER_LANE, Bins
from drf_flower.forest.splitter import LAST_BIN, MISSING, Node

_FEWEST_LANES = 3  # two passes cost little more than the larger histogram
_MOST_CELLS = 2**17  # of a histogram: 1 MiB, which stays in the cache


class WideCodes(NamedTuple):
    """The codes of those features that have wide ones."""

    places: Array  # by feature: its row in the arrays below, or -1
    n_bins: Array  # which is also the code of a missing value
    codes: Array


def widen(bins: Bins, codes: Array, width: int) -> WideCodes | None:
    """The wide codes for a table's `codes` under its `bins`, if a node has `width` channels."""
    n_edges = bins.n_edges
    is_wide = (n_edges > (_FEWEST_LANES - 1) * EDGES_PER_LANE) & (n_edges * width <= _MOST_CELLS)
    if not is_wide.any():
        return None
    n_bins = n_edges[is_wide] + 1
    wide = np.empty((len(n_bins), codes.shape[1]), np.uint16)
    for at, feature in enumerate(np.flatnonzero(is_wide)):
        # Each lane counts its own edges below a value, so their sum counts all.
        lanes = codes[bins.lane_start[feature] : bins.lane_start[feature + 1]]
        lanes.sum(axis=0, dtype=np.uint16, out=wide[at])
        wide[at, lanes[0] == MISSING] = n_bins[at]
    return WideCodes(np.where(is_wide, is_wide.cumsum() - 1, -1), n_bins, wide)


@inlined
def wide_pays(wide: WideCodes, feature: int, node: Node) -> bool:
    """Whether `feature` has `wide` codes, and their histogram beats its lanes in this `node`."""
    return bool(wide.places[feature] >= 0 and 4 * node.n_channels < node.n_rows + 8)


@inlined
def cut_in_lane(below: int, above: int, missing: int) -> tuple[int, int, int]:
    """Which of its feature's lanes has the cut between the wide bins `below` and `above`.

    Also returns those bins' codes in that lane. `missing` is the wide code of a missing value.
    """
    if above == missing:
        return 0, LAST_BIN, MISSING
    lane = below // EDGES_PER_LANE
    return lane, below - lane * EDGES_PER_LANE, min(above - lane * EDGES_PER_LANE, LAST_BIN)
