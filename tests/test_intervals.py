import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from tables import contents, curve

from drf_flower import RandomForestRegressor, from_sklearn, load


@pytest.mark.parametrize("name", ["california_housing", "diamonds"])
def test_intervals_cover_what_they_promise_on_new_rows(name, real_data, tmp_path):
    X = pd.read_parquet(real_data / f"{name}.parquet").sample(frac=1, random_state=0)
    y, half = X.pop(X.columns[-1]).to_numpy(), len(X) // 2
    model = RandomForestRegressor(random_state=0).fit(X[:half], y[:half])
    model.save(tmp_path / "model")
    for coverage in (0.5, 0.8, 0.9, 0.95):
        lower, upper = bounds = model.predict_interval(X[half:], coverage)
        covered = (lower <= y[half:]) & (y[half:] <= upper)
        assert covered.mean() == pytest.approx(coverage, abs=0.02)
        assert np.array_equal(load(tmp_path / "model").predict_interval(X[half:], coverage), bounds)


def test_rows_of_weight_zero_shape_no_interval():
    X, y = curve(6000)
    kept = np.arange(6000) % 5 > 0
    weighted = RandomForestRegressor(10, random_state=0).fit(X, np.where(kept, y, 1e6), kept)
    plain = RandomForestRegressor(10, random_state=0, n_jobs=2).fit(X[kept], y[kept])
    assert contents(weighted) == contents(plain)
    assert np.array_equal(weighted.predict_interval(X), plain.predict_interval(X))


def test_a_model_without_residuals_says_how_to_get_them():
    X, y = curve(200)
    for model in (
        RandomForestRegressor(3, bootstrap=False).fit(X, y),
        RandomForestRegressor(3).fit(X[:1], y[:1]),
        from_sklearn(ensemble.RandomForestRegressor(3).fit(X, y)),
    ):
        with pytest.raises(ValueError, match=r"no residuals.*bootstrap=True.*joint"):
            model.predict_interval(X)
