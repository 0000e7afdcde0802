import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from drf_flower.partition import by_feature, dirichlet, sized, skellam, skellam_weights, uniform


def lists(parts):
    return [part.tolist() for part in parts]


def class_counts(y, parts):
    return np.array([np.bincount(y[part], minlength=y.max() + 1) for part in parts])


@given(
    st.one_of(
        st.lists(st.integers(-3, 30), min_size=1),
        st.lists(st.floats(), min_size=1),
        st.lists(st.sampled_from(["a", "b", "", None, 1]), min_size=1),
    ),
    st.integers(1, 12),
    st.sampled_from([1e-9, 0.5, 1e12]),
)
def test_every_row_lands_at_exactly_one_site(y, n_clients, skew):
    table = pd.DataFrame({"y": y})
    dealt = [
        uniform(len(y), n_clients, 0),
        sized(len(y), range(1, n_clients + 1), 0),
        skellam(y, n_clients, skew, 0),
        dirichlet(y, n_clients, skew, 0),
    ]
    assert all(len(parts) == n_clients for parts in dealt)
    by_value, binned = by_feature(table, "y"), by_feature(table, 0, n_clients)
    assert len(binned) == min(n_clients, len(by_value))
    for parts in (*dealt, by_value, binned):
        assert sorted(np.concatenate(parts)) == list(range(len(y)))


def test_sizes_and_seeds():
    assert sorted(map(len, uniform(11, 3))) == [3, 4, 4]
    assert list(map(len, sized(10, [7, 0, 3]))) == [7, 0, 3]
    assert list(map(len, sized(100, [0.25, 0.75]))) == [25, 75]
    assert lists(uniform(50, 2, 1)) == lists(uniform(50, 2, 1)) != lists(uniform(50, 2, 2))


def test_by_feature_keeps_values_together_and_in_order():
    table = pd.DataFrame({"kind": ["udp", None, "tcp", "udp"]}, index=[9, 8, 7, 6])
    assert lists(by_feature(table, "kind")) == [[2], [0, 3], [1]]
    assert lists(by_feature(np.arange(6.0)[::-1, None], 0, 3)) == [[4, 5], [2, 3], [0, 1]]
    mostly_zero = np.r_[np.zeros(90), np.arange(1, 11)][:, None]
    assert list(map(len, by_feature(mostly_zero, 0, 3))) == [90, 5, 5]


@pytest.mark.parametrize("mu", [0.5, 2, 100])
def test_skellam_weights_match_scipy(mu):
    pmf = stats.skellam.pmf(np.arange(10) - 5, mu, mu)
    assert skellam_weights(10, mu) == pytest.approx(pmf / pmf.sum())


def test_skellam_weights_at_the_extremes():
    for mu in (np.inf, 1e15):
        assert skellam_weights(4, mu) == pytest.approx([0.25] * 4)
    for mu in (0, 1e-12):
        assert skellam_weights(1000, mu) == pytest.approx(np.eye(1000)[500], abs=1e-9)


def test_skellam_deals_in_proportion_to_shifted_weights():
    y = np.repeat(np.arange(10), 1000)
    weights = np.array([np.roll(skellam_weights(10, 1), shift) for shift in (0, 3, 5, 8)])
    assert np.abs(class_counts(y, skellam(y, 4, 1, 0)) - 1000 * weights / weights.sum(0)).max() < 1


def test_far_classes_go_to_the_nearest_site():
    y = np.arange(1000)
    assert set(range(251, 750)) <= set(skellam(y, 2, 1e-6, 0)[0]) <= set(range(250, 751))


def test_alpha_sets_the_skew():
    y = np.repeat(np.arange(20), 100)
    assert class_counts(y, dirichlet(y, 5, 0.01, 0)).max(axis=0).mean() > 90
    assert class_counts(y, dirichlet(y, 5, 1000, 0)).max() < 25


def test_a_continuous_target_is_grouped_by_deciles():
    y, decile = np.linspace(0, 1, 500), np.arange(500) // 50
    for partition in (skellam, dirichlet):
        assert lists(partition(y, 4, 0.5, 0)) == lists(partition(decile, 4, 0.5, 0))


@pytest.mark.parametrize(
    ("partition", "arguments", "cause"),
    [
        (uniform, (5, 0), "n_clients"),
        (sized, (5, [3, -1]), "sizes"),
        (by_feature, (np.eye(2), "age"), "'age'"),
        (by_feature, (np.eye(2), 2), "no column 2"),
        (skellam, ([0, 1], 2, np.nan), "mu"),
        (skellam, ([], 2, 1), "at least one row"),
        (dirichlet, ([0, 1], 2, 0), "alpha"),
    ],
)
def test_bad_input_is_named(partition, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        partition(*arguments)
