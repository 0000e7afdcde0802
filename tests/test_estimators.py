import re

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from tables import blobs, contents, curve, leaf_rows, patients

from drf_flower import RandomForestClassifier, RandomForestRegressor, from_sklearn

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "a bootstrap draws other rows when rows are repeated; scikit-learn's forests fail it too"
    )
}
EXPECTED_FAILURES["check_sample_weight_equivalence_on_sparse_data"] = "as on dense data"


def forest(n_estimators=15, **settings):
    return RandomForestClassifier(n_estimators, **{"random_state": 0} | settings)


@parametrize_with_checks(
    [RandomForestClassifier(10), RandomForestRegressor(10)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [RandomForestClassifier, RandomForestRegressor])
def test_the_docstring_lists_every_parameter_and_attribute(kind):
    X, _ = patients(50)
    model = kind(40, oob_score=True, random_state=0).fit(X, X.smoker * 1)
    documented = set(re.findall(r"^(\w+) : ", kind.__doc__, re.MULTILINE))
    properties = {name for name in dir(kind) if isinstance(getattr(kind, name), property)}
    assert documented == {name for name in {*vars(model), *properties} if name[0] != "_"}


def test_pipeline_and_grid_search():
    grid = {"randomforestclassifier__max_depth": [1, None]}
    search = GridSearchCV(make_pipeline(StandardScaler(), forest()), grid, cv=3).fit(*blobs())
    assert search.best_params_ == {"randomforestclassifier__max_depth": None}


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_as_accurate_as_scikit_learn(criterion):
    X, y = blobs(3000, 6, 20)
    ours = forest(60, criterion=criterion).fit(X[:2000], y[:2000])
    theirs = ensemble.RandomForestClassifier(60, criterion=criterion, random_state=0)
    theirs.fit(X[:2000], y[:2000])
    assert ours.score(X[2000:], y[2000:]) > theirs.score(X[2000:], y[2000:]) - 0.015
    assert np.allclose(ours.feature_importances_, theirs.feature_importances_, atol=0.025)


def test_regressor_is_as_accurate_as_scikit_learn_even_far_from_zero():
    X, y = curve(1500)
    theirs = ensemble.RandomForestRegressor(30, random_state=0).fit(X[:1000], y[:1000])
    ours = RandomForestRegressor(30, random_state=0).fit(X[:1000], y[:1000] + 1e9)
    assert ours.score(X[1000:], y[1000:] + 1e9) > theirs.score(X[1000:], y[1000:]) - 0.005
    assert np.allclose(ours.feature_importances_, theirs.feature_importances_, atol=0.01)


@pytest.mark.parametrize(
    "setting",
    [
        {"criterion": "entropy"},
        {"max_depth": 2},
        {"max_features": None},
        {"max_features": 0.6},
        {"max_features": "log2"},
        {"min_samples_split": 30},
        {"min_samples_split": 0.1},
        {"min_samples_leaf": 9},
        {"bootstrap": False},
        {"max_samples": 50},
        {"max_samples": 0.3},
        {"class_weight": "balanced"},
        {"class_weight": "balanced_subsample"},
        {"class_weight": {0: 9}},
        {"voting": "WV"},
        {"random_state": 1},
    ],
    ids=str,
)
def test_every_parameter_changes_the_forest(setting):
    X, y = blobs()
    assert contents(forest(**setting).fit(X, y)) != contents(forest().fit(X, y))


@pytest.mark.parametrize(
    "setting",
    [
        {"n_estimators": 0},
        {"criterion": "squared_error"},
        {"max_depth": 0},
        {"max_depth": range(3)},
        {"max_features": "most"},
        {"min_samples_split": 1},
        {"min_samples_leaf": 1.5},
        {"bootstrap": "no"},
        {"max_samples": 0.5, "bootstrap": False},
        {"class_weight": "even"},
        {"class_weight": {7: 1}},
        {"voting": "hard"},
        {"n_jobs": "all"},
        {"criterion": "poisson"},
        {"max_leaf_nodes": 1},
        {"min_impurity_decrease": -1},
        {"min_impurity_decrease": np.nan},
        {"min_weight_fraction_leaf": 0.6},
        {"monotonic_cst": [2] * 8},
        {"monotonic_cst": {"x0": 1}},
        {"monotonic_cst": [1]},
        {"monotonic_cst": [1] * 8},  # of three classes
        {"oob_score": "yes"},
        {"oob_score": True, "bootstrap": False},
        {"warm_start": "yes"},
        {"verbose": -1},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        forest(**setting).fit(*blobs())


def test_limits_on_depth_and_leaves_hold():
    X, y = blobs()
    assert forest(max_depth=3).fit(X, y).forest_.trees.sizes.max() == 15
    assert leaf_rows(forest(min_samples_leaf=7, bootstrap=False).fit(X, y), X).min() == 7


@pytest.mark.parametrize("bootstrap", [True, False])
def test_weights_shift_the_shares(bootstrap):
    X, y = np.zeros((400, 1)), np.arange(400) % 4 == 0
    weighted = forest(200, bootstrap=bootstrap).fit(X, y, sample_weight=np.where(y, 0.9, 0.1))
    assert weighted.predict_proba(X[:1])[0, 1] == pytest.approx(0.75, abs=0.01)
    for preset in ("balanced", "balanced_subsample"):
        balanced = forest(200, bootstrap=bootstrap, class_weight=preset).fit(X, y)
        assert balanced.predict_proba(X[:1])[0, 1] == pytest.approx(0.5, abs=0.01)


def test_rows_of_weight_zero_are_as_if_absent():
    X, y = blobs()
    weighted = forest().fit(X, y, sample_weight=np.arange(600) < 400)
    assert contents(weighted) == contents(forest().fit(X[:400], y[:400]))


def test_results_do_not_depend_on_threads_or_layout():
    X, y = blobs(4000)
    X = X.astype(np.float32)
    reference = forest(n_jobs=1).fit(X, y)
    variants = X, np.asfortranarray(X), X.astype(np.float64), np.repeat(X, 2, axis=1)[:, ::2]
    for n_jobs, variant in zip((0, 2, -1, 99), variants, strict=True):
        model = forest(n_jobs=n_jobs).fit(variant, y)
        assert contents(model) == contents(reference)
        assert np.array_equal(model.predict_proba(variant), reference.predict_proba(X))


@pytest.mark.parametrize(
    "labels", [["b", "a", "c"], [5, 1, 2], [2.0, 1.0, -1.0], [True, False, True]], ids=str
)
def test_labels_of_any_kind(labels):
    X, codes = blobs()
    y = np.array(labels)[codes]
    for given in (y, y.tolist(), pd.Series(y), pd.Series(y, dtype="category")):
        model = forest().fit(X, given)
        assert model.classes_.tolist() == sorted(set(labels))
        assert model.predict(X).dtype == y.dtype
        assert model.score(X, y) > 0.98


@pytest.mark.parametrize("y", [["a", None, "b"], ["a", np.nan, "b"], [1, np.nan, 2]], ids=str)
def test_a_missing_label_is_refused(y):
    with pytest.raises(ValueError, match="no label"):
        forest().fit(np.eye(3), y)


def test_a_continuous_target_names_the_option():
    X, y = curve()
    for target in (y, np.rint(y * 1000 + 50_000).astype(int)):
        with pytest.raises(ValueError, match='task="regression"'):
            forest().fit(X, target)


def test_frames_with_text_and_missing_values_match_by_name():
    (X, y), (new, truth) = patients(), patients(seed=1)
    model = forest(30).fit(X, y)
    assert model.score(new, truth) > 0.97
    shuffled = (
        new[["smoker", "dose", "ward", "age"]].rename(columns={"age": " AGE"}).assign(extra=1)
    )
    assert np.array_equal(model.predict_proba(shuffled), model.predict_proba(new))
    assert np.array_equal(model.predict_proba(new.to_numpy()), model.predict_proba(new))
    assert np.array_equal(model.predict_proba(new.convert_dtypes()), model.predict_proba(new))
    numbers = forest().fit(X[["age", "dose"]], y)
    nullable = new[["age", "dose"]].convert_dtypes()
    assert np.array_equal(numbers.predict_proba(nullable), numbers.predict_proba(new))
    unseen, absent = (new.assign(ward=new.ward.mask(new.age < 40, to)) for to in ("attic", None))
    assert np.array_equal(model.predict_proba(unseen), model.predict_proba(absent))
    with pytest.raises(ValueError, match="'dose' is missing"):
        model.predict(new.drop(columns="dose"))
    with pytest.raises(ValueError, match="'age' holds a value that is no number"):
        model.predict(new.assign(age="old"))


@pytest.mark.parametrize("prepare", [pd.DataFrame.copy, pd.DataFrame.convert_dtypes])
def test_a_row_gets_the_same_answer_alone_as_among_many(prepare):
    X, y = patients(80)
    X["ward"] = X.ward.map({"east": "nan", "north": "None", "south": 1.0, "west": None})
    X = prepare(X.assign(code=pd.Categorical(X.age // 30 * 1.0)))
    model = forest().fit(X, y)
    alone = np.vstack([model.predict_proba(X[at : at + 1]) for at in range(80)])
    assert np.array_equal(alone, model.predict_proba(X))


def test_many_rows_are_predicted_in_blocks_with_the_same_result():
    X, y = patients(700)
    for model in (forest(n_jobs=2).fit(X, y), RandomForestRegressor(3).fit(X, X.age)):
        many = X.iloc[np.arange(70_000) % 700, ::-1]
        assert np.array_equal(model.predict(many), np.tile(model.predict(X), 100))


def test_a_bad_value_is_refused_on_any_thread():
    X, y = patients(700)
    many = X.iloc[np.arange(70_000) % 700].astype({"age": object})
    many.iloc[-1, 0] = "old"
    with pytest.raises(ValueError, match="'age' holds a value that is no number"):
        forest(n_jobs=2).fit(X, y).predict_proba(many)


def test_dates_are_ordered():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=100)})
    model = forest().fit(days, np.arange(100) >= 50)
    assert model.predict(pd.DataFrame({"day": ["2019-05-05", "2031-01-01"]})).tolist() == [0, 1]


@pytest.mark.parametrize(
    "values",
    [
        [1, 1 + 1e-12],
        [1, np.nextafter(1, 2)],
        [1e300, 2e300],
        [-np.inf, 0],
        [0, np.inf],
        [0, 1e-60],
    ],
    ids=str,
)
def test_values_beyond_single_precision_are_told_apart(values):
    X, y = np.tile(values, 20)[:, None], np.tile([0, 1], 20)
    assert forest().fit(X, y).score(X, y) == 1


def test_more_than_255_classes_and_categories():
    codes = np.arange(600).repeat(4)
    X = pd.DataFrame({"code": [f"c{code}" for code in codes]})
    assert forest(3, bootstrap=False).fit(X, codes % 2).score(X, codes % 2) == 1
    assert forest(3, bootstrap=False).fit(codes[:, None], codes).score(codes[:, None], codes) == 1


def test_voting_follows_its_definition():
    X, y = blobs()
    model = forest(9, voting="wv", min_samples_leaf=8).fit(X, y)
    whole = model.forest_
    each = [type(whole)(whole.schema, whole.trees.take([at])).outputs(X) for at in range(9)]
    votes = np.eye(3)[np.argmax(each, axis=2)]
    weighted = (votes * whole.trees.vote_weights.dense(3)[:, None]).sum(axis=0)
    expected = {"wv": weighted / weighted.sum(1, keepdims=True), "sv": votes.mean(0)}
    for voting, shares in (expected | {"soft": np.mean(each, axis=0)}).items():
        assert np.allclose(model.set_params(voting=voting).predict_proba(X), shares, atol=1e-5)
        assert np.array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))
    with pytest.raises(ValueError, match="fit again"):
        forest().fit(X, y).set_params(voting="wv").predict(X)


def test_a_class_of_one_row_survives_the_hold_out():
    X, y = blobs()
    X[0], y[0] = 50, 7
    assert forest(voting="wv", bootstrap=False).fit(X, y).predict(X[:1]) == [7]


@pytest.mark.parametrize(
    "kind", ["RandomForestClassifier", "ExtraTreesClassifier", "RandomForestRegressor"]
)
def test_converted_forests_predict_the_same_next_to_thresholds(kind):
    X, y = blobs(300)
    X[::7, 2] = np.nan
    theirs = getattr(ensemble, kind)(5, min_samples_leaf=2, random_state=0).fit(X, y * 3 + 1)
    ours, probes = from_sklearn(theirs), [X]
    for tree in (estimator.tree_ for estimator in theirs):
        splits = np.flatnonzero((tree.feature >= 0) & np.isfinite(tree.threshold))
        visitors = X[np.asarray(tree.decision_path(X.astype("f4")).argmax(axis=0))[0, splits]]
        for ulps in (-1, -0.5, -0.25, 0, 0.25, 0.5, 1):
            near = tree.threshold[splits] + ulps * np.spacing(tree.threshold[splits].astype("f4"))
            for value in (np.nextafter(near, -9e9), near, np.nextafter(near, 9e9)):
                probes.append(visitors.copy())
                probes[-1][np.arange(len(splits)), tree.feature[splits]] = value
    probes = np.vstack(probes)
    method = "predict" if "Regressor" in kind else "predict_proba"
    assert np.allclose(getattr(ours, method)(probes), getattr(theirs, method)(probes), atol=1e-6)
    assert np.allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)


def test_only_forests_convert():
    for other in (
        ensemble.AdaBoostClassifier(n_estimators=2),
        ensemble.BaggingClassifier(),
        forest(),
    ):
        with pytest.raises(ValueError, match="RandomForest or ExtraTrees"):
            from_sklearn(other.fit(*blobs()))
