import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from auditing import (
    CLAIM,
    SCHEMA,
    WITH,
    audit_local_forest,
    audit_queries,
    noise_cut_to,
    shared_noise,
    single_queries,
)
from hypothesis import given
from hypothesis import strategies as st
from in_process_flower import grid_of, run_classic
from msgspec.structs import replace
from wire import answer_in, asking, reply

from drf_flower import Schema, SitePolicy, federate, load
from drf_flower.client import DPForestClient, ForestClient
from drf_flower.federation.fixed_point import Scale
from drf_flower.federation.protocol import Delivered, Describe, Finish, Refusal
from drf_flower.federation.site import Site
from drf_flower.flower.records import packet_from, scalars_of
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.methods import METHODS
from drf_flower.methods.merge.messages import Grow
from drf_flower.methods.private import Noisy, Release
from drf_flower.methods.refit.messages import SumLeaves
from drf_flower.privacy import noise
from drf_flower.privacy.budget import Cost, Ledger, Privacy, _read
from drf_flower.privacy.releases import PublicRows, Query, exact_sums
from drf_flower.privacy.sketch import ladders, one_leaf
from drf_flower.strategies import PerClientWeightedAccuracy, PrivateForest, message
from drf_flower.table.columns import Column

PUBLIC = Schema(
    (Column("age", bounds=(0.0, 100.0)), Column("ward", "category", ("west", "east"))),
    ("well", "ill"),
)
DESCRIBE, GROW = Describe("classification", ("all",)), Grow(10, TreeSettings(), any_size=True)


def patients(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.uniform(0, 100, n_rows)})
    X["ward"] = rng.choice(["west", "east"], n_rows)
    return X, np.where(X.age > 60, "ill", "well")


TABLES, TEST = [patients(1500, seed) for seed in (1, 2)], patients(500)


def budgeted(folder, epsilon=1.0):
    return SitePolicy(budget=(epsilon, 1e-6), schema=PUBLIC, folder=folder)


def count(rho):
    return Release(Query(one_leaf(), rho, by_class=False))


def spent(folder, site="0"):
    path = folder / "ledger.json"
    return Ledger(path, site, None)._total(_read(path))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run at two sites with budgets, one of them empty, and what their noise was worth."""
    folder, drawn, gaussian = tmp_path_factory.mktemp("ledger"), [], noise.gaussian
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "gaussian", lambda *given: drawn.append(given[2]) or gaussian(*given))
        tables = [TABLES[0], patients(0)]
        model = federate(tables, "private", epsilon=1, policy=budgeted(folder), evaluate=True)
    return model, folder, drawn


def test_private_learns_and_its_file_states_the_guarantee(trained, tmp_path):
    trained[0].save(tmp_path / "model.drf")
    model = load(tmp_path / "model.drf")
    record = model.federation_
    assert model.score(*TEST) > 0.85
    assert (record.epsilon, record.delta, record.rounds) == (1, 1e-6, 28)
    assert (record.sites, record.site_classes, trained[0].evaluations_) == (("0", "1"), {}, {})


def test_values_outside_the_bounds_are_clipped(trained):
    rows = pd.DataFrame({"age": [0, -1e9, 100, 1e9], "ward": "west"})
    shares = trained[0].predict_proba(rows)
    assert np.array_equal(shares[0], shares[1]) and np.array_equal(shares[2], shares[3])


def test_every_draw_is_charged_and_the_budget_then_refuses(trained):
    _, folder, drawn = trained
    assert sum(drawn) / 2 == pytest.approx(spent(folder).rho) == pytest.approx(CLAIM.rho)
    before = (folder / "ledger.json").read_bytes()
    for method in ("private", "all"):
        with pytest.raises(ValueError, match="would pass its privacy budget"):
            federate(TABLES, method, epsilon=0.1, policy=budgeted(folder))
    assert (folder / "ledger.json").read_bytes() == before


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("private", {"schema": PUBLIC}, "needs epsilon"),
        ("all", {"delta": 1e-6}, "needs epsilon"),
        ("private", {"epsilon": 1}, "public schema"),
        ("all", {"epsilon": 1}, "public schema"),
        ("joint", {"epsilon": 1, "schema": PUBLIC}, "does not take epsilon"),
        ("refit", {"epsilon": 1, "schema": PUBLIC}, "does not take epsilon"),
        ("all", {"epsilon": 1, "task": "regression"}, "classification only"),
        ("private", {"epsilon": 1, "max_depth": 3}, "does not take max_depth"),
        ("all", {"epsilon": 1, "criterion": "entropy"}, "does not take criterion"),
        ("private", {"epsilon": 0}, "epsilon must be"),
        ("private", {"epsilon": np.nan}, "epsilon must be"),
        ("private", {"epsilon": "1"}, "must be numbers"),
        ("private", {"epsilon": 1, "delta": 0}, "delta must be"),
        ("private", {"epsilon": 1, "schema": Schema((Column("age"),), (0, 1))}, "bounds of"),
        (
            "private",
            {"epsilon": 1, "schema": replace(PUBLIC, classes=(0,))},
            "two (or more )?classes",
        ),
    ],
)
def test_a_run_that_cannot_be_private_refuses(method, settings, cause):
    with pytest.raises(ValueError, match=cause):
        federate(TABLES, method, **settings)


@pytest.mark.parametrize(("epsilon", "delta"), [(1e-3, 1e-100), (1, 1e-6), (1e6, 0.1)])
def test_accounting_is_no_worse_than_the_textbook_bound(epsilon, delta):
    log = np.log(1 / delta)
    textbook = (np.sqrt(log + min(epsilon, 100)) - np.sqrt(log)) ** 2
    assert 0.999 * textbook <= Privacy(epsilon, delta).rho < epsilon


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("all", {"voting": "wv"}),
        ("rf_s_dts_a", {"voting": "sv"}),
        ("rf_s_dts_wa", {}),
        ("rf_s_dts_a_all", {"validation": TEST}),
        ("rf_s_dts_wa_all", {"validation": TEST}),
    ],
)
def test_merges_take_epsilon(method, settings, tmp_path):
    policy = budgeted(tmp_path, 2)
    model = federate(TABLES, method, epsilon=2, schema=PUBLIC, policy=policy, **settings)
    assert model.score(*TEST) > 0.8 and model.federation_.epsilon == 2
    assert spent(tmp_path).rho == pytest.approx(Privacy(2).rho)


@pytest.mark.parametrize("size", [1, 7])
def test_a_given_size_is_kept(size, tmp_path):
    settings = {"epsilon": 1, "schema": PUBLIC, "n_estimators": size}
    shared = federate(TABLES[:1], "private", policy=budgeted(tmp_path), **settings)
    merged = federate(TABLES, "all", max_depth=1, **settings)
    assert len(shared.forest_.trees) == size and spent(tmp_path).rho == pytest.approx(CLAIM.rho)
    assert merged.forest_.trees.sizes.tolist() == [3] * 2 * size


@pytest.mark.parametrize(
    "sampler", [pytest.param("OpenDP's", marks=pytest.mark.real_entropy), "the tests' own"]
)
def test_noise_has_the_stated_size(sampler):
    """Each bound is over six standard errors away: by chance, under 1e-7 of runs fail."""
    exact, ratio = np.arange(10_000).reshape(-1, 4), np.exp(-0.5)
    for noisy, variance, tolerance in (
        (noise.gaussian(exact, 3, 0.02), 3**2 / (2 * 0.02), 0.1),
        (noise.laplace(exact, 0.5), 2 * ratio / (1 - ratio) ** 2, 0.15),
    ):
        drawn = noisy - exact
        assert np.array_equal(drawn, drawn.round()) and abs(drawn.mean()) < drawn.std() / 15
        assert drawn.var() == pytest.approx(variance, rel=tolerance)


@pytest.mark.real_entropy
def test_noise_comes_from_no_seed():
    """By chance, it fails only if hundreds of draws repeat."""
    runs = [federate(TABLES, "all", epsilon=1, schema=PUBLIC, random_state=0) for _ in range(2)]
    assert not np.array_equal(*(model.predict_proba(TEST[0]) for model in runs))


def test_a_small_site_spends_a_pure_epsilon(tmp_path):
    for _ in range(2):
        federate([patients(20)], "all", epsilon=0.5, policy=budgeted(tmp_path))
    assert spent(tmp_path).epsilon == pytest.approx(1)
    with pytest.raises(ValueError, match="privacy budget"):
        federate([patients(20)], "all", epsilon=0.01, policy=budgeted(tmp_path))


@given(
    n_classes=st.integers(2, 5),
    sizes=st.lists(st.integers(0, 6), min_size=1, max_size=4),
    kind=st.sampled_from(["rows", "classes", "residuals"]),
    spread=st.sampled_from([0, 1, 30, 1e99]),
    extra=st.floats(),
    seed=st.integers(0, 99),
)
def test_one_row_moves_no_sum_past_its_sensitivity(n_classes, sizes, kind, spread, extra, seed):
    rng, schema = np.random.default_rng(seed), replace(SCHEMA, classes=tuple(range(n_classes)))
    trees = Trees.join([ladders([rng.random(size)]) for size in sizes])
    query = Query(trees, 1.0, by_class=kind != "rows")
    if kind == "residuals":
        scores = SparseRows.of(spread * rng.uniform(-1, 1, (sum(trees.leaf_counts), n_classes)))
        query = replace(query, model=trees.with_leaves(scores), bias=(0.0,) * n_classes)
    query.check(schema)
    values, labels = np.r_[extra, rng.random(20)][:, None], rng.integers(n_classes, size=21)
    more = exact_sums(PublicRows.of(schema, values, labels), query)
    fewer = exact_sums(PublicRows.of(schema, values[1:], labels[1:]), query)
    assert query.sensitivity >= np.linalg.norm(more - fewer)


def test_a_malformed_query_is_refused_at_no_cost(tmp_path):
    site, stump = Site("0", *TABLES[0], budgeted(tmp_path), METHODS), ladders([np.array([0.5])])
    good = Query(stump, 1e-3, model=stump, bias=(0.0, 0.0))
    for changes in (
        {"model": stump.with_leaves(SparseRows.of(np.full((2, 2), np.nan)))},
        {"model": stump.with_leaves(SparseRows.of(np.full((2, 3), 1.0)))},
        {"bias": (0.0,)},
        {"by_class": False},
        {"rho": -1.0},
        {"rho": 0.0},
        {"rho": 1.0},
        {"trees": replace(stump, cut_features=np.array([7]))},
        {"trees": replace(stump, nodes=np.array([2, -1, 0]))},
        {"trees": replace(stump, nodes=np.array([2, 2, 0]))},
    ):
        assert isinstance(reply(site, Release(replace(good, **changes)), PUBLIC), Refusal)
    assert spent(tmp_path).rho == 0
    assert isinstance(reply(site, Release(good), PUBLIC), Noisy)


def test_a_site_with_a_budget_answers_only_private_requests(tmp_path):
    site = Site(
        "0", *TABLES[0], SitePolicy.open(**vars(budgeted(tmp_path)) | {"allow": ["refit"]}), METHODS
    )
    leaves = SumLeaves(one_leaf(), 100, Scale())
    refusal = Refusal("it answers only private requests")
    for request in (DESCRIBE, GROW, leaves):
        assert reply(site, request, PUBLIC).reason == refusal.reason
    assert reply(site, leaves, PUBLIC, privacy=CLAIM).reason == refusal.reason
    forest = Forest(PUBLIC, one_leaf(), "softmax", (0.0, 0.0))
    assert isinstance(reply(site, Finish(forest, (1, TreeSettings())), PUBLIC), Delivered)


def test_no_request_reaches_a_column_outside_the_sites_schema(tmp_path):
    X, y = TABLES[0]
    site = Site("0", X.assign(salary=1.0), y, budgeted(tmp_path), METHODS)
    wider = replace(PUBLIC, columns=(*PUBLIC.columns, Column("salary", bounds=(0.0, 2.0))))
    for schema in (wider, replace(wider, named=False)):
        assert isinstance(reply(site, count(1e-3), schema), Refusal)


def test_all_but_the_noise_is_the_same_for_any_rows(tmp_path):
    X, y = patients(200)
    odd = pd.DataFrame({"age": ["unknown", np.inf], "ward": ["secret ward", None]})
    tables = [(X, y), (X[:0], y[:0]), (pd.concat([X, odd]), [*y, None, 0.37])]

    def seen(table):
        client, answers = ForestClient(*table, policy=budgeted(tmp_path, 10)), []
        for request in (DESCRIBE, count(1e-3)):
            ask = asking(request, PUBLIC, privacy=CLAIM)
            arrays, *rest = client.fit(list(ask.arrays), scalars_of(ask))
            answers.append(rest)
        assert isinstance(answer_in(packet_from(arrays, rest[1])).reply, Noisy)
        return answers

    assert seen(tables[0]) == seen(tables[1]) == seen(tables[2])


@pytest.mark.parametrize("content", ["", "{", '{"version": 2, "sites": {}}'])
def test_a_ledger_that_cannot_be_read_stops_all_answers(content, tmp_path):
    (tmp_path / "ledger.json").write_text(content)
    answer = reply(Site("0", *TABLES[0], budgeted(tmp_path), METHODS), count(1e-3), PUBLIC)
    assert str(tmp_path) not in answer.reason
    assert (tmp_path / "ledger.json").read_text() == content


def test_the_charge_is_on_disk_before_any_noise_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(noise, "gaussian", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        reply(Site("0", *TABLES[0], budgeted(tmp_path), METHODS), count(0.01), PUBLIC)
    charges = {"0": {"run": {"rho": 0.01, "epsilon": None}}}
    assert json.loads((tmp_path / "ledger.json").read_text()) == {"version": 1, "sites": charges}


@pytest.mark.slow
def test_concurrent_processes_cannot_overspend(tmp_path):
    script = (
        "import sys, pathlib; from drf_flower.privacy.budget import *;"
        "ledger = Ledger(pathlib.Path(sys.argv[1]), '0', Privacy(1.0)); ledger.budget.rho;"
        "print(flush=True); input();"
        "print(sum(ledger.charge(Entry('r'), Cost(1e-4)) for _ in range(150)))"
    )
    command = [sys.executable, "-c", script, tmp_path / "ledger.json"]
    runs = [subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0) for _ in range(3)]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.write(b"\n")
    granted = sum(int(run.communicate(timeout=120)[0]) for run in runs)
    assert granted == CLAIM.rho // 1e-4 == round(spent(tmp_path).rho / 1e-4)


def test_mixed_costs_compose_as_zcdp():
    assert CLAIM.covers(Cost.pure(0.5) + Cost.pure(0.5))
    assert not CLAIM.covers(Cost.pure(0.5) + Cost(1e-9))


def test_dp_clients_state_the_largest_epsilon_and_agree_their_schemas():
    other = Schema((Column("age", bounds=(20.0, 120.0)), PUBLIC.columns[1]), ("ill", "well", "x"))

    def client(at):
        return DPForestClient(*TABLES[at], epsilon=1 + at, schema=(PUBLIC, other)[at])

    strategy = run_classic(PerClientWeightedAccuracy(), grid_of(client, 2))
    schema, record = strategy.model.forest_.schema, strategy.model.federation_
    assert (record.epsilon, record.delta, strategy.evaluations) == (2, 1e-6, {})
    assert (schema.columns[0].bounds, schema.classes) == ((0, 120), ("ill", "well", "x"))
    assert strategy.model.score(*TEST) > 0.8


def test_one_site_without_privacy_voids_the_stated_guarantee():
    def client(at):
        if at:
            return ForestClient(*TABLES[at])
        return DPForestClient(*TABLES[at], epsilon=1, schema=PUBLIC)

    record = run_classic(PerClientWeightedAccuracy(), grid_of(client, 2)).model.federation_
    assert (record.sites, record.epsilon) == (("0", "1"), None)


def test_a_dp_client_keeps_to_its_own_epsilon():
    site = DPForestClient(WITH.values, WITH.labels, epsilon=1, schema=SCHEMA).make_site("a")
    assert reply(site, GROW, SCHEMA, privacy=Privacy(5.0)).guarantee == (1, 1e-6)
    for request in (GROW, count(0.01)):
        assert "privacy budget" in reply(site, request, SCHEMA).reason


@pytest.mark.slow
@pytest.mark.parametrize("api", ["classic", "message"])
def test_private_over_flower(api, tmp_path):
    grid = grid_of(lambda at: ForestClient(*TABLES[at], policy=budgeted(tmp_path)), 2)
    if api == "classic":
        strategy = run_classic(PrivateForest(epsilon=1, schema=PUBLIC), grid)
    else:
        strategy = message.PrivateForest(epsilon=1, schema=PUBLIC)
        strategy.start(grid)
    assert strategy.model.score(*TEST) > 0.85 and strategy.model.federation_.epsilon == 1


@pytest.mark.real_entropy
@pytest.mark.parametrize("kind", ["row count", "class counts", "residuals", "local forest"])
def test_the_audit_stays_under_the_claim_and_catches_weak_noise(kind):
    """In a simulation, each kind fails by chance in about 1e-7 of runs or fewer.

    Nearly all of that is weak noise that goes unseen, so that half has more trials.
    """

    def audit(trials):
        if kind == "local forest":
            return audit_local_forest(180)
        return audit_queries(single_queries()[kind], trials)

    assert audit(7500) <= CLAIM.epsilon
    with noise_cut_to(0.2):
        assert audit(24_000) > CLAIM.epsilon


@pytest.mark.slow
@pytest.mark.real_entropy
def test_shared_noise_passes_the_audit_unless_all_other_shares_are_known():
    """One share of 25 is a fifth of the noise, so it fails by chance as rarely as the last test."""

    def audit(known, trials):
        return audit_queries(single_queries()["row count"], trials, shared_noise(25, known))

    assert audit(0, 5000) <= CLAIM.epsilon < audit(24, 24_000)
