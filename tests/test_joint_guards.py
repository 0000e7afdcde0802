"""The sites of `joint`, as a coordinator that lies would meet them."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from studies import Hospitals, reason
from tables import contents, curve, deal, leaf_rows, patients
from test_federate import train
from wire import answer_in, ask_in

from drf_flower import SitePolicy
from drf_flower.federation.protocol import Refusal
from drf_flower.methods.joint import coordinator, outline
from drf_flower.methods.joint.messages import (
    DRAW_AGAIN,
    Build,
    Built,
    CountNodes,
    CountRoots,
    Decisions,
    SealLeaves,
    Start,
    Survey,
)
from drf_flower.packet import pack

GUARDED = SitePolicy(secret=b"for tests", folder=None)
NOTHING = np.empty(0, np.int32)


@pytest.fixture
def hospitals(tmp_path):
    return Hospitals(tmp_path, "joint")


def refusals(hospitals, between=lambda step, name, request: request):
    """Why each site ends the run. No model may have left by then."""
    with pytest.raises(ValueError, match="needs every site"):
        hospitals.run(between=between)
    replies = [answer_in(sent).reply for step in hospitals.replies for sent in step.values()]
    assert not any(isinstance(reply, Built) for reply in replies)
    assert all(isinstance(reply, Refusal) for reply in replies[-3:])
    return " ".join(reply.reason for reply in replies[-3:])


def changing(at_step, change):
    def between(step, name, request):
        ask = ask_in(request)
        return pack(replace(ask, request=change(ask.request))) if step == at_step else request

    return between


def in_plan(**fields):
    return lambda start: replace(start, plan=replace(start.plan, **fields))


def in_decisions(field, change):
    def changed(request):
        array = change(getattr(request.decisions, field))
        return CountNodes(replace(request.decisions, **{field: array}))

    return changed


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_study_replays_byte_for_byte_through_new_processes(tmp_path, task):
    rows = curve(300) if task == "regression" else patients(300)
    hospitals = Hospitals(tmp_path, "joint", rows=(pd.DataFrame(rows[0]), rows[1]), task=task)
    model, first = hospitals.run().forests["joint"], hospitals.replies
    assert set(model.trees.sites) == {""} and model.federation.rounds <= 30
    sites = hospitals.start_all()

    def forget(step, name, request):
        sites[name].load_state(sites[name].save_state())
        return request

    assert contents(hospitals.run(sites, forget).forests["joint"]) == contents(model)
    for before, after in zip(first, hospitals.replies, strict=True):
        assert not isinstance(answer_in(after["a"]).reply, Refusal)
        assert before["a"].header == after["a"].header
        assert all(map(np.array_equal, before["a"].arrays, after["a"].arrays))
    assert "every step" in reason(sites["a"], hospitals.requests[-2])


@pytest.mark.parametrize(
    ("step", "change", "cause"),
    [
        (2, in_plan(leaf_floor=1), "no step of the study"),
        (2, in_plan(n_trees=5), "no step of the study"),
        (2, in_plan(total_rows=6000), "misstated"),
        (2, in_plan(total_rows=200), "misstated"),
        (2, lambda start: Start(start.plan, {"a": 0}), "no step of the study"),
        (4, lambda _: CountRoots(0, 4), "out of order"),
        (6, lambda _: Survey(), "out of order"),
        (6, lambda _: CountRoots(0, 5), "out of order"),
        (7, lambda _: CountRoots(0, 4), "out of order"),
        (7, lambda _: Build("a"), "out of order"),
        (7, lambda request: SealLeaves(request.decisions), "out of order"),
        (7, in_decisions("picks", lambda picks: picks + 10**6), "out of range"),
        (7, in_decisions("picks", lambda picks: picks[1:]), "one pick for each"),
        (7, in_decisions("sizes", lambda sizes: sizes * 0 + 4), "under the floor"),
        (7, in_decisions("sizes", lambda sizes: sizes[2:]), "malformed"),
        (8, in_decisions("sizes", lambda sizes: sizes + 1), "does not add up"),
        (8, in_decisions("sides", lambda sides: sides & 1), "does not add up"),
    ],
)
def test_sites_refuse_what_the_protocol_does_not_allow(hospitals, step, change, cause):
    assert cause in refusals(hospitals, changing(step, change))


def test_a_node_cannot_be_drawn_again_without_end(hospitals):
    again = CountNodes(Decisions(np.full(4, DRAW_AGAIN, np.int32), NOTHING, NOTHING))
    sites, honest = hospitals.start_all(), []

    class Stop(Exception):
        pass

    def until_roots(step, name, request):
        if step == 7:
            honest.append(ask_in(request))
            raise Stop
        return request

    with pytest.raises(Stop):
        hospitals.run(sites, until_roots)
    asks = [pack(replace(honest[0], round=7 + at, request=again)) for at in range(3)]
    assert not any(isinstance(answer_in(sites["a"].reply(a)).reply, Refusal) for a in asks[:2])
    assert "drawn again too often" in reason(sites["a"], asks[2])


def overstate(made):
    made.sizes[0] += 1


def move_rows(made):
    made.sizes[:2] += np.array([1, -1], np.int32)


def add_class(made):
    made.sides[:] = 3


def hide_class(made):
    """Declares a root's children as if one of its classes were not there."""
    made.sides[0] = 0


def pick_another(made):
    made.picks[0] = 1 + made.picks[0] % 5


@pytest.mark.parametrize("lie", [overstate, move_rows, add_class, hide_class, pick_another])
def test_a_consistent_lie_is_found_in_the_leaves(tmp_path, monkeypatch, lie):
    hospitals, decide = (
        Hospitals(tmp_path, "joint", max_depth=1, max_features=None),
        coordinator.decide,
    )

    def lying(*arguments):
        made = decide(*arguments)
        lie(made)
        return made

    monkeypatch.setattr(coordinator, "decide", lying)
    assert "do not bear out" in refusals(hospitals)


def test_a_site_with_most_rows_refuses_unless_the_study_accepts_it(tmp_path):
    X, y = patients(600)
    parts = np.split(np.arange(600), [400, 500])
    for accept in (False, True):
        (tmp_path / str(accept)).mkdir()
        hospitals = Hospitals(tmp_path / str(accept), "joint", accept=accept)
        hospitals.tables = dict(zip("abc", deal(X, y, parts), strict=True))
        if accept:
            assert "Site a holds over half" in hospitals.run().forests["joint"].federation.notes[0]
        else:
            with pytest.raises(ValueError, match=r"Site a: it holds over half.*few_or_uneven"):
                hospitals.run()


def test_the_secret_and_not_the_seed_decides_a_guarded_forest():
    sites, other = deal(*patients(), 3), SitePolicy(secret=b"another", folder=None)
    forests = (contents(train(sites, "joint", policy=each)) for each in (GUARDED, GUARDED, other))
    first, second, third = forests
    assert first == second != third


def test_thresholds_are_round_with_the_floor_between_them():
    X, y = curve(600)
    model = train(deal(X, y, 3), "joint", task="regression", policy=GUARDED, n_estimators=30)
    trees = model.forest_.trees
    assert leaf_rows(model, X).min() >= 5 and not np.isin(trees.cut_thresholds, X).any()
    for feature, column in enumerate(X.T):
        cuts = trees.cut_thresholds[trees.cut_features == feature]
        assert np.bincount(np.searchsorted(cuts, column)).min() >= 5
        assert (cuts * 2**16 % 1 == 0).sum() + (cuts.round(4) == cuts).sum() >= len(cuts)


def test_leaves_hold_levels_and_no_exact_target():
    X = np.arange(600.0)[:, None] // 10
    y = np.random.default_rng(0).normal(size=600) / 1e4 + X[:, 0] ** 1.5 * np.pi
    model = train(deal(X, y, 3), "joint", task="regression", policy=GUARDED, n_estimators=1)
    assert model.score(X, y) > 0.99
    assert np.abs(model.predict(X) - y).mean() > 1


def test_floors_count_people():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"person": range(150), "a": rng.normal(size=150), "b": rng.normal(size=150)})
    visits, y = np.arange(150).repeat(8), rng.integers(2, size=150)
    sites = deal(X.iloc[visits], y[visits], np.split(np.arange(1200), 3))
    model = train(sites, "joint", policy=GUARDED, group="person")
    assert leaf_rows(model, X[["a", "b"]].to_numpy()).min() >= 5


@pytest.mark.parametrize(("n_rare", "trains"), [(16, True), (4, False)])
def test_a_declared_class_trains_if_the_pooled_count_meets_the_floor(n_rare, trains):
    X = np.random.default_rng(0).normal(size=(800, 2))
    y = np.where(X[:, 1] > 0, "up", "down").astype(object)
    X[:n_rare, 0], y[:n_rare] = X[:n_rare, 0] + 20, "rare"
    declared = ["up", "down", "rare"]
    model = train(deal(X, y, 4), "joint", policy=GUARDED, classes=declared, n_estimators=100)
    assert (model.predict(X[:n_rare]) == "rare").mean() == pytest.approx(int(trains), abs=0.1)
    assert model.predict_proba(X)[:, list(model.classes_).index("rare")].any() == trains
    assert any("'rare'" in note for note in model.federation_.notes) != trains


def test_a_site_refuses_a_sum_past_its_memory(hospitals, monkeypatch):
    monkeypatch.setattr("drf_flower.methods.joint.common.MOST_ROUND_BYTES", 100)
    assert "too large" in refusals(hospitals)


def test_too_many_trees_cannot_start_at_once(hospitals, monkeypatch):
    monkeypatch.setattr(outline, "_ROWS_AT_ONCE", 1200)
    assert "at once" in refusals(hospitals, changing(6, lambda _: CountRoots(0, 4)))
