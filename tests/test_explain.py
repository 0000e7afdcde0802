"""SHAP values in Python and on the command line. test_kernels.py has the kernel's own oracle."""

import io
import math
import sys

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from shapley_oracle import brute_force_shap
from sklearn import ensemble
from sklearn.exceptions import NotFittedError

from drf_flower import RandomForestClassifier, RandomForestRegressor, Schema, federate, from_sklearn
from drf_flower.forest import explain
from drf_flower.forest.estimators import as_estimator
from drf_flower.forest.explain import Explainer, mean_absolute_shap
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees
from drf_flower.table import delimited

KINDS = ["soft", "sv", "wv", "refit", "private"]


def patients(n_classes=2, n_rows=300):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": rng.integers(20, 80, n_rows).astype(float),
            "ward": rng.choice(["east", "west", "=north"], n_rows),
            "=dose": rng.integers(1, 40, n_rows) / 4,
            "fixed": 1.0,
        }
    )
    risk = X.age + 15 * (X.ward == "east") + X["=dose"] + rng.normal(0, 5, n_rows)
    y = np.array(["a", "b", "c"])[pd.qcut(risk, n_classes, labels=False)] if n_classes else risk
    return X.mask(rng.random(X.shape) < [0.1, 0.1, 0.1, 0]), y


def fitted(kind, X, y):
    if kind == "mean":
        return RandomForestRegressor(5, random_state=0).fit(X, y)
    if kind not in ("refit", "private"):
        return RandomForestClassifier(5, voting=kind, min_samples_leaf=2, random_state=0).fit(X, y)
    private = {"schema": Schema.infer(X, y), "epsilon": 5} if kind == "private" else {}
    sites = [(X[first::3], y[first::3]) for first in range(3)]
    return federate(sites, kind, n_estimators=8, random_state=0, **private)


def additive_output(model, X):
    """What docs/explanations.md says that the values add up to."""
    forest = model.forest_
    if forest.combiner == "softmax":
        logs = model.predict_log_proba(X)
        return logs - logs.mean(axis=1, keepdims=True)
    if forest.combiner == "wv":
        trees = (forest.trees.take([at]) for at in range(len(forest.trees)))
        votes = [as_estimator(Forest(forest.schema, tree, "sv")).predict_proba(X) for tree in trees]
        return np.mean(votes * forest.trees.vote_weights.dense(model.n_classes_)[:, None], axis=0)
    return getattr(model, "predict_proba", model.predict)(X)


@pytest.fixture
def without_shap(monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)


@pytest.mark.parametrize(
    ("kind", "n_classes"), [("mean", 0), *((k, n) for k in KINDS for n in (2, 3))]
)
def test_every_kind_of_model_gets_its_shapley_values(kind, n_classes, without_shap):
    X, y = patients(n_classes)
    model, rows, background = fitted(kind, X, y), X[:12], X[-20:]
    result = model.explain(rows[X.columns[::-1]], background)
    expected = brute_force_shap(
        lambda mixed: additive_output(model, mixed), rows.to_numpy(), background.to_numpy()
    )
    assert result.values == pytest.approx(expected, abs=1e-6)
    total = result.base_values + result.values.sum(axis=1)
    assert total == pytest.approx(additive_output(model, rows), abs=1e-6)
    assert result.scale == explain.SCALES[model.forest_.combiner]
    assert result.feature_names == list(X)
    assert result.output_names == (list("abc")[:n_classes] or None)
    assert pd.DataFrame(result.data).equals(pd.DataFrame(rows.to_numpy()))


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_they_equal_shaps_on_a_converted_forest(n_classes):
    shap = pytest.importorskip("shap")
    rng = np.random.default_rng(0)
    X = rng.integers(50, size=(500, 20)).astype(float)  # so that no threshold needs rounding
    y = X[:, :9].sum(axis=1)
    kind = ensemble.RandomForestClassifier if n_classes else ensemble.RandomForestRegressor
    forest = kind(5, random_state=0).fit(X, y % n_classes if n_classes else y)
    ours = from_sklearn(forest).explain(X[:30], X[-90:])
    theirs = shap.TreeExplainer(forest, X[-90:], feature_perturbation="interventional")(X[:30])
    assert ours.values == pytest.approx(theirs.values, abs=1e-5)
    assert ours.base_values == pytest.approx(theirs.base_values, abs=1e-5)


@pytest.mark.parametrize(("kind", "n_classes", "n_rows"), [("mean", 0, 4), ("soft", 3, 3)])
def test_shaps_plots_take_them(kind, n_classes, n_rows):
    shap = pytest.importorskip("shap")
    from matplotlib import pyplot

    X, y = patients(n_classes)
    result = fitted(kind, X, y).explain(X[:n_rows], X)  # as many rows as columns, or as classes
    result = result[:, :, "b"] if n_classes else result
    for plot, shown, label in [
        (shap.plots.waterfall, result[0], f"{X.ward[0]} = ward"),
        (shap.plots.beeswarm, result, "ward"),
        (shap.plots.bar, result, "ward"),
    ]:
        plot(shown, show=False)
        assert any(label in tick.get_text() for tick in pyplot.gcf().axes[0].get_yticklabels())
        pyplot.close("all")


def test_a_path_may_have_hundreds_of_features():
    # The tree gives 1 if all features are 1, so those that differ share the change equally.
    n = 300
    nodes = np.int32([1, *(code for at in range(1, n) for code in (0, 1 + 2 * at)), 0, 0])
    leaves = SparseRows.of(np.append(np.zeros(n), 1)[:, None])
    trees = Trees.of(np.array([len(nodes)]), nodes, np.arange(n), np.full(n, 0.5), leaves)
    forest = Forest.averaging(Schema.infer(np.eye(n), np.arange(n) / 7, "regression"), trees)
    forest.check()
    ones, some = np.ones((1, n)), 1.0 * (np.arange(n) % 3 == 0)[None]
    for row, background, sign in [(ones, some, 1), (some, ones, -1)]:
        values = Explainer(forest, background).shap_values(row)[:, :, 0]
        assert values == pytest.approx(sign * (1 - some) / 200)
    values = Explainer(forest, 1 - some).shap_values(some)[0, :, 0]
    assert values * float(math.comb(n, 100)) == pytest.approx(np.where(some[0], 1 / 100, -1 / 200))


@pytest.mark.parametrize("kind", ["soft", "refit"])
def test_threads_and_tiles_change_nothing(kind, monkeypatch, without_shap):
    X, y = patients(3)
    model = fitted(kind, X, y)
    expected = model.set_params(n_jobs=1).explain(X, X).values
    monkeypatch.setattr(explain, "_TILE_ROWS", 7)
    assert np.array_equal(model.set_params(n_jobs=2).explain(X, X).values, expected)


def test_no_rows_and_no_splits_are_fine(without_shap):
    X, y = patients(0)
    assert fitted("mean", X, y).explain(X[:0], X).values.shape == (0, 4)
    result = fitted("mean", X, 0 * y + 2.5).explain(X, X)
    assert not result.values.any() and result.base_values == pytest.approx(2.5)


def test_bad_input_is_named(without_shap):
    X, y = patients()
    model = fitted("soft", X, y)
    for background, fault in [
        (X[:0], "background has no rows"),
        (None, "background must be a table"),
        (X.drop(columns="age"), "background.*'age' is missing"),
        (X.assign(age="old"), "background.*age"),
    ]:
        with pytest.raises(ValueError, match=fault):
            model.explain(X, background)
    with pytest.raises(ValueError, match="rows and columns"):
        model.explain(X.iloc[0], X)
    with pytest.raises(NotFittedError):
        RandomForestClassifier().explain(X, X)


def test_the_ranking_is_not_fooled_by_a_column_of_many_values():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(2, size=3000), rng.random(3000), np.ones(3000)])
    y = np.where(rng.random(3000) < 0.3, 1 - X[:, 0], X[:, 0])
    forest = RandomForestClassifier(10, random_state=0).fit(X, y).forest_
    signal, noise, constant = mean_absolute_shap(forest, X)
    assert signal > noise > constant == 0
    assert forest.feature_importances().argmax() == 1
    exact = np.abs(Explainer(forest, X[:30]).shap_values(X[:30])).mean(axis=(0, 2))
    assert mean_absolute_shap(forest, X[:30]) == pytest.approx(exact)


def predicted(run, *options):
    output = run("predict", "model.drf", *options)
    return pd.read_csv(io.StringIO(output.out), dtype=str, keep_default_na=False), output.err


@pytest.mark.parametrize(
    ("kind", "n_classes", "meaning"),
    [
        ("mean", 0, "the prediction"),
        ("soft", 2, "probability of 'b'"),
        ("soft", 3, "probability of the predicted class"),
        ("wv", 2, "lead in weighted votes of 'b'"),
        ("private", 2, "log odds of 'b'"),
    ],
)
def test_predict_adds_the_strongest_reasons(kind, n_classes, meaning, run, without_shap):
    X, y = patients(n_classes)
    model, X = fitted(kind, X, y), X[:40]
    model.save("model.drf")
    X[X.columns[::-1]].to_csv("rows.csv", index_label="id", float_format="%.2f")
    table, notes = predicted(run, "rows.csv", "--explain", 9, "--copy", "id")
    assert meaning in notes and "the 40 rows of rows.csv" in notes
    values = model.explain(X, X).values
    if n_classes == 2:
        values = values[:, :, 1] - values[:, :, 0] * (kind != "soft")
    elif n_classes:
        values = values[np.arange(40), :, model.predict_proba(X).argmax(axis=1)]
    written = pd.read_csv("rows.csv", dtype=str, keep_default_na=False).replace("=north", "'=north")
    for row, line in table.iterrows():
        for rank, column in enumerate(np.argsort(-abs(values[row]))[:2], 1):
            name = X.columns[column]
            assert line[f"reason_{rank}"] == name.replace("=", "'=")
            assert line[f"reason_{rank}_value"] == written[name][row]
            contribution = float(line[f"reason_{rank}_contribution"])
            assert contribution == pytest.approx(values[row, column], rel=1e-5)
    assert table.columns[-3] == "reason_4" and (table.iloc[:, -3:] == "").all(axis=None)
    assert table.id.equals(written.id)


def test_blocks_change_no_reason(run, monkeypatch):
    X, y = patients()
    fitted("soft", X, y).save("model.drf")
    X.to_csv("rows.csv", index=False)
    whole, notes = predicted(run, "rows.csv", "--explain", 2)
    assert "a sample of 100 of the 300 rows" in notes
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 1000)
    monkeypatch.setattr(explain, "_BLOCK_CELLS", 200)
    assert predicted(run, "rows.csv", "--explain", 2)[0].equals(whole)
    X[:1].to_csv("one.csv", index=False)
    X.to_parquet("rows.parquet")
    one, _ = predicted(run, "one.csv", "--explain", 2, "--background", "rows.parquet")
    assert one.equals(whole[:1])


def test_too_few_rows_need_a_background(run):
    X, y = patients()
    fitted("soft", X, y).save("model.drf")
    for rows in ([0], [0, 1, 2], [0] * 50):
        X.iloc[rows].to_csv("few.csv", index=False)
        output = run("predict", "model.drf", "few.csv", "--explain", 2, code=1)
        assert "--background" in output.err and not output.out
    run("predict", "model.drf", "few.csv", "--background", "few.csv", code=2)
    run("predict", "model.drf", "few.csv", "--explain", 0, code=2)


def test_reasons_name_absent_columns_and_those_matched_by_position(run):
    X, y = patients()
    forest = fitted("soft", X, y).forest_
    columns = (replace(forest.schema.columns[0], optional=True), *forest.schema.columns[1:])
    as_estimator(replace(forest, schema=replace(forest.schema, columns=columns))).save("model.drf")
    X.to_csv("all.csv", index=False)
    X.drop(columns="age").to_csv("rows.csv", index=False)
    table, _ = predicted(run, "rows.csv", "--explain", 1, "--background", "all.csv")
    assert set(table.reason_1_value[table.reason_1 == "age"]) == {""}
    fitted("soft", X.to_numpy(), y).save("model.drf")
    assert predicted(run, "all.csv", "--explain", 1)[0].reason_1.mode()[0] == "age"
