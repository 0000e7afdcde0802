"""What `joint` learns, on tables that are ordinary and on those that are not."""

import numpy as np
import pandas as pd
import pytest
from tables import blobs, contents, curve, deal, leaf_rows, patients
from test_federate import carry, train
from wire import ask_in

from drf_flower import RandomForestClassifier, SitePolicy
from drf_flower.federation.site import RunState

X, y = patients(900)


def by_class(labels):
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def test_it_gives_the_same_forest_for_any_partition():
    one = contents(train([(X, y)], "joint", bootstrap=False))
    for parts in (7, by_class(y), [np.arange(1), np.arange(1, 900)]):
        assert contents(train(deal(X, y, parts), "joint", bootstrap=False)) == one
    values, targets = curve()
    models = (
        train(deal(values, targets, parts), "joint", bootstrap=False, task="regression")
        for parts in (1, np.array_split(np.argsort(targets), 5))
    )
    assert contents(next(models)) == contents(next(models))


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_it_matches_pooling_with_one_class_a_site(criterion):
    values, labels = blobs(3000, 6, 15)
    seen, unseen = (values[:2000], labels[:2000]), (values[2000:], labels[2000:])
    model = train(deal(*seen, by_class(seen[1])), "joint", n_estimators=50, criterion=criterion)
    pooled = RandomForestClassifier(50, criterion=criterion, random_state=0).fit(*seen)
    assert model.score(*unseen) > pooled.score(*unseen) - 0.015
    assert np.allclose(model.feature_importances_, pooled.feature_importances_, atol=0.03)
    assert model.federation_.rounds <= 30


def test_it_leaves_hold_the_pooled_counts_above_the_highest_floor():
    values, labels = blobs()
    policies = [SitePolicy.open(), SitePolicy.open(leaf_floor=9)]
    model = train(
        deal(values, labels, 2), "joint", policy=policies, bootstrap=False, n_estimators=1
    )
    assert leaf_rows(model, values).min() >= 9
    leaves = next(model.forest_.reached(values))[1][0]
    shares = pd.get_dummies(labels).groupby(leaves).transform("mean")
    assert np.allclose(model.predict_proba(values), shares, atol=1e-6)


@pytest.mark.parametrize("offset", [0, -5e-7, 1.7e9])
def test_it_finds_edges_at_any_scale(offset):
    values = offset + np.random.default_rng(0).random((600, 1)) * (abs(offset) * 1e-4 or 1)
    labels = values[:, 0] > np.median(values)
    assert train(deal(values, labels, 3), "joint").score(values, labels) > 0.99


def test_it_handles_many_categories_and_tables_with_nothing_to_split():
    codes = np.arange(300).repeat(4)
    text = pd.DataFrame({"code": [f"c{code}" for code in codes]})
    model = train(
        deal(text, codes // 3 % 2, 3), "joint", bootstrap=False, max_depth=200, n_estimators=1
    )
    assert model.score(text, codes // 3 % 2) == 1
    flat = train(deal(np.full((40, 2), np.nan), np.arange(40) < 10, 2), "joint", bootstrap=False)
    assert flat.predict_proba(np.zeros((1, 2))).tolist() == [[0.75, 0.25]]


def restart(site, reply):
    site.state = RunState()
    return reply


def change_data(site, reply):
    site.state.fingerprint += 1
    return reply


def miscount(site, reply):
    for vector in reply.arrays:
        vector += 1
    return reply


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (restart, "Site 1: it restarted"),
        (change_data, "Site 1: its data changed"),
        (lambda site, reply: "it did not reply", "Site 1: it did not reply"),
        (miscount, "contradict"),
    ],
)
def test_a_fault_fails_the_run(fault, cause):
    def tamper(site, request, reply):
        return fault(site, reply) if site.name == "1" and ask_in(request).round == 9 else reply

    with pytest.raises(ValueError, match=cause):
        carry(tamper, SitePolicy.guarded(allow=["joint"], secret=b"for tests"), "joint")
