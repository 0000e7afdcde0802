"""Prediction's kernels: trees packed for speed, and rows walked through them a tile at a time.

Values and thresholds are compared as 32-bit keys that keep their order exactly. A key is a value
rounded up to single precision, or, for a feature with finer thresholds, its rank among them.
"""

from typing import Any, NamedTuple

import numpy as np

from drf_flower.forest.compiled import Array, flat, inlined, kernel, signed, unsigned
from drf_flower.forest.threads import in_threads
from drf_flower.forest.trees import Trees, starts_of

_MISSING_KEY = 2**31 - 1  # adding 1 wraps it to the lowest key, which sends it left
_TILE_CELLS = 2**17
_NODE = np.dtype([("child", np.uint32), ("feature", np.uint32), ("key", np.int32)])
_single: Any = np.float32
_int32: Any = np.int32


class Packed(NamedTuple):
    """A split has its left child, 2 × feature + missing_left, and its threshold's key.

    A leaf has child 0, and in the other two fields the stretch of entries that it votes with.
    """

    nodes: Array
    tree_start: Array
    ranked: Array  # for each feature with fine thresholds: its index, first cut and last cut + 1
    thresholds: Array
    columns: Array
    amounts: Array


class Ballots(NamedTuple):
    """What leaves add to the totals, as integers."""

    leaf_sizes: Array
    columns: Array
    amounts: Array
    first_pure: Array  # by tree: the entry of a leaf of class 0 alone; other classes follow it


@inlined
def _key(value: float) -> Any:
    single = _single(value)
    bits = single.view(_int32)
    key = _int32((-(bits & _MISSING_KEY) if bits < 0 else bits) + (single < value))
    return key if value == value else _int32(_MISSING_KEY)


@kernel
def _pack_nodes(
    sizes: Array, codes: Array, cuts: tuple[Array, Array, Array], ballots: Ballots, nodes: Array
) -> None:
    features, thresholds, ranks = cuts
    at, n_leaves, entry = 0, 0, 0
    for tree in range(len(sizes)):
        child = 1
        for _ in range(sizes[tree]):
            code, node = codes[at], nodes[at]
            at += 1
            if code > 0:
                cut = (code - 1) >> 1
                node.child, node.feature = child, 2 * features[cut] + ((code - 1) & 1)
                node.key = ranks[cut] if ranks[cut] >= 0 else _key(thresholds[cut])
                child += 2
            elif code < 0:
                own = ballots.first_pure[tree] - 1 - code
                node.child, node.feature, node.key = 0, own, own + 1
            else:
                node.child, node.feature, node.key = 0, entry, entry + ballots.leaf_sizes[n_leaves]
                entry += ballots.leaf_sizes[n_leaves]
                n_leaves += 1


def pack_trees(trees: Trees, ballots: Ballots) -> Packed:
    features, thresholds = trees.cut_features, trees.cut_thresholds
    with np.errstate(over="ignore"):
        fine = np.unique(features[thresholds.astype(np.float32) != thresholds])
    first, last = np.searchsorted(features, fine), np.searchsorted(features, fine, "right")
    ranks = np.where(
        np.isin(features, fine), np.arange(len(features)) - np.searchsorted(features, features), -1
    )
    nodes = np.empty(len(trees.nodes), _NODE)
    _pack_nodes(trees.sizes, trees.nodes, (features, thresholds, ranks), ballots, nodes)
    ranked = np.column_stack([fine, first, last]).astype(np.int64, order="C")
    return Packed(
        nodes, starts_of(trees.sizes), ranked, thresholds, ballots.columns, ballots.amounts
    )


@kernel
def _fill_keys(
    packed: Packed,
    cells: Array,
    row_stride: int,
    column_stride: int,
    first: int,
    n_rows: int,
    n_columns: int,
    keys: Array,
) -> tuple[int, int]:
    """Key a tile of rows, laid out as the input is. Returns its row and column strides."""
    by_row = column_stride == 1
    n_lines, length = (1, n_rows * n_columns) if by_row else (n_columns, n_rows)
    for line in range(n_lines):
        source, target = cells[first * row_stride + line * column_stride :], keys[line * length :]
        for at in range(length):
            target[at] = _key(source[at])
    row_step, column_step = (n_columns, 1) if by_row else (1, n_rows)
    for index in range(len(packed.ranked)):
        feature, start, stop = (
            packed.ranked[index, 0],
            packed.ranked[index, 1],
            packed.ranked[index, 2],
        )
        for row in range(n_rows):
            value = cells[(first + row) * row_stride + feature * column_stride]
            at, size = start, stop - start + 1
            while size > 1:
                half = size >> 1
                at += half * (packed.thresholds[unsigned(at + half - 1)] < value)
                size -= half
            if value == value:
                keys[row * row_step + feature * column_step] = at - start
    return row_step, column_step


@kernel
def _walk_tile(
    packed: Packed,
    keys: Array,
    row_step: int,
    column_step: int,
    first: int,
    n_rows: int,
    scratch: Array,
    totals: Array,
    reached: Array,
) -> None:
    active, places = scratch[0], scratch[1]
    for tree in range(len(packed.tree_start) - 1):
        nodes = packed.nodes[packed.tree_start[tree] :]
        for row in range(n_rows):
            active[row], places[row] = row, 0
        # One level at a time for all rows still on their way: no load waits for the one before.
        n_active = n_rows if nodes[0].child else 0
        while n_active:
            n_left = 0
            for at in range(n_active):
                row = active[at]
                node = nodes[places[row]]
                key = keys[unsigned(row * row_step + signed(node.feature >> 1) * column_step)]
                place = unsigned(node.child + (_int32(key + (node.feature & 1)) > node.key))
                places[row], active[unsigned(n_left)] = place, row
                n_left += nodes[place].child != 0
            n_active = n_left
        if len(reached):
            for row in range(n_rows):
                reached[tree, first + row] = packed.tree_start[tree] + places[row]
            continue
        for row in range(n_rows):
            leaf, own = nodes[places[row]], totals[unsigned(first + row)]
            entry = signed(leaf.feature)
            while entry < leaf.key:
                own[unsigned(packed.columns[unsigned(entry)])] += packed.amounts[unsigned(entry)]
                entry += 1


def _walk(packed: Packed, values: Array, totals: Array, reached: Array, n_jobs: int | None) -> None:
    matrix, n_columns = flat(values), values.shape[1]
    tile = min(max(_TILE_CELLS // n_columns, 128), 8192, max(len(values), 1))

    def work(start: int, stop: int) -> None:
        keys, scratch = np.empty(tile * n_columns, np.int32), np.empty((2, tile), np.uint32)
        for first in range(start, stop, tile):
            n_rows = min(tile, stop - first)
            steps = _fill_keys(packed, *matrix, first, n_rows, n_columns, keys)
            _walk_tile(packed, keys, *steps, first, n_rows, scratch, totals, reached)

    in_threads(work, len(values), n_jobs, len(values) * (20 * len(packed.tree_start) + n_columns))


def sum_votes(packed: Packed, values: Array, width: int, n_jobs: int | None) -> Array:
    totals = np.zeros((len(values), width), np.int64)
    _walk(packed, values, totals, np.empty((0, 0), np.uint32), n_jobs)
    return totals


def find_leaves(packed: Packed, values: Array, n_jobs: int | None) -> Array:
    reached = np.empty((len(packed.tree_start) - 1, len(values)), np.uint32)
    _walk(packed, values, np.empty((0, 0), np.int64), reached, n_jobs)
    return reached
