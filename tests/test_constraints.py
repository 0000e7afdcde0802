"""The settings that only an estimator's own fit takes, against scikit-learn's trees."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble
from tables import blobs, contents, curve, deal

from drf_flower import RandomForestClassifier, RandomForestRegressor, federate, from_sklearn, load
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.packet import pack
from drf_flower.tasks.regression import Regression

CRITERIA = ["gini", "entropy", "squared_error", "poisson"]
SETTINGS = [
    {"max_leaf_nodes": 9},
    {"min_impurity_decrease": 0.01},
    {"min_weight_fraction_leaf": 0.07},
    {"monotonic_cst": [1, 0, -1, 0]},
]


def task_for(criterion, signal, rng):
    """An estimator's class, and targets that follow the `signal`."""
    if criterion in ("gini", "entropy"):
        return RandomForestClassifier, signal + rng.normal(size=len(signal)) > np.median(signal)
    return RandomForestRegressor, rng.poisson(np.abs(signal))


def numbers(model, X):
    return model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_a_tree_is_the_one_that_scikit_learn_grows(criterion, setting):
    rng = np.random.default_rng(0)
    X, signal = curve(250)  # few enough for a bin each
    kind, y = task_for(criterion, signal, rng)
    weights = rng.integers(1, 1000, 250)  # so that no cuts tie
    shared = {"criterion": criterion, "bootstrap": False, "max_features": None, "max_depth": 4}
    ours = kind(1, **shared, **setting).fit(X, y, weights)
    theirs = getattr(ensemble, kind.__name__)(1, **shared, **setting).fit(X, y, weights)
    assert numbers(ours, X) == pytest.approx(numbers(theirs, X), abs=1e-6)
    assert contents(ours)[1] != contents(kind(1, **shared).fit(X, y, weights))[1]


@given(
    seed=st.integers(0, 10**6),
    criterion=st.sampled_from(CRITERIA),
    signs=st.tuples(*[st.integers(-1, 1)] * 3),
    missing=st.sampled_from([0, 0.3]),
    setting=st.sampled_from([{}, {"max_leaf_nodes": 20}, {"max_bins": 600}, {"max_features": 1}]),
)
def test_predictions_are_monotone(seed, criterion, signs, missing, setting):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(400, 3))
    kind, y = task_for(criterion, 3 + 2 * np.sin(3 * X).sum(axis=1) + X @ signs, rng)
    X[rng.random(X.shape) < missing] = np.nan
    model = kind(3, criterion=criterion, monotonic_cst=signs, random_state=seed, **setting)
    trees = model.fit(X, y).forest_.trees
    for feature in np.flatnonzero(signs):
        steps = np.append(trees.cut_thresholds[trees.cut_features == feature], np.inf)
        probes = np.repeat(X[:40, None], len(steps), axis=1)
        probes[:, :, feature] = steps
        predictions = numbers(model, probes.reshape(-1, 3)).reshape(40, -1)
        assert (signs[feature] * np.diff(predictions) >= 0).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_missing_values_may_predict_more_or_less_under_either_sign(sign):
    X = np.tile([1.0, np.nan], 20)[:, None]
    model = RandomForestRegressor(3, monotonic_cst=[sign], random_state=0)
    assert model.fit(X, np.isnan(X[:, 0])).predict(X[:2]).tolist() == [0, 1]


def test_constraints_that_bind_nothing_change_no_tree():
    X, y = blobs(n_classes=2)
    plain = RandomForestClassifier(5, random_state=0).fit(X, y)
    idle = RandomForestClassifier(5, random_state=0, monotonic_cst=np.zeros(8)).fit(X, y)
    assert contents(plain)[1] == contents(idle)[1]


@pytest.mark.parametrize("class_weight", [None, "balanced_subsample"])
def test_limits_hold_in_every_tree_of_a_bootstrap(class_weight):
    model = RandomForestClassifier(8, class_weight=class_weight, n_jobs=2, random_state=0)
    for tree in model.set_params(max_leaf_nodes=7).fit(*blobs()):
        assert tree.get_n_leaves() == 7
    for tree in model.set_params(max_leaf_nodes=None, min_weight_fraction_leaf=0.05).fit(*blobs()):
        assert 30 <= tree.tree_.weighted_n_node_samples.min() < 40


def test_poisson_predicts_no_zero_and_refuses_what_is_no_count():
    X, signal = curve(300)
    y = np.random.default_rng(0).poisson(np.abs(signal) / 4)
    model = RandomForestRegressor(3, criterion="poisson", random_state=0)
    assert model.fit(X, y).forest_.trees.leaves.values.min() > 0
    for wrong in (y - 1, y * 0):
        with pytest.raises(ValueError, match="never negative, and not all 0"):
            model.fit(X, wrong)


@pytest.mark.parametrize("setting", [*SETTINGS, {"criterion": "poisson"}], ids=str)
def test_a_saved_model_reports_the_setting_and_sites_refuse_it(setting, tmp_path):
    X, y = curve(100)
    ((name, value),) = setting.items()
    RandomForestRegressor(2, **setting).fit(X, abs(y)).save(tmp_path / "model")
    assert load(tmp_path / "model").get_params()[name] == value
    converted = from_sklearn(ensemble.RandomForestRegressor(2, **setting).fit(X, abs(y)))
    assert converted.get_params()[name] == value
    for method in ("joint", "all", "refit"):
        with pytest.raises(ValueError, match=f"only an estimator's own fit takes {name}"):
            federate(deal(X, abs(y), 3), method, task="regression", **setting)


def test_unset_constraints_leave_no_trace_in_messages_or_recipes():
    settings = TreeSettings.of_estimator(RandomForestClassifier())
    assert pack(settings).header == b"{}"
    assert b"min_" not in pack(pickle.loads(pickle.dumps(settings))).header
    assert repr(TreeSettings.of(Regression)) == (
        "TreeSettings(criterion='squared_error', max_depth=None, max_features=1.0, "
        "min_samples_split=2, min_samples_leaf=1, bootstrap=True, max_samples=None, "
        "class_weight=None, max_bins=None)"
    )
