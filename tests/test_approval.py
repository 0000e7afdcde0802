"""A site in a study, as a lying coordinator meets it."""

import numpy as np
import pytest
from in_process_flower import grid_of, run_classic
from msgspec.structs import replace
from studies import Hospitals, new_key, reason
from tables import contents, patients
from wire import answer_in, ask_in, asking

from drf_flower import SitePolicy
from drf_flower.client import ForestClient
from drf_flower.federation.approval import Approvals
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.disclosure import approval_screen
from drf_flower.federation.protocol import Describe, Refusal
from drf_flower.federation.run import Interrupted
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.methods import METHODS
from drf_flower.methods.private import Release
from drf_flower.packet import pack
from drf_flower.privacy.releases import Query
from drf_flower.privacy.sketch import one_leaf
from drf_flower.strategies import ForestStrategy, JointForest, message

STUDIES = {
    "joint": {"method": "joint", "evaluate": True},
    "merge": {"method": "rf_s_dts_wa", "evaluate": True},
    "refit": {"method": "refit", "evaluate": True},
    "private": {"method": "private", "epsilon": 3},
    "private merge": {"method": "all", "epsilon": 3},
}


def model_of(coordinator):
    return contents(next(iter(coordinator.forests.values())))


def said(replies):
    return [
        {
            name: (sent.header, [array.tobytes() for array in sent.arrays])
            for name, sent in step.items()
        }
        for step in replies
    ]


@pytest.mark.parametrize("kind", STUDIES)
def test_asked_again_a_site_gives_the_same_answers_byte_for_byte(kind, tmp_path):
    hospitals = Hospitals(tmp_path, **STUDIES[kind])
    sites = hospitals.start_all()
    hospitals.run(sites)
    first = said(hospitals.replies)
    for again in (sites, hospitals.start_all()):
        hospitals.run(again)
        assert said(hospitals.replies) == first
    assert not any(b"Refusal" in header for step in first for header, _ in step.values())


@pytest.mark.parametrize("kind", ["joint", "refit", "private"])
def test_a_run_resumes_after_a_site_restarts(kind, tmp_path):
    hospitals = Hospitals(tmp_path, **STUDIES[kind])
    sites = hospitals.start_all()

    def restart(step, name, request):
        if (step, name) == (3, "b"):
            sites["b"] = hospitals.start("b")
        return request

    with pytest.raises(Interrupted, match="Site b: it restarted"):
        hospitals.run(sites, restart)
    before = said(hospitals.replies)[:2]
    forest = hospitals.run(sites).forests[hospitals.study.methods[0]]
    assert said(hospitals.replies)[:2] == before
    assert forest.federation.sites == ("a", "b", "c") and not forest.federation.left_out


def test_a_site_answers_nothing_but_the_studys_steps(tmp_path):
    hospitals = Hospitals(tmp_path, **STUDIES["merge"])
    hospitals.run()
    describe, grow, finish = map(ask_in, hospitals.requests)
    schema, column = grow.schema, grow.schema.columns[0]
    as_codes = replace(column, kind="category", categories=("61",))
    lies = [
        replace(grow, seed=1),
        replace(grow, evaluating=False),
        replace(grow, method="refit"),
        replace(grow, schema=replace(schema, columns=(as_codes, *schema.columns[1:]))),
        replace(grow, schema=replace(schema, columns=schema.columns[:1])),
        replace(grow, request=replace(grow.request, n_trees=5)),
        replace(grow, request=replace(grow.request, hold_out=False)),
        replace(grow, request=replace(grow.request, settings=TreeSettings(bootstrap=False))),
        replace(grow, method="private", request=Release(Query(one_leaf(), 1.0))),
        replace(grow, round=3),
        replace(describe, round=2),
        replace(finish, round=2),
    ]
    for name in hospitals.tables:
        hospitals.client(name).approve()  # so that no stored step is what refuses
    site = hospitals.start("a")
    site.reply(pack(describe))
    for lie in lies:
        assert "no step of the study" in reason(site, pack(lie))
    assert "approved only the study" in reason(site, asking(Describe("classification", ("all",))))
    assert not isinstance(answer_in(site.reply(pack(grow))).reply, Refusal)


def test_a_site_scores_one_model_only(tmp_path):
    hospitals = Hospitals(tmp_path, **STUDIES["merge"])
    sites = hospitals.start_all()
    hospitals.run(sites)
    describe, grow, finish = map(ask_in, hospitals.requests)
    forest = finish.request.forest
    other = replace(finish.request, forest=replace(forest, trees=forest.trees.take([0])))
    assert "every step" in reason(sites["a"], pack(replace(finish, round=4, request=other)))
    for site in (sites["a"], hospitals.start("a")):
        site.reply(pack(describe)), site.reply(pack(grow))
        assert "approve the study again" in reason(site, pack(replace(finish, request=other)))


def test_a_private_study_cannot_be_asked_for_more_than_its_epsilon(tmp_path):
    hospitals = Hospitals(tmp_path, **STUDIES["private"])
    first = Coordinator(hospitals.study, METHODS).request
    site, privacy = hospitals.start("a"), hospitals.study.privacy

    def count(step, share):
        query = Release(Query(one_leaf(), share * privacy.rho, by_class=False))
        terms = {"run": hospitals.study.fingerprint, "round": step, "privacy": privacy}
        return asking(query, hospitals.study.schema, **terms)

    for _ in range(2):
        site.reply(first)
        assert answer_in(site.reply(count(2, 0.6))).reply.values.shape == (1,)
        assert "would pass" in reason(site, count(3, 0.6))
    site.reply(first)
    assert "approve the study again" in reason(site, count(2, 0.5))


def test_sums_take_only_the_studys_signed_keys_and_all_of_them(tmp_path):
    hospitals = Hospitals(tmp_path, "refit", names="abcd")
    hospitals.run()
    *before, summed = map(ask_in, hospitals.requests[:3])
    keys = summed.peers
    for peers, cause in (
        ({}, "every site of the study"),
        ({name: keys[name] for name in "abc"}, "every site of the study"),
        (keys | {"e": keys["d"]}, "every site of the study"),
        (keys | {"b": keys["c"], "c": keys["b"]}, "not signed"),
        (keys | {"b": replace(keys["b"], key=bytes(range(32)))}, "not signed"),
    ):
        hospitals.client("a").approve()
        site = hospitals.start("a")
        for ask in before:
            site.reply(pack(ask))
        assert cause in reason(site, pack(replace(summed, peers=peers)))


def test_two_sites_sum_only_if_the_study_says_that_they_accept_it(tmp_path):
    with pytest.raises(ValueError, match="at least 3 sites"):
        Hospitals(tmp_path, "refit", names="ab").run()
    assert Hospitals(tmp_path, "refit", names="ab", accept=True).run().forests


def test_the_coordinator_takes_only_sites_that_signed_this_study(tmp_path):
    hospitals = Hospitals(tmp_path)
    sites = hospitals.start_all()
    with pytest.raises(Interrupted, match="Site c: it did not reply"):
        hospitals.run({name: sites[name] for name in "ab"})
    sites["c"].approval.sum_key = sites["b"].approval.sum_key
    with pytest.raises(ValueError, match="Site c: it has not signed"):
        hospitals.run(sites)
    new_key(tmp_path / "a.key")
    with pytest.raises(ValueError, match="does not list the key"):
        hospitals.client("a")


@pytest.mark.parametrize("group", [None, "person"])
def test_approving_again_refuses_a_change_of_a_few_people(group, tmp_path):
    X, y = patients(1800)
    visits = 3 if group else 1
    rows = (X.assign(person=np.arange(len(X)) // 9), y) if group else (X, y)
    hospitals = Hospitals(tmp_path, rows=rows, **{"group": group} if group else {})
    hospitals.run()
    (X, y), study = hospitals.tables["a"], hospitals.study

    def approve(n_left_out, **changes):
        hospitals.tables["a"] = X[n_left_out * visits :], y[n_left_out * visits :]
        hospitals.study = study
        hospitals.study = hospitals.changed(**changes)
        hospitals.client("a").approve()

    fewer_columns = replace(study.schema, columns=study.schema.columns[1:])
    for changes in ({}, {"seed": 1}, {"schema": fewer_columns}):
        with pytest.raises(ValueError, match=r"4 people differ .* floor of 5"):
            approve(4, **changes)
    approve(5)
    hospitals.client("b").approve(), hospitals.client("c").approve()
    hospitals.run()
    for n_left_out in (1, 6):  # near the first run's rows, and near the second's
        with pytest.raises(ValueError, match="differ"):
            approve(n_left_out)


def test_changed_rows_are_never_approved_silently(tmp_path):
    hospitals = Hospitals(tmp_path)
    hospitals.run()
    X, y = hospitals.tables["a"]
    hospitals.tables["a"] = X[::-1], y[::-1]
    with pytest.raises(ValueError, match="rows have changed"):
        hospitals.start("a")


def test_a_site_keeps_a_higher_floor_of_its_own(tmp_path):
    with pytest.raises(ValueError, match="wants 10 people behind each leaf"):
        Hospitals(tmp_path).client("a", leaf_floor=10)


def test_a_study_runs_through_both_flower_apis(tmp_path):
    hospitals = Hospitals(tmp_path, **STUDIES["refit"])
    expected = model_of(hospitals.run())
    grids = [grid_of(lambda at: hospitals.client("abc"[at]), 3) for _ in range(2)]
    classic = run_classic(ForestStrategy(study=hospitals.study), grids[0])
    modern = message.RefitForest(study=hospitals.study)
    modern.start(grids[1])
    for strategy in (classic, modern):
        assert contents(strategy.model) == expected and set(strategy.evaluations) == set("abc")
    with pytest.raises(ValueError, match="method is refit"):
        JointForest(study=hospitals.study)
    with pytest.raises(ValueError, match="max_depth cannot be given"):
        ForestStrategy(study=hospitals.study, max_depth=3)
    with pytest.raises(ValueError, match="go together"):
        ForestClient(*hospitals.tables["a"], study=hospitals.study)


def screen(hospitals, name="a"):
    policy = SitePolicy(folder=hospitals.folder / name)
    key = hospitals.folder / f"{name}.key"
    approvals = Approvals(hospitals.study, key, *hospitals.tables[name], policy)
    return " ".join(approval_screen(approvals, METHODS).split())


def test_the_screen_lists_every_column_and_what_changed(tmp_path):
    X, y = patients(600)
    X = X.assign(**{f"lab {at}\x1b[2J": X.age * at for at in range(30)})
    hospitals = Hospitals(tmp_path, rows=(X, y), leaf_floor=7)
    shown = screen(hospitals)
    assert all(name.replace("\x1b", " ") in shown for name in X) and "\x1b" not in shown
    assert "east, north, south, west" in shown and "rests on 7 or more people" in shown
    assert METHODS["all"].discloses in shown and shown.endswith(hospitals.study.fingerprint)
    hospitals.run()
    hospitals.tables["a"] = tuple(part[9:] for part in hospitals.tables["a"])
    assert "once before. 9 people have joined, left or changed" in screen(hospitals)


@pytest.mark.parametrize("method", ["joint", "all"])
def test_the_screen_says_truly_whether_scores_have_noise(method, tmp_path):
    hospitals = Hospitals(tmp_path, method, evaluate=True)
    shown, scores = screen(hospitals), hospitals.run().evaluations["a"].federated
    assert ("random noise" in shown) == bool(scores.noise_variance) == (method == "all")
    assert "20% of your people" in shown and scores.rows == pytest.approx(40, abs=5)


def test_the_screen_of_a_private_study_gives_its_epsilon_and_promises_no_count(tmp_path):
    shown = screen(Hospitals(tmp_path, "private", epsilon=1000))
    assert "ε = 1000" in shown and "number of rows" not in shown
