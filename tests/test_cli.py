import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from drf_flower import RandomForestClassifier, Schema, federate, load
from drf_flower.cli import prediction
from drf_flower.table import delimited

QUICK = ("--trees", "6")


def patients(seed, rows=120):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "patient_id": np.arange(rows) + 1000 * seed,
            "age": rng.integers(20, 80, rows),
            "dose": rng.integers(1, 40, rows) / 4,
            "ward": rng.choice(["east", "west"], rows),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, rows), "D"),
        }
    )
    table["ill"] = np.where(table.age + 20 * (table.ward == "east") > 60, "yes", "no")
    return table


@pytest.fixture
def files(tmp_path):
    for seed, name in enumerate("abc"):
        patients(seed).to_csv(tmp_path / f"{name}.csv", index=False)
    return ["a.csv", "b.csv", "c.csv"]


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.slow
def test_help_and_predict_load_only_what_they_need(run, files):
    run("simulate", *files, "--target", "ill", "--method", "all", *QUICK, "--out", "out")
    script = (
        "import atexit, sys; from drf_flower.cli import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    for arguments, unwanted in (
        (["simulate", "--help"], {"numpy", "rich", "flwr"}),
        (["predict", "out/model.drf", "a.csv"], {"sklearn", "matplotlib", "flwr"}),
    ):
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
        assert done.returncode == 0
        assert not unwanted & set(done.stderr.decode().split())


def test_check_tells_what_was_read_from_what_would_leave(run):
    table = patients(0)
    table.loc[0, ["ward", "ill"]] = "isolation", "rare"
    table.loc[:9, "age"] = 0
    table.to_csv("a.csv", index=False, sep=";", decimal=",")
    options = ("check", "a.csv", "--target", "ILL", "--missing", "age=0")
    found = json.loads(run(*options, "--json").out)
    assert found["rows"] == 120
    assert list(found["columns"].values()) == ["number", "number", "number", "category", "date"]
    assert (found["classes"], found["missing"]["age"]) == (["no", "rare", "yes"], 10)
    assert found["leaves_site"] == {
        "leaf_floor": 5,
        "classes": ["no", "yes"],
        "categories": {"ward": ["east", "west"]},
        "withheld_columns": ["patient_id"],
    }
    read, leaving = run(*options).out.split("The coordinator can get")
    assert "isolation" in read and "isolation" not in leaving


def test_a_rehearsal_repeats_and_keeps_no_state(run, files):
    options = ("simulate", *files, "--target", "ill", *QUICK, "--out")
    printed = run(*options, "out")
    run(*options, "again")
    run(*options, "other", "--seed", 1)
    assert Path("out/model.drf").read_bytes() == Path("again/model.drf").read_bytes()
    assert results() == results("again") and results()["methods"] != results("other")["methods"]
    assert not Path(os.environ["DRF_FLOWER_STATE"]).exists()
    methods = results()["methods"]
    assert len(methods) == 9 and methods["joint"]["rounds"] > methods["refit"]["rounds"]
    assert methods["joint"]["bytes_sent"] and methods["joint"]["accuracy"] > 0.8
    assert methods["joint"]["test_rows"] == sum(s["test_rows"] for s in results()["sites"].values())
    assert re.search(r"\nb +\d+ +\d+ +no, yes\n", printed.out) and "Warning" not in printed.err
    assert "Trees kept per site" in Path("out/report.html").read_text()
    assert "patient_id" not in load("out/model.drf").feature_names_in_


def test_different_labels_are_shown_and_warned_of(run, files):
    table = patients(2)
    table.loc[0, "ill"] = "severe"
    table.to_csv("c.csv", index=False)
    printed = run("simulate", *files, "--target", "ill", "--method", "all", *QUICK, "--out", "out")
    warning = "labels differ: no, yes at a, b; no, severe, yes at c."
    assert warning in printed.err and warning in Path("out/report.html").read_text()
    assert results()["sites"]["c"]["classes"] == ["no", "severe", "yes"]


@pytest.mark.parametrize("options", [(), ("--site-column", "place")])
def test_columns_may_be_empty_at_one_site(run, options):
    patients(0).assign(place="a").to_csv("a.csv", index=False)
    patients(1).assign(place="b", ward=None, seen=None).to_csv("b.csv", index=False)
    task = ("--target", "ill", "--method", "joint", *QUICK, "--out", "out")
    assert "'ward' has no values" in run("simulate", "a.csv", "b.csv", *task, *options).err
    kinds = {column.name: column.kind for column in load("out/model.drf").forest_.schema.columns}
    assert (kinds["ward"], kinds["seen"]) == ("category", "date")
    assert results()["sites"]["b"]["own"]["accuracy"] > 0.5


def test_baselines_do_not_learn_from_identifiers(run):
    table = patients(0, 400).assign(ill=np.repeat(["no", "yes"], 200))
    table.to_csv("a.csv", index=False)
    options = ("simulate", "a.csv", "--target", "ill", "--method", "all", *QUICK, "--out", "out")
    run(*options)
    assert results()["methods"]["pooled"]["accuracy"] < 0.7
    run(*options, "--keep-column", "patient_id")
    assert results()["methods"]["all"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("options", "sites"),
    [
        ("--site-column Ward", ["east", "west"]),
        ("--sites 3", ["0", "1", "2"]),
        ("--partition by_feature --feature age --sites 2", ["0", "1"]),
    ],
)
def test_regression_on_one_file(run, options, sites):
    patients(0, 300).to_parquet("a.parquet")
    task = ("--target", "dose", "--task", "regression", "--method", "joint")
    run("simulate", "a.parquet", *task, *options.split(), *QUICK, "--out", "out")
    assert list(results()["sites"]) == sites and results()["methods"]["joint"]["rmse"] > 0
    found = pd.read_csv(io.StringIO(run("predict", "out/model.drf", "a.parquet").out))
    assert list(found) == ["prediction"]
    np.testing.assert_allclose(found.prediction, load("out/model.drf").predict(patients(0, 300)))


def test_predict_reads_by_name_and_as_in_training(run, files, monkeypatch):
    options = ("--target", "ill", "--missing", "age=0", "--method", "joint", *QUICK)
    run("simulate", *files, *options, "--out", "out")
    fresh = patients(7, 300).drop(columns="ill")
    fresh.loc[::3, "age"], fresh.loc[:4, "ward"] = 0, "north"
    messy = fresh.iloc[:, ::-1].rename(columns=str.upper)
    messy.to_csv("new.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 2000)
    monkeypatch.setattr(prediction, "_OUTPUT_CELLS", 50)
    printed = run("predict", "out/model.drf", "new.csv")
    found, model = pd.read_csv(io.StringIO(printed.out)), load("out/model.drf")
    clean = fresh.assign(age=fresh.age.replace(0, np.nan))
    assert list(found) == ["prediction", "p_no", "p_yes"]
    np.testing.assert_allclose(found.iloc[:, 1:], model.predict_proba(clean))
    assert found.prediction.tolist() == model.predict(clean).tolist()
    assert re.search("'ward' taken as missing.*: 5", printed.err)


@pytest.mark.parametrize("n_rows", [300, 6000])  # judged whole, and by a sample
@pytest.mark.parametrize(
    ("recoded", "refused"),
    [(slice(0, 1), True), (slice(0.3, 1), True), (slice(0, 0.3), False), (slice(0.7, 1), False)],
)
def test_predict_refuses_a_mostly_unknown_column_as_python_does(
    recoded, refused, n_rows, run, monkeypatch
):
    X = patients(0)[["age", "ward"]]
    RandomForestClassifier(3, random_state=0).fit(X, patients(0).ill).save("model.drf")
    fresh = patients(1, n_rows)[["age", "ward"]]
    rows = slice(recoded.start * n_rows, recoded.stop * n_rows)
    fresh.loc[rows, "ward"] = fresh.ward.map({"east": "E", "west": "W"})
    fresh.to_csv("new.csv", index=False)
    monkeypatch.setattr(delimited, "BLOCK_SIZE", n_rows)  # so that no one block can tell
    monkeypatch.setattr(prediction, "_HELD_BYTES", 5000)
    printed = run("predict", "model.drf", "new.csv", code=int(refused))
    if refused:
        with pytest.raises(ValueError, match="'ward' are unknown to the model") as error:
            load("model.drf").predict(fresh)
        assert (printed.out, printed.err) == ("", f"Error: {error.value}\n")
    else:
        found = pd.read_csv(io.StringIO(printed.out))
        assert found.prediction.tolist() == load("model.drf").predict(fresh).tolist()


def test_predict_keeps_formulas_as_text_and_takes_arrays_by_position(run):
    labels = ["=1+1", "@sum", "-1", "-cmd", 'a,"b"', "x;=2", " +1+1"]
    X = np.arange(70.0)[:, None] // 10
    RandomForestClassifier(5, bootstrap=False).fit(X, np.repeat(labels, 10)).save("model.drf")
    pd.DataFrame({"size": range(7)}).to_csv("new.csv", index=False)
    header, *rows = csv.reader(io.StringIO(run("predict", "model.drf", "new.csv").out))
    assert [row[0] for row in rows] == ["'=1+1", "'@sum", "-1", "'-cmd", *labels[4:6], "' +1+1"]
    assert header == ["prediction", *(f"p_{label}" for label in sorted(labels))]


def test_predict_copies_columns_as_they_are_written(run, monkeypatch):
    RandomForestClassifier(1).fit(pd.DataFrame({"dose": [1, 2]}), [4, 4]).save("model.drf")
    Path("new.csv").write_text('id,dose\n007,1.50\n\n1.10,-2\nNA,\n"=A1,B1",3\n')
    monkeypatch.setattr(prediction, "_OUTPUT_CELLS", 3)
    printed = run("predict", "model.drf", "new.csv", "--copy", "id", "--copy", "dose")
    assert [row[:3] for row in csv.reader(io.StringIO(printed.out))] == [
        ["id", "dose", "prediction"],
        ["007", "1.50", "4"],
        ["1.10", "-2", "4"],
        ["NA", "", "4"],
        ["'=A1,B1", "3", "4"],
    ]
    assert printed.err == "Rows with no value to predict from: 1.\n"


def test_predict_takes_true_and_false_where_training_had_booleans(run):
    X = pd.DataFrame({"smokes": [True, False] * 10})
    RandomForestClassifier(3, bootstrap=False).fit(X, X.smokes * 7).save("model.drf")
    X.to_csv("new.csv", index=False)
    X.to_parquet("new.parquet")
    for name in ("new.csv", "new.parquet"):
        assert run("predict", "model.drf", name).out.split()[1:3] == ["7,0,1", "0,1,0"]


def test_private_training_from_a_drafted_schema(run, files):
    run("schema", "a.csv", "--target", "ill", "--out", "schema.json")
    assert Schema.load("schema.json").names == ["age", "dose", "ward", "seen"]
    again = run("schema", "a.csv", "--target", "ill", "--out", "schema.json", code=1)
    assert "may hold your edits" in again.err
    options = ("--target", "ill", "--missing", "age=0", "--epsilon", 2, "--schema", "schema.json")
    renamed = ("--label", "no=0", "--label", "yes=1", "--out", "out")
    assert "files have 0, 1" in run("simulate", *files[1:], *options, *renamed, code=1).err
    run("simulate", *files[1:], *options, "--honest-sites", 2, "--out", "out")
    assert "only if at least 2 sites" in Path("out/report.html").read_text()
    model = load("out/model.drf")
    assert (model.federation_.method, model.federation_.epsilon) == ("private", 2)
    assert model.forest_.schema.reading.missing == {"age": ("0",)}
    assert "ε = 2" in Path("out/report.html").read_text()
    assert not Path(os.environ["DRF_FLOWER_STATE"]).exists()


def test_private_chooses_its_own_number_of_trees_as_in_federate(run, files):
    run("schema", "a.csv", "--target", "ill", "--out", "schema.json")
    # The size follows from a noisy count of the rows, which so large an ε makes all but exact.
    options = ("simulate", "a.csv", "--target", "ill", "--epsilon", 500, "--schema", "schema.json")
    run(*options, "--out", "out")
    run(*options, "--trees", 100, "--out", "given")
    training = patients(0)[:84]
    sites = [(training[at::4].drop(columns="ill"), training[at::4].ill) for at in range(4)]
    expected = federate(sites, "private", epsilon=500, schema=Schema.load("schema.json"))
    chosen, given = (results(out)["methods"]["private"]["trees"] for out in ("out", "given"))
    assert len(expected.forest_.trees) == chosen < given == 100
    assert "n_estimators" not in results()["settings"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check none.csv --target ill", "no such file"),
        ("check a.csv --target il", "did you mean 'ill'"),
        ("check a.csv --target dose", "--task regression"),
        ("simulate a.csv --target dose", "--task regression"),
        ("simulate a.csv --target ill --task regression", "target of numbers"),
        ("simulate a.csv ./a.csv --target ill", "given twice"),
        ("simulate a.csv text.csv --target ill", "a number in a but a category in text"),
        ("simulate a.csv --target ill --method best", "must be one of"),
        ("simulate a.csv --target ill --method private", "needs --epsilon and --schema"),
        ("simulate a.csv --target ill --method joint --epsilon 1", "only with --method private"),
        ("simulate a.csv --target ill --method joint --method private", "runs alone"),
        ("simulate a.csv --target ill --alpha 1", "goes with --partition dirichlet"),
        ("simulate a.csv --target ill --partition sized", "needs --feature"),
        ("simulate a.csv --target ill --site-column ward --sites 2", "--site-column makes"),
        ("simulate a.csv b.csv --target ill --sites 3", "each file is a site"),
        ("simulate a.csv --target ill --sites 5000", "limit of 1,000"),
        ("simulate a.csv --target ill --sites 50", "no site has the 5 training rows"),
        ("predict a.csv b.csv", "not a drf-flower model"),
        ("predict none.drf a.csv", "none.drf"),
        ("predict model.drf text.csv", "line 2: 'old' in column 'age'"),
        ("export model.drf --out model.drf", "would overwrite"),
    ],
)
def test_bad_input_gets_one_line(run, files, command, message):
    patients(0).assign(age="old").to_csv("text.csv", index=False)
    RandomForestClassifier(1).fit(patients(0)[["age"]], patients(0).ill).save("model.drf")
    printed = run(*command.split(), *["--out", "out"] * command.startswith("simulate"), code=1)
    assert message in printed.err and printed.err.count("\n") == 1
    assert not printed.out and not Path("out").exists()


@pytest.mark.slow
def test_the_four_hospitals_follow_the_manual(real_data, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "commands.md").read_text()
    shutil.copytree(
        real_data / "heart", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    tmp_path.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        subprocess.run(["sh", "-ec", block], check=True, timeout=600)
    found = results("heart")
    assert found["methods"]["joint"]["auc"] > 0.86 and not found["warnings"]
    assert list(found["sites"]) == ["cleveland", "hungarian", "switzerland", "va"]
    assert results("private")["methods"]["private"]["epsilon"] == 3
    exported = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], exported)
    predicted = pd.read_csv("predictions.csv")
    np.testing.assert_allclose(exported["probabilities"], predicted.iloc[:, 1:], atol=1e-6)
    assert exported["prediction"].tolist() == predicted.prediction.tolist()
