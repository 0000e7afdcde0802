"""Small tables, and a comparison of forests, that many tests share."""

import numpy as np
import pandas as pd
from msgspec.structs import replace
from sklearn.datasets import make_classification

from drf_flower.packet import pack
from drf_flower.tasks.classification import Classification
from drf_flower.tasks.regression import Regression


def blobs(n_rows=600, n_classes=3, n_features=8, seed=0):
    return make_classification(
        n_rows,
        n_features,
        n_informative=5,
        n_classes=n_classes,
        n_clusters_per_class=1,
        class_sep=1.5,
        random_state=seed,
    )


def patients(n_rows=600, seed=0):
    """A DataFrame with text and missing values, and text labels that follow from it."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(20, 90, n_rows),
            "ward": rng.choice(["east", "north", "south", "west"], n_rows),
            "dose": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
            "smoker": rng.random(n_rows) < 0.4,
        }
    )
    risk = (X.age > 60).astype(int) + (X.ward == "north") + X.dose.isna()
    return X, np.array(["low", "mid", "high", "high"])[risk]


def curve(n_rows=900, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 4))
    return X, 3 * np.sin(X[:, 0]) + X[:, 1] ** 2 + rng.normal(size=n_rows) / 5


def lifetimes(n_rows=900, seed=0):
    """A DataFrame, and times to an event that follow from it, a third of them censored."""
    X, _ = patients(n_rows, seed)
    rng = np.random.default_rng(seed + 1)
    time = rng.exponential(400 * np.exp((55 - X.age) / 25 - (X.ward == "north")))
    end = rng.uniform(0, 1500, n_rows)
    return X, np.rec.fromarrays([time <= end, np.minimum(time, end)], names="event,time")


def deal(X, y, parts):
    """Sites from a number of equal parts, or from lists of rows."""
    if isinstance(parts, int):
        parts = [np.arange(first, len(y), parts) for first in range(parts)]
    return [(X.iloc[rows] if hasattr(X, "iloc") else X[rows], y[rows]) for rows in parts]


def contents(model):
    """Everything in a model but the record of its training."""
    packet = pack(replace(getattr(model, "forest_", model), federation=None))
    return packet.header, [array.tobytes() for array in packet.arrays]


def leaf_rows(model, values):
    """How many of these encoded rows each leaf holds."""
    forest = model.forest_
    reached = np.hstack([nodes for _, nodes in forest.reached(values)])
    return np.bincount(reached.ravel(), minlength=len(forest.trees.nodes))[forest.trees.nodes <= 0]


def tally(outputs, truth, floor=1, rival=None, people=None):
    """The tally of class probabilities, or of predicted numbers."""
    task = (
        Classification(tuple(range(np.shape(outputs)[1])))
        if np.ndim(outputs) == 2
        else Regression()
    )
    return task.tally(outputs, truth, floor, rival, people)
