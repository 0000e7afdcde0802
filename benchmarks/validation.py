"""Scores out of bag against cross-validation, and the coverage of prediction intervals."""

import logging
import sys

import numpy as np
from sklearn.model_selection import KFold

from benchmarks import datasets
from benchmarks.timing import print_table
from drf_flower import RandomForestRegressor, SitePolicy, federate
from drf_flower.table.encoding import encode
from drf_flower.tasks.tally import combine

GUARDED = SitePolicy(secret=b"benchmark", folder=None)
N_SITES, MOST_ROWS, N_FOLDS = 4, 4000, 10
TASKS = {
    "classification": ("heart", "indo_rct", "spambase", "magic", "adult", "satellite"),
    "regression": ("california_housing", "diamonds"),
    "survival": ("gbsg2", "whas500", "rotterdam"),
}
SHOWN = ("auc", "brier", "calibration_slope", "r2", "c_index", "integrated_brier")


def across(X, y, task, **settings):
    sites = [(X.iloc[at::N_SITES], y[at::N_SITES]) for at in range(N_SITES)]
    return federate(sites, task=task, random_state=0, **settings)


def agreement(name, task, n_trees):
    X, y = (datasets.survival if task == "survival" else datasets.real)(name)
    rows = np.random.default_rng(0).permutation(len(y))[:MOST_ROWS]
    X, y = X.iloc[rows], y[rows]
    schema = across(X, y, task, policy=GUARDED, n_estimators=1).forest_.schema
    settings = {"policy": GUARDED, "schema": schema, "n_estimators": n_trees}
    model = across(X, y, task, evaluate="out-of-bag", leave_site_out=False, **settings)
    out_of_bag = combine(each.federated for each in model.evaluations_.values()).metrics()
    outputs = []
    for train, test in KFold(N_FOLDS).split(X):
        forest = across(X.iloc[train], y[train], task, **settings).forest_
        outputs.append(forest.outputs(encode(schema, X.iloc[test])))
    crossed = schema.task.tally(np.concatenate(outputs), schema.task.encode(y)).metrics()
    cells = (f"{out_of_bag[m]:.3f} / {crossed[m]:.3f}" if m in crossed else "" for m in SHOWN)
    return name, n_trees, *cells


def coverages(name):
    X, y, new, truth = datasets.split(*datasets.real(name))
    models = {
        "alone": RandomForestRegressor(n_jobs=-1, random_state=0).fit(X, y),
        "joint": across(X, y, "regression"),
        "joint, guarded": across(X, y, "regression", policy=GUARDED),
    }
    for kind, model in models.items():
        bounds = (model.predict_interval(new, coverage) for coverage in (0.5, 0.8, 0.9, 0.95))
        yield name, kind, *(((low <= truth) & (truth <= high)).mean() for low, high in bounds)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sizes = [int(size) for size in sys.argv[1:]] or [300]
    print_table(
        ("Data", "Trees", "AUC", "Brier", "Slope", "R²", "C-index", "Integrated Brier"),
        [agreement(name, task, n) for task in TASKS for name in TASKS[task] for n in sizes],
    )
    print_table(
        ("Data", "Model", "Asked 0.5", "0.8", "0.9", "0.95"),
        [row for name in TASKS["regression"] for row in coverages(name)],
    )
