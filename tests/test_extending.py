"""A method or a task is one new file and one line in its registry."""

import inspect

import numpy as np
import pytest
import toy_method
import toy_task
from in_process_flower import grid_of, run_classic
from tables import contents, curve, deal, patients
from test_federate import carry
from wire import answer_in, reply

from drf_flower import SitePolicy, federate, load
from drf_flower.client import ForestClient
from drf_flower.federation.protocol import Describe, Refusal, Sums
from drf_flower.forest.tree_settings import CONSTRAINTS, TreeSettings
from drf_flower.local import make_sites
from drf_flower.methods import METHODS
from drf_flower.schema import Schema
from drf_flower.strategies import ForestStrategy
from drf_flower.tasks import TASKS

X, y = patients(900)
SCHEMA = Schema.infer(X, y)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(METHODS, "prior", toy_method.METHOD)
    monkeypatch.setitem(TASKS, "amounts", toy_task.Amounts)


def test_a_new_method_runs_in_one_process_and_on_flower():
    sites, policy = deal(X, y, 3), SitePolicy.guarded(allow=["prior"])
    model = federate(sites, "prior")
    assert np.allclose(model.predict_proba(X[:1]), np.unique(y, return_counts=True)[1] / len(y))
    assert (model.federation_.method, model.federation_.rounds) == ("prior", 2)
    grid = grid_of(lambda at: ForestClient(*sites[at], policy=policy), 3)
    strategy = run_classic(ForestStrategy("prior", evaluate=False), grid)
    assert contents(strategy.model) == contents(model)


def test_a_guarded_site_refuses_a_method_that_its_policy_does_not_name():
    with pytest.raises(ValueError, match="has not allowed the method 'prior'"):
        federate(deal(X, y, 3), "prior", policy=SitePolicy.guarded(allow=["joint"]))
    (site,) = make_sites([(X, y)], SitePolicy.guarded(allow=["joint"]), 1)
    reply(site, Describe("classification", ("joint",)))
    for claimed in ("prior", "joint", "all", None):
        assert isinstance(reply(site, toy_method.CountClasses(), SCHEMA, method=claimed), Refusal)


def test_a_new_methods_sums_are_masked_without_its_doing_anything():
    seen = []

    def record(site, request, sent):
        if isinstance(sums := answer_in(sent).reply, Sums):
            seen.extend(sums.vectors[0])
        return sent

    carry(record, SitePolicy.guarded(allow=["prior"]), "prior")
    assert len(seen) == 3 * SCHEMA.width and min(seen) > len(y)
    with pytest.raises(ValueError, match="secure sums over at least 3 sites"):
        federate(deal(X, y, 2), "prior", policy=SitePolicy.guarded(allow=["prior"]))


def test_a_site_with_a_budget_refuses_a_new_method_even_if_it_is_allowed(tmp_path):
    policy = SitePolicy(allow=["prior"], budget=(1, 1e-6), schema=SCHEMA, folder=tmp_path)
    (site,) = make_sites([(X, y)], policy, 1)
    assert "only private" in reply(site, toy_method.CountClasses(), SCHEMA).reason


def test_a_policy_cannot_allow_an_unknown_method():
    with pytest.raises(ValueError, match="not 'jiont'"):
        federate(deal(X, y, 3), policy=SitePolicy.guarded(allow=["jiont"]))


@pytest.mark.parametrize("method", ["rf_s_dts_wa", "refit", "joint"])
def test_a_new_task_trains_by_every_method_and_is_saved(method, tmp_path):
    (values, logs), (new, truth) = curve(), curve(seed=2)
    sites = deal(values, np.exp(logs), 3)
    model = federate(sites, method, task="amounts", n_estimators=10, evaluate=True, random_state=0)
    assert model.evaluations_["0"].federated.metrics()["r2"] > 0.85
    model.save(tmp_path / "model.drf")
    model = load(tmp_path / "model.drf")
    assert model.forest_.schema.task.name == "amounts"
    assert np.corrcoef(np.log(model.predict(new)), truth)[0, 1] > 0.95


def test_federate_shows_every_tree_setting():
    assert set(TreeSettings.__struct_fields__) - set(CONSTRAINTS) <= set(
        inspect.signature(federate).parameters
    )


@pytest.mark.parametrize("method", ["all", "refit", "joint"])
def test_a_federated_estimator_reports_what_it_was_grown_with(method):
    policy = SitePolicy.guarded(allow=["refit", "joint"])
    model = federate(
        deal(X, y, 3), method, policy=policy, n_estimators=2, max_depth=3, criterion="entropy"
    )
    assert (model.max_depth, model.criterion, model.min_samples_leaf) == (3, "entropy", 5)
