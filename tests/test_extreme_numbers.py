"""Weights of any scale, and targets of any size."""

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace

from drf_flower import RandomForestClassifier, RandomForestRegressor, federate, load
from drf_flower.export import to_onnx
from drf_flower.scaling import fit_forest
from drf_flower.scaling.ranks import load_mpi

X, UNSEEN = np.random.default_rng(0).normal(size=(2, 1200, 3))


def truth(X):
    return 3 * X[:, 0] + X[:, 1]


def with_outlier(value):
    return np.append(value, truth(X)[1:])


def median_error(predicted, offset=0.0):
    return np.median(abs(predicted - offset - truth(UNSEEN)))


def exported(model):
    session = onnxruntime.InferenceSession(to_onnx(model.forest_).SerializeToString())
    return session.run(None, {"X": UNSEEN})[0]


def refitted(y, order=None):
    parts = np.array_split(np.arange(len(y)) if order is None else order, 3)
    sites = [(X[part], y[part]) for part in parts]
    return federate(sites, "refit", task="regression", n_estimators=10, random_state=0)


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**-1000, 2.0**20, 2.0**1020])
@pytest.mark.parametrize(
    "settings",
    [{"max_samples": 0.5}, {"max_samples": 0.5, "class_weight": "balanced"}, {"bootstrap": False}],
)
def test_the_scale_of_weights_does_not_matter(scale, settings):
    weights = np.random.default_rng(1).choice([0, 0.25, 1, 2], len(X))
    model = RandomForestClassifier(4, random_state=0, **settings)
    plain, scaled = (
        model.fit(X, truth(X) > 1, weights * factor).predict(UNSEEN) for factor in (1, scale)
    )
    assert np.mean(scaled == (truth(UNSEEN) > 1)) > 0.93
    assert np.mean(scaled == plain) > (0.999 if model.bootstrap else 0.98)


@pytest.mark.parametrize("outlier", [1e9, 1e15, -1e15, 1e30, 1e90])
def test_an_extreme_target_spoils_no_other_prediction(outlier, tmp_path):
    model = RandomForestRegressor(10, random_state=0).fit(X, with_outlier(outlier))
    model.save(tmp_path / "model.drf")
    predicted = load(tmp_path / "model.drf").predict(UNSEEN)
    assert median_error(predicted) < 0.13
    assert model.predict(X[:1])[0] / outlier > 0.1
    leaves = model.forest_.trees.leaves.dense(1)[:, 0]
    reached = model.forest_.trees.leaf_numbers()[next(model.forest_.reached(UNSEEN))[1]]
    assert predicted == pytest.approx(leaves[reached].mean(axis=0), rel=1e-9, abs=1e-9)
    if abs(outlier) < 1e38:
        assert exported(model) == pytest.approx(predicted, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("offset", [1e12, -1e14])
def test_a_large_common_part_costs_no_precision(offset):
    model = RandomForestRegressor(10, random_state=0).fit(X, offset + truth(X))
    assert median_error(model.predict(UNSEEN), offset) < 0.13
    assert median_error(exported(model), offset) < 0.13
    assert median_error(refitted(offset + truth(X)).predict(UNSEEN), offset) < 0.2


def test_onnx_refuses_what_single_precision_would_flatten():
    model = RandomForestRegressor(5, random_state=0).fit(X, 1e12 + with_outlier(-1e12))
    assert median_error(model.predict(UNSEEN), 1e12) < 0.15
    with pytest.raises(ValueError, match="single precision"):
        to_onnx(model.forest_)


def test_the_parts_of_a_forest_vote_as_the_whole_does():
    spread = fit_forest(load_mpi().COMM_SELF, X, with_outlier(1e15), 9, task="regression")
    forest = spread.gather().forest_
    parts = [replace(forest, trees=forest.trees.take([at])) for at in range(9)]
    assert len({part.vote_scale for part in parts}) > 1
    totals = sum(part.totals(UNSEEN, 1, (forest.vote_scale, 9)) for part in parts)
    assert np.array_equal(totals, forest.totals(UNSEEN, 2))
    assert np.array_equal(spread.predict(UNSEEN), forest.outputs(UNSEEN))


@pytest.mark.parametrize("outlier", [9999, 1e15, -1e30])
def test_an_outlier_does_not_flatten_refit(outlier):
    assert median_error(refitted(with_outlier(outlier)).predict(UNSEEN)) < 0.25


@pytest.mark.parametrize("unlike_sites", [False, True])
@pytest.mark.parametrize("costs", [np.exp, lambda x: np.maximum(x - 5, 0), lambda x: 0 * x + 1e-9])
def test_refit_stays_within_the_range_of_the_targets(costs, unlike_sites):
    y = costs(truth(X))
    predicted = refitted(y, np.argsort(y) if unlike_sites else None).predict(UNSEEN)
    assert y.min() * (1 - 1e-9) - 1e-6 * y.std() <= predicted.min() >= 0
    assert predicted.max() <= y.max() * (1 + 1e-9)
    if not unlike_sites:
        assert np.median(abs(predicted - costs(truth(UNSEEN)))) <= 0.3 * np.median(y) + 1e-3
