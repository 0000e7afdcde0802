import math

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from drf_flower.partition import skellam_weights
from drf_flower.synthetic import Synthetic


@pytest.mark.parametrize("n_classes", [10, 0])
def test_values_do_not_depend_on_how_they_are_asked_for(n_classes):
    X, y = Synthetic(130, n_classes, seed=3).rows(range(900))
    source = Synthetic(130, n_classes, seed=3)
    for rows in (range(17, 18), range(5, 900, 7), np.array([899, 3, 3, 400]), range(0)):
        np.testing.assert_array_equal(source.features(rows), X[rows])
        np.testing.assert_array_equal(source.targets(rows), y[rows])
    np.testing.assert_array_equal(source.features(range(900), range(40, 77)), X[:, 40:77])
    assert not np.array_equal(Synthetic(130, n_classes, seed=4).features(range(900)), X)


def fingerprint(X, y):
    """Numbers that the distribution fixes, whatever covariances a seed draws."""
    signal = X[:, X.var(axis=0) > 1.5]
    spectrum = np.linalg.svd(signal, compute_uv=False)
    variances = np.sort([signal[y == c].var(axis=0) for c in range(10)], axis=1)
    means = np.array([signal[y == c].mean(axis=0) for c in range(10)])
    return [
        signal.shape[1],
        (spectrum > 1e-5 * spectrum[0]).sum(),
        variances[:, :20].mean(),
        variances[:, 20:].mean(),
        np.abs(means).mean(),
        LinearDiscriminantAnalysis().fit(signal, y).score(signal, y),
    ]


def test_the_distribution_is_that_of_make_classification():
    shape = {"n_informative": 20, "n_redundant": 20, "n_classes": 10, "n_clusters_per_class": 1}
    ours = [fingerprint(*Synthetic(200, seed=seed).rows(range(5000))) for seed in range(6)]
    theirs = [
        fingerprint(*make_classification(5000, 200, random_state=seed, **shape))
        for seed in range(6)
    ]
    np.testing.assert_allclose(np.mean(ours, axis=0), np.mean(theirs, axis=0), rtol=0.07)


def test_noise_is_independent_and_normal_into_the_tails():
    X = Synthetic(50, 0).features(range(20_000))
    assert stats.kstest(X.ravel(), "norm").pvalue > 0.01
    assert (np.abs(X) > 3.8).sum() == pytest.approx(2e6 * stats.norm.sf(3.8), rel=0.25)
    assert np.abs(np.corrcoef(X.T) - np.eye(50)).max() < 0.035


@pytest.mark.parametrize("mu", [math.inf, 2, 0.5])
def test_classes_have_skellam_weights_and_a_hundredth_is_flipped(mu):
    shares = np.bincount(Synthetic(40, mu=mu).targets(range(400_000))) / 400_000
    np.testing.assert_allclose(shares, 0.99 * skellam_weights(10, mu) + 0.001, rtol=0.12)


def test_the_regression_target_is_linear_in_a_tenth_of_the_features():
    X, y = Synthetic(40, 0).rows(range(200))
    weights = np.linalg.lstsq(X, y)[0]
    assert (weights[:4] > 0.01).all() and np.abs(weights[4:]).max() < 0.01


@pytest.mark.parametrize("settings", [(3,), (40, 1), (40, 10, -1.0), (50_000, 1000)])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValueError, match=r"features|classes|mu"):
        Synthetic(*settings)
