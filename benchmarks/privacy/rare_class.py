"""Who has a rare class? The attacker has the model and people's features, and just predicts."""

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.privacy.cohorts import Cohort, hospitals
from benchmarks.privacy.views import views_of

HEADER = "Class", "People who took part", "People who did not"


def aucs_of(cohort, run, n_trees):
    """How well a `run` of `n_trees` finds class 1 of `cohort`, among members and among the rest."""
    members, (model, _) = cohort.members(run), views_of(cohort, run, n_trees)
    chances = model.forest.outputs(np.ascontiguousarray(cohort.X))[:, 1]
    return [roc_auc_score(cohort.y[mask], chances[mask]) for mask in (members, ~members)]


def measure(effort):
    """The rows of the table, at this `effort`."""
    X, grades, _ = hospitals()
    worst = (grades == 4).astype(int)
    for what, y in (
        ("The worst grade of heart disease", worst),
        ("As many people, picked at random", np.random.default_rng(0).permutation(worst)),
    ):
        runs = [aucs_of(Cohort(X, y), run, effort.n_trees) for run in range(effort.n_runs)]
        yield what, *np.mean(runs, axis=0)
