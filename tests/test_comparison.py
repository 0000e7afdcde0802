import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn.datasets import load_diabetes, load_wine
from sklearn.metrics import accuracy_score, r2_score
from tables import tally

from drf_flower import RandomForestClassifier, load
from drf_flower.evaluation import comparison
from drf_flower.evaluation.baselines import fit_alone, site_forests
from drf_flower.evaluation.comparison import best, compare, score
from drf_flower.evaluation.split import PARTITIONS, Split, pool, sites_by_column
from drf_flower.local import make_sites, run_locally
from drf_flower.report.results import Results
from drf_flower.runner import Trained, run
from drf_flower.study import Division, Study


@pytest.fixture(scope="module")
def wine():
    X, y = load_wine(return_X_y=True, as_frame=True)
    return X.assign(row=X.index, shelf=np.resize(["top", "low", None], len(X))), y


def dealt(table, name, n_sites=4, feature="alcohol", task="classification"):
    return Split.of_partition(
        table, Division(partition=name, sites=n_sites, feature=feature), task, 0
    )


def trained(split, methods):
    plan = Study.of(
        methods, random_state=0, task=split.task, validation=split.validation, n_estimators=5
    )
    return run_locally(make_sites(split.train, None, 1), plan).forests, plan


def sizes(sites):
    return [len(y) for _, y in sites.values()]


@pytest.mark.parametrize("name", PARTITIONS)
def test_every_row_has_one_role_and_the_same_under_every_partition(wine, name):
    split, central = dealt(wine, name), dealt(wine, "uniform", 1)
    X, y = pool([split.all_train, split.validation, split.all_test])
    assert sorted(X.row) == list(range(len(wine[1])))
    assert y.tolist() == wine[1][X.row].tolist()
    assert set(split.all_test[0].row) == set(central.all_test[0].row)
    assert set(split.validation[0].row) == set(central.validation[0].row)


def test_sized_has_the_sizes_of_by_feature_but_not_its_slices(wine):
    by_feature, sized = dealt(wine, "by_feature"), dealt(wine, "sized")
    assert sizes(sized.train) == sizes(by_feature.train)
    assert by_feature.test["0"][0].alcohol.max() < by_feature.train["1"][0].alcohol.min()
    assert sized.train["0"][0].alcohol.max() > sized.train["3"][0].alcohol.min()


def test_sites_are_named_by_their_value(wine):
    assert list(dealt(wine, "by_feature", feature="Shelf").train) == [
        "low",
        "top",
        "(missing)",
    ]
    split = Split.of_sites(sites_by_column(*wine, "shelf"), "classification", 0)
    assert "shelf" not in split.validation[0]
    assert all(set(y) == {0, 1, 2} for _, y in split.test.values())


def test_bad_splits_name_their_cause(wine):
    for message, arguments in {
        "must be one of": (wine, "random"),
        "need a feature": (wine, "sized", 4, ""),
        "no column 'colour'": (wine, "by_feature", 4, "colour"),
        "too few rows": ((wine[0][:3], wine[1][:3]), "uniform"),
    }.items():
        with pytest.raises(ValueError, match=message):
            dealt(*arguments)


def test_pooling_matches_columns_by_name():
    one, other = pd.DataFrame({"Age": [1], "b": [2]}), pd.DataFrame({"b": [4], "age": [3]})
    X, _ = pool([(one, pd.Series([0])), (other, pd.Series([1]))])
    assert X.to_numpy().tolist() == [[1, 2], [3, 4]]


def test_a_class_that_a_forest_never_met_counts_as_wrong(wine):
    split = dealt(wine, "uniform")
    (X, y), (X_test, y_test) = split.all_train, split.all_test
    model = RandomForestClassifier(5, random_state=0).fit(X[y > 0], y[y > 0])
    counts = score(split, model.forest_, split.all_test)
    assert counts.class_correct[0] == 0 < counts.class_rows[0]
    assert counts.correct == (model.predict(X_test) == y_test).sum()


def test_the_choice_follows_validation_rows_and_never_test_rows(wine):
    split, plan = dealt(wine, "uniform"), Study.of("all", random_state=0, n_estimators=5)
    X, y = split.all_train
    forests = {"true": fit_alone((X, y), plan), "shifted": fit_alone((X, (y + 1) % 3), plan)}
    misled = replace(split, validation=(split.validation[0], (split.validation[1] + 1) % 3))
    assert best(split, forests) == "true"
    assert compare(misled, forests, plan, Results(title="")).chosen == "shifted"


def test_a_site_without_events_is_scored_but_has_no_forest_of_its_own(wine):
    X = wine[0][["alcohol"]]
    sites = {
        name: (X, pd.DataFrame({"time": X.alcohol, "event": event}))
        for name, event in (("ill", True), ("well", False))
    }
    split = Split.of_sites(sites, "survival", 0)
    plan = Study.of("all", task="survival", random_state=0, n_estimators=5)
    found = compare(split, {"all": fit_alone(split.all_train, plan)}, plan, Results(title=""))
    ill, well = found.methods["all"].evaluations.values()
    assert well.own is None and well.federated.rows == len(split.test["well"][1])
    assert ill.own.metrics()["c_index"] > 0.9
    assert found.notes[1].startswith("Site well has no forest of its own")


def test_loss_decides_only_between_forests_of_like_accuracy(wine, monkeypatch):
    split = dealt(wine, "uniform")
    rows = len(split.validation[1])
    monkeypatch.setattr(comparison, "score", lambda split, counts, rows: counts)
    found = {"top": (rows - 4, 3.0), "close": (rows - 5, 2.0), "far": (rows - 8, 1.0)}
    counts = tally(np.eye(2)[[0] * rows], np.zeros(rows))
    tallies = {name: replace(counts, correct=n, loss=loss) for name, (n, loss) in found.items()}
    assert best(split, tallies) == "close"


def test_baselines_and_gains_come_from_the_sites_own_trees(wine):
    split = dealt(wine, "by_feature")
    forests, plan = trained(split, ["all"])
    own = site_forests(forests["all"])
    methods = compare(split, forests, plan, Results(title=""), site_forests=own).methods
    each = [score(split, forest, split.all_test).correct for forest in own.values()]
    mean = np.mean(each) / len(split.all_test[1])
    assert methods["mean_site"].summary()["accuracy"] == pytest.approx(mean)
    assert methods["pooled"].summary()["accuracy"] > mean
    assert list(methods["all"].evaluations) == list(split.train)
    for site in methods["all"].evaluations.values():
        assert site.federated.gain[0] == pytest.approx(site.own.loss - site.federated.loss)


@pytest.mark.parametrize(
    ("loader", "task", "key", "metric"),
    [
        (load_wine, "classification", "accuracy", accuracy_score),
        (load_diabetes, "regression", "r2", r2_score),
    ],
)
def test_the_saved_model_earns_the_reported_score(tmp_path, loader, task, key, metric):
    split = dealt(loader(return_X_y=True, as_frame=True), "dirichlet", task=task)
    forests, plan = trained(split, ["rf_s_dts_a_all", "refit"])
    outcome = Trained(results=Results(title=""), forests=forests, split=split)
    summary = run(plan, lambda study: outcome, tmp_path)
    model, document = tmp_path / "model.drf", json.loads((tmp_path / "results.json").read_text())
    assert f"The model is {document['chosen']}, the best" in summary
    reported = document["methods"][document["chosen"]][key]
    X, y = split.all_test
    assert reported == pytest.approx(metric(y, load(model).predict(X)))
