"""Accuracy (R² for regression) beside scikit-learn's: 100 trees, mean of 5 seeds and splits."""

from functools import partial

import numpy as np
import sklearn.ensemble

import drf_flower
from benchmarks import datasets
from benchmarks.timing import print_table

TABLES = {name: partial(datasets.real, name) for name in (*datasets.REAL, "california_housing")}
TABLES["paper's 20k × 100"] = partial(datasets.paper, 20_000, 100)
TABLES["paper's 6k × 400"] = partial(datasets.paper, 6000, 400)


def score(library, name, X, y, seed):
    kind = "RandomForestRegressor" if name == "california_housing" else "RandomForestClassifier"
    X, y, new, truth = datasets.split(X if library is drf_flower else datasets.as_codes(X), y, seed)
    return getattr(library, kind)(n_jobs=-1, random_state=seed).fit(X, y).score(new, truth)


def main():
    rows = []
    for name, table in TABLES.items():
        X, y = table()
        ours, theirs = (
            np.mean([score(library, name, X, y, seed) for seed in range(5)])
            for library in (drf_flower, sklearn.ensemble)
        )
        rows.append((name, f"{ours:.4f}", f"{theirs:.4f}", f"{100 * (ours - theirs):+.2f}"))
    mean = np.mean([float(row[-1]) for row in rows])
    print_table(
        ("Data", "drf-flower", "scikit-learn", "Points"), [*rows, ("Mean", "", "", f"{mean:+.2f}")]
    )


if __name__ == "__main__":
    main()
