"""What an earlier release stored still opens whole. stored/README.md describes the files."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
from tables import patients

from drf_flower import (
    RandomForestClassifier,
    RandomForestRegressor,
    Schema,
    SitePolicy,
    federate,
    load,
)

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))
ROWS = pd.read_csv(STORED / "rows.csv", parse_dates=["admitted"])
X, y = patients()


def as_json(value):
    return json.loads(msgspec.json.encode(value))


@pytest.fixture(params=sorted(path.name for path in (STORED / "models").iterdir()))
def model_path(request):
    return STORED / "models" / request.param


@pytest.fixture(params=["as stored", "saved again"])
def model(request, model_path, tmp_path):
    if request.param == "as stored":
        return load(model_path)
    load(model_path).save(tmp_path / "model.drf")
    return load(tmp_path / "model.drf")


@pytest.fixture
def expected(model_path):
    return EXPECTED[model_path.stem]


@pytest.fixture
def site_folder(tmp_path):
    return shutil.copytree(STORED / "site", tmp_path / "site")


def test_no_model_has_gone_missing():
    assert {path.stem for path in (STORED / "models").iterdir()} == set(EXPECTED)


def test_a_model_predicts_what_it_did(model, expected):
    columns = expected["columns"]
    rows = ROWS[columns] if columns else ROWS[["age", "dose"]].to_numpy(float)
    if expected["classes"]:
        assert type(model) is RandomForestClassifier
        # As text, since True == 1 would hide a label's change of type.
        assert repr(model.classes_.tolist()) == repr(expected["classes"])
        assert model.predict(rows).tolist() == expected["predictions"]
        np.testing.assert_allclose(model.predict_proba(rows), expected["probabilities"], atol=1e-8)
    else:
        assert type(model) is RandomForestRegressor
        np.testing.assert_allclose(model.predict(rows), expected["predictions"], atol=1e-8)
    np.testing.assert_allclose(model.feature_importances_, expected["importances"], atol=1e-8)


def test_a_model_keeps_its_names_reading_options_and_record(model, expected):
    assert list(getattr(model, "feature_names_in_", [])) == (expected["columns"] or [])
    assert len(model.forest_.trees) == expected["trees"]
    assert list(model.forest_.trees.sites) == expected["tree_sites"]
    assert as_json(model.forest_.schema.reading) == expected["reading"]
    if expected["federation"] is None:
        assert getattr(model, "federation_", None) is None
    for field, value in (expected["federation"] or {}).items():
        assert as_json(getattr(model.federation_, field)) == value, field


def test_curves_and_intervals_of_version_2_are_what_they_were():
    folder, rows = STORED / "models-v2", ROWS[list(X)]
    survival, regressor = load(folder / "survival.drf"), load(folder / "intervals.drf")
    found = {
        "risks": survival.predict(rows),
        "times": survival.unique_times_,
        "first curve": survival.predict_survival_function(rows, return_array=True)[0],
        "intervals": regressor.predict_interval(rows, 0.8),
    }
    for name, values in json.loads((folder / "expected.json").read_text()).items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, atol=1e-8, err_msg=name)


@pytest.mark.parametrize(
    ("task", "classes"), [("classification", ("high", "low", "mid")), ("regression", ())]
)
def test_a_schema_loads_and_trains(task, classes):
    schema = Schema.load(STORED / f"schema-{task}.json")
    assert (schema.task.name, schema.classes) == (task, classes)
    assert [(c.name, c.kind, c.bounds, c.categories) for c in schema.columns] == [
        ("age", "number", (20, 89), ()),
        ("ward", "category", None, ("east", "north", "south", "west")),
        ("dose", "number", (-3.11, 2.74), ()),
        ("smoker", "number", (0, 1), ()),
    ]
    targets = y if classes else X.age / 10
    model = federate([(X, targets)], "all", task=task, schema=schema, random_state=0)
    assert model.score(X, targets) > 0.9


def test_what_a_ledger_has_spent_still_counts(site_folder, tmp_path):
    schema = Schema.load(STORED / "schema-classification.json")

    def spend(epsilon, folder):
        policy = SitePolicy(budget=(1.0, 1e-6), schema=schema, folder=folder)
        federate({"ash": (X, y)}, "private", epsilon=epsilon, policy=policy, n_estimators=2)

    def runs():
        return json.loads((site_folder / "ledger.json").read_text())["sites"]["ash"]

    # The budget is ρ = 0.0244, and the stored runs cost 0.0094 and 0.0045. ε = 0.7 costs 0.0125,
    # which would fit if either of them were forgotten.
    stored_runs = runs()
    spend(0.7, tmp_path / "new site")
    with pytest.raises(ValueError, match="privacy budget"):
        spend(0.7, site_folder)
    spend(0.5, site_folder)
    assert len(runs()) == len(stored_runs) + 1
    assert {run: runs()[run] for run in stored_runs} == stored_runs


def test_a_secret_is_used_and_left_unchanged(site_folder):
    secret = (STORED / "site" / "secret").read_bytes()

    def probabilities(**policy):
        settings = {"policy": SitePolicy.guarded(**policy), "n_estimators": 3, "random_state": 0}
        return federate({"ash": (X, y)}, "all", **settings).predict_proba(X)

    from_folder = probabilities(folder=site_folder)
    assert np.array_equal(from_folder, probabilities(secret=secret, folder=None))
    assert not np.array_equal(from_folder, probabilities(secret=secret[::-1], folder=None))
    assert (site_folder / "secret").read_bytes() == secret
