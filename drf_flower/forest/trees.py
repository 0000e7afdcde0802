"""Trees as flat arrays: the one form for memory, the wire and the model file.

All trees' nodes lie end to end in one array, one integer *code* each. A tree's nodes are in
breadth-first order, so its split number k has the children 2k + 1 and 2k + 2, and no link is
stored. A code is one of:

- 1 + 2 × cut + (1 if missing values go left): a split, with values <= threshold on the left;
- 0: a leaf that has the next row of the table `leaves`;
- -1 - c: a leaf of class c alone, which is most leaves of a full tree, and needs no row.

A *cut* is a feature and a threshold. Binned trees use the same few cuts over and over, so each is
stored once. For example, the codes [1, -1, 4, 0, -2] are the tree

    cut 0, missing right
    ├─ class 0
    └─ cut 1, missing left
       ├─ row 0 of `leaves`
       └─ class 1
"""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.checks import refuse_past, require, within
from drf_flower.compiled import Array, kernel, unsigned
from drf_flower.forest.binning import Bins
from drf_flower.forest.sparse import SparseRows, starts_of, stretches
from drf_flower.forest.splitter import LANE_SIZE
from drf_flower.limits import MAX_CLASSES, MAX_TREES, MAX_TREES_TIMES_CLASSES
from drf_flower.packet import Floats, Ints


@kernel
def _count_table_leaves(tree_sizes: Array, nodes: Array) -> int:
    """How many leaves have a row in the table, or -1 unless every node has an earlier parent."""
    first, n_leaves = 0, 0
    for size in tree_sizes:
        reached, orphans = 1, 0
        for at in range(size):
            code = nodes[unsigned(first + at)]
            orphans += at >= reached
            reached += 2 * (code > 0)
            n_leaves += code == 0
        if orphans or reached != size:
            return -1
        first += size
    return n_leaves


class Trees(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """Any number of binary trees. Those from outside must pass `check` before any other use."""

    sizes: Ints  # each tree's number of nodes
    nodes: Ints
    cut_features: Ints  # cuts are distinct, sorted by feature and threshold, and all in use
    cut_thresholds: Floats
    leaves: SparseRows  # class shares, log scores or a value
    importances: SparseRows  # by tree and feature
    vote_weights: SparseRows  # by tree and class, for weighted voting
    sites: tuple[str, ...]  # by tree: who grew it

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def none(cls) -> Self:
        """No trees at all."""
        ints, rows = np.empty(0, np.int32), SparseRows.empty(0)
        return cls(ints, ints, ints, np.empty(0), rows, rows, rows, ())

    @classmethod
    def of(
        cls,
        sizes: Array,
        nodes: Array,
        features: Array,
        thresholds: Array,
        leaves: SparseRows,
        importances: SparseRows | None = None,
        site: str = "",
    ) -> Self:
        """Trees from nodes whose cuts may be in any order, repeated or unused.

        Args:
            sizes: Each tree's number of nodes.
            nodes: Their codes.
            features: Each cut's feature.
            thresholds: Each cut's threshold.
            leaves: A row for each node of code 0.
            importances: Trees × features, on any scale.
            site: Who grew the trees.
        """
        nodes, features, thresholds = _tidy_cuts(nodes, features, thresholds)
        nothing = SparseRows.empty(len(sizes))
        return cls(
            sizes.astype(np.int32),
            nodes,
            features,
            thresholds,
            leaves,
            importances.shares() if importances else nothing,
            nothing,
            (site,) * len(sizes),
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The trees of all `parts`, in order."""
        offsets = starts_of(np.array([len(part.cut_features) for part in parts])).tolist()
        nodes = [
            part.nodes + (part.nodes > 0) * np.int32(2 * offset)
            for part, offset in zip(parts, offsets, strict=False)
        ]
        return cls(
            np.concatenate([part.sizes for part in parts]),
            *_tidy_cuts(
                np.concatenate(nodes),
                np.concatenate([part.cut_features for part in parts]),
                np.concatenate([part.cut_thresholds for part in parts]),
            ),
            SparseRows.join([part.leaves for part in parts]),
            SparseRows.join([part.importances for part in parts]),
            SparseRows.join([part.vote_weights for part in parts]),
            tuple(site for part in parts for site in part.sites),
        )

    def take(self, indices: Sequence[int] | Array) -> Self:
        """The trees at `indices`, in that order."""
        chosen = np.asarray(indices, dtype=np.intp)
        trees = np.split(self.nodes, starts_of(self.sizes)[1:-1])
        n_rows = np.array([np.count_nonzero(tree == 0) for tree in trees])
        nodes = np.concatenate([self.nodes[:0], *(trees[at] for at in chosen)])
        return type(self)(
            self.sizes[chosen],
            *_tidy_cuts(nodes, self.cut_features, self.cut_thresholds),
            self.leaves.take(stretches(starts_of(n_rows)[chosen], n_rows[chosen])),
            self.importances.take(chosen),
            self.vote_weights.take(chosen),
            tuple(self.sites[at] for at in chosen),
        )

    @property
    def leaf_counts(self) -> Array:
        """How many leaves each tree has."""
        return np.asarray((self.sizes.astype(np.int64) + 1) // 2)

    def parents(self) -> Array:
        """By node, the index in `nodes` of its parent, or -1 for a root."""
        parents = np.zeros(len(self.nodes), np.int64)
        parents[starts_of(self.sizes)[:-1]] = -1
        parents[parents == 0] = np.repeat(np.flatnonzero(self.nodes > 0), 2)
        return parents

    def left_children(self) -> Array:
        """By node, the index in `nodes` of a split's left child. A leaf's item means nothing."""
        # Before a split's children come all earlier splits' children, and the roots so far.
        trees = np.repeat(np.arange(len(self)), self.sizes)
        return np.asarray(2 * np.cumsum(self.nodes > 0) - 1 + trees)

    def depths(self) -> Array:
        """By node, how many splits lie above it."""
        is_split, depths = self.nodes > 0, np.zeros(len(self.nodes), np.int32)
        left, level, depth = self.left_children(), starts_of(self.sizes)[:-1], 0
        while len(level := left[level[is_split[level]]]):
            level, depth = np.append(level, level + 1), depth + 1
            depths[level] = depth
        return depths

    def leaf_numbers(self) -> Array:
        """By node, the row in `leaves` of each leaf that has one."""
        return np.cumsum(self.nodes == 0, dtype=np.int64) - 1

    def with_leaves(self, leaves: SparseRows) -> Self:
        """The same splits, with one row of `leaves` for every leaf, in node order."""
        return replace(self, nodes=np.maximum(self.nodes, 0), leaves=leaves)

    def with_vote_weights(self, weights: Array) -> Self:
        """The same trees, with `weights` (trees × classes) for weighted voting."""
        return replace(self, vote_weights=SparseRows.of(weights.astype(np.float32)))

    def check(self, n_features: int, width: int, shares: bool) -> None:
        """Raise ValueError unless kernels can safely run on these trees.

        Args:
            n_features: The columns of the rows that they will see.
            width: How many numbers a leaf holds.
            shares: Whether leaves must be class shares. Otherwise each needs a row of `leaves`.
        """
        n_trees, features, thresholds = len(self), self.cut_features, self.cut_thresholds
        require(1 <= n_trees <= MAX_TREES, f"there must be 1 to {MAX_TREES:,} trees")
        refuse_past(MAX_TREES_TIMES_CLASSES, n_trees * width, "trees × classes")
        sized = within(self.sizes, 1, 2**31) and self.sizes.sum(dtype=np.int64) == len(self.nodes)
        require(sized and len(self.sites) == n_trees, "the trees have the wrong sizes")
        require(len(features) == len(thresholds), "the cuts have the wrong sizes")
        require(within(features, 0, n_features - 1), "a split uses an unknown feature")
        require(within(thresholds, -np.inf, np.inf), "a threshold is NaN")
        rising = np.where(
            np.diff(features), np.diff(features) > 0, thresholds[1:] > thresholds[:-1]
        )
        require(rising.all(), "the cuts are out of order")
        known = within(self.nodes, -width if shares else 0, 2 * len(features))
        require(known, "a node names an unknown cut or class")
        n_leaves = _count_table_leaves(self.sizes, self.nodes)
        require(n_leaves >= 0, "a node has no parent, or a child out of range")
        self.leaves.check("leaves", n_leaves, width, *((0, 1) if shares else (-1e100, 1e100)))
        if shares and n_leaves:
            require(within(self.leaves.sizes, 1, width), "a leaf is empty")
            totals = np.add.reduceat(self.leaves.values, starts_of(self.leaves.sizes)[:-1])
            require(within(totals, 0.999, 1.001), "a leaf's shares do not add up to 1")
        self.importances.check("importances", n_trees, n_features, 0, 1)
        self.vote_weights.check("vote weights", n_trees, width, 0, 1)


def breadth_first(children: Array, n_trees: int) -> tuple[Array, Array]:
    """The order that Trees wants for linked nodes, and each tree's size.

    The first n_trees nodes are the roots. `children` is nodes × 2, with -1 for a leaf.
    """
    levels, owners = [np.arange(n_trees)], [np.arange(n_trees)]
    while len(levels[-1]):
        below = children[levels[-1]].ravel()
        levels.append(below[below >= 0])
        owners.append(np.repeat(owners[-1], 2)[below >= 0])
    trees = np.concatenate(owners)
    return np.concatenate(levels)[np.argsort(trees, kind="stable")], np.bincount(trees)


def _used_cuts(nodes: Array, n_cuts: int) -> Array:
    """The cuts that any of `nodes` splits on."""
    # Leaves' negative codes land in spare room at the end, which is faster than masking them out.
    seen = np.zeros(1 + 2 * n_cuts + MAX_CLASSES, bool)
    seen[nodes] = True
    # A cut has two codes. Read as one uint16, their flags are nonzero if either is set.
    return np.flatnonzero(seen[1 : 1 + 2 * n_cuts].view(np.uint16))


def _renumber(nodes: Array, n_cuts: int, old: Array, new: Array) -> Array:
    """`nodes`, with each of the `old` cuts replaced by the `new` one beside it."""
    codes = np.zeros(1 + 2 * n_cuts + MAX_CLASSES, np.int32)
    codes[-MAX_CLASSES:] = np.arange(-MAX_CLASSES, 0)
    codes[1 + 2 * old], codes[2 + 2 * old] = 1 + 2 * new, 2 + 2 * new
    return np.asarray(codes[nodes])


def _tidy_cuts(nodes: Array, features: Array, thresholds: Array) -> tuple[Array, Array, Array]:
    """The nodes, features and thresholds, with cuts that are sorted, distinct and all in use."""
    used = _used_cuts(nodes, len(features))
    # Complex numbers sort by real, then imaginary part, and a stable sort is quick on sorted runs.
    keys = features[used].astype(np.complex128)
    keys.imag = thresholds[used]
    cuts, _, new = np.unique(keys, return_index=True, return_inverse=True)
    return _renumber(nodes, len(features), used, new), cuts.real.astype(np.int32), cuts.imag.copy()


def on_edges(
    bins: Bins, sizes: Array, nodes: Array, leaves: SparseRows, gains: SparseRows, site: str = ""
) -> Trees:
    """Trees from nodes made by `split_code`. They keep only the edges that they use.

    Args:
        bins: Those that the trees were grown on.
        sizes: Each tree's number of nodes.
        nodes: Their codes.
        leaves: A row for each node of code 0.
        gains: Trees × features: the decrease in impurity.
        site: Who grew the trees.
    """
    features = np.repeat(bins.lane_features.astype(np.int32), LANE_SIZE)
    return Trees.of(sizes, nodes, features, bins.edges.ravel(), leaves, gains, site)
