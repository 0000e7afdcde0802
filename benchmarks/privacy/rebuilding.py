"""Rebuilding rows: the attacker knows all of a member's row but one cell, and guesses its quarter.

It tries a value from each quarter of the column, and asks which of those rows looks like a member.
The baseline guesses from the rest of the row, by what it learned from people who took no part.
"""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from benchmarks.privacy.cohorts import load
from benchmarks.privacy.features import model_features, record_features
from benchmarks.privacy.membership import AUCS
from benchmarks.privacy.shadows import folds, learn
from benchmarks.privacy.views import views_of

HEADER = "Data", "Hidden cell", "Baseline", *AUCS
_HIDDEN = ("heart", "age", 0), ("adult", "age", 0), ("california_housing", "income", 7)
_N_PARTS = 4


def _evidence(cohort, run, n_trees, column, parts):
    """The baseline's features and then those of the four attackers, for each member and part."""
    members = cohort.members(run)
    rest = np.column_stack([np.nan_to_num(np.delete(cohort.X, column, 1), nan=-1), cohort.y])
    baseline = ExtraTreesClassifier(30, min_samples_leaf=3, random_state=0)
    chances = baseline.fit(rest[~members], parts[~members]).predict_proba(rest[members])
    X, y = (np.repeat(each[members], _N_PARTS, axis=0) for each in (cohort.X, cohort.y))
    typical = [np.median(cohort.X[parts == part, column]) for part in range(_N_PARTS)]
    X[:, column] = np.tile(typical, members.sum())
    model, record = views_of(cohort, run, n_trees)
    prior = np.log(chances.reshape(-1, 1) + 0.01)
    alone = np.hstack([prior, model_features(model, X, y)])
    both = np.hstack([alone, record_features(record, X, y)])
    solved = [view.solve_membership(X, y, 1 / _N_PARTS) for view in (model, record)]
    sets = prior, alone, both, np.column_stack([alone, solved[0]]), np.column_stack([both, *solved])
    which = np.tile(np.eye(_N_PARTS), (members.sum(), 1))
    by_person = (each.reshape(members.sum(), _N_PARTS, -1) for each in sets)
    centred = (each - each.mean(axis=1, keepdims=True) for each in by_person)
    return [np.hstack([each.reshape(len(y), -1), which]) for each in centred]


def shares_right(cohort, effort, column):
    """How often each attacker has the quarter of `column` right, in `cohort` at this `effort`."""
    values = cohort.X[:, column]
    parts = np.searchsorted(np.quantile(values, np.arange(1, _N_PARTS) / _N_PARTS), values)
    truths = [parts[cohort.members(run)] for run in range(effort.n_runs)]
    answers = [np.eye(_N_PARTS)[truth].ravel() for truth in truths]
    runs = [_evidence(cohort, run, effort.n_trees, column, parts) for run in range(effort.n_runs)]
    for features in zip(*runs, strict=True):
        right = []
        for shadows, attacked in folds(effort.n_runs):
            guess = learn([features[run] for run in shadows], [answers[run] for run in shadows])
            for run in attacked:
                right.append(guess(features[run]).reshape(-1, _N_PARTS).argmax(1) == truths[run])
        yield np.hstack(right).mean()


def measure(effort):
    """The rows of the table, at this `effort`."""
    for name, cell, column in _HIDDEN:
        shares = shares_right(load(name, effort.n_rows), effort, column)
        yield name, cell, *(f"{share:.0%}" for share in shares)
