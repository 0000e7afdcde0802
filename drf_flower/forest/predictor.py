"""The predictor: trees packed for speed, and rows walked through them a tile at a time.

Walking one row down one tree is slow, because each load waits for the last and each branch is a
guess. So a *tile* of rows moves down a tree together, in two ways, and neither has a branch:

- A split that many of the rows reach is *swept*: vector instructions compare its whole column.
- Below those splits, each row that is still on its way takes a *step*, and then each another.

Values and thresholds are compared as 32-bit *keys* that keep their order exactly. A key is a value
rounded up to single precision, read as an integer. That is exact for thresholds that are themselves
single precision. For a feature with finer thresholds, a key is the value's rank among them.

A missing value has the highest key, and so goes right. For splits that send it left, a tile with
missing values holds each column twice, and in the second copy a missing value has the lowest key.

Leaves vote with integers, so totals do not depend on the order of trees, threads or ranks.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, flat, inlined, kernel, prefetch, signed, unsigned
from drf_flower.compiled.transposition import SQUARE, transpose_square
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees
from drf_flower.threads import in_threads, stop_if_cancelled

_MISSING_KEY = 0x7F800001  # just above infinity's
_TILE_CELLS = 2**16  # 256 KiB of keys, which stay in the cache while every tree reads them
_FEWEST_TILE_ROWS = 128  # enough to repay loading a tree, however wide the table
_MOST_TILE_ROWS = 4096  # the walk keeps 8 bytes a row, and these fill the first cache
_SWEPT_SHARE = 24  # a step costs a row about as much as this many sweeps do
_SPLIT = np.dtype([("children", "i4", 2), ("feature", "u4"), ("key", "i4")])
_SPLITS_PER_LINE = 4  # of the cache
_NOBODY = np.empty((0, 0), bool)
_single: Any = np.float32
_int32: Any = np.int32


class PackedTrees(NamedTuple):
    """A forest as the walk reads it. Leaves have no record, only a *label* that the packer chose.

    A *place* is a split's number within its tree, or -1 - label for a leaf. A split has:

    children  the places to its left and right
    feature   2 × feature + missing_left
    key       its threshold's key
    """

    splits: Array
    tree_start: Array  # each tree's first split, and last the number of splits
    roots: Array  # the place at which each tree starts
    ranked: Array  # for each feature with fine thresholds: its index, first cut and last cut + 1
    thresholds: Array  # by cut


class LeafVotes(NamedTuple):
    """What leaves add to the totals, by label. An entry of a vote adds an integer to a column."""

    starts: Array  # each vote's first entry, and last the number of entries
    columns: Array
    amounts: Array
    one_each: bool  # whether every vote has one entry, so that the walk need not read `starts`


_NO_VOTES = LeafVotes(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int64), False)


@inlined
def _key(value: float) -> Any:
    """An int32 that orders as `value` does after rounding up to single precision."""
    single = _single(value)
    bits = single.view(_int32)
    key = _int32((-(bits & 0x7FFFFFFF) if bits < 0 else bits) + (single < value))
    return key if value == value else _int32(_MISSING_KEY)


@kernel
def _pack_splits(
    codes: Array, labels: Array, features: Array, ranks: Array, packed: PackedTrees
) -> None:
    """Fill `packed` from Trees' codes. A cut's rank is -1 unless its feature is keyed by rank."""
    at = 0
    for tree in range(len(packed.roots)):
        splits, n_splits = packed.splits[packed.tree_start[tree] :], 0
        for node in range(2 * (packed.tree_start[tree + 1] - packed.tree_start[tree]) + 1):
            code, place = codes[at], -1 - labels[at]
            at += 1
            if code > 0:
                cut, split, place = (code - 1) >> 1, splits[n_splits], n_splits
                split.feature = 2 * features[cut] + ((code - 1) & 1)
                split.key = ranks[cut] if ranks[cut] >= 0 else _key(packed.thresholds[cut])
                n_splits += 1
            if node:
                splits[(node - 1) >> 1].children[(node - 1) & 1] = place
            else:
                packed.roots[tree] = place


def pack_trees(trees: Trees, labels: Array) -> PackedTrees:
    """Checked `trees` in the form that the walk reads. `labels` has each leaf's, by node."""
    features, thresholds = trees.cut_features, trees.cut_thresholds
    with np.errstate(over="ignore"):
        fine = np.unique(features[thresholds.astype(np.float32) != thresholds])
    first, last = np.searchsorted(features, fine), np.searchsorted(features, fine, "right")
    ranks = np.where(
        np.isin(features, fine), np.arange(len(features)) - np.searchsorted(features, features), -1
    )
    ranked = np.column_stack([fine, first, last]).astype(np.int64, order="C")
    tree_start, roots = starts_of(trees.sizes // 2), np.empty(len(trees), np.int32)
    packed = PackedTrees(np.empty(tree_start[-1], _SPLIT), tree_start, roots, ranked, thresholds)
    _pack_splits(trees.nodes, labels.astype(np.int32, copy=False), features, ranks, packed)
    return packed


@kernel
def _fill_keys(
    cells: Array,
    row_stride: int,
    column_stride: int,
    n_rows: int,
    n_columns: int,
    keys: Array,
    spare: Array,
) -> bool:
    """Key the first rows of `cells` into `keys`: columns × rows. Returns whether any is missing.

    Both `keys` and `spare` have room for whole squares past their last row and column.
    """
    length, highest = keys.shape[1], _int32(0)
    # A run is a stretch of neighbouring cells: a column, or else SQUARE whole rows.
    by_row = column_stride == 1
    for run in range(-(-n_rows // SQUARE) if by_row else n_columns):
        row = run * SQUARE
        source = cells[row * row_stride if by_row else run * column_stride :]
        target = spare if by_row else keys[run]
        for at in range(min(SQUARE, n_rows - row) * n_columns if by_row else n_rows):
            key = _key(source[at])
            target[at], highest = key, max(highest, key)
        for column in range(0, n_columns * by_row, SQUARE):
            transpose_square(spare, column, n_columns, keys, column * length + row, length)
    return bool(highest == _MISSING_KEY)


@kernel
def _rank_keys(
    packed: PackedTrees,
    cells: Array,
    row_stride: int,
    column_stride: int,
    n_rows: int,
    keys: Array,
    ranks: Array,
) -> None:
    """Give ranks in place of keys to the features with fine thresholds. `ranks` is scratch."""
    for index in range(len(packed.ranked)):
        feature, start, stop = (
            packed.ranked[index, 0],
            packed.ranked[index, 1],
            packed.ranked[index, 2],
        )
        source = cells[feature * column_stride :]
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
            if keys[feature, row] != _MISSING_KEY:
                keys[feature, row] = ranks[row]


def _double_keys(keys: Array, n_columns: int) -> None:
    """Hold each column twice: for splits that send missing values right, and left."""
    right, left = keys[: 2 * n_columns : 2], keys[1 : 2 * n_columns : 2]
    right[:] = keys[:n_columns]
    # With all its bits flipped, the missing key is the lowest.
    np.bitwise_xor(right, (right == _MISSING_KEY) * _int32(-1), out=left)


@inlined
def _sweep(splits: Array, place: int, column: Array, places: Array) -> Any:
    """Move the rows at `place` to the children of its split. Returns how many go right."""
    # All in 32 bits, so that a vector holds as many rows as it can.
    split, here, past_last, n_right = splits[place], _int32(place), _int32(len(splits)), _int32(0)
    key, left, right = split.key, split.children[0], split.children[1]
    for row in range(len(places)):
        is_here, goes_right = places[row] == here, column[row] > key
        # The `min` changes no place. It keeps LLVM from masked stores, which are slow on many AMDs.
        elsewhere = min(places[row], past_last)
        places[row] = (right if goes_right else left) if is_here else elsewhere
        n_right = _int32(n_right + (is_here & goes_right))
    return n_right


@kernel
def _walk_tile(
    packed: PackedTrees,
    votes: LeafVotes,
    keys: Array,
    doubled: bool,
    first: int,
    places: Array,
    rows: Array,
    silent: Array,
    totals: Array,
    reached: Array,
) -> None:
    """Walk a tile, which starts at row `first`, down every tree.

    `places` and `rows` are scratch space, with an item for each row.
    It records each row's labels in `reached` or, if that is empty, adds their votes to `totals`.
    `silent` is empty, or masks trees × rows that are not to vote.
    """
    n_rows = len(places)
    shift = unsigned(not doubled)  # with single columns, it drops missing_left from a feature
    crowd = n_rows // _SWEPT_SHARE + 4  # the fewest rows at a split that repay a sweep
    for tree in range(len(packed.roots)):
        splits = packed.splits[packed.tree_start[tree] : packed.tree_start[tree + 1]]
        for row in range(n_rows):
            places[row] = packed.roots[tree]
        # For now `rows` is a stack of crowded splits, each with its number of rows.
        n_stacked = 0
        if len(splits) and n_rows >= crowd:
            rows[0], rows[1], n_stacked = 0, n_rows, 2
        while n_stacked:
            n_stacked -= 2
            place, n_here = rows[n_stacked], rows[n_stacked + 1]
            split = splits[place]
            n_right = _sweep(splits, place, keys[unsigned(split.feature) >> shift], places)
            for side in range(2):
                n_there = n_right if side else n_here - n_right
                if n_there >= crowd and split.children[side] >= 0:
                    rows[n_stacked], rows[n_stacked + 1] = split.children[side], n_there
                    n_stacked += 2
        n_walking = 0  # from here, `rows` lists those that are not yet in a leaf
        for row in range(n_rows):
            # Steps jump about in the tree, so the processor cannot tell what to load ahead.
            prefetch(splits, min(row * _SPLITS_PER_LINE, len(splits)))
            rows[unsigned(n_walking)] = row
            n_walking += places[row] >= 0
        while n_walking:
            n_stepping, n_walking = n_walking, 0
            for at in range(n_stepping):
                row = rows[unsigned(at)]
                split = splits[unsigned(places[row])]
                key = keys[unsigned(split.feature) >> shift, row]
                child = split.children[unsigned(key > split.key)]
                places[row], rows[unsigned(n_walking)] = child, row
                n_walking += child >= 0
        if len(reached):
            for row in range(n_rows):
                reached[tree, first + row] = -1 - places[row]
            continue
        for row in range(n_rows):
            if len(silent) and silent[tree, first + row]:
                continue
            label, row_totals = unsigned(-1 - places[row]), totals[unsigned(first + row)]
            if votes.one_each:
                row_totals[unsigned(votes.columns[label])] += votes.amounts[label]
                continue
            entry, stop = unsigned(votes.starts[label]), unsigned(votes.starts[label + unsigned(1)])
            while entry < stop:
                row_totals[unsigned(votes.columns[entry])] += votes.amounts[entry]
                entry += unsigned(1)


def _walk(
    packed: PackedTrees,
    votes: LeafVotes,
    values: Array,
    silent: Array,
    totals: Array,
    reached: Array,
    n_jobs: int | None,
) -> None:
    (cells, row_stride, column_stride), n_columns = flat(values), values.shape[1]
    usual_rows = min(max(_TILE_CELLS // n_columns, _FEWEST_TILE_ROWS), _MOST_TILE_ROWS)

    def work(start: int, stop: int) -> None:
        # Tiles of one size, since a small last one would load every tree for few rows.
        n_tiles = max(1, round((stop - start) / usual_rows))
        tile = SQUARE * max(1, math.ceil((stop - start) / n_tiles / SQUARE))
        length = tile | SQUARE  # an odd number of lines spreads the columns over the cache
        keys = _aligned((2 * n_columns + SQUARE) * length).reshape(-1, length)
        spare, rows = _aligned(max(tile, SQUARE * (n_columns + 1))), np.empty(tile, np.uint32)
        for first in range(start, stop, tile):
            stop_if_cancelled()
            n_rows = min(tile, stop - first)
            source = cells[first * row_stride :], row_stride, column_stride, n_rows
            doubled = _fill_keys(*source, n_columns, keys, spare)
            if len(packed.ranked):
                _rank_keys(packed, *source, keys, spare)
            if doubled:
                _double_keys(keys, n_columns)
            places = spare[:n_rows]
            _walk_tile(packed, votes, keys, doubled, first, places, rows, silent, totals, reached)

    in_threads(work, len(values), n_jobs, len(values) * (15 * len(packed.roots) + n_columns))


def _aligned(size: int) -> Array:
    """Room for `size` int32 that starts on a line of the cache, so that no vector spans two."""
    room = np.empty(size + 15, np.int32)
    return room[-room.ctypes.data % 64 // 4 :][:size]


def sum_votes(
    packed: PackedTrees,
    votes: LeafVotes,
    values: Array,
    width: int,
    n_jobs: int | None,
    silent: Array = _NOBODY,
) -> Array:
    """Rows × `width` totals of `packed`'s `votes` for the encoded `values`, on `n_jobs` threads.

    The mask `silent`, of trees × rows, leaves votes out.
    """
    totals = np.zeros((len(values), width), np.int64)
    _walk(packed, votes, values, silent, totals, np.empty((0, 0), np.uint32), n_jobs)
    return totals


def find_leaves(packed: PackedTrees, values: Array, n_jobs: int | None) -> Array:
    """Trees × rows: the labels of `packed` that the encoded `values` reach, on `n_jobs` threads."""
    reached = np.empty((len(packed.roots), len(values)), np.uint32)
    _walk(packed, _NO_VOTES, values, _NOBODY, np.empty((0, 0), np.int64), reached, n_jobs)
    return reached
