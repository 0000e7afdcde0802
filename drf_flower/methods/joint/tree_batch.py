"""The coordinator's record of the trees that grow together."""

import numpy as np

from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import Scale
from drf_flower.forest.binning import Bins
from drf_flower.forest.grower import Rules
from drf_flower.forest.sparse import SparseRows, starts_of, stretches
from drf_flower.forest.splitter import LANE_SIZE
from drf_flower.forest.trees import Trees, breadth_first, on_edges
from drf_flower.methods.joint.splitter import HIGH, LOW, MAY_MISS, Decisions, Level
from drf_flower.schema import Schema


class TreeBatch:
    """The nodes made so far. They are numbered as they come: the roots, then pairs of children."""

    def __init__(self, roots: Level, schema: Schema, rules: Rules) -> None:
        self._schema, self._rules = schema, rules
        self.roots, self.n_nodes, self.n_levels = roots, len(roots.ids), 0
        self.splits: list[tuple[Array, Array, Array]] = []
        self.counts: list[SparseRows] = []
        self.amounts: list[Array] = []

    def descend(self, level: Level, made: Decisions) -> tuple[Level, Array]:
        """Record the splits. Returns the next open nodes, and which sides of each node they are."""
        self.n_levels += 1
        split = made.splits > 0
        # Each node has two successors here. Without a split, the first is the node itself.
        sizes = np.diff(level.class_start)
        left = np.where(np.repeat(split, sizes), made.left_counts, level.counts)
        entries = stretches(np.repeat(level.class_start[:-1], 2), np.repeat(sizes, 2))
        successor = np.repeat(np.arange(2 * len(sizes)), np.repeat(sizes, 2))
        counts = np.where(successor & 1, (level.counts - left)[entries], left[entries])
        held = np.flatnonzero(counts)
        n_classes = np.bincount(successor[held], minlength=2 * len(sizes)).astype(np.int32)
        table = SparseRows(n_classes, level.classes[entries[held]], counts[held].astype(np.float64))
        n_rows = np.bincount(successor, counts).astype(np.int64)
        left_amounts = np.where(split, made.left_amounts, level.amounts)
        amounts = np.column_stack([left_amounts, level.amounts - left_amounts]).ravel()
        depths = np.repeat(level.depths + split, 2)

        born = np.flatnonzero(np.repeat(split, 2))
        ids = np.repeat(level.ids, 2)
        ids[born] = self.n_nodes + np.arange(len(born))
        self.n_nodes += len(born)
        self.splits.append((level.ids[split], made.splits[split], made.gains[split]))
        self.counts.append(table.take(born))
        self.amounts.append(amounts[born])

        stays = self._is_open(n_rows, n_classes, depths).reshape(-1, 2) & split[:, None]
        stays[:, 0] |= made.retry
        kept = np.flatnonzero(stays)
        parents, sides, own = kept >> 1, kept & 1, table.take(kept)
        reach, new = level.reach.take(parents, axis=0), np.flatnonzero(split[parents])
        codes, side = made.splits[parents[new]] - 1, sides[new]
        lanes = codes // (2 * LANE_SIZE)
        reach[new, lanes, np.where(side, LOW, HIGH)] = made.gap[parents[new], side]
        reach[new, lanes, MAY_MISS] &= side != codes & 1
        keys = np.where(
            split[parents],
            level.keys[parents] * 0x2545F4914F6CDD1D + sides + 1,
            level.keys[parents],
        )
        following = Level(
            ids=ids[kept],
            keys=keys ^ (keys >> 29),
            depths=depths[kept],
            attempts=np.where(split[parents], 0, level.attempts[parents] + 1),
            n_rows=n_rows[kept],
            amounts=amounts[kept],
            class_start=starts_of(own.sizes),
            classes=own.columns,
            counts=own.values.astype(np.int64),
            reach=reach,
        )
        return following, (stays[:, 0] + 2 * stays[:, 1]).astype(np.int32)

    def _is_open(self, n_rows: Array, n_classes: Array, depths: Array) -> Array:
        mixed = n_classes > (self._schema.task.statistic == "counts")
        return np.asarray(
            mixed & (n_rows >= self._rules.min_split) & (depths < self._rules.max_depth)
        )

    def trees(self, bins: Bins, scale: Scale) -> Trees:
        """The trees so far. Nodes that are still open become leaves."""
        n_trees, schema = len(self.roots.ids), self._schema
        split_ids, splits, gains = map(np.concatenate, zip(*self.splits, strict=True))
        children = np.full((self.n_nodes, 2), -1)
        children[split_ids] = n_trees + np.arange(2 * len(split_ids)).reshape(-1, 2)
        order, sizes = breadth_first(children, n_trees)
        codes, gain_of = np.zeros(self.n_nodes, np.int32), np.zeros(self.n_nodes)
        codes[split_ids], gain_of[split_ids] = splits, gains
        nodes, roots = codes[order], self.roots
        # A root that drew fewer rows than a leaf needs says nothing.
        enough = roots.n_rows >= self._rules.min_leaf
        root_counts = np.where(enough[:, None], roots.counts.reshape(n_trees, -1), 1)
        held = SparseRows.join([SparseRows.of(root_counts), *self.counts])
        is_leaf = nodes == 0
        leaf_ids = order[is_leaf]
        if schema.task.statistic == "counts":
            pure = held.sizes[leaf_ids] == 1
            nodes[is_leaf] = np.where(pure, -1 - held.columns[starts_of(held.sizes)[leaf_ids]], 0)
            leaves = held.take(leaf_ids[~pure]).shares()
        else:
            means = np.concatenate([roots.amounts * enough, *self.amounts]) / held.values
            leaves = SparseRows.of(scale.centre + scale.step * means[leaf_ids, None])
        features = bins.lane_features[(nodes[~is_leaf] - 1) // (2 * LANE_SIZE)]
        cells = np.repeat(np.arange(n_trees), sizes)[~is_leaf] * len(schema.columns) + features
        by_feature = np.bincount(cells, gain_of[order[~is_leaf]], n_trees * len(schema.columns))
        return on_edges(bins, sizes, nodes, leaves, SparseRows.of(by_feature.reshape(n_trees, -1)))
