"""Survival forests: alone, across sites, and through every command."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from studies import Hospitals
from tables import contents, deal, lifetimes

from drf_flower import RandomSurvivalForest, Schema, SitePolicy, Study, federate, load
from drf_flower.tasks import time_grid
from drf_flower.tasks.survival import Survival
from drf_flower.tasks.tally import combine
from drf_flower.tasks.time_to_event import read_targets

GUARDED = SitePolicy(secret=b"s" * 32, folder=None)
X, y = lifetimes()
NEW_X, NEW_Y = lifetimes(1500, seed=5)
BEST = 0.74  # the C-index of the true risk on the new rows, to two digits


@pytest.fixture(scope="module")
def model():
    return RandomSurvivalForest(60, min_samples_leaf=15, random_state=0).fit(X, y)


def outputs_of(model, table):
    return model._outputs(table)


def across(sites, method="joint", **settings):
    settings = {"n_estimators": 30, "min_samples_leaf": 15, "random_state": 0} | settings
    return federate(sites, method, task="survival", **settings)


def with_times(times, events):
    return pd.DataFrame({"time": times, "event": events})


def test_it_learns_the_risk_and_the_curve(model):
    assert model.score(NEW_X, NEW_Y) > BEST - 0.03
    rates = np.exp((NEW_X.age - 55) / 25 + (NEW_X.ward == "north")).to_numpy() / 400
    true = np.exp(-rates[:, None] * model.unique_times_)
    found = model.predict_survival_function(NEW_X, return_array=True)
    assert np.abs(found - true).mean() < 0.06
    hazard = model.predict_cumulative_hazard_function(NEW_X, return_array=True)
    assert (np.diff(found) <= 0).all() and (np.diff(hazard) >= 0).all()
    assert (np.exp(-hazard) >= found - 1e-12).all()
    (curve,) = model.predict_survival_function(NEW_X[:1])
    assert np.array_equal(curve(curve.x), found[0])
    assert (curve(0), curve(1e9)) == (1, found[0, -1])


def test_the_risk_alone_is_the_first_of_all_outputs(model):
    rows = lifetimes(9000, seed=1)[0]  # several blocks
    assert np.array_equal(model.predict(rows), outputs_of(model, rows)[:, 0])


def test_a_tree_that_cannot_split_is_kaplan_meier_and_nelson_aalen():
    nonparametric = pytest.importorskip("sksurv.nonparametric")
    rng = np.random.default_rng(0)
    times, events = rng.integers(12, size=200), rng.random(200) < 0.6  # ties, and times of 0
    stump = RandomSurvivalForest(1, bootstrap=False).fit(
        np.zeros((200, 1)), with_times(times, events)
    )
    at, free = nonparametric.kaplan_meier_estimator(events, times)
    assert np.array_equal(stump.unique_times_, at)
    assert np.allclose(stump.predict_survival_function([[0]], True), free, atol=1e-6)
    hazard = nonparametric.nelson_aalen_estimator(events, times)[1]
    assert np.allclose(stump.predict_cumulative_hazard_function([[0]], True), hazard, atol=1e-6)


def test_scikit_survivals_metrics_work_on_it_and_agree_with_ours(model):
    metrics = pytest.importorskip("sksurv.metrics")
    new_y = np.rec.fromarrays([NEW_Y.event, NEW_Y.time.round(-1)], names="event,time")
    expected = metrics.concordance_index_censored(new_y.event, new_y.time, model.predict(NEW_X))[0]
    assert model.score(NEW_X, new_y) == pytest.approx(expected)
    task = model.forest_.schema.task
    tally = task.tally(outputs_of(model, NEW_X), read_targets(new_y))
    assert tally.metrics()["c_index"] == pytest.approx(expected)
    times = tally.score_times[np.array(tally.brier_rows) > 0]
    curves = [curve(times) for curve in model.predict_survival_function(NEW_X)]
    expected = metrics.integrated_brier_score(new_y, new_y, curves, times)
    assert tally.metrics()["integrated_brier"] == pytest.approx(expected, abs=5e-4)
    scorer = metrics.as_integrated_brier_score_scorer(clone(model), times).fit(X, y)
    assert scorer.score(X, y) > -0.2


@pytest.mark.parametrize("floor", [1, 5])
def test_the_pooled_c_index_has_an_interval_that_covers(floor, model):
    task, rng = model.forest_.schema.task, np.random.default_rng(0)
    many_X, many_y = lifetimes(20_000, seed=9)
    outputs, targets = outputs_of(model, many_X), read_targets(many_y)
    truth, covered = task.tally(outputs, targets).metrics()["c_index"], []
    for _ in range(150):
        rows = rng.choice(20_000, 300, replace=False)
        sites = np.array_split(
            rows[np.argsort(outputs[rows, 0])], 3
        )  # within each, risk varies little
        found = combine(task.tally(outputs[at], targets[at], floor) for at in sites).estimates()
        covered.append(found["c_index"].low <= truth <= found["c_index"].high)
    assert 0.9 <= np.mean(covered) <= 0.995


def test_searches_pickles_files_and_forms_of_y(model, tmp_path):
    frame = pd.DataFrame({"Event": y.event.astype(int), "Time": y.time})
    for same in (frame, np.rec.fromarrays([y.event, y.time], names="Status,Survival_in_days")):
        assert contents(clone(model).fit(X, same)) == contents(model)
    search = GridSearchCV(RandomSurvivalForest(10, random_state=0), {"max_depth": [1, 4]}, cv=2)
    assert search.fit(X, np.asarray(y)).best_params_ == {"max_depth": 4}
    model.save(tmp_path / "m.drf")
    for again in (load(tmp_path / "m.drf"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(again.predict(NEW_X), model.predict(NEW_X))
        assert np.array_equal(again.unique_times_, model.unique_times_)
        assert (type(again), again.min_samples_leaf) == (RandomSurvivalForest, 15)


def test_explanations_and_onnx_are_of_the_risk(model):
    found = model.explain(NEW_X[:20], X[:30])
    assert found.scale == "risk"
    assert np.allclose(found.values.sum(axis=1) + found.base_values, model.predict(NEW_X[:20]))
    runtime = pytest.importorskip("onnxruntime")
    from drf_flower.export import to_onnx

    numbers = X[["age", "dose"]].to_numpy()
    plain = RandomSurvivalForest(5, random_state=0).fit(numbers, y)
    session = runtime.InferenceSession(to_onnx(plain.forest_).SerializeToString())
    assert np.allclose(session.run(None, {"X": numbers})[0], plain.predict(numbers), atol=1e-5)


@pytest.mark.parametrize(
    ("times", "events", "words"),
    [
        ([-1, 2, 3], [1, 0, 1], "negative"),
        ([np.nan, 2, 3], [1, 0, 1], "time is missing"),
        (["a", "b", "c"], [1, 0, 1], "must be a number"),
        (pd.date_range("2020", periods=3), [1, 0, 1], "is a date"),
        (pd.to_timedelta([1, 2, 3], "D"), [1, 0, 1], "such as of days"),
        ([1, 2, 3], [0, 1, 2], "more than two values"),
        ([1, 2, 3], [1, 2, 2], "coded 1/2"),
        ([1, 2, 3], ["out", "in", "in"], "do not say"),
        ([1, 2, 3], [1, None, 0], "event is missing"),
        ([1, 2, 3], [0, 0, 0], "no events at all"),
    ],
)
@pytest.mark.parametrize("method", [None, "joint", "all"])
def test_bad_targets_are_named(times, events, words, method):
    rows = np.arange(3.0)[:, None], with_times(times, events)
    with pytest.raises(ValueError, match=words):
        across([rows], method) if method else RandomSurvivalForest(2).fit(*rows)


def test_other_forms_and_methods_are_refused():
    with pytest.raises(ValueError, match="structured array"):
        RandomSurvivalForest().fit(X, y.time)
    with pytest.raises(ValueError, match="not for survival"):
        across([(X, y)], "refit")
    with pytest.raises(ValueError, match="rising order"):
        Schema(Schema.infer(X, y, "survival").columns, task_name="survival", times=(2.0, 1.0))


@pytest.mark.parametrize("policy", [None, GUARDED], ids=["open", "guarded"])
@pytest.mark.parametrize("method", ["joint", "rf_s_dts_wa"])
def test_sites_with_no_events_or_shorter_follow_up_train(method, policy):
    sites = deal(X, y, 5)
    for at, end in ((0, 100), (1, 0.01)):
        table, outcome = sites[at]
        sites[at] = (
            table,
            with_times(outcome.time.clip(max=end), outcome.event & (outcome.time <= end)),
        )
    assert not sites[1][1].event.any()
    assert across(sites, method, policy=policy).score(NEW_X, NEW_Y) > BEST - 0.05


def test_any_partition_gives_the_same_forest():
    by_time = np.array_split(np.argsort(y.time), 3)
    forests = [
        across(deal(X, y, parts), bootstrap=False, n_estimators=4) for parts in (1, 4, by_time)
    ]
    assert contents(forests[0]) == contents(forests[1]) == contents(forests[2])


def test_weights_count_as_rows_in_the_leaves():
    weights, zeros = 1 + np.arange(900) % 3, np.zeros((900, 1))
    expected = RandomSurvivalForest(1, bootstrap=False).fit(zeros, y, weights)
    found = across([(zeros, y, weights)], bootstrap=False, n_estimators=1)
    curves = (each.predict_survival_function(zeros[:1], True) for each in (found, expected))
    assert np.allclose(*curves, atol=1e-6)


@pytest.mark.parametrize("method", ["joint", "all"])
def test_a_grid_of_exact_times_gets_no_persons_time_from_guarded_sites(method):
    """A coordinator brackets suspected times, to see which brackets hold an event."""
    suspects = np.sort(y.time[y.event])[10::20][:30]
    grid = (*np.column_stack([suspects - 1e-4, suspects]).ravel().tolist(), 2000.0)
    schema = replace(Schema.infer(X, y, "survival"), times=grid)

    def bracketed(policy):
        leaves = across(deal(X, y, 3), method, schema=schema, policy=policy).forest_.trees.leaves
        return np.isin(4 + 4 * np.arange(len(suspects)), leaves.columns).mean()

    assert bracketed(None) == 1
    assert bracketed(GUARDED) < 0.1


def test_nothing_that_leaves_a_guarded_site_holds_an_exact_time():
    model = across(deal(X, y, 3), policy=GUARDED, evaluate="out-of-bag")
    groups = [group for each in model.evaluations_.values() for group in each.federated.groups]
    told = [*model.unique_times_, *(group.time for group in groups)]
    told += [time for each in model.evaluations_.values() for time in each.cohort.outcome.quartiles]
    assert not np.isin(told, y.time).any() and len(model.unique_times_) <= 32
    assert min(group.rows for group in groups) >= 5
    with pytest.raises(ValueError, match="fewer than 5 events"):
        across(deal(X, with_times(y.time, y.time < 0.8).to_records(index=False), 3), policy=GUARDED)


@given(st.lists(st.integers(0, 9), min_size=3, max_size=21).filter(lambda sizes: len(sizes) % 2))
def test_merged_cells_hold_the_floor_and_keep_events_apart(sizes):
    sizes = np.array(sizes)
    merged = time_grid.merge_cells(sizes, 5)
    for kind in (0, 1):
        if sizes[kind::2].sum() >= 5:
            held = np.bincount(merged[kind::2], sizes[kind::2])
            assert (held[held > 0] >= 5).all() and (merged[kind::2] % 2 == kind).all()


def test_a_study_runs_with_all_its_guards_and_leaves_sites_out(tmp_path):
    settings = {"task": "survival", "evaluate": "out-of-bag", "n_estimators": 40, "horizon": 200}
    run = Hospitals(tmp_path, "joint", "abcd", (X, y), **settings).run()
    for part in ("federated", "unseen"):
        found = combine(getattr(each, part) for each in run.evaluations.values())
        assert (found.rows, found.horizon) == (900, 200) and found.metrics()[
            "c_index"
        ] > BEST - 0.07


@pytest.mark.parametrize(
    "damage",
    [{"horizon": 1.0}, {"groups": []}, {"brier_rows": [1]}, {"grid": (1.0,)}],
    ids=str,
)
def test_malformed_tallies_are_refused(damage, model):
    task = model.forest_.schema.task
    tally = task.tally(outputs_of(model, X), read_targets(y), 5)
    tally.check(task.empty_tally())
    with pytest.raises(ValueError, match="malformed"):
        replace(tally, **damage).check(task.empty_tally())


def test_outputs_move_to_another_grid(model):
    coarse, task = Survival(times=(100.0, 400.0)), model.forest_.schema.task
    outputs = outputs_of(model, X[:5])
    moved = coarse.chances_by(coarse.outputs_from(task, outputs), [100, 400])
    assert np.allclose(list(moved.values()), list(task.chances_by(outputs, [100, 400]).values()))


@pytest.fixture
def files(run):
    table = X.assign(days=y.time.round(), status=1 + y.event)
    for at, name in enumerate("abcd"):
        table[at::4].to_csv(f"{name}.csv", index=False)
    return [f"{name}.csv" for name in "abcd"]


OUTCOME = "--time", "days", "--event", "status", "--label", "2=event", "--label", "1=censored"


def results(folder):
    with open(f"{folder}/results.json") as file:
        return json.load(file)


def test_the_commands_from_check_to_export(files, run):
    checked = json.loads(run("check", files[0], *OUTCOME, "--json").out)
    assert checked["class_rows"] == np.bincount(y.event[::4]).tolist()
    assert "days" not in checked["columns"]
    run("simulate", *files, *OUTCOME, "--trees", 20, "--out", "out")
    methods = results("out")["methods"]
    assert "refit" not in methods and all(each["c_index"] > 0.6 for each in methods.values())

    predicted = pd.read_csv(
        io.StringIO(
            run("predict", "out/model.drf", files[1], "--at", 365, "--at", 30, "--explain", 1).out
        )
    )
    model = load("out/model.drf")
    assert np.allclose(predicted.prediction, model.predict(X[1::4]))
    later = np.searchsorted(model.unique_times_, 365)
    high, low = model.predict_survival_function(X[1::4], True)[:, later - 1 : later + 1].T
    assert (1 - predicted.p_by_365).between(low - 1e-9, high + 1e-9).all()
    assert (predicted.p_by_30 <= predicted.p_by_365).all() and predicted.reason_1.mode()[0] == "age"
    assert (
        "longest follow-up" in run("predict", "out/model.drf", files[1], "--at", 9999, code=1).err
    )

    run("evaluate", "out/model.drf", files[1], "--horizon", 300, "--out", "new")
    outcome = with_times(y.time.round(), y.event)[1::4]
    assert results("new")["methods"]["model"]["c_index"] == pytest.approx(
        model.score(X[1::4], outcome)
    )
    run("export", "out/model.drf", "--out", "risk.onnx")


def test_a_study_from_its_draft_to_its_report(files, run):
    run("study", files[0], *OUTCOME, "--horizon", 365, "--trees", 40, "--out", "s.toml")
    study = Study.load("s.toml")
    assert (study.task.name, study.horizon, study.reading.time) == ("survival", 365, "days")
    assert "fits the study" in run("check", files[1], "--study", "s.toml").out
    run("simulate", *files, "--study", "s.toml", "--out", "out")
    found = results("out")
    low, high = found["methods"]["joint"]["c_index_interval"]
    assert low < found["methods"]["pooled"]["c_index"] < high
    assert all(found["leave_site_out"][site]["c_index"] > 0.62 for site in "abcd")
    tables = {table["title"]: table["rows"] for table in found["tables"]}
    totals = [
        np.sum([row[1:] for row in tables[f"Numbers at risk by {by}"]], axis=0)
        for by in ("site", "risk")
    ]
    assert np.array_equal(*totals) and totals[0][0] == 900
    with open("out/report.html") as file:
        page = file.read()
    assert all(
        words in page
        for words in ("Kaplan–Meier curves by risk", "Brier score over time", "Calibration")
    )
    assert federate(deal(X, y, 4), study=study).score(NEW_X, NEW_Y) > BEST - 0.05

    pd.read_csv(files[0]).assign(days=-1, status=7).to_csv("bad.csv", index=False)
    failed = run("check", "bad.csv", "--study", "s.toml", code=1).err
    assert "is negative in 225 rows" in failed and "recode.status" in failed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (OUTCOME[:4], "coded 1/2"),
        (OUTCOME[:2], "go together"),
        (("--target", "status", "--task", "survival"), "--time and --event in place of"),
        ((*OUTCOME[:4], "--label", "1,2=censored"), "no events at all"),
        (("--time", "day", "--event", "status"), "did you mean 'days'"),
        (("--time", "ward", "--event", "status"), "ward"),
        ((*OUTCOME, "--horizon", 9999), "longest follow-up"),
    ],
)
def test_the_command_line_names_bad_input(options, words, files, run):
    assert words in run("simulate", *files, *options, "--out", "out", code=1).err
