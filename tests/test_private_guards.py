"""A site under differential privacy, as a lying coordinator meets it."""

import datetime
import json
import sys
import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from studies import Hospitals
from test_privacy import CLAIM, DESCRIBE, GROW, PUBLIC, TABLES, TEST, budgeted, count, spent
from wire import ask_in, reply

from drf_flower import Schema, SitePolicy, federate, load
from drf_flower.client import DPForestClient, ForestClient
from drf_flower.federation.approval import Approval
from drf_flower.federation.protocol import Describe, Refusal
from drf_flower.federation.site import Site
from drf_flower.forest.leaf_sums import sum_by_leaf
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.methods import METHODS
from drf_flower.methods.merge.messages import Grow
from drf_flower.methods.private import Noisy, Release, ReleaseShare
from drf_flower.privacy import noise, releases
from drf_flower.privacy.guided import focused, guided_trees
from drf_flower.privacy.releases import PublicRows, Query, exact_sums
from drf_flower.privacy.sample import PublicTable
from drf_flower.privacy.sketch import blind_sketch, ladders, one_leaf
from drf_flower.table.columns import Column

PRIVATE = Describe("classification", ("private",))


@pytest.mark.parametrize("rules", [{}, {"schema": PUBLIC}, {"plain_sums": True}])
def test_a_guarded_site_without_a_budget_answers_no_private_request(rules):
    site = ForestClient(*TABLES[0], policy=SitePolicy(**rules)).make_site("a")
    for request in (PRIVATE, count(1e-3), GROW):
        assert "budget" in reply(site, request, PUBLIC, privacy=CLAIM).reason
    assert "budget" in reply(site, count(1e-3), PUBLIC).reason


def test_only_the_operator_renews_a_dp_clients_epsilon():
    def answered(run, name="a"):
        site = DPForestClient(*TABLES[0], epsilon=1, schema=PUBLIC).make_site(name)
        reply(site, DESCRIBE, run=run)
        return isinstance(reply(site, count(0.6 * CLAIM.rho), PUBLIC, run=run), Noisy)

    assert [answered(run) for run in ("r", "r", "s")] == [True, False, False]
    assert answered("r", "b")
    policy = SitePolicy()
    with pytest.raises(ValueError, match="no site 'c'"):
        policy.renew_budget("c")
    policy.renew_budget("a")
    assert [answered("r"), answered("r"), answered("r", "b")] == [True, False, False]
    policy.renew_budget()
    assert answered("r", "b") and len(list(policy.folder.glob("ledger-until-*.json"))) == 2


def test_a_study_that_renames_the_site_gets_no_new_budget(tmp_path):
    def run(names):
        (tmp_path / names).mkdir()
        hospitals = Hospitals(tmp_path / names, "all", names, TABLES[0], epsilon=1, schema=PUBLIC)
        sites, key = hospitals.start_all(), tmp_path / names / f"{names[0]}.key"
        client = ForestClient(*TABLES[0], study=hospitals.study, key=key, policy=budgeted(tmp_path))
        hospitals.run(sites | {names[0]: client.make_site(names[0])})

    run("abc")
    with pytest.raises(ValueError, match="Site x: the request would pass its privacy budget"):
        run("xyz")
    site = Site("other", *TABLES[0], budgeted(tmp_path), METHODS)
    assert "privacy budget" in reply(site, count(0.01), PUBLIC).reason


@pytest.mark.parametrize(
    ("method", "step", "honest"), [("private", 4, 1), ("private", 4, 3), ("all", 2, 1)]
)
def test_a_site_killed_between_charging_and_storing_resumes(
    method, step, honest, tmp_path, monkeypatch
):
    settings = {"epsilon": 1, "schema": PUBLIC, "honest_sites": honest}
    hospitals = Hospitals(tmp_path, method, rows=TABLES[0], **settings)

    def start():
        budget = {"budget": (1.0, 1e-6), "schema": PUBLIC}
        return {name: hospitals.client(name, **budget).make_site(name) for name in "abc"}

    keep = Approval.keep
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Approval, "keep", lambda *a: sys.exit() if a[1] == step else keep(*a))
        hospitals.run(start())
    before = hospitals.replies
    assert hospitals.run(start()).forests[method].federation.epsilon == 1
    for old, new in zip(before, hospitals.replies, strict=False):
        assert all(map(np.array_equal, old["a"].arrays, new["a"].arrays))
    total = spent(tmp_path / "a")
    assert CLAIM.covers(total) and total.rho > 0.999 * CLAIM.rho


def test_a_request_can_renumber_but_not_redefine_the_sites_columns():
    X = pd.DataFrame({"age": [5, 500, 7], "ward": ["west", "east", "secret"], "pay": [1, 2, 3]})
    table, (age, ward) = PublicTable(X, ["ill", "well", "ill"], PUBLIC, None), PUBLIC.columns
    wider = replace(ward, categories=("secret", "east", "west")), replace(age, bounds=(0, 1e3))
    rows = table.under(Schema(wider, ("ill", "other", "well")))
    assert np.array_equal(rows.values, [[2, 5], [1, 100], [np.nan, 7]], equal_nan=True)
    assert rows.labels.tolist() == [0, 2, 0]
    pay = Column("pay", bounds=(0, 9))
    for column in (pay, Column("age", "category", ("5",)), replace(age, kind="date")):
        with pytest.raises(ValueError, match="its public schema has no"):
            table.under(replace(PUBLIC, columns=(column,)))
    optional = replace(PUBLIC, columns=(replace(pay, optional=True),))
    assert np.isnan(table.under(optional).values).all()


COLUMNS = [
    Column("c", bounds=(0, 10)),
    Column("c", "date", bounds=(0, 3e4)),
    Column("c", "category", ("1", "2", "a", "True", "None")),
]
USUAL = [1, 2.0, True, "a", "1", "2020-01-05", pd.Timestamp("2020-01-05"), pd.Timedelta(seconds=3)]
ODD = [
    *(
        None,
        np.nan,
        np.inf,
        pd.NA,
        pd.NaT,
        10**400,
        10**5000,
        1j,
        Decimal("sNaN"),
        [1],
        {},
        b"\xff",
    ),
    *(
        "9999-12-31",
        "0000-00-00",
        "1234",
        "",
        "\ud800",
        datetime.date.max,
        np.datetime64(10**6, "Y"),
    ),
    *USUAL,
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.kind)
def test_no_cell_raises_or_changes_how_another_is_read(column):
    schema = Schema((column,), (0, 1))

    def read(cells):
        return PublicTable(pd.DataFrame({"c": cells}), cells, schema, None).encoded

    for usual in USUAL:
        alone = read(pd.Series([usual]))
        for odd in ODD:
            for n_rows in (1, 33):
                values, labels, _ = read(pd.Series([odd, *[usual] * n_rows], dtype=object))
                assert np.array_equal(values[1:], alone.values.repeat(n_rows, 0), equal_nan=True)
                assert (labels[1:] == alone.labels).all()


def test_a_cell_is_read_the_same_as_a_number_and_as_text():
    for column in COLUMNS:
        schema = Schema((column,), (1, 2), named=False)
        for cells in ([1, 2], [1.0, 2.0], ["1", "2"], ["1.0", "2.0"]):
            for X in (pd.DataFrame({"c": cells}), np.c_[cells], [[cell] for cell in cells]):
                values, labels, _ = PublicTable(X, cells, schema, None).encoded
                assert values[:, 0].tolist() == ([0, 1] if column.categories else [1, 2])
                assert labels.tolist() == [0, 1]
    days = pd.DataFrame({"c": ["1970-01-03", "1970/1/3", "1970-01-03T01:00+01:00"]})
    table = PublicTable(days, [0] * 3, Schema((COLUMNS[1],), (0, 1)), None)
    assert table.encoded.values[:, 0].tolist() == [2] * 3


def test_a_row_has_one_label():
    X, schema = np.zeros((2, 1)), Schema((COLUMNS[0],), (0, 1), named=False)
    for y in ([[1], [0]], pd.DataFrame({"y": [1, 0]})):
        assert PublicTable(X, y, schema, None).encoded.labels.tolist() == [1, 0]
    for y in (np.eye(2), [[1, 0], [0, 1]]):
        with pytest.raises(ValueError, match="one label for each row"):
            PublicTable(X, y, schema, None)


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.kind)
def test_neighbouring_tables_get_the_same_refusals(column, tmp_path):
    policy = SitePolicy(budget=(9.0, 1e-6), schema=Schema((column,), (0, 1)), folder=tmp_path)

    def seen(cells):
        X, y = pd.DataFrame({"c": cells}), np.arange(len(cells))
        site = Site("a", X, y, policy, METHODS, in_process=True)
        answers = (reply(site, count(1e-3), Schema((asked,), (0, 1))) for asked in COLUMNS)
        return tuple(getattr(answer, "reason", "answered") for answer in answers)

    dates = pd.to_datetime(["2020-01-05"])
    tables = [], [True] * 32, [True] * 33, dates, dates[:0], ["a", "9999-12-31"], [1j]
    (answers,) = set(map(seen, tables))
    assert answers.count("answered") == 1


def test_a_person_counts_once_by_a_secretly_drawn_row():
    X = pd.DataFrame({"who": [7] * 50 + ["7.0", 8, None], "age": range(53), "ward": "west"})
    tables = [PublicTable(X, ["ill"] * 53, PUBLIC, "who").under(PUBLIC) for _ in range(9)]
    assert {(len(rows.values), rows.values[1, 0]) for rows in tables} == {(2, 51)}
    assert len({rows.values[0, 0] for rows in tables}) > 1
    site = DPForestClient(X, ["ill"] * 53, epsilon=100, schema=PUBLIC, group="who").make_site("a")
    assert reply(site, count(30.0), PUBLIC).values.item() == 2


def test_too_much_work_is_refused_before_a_charge_or_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(PublicTable, "encoded", property(lambda _: sys.exit()))
    site = Site("0", *TABLES[0], budgeted(tmp_path), METHODS)
    deep, tall = ladders([np.arange(129.0)]), Trees.join([ladders([np.arange(128.0)])] * 2000)
    many_classes = replace(PUBLIC, classes=tuple(map(str, range(10_000))))
    for trees, schema, cause in (
        (deep, PUBLIC, "levels in a tree"),
        (tall, PUBLIC, "levels in all trees"),
        (Trees.join([one_leaf()] * 10_003), PUBLIC, "10,003 trees"),
        (Trees.join([one_leaf()] * 201), many_classes, "noisy values"),
    ):
        assert cause in reply(site, Release(Query(trees, 1e-3)), schema).reason
    for model, schema in ((deep, PUBLIC), (tall, PUBLIC), (tall, many_classes)):
        query = Query(one_leaf(), 1e-3, model=model, bias=(0.0,) * schema.width)
        assert "limit" in reply(site, Release(query), schema).reason
    assert "1,001 trees" in reply(site, Grow(1001, TreeSettings()), PUBLIC, privacy=CLAIM).reason
    for rho in (1e-15, 1.0):
        assert isinstance(reply(site, count(rho), PUBLIC), Refusal)
    assert reply(site, PRIVATE, privacy=CLAIM).public and spent(tmp_path).rho == 0


def test_no_release_is_free_and_each_waits_for_a_tick(tmp_path, monkeypatch):
    waits, site = [], Site("0", *TABLES[0], budgeted(tmp_path), METHODS)
    monkeypatch.setattr(time, "sleep", waits.append)
    assert isinstance(reply(site, count(1e-12), PUBLIC), Noisy)
    assert spent(tmp_path).rho == pytest.approx(CLAIM.rho / 10_000) and 0 < waits[-1] <= 0.05


@given(seed=st.integers(0, 99), n_leaves=st.integers(2, 30), n_rows=st.sampled_from([0, 1, 600]))
def test_the_walk_agrees_with_the_predictor(seed, n_leaves, n_rows):
    rng = np.random.default_rng(seed)
    trees = guided_trees(blind_sketch(PUBLIC, 1), 3, n_leaves, rng)[0]
    flips = (trees.nodes > 0) * rng.integers(2, size=len(trees.nodes), dtype=np.int32)
    trees = replace(trees, nodes=trees.nodes - flips)  # missing values go either way
    values = rng.choice([np.nan, np.inf, 0, 1, *trees.cut_thresholds], (n_rows, 2))
    labels = rng.integers(2, size=n_rows)
    expected = sum_by_leaf(PUBLIC, trees, values, np.ones((n_rows, 1), np.int64), labels)
    sums = exact_sums(PublicRows.of(PUBLIC, values, labels), Query(trees, 1.0))
    assert np.array_equal(sums, expected) and set(trees.leaf_counts) == {n_leaves}


def test_focused_trees_favour_a_telling_column_and_rule_out_none():
    blind = blind_sketch(Schema.infer(np.eye(4), [0, 1, 0, 1]), 1)
    assert len(set(focused(blind).column_odds)) == 1
    telling = blind._replace(below=[blind.below[0] ** [1, 4], *blind.below[1:]])

    def stumps_by_column(sketch):
        trees = guided_trees(sketch, 1000, 2, np.random.default_rng(0))[0]
        return np.bincount(trees.cut_features[(trees.nodes[::3] - 1) // 2])

    plain, keen = stumps_by_column(telling), stumps_by_column(focused(telling))
    assert keen[0] > 1.5 * plain[0] and len(keen) == 4 and keen.min() > 20


@pytest.mark.parametrize(("n_classes", "n_trees"), [(7, 12), (8, 6)])
def test_many_classes_get_fewer_trees_a_step(n_classes, n_trees):
    X = np.random.default_rng(0).random((3000, 1))
    y = (n_classes * X[:, 0]).astype(int)
    model = federate([(X, y)], "private", epsilon=1, schema=Schema.infer(X, y))
    assert model.n_estimators == 1 + 24 * n_trees and model.score(X, y) > 0.7


def test_an_earlier_request_changes_no_sum(monkeypatch):
    rng = np.random.default_rng(0)
    rows = rng.uniform(0, 100, (99, 2)), rng.integers(2, size=99)
    stumps = [ladders([np.array([cut])]) for cut in (20.0, 50.0, 50.0, 70.0)]
    a, b, c, d = (tree.with_leaves(SparseRows.of(rng.normal(size=(2, 2)))) for tree in stumps)
    models = [a], [a, b], [a, c], [a, c, d], [a, replace(c, cut_thresholds=np.ones(1)), d], [a]
    queries = [Query(stumps[1], 1.0, model=Trees.join(model), bias=(0.0, 0.0)) for model in models]
    sample = PublicRows.of(PUBLIC, *rows)
    in_turn = [exact_sums(sample, query) for query in queries]
    monkeypatch.setattr(releases, "_BLOCK_CELLS", 20)  # blocks of rows are walked afresh
    assert np.array_equal(in_turn, [exact_sums(sample, query) for query in queries])


@pytest.mark.real_entropy
@pytest.mark.parametrize("rho", [1e-3, 50.0])
def test_the_shares_add_up_to_the_full_noise_and_none_is_too_narrow(rho):
    """Each bound is over six standard errors away: by chance, under 1e-8 of runs fail."""
    shares = [noise.gaussian_share(np.full(2000, 3), 1, rho, 4) for _ in range(4)]
    total = sum(shares) / noise.share_factor(1, rho, 4)
    assert total.var() == pytest.approx(1 / (2 * rho), rel=0.2) and shares[0].std() > 3.6
    assert abs(total.mean() - 12) < total.std() / 7


def test_the_model_and_the_ledger_state_the_honest_sites(tmp_path):
    tables = [*TABLES, TEST]
    model = federate(tables, "private", epsilon=1, policy=budgeted(tmp_path), honest_sites=2)
    model.save(tmp_path / "model.drf")
    assert load(tmp_path / "model.drf").federation_.honest_sites == 2 and model.score(*TEST) > 0.85
    assert list(json.loads((tmp_path / "ledger.json").read_text())["honest_sites"].values()) == [2]


@pytest.mark.parametrize(("method", "n"), [("private", 0), ("private", 3), ("all", 2)])
def test_honest_sites_must_be_among_the_sites_of_private(method, n):
    with pytest.raises(ValueError, match="honest_sites"):
        federate(TABLES, method, epsilon=1, schema=PUBLIC, honest_sites=n)


def test_a_share_of_the_noise_needs_true_peers(tmp_path):
    share, terms = ReleaseShare(count(1e-3).query), {"privacy": CLAIM, "honest_sites": 2}
    site = Site("0", *TABLES[0], budgeted(tmp_path), METHODS)
    for request in (PRIVATE, count(1e-3)):
        assert "only in a study" in reply(site, request, PUBLIC, **terms).reason
    site = Site("0", *TABLES[0], SitePolicy.open(), METHODS, in_process=True)
    reply(site, PRIVATE, PUBLIC, **terms)
    assert "fewer sites" in reply(site, share, PUBLIC, round=2, **terms).reason


def test_a_study_shares_its_noise_under_masks_and_on_its_own_terms(tmp_path):
    hospitals = Hospitals(
        tmp_path, "private", rows=TABLES[0], epsilon=1, schema=PUBLIC, honest_sites=2
    )
    assert "at least 2 sites" in hospitals.study.guarantee
    assert hospitals.run().forests["private"].federation.honest_sites == 2
    assert hospitals.replies[1]["a"].arrays[0].view(np.int64).item() not in range(-(10**6), 10**6)
    first, second = hospitals.requests[0], ask_in(hospitals.requests[1])
    terms = {"run": second.run, "round": 2, "privacy": CLAIM, "honest_sites": 2}
    for lie, cause in (
        ({"honest_sites": 3, "peers": second.peers}, "no step of the study"),
        ({"peers": {}}, "every site of the study"),
    ):
        hospitals.client("a").approve()
        site = hospitals.start("a")
        site.reply(first)
        assert cause in reply(site, second.request, PUBLIC, **terms | lie).reason
    with pytest.raises(ValueError, match="honest_sites must be from 1"):
        hospitals.changed(honest_sites=4)


def test_an_export_states_the_guarantee():
    export = pytest.importorskip("drf_flower.export", exc_type=ImportError)
    model = federate(TABLES, "private", epsilon=1, schema=PUBLIC, honest_sites=2, n_estimators=2)
    stated = {p.key: json.loads(p.value) for p in export.to_onnx(model.forest_).metadata_props}
    assert (stated["epsilon"], stated["delta"], stated["honest_sites"]) == (1, 1e-6, 2)
    assert "at least 2 sites" in stated["guarantee"]
