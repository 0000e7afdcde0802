import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy.sparse import csr_array
from tables import blobs, contents, curve, deal, leaf_rows, patients
from wire import answer_in, ask_in

from drf_flower import SitePolicy, federate
from drf_flower.federation.coordinator import Coordinator
from drf_flower.local import make_sites
from drf_flower.methods import METHODS
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.methods.merge.messages import SiteTrees
from drf_flower.packet import Packet, pack
from drf_flower.study import Study

NAMES = (*POLICIES, "all", "refit", "joint")
X, y = patients(900)
NEW = patients(300, seed=1)


def train(sites, method="all", **settings):
    return federate(sites, method, **{"n_estimators": 8, "random_state": 0} | settings)


@pytest.mark.parametrize("method", NAMES)
def test_every_method_learns_and_ignores_threads_and_column_order(method):
    sites = deal(X, y, 3)
    model = train(sites, method, validation=NEW, n_jobs=1)
    assert model.score(*patients(seed=2)) > 0.9
    assert contents(model) == contents(train(sites, method, validation=NEW, n_jobs=2))
    assert len(model.federation_.upload_bytes) == 3
    sites[0] = sites[0][0].iloc[:, ::-1].rename(columns=str.upper), sites[0][1]
    sites[1] = (
        sites[1][0].astype({"ward": pd.CategoricalDtype(["west", "south", "north", "east"])}),
        sites[1][1],
    )
    reordered = train(sites, method, validation=NEW)
    assert np.array_equal(reordered.predict_proba(NEW[0]), model.predict_proba(NEW[0]))


@pytest.mark.parametrize("method", NAMES)
def test_every_method_does_regression(method):
    model = train(deal(*curve(), 3), method, task="regression", validation=curve(200, 1))
    assert model.score(*curve(seed=2)) > 0.9


@pytest.mark.parametrize("method", POLICIES)
def test_policies_keep_the_best_trees(method):
    sites, validation = deal(*blobs(), 3), blobs()
    everything = train(sites, max_depth=2).forest_
    scores = everything.score_trees(*validation)["_wa" in method]
    if method.endswith("_all"):
        best = sorted(range(24), key=lambda at: -scores[at])[:9]
    else:
        own = (range(first, first + 8) for first in (0, 8, 16))
        best = [at for trees in own for at in sorted(trees, key=lambda at: -scores[at])[:3]]
    counts = {"n_trees_per_client": 3, "n_total_trees": 9}
    model = train(sites, method, max_depth=2, validation=validation, **counts)
    assert contents(model) == contents(replace(everything, trees=everything.trees.take(best)))


def test_without_validation_rows_only_the_per_site_policies_rank():
    assert train(deal(X, y, 3), "rf_s_dts_wa").federation_.trees_per_site == (4, 4, 4)
    with pytest.raises(ValueError, match="needs validation"):
        train(deal(X, y, 3), "rf_s_dts_a_all")


def test_asking_for_too_many_trees_keeps_all_and_says_so():
    model = train(deal(X, y, 3), "rf_s_dts_a", n_trees_per_client=50)
    assert model.n_estimators == 24
    assert "keeps all 8 trees" in model.federation_.notes[0]


@pytest.mark.parametrize("voting", ["soft", "sv", "wv"])
def test_votes_go_to_the_right_labels_when_sites_lack_classes(voting):
    sites = [(X[y == "mid"], y[y == "mid"]), (X[y != "high"], y[y != "high"]), (X, y)]
    model = train(sites, voting=voting)
    alone = replace(model.forest_, trees=model.forest_.trees.take(range(8)))
    assert model.classes_[alone.outputs(np.zeros((1, 4))).argmax()] == "mid"
    assert model.federation_.site_classes["1"] == ("low", "mid")
    assert (model.predict(NEW[0])[NEW[1] == "low"] == "low").mean() > 0.9


def test_categories_and_classes_match_by_value():
    codes = np.unique(y, return_inverse=True)[1]
    north = (X.ward == "north").to_numpy()
    model = train([(X[north], codes[north].astype(float)), (X[~north], codes[~north])], "joint")
    assert model.forest_.schema.columns[1].categories == ("east", "north", "south", "west")
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(X, codes) > 0.98


def test_columns_named_by_numbers_match_by_name_even_beside_arrays():
    sites = deal(*blobs(), 5)
    frames = [(pd.DataFrame(values), labels) for values, labels in sites[3:]]
    expected = contents(train(sites[:3] + frames))
    frames[1] = frames[1][0].iloc[:, ::-1], frames[1][1]
    assert contents(train(sites[:3] + frames)) == expected


def test_a_column_that_is_blank_at_one_site_takes_the_others_kind():
    sites = deal(X, y, 2)
    sites[0] = sites[0][0].assign(ward=np.nan), sites[0][1]
    assert train(sites).forest_.schema.columns[1].kind == "category"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own.drop(columns="dose"), "Site 1: it lacks the column 'dose'"),
        (lambda own: own.assign(age="old"), "Site 1: its column 'age' is a category"),
    ],
)
def test_a_column_that_does_not_fit_names_the_site(change, message):
    sites = deal(X, y, 3)
    sites[1] = change(sites[1][0]), sites[1][1]
    with pytest.raises(ValueError, match=message):
        train(sites)


def test_a_note_counts_the_columns_that_other_sites_lack():
    sites = deal(X, y, 3)
    sites[1] = sites[1][0].assign(a=1.0, b=2.0, c=3.0), sites[1][1]
    note = "Column 'a' of site 1 is not used: other sites lack it. The same goes for 2 more."
    assert note in train(sites).federation_.notes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train({"": (X, y)}), "a site's name has 1 to 100 characters"),
        (lambda: train([(csr_array(np.eye(2)), [0, 1])]), r"Site 0: .* pass X\.toarray\(\)"),
        (lambda: train([(X, y)], policy="guarded"), "policy must be a SitePolicy"),
        (lambda: train([(X, y)], policy={"0": SitePolicy.open()}), "policy must be a SitePolicy"),
        (lambda: SitePolicy(keep_columns="zip"), "keep_columns takes a list"),
        (lambda: SitePolicy(secret="a phrase"), "secret must be bytes"),
    ],
)
def test_a_mistaken_site_or_policy_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_empty_and_tiny_sites_are_left_out_and_named():
    model = train({"big": (X, y), "empty": (X[:0], y[:0]), "tiny": (X[:1], y[:1])}, "rf_s_dts_a")
    assert model.federation_.sites == ("big",)
    assert model.federation_.left_out == {
        "empty": "it has no rows",
        "tiny": "it has too few rows to grow a tree",
    }
    with pytest.raises(ValueError, match="Site 0: it has no rows"):
        train([(X[:0], y[:0])])


def test_a_class_of_one_row_does_not_break_the_hold_out():
    labels = y.copy()
    labels[0] = "odd"
    assert "odd" in train(deal(X, labels, 3), "rf_s_dts_wa", voting="wv", evaluate=True).classes_


def carry(tamper, policy=None, method="rf_s_dts_a", **settings):
    """A run of three sites, whose replies arrive backwards and pass through `tamper`."""
    sites = make_sites(deal(X, y, 3), policy, 1)
    plan = Study.of(method, n_estimators=4, min_samples_leaf=3, random_state=0, **settings)
    coordinator = Coordinator(plan, METHODS)
    while (request := coordinator.request) is not None:
        nodes = reversed(coordinator.nodes or range(3))
        coordinator.receive(
            [(at, tamper(sites[at], request, sites[at].reply(request))) for at in nodes]
        )
    return coordinator.forests[method]


def test_the_order_of_replies_does_not_matter():
    model = train(deal(X, y, 3), "rf_s_dts_a", n_estimators=4, min_samples_leaf=3)
    assert contents(carry(lambda site, request, reply: reply)) == contents(model)


def changed(**changes):
    def tamper(packet):
        answer = answer_in(packet)
        trees = answer.reply.trees
        trees = replace(trees, **{name: change(trees) for name, change in changes.items()})
        return pack(replace(answer, reply=replace(answer.reply, trees=trees)))

    return tamper


MALFORMED = {
    "child out of range": changed(nodes=lambda trees: np.abs(trees.nodes) + 1),
    "node before its parent": changed(nodes=lambda trees: trees.nodes[::-1]),
    "unknown cut": changed(nodes=lambda trees: trees.nodes * 1000),
    "unknown feature": changed(cut_features=lambda trees: trees.cut_features + 4),
    "NaN threshold": changed(cut_thresholds=lambda trees: trees.cut_thresholds * np.nan),
    "NaN leaf": changed(leaves=lambda t: replace(t.leaves, values=t.leaves.values * np.nan)),
    "heavy leaf": changed(leaves=lambda t: replace(t.leaves, values=t.leaves.values * 0 + 1)),
    "absurd size": changed(sizes=lambda trees: trees.sizes + 2**30),
    "missing field": lambda p: Packet(p.header.replace(b'"nodes":1,', b""), p.arrays),
    "missing array": lambda p: Packet(p.header, p.arrays[:-1]),
    "wrong types": lambda p: Packet(p.header, [array.astype("f8") for array in p.arrays]),
    "objects": lambda p: Packet(p.header, [array.astype(object) for array in p.arrays]),
    "deep nesting": lambda p: Packet(b'{"x":' + b"[" * 10**6, p.arrays),
    "not UTF-8": lambda p: Packet(b'{"site":"\xff"}', p.arrays),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_reply_is_dropped_and_the_run_goes_on(fault):
    def tamper(site, request, reply):
        hit = site.name == "1" and isinstance(answer_in(reply).reply, SiteTrees)
        return MALFORMED[fault](reply) if hit else reply

    record = carry(tamper).federation
    assert record.sites == ("0", "2")
    assert "malformed" in record.left_out["1"]
    with pytest.raises(ValueError, match=r"2 sites can train, and 3 must\. Site 1"):
        carry(tamper, min_sites=3)


class TestGuardedPolicy:
    def test_leaves_rest_on_five_rows_and_thresholds_copy_no_value(self):
        values, labels = blobs(300)
        values[:, 0] = 1 + np.arange(300) * np.finfo(float).eps
        model = train([(values, labels)], policy=SitePolicy.guarded(), max_samples=40)
        assert leaf_rows(model, values).min() >= 5
        trees = model.forest_.trees
        assert not (values[:, trees.cut_features] == trees.cut_thresholds).any()

    def test_the_secret_decides_the_bootstrap_and_is_kept(self, tmp_path):
        def model(**policy):
            return contents(train([(X, y)], policy=SitePolicy.guarded(**policy)))

        assert model(folder=tmp_path / "a") == model(folder=tmp_path / "a")
        assert model(folder=tmp_path / "a") != model(folder=tmp_path / "b")
        assert (tmp_path / "a" / "secret").stat().st_mode & 0o77 == 0

    def test_rare_values_are_named_only_by_a_site_that_has_enough(self, caplog):
        sites = deal(X.copy(), y.astype(object), 2)
        sites[0][0].iloc[:4, 1], sites[0][1][10:14] = "attic", "rare"
        schema = train(sites, policy=SitePolicy.guarded()).forest_.schema
        assert "attic" not in schema.columns[1].categories
        assert "rare" not in schema.classes
        assert "4 rows do not train" in caplog.text
        assert "4 rows count as missing in 'ward'" in caplog.text
        sites[1][1][:5] = "rare"
        forest = train(sites, policy=SitePolicy.guarded()).forest_
        assert forest.schema.classes.index("rare") in forest.trees.leaves.columns

    def test_identifiers_and_free_text_stay_at_the_site(self, caplog):
        rows = np.arange(len(X))
        extra = {"row": rows, "name": [f"Person {at}" for at in rows], "PatientID": rows // 3 * 17}
        model = train(deal(X.assign(**extra), y, 2), policy=SitePolicy.guarded())
        assert model.feature_names_in_.tolist() == list(X)
        assert "leaves out 'row', 'name', 'PatientID'" in caplog.text
        kept = train([(X.assign(row=rows), y)], policy=SitePolicy.guarded(keep_columns=["row"]))
        assert "row" in kept.feature_names_in_

    def test_the_hold_out_does_not_move_with_the_seed(self):
        def test_rows(seed):
            (site,) = make_sites([(X, y)], SitePolicy.guarded(), 1)
            coordinator = Coordinator(Study.of("all", random_state=seed), METHODS)
            coordinator.receive([(0, site.reply(coordinator.request))])
            return site._rows_for(ask_in(coordinator.request)).test_rows

        assert np.array_equal(test_rows(1), test_rows(2))
        assert test_rows(1).mean() == pytest.approx(0.2, abs=0.01)

    def test_it_evaluates_once_and_logs_every_reply(self, tmp_path):
        def ask_again(site, request, reply):
            if b"Finish" in request.header:
                assert b"evaluates once a run" in site.reply(request).header
            return reply

        carry(ask_again, SitePolicy.guarded(folder=tmp_path), evaluate=True)
        lines = map(json.loads, (tmp_path / "replies.jsonl").read_text().splitlines())
        entries = [entry for entry in lines if entry["site"] == "0"]
        assert [e["reply"] for e in entries] == [
            "Description",
            "SiteTrees",
            "Evaluation",
            "Refusal",
        ]
        assert all(entry["bytes"] > 0 and entry["run"] for entry in entries)

    def test_no_cell_reaches_the_server_in_an_error(self):
        (site,) = make_sites([(X, [["secret cell", 1]] * len(X))], SitePolicy.guarded(), 1)
        reply = site.reply(Coordinator(Study.of("all"), METHODS).request)
        assert answer_in(reply).reply.reason == "it met an error, which its own log explains"
