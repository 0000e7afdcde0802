"""Scores out of bag, sites left out, the cohort table, and the commands that use them."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn import metrics as sk
from studies import Hospitals, reason
from tables import blobs, contents, curve, deal, patients
from wire import ask_in

from drf_flower import RandomForestClassifier, Schema, SitePolicy, Study, federate, load
from drf_flower.client import ForestClient
from drf_flower.cohort import Cohort, Summary
from drf_flower.federation.coordinator import Coordinator
from drf_flower.methods import METHODS
from drf_flower.packet import pack
from drf_flower.tasks.tally import combine

GUARDED = SitePolicy(secret=b"s" * 32, folder=None)


def out_of_bag(sites, **settings):
    settings = {"n_estimators": 50, "random_state": 0} | settings
    return federate(sites, evaluate="out-of-bag", **settings)


def pooled(model, part="federated"):
    return combine(getattr(each, part) for each in model.evaluations_.values())


def visits(n_people=300, seed=0):
    """Four near copies of each person, whose outcome is a coin flip."""
    rng = np.random.default_rng(seed)
    person = np.repeat(range(n_people), 4)
    X = pd.DataFrame(
        rng.normal(size=(n_people, 4))[person] + rng.normal(size=(len(person), 4)) / 50
    )
    return X.add_prefix("x").assign(patient_id=person), rng.integers(2, size=n_people)[person]


def ill_or_not(n_rows=800, seed=0):
    X, _ = patients(n_rows, seed)
    odds = (X.age - 70) / 12 + (X.ward == "north")
    ill = np.random.default_rng(seed).logistic(size=n_rows) < odds
    return X.assign(outcome=np.where(ill, "ill", "well"))


def write_sites(table, n_sites):
    names = [f"{name}.csv" for name in "abcdef"[:n_sites]]
    for at, name in enumerate(names):
        table[at * len(table) // n_sites : (at + 1) * len(table) // n_sites].to_csv(
            name, index=False
        )
    return names


def results(folder):
    with open(f"{folder}/results.json") as file:
        return json.load(file)


def table_named(folder, title):
    (table,) = (table for table in results(folder)["tables"] if table["title"] == title)
    return {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["rows"]}


def test_a_forest_scores_each_row_by_the_trees_that_lack_it():
    X, y = blobs(200)
    forest = RandomForestClassifier(4, random_state=0).fit(X, y).forest_
    in_bag = np.random.default_rng(0).random((4, 200)) < 0.6
    scored, outputs = forest.out_of_bag(X, in_bag)
    each = [replace(forest, trees=forest.trees.take([tree])).outputs(X) for tree in range(4)]
    totals = np.einsum("trc,tr->rc", each, ~in_bag)
    assert np.array_equal(scored, ~in_bag.all(axis=0))
    assert np.allclose(outputs, totals[scored] / totals[scored].sum(axis=1, keepdims=True))


@pytest.mark.parametrize("policy", [None, GUARDED], ids=["open", "guarded"])
def test_all_rows_train_and_their_scores_are_those_of_new_rows(policy):
    X, y = blobs(3000, 2)
    y = np.where(np.random.default_rng(0).random(3000) < 0.15, 1 - y, y)
    sites = deal(X[:1200], y[:1200], 4)
    model = out_of_bag(sites, policy=policy)
    assert contents(model) == contents(
        federate(sites, policy=policy, n_estimators=50, random_state=0)
    )
    found, new = pooled(model), sk.roc_auc_score(y[1200:], model.predict_proba(X[1200:])[:, 1])
    assert found.rows == 1200
    assert found.metrics()["auc"] == pytest.approx(
        new, abs=0.03
    )  # the difference has a spread of 0.015


@pytest.mark.parametrize("policy", [None, GUARDED], ids=["open", "guarded"])
@pytest.mark.parametrize("group", ["patient_id", None])
@pytest.mark.parametrize("evaluate", ["out-of-bag", True])
def test_no_person_is_on_both_sides(policy, group, evaluate):
    X, y = visits(600)
    sites = deal(X, y, np.split(np.arange(2400), 3))
    settings = {"policy": policy, "group": group, "evaluate": evaluate, "n_estimators": 30}
    model = federate(sites, **settings, random_state=0)
    for part in ("federated", "own"):
        assert pooled(model, part).metrics()["accuracy"] < 0.7


def test_trees_that_leave_a_site_out_know_nothing_of_it():
    X, _ = curve(1600)
    sites = deal(X, (X[:, 0] > 0).astype(int), 4)
    sites[3] = sites[3][0] + [0, 10, 0, 0], 1 - sites[3][1]  # apart from the rest, and reversed
    evaluations = out_of_bag(sites, policy=GUARDED).evaluations_
    assert evaluations["3"].federated.metrics()["auc"] > 0.95
    assert evaluations["3"].unseen.metrics()["auc"] < 0.05
    assert evaluations["0"].unseen.metrics()["auc"] > 0.95


@pytest.mark.parametrize(
    ("sizes", "accept", "left_out"),
    [
        ((100, 100, 100), False, ""),
        ((100, 100, 100), True, "abc"),
        ((210, 160, 100, 100), False, "acd"),  # without b, a would hold over half
    ],
)
def test_a_site_is_left_out_only_where_the_rest_could_run_by_themselves(
    sizes, accept, left_out, tmp_path
):
    X, y = patients(sum(sizes))
    names = "abcd"[: len(sizes)]
    hospitals = Hospitals(
        tmp_path, "joint", names, (X, y), accept, evaluate="out-of-bag", n_estimators=10
    )
    parts = np.split(np.arange(len(y)), np.cumsum(sizes)[:-1])
    hospitals.tables = dict(zip(names, deal(X, y, parts), strict=True))
    run = hospitals.run()
    assert "".join(site for site, each in run.evaluations.items() if each.unseen) == left_out
    assert len(run.forests["joint"].trees) == 10


def test_a_site_scores_the_same_after_a_restart_at_every_step(tmp_path):
    hospitals = Hospitals(tmp_path, "joint", "abcd", evaluate="out-of-bag", n_estimators=10)
    expected, state = hospitals.run().evaluations["a"], None
    for request in hospitals.requests:
        site = hospitals.start("a")
        site.load_state(state)
        answer, state = site.reply(request), site.save_state()
    assert answer.header == hospitals.replies[-1]["a"].header
    assert expected.unseen.rows == 150 and site.scores.exact.federated.step == 1


@pytest.mark.parametrize(
    "lie",
    [{"left_out": ("a", "b", "c")}, {"left_out": ()}, {"few_or_uneven": True}, {"residuals": True}],
    ids=str,
)
def test_a_coordinator_cannot_choose_who_is_left_out(lie, tmp_path):
    hospitals = Hospitals(tmp_path, "joint", "abcd", evaluate="out-of-bag")
    hospitals.run()
    describe, start = hospitals.requests[0], ask_in(hospitals.requests[1])
    site = hospitals.start("a")
    site.reply(describe)
    request = replace(start.request, plan=replace(start.request.plan, **lie))
    assert "no step of the study" in reason(site, pack(replace(start, request=request)))


def test_without_a_study_a_guarded_site_gives_no_scores_out_of_bag(tmp_path):
    sites = [
        ForestClient(
            *rows, policy=SitePolicy(allow=["joint"], folder=tmp_path / str(at))
        ).make_site(str(at))
        for at, rows in enumerate(deal(*blobs(), 3))
    ]
    coordinator = Coordinator(Study.of(evaluate="out-of-bag", n_estimators=4), METHODS)
    while request := coordinator.request:
        coordinator.receive([(at, site.reply(request)) for at, site in enumerate(sites)])
    assert not coordinator.evaluations
    assert "only a model that it built in a study" in coordinator.run.notes[-1]


@pytest.mark.parametrize("settings", [{"method": "all"}, {"bootstrap": False}], ids=str)
def test_only_sampled_joint_trees_score_out_of_bag(settings):
    with pytest.raises(ValueError, match="only joint, with bootstrap"):
        out_of_bag(deal(*blobs(), 3), **settings)


def test_an_exact_cohort_matches_pandas():
    X, y = patients(203)
    (each,) = out_of_bag([(X, y)], n_estimators=20).evaluations_.values()
    age, ward, dose, _ = each.cohort.columns
    assert list(age.quartiles) == X.age.quantile([0.25, 0.5, 0.75]).tolist()
    assert [n for _, n in ward.levels] == X.ward.value_counts().sort_index().tolist()
    assert (each.cohort.people, dose.missing) == (203, X.dose.isna().sum())


def test_a_guarded_cohort_shows_no_small_cell_and_no_single_value():
    rng = np.random.default_rng(0)
    ward = np.repeat([0.0, 1, 2, np.nan], [60, 38, 3, 2])
    values = np.column_stack([rng.normal(100, 20, 103), ward, np.where(ward == 2, 7.77, np.nan)])
    X = pd.DataFrame({"level": [0.5] * 3, "ward": ["a", "b", "c"], "rare": [0.5] * 3})
    cohort = Cohort.of(Schema.infer(X, [0, 1, 1]), values, (np.arange(103) < 4).astype(int), 5)
    assert (cohort.people, cohort.outcome.levels) == (105, [(0, 105)])
    assert cohort.columns[1:] == [Summary(0, [(0, 60), (1, 40)]), Summary(105)]
    assert cohort.columns[0].quartiles == pytest.approx(
        np.quantile(values[:, 0], [0.25, 0.5, 0.75]), abs=2
    )
    assert not set(cohort.columns[0].quartiles) & set(values[:, 0])


def test_importance_ignores_noise_with_many_values_and_a_column_that_one_person_has():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"flag": rng.integers(2, size=900), "noise": rng.random(900)})
    y = np.where(rng.random(900) < 0.3, 1 - X.flag, X.flag)
    X["rare"] = np.where(np.arange(900) % 3, rng.integers(2, size=900), np.arange(900) == 0)
    model = out_of_bag(deal(X, y, 3), policy=GUARDED)
    flag, noise, rare = model.evaluations_["0"].importances
    assert flag > noise and rare == 0 < model.evaluations_["1"].importances[2]
    assert model.feature_importances_[0] < model.feature_importances_[1]


@pytest.mark.parametrize("policy", [None, GUARDED], ids=["open", "guarded"])
@pytest.mark.parametrize("name", ["california_housing", "diamonds"])
def test_joint_intervals_cover_what_was_asked(name, policy, real_data, tmp_path):
    X = pd.read_parquet(real_data / f"{name}.parquet").sample(20_000, random_state=0)
    y = X.pop("label").to_numpy()
    sites = deal(X[:12_000], y[:12_000], 5)
    federate(sites, task="regression", policy=policy, random_state=0).save(tmp_path / "m")
    for coverage in (0.5, 0.9, 0.95):
        lower, upper = load(tmp_path / "m").predict_interval(X[12_000:], coverage)
        assert ((lower <= y[12_000:]) & (y[12_000:] <= upper)).mean() == pytest.approx(
            coverage, abs=0.02
        )


def test_a_study_that_sends_no_scores_sends_no_residuals(tmp_path):
    X, y = curve(600)
    rows = pd.DataFrame(X).add_prefix("x"), y
    for evaluate in (False, "out-of-bag"):
        (folder := tmp_path / str(evaluate)).mkdir()
        run = Hospitals(folder, "joint", rows=rows, task="regression", evaluate=evaluate).run()
        assert bool(run.forests["joint"].residuals) == bool(run.evaluations) == bool(evaluate)


def test_a_rehearsed_study_gives_what_a_paper_needs(run):
    table = ill_or_not()
    table.loc[600:, "dose"] += 8  # another unit at the last site, but within the study's range
    files = write_sites(table, 4)
    table.to_csv("sample.csv", index=False)
    drafted = run(
        "study",
        "sample.csv",
        "--target",
        "outcome",
        "--positive",
        "ill",
        "--trees",
        40,
        "--out",
        "s.toml",
    )
    run("simulate", *files, "--study", "s.toml", "--out", "out")
    found = results("out")
    joint = found["methods"]["joint"]
    assert (found["validation"], joint["test_rows"]) == ("out-of-bag", 800)
    assert found["fingerprint"] == drafted.out.split()[-1]
    assert joint["auc_interval"][0] < found["methods"]["pooled"]["auc"] < joint["auc_interval"][1]
    assert (table.outcome == "ill").mean() < joint["average_precision"] < 0.8
    assert 0.5 < joint["calibration_slope"] < 1.3
    assert all(found["leave_site_out"][site]["auc"] > 0.7 for site in "abcd")
    assert (
        found["importances_by"] == "shap"
        and max(found["importances"], key=found["importances"].get) == "age"
    )
    cohort = table_named("out", "Cohort")
    assert [site for site in "abcd" if "◆" in cohort["dose"][site]] == ["d"]
    assert "◆" not in "".join(cohort["age"].values())
    for site, scored in table_named("out", "Scores by site").items():
        outcomes = (cohort[f"Outcome (outcome) = {label}"][site] for label in ("ill", "well"))
        assert (
            scored["Rows scored"]
            == int(cohort["People"][site])
            == sum(int(n.split()[0]) for n in outcomes)
        )
    with open("out/report.html") as file:
        page = file.read()
    assert "about the class “ill”" in page and "estimated out of bag" in page
    assert load("out/model.drf").forest_.schema.positive == "ill"


@pytest.mark.parametrize("options", [[], ["--leaf-floor", 1], "study"], ids=str)
def test_an_identifier_that_repeats_becomes_the_group(options, run):
    X, y = visits(450)
    files = write_sites(X.assign(outcome=y), 3)
    if options == "study":
        drafted = run("study", files[0], "--target", "outcome", "--trees", 30, "--out", "s.toml")
        assert "study's group" in drafted.err and Study.load("s.toml").group == "patient_id"
        run("simulate", *files, "--study", "s.toml", "--out", "out")
    else:
        run(
            "simulate",
            *files,
            "--target",
            "outcome",
            "--method",
            "joint",
            "--trees",
            30,
            *options,
            "--out",
            "out",
        )
    assert all(method["auc"] < 0.68 for method in results("out")["methods"].values())


@pytest.mark.parametrize("method", ["joint", "rf_s_dts_a_all"])
def test_simulate_can_save_a_model_of_all_rows(method, run):
    X, y = blobs(600, 2)
    y = np.random.default_rng(0).integers(2, size=600)
    table = pd.DataFrame(X).add_prefix("x")
    common = (
        *write_sites(table.assign(y=y), 2),
        "--target",
        "y",
        "--method",
        method,
        "--leaf-floor",
        1,
    )
    (
        run("simulate", *common, "--out", "some"),
        run("simulate", *common, "--all-rows", "--out", "all"),
    )
    assert results("all")["methods"] == results("some")["methods"]
    assert load("all/model.drf").score(table, y) > load("some/model.drf").score(table, y) + 0.03


@pytest.fixture
def trained(run):
    """A model whose files need reading options, and a new site's file."""

    def as_saved(table):
        codes = np.where(table.outcome == "ill", 1 + np.arange(len(table)) % 2, 0)
        return table.assign(outcome=codes, dose=table.dose.fillna(-9))

    options = "--missing", "dose=-9", "--label", "0=well", "--label", "1,2=ill", "--positive", "ill"
    files = write_sites(as_saved(ill_or_not()), 3)
    run(
        "simulate",
        *files,
        "--target",
        "outcome",
        *options,
        "--method",
        "joint",
        "--trees",
        20,
        "--out",
        "run",
    )
    new = ill_or_not(300, seed=1)
    as_saved(new).to_csv("new.csv", index=False, sep=";")
    return new, load("run/model.drf").predict_proba(new.drop(columns="outcome"))[:, 0]


def test_evaluate_reads_as_training_did_and_matches_scikit_learn(trained, run):
    new, chances = trained
    run("evaluate", "run/model.drf", "new.csv", "--out", "out")
    found, ill = results("out")["methods"]["model"], new.outcome == "ill"
    expected = [
        f(ill, chances) for f in (sk.roc_auc_score, sk.average_precision_score, sk.brier_score_loss)
    ]
    assert [found[name] for name in ("auc", "average_precision", "brier")] == pytest.approx(
        expected
    )
    assert table_named("out", "Cohort")["dose missing"]["new"].startswith(
        f"{new.dose.isna().sum()} "
    )

    rows = pd.read_csv("new.csv", sep=";")
    pd.concat([rows.assign(patient_id=rows.index)] * 4).to_csv("visits.csv", index=False)
    for options in ([], ["--group", "patient_id"]):
        run("evaluate", "run/model.drf", "visits.csv", *options, "--out", "visits")
        assert results("visits")["methods"]["model"]["auc_interval"] == pytest.approx(
            found["auc_interval"], abs=0.002
        )

    rows.assign(outcome=3).to_csv("other.csv", index=False)
    assert (
        "has the labels 3"
        in run("evaluate", "run/model.drf", "other.csv", "--out", "x", code=1).err
    )
    rows.drop(columns="outcome").to_csv("other.csv", index=False)
    assert (
        "no column 'outcome'"
        in run("evaluate", "run/model.drf", "other.csv", "--out", "x", code=1).err
    )


def test_evaluate_takes_a_model_that_was_fitted_on_an_array(run):
    X, y = blobs(300)
    (model := RandomForestClassifier(5, random_state=0).fit(X[:200], y[:200])).save("m.drf")
    pd.DataFrame(X[200:]).add_prefix("f").assign(y=y[200:]).to_csv("new.csv", index=False)
    assert "needs --target" in run("evaluate", "m.drf", "new.csv", "--out", "out", code=1).err
    run("evaluate", "m.drf", "new.csv", "--target", "y", "--out", "out")
    assert results("out")["methods"]["model"]["accuracy"] == model.score(X[200:], y[200:])


def test_predict_takes_a_threshold_for_the_positive_class(trained, run):
    _, chances = trained

    def predicted(*options):
        return pd.read_csv(io.StringIO(run("predict", "run/model.drf", "new.csv", *options).out))

    assert ((predicted("--threshold", 0.2).prediction == "ill") == (chances >= 0.2)).all()
    found = predicted("--threshold", 0.9, "--positive", "well").prediction == "well"
    assert (found == (1 - chances >= 0.9)).all()
    assert "of 'ill'" in run("predict", "run/model.drf", "new.csv", "--explain", 1).err
    for options, words in (
        (["--threshold", 20], "from 0 to 1"),
        (["--at", 5], "for a survival model"),
        (["--coverage", 0.9], "predicts a number"),
        (["--positive", "sick"], "not among the classes"),
    ):
        failed = run("predict", "run/model.drf", "new.csv", *options, code=1)
        assert words in failed.err and not failed.out


def test_predict_gives_intervals(run):
    X, y = curve(900)
    table = pd.DataFrame(X).add_prefix("x")
    (model := federate([(table, y)], task="regression", n_estimators=20)).save("m.drf")
    table.to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(run("predict", "m.drf", "new.csv", "--coverage", 0.8).out))
    assert np.allclose([found.lower, found.upper], model.predict_interval(table, 0.8))
