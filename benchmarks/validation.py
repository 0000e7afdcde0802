"""Scores out of bag against cross-validation, and the coverage of prediction intervals."""

import logging
import sys

import numpy as np
from sklearn.model_selection import KFold

from benchmarks import datasets
from benchmarks.timing import print_table
from drf_flower import RandomForestRegressor, SitePolicy, Study, federate
from drf_flower.local import make_sites, run_locally
from drf_flower.report.wording import cell
from drf_flower.table.encoding import encode
from drf_flower.tasks.tally import combine

GUARDED = SitePolicy(secret=b"benchmark", folder=None)
N_SITES, MOST_ROWS, N_FOLDS = 4, 2000, 10
TASKS = {
    "classification": ("heart", "indo_rct", "spambase", "magic", "adult", "satellite"),
    "regression": ("california_housing", "diamonds"),
    "survival": ("gbsg2", "whas500", "rotterdam"),
}
ROUNDED = (  # with 0 sites, the data's own
    ("heart", "classification", 0),
    ("indo_rct", "classification", 0),
    ("spambase", "classification", 20),
    ("tcga_brca", "survival", 0),
    ("lung", "survival", 0),
)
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


def rounding(name, task, n_sites):
    """The pooled figure from what guarded sites send, and from their exact rows."""
    X, y = datasets.survival(name, keep=["site"]) if task == "survival" else datasets.real(name)
    if n_sites:
        rows = np.random.default_rng(0).permutation(len(y))[: 30 * n_sites]
        X, y = X.iloc[rows].assign(site=np.arange(len(rows)) % n_sites), y[rows]
    names = X.pop("site").to_numpy()
    parts = [names == site for site in np.unique(names) if (names == site).sum() >= 5]
    sites = make_sites([(X[part], y[part]) for part in parts], GUARDED, -1)
    study = Study.of(task=task, evaluate="out-of-bag", leave_site_out=False, random_state=0)
    sent = combine(each.federated for each in run_locally(sites, study).evaluations.values())
    exact = combine(site.scores.exact.federated for site in sites)
    figures = (each.estimates()[sent.ranking_metric] for each in (exact, sent))
    return name, len(sites), round(np.median([part.sum() for part in parts])), *map(cell, figures)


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
    sizes = [int(size) for size in sys.argv[1:]] or [100, 300]
    print_table(
        ("Data", "Trees", "AUC", "Brier", "Slope", "R²", "C-index", "Integrated Brier"),
        [agreement(name, task, n) for task in TASKS for name in TASKS[task] for n in sizes],
    )
    print_table(
        ("Data", "Sites", "Median size", "Exact", "From rounded groups"),
        [rounding(*case) for case in ROUNDED],
    )
    print_table(
        ("Data", "Model", "Asked 0.5", "0.8", "0.9", "0.95"),
        [row for name in TASKS["regression"] for row in coverages(name)],
    )
