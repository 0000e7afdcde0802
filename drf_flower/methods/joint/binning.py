"""Agreeing bin edges from summed counts.

All floats lie on one public grid of 64-bit keys. Sites count their rows in cells of that grid, and
each round splits the cells that hold many pooled rows. No site shows a value of its own.
"""

import numpy as np

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import MOST_ROUND_BYTES, Scale, count_type, scale_between
from drf_flower.federation.run import Conversation
from drf_flower.forest.binning import Bins, empty_bins, place_edges
from drf_flower.forest.sparse import starts_of, stretches
from drf_flower.methods.joint.carrier import JointRows, SummingRun
from drf_flower.methods.joint.messages import CountValues

ROUNDS = 4
_MOST_BITS = 12  # the first round's cells are then a float's sign and exponent
_CELLS = 2**23  # over all columns, in one round
_OFFSET = np.uint64(2**63 - 1)  # so that a cell holds the round number at its upper end
_INFINITY_BITS = 0x7FF << 52


def _keys(values: Array) -> Array:
    bits = np.abs(values, dtype=np.float64).view(np.int64)
    return np.asarray(np.where(values < 0, -bits, bits).view(np.uint64) + _OFFSET)


def _values(keys: Array) -> Array:
    signed = (keys - _OFFSET).view(np.int64).clip(-_INFINITY_BITS, _INFINITY_BITS)
    return np.asarray(np.copysign(np.abs(signed).view(np.float64), signed))


def _parts(request: CountValues) -> tuple[Array, Array, Array]:
    """Each part's column, first key and last key."""
    sizes = 1 << request.bits.astype(np.int64)
    shifts = np.repeat(request.shifts - request.bits, sizes).astype(np.uint64)
    within_cell = stretches(np.zeros_like(sizes), sizes).astype(np.uint64)
    firsts = np.repeat(request.lows.astype(np.uint64), sizes) + (within_cell << shifts)
    return np.repeat(request.columns, sizes), firsts, firsts + ((np.uint64(1) << shifts) - 1)


def count_values(rows: JointRows, request: CountValues) -> list[Array]:
    """How many of the training `rows` lie in each part of the cells in the `request`."""
    n_features = len(rows.schema.columns)
    sizes = {len(request.columns), len(request.lows), len(request.shifts), len(request.bits)}
    valid = len(sizes) == 1 and within(request.columns, 0, n_features)
    valid = valid and within(request.bits, 1, _MOST_BITS) and within(request.shifts, 1, 64)
    require(
        valid and (1 << request.bits).sum() <= MOST_ROUND_BYTES // 32, "the cells are malformed"
    )
    columns, firsts, lasts = _parts(request)
    counts = np.zeros(len(columns), count_type(request.total_rows))
    starts = np.searchsorted(columns, np.arange(n_features + 2))
    training, done = rows.training_rows, 0
    for values in rows.blocks():
        block = slice(done, done := done + len(values))
        for column in np.flatnonzero(np.diff(starts)):
            cells = rows.targets[block] if column == n_features else values[:, column]
            cells, parts = cells[training[block]], slice(starts[column], starts[column + 1])
            keys = _keys(cells[~np.isnan(cells)])
            keys.sort()
            inside = keys.searchsorted(lasts[parts], "right") - keys.searchsorted(firsts[parts])
            counts[parts] += inside.astype(counts.dtype)
    return [counts]


def _occupied_cells(
    run: SummingRun, wanted: Array
) -> Conversation[tuple[Array, Array, Array, Array]]:
    """The column, first key, last key and pooled count of each cell, in order."""
    total = run.total_rows
    budget = int(np.clip(min(_CELLS // len(wanted), 8 * total), 256, 2**_MOST_BITS))
    columns, firsts = wanted, np.zeros(len(wanted), np.uint64)
    lasts, counts = ~firsts, np.full(len(wanted), total, np.int64)
    for step in range(ROUNDS):
        shifts = np.bitwise_count(lasts - firsts).astype(np.int32)
        split = ((counts >= max(2, run.leaf_floor, total // 1024)) & (shifts > 0)) | (step == 0)
        if not split.any():
            break
        crowded = np.bincount(columns[split], counts[split])[columns[split]]
        bits = np.log2(budget * counts[split] / crowded).astype(np.int32)
        if step == 0:
            bits[:] = min(_MOST_BITS, max(9, int(np.log2(_CELLS // len(wanted)))))
        bits = np.minimum(np.maximum(bits, 2), shifts[split])
        request = CountValues(
            columns[split].astype(np.int32), firsts[split], shifts[split], bits, total
        )
        parts = _parts(request)
        (found,) = yield from run.total(request, [(count_type(total), len(parts[0]))])
        columns, firsts, lasts, counts = (
            np.concatenate([old[~split], new[found > 0]])
            for old, new in zip((columns, firsts, lasts, counts), (*parts, found), strict=True)
        )
        order = np.lexsort((firsts, columns))
        columns, firsts, lasts, counts = columns[order], firsts[order], lasts[order], counts[order]
    return columns, firsts, lasts, counts


def agree_bins(run: SummingRun) -> Conversation[tuple[Bins, Scale]]:
    """Bins for all features, and for regression the scale of the target."""
    schema, bins = run.schema, empty_bins(run.schema)
    counted = [column.kind != "category" for column in schema.columns] + [
        schema.task.statistic == "sums"
    ]
    columns, firsts, lasts, counts = (np.empty(0, np.uint64),) * 4
    if any(counted):
        columns, firsts, lasts, counts = yield from _occupied_cells(run, np.flatnonzero(counted))
    lows, highs = _values(firsts - np.uint64(1)), _values(lasts)
    starts = starts_of(np.bincount(columns.astype(np.intp), minlength=len(counted)))
    for at, column in enumerate(schema.columns):
        own = slice(starts[at], starts[at + 1])
        low, high, weights = lows[own], highs[own], counts[own].astype(np.float64)
        if column.kind == "category":
            low = high = np.arange(len(column.categories), dtype=np.float64)
            weights = np.ones(len(low))
        edges = bins.edges[bins.lane_start[at] : bins.lane_start[at + 1]]
        place_edges(low, high, weights[:, None], edges, run.study.tree.max_bins)
    if starts[-2] == starts[-1]:
        return bins, Scale()
    return bins, scale_between(max(float(lows[starts[-2]]), -1e100), min(float(highs[-1]), 1e100))
