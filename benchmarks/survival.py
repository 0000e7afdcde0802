"""Survival forests against scikit-survival and R's ranger. Name parts to run only those."""

import io
import logging
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.model_selection import train_test_split
from sksurv import ensemble, metrics

from benchmarks import datasets
from benchmarks.timing import fastest, peak_megabytes, print_table
from drf_flower import RandomForestRegressor, RandomSurvivalForest, SitePolicy, federate

SETS = (
    "lung",
    "pbc3",
    "whas500",
    "gbsg2",
    "tcga_brca",
    "rotterdam",
    "dialysis",
    "flchain",
    "support2",
)
GUARDED = SitePolicy(secret=b"benchmark", folder=None)
N_SPLITS, MOST_ROWS = 5, 3000  # scikit-survival needs minutes and gigabytes for more
RANGER = """
rows <- read.csv(commandArgs(TRUE)[1])
seconds <- replicate(as.integer(commandArgs(TRUE)[2]), system.time(ranger::ranger(
    survival::Surv(time, event) ~ ., rows, num.trees = 100, min.node.size = 3, oob.error = FALSE,
    num.threads = 1, verbose = FALSE))[["elapsed"]])
cat(min(seconds))
"""


def outcome(times, events):
    return np.rec.fromarrays([events, times], dtype=[("event", bool), ("time", float)])


def for_peers(X):
    return pd.get_dummies(X, drop_first=True, dtype=float)


def scores(model, X, y, all_y):
    """The C-index, and the Brier score integrated from the 10th to the 80th percentile of time."""
    times = np.unique(np.quantile(y["time"], np.linspace(0.1, 0.8, 30)))
    free = np.column_stack([np.ones(len(y)), model.predict_survival_function(X, True)])
    free = free[:, model.unique_times_.searchsorted(times, "right")]
    return model.score(X, y), metrics.integrated_brier_score(all_y, y, free, times)


def one_split(X, y, sites, seed):
    train, test = train_test_split(np.arange(len(y)), random_state=seed, stratify=y["event"])
    tables = [
        (X.iloc[rows], y[rows]) for rows in (train[sites[train] == s] for s in np.unique(sites))
    ]
    across = {"task": "survival", "random_state": seed}
    ours = (
        RandomSurvivalForest(n_jobs=-1, random_state=seed).fit(X.iloc[train], y[train]),
        federate([table for table in tables if len(table[1])], **across),
        federate([table for table in tables if len(table[1]) >= 5], policy=GUARDED, **across),
    )
    numbers, theirs = for_peers(X), {}
    for least in (3, 5):
        peer = ensemble.RandomSurvivalForest(min_samples_leaf=least, n_jobs=-1, random_state=seed)
        peer.fit(numbers.iloc[train], y[train])
        theirs[least] = np.array(scores(peer, numbers.iloc[test], y[test], y))
    found = (scores(model, X.iloc[test], y[test], y) for model in ours)
    return [theirs[3], *(own - theirs[least] for own, least in zip(found, (3, 3, 5), strict=True))]


def accuracy():
    rows, means = [], []
    for name in SETS:
        X, y = datasets.survival(name, keep=["site"])
        kept = np.sort(np.random.default_rng(0).permutation(len(y))[:MOST_ROWS])
        X, y, real = X.iloc[kept], y[kept], "site" in X
        # Without real sites, each of five has its own stretch of follow-up.
        sites = X.pop("site").to_numpy() if real else y["time"].argsort().argsort() * 5 // len(y)
        means.append(np.mean([one_split(X, y, sites, seed) for seed in range(N_SPLITS)], axis=0))
        rows.append((name, len(np.unique(sites)) if real else "5, skewed"))
    rows, means = [*rows, ("Mean", "")], [*means, np.mean(means, axis=0)]
    print_table(
        ("Data", "Sites", "scikit-survival", "Alone", "`joint`", "`joint`, guarded"),
        [
            (
                *row,
                "{:.3f} / {:.4f}".format(*mean[0]),
                *("{:+.3f} / {:+.4f}".format(*d) for d in mean[1:]),
            )
            for row, mean in zip(rows, means, strict=True)
        ],
    )


def fixed_split():
    X, y = datasets.survival("tcga_brca", keep=["site", "split"])
    sites, train = X.pop("site"), (X.pop("split") == "train").to_numpy()
    tables = [(X[train & (sites == site)], y[train & (sites == site)]) for site in sites.unique()]
    rows = []
    for name, policy in (("open", None), ("guarded", GUARDED)):
        models = (
            federate(tables, task="survival", policy=policy, random_state=s) for s in range(5)
        )
        found = [model.score(X[~train], y[~train]) for model in models]
        rows.append((name, np.mean(found), min(found), max(found)))
    print_table(("tcga_brca by `joint`", "C-index", "Lowest seed", "Highest"), rows)


def crossing():
    """Hazards cross where x0 changes sign, so that its two sides have a like mean risk."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 20))
    shape, scale = (
        np.where(X[:, 0] > 0, 3, 0.6),
        np.where(X[:, 0] > 0, 100, 130) * np.exp(0.3 * X[:, 1]),
    )
    times, ends = rng.weibull(shape) * scale, rng.uniform(0, 400, len(X))
    y, rows = outcome(np.minimum(times, ends), times < ends), []
    for name, kind in (
        ("drf-flower", RandomSurvivalForest),
        ("scikit-survival", ensemble.RandomSurvivalForest),
    ):
        model = kind(n_jobs=-1, random_state=0).fit(X[:2000], y[:2000])
        rows.append((name, *(f"{value:.4f}" for value in scores(model, X[2000:], y[2000:], y))))
    print_table(("Crossing hazards", "C-index", "Integrated Brier"), rows)


class ByteCounter(io.RawIOBase):
    size = 0

    def write(self, data):
        self.size += memoryview(data).nbytes


def speed():
    rows = []
    for name in SETS:
        X, y = datasets.survival(name)
        kept = np.random.default_rng(0).permutation(len(y))[:MOST_ROWS]
        X, y = for_peers(X).iloc[kept], y[kept]
        X = X.fillna(X.median())  # Debian's ranger takes no missing values
        ours, model = fastest(lambda: RandomSurvivalForest(random_state=0).fit(X, y))  # noqa: B023
        theirs, peer = fastest(lambda: ensemble.RandomSurvivalForest(random_state=0).fit(X, y))  # noqa: B023
        pickle.dump(peer, pickled := ByteCounter(), protocol=5)
        with tempfile.TemporaryDirectory() as folder:
            model.save(saved := Path(folder, "model.drf"))
            X.assign(time=y["time"], event=y["event"].astype(int)).to_csv(
                table := Path(folder, "rows.csv"), index=False
            )
            command = ["Rscript", "-e", RANGER, table, str(3 if len(y) < 2000 else 1)]
            ranger, smaller = (
                float(subprocess.check_output(command)),
                pickled.size / saved.stat().st_size,
            )
        rows.append(
            (name, len(y), ours, theirs / ours, ranger / ours, min(theirs, ranger) / ours, smaller)
        )
    rows.append(("Geometric mean", "", "", *gmean([row[3:] for row in rows])))
    print_table(
        (
            "Data",
            "Rows",
            "Fit, s",
            "Over scikit-survival",
            "Over ranger",
            "Over the faster",
            "File smaller by",
        ),
        [(*row[:3], *(f"{ratio:,.0f}x" for ratio in row[3:])) for row in rows],
    )


def large():
    X, amounts = datasets.smooth_target(1_000_000, 20)
    rng = np.random.default_rng(0)
    times, ends = rng.exponential(np.exp(-amounts / 2)), rng.uniform(0, 3, len(X))
    fits = {
        "Survival": (RandomSurvivalForest(), outcome(np.minimum(times, ends), times < ends)),
        "Regressor with the same settings": (
            RandomForestRegressor(max_features="sqrt", min_samples_leaf=3),
            np.log(times),
        ),
    }
    rows = []
    for name in list(fits):
        model, y = fits.pop(name)
        with peak_megabytes() as peak:
            start = time.perf_counter()
            model.set_params(n_jobs=-1, random_state=0).fit(X, y)
            seconds = time.perf_counter() - start
        rows.append((name, f"{seconds:.0f}", f"{peak[0]:,.0f}"))
    print_table(("1,000,000 × 20, 100 trees", "Fit, s", "Peak memory, MB"), rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (accuracy, fixed_split, crossing, speed, large)}
    for name in sys.argv[1:] or parts:
        parts[name]()
