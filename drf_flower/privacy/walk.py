"""Rows walked down a coordinator's trees, in the same number of steps whatever they hold.

The predictor stops walking a row once it has arrived, so trees with one long path would make a
reply slower if some row takes that path. Here every row takes as many steps as its tree is deep,
no step branches on a value, and every leaf holds as many numbers.
"""

from typing import NamedTuple, Self

import numpy as np

from drf_flower.checks import refuse_past, require
from drf_flower.compiled import Array, kernel, unsigned
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees

MAX_DEPTH = 128  # the deepest honest tree is the histogram of a column with 100 categories
_TILE_ROWS = 256  # move down a tree together, so that no load waits for the last


class Paths(NamedTuple):
    """Trees as the walk reads them. A leaf is its own left child, and sends every row left."""

    roots: Array  # by tree, like `depths`; the rest are by node
    depths: Array
    left: Array  # the right child follows it
    features: Array
    thresholds: Array
    missing_right: Array
    leaves: Array  # a leaf's number among all leaves

    @classmethod
    def of(cls, trees: Trees) -> Self:
        """From checked `trees`. Raises ValueError if any is deeper than MAX_DEPTH."""
        roots, splits = starts_of(trees.sizes)[:-1].astype(np.int64), trees.nodes > 0
        tree_of = np.repeat(np.arange(len(trees)), trees.sizes)
        earlier: Array = np.cumsum(splits) - splits
        first_child = (roots - 2 * earlier[roots] + 1)[tree_of] + 2 * earlier
        left = np.where(splits, first_child, np.arange(len(splits)))
        depths, level, depth = np.zeros(len(trees), np.int64), roots, 0
        while len(level := level[splits[level]]):
            depth += 1
            refuse_past(MAX_DEPTH, depth, "levels in a tree")
            depths[tree_of[level]] = depth
            level = np.concatenate([left[level], left[level] + 1])
        cuts = np.where(splits, (trees.nodes - 1) >> 1, -1)
        return cls(
            roots,
            depths,
            left.astype(np.uint32),
            np.append(trees.cut_features, 0)[cuts].astype(np.uint32),
            np.append(trees.cut_thresholds, np.inf)[cuts],
            splits & (trees.nodes % 2 == 1),
            trees.leaf_numbers(),
        )

    def starts_with(self, other: Self) -> bool:
        """Whether its first trees are those of `other`."""
        pairs = zip(self, other, strict=True)
        return all(np.array_equal(whole[: len(part)], part) for whole, part in pairs)

    def after(self, n_trees: int) -> Self:
        """Without the first `n_trees` trees. Leaves keep their numbers."""
        return self._replace(roots=self.roots[n_trees:], depths=self.depths[n_trees:])


@kernel
def _walk(
    paths: Paths, values: Array, by_row: Array, by_leaf: Array, to_leaves: bool, places: Array
) -> None:
    left, features, thresholds = paths.left, paths.features, paths.thresholds
    for first in range(0, len(values), len(places)):
        tile, tile_amounts = values[first : first + len(places)], by_row[first:]
        for tree in range(len(paths.roots)):
            for row in range(len(tile)):
                places[row] = paths.roots[tree]
            for _ in range(paths.depths[tree]):
                for row in range(len(tile)):
                    node = places[row]
                    value = tile[row, features[node]]
                    missing = (value != value) & paths.missing_right[node]
                    places[row] = left[node] + ((value > thresholds[node]) | missing)
            for row in range(len(tile)):
                leaf = unsigned(paths.leaves[places[row]])
                for at in range(by_row.shape[1]):
                    if to_leaves:
                        by_leaf[leaf, at] += tile_amounts[row, at]
                    else:
                        tile_amounts[row, at] += by_leaf[leaf, at]


def add_along(paths: Paths, values: Array, by_row: Array, by_leaf: Array, to_leaves: bool) -> None:
    """Add integers between rows and the leaves that they reach, in place.

    Args:
        paths: Trees that were checked against the rows' schema.
        values: The encoded rows.
        by_row: Rows × k int64.
        by_leaf: Leaves × k int64.
        to_leaves: Add each row's numbers to its leaves, and not each leaf's to its rows.
    """
    fits = by_row.shape == (len(values), by_leaf.shape[1]) and len(by_leaf) > paths.leaves[-1]
    require(fits and values.shape[1] > paths.features.max(), "the amounts do not fit")
    values = np.ascontiguousarray(values, np.float64)
    _walk(paths, values, by_row, by_leaf, to_leaves, np.empty(_TILE_ROWS, np.uint32))
