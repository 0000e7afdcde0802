"""Prints a checksum of a small forest of every kind, to compare runs with and without the JIT."""

import itertools
import zlib
from unittest import mock

import numpy as np

from drf_flower import RandomForestClassifier, RandomForestRegressor, Schema, federate
from drf_flower.forest.explain import Explainer
from drf_flower.packet import pack
from drf_flower.privacy import noise

METHODS = [
    "all",
    "rf_s_dts_a",
    "rf_s_dts_wa",
    "rf_s_dts_a_all",
    "rf_s_dts_wa_all",
    "refit",
    "joint",
]


def models(X, numbers):
    labels = np.digitize(numbers, [-1, 0, 1])
    for y, settings in [
        (numbers > 0, {"class_weight": "balanced_subsample"}),
        (labels, {"criterion": "entropy", "class_weight": "balanced", "voting": "wv"}),
        (labels, {"bootstrap": False, "class_weight": {0: 0.3}, "min_samples_leaf": 3}),
    ]:
        yield settings, RandomForestClassifier(2, random_state=0, **settings).fit(X, y)
    yield "regressor", RandomForestRegressor(2, random_state=0).fit(X, numbers)
    targets = {"classification": labels, "regression": numbers}
    for method, task in itertools.product(METHODS, targets):
        sites = [(X[first::3], targets[task][first::3]) for first in range(3)]
        settings = {"n_estimators": 3, "task": task, "random_state": 0}
        if method.endswith("_all"):
            settings["validation"] = sites[0]
        yield (method, task), federate(sites, method, **settings)
    sites = [(X[first::3], labels[first::3]) for first in range(3)]
    private = {"schema": Schema.infer(X, labels), "epsilon": 5, "n_estimators": 8}
    # Privacy noise cannot be seeded, so it is left out.
    with mock.patch.object(noise, "gaussian", lambda sums, *_: sums.astype(float)):
        yield "private", federate(sites, "private", random_state=0, **private)


def checksums():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    X[:, 2], X[:, 3] = rng.integers(4, size=300), 1 + 1e-10 * rng.integers(9, size=300)
    numbers = X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=300)
    X[rng.random(X.shape) < 0.1] = np.nan
    for name, model in models(X, numbers):
        arrays = [*pack(model.forest_.trees).arrays, model.forest_.outputs(X)]
        arrays.append(Explainer(model.forest_, X[:70]).shap_values(X[-2:]))
        yield f"{name} {zlib.crc32(b''.join(array.tobytes() for array in arrays))}"


if __name__ == "__main__":
    print(*checksums(), sep="\n")
