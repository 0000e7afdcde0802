"""Binning: each feature becomes bytes, once, before any tree grows.

`find_bins` sorts each feature and puts *edges* between its distinct values: in every gap if there
are few, and otherwise at about equal numbers of rows, and around rare targets (see rare.py).
`bin_rows` then replaces each value by its *code*, the number of edges below it. A tree splits on
codes, and the edge at which it cuts becomes the threshold, so prediction needs no bins.

A *lane* is one byte a row: codes 0 to 254 in value order, and 255 for missing. Most features have
one lane. One that needs more bins has several, each covering the next stretch of its values, so one
kernel serves all features. Codes are stored as lanes × rows, because a node reads one lane at a
time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, flat, inlined, kernel, unsigned
from drf_flower.compiled.bits import COUNTED, count_less
from drf_flower.forest.rare import claim_edges, rare_classes
from drf_flower.forest.splitter import LANE_SIZE, MISSING
from drf_flower.limits import MAX_BINS
from drf_flower.schema import Schema
from drf_flower.threads import in_threads, stop_if_cancelled

EDGES_PER_LANE = 254
_LANES_FOR_CLASSES = 16  # each lane is searched apart, so this bounds what many classes can cost
_CLAIMED_SHARE = 1 / 3  # the most of a feature's edges that rare targets can take
SORTED_CELLS = 2**18  # values copied and sorted at once: 2 MiB, which stays in the cache
_BLOCK_ROWS = 256  # rows binned together, so that a row-major table is read from the cache


class Bins(NamedTuple):
    """The edges of every feature."""

    edges: Array  # lanes × LANE_SIZE, padded with infinity; a code counts the edges below a value
    lane_start: Array  # feature f has the lanes lane_start[f] to lane_start[f + 1]

    @property
    def lane_features(self) -> Array:
        """The feature of each lane."""
        return np.repeat(np.arange(len(self.lane_start) - 1), np.diff(self.lane_start))

    @property
    def lane_bins(self) -> Array:
        """How many codes each lane uses, apart from MISSING."""
        return np.asarray((self.edges == np.inf).argmax(axis=1) + 1)

    @property
    def n_edges(self) -> Array:
        """How many edges each feature has, in all its lanes."""
        return np.bincount(self.lane_features, self.lane_bins - 1).astype(np.int64)


def empty_bins(schema: Schema, max_bins: int | None = None) -> Bins:
    """Bins with no edges yet, and enough lanes for up to `max_bins` bins in each feature.

    By default they are enough to tell `schema`'s categories and classes apart.
    """
    # With two bins a class, one feature could still separate every class.
    for_numbers = max_bins or min(2 * schema.width, _LANES_FOR_CLASSES * EDGES_PER_LANE)
    wanted = np.array([len(column.categories) or for_numbers for column in schema.columns])
    lanes = np.maximum(-(-(np.minimum(wanted, max_bins or MAX_BINS) - 1) // EDGES_PER_LANE), 1)
    return Bins(np.full((lanes.sum(), LANE_SIZE), np.inf), np.append(0, np.cumsum(lanes)))


@inlined
def _share_out(shares: Array, n_edges: float) -> None:
    """Scale the gaps' `shares` so that they add up to at most `n_edges`, and none passes 1."""
    # A gap can use only one edge. Raise the scale until the other gaps take up what the capped
    # ones leave, which a few passes do closely enough.
    scale, capped_before = 0.0, -1
    for _ in range(10):
        capped, rest = 0, 0.0
        for share in shares:
            full = share * scale >= 1
            capped += full
            rest += 0.0 if full else share
        if capped == capped_before or not rest:
            break
        scale, capped_before = (n_edges - capped) / rest, capped
    for gap in range(len(shares)):
        shares[gap] = min(1.0, shares[gap] * scale)


@kernel
def _place_edges(
    low: Array,
    high: Array,
    rows_before: Array,
    claims: Array,
    budget: int,
    steps: Array,
    edges: Array,
) -> None:
    """Put one feature's edges between sorted groups of values.

    Rare targets' claims come first. The other edges are spread mostly by row count and a little by
    distance, so that tails stay splittable. No gap takes more than one, so a frequent value wastes
    none.

    Args:
        low: Each group's least value.
        high: Each group's greatest value.
        rows_before: The rows in all groups before each one, and then the rows in all.
        claims: From `claim_edges`, or empty. They are overwritten.
        budget: The most edges.
        steps: Scratch, a float for each group.
        edges: The feature's lanes of Bins.edges, to fill.
    """
    n_gaps, n_rows = len(rows_before) - 2, rows_before[-1]
    if n_gaps > budget:
        for gap in range(len(claims)):  # rows over a bin away are kept apart in any case
            claims[gap] = min(claims[gap], n_rows / budget)
        _share_out(claims, _CLAIMED_SHARE * budget)
        unclaimed, span = float(budget), high[n_gaps] - low[0]
        for claim in claims:
            unclaimed -= claim
        # Each row counts in two gaps, so rows get 0.8 of the edges and distance gets 0.2.
        per_row, per_distance = 0.4 / n_rows, 0.2 / span
        for gap in range(n_gaps):
            distance = (high[gap + 1] - high[gap]) * per_distance if span < np.inf else 0.0
            steps[gap] = (rows_before[gap + 2] - rows_before[gap]) * per_row + distance
        _share_out(steps[:n_gaps], unclaimed)
        for gap in range(len(claims)):
            steps[gap] = min(1.0, steps[gap] + claims[gap])
    # Each gap adds its part of an edge to `owed`, and an edge is placed when a whole one is due.
    owed, placed = 0.5, 0
    for gap in range(n_gaps):
        step = steps[gap] if n_gaps > budget else 1.0
        owed += step
        if owed < 1 or placed == budget:
            continue
        below, above = high[gap], low[gap + 1]
        edge = below / 2 + above / 2
        # Prediction is fastest on single-precision thresholds. If this gap holds none, a later
        # gap may take its edge, up to a quarter of a bin further on.
        if below < np.float32(edge) < above:
            edge = np.float32(edge)
        elif step < 0.25 and owed < 1.25 and not below == np.float32(edge) == above:
            continue
        owed -= 1
        if not below < edge < above:
            edge = below
        edges[placed // EDGES_PER_LANE, placed % EDGES_PER_LANE] = edge
        placed += 1


def place_edges(
    low: Array, high: Array, counts: Array, edges: Array, max_bins: int | None = None
) -> None:
    """Put one feature's edges between sorted cells, of which only counts are known.

    Args:
        low: Each cell's least value.
        high: Each cell's greatest value.
        counts: The rows, as cells × classes. For a numeric target, the classes are ranges of it.
        edges: The feature's lanes of Bins.edges, to fill.
        max_bins: The most bins, if the lanes are not to be filled.
    """
    counts = counts.astype(np.float64)
    rows_before = np.append(0.0, counts.sum(axis=1).cumsum())
    claims = np.zeros(max(len(counts) - 1, 0))
    for label in rare_classes(counts.sum(axis=0)):
        cells = np.flatnonzero(counts[:, label])
        claim_edges(rows_before, cells, counts[cells, label], claims)
    budget = min(len(edges) * EDGES_PER_LANE, (max_bins or MAX_BINS) - 1)
    _place_edges(low, high, rows_before, claims, budget, np.empty(len(counts)), edges)


@inlined
def _find_groups(distinct: Array, values: Array, groups: Array, members: Array) -> int:
    """Note which of `distinct` the sorted `values` equal, and how often. Returns how many do."""
    n_groups, last = 0, np.nan
    for value in values:
        if value != value:  # NaN sorts last
            break
        if value != last:
            at, size = 0, len(distinct)
            while size > 1:
                half = size // 2
                at += half * (distinct[unsigned(at + half - 1)] < value)
                size -= half
            groups[n_groups], members[n_groups], last = at, 0, value
            n_groups += 1
        members[n_groups - 1] += 1
    return n_groups


@kernel
def _place_sorted(
    features: Array,
    rare_values: Array,
    rare_start: Array,
    lane_start: Array,
    max_bins: int,
    scratch: Array,
    groups: Array,
    edges: Array,
) -> None:
    """Run _place_edges on each sorted row of `features`, with equal values as a group.

    The same row of `rare_values` has rare set s, sorted, from rare_start[s] to rare_start[s + 1].
    """
    distinct, rows_before, steps, all_claims = scratch[0], scratch[1], scratch[2], scratch[3]
    for feature in range(len(features)):
        n_distinct, last, rows_before[0] = 0, np.nan, 0
        for row in range(features.shape[1]):
            value = features[feature, row]
            if value != value:  # NaN sorts last
                break
            n_distinct += value != last
            distinct[unsigned(n_distinct - 1)] = last = value
            rows_before[unsigned(n_distinct)] = row + 1
        lanes = edges[lane_start[feature] : lane_start[feature + 1]]
        budget = min(len(lanes) * EDGES_PER_LANE, max_bins - 1)
        before = rows_before[: n_distinct + 1]
        n_sets = len(rare_start) - 1 if n_distinct - 1 > budget else 0
        claims = all_claims[: n_distinct - 1 if n_sets else 0]
        for gap in range(len(claims)):
            claims[gap] = 0.0
        for at in range(n_sets):
            values = rare_values[feature, rare_start[at] : rare_start[at + 1]]
            n_groups = _find_groups(distinct[:n_distinct], values, groups, steps)
            claim_edges(before, groups[:n_groups], steps[:n_groups], claims)
        _place_edges(distinct, distinct, before, claims, budget, steps, lanes)


def find_bins(
    schema: Schema,
    values: Array,
    n_jobs: int | None = 1,
    *,
    rare: Sequence[Array] = (),
    max_bins: int | None = None,
) -> Bins:
    """Choose bins from encoded rows.

    Args:
        schema: That of the rows.
        values: All of a table, or a sample of one that is read in blocks.
        n_jobs: The threads to use.
        rare: Sets of rows that edges should keep apart from the rest, from `rare_rows`.
        max_bins: The most bins of a feature; by default as `empty_bins` has it.
    """
    bins = empty_bins(schema, max_bins)
    at_once = max(4, SORTED_CELLS // max(1, len(values)))
    watched = np.concatenate([np.empty(0, np.intp), *rare])
    rare_start = np.cumsum([0, *map(len, rare)])

    def work(start: int, stop: int) -> None:
        scratch = np.empty((4, len(values) + 1)), np.empty(len(watched), np.intp)
        for first in range(start, stop, at_once):
            stop_if_cancelled()
            features = np.array(values[:, first : min(first + at_once, stop)].T, order="C")
            rare_values = features.take(watched, axis=1)
            features.sort()
            for part in np.split(rare_values, rare_start[1:-1], axis=1):
                part.sort()
            limits = bins.lane_start[first:], max_bins or MAX_BINS
            _place_sorted(features, rare_values, rare_start, *limits, *scratch, bins.edges)

    in_threads(work, values.shape[1], n_jobs, 10 * values.size)
    return bins


@kernel
def _bin_rows(
    cells: Array,
    row_stride: int,
    column_stride: int,
    start: int,
    stop: int,
    edges: Array,
    lane_features: Array,
    ends: Array,
    codes: Array,
    first_row: int,
) -> None:
    """Bin the rows from `start` to `stop` of a `flat` matrix.

    A lane has COUNTED groups of COUNTED edges. One vector compare finds a value's group by the
    groups' `ends`, and a second one its place within. `ends` is scratch that starts infinite.
    """
    for first in range(start, stop, _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, stop - first)
        for lane in range(len(edges)):
            lane_edges, out = edges[lane], codes[lane]
            origin = first * row_stride + lane_features[lane] * column_stride
            for group in range(COUNTED - 1):
                ends[group] = lane_edges[group * COUNTED + COUNTED - 1]
            for row in range(n_rows):
                value = cells[unsigned(origin + row * row_stride)]
                code = COUNTED * count_less(ends, 0, value)
                code += count_less(lane_edges, code, value)
                out[unsigned(first_row + first + row)] = code if value == value else MISSING


def bin_rows(
    bins: Bins,
    values: Array,
    n_jobs: int | None = 1,
    out: Array | None = None,
    first_row: int = 0,
) -> Array:
    """The codes of encoded rows, as lanes × rows bytes.

    Args:
        bins: From `find_bins`.
        values: The rows.
        n_jobs: The threads to use.
        out: An array to fill and return, for a table that is binned in blocks.
        first_row: Where in `out` these rows go.
    """
    codes = np.empty((len(bins.edges), len(values)), np.uint8) if out is None else out
    fits = len(codes) == len(bins.edges) and 0 <= first_row <= codes.shape[1] - len(values)
    if not fits or values.shape[1] != len(bins.lane_start) - 1:
        raise ValueError("the rows do not fit the bins or their buffer")
    matrix, lanes = flat(values), (bins.edges, bins.lane_features)

    def work(start: int, stop: int) -> None:
        _bin_rows(*matrix, start, stop, *lanes, np.full(COUNTED, np.inf), codes, first_row)

    in_threads(work, len(values), n_jobs, 4 * values.size)
    return codes
