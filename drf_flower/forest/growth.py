"""Growing many trees: each gets its seeds and its sample, and the threads share them out."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from drf_flower.checks import refuse_past, within
from drf_flower.compiled import Array
from drf_flower.forest.binning import Bins
from drf_flower.forest.cell_leaves import CellLeaves
from drf_flower.forest.grower import grow_batch
from drf_flower.forest.sampling import Sampling, draw_samples, plan_sampling
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.sparse_lanes import SparseLanes
from drf_flower.forest.splitter import LANE_SIZE, new_search
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees, on_edges
from drf_flower.forest.wide_codes import WideCodes
from drf_flower.forest.workspace import (
    ENTRY,
    NODE,
    TABLE_ROW,
    Batch,
    TrainingSet,
    new_batch,
    new_workspace,
)
from drf_flower.limits import MAX_TREES_TIMES_CLASSES
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.threads import count_threads, in_turns

_BATCH_ROWS = 2**16  # of all trees that grow in one call, which then takes a few milliseconds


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
    wide: WideCodes | None = None  # from widen; they speed up features of many lanes


class FreshTrees(NamedTuple):
    """Trees that have just grown, in memory that their thread's next batch will overwrite."""

    indices: Sequence[int]  # in the forest
    sampling: Sampling
    rows_seeds: list[int]  # of their draws from `sampling`
    batch: Batch


class _GrownTrees(NamedTuple):
    sizes: Array
    nodes: Array
    leaves: SparseRows
    gains: SparseRows


def _copy_trees(batch: Batch, n_trees: int) -> _GrownTrees:
    """The filled part of `batch`."""
    starts = batch.starts[: n_trees + 1]
    entries = slice(starts[-1, ENTRY])
    leaves = SparseRows(
        batch.leaf_sizes[: starts[-1, TABLE_ROW]].copy(),
        batch.leaf_columns[entries].copy(),
        batch.leaf_values[entries].copy(),
    )
    sizes, nodes = np.diff(starts[:, NODE]), batch.nodes[: starts[-1, NODE]].copy()
    return _GrownTrees(sizes, nodes, leaves, SparseRows.of(batch.gains[:n_trees]))


def _joined(parts: Iterable[_GrownTrees]) -> _GrownTrees:
    sizes, nodes, leaves, gains = zip(*parts, strict=True)
    return _GrownTrees(
        np.concatenate(sizes),
        np.concatenate(nodes),
        SparseRows.join(leaves),
        SparseRows.join(gains),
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
    on_batch: Callable[[FreshTrees], None] | None = None,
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
        on_batch: Called with every few trees, on the thread that grew them.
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
    data = TrainingSet(table.codes, table.bins.lane_start, table.bins.lane_bins, amounts, order)
    constrained, wide, guide = growth.needs_constraints, table.wide, sampling.guide()
    n_codes = int(wide.n_bins.max()) + 1 if wide else LANE_SIZE
    # Constraints follow from one tree's sample.
    at_once = 1 if constrained else max(1, _BATCH_ROWS // (n_rows + len(order)))
    n_trees, n_threads = len(indices), count_threads(n_jobs)
    # As many batches for each thread, so that all end together.
    n_batches = min(n_threads * -(-n_trees // (at_once * n_threads)), n_trees)

    def new_grower() -> Callable[[int], _GrownTrees]:
        space = new_workspace(n_rows, len(order), schema.width, n_codes)
        search = new_search(min(n_rows, n_codes * schema.width), schema.width)
        batch = new_batch(-(-n_trees // n_batches), n_rows, len(order))
        class_totals = np.empty(schema.width, np.int64)
        cell_leaves = CellLeaves(table.codes, cells, scores) if task.n_cells else None
        lists = table.lists and table.lists._replace(places=np.zeros(n_rows, np.uint32))

        def grow(number: int) -> _GrownTrees:
            first, stop = n_trees * number // n_batches, n_trees * (number + 1) // n_batches
            chosen = list(map(int, indices[first:stop]))
            rows_seeds = [derive_seed("rows", seed, site, at, secret=secret) for at in chosen]
            draw_samples(sampling, guide, np.array(rows_seeds), class_totals, batch.samples)
            features_seeds = np.array([derive_seed("features", seed, site, at) for at in chosen])
            constraints = growth.constraints(batch.samples[0], len(order)) if constrained else None
            grow_batch(data, lists, wide, rules, constraints, features_seeds, space, search, batch)
            grown = _copy_trees(batch, len(chosen))
            if cell_leaves:
                grown = grown._replace(leaves=cell_leaves.of_batch(batch, len(chosen)))
            if on_batch:
                on_batch(FreshTrees(chosen, sampling, rows_seeds, batch))
            return grown

        return grow

    if not n_trees:
        return Trees.none()
    # A row passes some twenty nodes, at about 2 ns for each feature, count and partition.
    nanoseconds = 40 * n_trees * n_rows * (rules.max_features + 2)
    joined = _joined(in_turns(new_grower, n_batches, n_jobs, nanoseconds))
    return on_edges(table.bins, *joined, site)
