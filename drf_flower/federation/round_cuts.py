"""Where a guarded site may cut a column: at round values, with enough people between them.

A cut midway between two rows gives away their sum, and a run of such cuts gives the rows. Here the
cuts come from one decimal grid that no row moves. Its cells are divided from coarse to fine (1000,
500, 100, 50 and so on), and only while they hold twice the floor.
"""

import bisect
import math

import numpy as np

from drf_flower.compiled import Array

_MOST_DECIMALS = 3  # values with more are continuous, and all but never lie on a cut
_MOST_LEVELS = 60  # thirty powers of ten
_FINEST_CELL = 1e11  # a cut with more digits would be lost in rounding
_CUTS_PER_CELL = 3  # about what dividing a cell yields, since it has two parts or five


def _last_digit(values: Array) -> float:
    """The unit of the last decimal in which `values` are written, or 0 if they are continuous."""
    single = np.abs(values).max() < 1e38 and (values.astype(np.float32) == values).all()
    for decimals in range(_MOST_DECIMALS + 1):
        scaled = values * 10.0**decimals
        if np.allclose(scaled, np.rint(scaled), rtol=1e-7 if single else 1e-13, atol=0):
            return 10.0**-decimals
    return 0.0


def round_cuts(values: Array, floor: int, most: int) -> Array:
    """Up to `most` rising cuts, with `floor` or more of `values` between any two and at each end.

    `values` has one value for each person. Where they are written to a few decimals, a cut lies
    half a last digit above its round value, so that it equals none of them.
    """
    ordered = np.sort(values[~np.isnan(values)]).astype(np.float64)
    distinct = np.unique(ordered[np.abs(ordered) < 1e300])
    if len(ordered) < 2 * floor or len(distinct) < 2:
        return np.empty(0)
    unit = _last_digit(distinct)
    crowded = max(2 * floor, _CUTS_PER_CELL * len(ordered) // most * (len(distinct) > most))
    # No cut can lie beyond the `floor` largest values, so the grid need not reach them.
    reach = min(np.sort(np.abs(ordered))[-floor], 1e300) or 1.0
    exponent, factor = math.floor(math.log10(reach)) + 1, 1
    cells = np.array([-1.0, 0.0])  # each one's lower end, in steps of factor × 10 ** exponent
    taken, cuts = [0, len(ordered)], list[float]()
    for _ in range(_MOST_LEVELS):
        steps = np.stack([cells, cells + 1]) * factor
        ends = steps * 10.0**exponent if exponent >= 0 else steps / 10.0 ** min(-exponent, 308)
        ends += unit / 2
        first, last = ordered.searchsorted(ends, "right")
        for below, cut in zip(first.tolist(), ends[0].tolist(), strict=True):
            at = bisect.bisect(taken, below, hi=len(taken) - 1)
            if min(below - taken[at - 1], taken[at] - below) >= floor and len(cuts) < most:
                taken.insert(at, below)
                cuts.append(cut)
        divided = np.flatnonzero((last - first >= crowded) & (np.abs(cells) < _FINEST_CELL))
        divided = divided[ordered[first[divided]] < ordered[last[divided] - 1]]
        if not len(divided) or len(cuts) == most:
            break
        parts, factor, exponent = (2, 5, exponent - 1) if factor == 1 else (5, 1, exponent)
        cells = (cells[divided, None] * parts + np.arange(parts)).ravel()
    return np.sort(cuts)
