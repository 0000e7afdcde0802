"""The predictor: trees packed for speed, and rows walked through them a tile at a time.

Walking one row down one tree is slow, because each load waits for the last and each branch is a
guess. So a *tile* of rows moves down a tree together, one level at a time, and a step has no
branch: next = node.child + (row's key > node.key). A leaf points to itself, so a row that has
arrived stays put. Every few steps, the rows that have arrived are dropped from the tile.

Values and thresholds are compared as 32-bit *keys* that keep their order exactly. A key is a value
rounded up to single precision, read as an integer. That is exact for thresholds that are themselves
single precision. For a feature with finer thresholds, a key is the value's rank among them.

A missing value has the highest key, and so goes right. For splits that send it left, a tile with
missing values holds each key twice, and in the second copy a missing value has the lowest key.

Leaves vote with integers, so totals do not depend on the order of trees, threads or ranks.
"""

from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, flat, inlined, kernel, signed, unsigned
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees
from drf_flower.threads import in_threads, stop_if_cancelled

_MISSING_KEY = 0x7F800001  # just above infinity's
_LEAF_KEY = _MISSING_KEY  # no key is above it, so a row stays in its leaf
_TILE_CELLS = 2**15  # 128 KiB of keys, which stay in the cache while every tree reads them
_FEWEST_TILE_ROWS = 128  # enough to repay loading a tree, however wide the table
_MOST_TILE_ROWS = 2048  # the walk keeps 16 bytes a row, and these fill the first cache
_STEPS_AT_ONCE = 3  # between drops, which cost about a step; the first drop waits twice as long
_NODE = np.dtype([("child", "u4"), ("feature", "u4"), ("key", "i4"), ("entry", "u4")])
_NOBODY = np.empty((0, 0), bool)
_single: Any = np.float32
_int32: Any = np.int32


class PackedTrees(NamedTuple):
    """A forest as the walk reads it. `nodes` has one record of 16 bytes for each node:

    field    in a split                         in a leaf
    child    its left child, within the tree    itself
    feature  2 × feature + missing_left         0
    key      its threshold's key                _LEAF_KEY + the number of entries in its vote
    entry    unused                             where its vote starts in `columns` and `amounts`
    """

    nodes: Array
    tree_start: Array  # each tree's first node, and last the number of nodes
    ranked: Array  # for each feature with fine thresholds: its index, first cut and last cut + 1
    thresholds: Array  # by cut
    columns: Array  # as in LeafVotes
    amounts: Array


class LeafVotes(NamedTuple):
    """What leaves add to the totals. An entry of a vote adds one integer to one column.

    The entries of the leaf table's rows come first, and then those for leaves of a single class.
    """

    leaf_sizes: Array  # the entries of each row of the leaf table
    columns: Array
    amounts: Array
    first_pure: Array  # by tree: the entry of a leaf of class 0 alone; other classes follow it


@inlined
def _key(value: float) -> Any:
    """An int32 that orders as `value` does after rounding up to single precision."""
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
    """Fill `nodes` from Trees' codes. A cut's rank is -1 unless its feature is keyed by rank."""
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
    """Checked `trees` and their `leaf_votes`, in the form that the walk reads."""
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
    else:  # key each column in the spare half of `keys`, where the loop vectorizes, then spread it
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
        size = stop - start + 1  # a binary search of all rows in step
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
    silent: Array,
    totals: Array,
    reached: Array,
) -> None:
    """Walk a tile, which starts at row `first`, down every tree.

    It records each row's leaves in `reached` or, if that is empty, adds their votes to `totals`.
    `silent` is empty, or masks trees × rows that are not to vote.
    """
    # With single keys, the shift drops missing_left from a node's feature.
    shift, row_keys = unsigned(not doubled), n_columns << doubled
    places, offsets, rows, leaves = scratch[0], scratch[1], scratch[2], scratch[3]
    for tree in range(len(packed.tree_start) - 1):
        nodes = packed.nodes[packed.tree_start[tree] :]
        for row in range(n_rows):
            places[row], offsets[row], rows[row] = 0, row * row_keys, row
        n_active, n_steps = n_rows, 2 * _STEPS_AT_ONCE
        # For each row still on its way: its node, where its keys start, and its place in the tile.
        while n_active:
            # One level at a time for all rows still on their way: no load waits for the last.
            for _ in range(n_steps):
                for at in range(n_active):
                    node = nodes[places[at]]
                    key = keys[unsigned(offsets[at]) + (unsigned(node.feature) >> shift)]
                    places[at] = node.child + (key > node.key)
            for at in range(n_active):
                leaves[rows[at]] = places[at]
                offsets[at] = nodes[places[at]].key < _LEAF_KEY  # borrowed: does the row go on?
            n_walking = 0
            for at in range(n_active):
                row, goes_on, to = rows[at], offsets[at], unsigned(n_walking)
                places[to], offsets[to], rows[to] = places[at], row * row_keys, row
                n_walking += goes_on
            n_active, n_steps = n_walking, _STEPS_AT_ONCE
        if len(reached):
            for row in range(n_rows):
                reached[tree, first + row] = packed.tree_start[tree] + leaves[row]
            continue
        for row in range(n_rows):
            if len(silent) and silent[tree, first + row]:
                continue
            leaf, row_totals = nodes[leaves[row]], totals[unsigned(first + row)]
            if leaf.key == _LEAF_KEY + 1:
                row_totals[unsigned(packed.columns[leaf.entry])] += packed.amounts[leaf.entry]
                continue
            for entry in range(signed(leaf.entry), signed(leaf.entry) + leaf.key - _LEAF_KEY):
                row_totals[unsigned(packed.columns[unsigned(entry)])] += packed.amounts[
                    unsigned(entry)
                ]


def _walk(
    packed: PackedTrees,
    values: Array,
    silent: Array,
    totals: Array,
    reached: Array,
    n_jobs: int | None,
) -> None:
    matrix, n_columns = flat(values), values.shape[1]
    tile = min(
        max(_TILE_CELLS // n_columns, _FEWEST_TILE_ROWS), _MOST_TILE_ROWS, max(len(values), 1)
    )

    def work(start: int, stop: int) -> None:
        keys, scratch = np.empty(2 * tile * n_columns, np.int32), np.empty((4, tile), np.uint32)
        for first in range(start, stop, tile):
            stop_if_cancelled()
            n_rows = min(tile, stop - first)
            doubled = _fill_keys(packed, *matrix, first, n_rows, n_columns, keys)
            _walk_tile(
                packed, keys, doubled, n_columns, first, n_rows, scratch, silent, totals, reached
            )

    in_threads(work, len(values), n_jobs, len(values) * (20 * len(packed.tree_start) + n_columns))


def sum_votes(
    packed: PackedTrees, values: Array, width: int, n_jobs: int | None, silent: Array = _NOBODY
) -> Array:
    """Rows × `width` totals of `packed`'s votes for the encoded `values`, on `n_jobs` threads.

    The mask `silent`, of trees × rows, leaves votes out.
    """
    totals = np.zeros((len(values), width), np.int64)
    _walk(packed, values, silent, totals, np.empty((0, 0), np.uint32), n_jobs)
    return totals


def find_leaves(packed: PackedTrees, values: Array, n_jobs: int | None) -> Array:
    """Trees × rows: the nodes of `packed` that the encoded `values` reach, on `n_jobs` threads."""
    reached = np.empty((len(packed.tree_start) - 1, len(values)), np.uint32)
    _walk(packed, values, _NOBODY, np.empty((0, 0), np.int64), reached, n_jobs)
    return reached
