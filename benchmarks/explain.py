"""SHAP values against shap's TreeExplainer and woodelf, on the same scikit-learn forests."""

import time

import numpy as np
import pandas as pd
import shap
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from threadpoolctl import threadpool_limits
from woodelf.explainer import WoodelfExplainer

from benchmarks.datasets import as_codes, real
from benchmarks.timing import print_table
from drf_flower import from_sklearn

TREES, BACKGROUND, TRAINING_ROWS = 100, 100, 5000
# The data, the depth, and the rows to explain. To keep the run short, woodelf sits out the large
# trees, and shap the many rows.
CASES = [
    ("heart", None, 200, ("shap", "woodelf")),
    ("adult", 6, 500, ("shap", "woodelf")),
    ("adult", 4, 20_000, ("woodelf",)),
    ("adult", None, 50, ("shap",)),
    ("spambase", 6, 500, ("shap", "woodelf")),
    ("spambase", None, 100, ("shap",)),
    ("satellite", None, 20, ("shap",)),
    ("california_housing", 6, 500, ("shap", "woodelf")),
    ("california_housing", 6, 20_000, ("woodelf",)),
    ("california_housing", None, 100, ("shap",)),
]


def sklearn_forest(name, X, y, depth):
    kind = RandomForestRegressor if name == "california_housing" else RandomForestClassifier
    forest = kind(TREES, max_depth=depth, random_state=0).fit(X, y)
    for tree in forest.estimators_:
        # shap rounds thresholds to the nearest single. Rounded down, they split singles as before.
        thresholds = tree.tree_.threshold
        nearest = thresholds.astype(np.float32)
        thresholds[:] = np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)
    return forest


def by_us(forest, rows, background):
    return from_sklearn(forest).explain(rows, background).values


def by_shap(forest, rows, background):
    explainer = shap.TreeExplainer(forest, background, feature_perturbation="interventional")
    return explainer.shap_values(rows, check_additivity=False)


def by_woodelf(forest, rows, background):
    return WoodelfExplainer(forest, background).shap_values(rows, verbose=False)


def timed(explain, *arguments):
    start = time.process_time()
    values = explain(*arguments)
    return time.process_time() - start, values


def compare(name, depth, n_rows, peers):
    X, y = real(name)
    order = np.random.default_rng(0).permutation(len(y))
    X, y = pd.DataFrame(np.nan_to_num(as_codes(X))[order]).add_prefix("x"), y[order]
    forest = sklearn_forest(name, X[:TRAINING_ROWS], y[:TRAINING_ROWS], depth)
    arguments = forest, X[-n_rows:], X[:BACKGROUND]
    by_us(forest, X[:1], X[:1])  # loads the kernel
    ours, values = timed(by_us, *arguments)
    over_shap = over_woodelf = difference = "–"
    if "shap" in peers:
        seconds, expected = timed(by_shap, *arguments)
        over_shap = f"{seconds / ours:.1f}x"
        difference = f"{np.abs(values - expected).max() / np.abs(expected).max():.0e}"
    if "woodelf" in peers:
        over_woodelf = f"{timed(by_woodelf, *arguments)[0] / ours:.1f}x"
    return name, depth or "full", f"{n_rows:,}", ours, over_shap, over_woodelf, difference


if __name__ == "__main__":
    heading = ["Data", "Depth", "Rows", "Ours, s", "Over shap", "Over woodelf", "Difference"]
    with threadpool_limits(1):
        print_table(heading, [compare(*case) for case in CASES])
