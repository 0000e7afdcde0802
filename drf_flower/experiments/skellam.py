"""Global against local forests, as the classes grow uneven in the data and across the sites."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import pandas as pd

from drf_flower import partition
from drf_flower.evaluation.baselines import fit_alone, site_forests
from drf_flower.evaluation.comparison import mean_of, score, tested
from drf_flower.evaluation.imbalance import walk_grid
from drf_flower.evaluation.split import Pair, Split
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.nodes import Nodes
from drf_flower.report.imbalance import MU_GRID, figures
from drf_flower.report.results import MethodResult, Results
from drf_flower.runner import Trained
from drf_flower.study import Study
from drf_flower.synthetic import Synthetic
from drf_flower.tasks.tally import Tally
from drf_flower.tasks.task import Task


def _dealt(rows: Pair, task: Task, n_sites: int, mu: float, seed: int) -> Split:
    """Generated rows are split 75/25, as in the paper, and none validate."""
    (X, y), cut = rows, len(rows[1]) * 3 // 4
    parts = partition.skellam(y[:cut], n_sites, mu, seed)
    sites = {str(site): (X.iloc[at], y.iloc[at]) for site, at in enumerate(parts)}
    # A rare class may have no row in one cell, and must keep its index there.
    return Split(task.name, sites, (X[:0], y[:0]), {"": (X[cut:], y[cut:])}, declared=task)


def imbalance_grid(
    study: Study, dataset: Dataset, nodes: Nodes, samples: int = 0, features: int = 0
) -> Trained:
    """Train the `study` across the `nodes` in each cell of the grid.

    The rows are the `dataset`'s file if it has one, or else `samples` × `features` generated ones.
    """
    if not (dataset.file or (samples and features)):
        raise ValueError("generated rows need samples and features, each from 1")
    merged: list[MethodResult] = []
    single: list[MethodResult] = []
    pooled: list[MethodResult] = []
    classes: Sequence[object] = ()

    @functools.lru_cache(maxsize=1)
    def generated(mu_data: float) -> tuple[Pair, Task]:
        source = Synthetic(features, mu=mu_data, seed=study.seed)
        values, targets = source.rows(range(samples))
        rows = pd.DataFrame(values, columns=source.schema.names), pd.Series(targets)
        return rows, source.schema.task

    def score_cell(mu_data: float, mu_partition: float) -> tuple[Tally, list[Tally]]:
        nonlocal classes
        if dataset.file:
            split = dataset.split(len(nodes), "skellam", mu_partition)
        else:
            split = _dealt(*generated(mu_data), len(nodes), mu_partition, study.seed)
        classes, forest = split.classes, nodes.train(study, split.train, ["all"])["all"]
        whole = score(split, forest, split.all_test)
        local = [score(split, part, split.all_test) for part in site_forests(forest).values()]
        merged.append(MethodResult(tally=whole, trees=len(forest.trees)))
        single.extend(MethodResult(tally=tally, trees=study.n_trees) for tally in local)
        if mu_partition == MU_GRID[-1]:  # pooled rows are the same under every partition
            as_large = dataclasses.replace(study, n_estimators=len(forest.trees))
            pooled.append(tested(split, fit_alone(split.all_train, as_large)))
        return whole, local

    cells = walk_grid((math.inf,) if dataset.file else MU_GRID, MU_GRID, score_cell)
    notes = [f"The table has means over the {len(cells)} cells; the report's heat maps show each."]
    if dataset.file:
        notes.append("Only µ partition varies: µ data ∞ stands for the file's own class shares.")
    source = dataset.name if dataset.file else "generated rows"
    results = Results(
        title=f"Class imbalance: {len(nodes)} sites, {source}",
        methods={"all": mean_of(merged), "mean_site": mean_of(single), "pooled": mean_of(pooled)},
        figures=figures(cells, classes),
        notes=notes,
        extra={"cells": cells},
    )
    return Trained(results=results)
