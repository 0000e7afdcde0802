"""Growing many trees: their settings, seeds and bootstrap samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drf_flower.checks import refuse_past, within
from drf_flower.compiled import Array, kernel, random_below, unsigned
from drf_flower.forest.binning import Bins
from drf_flower.forest.grower import Data, grow_tree, new_work
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.splitter import LANE_SIZE, LOW_HALF, new_search
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees, on_edges
from drf_flower.limits import MAX_ROWS, MAX_TREES_TIMES_CLASSES
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.threads import in_threads

_TOTAL_WEIGHT = 2**30


def feature_order(schema: Schema) -> Array:
    """The order in which features are drawn, the same however a site orders its columns."""
    names = [name.casefold() for name in schema.names]
    return np.argsort(names, kind="stable") if schema.named else np.arange(len(names))


class BinnedRows(NamedTuple):
    """Rows that are ready to grow trees on."""

    schema: Schema
    bins: Bins
    codes: Array  # from bin_rows
    targets: Array  # class indices, or numbers
    weights: Array | None = None  # a row of weight 0 is left out


class _Sampling(NamedTuple):
    tags: Array  # each row's class, and without a bootstrap its weight
    n_draws: int  # 0 without a bootstrap
    rows: Array  # those that can be drawn
    cumulative: Array  # their weights; empty if all are equal
    class_totals: Array  # scratch; empty unless classes are balanced in each sample
    min_rows: int


def _sampling(table: BinnedRows, labels: Array, growth: TreeSettings, leaf_floor: int) -> _Sampling:
    classes = table.schema.classes
    weights = np.ones(len(labels)) if table.weights is None else table.weights.astype(np.float64)
    per_sample = growth.bootstrap and growth.class_weight == "balanced_subsample"
    if growth.class_weight is not None and not per_sample:
        weights *= growth.class_weights(classes, np.bincount(labels, weights, len(classes)))[labels]
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("weights must be finite and not negative")
    rows = np.flatnonzero(weights)
    if len(rows) < leaf_floor:
        raise ValueError("too few rows have a weight above zero to grow a tree")
    n_draws, cumulative, tags = 0, np.empty(0), labels << 32
    if growth.bootstrap:
        n_draws = growth.max_samples if isinstance(growth.max_samples, int) else len(rows)
        if isinstance(growth.max_samples, float):
            n_draws = min(max(int(growth.max_samples * weights.sum()), 1), MAX_ROWS)
        if np.ptp(weights[rows]):
            cumulative = np.cumsum(weights[rows])
    else:
        if (weights % 1).any() or weights.sum() > _TOTAL_WEIGHT:
            weights = np.ceil(weights * (_TOTAL_WEIGHT / weights.sum()))
        tags |= weights.astype(np.int64)
    totals = np.zeros(len(classes) if per_sample else 0, np.int64)
    return _Sampling(tags, n_draws, rows.astype(np.uint32), cumulative, totals, leaf_floor)


@kernel
def _draw_sample(sampling: _Sampling, seed: int, tags: Array) -> None:
    """Weight each row by how often the bootstrap draws it."""
    rows, cumulative, totals = sampling.rows, sampling.cumulative, sampling.class_totals
    for row in range(len(tags)):
        tags[row] = sampling.tags[row]
    if not sampling.n_draws:
        return
    n_distinct = 0
    for draw in range(sampling.n_draws):
        at = random_below(seed, draw, len(rows))
        if len(cumulative):
            point = random_below(seed, draw, 2**53) * 2.0**-53 * cumulative[-1]
            at, size = 0, len(rows)
            while size > 1:
                half = size // 2
                at += half * (cumulative[unsigned(at + half - 1)] <= point)
                size -= half
        row = rows[unsigned(at)] if len(rows) < len(tags) else unsigned(at)
        n_distinct += tags[row] & LOW_HALF == 0
        tags[row] += 1
    # Even a tree that is one leaf must rest on enough distinct rows.
    at = random_below(seed, sampling.n_draws, len(rows))
    while n_distinct < sampling.min_rows:
        at = (at + 1) % len(rows)
        if tags[rows[at]] & LOW_HALF == 0:
            tags[rows[at]] += 1
            n_distinct += 1
    if len(totals):
        for label in range(len(totals)):
            totals[label] = 0
        for tag in tags:
            totals[tag >> 32] += tag & LOW_HALF
        for row in rows:
            label, count = tags[row] >> 32, tags[row] & LOW_HALF
            if count:
                weight = 1 + count * (_TOTAL_WEIGHT // len(totals)) // totals[label]
                tags[row] = label << 32 | weight


def grow_trees(
    table: BinnedRows,
    growth: TreeSettings,
    indices: Sequence[int],
    seed: int,
    *,
    site: str = "",
    secret: bytes = b"",
    leaf_floor: int = 1,
    n_jobs: int | None = 1,
) -> Trees:
    """Grow the trees with these indices. Each depends on its index, not on the others."""
    schema, n_rows = table.schema, len(table.targets)
    growth.check(type(schema.task))
    refuse_past(MAX_TREES_TIMES_CLASSES, len(indices) * schema.width, "trees × classes")
    labels, amounts = schema.task.node_targets(table.targets)
    in_range = within(labels, 0, schema.width - 1)
    if table.codes.shape != (len(table.bins.edges), n_rows) or not in_range:
        raise ValueError("the binned rows and their targets do not match")
    sampling = _sampling(table, labels, growth, leaf_floor)
    order = feature_order(schema)
    rules = growth.with_floor(leaf_floor, len(sampling.rows)).rules(len(sampling.rows), len(order))
    data = Data(table.codes, table.bins.lane_start, table.bins.lane_bins, amounts)

    def work(start: int, stop: int) -> list[tuple[Array, ...]]:
        memory, grown = new_work(n_rows, len(order), schema.width)
        search = new_search(min(n_rows, LANE_SIZE * schema.width), schema.width)
        own = sampling._replace(class_totals=sampling.class_totals.copy())
        trees: list[tuple[Array, ...]] = []
        for index in indices[start:stop]:
            memory.features[:] = order
            _draw_sample(
                own, derive_seed("rows", seed, site, int(index), secret=secret), memory.tags
            )
            tree_seed = derive_seed("features", seed, site, int(index))
            n_nodes, n_leaves, n_entries = grow_tree(data, rules, tree_seed, memory, search, grown)
            used = grown.gains.nonzero()[0]
            sizes = (n_nodes, n_leaves, n_entries, n_entries)
            parts = (part[:size].copy() for part, size in zip(grown, sizes, strict=False))
            trees.append((*parts, used, grown.gains[used]))
        return trees

    if not len(indices):
        return Trees.none()
    nanoseconds = 40 * len(indices) * n_rows * (rules.max_features + 2)
    shares = in_threads(work, len(indices), n_jobs, nanoseconds)
    parts = list(zip(*(tree for share in shares for tree in share), strict=True))
    nodes, sizes, columns, values, used, gains = map(np.concatenate, parts)
    tree_sizes, n_used = (np.array(list(map(len, parts[at])), np.int32) for at in (0, 4))
    del shares, parts
    leaves, importances = (
        SparseRows(sizes, columns, values),
        SparseRows(n_used, used.astype(np.int32), gains),
    )
    return on_edges(table.bins, tree_sizes, nodes, leaves, importances, site)
