"""Who took part? The attacker has a list of people with their details, half of whom did.

It judges one person at a time, or also solves for the whole list at once. The second way needs the
list to hold everyone who took part.
"""

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.privacy.cohorts import load
from benchmarks.privacy.features import model_features, record_features
from benchmarks.privacy.shadows import folds, learn
from benchmarks.privacy.views import ModelView, views_of
from drf_flower import Schema, SitePolicy, federate
from drf_flower.methods.joint.splitter import decide

AUCS = "One person: model", "with record", "Whole list: model", "with record"
HEADER = "Data", "Method", *AUCS


def attack_auc(cohort, features):
    """The mean AUC of telling the members of `cohort`, from each run's `features` of its people."""
    features, aucs = np.array(features), []
    members = np.array([cohort.members(run) for run in range(len(features))])
    for shadows, attacked in folds(len(features)):
        # Some people always look like members, so each is compared with themselves in other runs.
        known, inside = features[shadows], members[shadows]
        effect = known[inside].mean(axis=0) - known[~inside].mean(axis=0)
        as_outsiders = known - inside[..., None] * effect
        compared = [
            np.hstack([rows, rows - as_outsiders[shadows != run].mean(axis=0)])
            for run, rows in enumerate(features)
        ]
        guess = learn([compared[run] for run in shadows], inside)
        aucs += [roc_auc_score(members[run], guess(compared[run])) for run in attacked]
    return np.mean(aucs)


def joint_aucs(cohort, effort, choose=decide):
    """The four AUCS for `cohort` at this `effort`, where `choose` picks the winners."""
    runs, people = [], (cohort.X, cohort.y)
    for run in range(effort.n_runs):
        model, record = views_of(cohort, run, effort.n_trees, choose)
        alone = model_features(model, *people)
        both = np.hstack([alone, record_features(record, *people)])
        solved = [view.solve_membership(*people) for view in (model, record)]
        whole = np.column_stack([alone, solved[0]]), np.column_stack([both, *solved])
        runs.append((alone, both, *whole))
    return [attack_auc(cohort, features) for features in zip(*runs, strict=True)]


def _model_aucs(cohort, effort, floor, **settings):
    runs, people = [], (cohort.X, cohort.y)
    for run in range(effort.n_runs):
        if floor > 1:
            settings["policy"] = SitePolicy.guarded(secret=f"run {run}".encode(), folder=None)
        model = federate(cohort.tables(cohort.members(run)), random_state=run, n_jobs=1, **settings)
        view = ModelView(model.forest_, floor)
        alone = model_features(view, *people)
        runs.append((alone, np.column_stack([alone, view.solve_membership(*people)])))
    one, whole = (attack_auc(cohort, features) for features in zip(*runs, strict=True))
    return one, "", whole, ""


def measure(effort):
    """The rows of the table, at this `effort`."""
    for name in ("heart", "adult", "california_housing"):
        yield name, "`joint`", *joint_aucs(load(name, effort.n_rows), effort)
    heart = load("heart", effort.n_rows)
    merged = {"method": "all", "n_estimators": effort.n_trees}
    yield "heart", "`all`", *_model_aucs(heart, effort, 5, **merged)
    yield "heart", "`all`, open policy", *_model_aucs(heart, effort, 1, **merged)
    private = {"method": "private", "epsilon": 1, "schema": Schema.infer(heart.X, heart.y)}
    yield "heart", "`private`, ε = 1", *_model_aucs(heart, effort, 1, **private)
