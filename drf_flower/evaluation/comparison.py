"""Federated forests against each other, against pooled rows, and against each site alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.evaluation.split import Pair, Split
from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.estimators import (
    new_estimator,
)
from drf_flower.forest.model import Forest
from drf_flower.report.imbalance import mean_metrics
from drf_flower.report.results import MethodResult, Results
from drf_flower.study import Study
from drf_flower.table.encoding import encode
from drf_flower.tasks.tally import Tally


def fit_alone(rows: Pair, study: Study) -> Forest:
    """An ordinary forest on rows in one place, with the study's settings."""
    estimator = new_estimator(
        study.task,
        study.tree,
        n_estimators=study.n_trees,
        voting=study.voting,
        n_jobs=study.n_jobs,
        random_state=study.seed,
    )
    return estimator.fit(*rows).forest_


def site_forests(merged: Forest) -> dict[str, Forest]:
    """Each site's own trees, out of the forest of the method `all`."""
    sites = np.array(merged.trees.sites)
    return {
        site: replace(merged, trees=merged.trees.take(np.flatnonzero(sites == site)))
        for site in dict.fromkeys(merged.trees.sites)
    }


def _outputs(split: Split, forest: Forest, X: Any) -> Array:
    outputs = forest.outputs(encode(forest.schema, X), n_jobs=-1)
    return split.target.outputs_from(forest.schema.task, outputs)


def score(split: Split, forest: Forest, rows: Pair, rival: Forest | None = None) -> Tally:
    """Counts over the split's classes. A row of a class that the forest never met is wrong."""
    X, y = rows
    other = _outputs(split, rival, X) if rival else None
    return split.target.tally(_outputs(split, forest, X), split.target.encode(y), rival=other)


def best(split: Split, forests: Mapping[str, Forest]) -> str:
    """The name of the one of `forests` that does best on the `split`'s validation rows."""
    counts = {name: score(split, forest, split.validation) for name, forest in forests.items()}
    return split.target.tally_type.best(counts)


def tested(split: Split, forest: Forest) -> MethodResult:
    counts = score(split, forest, split.all_test)
    return MethodResult(tally=counts, trees=len(forest.trees), training=forest.federation)


def mean_of(methods: Sequence[MethodResult]) -> MethodResult:
    scores = mean_metrics([method.tally for method in methods if method.tally])
    return MethodResult(scores=scores, trees=methods[0].trees)


def alone(split: Split, forest: Forest) -> MethodResult:
    """As `tested`, for a forest that never left its site and so cost no traffic."""
    return replace(tested(split, forest), training=None)


def compare(
    split: Split,
    forests: Mapping[str, Forest],
    study: Study,
    results: Results,
    own: Mapping[str, Forest] | None = None,
) -> Results:
    """Score every forest and the baselines on all sites' test rows, and choose the best forest.

    Args:
        split: The rows.
        forests: Each method's forest.
        study: Its settings grow the baselines.
        results: What is known of the run, to which the scores are added.
        own: Each site's own forest. They are grown here unless they are given.
    """
    if own is None:
        own = {site: fit_alone(rows, study) for site, rows in split.train.items() if len(rows[1])}
    chosen, best_site = best(split, forests), best(split, own)
    methods = {name: tested(split, forest) for name, forest in forests.items()}
    evaluations = {
        site: Evaluation(
            score(split, forests[chosen], rows, rival=own.get(site)),
            score(split, own[site], rows) if site in own else None,
        )
        for site, rows in split.test.items()
        if len(rows[1])
    }
    singles = {site: alone(split, forest) for site, forest in own.items()}
    methods |= {
        chosen: replace(methods[chosen], evaluations=evaluations),
        "mean_site": mean_of(list(singles.values())),
        "best_site": singles[best_site],
        "pooled": alone(split, fit_alone(split.all_train, study)),
    }
    choice = (
        f"The best method ({chosen}) and the best site ({best_site}) were chosen on "
        f"{len(split.validation[1]):,} validation rows, and all are scored on "
        f"{len(split.all_test[1]):,} test rows."
    )
    notes = [choice, *results.notes]
    return replace(results, methods=methods, chosen=chosen, classes=split.classes, notes=notes)
