"""Global against local forests, as the classes grow uneven in the data and across the sites."""

import math
from collections.abc import Iterator

import pandas as pd

from drf_flower import partition
from drf_flower.evaluation.comparison import fit_alone, mean_of, score, site_forests
from drf_flower.evaluation.split import Split
from drf_flower.experiments.nodes import Nodes, Outcome
from drf_flower.experiments.settings import Settings
from drf_flower.report.imbalance import MU_GRID, Cell, figures
from drf_flower.report.results import MethodResult, Results
from drf_flower.study import Study
from drf_flower.synthetic import Synthetic


def _splits(settings: Settings, n_sites: int, mu_data: float) -> Iterator[Split]:
    """One for each µ_partition. Generated rows are split 75/25, as in the paper."""
    if settings.data:
        yield from (settings.split(n_sites, "skellam", mu) for mu in MU_GRID)
        return
    data, cut = (
        Synthetic(settings.features, mu=mu_data, seed=settings.seed),
        settings.samples * 3 // 4,
    )
    features, targets = data.rows(range(settings.samples))
    X, y = pd.DataFrame(features, columns=data.schema.names), pd.Series(targets)
    for mu in MU_GRID:
        parts = partition.skellam(y[:cut], n_sites, mu, settings.seed)
        sites = {str(site): (X.iloc[rows], y.iloc[rows]) for site, rows in enumerate(parts)}
        yield Split("classification", sites, (X[:0], y[:0]), {"": (X[cut:], y[cut:])})


def imbalance_grid(settings: Settings, nodes: Nodes) -> Outcome:
    cells, merged, single, pooled = [], [], [], []
    for mu_data in (math.inf,) if settings.data else MU_GRID:
        for mu, split in zip(MU_GRID, _splits(settings, len(nodes), mu_data), strict=True):
            forest = nodes.train(split.train, ["all"], **settings.training)["all"]
            whole = score(split, forest, split.all_test)
            local = [score(split, own, split.all_test) for own in site_forests(forest).values()]
            cells.append(Cell.of(mu_data, mu, whole, local))
            merged.append(MethodResult(tally=whole, trees=len(forest.trees)))
            single += [MethodResult(tally=own, trees=settings.n_estimators) for own in local]
        plan = Study.of("all", **{**settings.training, "n_estimators": len(forest.trees)})
        central = score(split, fit_alone(split.all_train, plan), split.all_test)
        pooled.append(MethodResult(tally=central, trees=plan.n_trees))
    notes = [f"The table has means over the {len(cells)} cells; the report's heat maps show each."]
    if settings.data:
        notes.append("Only µ partition varies: µ data ∞ stands for the file's own class shares.")
    source = settings.source if settings.data else "generated rows"
    results = Results(
        title=f"Class imbalance: {len(nodes)} sites, {source}",
        methods={"all": mean_of(merged), "mean_site": mean_of(single), "pooled": mean_of(pooled)},
        figures=figures(cells, split.classes),
        notes=notes,
        extra={"cells": cells},
    )
    return results, None
