"""A guarded site without a study, as a coordinator meets it that writes its own requests."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from tables import contents, curve, deal, leaf_rows, patients
from wire import reply

from drf_flower import Schema, SitePolicy, federate
from drf_flower.client import ForestClient
from drf_flower.federation.protocol import Describe
from drf_flower.federation.round_cuts import round_cuts
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.methods.merge.messages import Grow, SiteTrees
from drf_flower.table.columns import Column
from drf_flower.table.encoding import encode

X, y = patients(400)
SCHEMA = Schema.infer(X, y)


def new_site(rows=(X, y), name="a", **options):
    """As a new process would make it. The folder is the test's own."""
    return ForestClient(*rows, n_jobs=1, **options).make_site(name)


def grown(site, n_trees=3, schema=SCHEMA, terms=None, flags=None, **settings):
    request = Grow(n_trees, TreeSettings(**settings), **flags or {})
    answer = reply(site, request, schema, **terms or {})
    return Forest.averaging(schema, answer.trees) if isinstance(answer, SiteTrees) else answer


def with_column(at, column):
    return replace(SCHEMA, columns=(*SCHEMA.columns[:at], column, *SCHEMA.columns[at + 1 :]))


@pytest.mark.parametrize(
    "options", [{}, {"estimator": RandomForestClassifier(bootstrap=False)}, {"group": "visitor"}]
)
def test_no_seed_run_or_size_gives_other_trees(options):
    rows = X.assign(visitor=np.arange(400) // 2) if "group" in options else X, y
    first = grown(new_site(rows, **options))
    larger = grown(new_site(rows, **options), 5, terms={"seed": 7, "run": "other"})
    assert contents(replace(larger, trees=larger.trees.take(range(3)))) == contents(first)
    assert (
        len({tree.tobytes() for tree in np.split(first.trees.nodes, first.trees.sizes.cumsum())})
        == 4
    )


@pytest.mark.parametrize(
    "settings",
    [{"bootstrap": False}, {"max_samples": 50.0}, {"max_bins": 3}, {"min_samples_leaf": 4}],
)
def test_settings_cannot_choose_the_rows_or_the_cuts(settings):
    assert contents(grown(new_site(), **settings)) == contents(grown(new_site()))


def test_weights_for_each_class_are_refused():
    assert "no weight for each class" in grown(new_site(), class_weight=(("low", 1e6),)).reason


def test_a_schema_only_renames():
    wider = with_column(
        1, Column("ward", "category", ("attic", "east", "f", "north", "south", "west"))
    )
    wider = replace(wider, columns=wider.columns[::-1], classes=("mid", "none", "low", "high"))
    renamed = grown(new_site(), schema=wider).outputs(encode(wider, X))
    assert np.array_equal(renamed[:, [3, 2, 0]], grown(new_site()).outputs(encode(SCHEMA, X)))


def test_a_category_for_one_birth_date_tells_nothing_of_it():
    rng = np.random.default_rng(0)
    born = rng.choice(30_000, 420, replace=False)
    rows = pd.DataFrame({"born": born[:400]}), rng.integers(2, size=400)

    def leaves(person):
        categories = tuple(map(str, sorted([*born[100:112], person])))
        schema = Schema((Column("born", "category", categories),), (0, 1))
        return grown(new_site(rows), 1, schema, max_depth=1).trees.leaves.values.tobytes()

    assert len({leaves(person) for person in (*born[:10], *born[400:410])}) == 1


@pytest.mark.parametrize(
    "schema",
    [
        with_column(1, Column("ward", "category", ("west", "east"))),
        with_column(1, Column("ward")),
        with_column(0, Column("age", "date")),
    ],
)
def test_a_redefined_column_is_refused_whatever_one_row_holds(schema):
    odd = X.copy()
    odd.loc[0, ["ward", "age"]] = "7", 200
    assert (
        grown(new_site(), schema=schema).reason == grown(new_site((odd, y)), schema=schema).reason
    )


def test_a_public_schema_may_list_categories_in_any_order():
    schema = with_column(1, Column("ward", "category", ("west", "north", "east", "south")))
    model = federate([(X, y)], "all", schema=schema, policy=SitePolicy.guarded(), n_estimators=20)
    assert model.score(X, y) > 0.9


def test_sites_whose_categories_differ_in_order_all_train():
    sites = deal(X, y, 2)
    backwards = pd.CategoricalDtype(["west", "south", "north", "east"], ordered=True)
    sites[0] = sites[0][0].astype({"ward": backwards}), sites[0][1]
    model = federate(sites, "all", policy=SitePolicy(), n_estimators=20)
    assert model.federation_.sites == ("0", "1")
    assert model.score(X, y) > 0.9


def test_toggling_the_hold_outs_moves_no_cut_and_shares_no_sample():
    values, labels = np.arange(400.0)[:, None] * 1.37, np.arange(400) % 2
    schema, cuts = Schema.infer(values, labels), set()
    for evaluating in (False, True):
        for hold_out in (False, True):
            asked = {"terms": {"evaluating": evaluating}, "flags": {"hold_out": hold_out}}
            cuts |= {*grown(new_site((values, labels)), 20, schema, **asked).trees.cut_thresholds}
    assert np.bincount(np.searchsorted(sorted(cuts), values[:, 0])).min() >= 5


@given(st.lists(st.floats(width=32) | st.integers(-50, 50), max_size=300), st.integers(2, 9))
def test_cuts_have_the_floor_between_them(numbers, floor):
    values = np.array(numbers, float)
    cuts = round_cuts(values, floor, 20)
    sizes = np.bincount(cuts.searchsorted(values[~np.isnan(values)]), minlength=len(cuts) + 1)
    assert len(cuts) <= 20
    assert not len(cuts) or sizes.min() >= floor


@pytest.mark.parametrize("estimator", [None, ExtraTreesClassifier()])
def test_cuts_do_not_follow_single_birth_dates(estimator):
    rng = np.random.default_rng(0)
    born, labels = rng.choice(25_000, (200, 1), replace=False), rng.integers(2, size=200)
    site = new_site((born, labels), estimator=estimator)
    cuts = grown(site, 60, Schema.infer(born, labels)).trees.cut_thresholds
    assert len(cuts) > 15
    assert set(cuts % 50) == {0.5}
    assert np.bincount(cuts.searchsorted(born[:, 0])).min() >= 5


def test_a_class_under_the_floor_is_in_no_leaf_even_as_a_number():
    labels = np.unique(y, return_inverse=True)[1]
    labels[:4] = 9
    forest = grown(new_site((X, labels)), 30, Schema.infer(X, labels))
    assert not forest.outputs(encode(SCHEMA, X))[:, 3].any()
    as_numbers = Schema.infer(X, labels, "regression")
    forest = grown(new_site((X, labels)), 30, as_numbers, criterion="squared_error")
    assert forest.trees.leaves.values.max() <= 2


def test_a_leafs_mean_is_rounded():
    model = federate([curve(300)], "all", task="regression", policy=SitePolicy(), n_estimators=3)
    means = model.forest_.trees.leaves.values
    assert np.array_equal(means, means.round(1))


class TestAllowance:
    def test_it_outlasts_runs_processes_and_changed_rows_until_it_is_renewed(self, tmp_path):
        policy = SitePolicy(folder=tmp_path, max_trees=60)
        assert isinstance(grown(new_site(policy=policy), 30), Forest)
        assert isinstance(grown(new_site(policy=policy), 1, max_depth=2), Forest)
        for rows, settings in (((X, y), {"max_depth": 3}), ((X[1:], y[1:]), {})):
            refusal = grown(new_site(rows, policy=policy), terms={"run": "new"}, **settings)
            assert "55 of its 60 distinct trees" in refusal.reason
        assert isinstance(grown(new_site(policy=policy), 35), Forest)
        policy.renew_allowance()
        assert isinstance(grown(new_site(policy=policy), max_depth=3), Forest)

    def test_subsets_of_columns_count_also_without_a_folder(self):
        policy = SitePolicy(secret=b"s" * 32, folder=None, max_trees=50)
        schemas = [replace(SCHEMA, columns=(column,)) for column in SCHEMA.columns]
        answers = [grown(new_site(policy=policy), 1, schema) for schema in schemas]
        assert [isinstance(answer, Forest) for answer in answers] == [True, True, False, False]

    def test_a_new_pseudonym_opens_no_account(self, tmp_path):
        policy = SitePolicy(folder=tmp_path, max_trees=25)
        assert isinstance(grown(new_site(name=None, policy=policy)), Forest)
        assert "distinct trees" in grown(new_site((X[1:], y[1:]), None, policy=policy)).reason

    @pytest.mark.parametrize("text", ["{", json.dumps({"version": 2, "accounts": {}})])
    def test_a_file_that_cannot_be_read_stops_the_site(self, tmp_path, text):
        (tmp_path / "allowance.json").write_text(text)
        assert "allowance.json" in grown(new_site(policy=SitePolicy(folder=tmp_path))).reason


def test_one_row_does_not_show_in_a_description():
    def described(n_rows):
        rows = X.assign(note=np.where(np.arange(400) == 395, 1.5, np.nan))[:n_rows], y[:n_rows]
        return reply(new_site(rows), Describe("classification", ("all",)))

    assert described(395).same_as(described(396))


@pytest.mark.parametrize("method", ["rf_s_dts_a", "refit"])
def test_the_released_model_does_not_say_whose_a_tree_is(method):
    sites = [(X[y != label], y[y != label]) for label in ("low", "mid", "high")]
    policy = SitePolicy(allow=["refit"], secret=b"s" * 32)
    model = federate(sites, method, policy=policy, n_estimators=20)
    trees, record = model.forest_.trees, model.federation_
    assert (set(trees.sites), record.site_classes) == ({""}, {})
    assert record.trees_per_site == (len(trees) // 3,) * 3
    if method != "refit":
        lacking = [
            Forest(SCHEMA, trees.take([at])).outputs(encode(SCHEMA, X)).sum(0).argmin()
            for at in range(30)
        ]
        assert np.count_nonzero(np.diff(lacking)) > 10


def test_leaves_hold_the_floor_under_the_agreed_schema():
    model = federate(deal(X, y, 1), "all", policy=SitePolicy.guarded(), n_estimators=5)
    assert leaf_rows(model, encode(model.forest_.schema, X)).min() >= 5
