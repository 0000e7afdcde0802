"""Who took part? The attacker has a list of people with their details, half of whom did.

It judges one person at a time, or also solves for the whole list at once. The second way needs the
list to hold everyone who took part.
"""

from unittest.mock import patch

import numpy as np
from msgspec.structs import replace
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


def _evidence(forest, floor, X, y):
    """The features of one person at a time, and last the solution for the whole list."""
    view = ModelView(forest, floor)
    return np.column_stack([model_features(view, X, y), view.solve_membership(X, y)])


def _evidence_by_site(forest, floor, cohort):
    """As `_evidence`, with each person judged by the trees of their own site."""
    parts = []
    for site in np.unique(cohort.site_of):
        trees = forest.trees.take(np.flatnonzero(np.array(forest.trees.sites) == str(site)))
        people = (each[cohort.site_of == site] for each in (cohort.X, cohort.y))
        parts.append(_evidence(replace(forest, trees=trees), floor, *people))
    return np.vstack(parts)[np.argsort(np.argsort(cohort.site_of, kind="stable"))]


def _both_aucs(cohort, *evidence):
    """For one person and for the whole list, from all this `evidence` of each run."""
    one_person = np.dstack([np.array(runs)[..., :-1] for runs in evidence])
    return attack_auc(cohort, one_person), attack_auc(cohort, np.dstack(evidence))


def _other_aucs(cohort, effort, method, floor, **settings):
    """The AUCS for another `method` or `floor`. In a merge, the record is each tree's site."""
    forests = []
    for run in range(effort.n_runs):
        if floor > 1:
            secret = f"run {run}".encode()
            settings["policy"] = SitePolicy(leaf_floor=floor, secret=secret, folder=None)
        tables = cohort.tables(cohort.members(run))
        with patch("drf_flower.federation.coordinator.unmarked", lambda trees: trees):
            forests.append(federate(tables, method, random_state=run, n_jobs=1, **settings).forest_)
    alone = [_evidence(forest, floor, cohort.X, cohort.y) for forest in forests]
    marked = "", ""
    if method == "all":
        by_site = [_evidence_by_site(forest, floor, cohort) for forest in forests]
        marked = _both_aucs(cohort, alone, by_site)
    # Without a floor, a merged model names each tree's site itself.
    one, whole = marked if method == "all" and floor == 1 else _both_aucs(cohort, alone)
    return one, marked[0], whole, marked[1]


def measure(effort):
    """The rows of the table, at this `effort`."""
    for name in ("heart", "adult", "california_housing"):
        yield name, "`joint`", *joint_aucs(load(name, effort.n_rows), effort)
    heart, size = load("heart", effort.n_rows), {"n_estimators": effort.n_trees}
    for what, method, floor, settings in (
        ("`joint`, floor of 25", "joint", 25, size),
        ("`all`", "all", 5, size),
        ("`all`, open policy", "all", 1, size),
        (
            "`private`, ε = 1",
            "private",
            1,
            {"epsilon": 1, "schema": Schema.infer(heart.X, heart.y)},
        ),
    ):
        yield "heart", what, *_other_aucs(heart, effort, method, floor, **settings)
