"""What `joint` learns, on tables that are ordinary and on those that are not."""

import numpy as np
import pandas as pd
import pytest
from tables import blobs, contents, curve, deal, leaf_rows, patients
from test_federate import carry, train
from wire import ask_in

from drf_flower import RandomForestClassifier, SitePolicy, Study, federate
from drf_flower.federation.site import RunState
from drf_flower.local import make_sites, run_locally
from drf_flower.methods.joint import outline
from drf_flower.strategies import ForestStrategy, message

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
    pooled.set_params(max_features=5).fit(*seen)  # as many as joint's candidates cover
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


def test_it_is_the_default_and_private_is_with_epsilon():
    assert federate(deal(X, y, 3), n_estimators=2).federation_.method == "joint"
    assert Study.of(epsilon=1.0).methods == ("private",)
    assert ForestStrategy().study.methods == message.ForestStrategy().study.methods == ("joint",)


def test_a_sample_does_not_depend_on_where_sites_end():
    parts = np.split(np.arange(900), [7, 333])
    assert contents(train(deal(X, y, parts), "joint")) == contents(train([(X, y)], "joint"))


@pytest.mark.parametrize("start", [1e12, -1e15, 2.0**40 - 100])
def test_close_values_cost_nothing(start):
    values, labels = start + np.arange(200.0)[:, None], np.arange(200) // 7 % 2
    values[0] = -999
    model = train(deal(values, labels, 2), "joint", bootstrap=False)
    assert model.score(values, labels) == 1


@pytest.mark.parametrize("policy", [None, SitePolicy(secret=b"for tests", folder=None)])
@pytest.mark.parametrize(("offset", "outlier"), [(0, 9999999), (0, -1e15), (1e12, 0)])
def test_an_outlying_target_costs_nothing(policy, offset, outlier):
    (values, targets), (new, truth) = curve(), curve(seed=1)
    errors = []
    for first in (targets[0] + offset, outlier):
        given = np.append(first, targets[1:] + offset)
        model = train(deal(values, given, 3), "joint", task="regression", policy=policy)
        errors.append(np.median(abs(model.predict(new) - offset - truth)))
    assert errors[1] < 1.2 * errors[0] < 0.4


def test_one_hot_columns_get_more_levels():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(120, size=2400), rng.normal(size=120)
    sites = deal(np.eye(120)[codes], effects[codes], 3)
    model = train(sites, "joint", task="regression", n_estimators=2)
    assert model.score(np.eye(120), effects) > 0.999 and not model.federation_.notes


def test_a_note_tells_of_many_rows_that_the_levels_stopped(monkeypatch):
    monkeypatch.setattr(outline, "USUAL_LEVELS", 2)
    monkeypatch.setattr(outline, "MOST_LEVELS", 3)
    assert "max_depth" in train(deal(*curve(), 2), "joint", task="regression").federation_.notes[0]


def test_weights_count_as_repeated_rows():
    values, labels = np.arange(60.0)[:, None] // 30, np.arange(60) % 3 == 0
    weights = np.where(labels, 3, 0.5)

    def fitted(*table, **settings):
        sites = [tuple(part[first::2] for part in table) for first in range(2)]
        return train(sites, "joint", bootstrap=False, **settings)

    for model, share in (
        (fitted(values, labels, weights), 0.75),
        (fitted(values, labels, weights * 1e-9), 0.75),
        (fitted(values, labels, class_weight={True: 6}), 0.75),
        (fitted(values, labels, weights, class_weight="balanced"), 0.5),
        (fitted(values, labels, weights * labels), 1),
    ):
        assert np.allclose(model.predict_proba(values)[:, 1], share, atol=1e-4)
    regression = fitted(values, labels * 4.0, weights, task="regression")
    assert np.allclose(regression.predict(values), 3)


def test_a_site_s_own_forest_takes_its_weights_too():
    values, labels = np.arange(200.0)[:, None] // 100, np.arange(200) % 4 == 0
    sites = make_sites([(values, labels, labels * 1.0), (values, labels, labels * 0.0)], None, 1)
    run = run_locally(sites, Study.of("joint", n_estimators=5, evaluate=True, random_state=0))
    (evaluation,) = run.evaluations.values()  # the site without any weight has no forest to compare
    assert (
        evaluation.own.metrics()["accuracy"] == evaluation.federated.metrics()["accuracy"] == 0.25
    )


def test_sample_weights_are_refused_where_they_cannot_count():
    sites = [(*table, np.ones(300)) for table in deal(X, y, 3)]
    with pytest.raises(ValueError, match="sample weights, which all does not take"):
        train(sites, "all")
    with pytest.raises(ValueError, match="only open sites take them"):
        train(sites, "joint", policy=SitePolicy(secret=b"for tests", folder=None))
    with pytest.raises(ValueError, match="not negative"):
        train([(X, y, -np.ones(900))], "joint")


def test_a_merge_of_unlike_sites_names_joint():
    def notes(parts, method="all", **settings):
        return " ".join(train(deal(X, y, parts), method, **settings).federation_.notes)

    assert not notes(3)
    assert "differ much in classes" in notes(by_class(y)) and "joint" in notes(by_class(y))
    assert "differ much in size" in notes(np.split(np.arange(900), [800]))
    assert "keeps no tree of 2" in notes(3, "rf_s_dts_a_all", validation=(X, y), n_total_trees=1)
