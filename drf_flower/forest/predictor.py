"""Prediction's kernels: trees packed for speed, and rows walked through them a tile at a time.

Values and thresholds are compared as 32-bit keys that keep their order exactly. A key is a value
rounded up to single precision, or, for a feature with finer thresholds, its rank among them.
"""

from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, flat, inlined, kernel, signed, unsigned
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees
from drf_flower.threads import in_threads

_MISSING_KEY = 0x7F800001  # just above infinity's
_LEAF_KEY = _MISSING_KEY  # no key is above it, so a row stays in its leaf
_TILE_CELLS = 2**15
_STEPS_AT_ONCE = 3
_NODE = np.dtype([("child", "u4"), ("feature", "u4"), ("key", "i4"), ("entry", "u4")])
_single: Any = np.float32
_int32: Any = np.int32


class PackedTrees(NamedTuple):
    """A split has its left child, 2 × feature + missing_left, and its threshold's key.

    A leaf is its own child. It votes with the key - _LEAF_KEY entries from `entry` on.
    """

    nodes: Array
    tree_start: Array
    ranked: Array  # for each feature with fine thresholds: its index, first cut and last cut + 1
    thresholds: Array
    columns: Array
    amounts: Array


class LeafVotes(NamedTuple):
    """What leaves add to the totals, as integers."""

    leaf_sizes: Array
    columns: Array
    amounts: Array
    first_pure: Array  # by tree: the entry of a leaf of class 0 alone; other classes follow it


@inlined
def _key(value: float) -> Any:
    single = _single(value)
    bits = single.view(_int32)
    key = _int32((-(bits & 0x7FFFFFFF) if bits < 0 else bits) + (single < value))
    return key if value == value else _int32(_MISSING_KEY)


@kernel
def _pack_nodes(
    sizes: Array,
    codes: Array,
    cuts: tuple[Array, Array, Array],
    leaf_votes: LeafVotes,
    nodes: Array,
) -> None:
    features, thresholds, ranks = cuts
    at, n_leaves, entry = 0, 0, 0
    for tree in range(len(sizes)):
        child = 1
        for place in range(sizes[tree]):
            code, node = codes[at], nodes[at]
            at += 1
            if code > 0:
                cut = (code - 1) >> 1
                node.child, node.feature = child, 2 * features[cut] + ((code - 1) & 1)
                node.key = ranks[cut] if ranks[cut] >= 0 else _key(thresholds[cut])
                child += 2
                continue
            node.child, node.feature = place, 0
            if code < 0:
                node.entry, node.key = leaf_votes.first_pure[tree] - 1 - code, _LEAF_KEY + 1
            else:
                node.entry, node.key = entry, _LEAF_KEY + leaf_votes.leaf_sizes[n_leaves]
                entry += leaf_votes.leaf_sizes[n_leaves]
                n_leaves += 1


def pack_trees(trees: Trees, leaf_votes: LeafVotes) -> PackedTrees:
    features, thresholds = trees.cut_features, trees.cut_thresholds
    with np.errstate(over="ignore"):
        fine = np.unique(features[thresholds.astype(np.float32) != thresholds])
    first, last = np.searchsorted(features, fine), np.searchsorted(features, fine, "right")
    ranks = np.where(
        np.isin(features, fine), np.arange(len(features)) - np.searchsorted(features, features), -1
    )
    nodes = np.empty(len(trees.nodes), _NODE)
    _pack_nodes(trees.sizes, trees.nodes, (features, thresholds, ranks), leaf_votes, nodes)
    ranked = np.column_stack([fine, first, last]).astype(np.int64, order="C")
    return PackedTrees(
        nodes, starts_of(trees.sizes), ranked, thresholds, leaf_votes.columns, leaf_votes.amounts
    )


@kernel
def _fill_keys(
    packed: PackedTrees,
    cells: Array,
    row_stride: int,
    column_stride: int,
    first: int,
    n_rows: int,
    n_columns: int,
    keys: Array,
) -> bool:
    """Key a tile of rows, row by row. Returns whether any value is missing.

    If so, each key comes twice: for splits that send missing values right, and left.
    """
    n_keys = n_rows * n_columns
    if column_stride == 1:
        source = cells[first * row_stride :]
        for at in range(n_keys):
            keys[at] = _key(source[at])
    else:
        for column in range(n_columns):
            source = cells[first + column * column_stride :]
            for row in range(n_rows):
                keys[unsigned(n_keys + row)] = _key(source[row])
            for row in range(n_rows):
                keys[unsigned(row * n_columns + column)] = keys[unsigned(n_keys + row)]
    for index in range(len(packed.ranked)):
        feature, start, stop = (
            packed.ranked[index, 0],
            packed.ranked[index, 1],
            packed.ranked[index, 2],
        )
        source, ranks = cells[first * row_stride + feature * column_stride :], keys[n_keys:]
        for row in range(n_rows):
            ranks[row] = 0
        size = stop - start + 1
        while size > 1:
            half = size >> 1
            cuts = packed.thresholds[start + half - 1 :]
            for row in range(n_rows):
                below = cuts[unsigned(ranks[row])] < source[unsigned(row * row_stride)]
                ranks[row] += half & -signed(below)
            size -= half
        for row in range(n_rows):
            if keys[row * n_columns + feature] != _MISSING_KEY:
                keys[row * n_columns + feature] = ranks[row]
    highest = _int32(0)
    for at in range(n_keys):
        highest = max(highest, keys[at])
    if highest != _MISSING_KEY:
        return False
    for at in range(n_keys - 1, -1, -1):
        key = keys[unsigned(at)]
        keys[unsigned(2 * at)], keys[unsigned(2 * at + 1)] = key, -key if key == highest else key
    return True


@kernel
def _walk_tile(
    packed: PackedTrees,
    keys: Array,
    doubled: bool,
    n_columns: int,
    first: int,
    n_rows: int,
    scratch: Array,
    totals: Array,
    reached: Array,
) -> None:
    shift, row_keys = unsigned(not doubled), n_columns << doubled
    places, offsets, rows, leaves = scratch[0], scratch[1], scratch[2], scratch[3]
    for tree in range(len(packed.tree_start) - 1):
        nodes = packed.nodes[packed.tree_start[tree] :]
        for row in range(n_rows):
            places[row], offsets[row], rows[row] = 0, row * row_keys, row
        n_active, n_steps = n_rows, 2 * _STEPS_AT_ONCE
        while n_active:
            # One level at a time for all rows still on their way: no load waits for the last.
            for _ in range(n_steps):
                for at in range(n_active):
                    node = nodes[places[at]]
                    key = keys[unsigned(offsets[at]) + (unsigned(node.feature) >> shift)]
                    places[at] = node.child + (key > node.key)
            for at in range(n_active):
                leaves[rows[at]] = places[at]
                offsets[at] = nodes[places[at]].key < _LEAF_KEY
            n_left = 0
            for at in range(n_active):
                row, goes_on, to = rows[at], offsets[at], unsigned(n_left)
                places[to], offsets[to], rows[to] = places[at], row * row_keys, row
                n_left += goes_on
            n_active, n_steps = n_left, _STEPS_AT_ONCE
        if len(reached):
            for row in range(n_rows):
                reached[tree, first + row] = packed.tree_start[tree] + leaves[row]
            continue
        for row in range(n_rows):
            leaf, own = nodes[leaves[row]], totals[unsigned(first + row)]
            if leaf.key == _LEAF_KEY + 1:
                own[unsigned(packed.columns[leaf.entry])] += packed.amounts[leaf.entry]
                continue
            for entry in range(signed(leaf.entry), signed(leaf.entry) + leaf.key - _LEAF_KEY):
                own[unsigned(packed.columns[unsigned(entry)])] += packed.amounts[unsigned(entry)]


def _walk(
    packed: PackedTrees, values: Array, totals: Array, reached: Array, n_jobs: int | None
) -> None:
    matrix, n_columns = flat(values), values.shape[1]
    tile = min(max(_TILE_CELLS // n_columns, 128), 2048, max(len(values), 1))

    def work(start: int, stop: int) -> None:
        keys, scratch = np.empty(2 * tile * n_columns, np.int32), np.empty((4, tile), np.uint32)
        for first in range(start, stop, tile):
            n_rows = min(tile, stop - first)
            doubled = _fill_keys(packed, *matrix, first, n_rows, n_columns, keys)
            _walk_tile(packed, keys, doubled, n_columns, first, n_rows, scratch, totals, reached)

    in_threads(work, len(values), n_jobs, len(values) * (20 * len(packed.tree_start) + n_columns))


def sum_votes(packed: PackedTrees, values: Array, width: int, n_jobs: int | None) -> Array:
    totals = np.zeros((len(values), width), np.int64)
    _walk(packed, values, totals, np.empty((0, 0), np.uint32), n_jobs)
    return totals


def find_leaves(packed: PackedTrees, values: Array, n_jobs: int | None) -> Array:
    reached = np.empty((len(packed.tree_start) - 1, len(values)), np.uint32)
    _walk(packed, values, np.empty((0, 0), np.int64), reached, n_jobs)
    return reached
