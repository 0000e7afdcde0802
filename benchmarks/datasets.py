"""The tables that the benchmarks run on: real ones, the paper's, and awkward shapes."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

DATA = Path(os.environ.get("DRF_FLOWER_DATA", Path(__file__).parents[2] / "shared" / "data"))
REAL = ("heart", "satellite", "letter", "adult", "covertype_50k", "nsl_kdd")
EVERY_REAL = sorted(path.stem for path in DATA.glob("*.parquet"))
NUMERIC_TARGET = ("california_housing", "diamonds")


def real(name):
    X = pd.read_parquet(DATA / f"{name}.parquet")
    return X, X.pop("label").to_numpy()


def features_of(name):
    """Without the columns that say whose row it is. Only a regression's targets are floats."""
    X, y = real(name)
    X = X.drop(columns=["site", "user"], errors="ignore")
    return X, y.astype(float) if name in NUMERIC_TARGET else np.unique(y, return_inverse=True)[1]


def survival(name, keep=()):
    """Without the columns `site` and `split`, but for those to `keep`."""
    X = pd.read_parquet(DATA / "survival" / f"{name}.parquet")
    y = np.empty(len(X), [("event", bool), ("time", float)])
    y["event"], y["time"] = X.pop("event"), X.pop("time")
    return X.drop(columns=[name for name in ("site", "split") if name in X and name not in keep]), y


def paper(n_rows, n_features, n_classes=10, seed=0):
    informative = max(n_features // 10, int(np.log2(n_classes)) + 2)
    X, y = make_classification(
        n_rows,
        n_features,
        n_informative=informative,
        n_redundant=n_features // 10,
        n_classes=n_classes,
        n_clusters_per_class=1,
        random_state=seed,
    )
    return X.astype(np.float32), y


def mostly(value, n_rows=40_000, n_features=100):
    X, y = paper(n_rows, n_features, 2)
    X[np.random.default_rng(0).random(X.shape) < 0.9] = value
    return X, y


def text_heavy(n_rows=60_000):
    X, y = paper(n_rows, 20, 3)
    sizes = np.geomspace(4, 2000, X.shape[1]).astype(int)
    codes = (pd.qcut(column, size, labels=False) for column, size in zip(X.T, sizes, strict=True))
    return pd.DataFrame({f"c{at}": [f"v{n:04}" for n in own] for at, own in enumerate(codes)}), y


def smooth_target(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features)).astype(np.float32)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + np.exp(X[:, 3] / 2) + rng.normal(size=n_rows) / 3
    return X, y


def split(X, y, seed=0):
    """Three quarters to train on, and one to test."""
    order = np.random.default_rng(seed).permutation(len(y))
    train, test = order[: len(y) * 3 // 4], order[len(y) * 3 // 4 :]
    return take(X, train), y[train], take(X, test), y[test]


def take(X, rows):
    return X.iloc[rows] if hasattr(X, "iloc") else X[rows]


def as_codes(X):
    """Text as ordinal codes, for the peers that cannot read it."""
    if not hasattr(X, "iloc"):
        return X
    codes = {
        name: column if column.dtype.kind in "biuf" else pd.factorize(column, sort=True)[0]
        for name, column in X.items()
    }
    return np.ascontiguousarray(pd.DataFrame(codes), dtype=np.float32)


def clinic(n_rows):
    """A table as hospitals keep one, and by task its targets. It has gaps, text and dates."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {f"lab{at}": rng.lognormal(1 + at % 3, 0.5, n_rows) for at in range(18)}
    ).round(2)
    for name in X.columns[:4]:
        X.loc[rng.random(n_rows) < 0.15, name] = np.nan
    X["age"], X["smoker"] = rng.integers(18, 95, n_rows), rng.random(n_rows) < 0.3
    X["sex"], X["ward"] = rng.choice(["f", "m"], n_rows), rng.choice(list("ABCDEFGHIJKL"), n_rows)
    X["diagnosis"] = [f"K{code:03}" for code in np.minimum(rng.zipf(1.3, n_rows), 900)]
    X["seen"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(3000, size=n_rows), "D")
    risk = 2 * np.log(X.lab5) - 2 * np.log(X.lab7) * X.smoker + X.age / 25 + (X.ward < "D")
    risk = risk.to_numpy() + rng.normal(size=n_rows)
    risk = (risk - risk.mean()) / risk.std()
    days, followed = np.ceil(300 * rng.exponential(np.exp(-risk))), rng.integers(1, 900, n_rows)
    return X, {
        "classification": np.where(risk > 0.5, "ill", "well"),
        "regression": (50 + 10 * risk).round(2),
        "survival": pd.DataFrame({"time": np.minimum(days, followed), "event": days <= followed}),
    }
