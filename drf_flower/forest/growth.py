"""Growing many trees: each gets its seeds and its sample, and the threads share them out."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from drf_flower.checks import refuse_past, within
from drf_flower.compiled import Array
from drf_flower.forest.binning import Bins
from drf_flower.forest.cell_leaves import CellLeaves
from drf_flower.forest.grower import grow_tree
from drf_flower.forest.sampling import Sampling, draw_sample, plan_sampling
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.sparse_lanes import SparseLanes
from drf_flower.forest.splitter import LANE_SIZE, new_search
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees, on_edges
from drf_flower.forest.workspace import FinishedTree, TrainingSet, Workspace, new_workspace
from drf_flower.limits import MAX_TREES_TIMES_CLASSES
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.threads import in_threads, stop_if_cancelled


def feature_order(schema: Schema) -> Array:
    """The order in which to draw `schema`'s features, however a site orders its columns."""
    names = [name.casefold() for name in schema.names]
    return np.argsort(names, kind="stable") if schema.named else np.arange(len(names))


class BinnedRows(NamedTuple):
    """Rows that are ready to grow trees on."""

    schema: Schema
    bins: Bins
    codes: Array  # from bin_rows
    targets: Array  # class indices, or numbers
    weights: Array | None = None  # a row of weight 0 is left out
    lists: SparseLanes | None = None  # from list_lanes; they only speed up a sparse table


class FreshTree(NamedTuple):
    """A tree that has just grown, in memory that its thread's next tree will overwrite."""

    sampling: Sampling
    rows_seed: int  # of its draw from `sampling`
    space: Workspace
    finished: FinishedTree
    n_leaves: int


class _GrownTree(NamedTuple):
    nodes: Array
    leaf_sizes: Array
    leaf_columns: Array
    leaf_values: Array
    used_features: Array
    gains: Array  # beside used_features


def _copy_tree(finished: FinishedTree, n_nodes: int, n_leaves: int, n_entries: int) -> _GrownTree:
    """The filled part of `finished`, which the next tree will overwrite."""
    used = finished.gains.nonzero()[0]
    return _GrownTree(
        finished.nodes[:n_nodes].copy(),
        finished.leaf_sizes[:n_leaves].copy(),
        finished.leaf_columns[:n_entries].copy(),
        finished.leaf_values[:n_entries].copy(),
        used,
        finished.gains[used],
    )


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
    on_tree: Callable[[int, FreshTree], None] | None = None,
) -> Trees:
    """Grow some of a forest's trees. Each depends on its index, not on the others.

    Args:
        table: The rows.
        growth: The settings of every tree.
        indices: Which trees of the forest to grow.
        seed: The forest's seed.
        site: Recorded with each tree, and mixed into its seeds so that sites draw differently.
        secret: Mixed into the bootstrap's seed, so that `seed` alone does not tell its rows.
        leaf_floor: The fewest distinct rows in a leaf, whatever `growth` allows.
        n_jobs: The threads to use. They change no result.
        on_tree: Called with each tree's index and the tree, on the thread that grew it.
    """
    schema, n_rows = table.schema, len(table.targets)
    growth.check_for_estimator(type(schema.task))
    refuse_past(MAX_TREES_TIMES_CLASSES, len(indices) * schema.width, "trees × classes")
    task = schema.task
    labels, amounts = task.node_targets(table.targets)
    in_range = within(labels, 0, schema.width - 1)
    if table.codes.shape != (len(table.bins.edges), n_rows) or not in_range:
        raise ValueError("the binned rows and their targets do not match")
    growth.check_table(len(schema.columns), len(schema.classes), amounts)
    sampling = plan_sampling(schema.classes, labels, table.weights, growth, leaf_floor)
    if task.n_cells:
        cells = task.cells(table.targets)
        scores = task.cell_scores(np.bincount(cells, table.weights, task.n_cells))
        amounts = scores[cells]
    order = feature_order(schema)
    rules = growth.with_floor(leaf_floor, len(sampling.rows)).rules(len(sampling.rows), len(order))
    data = TrainingSet(table.codes, table.bins.lane_start, table.bins.lane_bins, amounts)
    constrained = growth.needs_constraints

    def work(start: int, stop: int) -> list[_GrownTree]:
        space, finished = new_workspace(n_rows, len(order), schema.width)
        search = new_search(min(n_rows, LANE_SIZE * schema.width), schema.width)
        class_totals = np.empty(schema.width, np.int64)
        cell_leaves = CellLeaves(table.codes, cells, scores) if task.n_cells else None
        lists = table.lists and table.lists._replace(places=np.zeros(n_rows, np.uint32))
        trees = []
        for index in indices[start:stop]:
            stop_if_cancelled()
            space.features[:] = order
            rows_seed = derive_seed("rows", seed, site, int(index), secret=secret)
            draw_sample(sampling, rows_seed, class_totals, space.sample)
            features_seed = derive_seed("features", seed, site, int(index))
            constraints = growth.constraints(space.sample, len(order)) if constrained else None
            counts = grow_tree(
                data, lists, rules, constraints, features_seed, space, search, finished
            )
            tree = _copy_tree(finished, *counts)
            if cell_leaves:
                sizes, columns, values = astuple(cell_leaves.of_tree(tree.nodes, space))
                tree = tree._replace(leaf_sizes=sizes, leaf_columns=columns, leaf_values=values)
            trees.append(tree)
            if on_tree:
                on_tree(index, FreshTree(sampling, rows_seed, space, finished, counts[0] // 2 + 1))
        return trees

    if not len(indices):
        return Trees.none()
    # A row passes some twenty nodes, at about 2 ns for each feature, count and partition.
    nanoseconds = 40 * len(indices) * n_rows * (rules.max_features + 2)
    trees = list(itertools.chain(*in_threads(work, len(indices), n_jobs, nanoseconds)))
    tree_sizes = np.array([len(tree.nodes) for tree in trees], np.int32)
    n_used = np.array([len(tree.used_features) for tree in trees], np.int32)
    joined = _GrownTree(*map(np.concatenate, zip(*trees, strict=True)))
    del trees  # on_edges copies the nodes again
    leaves = SparseRows(joined.leaf_sizes, joined.leaf_columns, joined.leaf_values)
    importances = SparseRows(n_used, joined.used_features.astype(np.int32), joined.gains)
    return on_edges(table.bins, tree_sizes, joined.nodes, leaves, importances, site)
