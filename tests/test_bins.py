"""Bins must not hide what exact trees would find."""

import numpy as np
import pandas as pd
import pytest

from drf_flower import RandomForestClassifier, RandomForestRegressor, SitePolicy, federate, load

RARE = {
    "low tail": lambda z: z < -3.09,
    "high tail": lambda z: z > 3.09,
    "band": lambda z: abs(z - 0.3) < 0.0013,
}


def skewed(seed, n_rows):
    """A table whose first column is log-normal, but for two sentinels, and that column's log."""
    X = np.random.default_rng(seed).normal(size=(n_rows, 3))
    z = X[:, 0].copy()
    X[:, 0] = np.exp(6 + 1.5 * z)
    X[:2, 0] = -999, 999_999_999
    return X, z


@pytest.fixture(scope="module")
def tables():
    return skewed(0, 50_000), skewed(1, 200_000)


@pytest.mark.parametrize("case", RARE)
@pytest.mark.parametrize("spike", [None, 50, -50])
def test_a_rare_class_or_spike_is_found(tables, case, spike):
    (X, z), (tested, truth) = tables
    y, positives = RARE[case](z), tested[RARE[case](truth)]
    if spike:
        noise = np.random.default_rng(2).normal(size=len(y))
        model = RandomForestRegressor(5, random_state=0).fit(X, spike * y + noise)
        recall = np.mean(model.predict(positives) / spike > 0.5)
    else:
        recall = RandomForestClassifier(15, random_state=0).fit(X, y).predict(positives).mean()
    assert recall > 0.88


@pytest.mark.parametrize("at_sites", [False, True])
def test_several_rare_classes_are_found_beside_common_ones(tables, at_sites):
    (X, y), (tested, truth) = (
        (X, np.select([is_rare(z) for is_rare in RARE.values()], [2, 3, 4], z > 1))
        for X, z in tables
    )
    if at_sites:
        model = federate([(X, y)] * 2, "all", n_estimators=20, random_state=0)
    else:
        model = RandomForestClassifier(15, random_state=0).fit(X, y)
    for label, exact_recall in enumerate([1, 1, 0.99, 1, 0.79]):  # scikit-learn's
        assert np.mean(model.predict(tested[truth == label]) == label) > exact_recall - 0.1


def test_ten_thousand_categories_stay_apart():
    rng = np.random.default_rng(0)
    codes = np.tile(np.arange(10_000), 4)
    X, y = pd.DataFrame({"code": [f"v{n}" for n in codes]}), rng.integers(2, size=10_000)[codes]
    assert RandomForestClassifier(5, random_state=0).fit(X, y).score(X, y) > 0.99


@pytest.mark.parametrize("max_bins", [2, 16, 255, 1000])
def test_max_bins_is_the_number_of_bins(tmp_path, max_bins):
    X = np.arange(3000.0)[:, None]
    RandomForestRegressor(1, bootstrap=False, max_bins=max_bins).fit(X, X[:, 0]).save(
        tmp_path / "m"
    )
    model = load(tmp_path / "m")
    assert 0.99 * max_bins <= len(set(model.predict(X))) <= max_bins == model.max_bins


@pytest.mark.parametrize("method", ["all", "joint"])
def test_sites_keep_to_max_bins(method):
    X = np.arange(600.0)[:, None]
    options = {"task": "regression", "n_estimators": 3, "policy": SitePolicy.open()}
    model = federate([(X, X[:, 0])] * 3, method, max_bins=4, **options)
    assert 1 < len(set(model.predict(X))) <= 4


@pytest.mark.parametrize("max_bins", [1, 0, 2.5, "many", 65_026])
def test_a_bad_max_bins_is_refused(max_bins):
    with pytest.raises(ValueError, match="max_bins"):
        RandomForestClassifier(max_bins=max_bins).fit([[0], [1]], [0, 1])
