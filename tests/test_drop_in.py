"""scikit-learn's everyday API: scores out of bag, warm starts, single trees and sparse input."""

import pickle
import tracemalloc

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import sparse
from sklearn import ensemble, metrics
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.tree import export_graphviz, export_text, plot_tree
from tables import blobs, contents, curve, deal, patients

from drf_flower import RandomForestClassifier, RandomForestRegressor, federate, from_sklearn, load

both = pytest.mark.parametrize(
    ("kind", "table"), [(RandomForestClassifier, patients), (RandomForestRegressor, curve)]
)


def outputs(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def drawn(tree, **options):
    axes = FigureCanvasAgg(Figure()).figure.subplots()
    return [box.get_text() for box in plot_tree(tree, ax=axes, **options)]


def oob_outputs(model):
    return getattr(model, "oob_decision_function_", getattr(model, "oob_prediction_", None))


@both
def test_a_row_is_scored_by_the_trees_that_left_it_out(kind, table):
    X, y = table(300)
    weights = np.arange(300) % 3
    model = kind(30, oob_score=True, random_state=0).fit(X, y, weights)
    left_out = np.array([~np.isin(np.arange(300), rows) for rows in model.estimators_samples_])
    each = np.array([outputs(tree, X) for tree in model])
    expected = (np.einsum("tr,tr...->...r", left_out, each) / left_out.sum(axis=0)).T
    assert oob_outputs(model) == pytest.approx(expected, abs=1e-6)
    if kind is RandomForestClassifier:
        usual, predicted = metrics.accuracy_score, model.classes_[oob_outputs(model).argmax(axis=1)]
    else:
        usual, predicted = metrics.r2_score, oob_outputs(model)
    assert model.oob_score_ == usual(y[weights > 0], predicted[weights > 0])
    model.set_params(oob_score=lambda truth, guess: (truth, guess)).fit(X, y, weights)
    assert np.array_equal(model.oob_score_, (y[weights > 0], predicted[weights > 0]))
    model.set_params(oob_score=False).fit(X, y)
    assert not hasattr(model, "oob_score_") and oob_outputs(model) is None


@pytest.mark.parametrize(
    ("kind", "table"), [(RandomForestClassifier, blobs), (RandomForestRegressor, curve)]
)
def test_the_score_out_of_bag_is_near_scikit_learns(kind, table):
    ours, theirs = (
        each(50, oob_score=True, random_state=0).fit(*table()).oob_score_
        for each in (kind, getattr(ensemble, kind.__name__))
    )
    assert ours == pytest.approx(theirs, abs=0.015)


@both
def test_rows_that_no_tree_left_out_are_not_scored(kind, table):
    with pytest.warns(UserWarning, match="in every tree's bootstrap"):
        model = kind(1, oob_score=True, random_state=0).fit(*table())
    unscored = np.unique(np.isnan(oob_outputs(model)).nonzero()[0])
    assert np.array_equal(unscored, np.unique(model.estimators_samples_[0]))
    assert model.oob_score_ > 0.7


@pytest.mark.parametrize(
    "setting",
    [{}, {"max_samples": 0.5}, {"bootstrap": False}, {"class_weight": "balanced"}],
    ids=str,
)
def test_a_trees_counts_are_those_of_its_sample(setting):
    X, y = blobs()
    model = RandomForestClassifier(3, random_state=0, **setting).fit(X, y, np.arange(600) % 9 > 0)
    for tree, rows in zip(model, model.estimators_samples_, strict=True):
        assert (rows % 9).all()
        for counts, sample in [
            (tree.tree_.weighted_n_node_samples, rows),
            (tree.tree_.n_node_samples, np.unique(rows)),
        ]:
            assert counts.tolist() == tree.decision_path(X[sample]).sum(axis=0).A1.tolist()


@both
def test_a_warm_start_gives_the_forest_of_one_fit(kind, table):
    X, y = table()
    whole = kind(30, oob_score=True, random_state=0).fit(X, y)
    warm = kind(4, warm_start=True, random_state=0).fit(X, y)
    assert len(warm.estimators_) == 4
    warm = pickle.loads(pickle.dumps(warm)).set_params(n_estimators=30, oob_score=True).fit(X, y)
    assert contents(warm)[1] == contents(whole)[1] and len(warm.estimators_) == 30
    assert np.array_equal(warm.estimators_samples_, whole.estimators_samples_)
    with pytest.warns(UserWarning, match="grows no tree"):
        assert warm.fit(X, y).oob_score_ == whole.oob_score_


def test_a_warm_start_on_other_rows_keeps_the_columns_and_classes(tmp_path):
    X, y = patients()
    RandomForestClassifier(5, random_state=0).fit(X, y).save(tmp_path / "model")
    model = load(tmp_path / "model").set_params(warm_start=True, n_estimators=10, random_state=0)
    before, some = model.apply(X), (y != "high") & (X.ward != "east")
    model.fit(X[some].iloc[:, ::-1], y[some])
    assert np.array_equal(model.apply(X)[:, :5], before)
    assert model.classes_.tolist() == ["high", "low", "mid"]
    assert np.mean(model.classes_[model[9].predict(X[some]).astype(int)] == y[some]) > 0.95


def test_a_warm_start_refuses_what_would_make_the_forest_wrong():
    X, y = blobs(n_classes=2)
    for fault, change, labels in [
        ("keeps all 3 trees", {"n_estimators": 2}, y),
        ("cannot add a class", {}, y * 2),
        ("cannot change monotonic_cst", {"monotonic_cst": [1] * 8}, y),
        ("the same rows", {"oob_score": True}, y[::-1]),
        ("needs weights", {"voting": "wv"}, y),
    ]:
        model = RandomForestClassifier(3, warm_start=True).fit(X, y)
        with pytest.raises(ValueError, match=fault):
            model.set_params(**{"n_estimators": 5} | change).fit(X, labels)
    with pytest.raises(ValueError, match="across sites"):
        federate(deal(X, y, 3), n_estimators=2).set_params(warm_start=True).fit(X, y)


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson"])
def test_a_tree_reads_as_scikit_learns_does(criterion):
    X, y = curve(250)
    kind, y = (RandomForestRegressor, np.abs(y))
    if criterion in ("gini", "entropy"):
        kind, y = RandomForestClassifier, y.astype(int) % 3
    X, weights = X.round(1), np.random.default_rng(0).random(250)
    shared = {"criterion": criterion, "bootstrap": False, "max_features": None, "max_depth": 3}
    ours, theirs = (
        each(1, min_samples_leaf=10, random_state=0, **shared).fit(X, y, weights)[0]
        for each in (kind, getattr(ensemble, kind.__name__))
    )
    order = [0]
    for node in order:
        if theirs.tree_.children_left[node] >= 0:
            order += [theirs.tree_.children_left[node], theirs.tree_.children_right[node]]
    for name in ("feature", "value", "impurity", "n_node_samples", "weighted_n_node_samples"):
        expected = getattr(theirs.tree_, name)[order]
        assert getattr(ours.tree_, name) == pytest.approx(expected, abs=1e-5)
    assert ours.tree_.threshold == pytest.approx(theirs.tree_.threshold[order], abs=0.051)
    assert (ours.get_depth(), ours.get_n_leaves()) == (theirs.get_depth(), theirs.get_n_leaves())
    assert ours.predict(X) == pytest.approx(theirs.predict(X))
    assert ours.feature_importances_ == pytest.approx(theirs.feature_importances_, abs=1e-5)
    assert export_text(ours).count("\n") == export_text(theirs).count("\n")
    assert "samples = 250" in export_graphviz(ours, filled=True)
    assert sum("samples" in text for text in drawn(ours, filled=True)) == len(order)


def test_leaves_and_paths_are_scikit_learns_in_breadth_first_order():
    X, y = blobs()
    X[::5, 1] = np.nan
    theirs = ensemble.RandomForestClassifier(4, random_state=0).fit(X, y)
    ours, order = from_sklearn(theirs), []
    whole = X[1::5]  # in scikit-learn 1.6, paths send missing values elsewhere than leaves do
    paths, starts = ours.decision_path(whole)
    their_paths, their_starts = theirs.decision_path(whole)
    for tree, view, start in zip(theirs, ours, starts, strict=False):
        queue, arrays = [0], tree.tree_
        for node in queue:
            if arrays.children_left[node] >= 0:
                queue += [arrays.children_left[node], arrays.children_right[node]]
        order += [start + node for node in queue]
        splits = view.tree_.feature >= 0
        assert (view.tree_.missing_go_to_left == arrays.missing_go_to_left[queue])[splits].all()
    assert np.array_equal(starts, their_starts) and not (paths != their_paths[:, order]).nnz
    assert np.array_equal(
        np.take(order, ours.apply(X) + starts[:-1]), theirs.apply(X) + starts[:-1]
    )


@both
def test_a_loaded_tree_invents_no_counts(kind, table, tmp_path):
    X, y = table()
    model = kind(2, max_depth=3, random_state=0).fit(X, y)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    arrays = loaded[1].tree_
    assert export_text(loaded[1]) == export_text(model[1])
    assert np.array_equal(outputs(loaded[1], X), outputs(model[1], X))
    assert np.isnan([arrays.impurity, arrays.weighted_n_node_samples]).all()
    assert np.array_equal(np.isnan(arrays.value[:, 0, 0]), arrays.feature >= 0)
    with pytest.warns(UserWarning, match="no counts"):
        assert "samples = nan" in drawn(loaded[1], proportion=True)[0]
    assert not hasattr(loaded, "estimators_samples_")


def test_a_forest_is_a_sequence_of_trees_that_can_be_grown_again():
    X, y = blobs()
    model = RandomForestClassifier(4, bootstrap=False, random_state=0)
    assert model and not hasattr(model, "estimators_")
    with pytest.raises(NotFittedError):
        len(model)
    assert len(model.fit(X, y)) == 4 and tuple(model) == model.estimators_
    assert model[-1] is model[1:][2]
    assert np.array_equal(clone(model[2]).fit(X, y).apply(X), model.apply(X)[:, 2])
    assert np.array_equal(model.estimator.fit(X, y).apply(X), model.apply(X)[:, 0])
    refit = federate(deal(X, y, 3), "refit", n_estimators=2)
    assert refit.apply(X).shape == (600, len(refit)) and not hasattr(refit, "estimators_")


def test_verbose_shows_progress_on_standard_error(capsys):
    model = RandomForestClassifier(7, n_jobs=2).fit(*blobs())
    assert "trees" not in capsys.readouterr().err
    model.set_params(verbose=1).fit(*blobs())
    shown = capsys.readouterr()
    assert "7/7" in shown.err and not shown.out


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
def test_sparse_input_gives_the_same_as_dense(form, dtype):
    rng = np.random.default_rng(0)
    X = (9 * rng.normal(size=(4500, 70)) * (rng.random((4500, 70)) < 0.1)).astype(dtype)
    y, weights = X[:, :9].sum(axis=1) > 0, np.arange(4500) % 4
    if X.dtype.kind == "f":
        X[::50, 3] = np.nan
    for model in (
        RandomForestClassifier(3, voting="wv", n_jobs=2, random_state=0),
        RandomForestRegressor(20, oob_score=True, max_features=2, max_depth=6, max_samples=0.3),
    ):
        dense = clone(model.set_params(random_state=0)).fit(X, y, weights)
        assert contents(model.fit(form(X), y, weights)) == contents(dense)
        assert np.array_equal(oob_outputs(model), oob_outputs(dense))
        assert np.array_equal(model.apply(form(X)), dense.apply(X))
        for rows in (X, X[:3]):
            assert np.array_equal(outputs(model, form(rows)), outputs(dense, rows))


def test_a_sparse_table_is_never_dense_as_floats():
    rng, shape = np.random.default_rng(0), (20_000, 4000)
    cells = tuple(rng.integers(size, size=100_000) for size in shape)
    X, y = sparse.coo_array((rng.random(100_000), cells), shape), rng.random(shape[0])
    model = RandomForestRegressor(2, max_depth=3, max_features=5, max_samples=9, oob_score=True)
    model.fit(X.tocsr()[:, :9], y)  # compiles
    tracemalloc.start()
    model.set_params(random_state=0).fit(X, y).predict(X), model.apply(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * np.prod(shape)  # the bins take a byte a cell
