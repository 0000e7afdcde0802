"""The forests that a federation is measured against: one site's, or one on pooled rows."""

import numpy as np
from msgspec.structs import replace

from drf_flower.evaluation.split import Pair
from drf_flower.forest.estimators import (
    new_estimator,
)
from drf_flower.forest.model import Forest
from drf_flower.study import Study


def fit_alone(rows: Pair, study: Study) -> Forest:
    """An ordinary forest on `rows` in one place, with the `study`'s settings."""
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
    """Each site's own trees, out of the `merged` forest of the method `all`."""
    sites = np.array(merged.trees.sites)
    return {
        site: replace(merged, trees=merged.trees.take(np.flatnonzero(sites == site)))
        for site in dict.fromkeys(merged.trees.sites)
    }
