"""Binning: each feature becomes bytes, once, before any tree grows.

`find_bins` sorts each feature and puts *edges* between its distinct values: in every gap if there
are few, and otherwise at about equal numbers of rows. `bin_rows` then replaces each value by its
*code*, the number of edges below it. A tree splits on codes, and the edge at which it cuts becomes
the threshold, so prediction needs no bins.

A *lane* is one byte a row: codes 0 to 254 in value order, and 255 for missing. Most features have
one lane. One that needs more bins has several, each covering the next stretch of its values, so one
kernel serves all features. Codes are stored as lanes × rows, because a node reads one lane at a
time.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array, flat, kernel, unsigned
from drf_flower.forest.splitter import LANE_SIZE, MISSING
from drf_flower.schema import Schema
from drf_flower.table.encoding import encode
from drf_flower.threads import in_threads

EDGES_PER_LANE = 254
_MOST_LANES = 16  # each lane is searched apart, so this bounds what one feature can cost
_SORTED_CELLS = 2**18  # values copied and sorted at once: 2 MiB, which stays in the cache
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


def empty_bins(schema: Schema) -> Bins:
    """Bins with no edges yet, and enough lanes to tell `schema`'s categories and classes apart."""
    for_numbers = 2 * schema.width  # bins, so that one feature could still separate every class
    wanted = np.array([len(column.categories) or for_numbers for column in schema.columns])
    lanes = np.clip(-(-(wanted - 1) // EDGES_PER_LANE), 1, _MOST_LANES)
    return Bins(np.full((lanes.sum(), LANE_SIZE), np.inf), np.append(0, np.cumsum(lanes)))


@kernel
def place_edges(
    low: Array, high: Array, counts: Array, strict: bool, steps: Array, edges: Array
) -> None:
    """Put one feature's edges between sorted groups of values.

    Edges are spread mostly by row count and a little by distance, so that tails stay splittable. No
    gap takes more than one, so a frequent value wastes none.

    Args:
        low: Each group's least value.
        high: Each group's greatest value.
        counts: Each group's rows.
        strict: Leave out an edge that would equal a value, and so reveal it.
        steps: Scratch, a float for each group.
        edges: The feature's lanes of Bins.edges, to fill.
    """
    n_gaps, budget = len(counts) - 1, len(edges) * EDGES_PER_LANE
    scale = np.inf
    if n_gaps > budget:
        n_rows = 0.0
        for count in counts:
            n_rows += count
        span = high[n_gaps] - low[0]
        # Each row counts in two gaps, so rows get 0.8 of the edges and distance gets 0.2.
        per_row, per_distance = 0.4 / n_rows, 0.2 / span
        for gap in range(n_gaps):
            distance = (high[gap + 1] - high[gap]) * per_distance if span < np.inf else 0.0
            steps[gap] = (counts[gap] + counts[gap + 1]) * per_row + distance
        # A gap can use only one edge. Raise the scale until the other gaps take up what the capped
        # ones leave, which a few passes do closely enough.
        scale, capped_before = float(budget), 0
        for _ in range(8):
            capped, rest = 0, 0.0
            for gap in range(n_gaps):
                full = steps[gap] * scale >= 1
                capped += full
                rest += 0.0 if full else steps[gap]
            scale = (budget - capped) / rest
            if capped == capped_before:
                break
            capped_before = capped
    # Each gap adds its part of an edge to `owed`, and an edge is placed when a whole one is due.
    owed, placed = 0.5, 0
    for gap in range(n_gaps):
        step = min(1.0, steps[gap] * scale) if n_gaps > budget else 1.0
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
            if strict:
                continue
            edge = below
        edges[placed // EDGES_PER_LANE, placed % EDGES_PER_LANE] = edge
        placed += 1


@kernel
def _place_sorted(
    features: Array, lane_start: Array, strict: bool, scratch: Array, edges: Array
) -> None:
    """Run place_edges on each sorted row of `features`, with equal values as a group."""
    distinct, counts, steps = scratch[0], scratch[1], scratch[2]
    for feature in range(len(features)):
        n_distinct, run, last = 0, 0, np.nan
        for value in features[feature]:
            if value != value:  # NaN sorts last
                break
            is_new = value != last
            n_distinct += is_new
            run = 1 if is_new else run + 1
            distinct[unsigned(n_distinct - 1)] = last = value
            counts[unsigned(n_distinct - 1)] = run
        feature_edges = edges[lane_start[feature] : lane_start[feature + 1]]
        place_edges(distinct, distinct, counts[:n_distinct], strict, steps, feature_edges)


def find_bins(schema: Schema, values: Array, n_jobs: int | None = 1, strict: bool = False) -> Bins:
    """Choose bins from encoded rows.

    Args:
        schema: That of the rows.
        values: All of a table, or a sample of one that is read in blocks.
        n_jobs: The threads to use.
        strict: Leave out any edge that would equal a row's value.
    """
    bins = empty_bins(schema)
    at_once = max(4, _SORTED_CELLS // max(1, len(values)))

    def work(start: int, stop: int) -> None:
        scratch = np.empty((3, len(values)))
        for first in range(start, stop, at_once):
            features = np.array(values[:, first : min(first + at_once, stop)].T, order="C")
            features.sort()
            _place_sorted(features, bins.lane_start[first:], strict, scratch, bins.edges)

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
    lane_bins: Array,
    block: Array,
    codes: Array,
    first_row: int,
) -> None:
    """Bin the rows from `start` to `stop` of a `flat` matrix. `block` is scratch."""
    for first in range(start, stop, _BLOCK_ROWS):
        n_rows = min(_BLOCK_ROWS, stop - first)
        for lane in range(len(edges)):
            lane_edges, out = edges[lane], codes[lane, first_row + first :]
            origin = first * row_stride + lane_features[lane] * column_stride
            for row in range(n_rows):
                block[row] = cells[unsigned(origin + row * row_stride)]
                out[row] = 0
            # A binary search of all rows in step, so that no step waits for the one before.
            step = 128
            while step:
                if step < lane_bins[lane]:
                    for row in range(n_rows):
                        out[row] += step * (lane_edges[unsigned(out[row] + step - 1)] < block[row])
                step >>= 1
            for row in range(n_rows):
                out[row] = out[row] if block[row] == block[row] else MISSING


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
    matrix, lanes = flat(values), (bins.edges, bins.lane_features, bins.lane_bins)

    def work(start: int, stop: int) -> None:
        _bin_rows(*matrix, start, stop, *lanes, np.empty(_BLOCK_ROWS), codes, first_row)

    in_threads(work, len(values), n_jobs, 4 * values.size)
    return codes


def bin_table(schema: Schema, table: Any, counted: Any, n_jobs: int | None) -> tuple[Bins, Array]:
    """Encode and bin a table a few columns at a time, so that it is never copied whole.

    Args:
        schema: That of the table.
        table: An array or a DataFrame, with its columns in the schema's order.
        counted: A mask or slice of the rows that decide the edges.
        n_jobs: The threads to use.

    Returns:
        The bins, and the codes of all rows.
    """
    bins, cells = empty_bins(schema), getattr(table, "iloc", table)
    codes = np.empty((len(bins.edges), len(table)), np.uint8)
    # An array's columns may be interleaved, and 16 of them use up each cache line that is read.
    at_once = max(16 if isinstance(table, np.ndarray) else 1, _SORTED_CELLS // len(table))

    def work(start: int, stop: int) -> None:
        for first in range(start, stop, at_once):
            last = min(first + at_once, stop)
            part = replace(schema, columns=schema.columns[first:last], named=False)
            values = encode(part, cells[:, first:last])
            part_bins = find_bins(part, values[counted])
            lanes = slice(*bins.lane_start[[first, last]])
            bins.edges[lanes] = part_bins.edges
            bin_rows(part_bins, values, out=codes[lanes])

    in_threads(work, len(schema.columns), n_jobs, 15 * table.size)
    return bins, codes
