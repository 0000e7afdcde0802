"""An estimator's fit: from a table and its targets to a forest, or to more trees for one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.growth import BinnedRows, FreshTrees, grow_trees
from drf_flower.forest.hold_out import HELD_OUT_SHARE, stratified_places
from drf_flower.forest.model import Forest
from drf_flower.forest.out_of_bag import out_of_bag_outputs, predict_left_out, residual_rows
from drf_flower.forest.prediction import reached_in_blocks
from drf_flower.forest.rare import rare_rows
from drf_flower.forest.residuals import ResidualGrid
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.sparse_lanes import list_lanes
from drf_flower.forest.training_rows import TrainingRows
from drf_flower.forest.tree_record import Fit, Records, TreeRecord
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.forest.wide_codes import widen
from drf_flower.seeds import derive_seed
from drf_flower.table.sparse_table import SparseTable
from drf_flower.tasks.task import Combiner


class Fitted(NamedTuple):
    """A forest, and what is known of how its trees grew."""

    forest: Forest
    records: Records


def seed_from(random_state: Any) -> int:
    """The seed that a `random_state`, as scikit-learn takes one, stands for."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    from sklearn.utils import check_random_state  # slow to import, and no command needs it

    return int(check_random_state(random_state).randint(2**31 - 1))


@contextmanager
def _progress(n_trees: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of newly grown trees, from any thread."""
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("Growing trees", total=n_trees)
        yield partial(bar.advance, task)


def fit_forest(
    rows: TrainingRows,
    settings: TreeSettings,
    indices: range,
    seed: int,
    voting: Combiner,
    *,
    earlier: Fitted | None = None,
    n_jobs: int | None = 1,
    verbose: bool = False,
) -> Fitted:
    """Grow a forest.

    Args:
        rows: What it grows on.
        settings: Those of each tree.
        indices: Which trees to grow.
        seed: The forest's seed.
        voting: How its leaves combine.
        earlier: Trees of the same schema that come before the new ones.
        n_jobs: The threads to use. They change no result.
        verbose: Whether to show a progress bar.
    """
    schema, table, targets, weights, _ = rows
    counted, fit = rows.counted, Fit(settings, seed, len(targets), rows.checksum)
    if voting == "wv":
        held = stratified_places(targets, derive_seed("hold-out", seed)) < HELD_OUT_SHARE
        weights = ~held * (1.0 if weights is None else weights)
    # The targets of held-out rows must not shape the bins.
    shaping = None if weights is None else weights[counted] != 0
    rare = rare_rows(schema.task, targets[counted], shaping)
    bins, codes = rows.binned(rare, settings.max_bins, n_jobs)
    has_residuals = voting == "mean" and settings.bootstrap
    watched = residual_rows(np.arange(len(targets))[counted], seed) if has_residuals else None
    records: dict[int, TreeRecord] = {}
    left_out: dict[int, Array] = {}

    def on_batch(fresh: FreshTrees) -> None:
        made = TreeRecord.of_batch(fit, fresh, schema.task.statistic == "sums")
        records.update(zip(fresh.indices, made, strict=True))
        if watched is not None and not earlier:
            predictions = predict_left_out(fresh, codes, watched)
            left_out.update(zip(fresh.indices, predictions, strict=True))
        advance(len(made))

    lists = list_lanes(bins, codes) if isinstance(table, SparseTable) else None
    binned = BinnedRows(
        schema, bins, codes, targets, weights, lists, widen(bins, codes, schema.width)
    )
    with _progress(len(indices), verbose) as advance:
        trees = grow_trees(binned, settings, indices, seed, n_jobs=n_jobs, on_batch=on_batch)
    if voting == "wv":
        trees = _with_vote_weights(Forest(schema, trees), rows, np.flatnonzero(held), n_jobs)
    known: Records = tuple(records[index] for index in indices)
    if earlier:
        trees, known = Trees.join([earlier.forest.trees, trees]), earlier.records + known
        if voting != "wv":  # the earlier trees' weights would be only some
            trees = replace(trees, vote_weights=SparseRows.empty(len(trees)))
    forest = Forest(schema, trees, voting, grown_with=settings.storable())
    if watched is None or not (drawn := rows.bootstrapped_in(known)):
        return Fitted(forest, known)
    if earlier:
        predictions = out_of_bag_outputs(forest, drawn, table, watched, n_jobs)
    else:
        predictions = _mean_of_known([left_out[index] for index in indices])
    grid, scored = ResidualGrid(trees.leaves.values), ~np.isnan(predictions)
    counts = grid.count(predictions[scored], targets[watched[scored]])
    return Fitted(replace(forest, residuals=grid.residuals(counts)), known)


def _with_vote_weights(
    forest: Forest, rows: TrainingRows, held: Array, n_jobs: int | None
) -> Trees:
    """The trees of `forest`, weighted by how they do on the `held` ones of the `rows`."""
    trees, reached = forest.trees, reached_in_blocks(forest, rows.table, held, n_jobs)
    votes, targets = forest.leaf_predictions(), rows.targets[held]
    scores = forest.schema.task.score_trees(len(trees), reached, votes, targets)
    return trees.with_vote_weights(scores.vote_weights)


def _mean_of_known(arrays: list[Array]) -> Array:
    """The mean of those `arrays` that are not NaN at each place, or NaN if all are."""
    totals, counts = np.zeros((2, len(arrays[0])))
    for array in arrays:
        is_known = array == array
        totals += np.where(is_known, array, 0)
        counts += is_known
    return np.asarray(totals / np.where(counts, counts, np.nan))
