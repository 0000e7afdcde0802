import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from msgspec.structs import replace

from drf_flower import RandomForestClassifier, RandomForestRegressor, federate
from drf_flower.export import to_onnx
from drf_flower.forest.sparse import SparseRows
from drf_flower.table.encoding import encode
from drf_flower.table.reading import parse_reading


def run(forest, X):
    model = to_onnx(forest)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    if forest.schema.all_numbers:
        return session.run(None, {"X": np.asarray(X, float)})
    feed = {}
    for given, (_, cells) in zip(session.get_inputs(), X.items(), strict=True):
        if cells.dtype.kind == "M":
            cells = (cells - pd.Timestamp(0)) / pd.Timedelta(days=1)
        is_text = given.type == "tensor(string)"
        feed[given.name] = cells.fillna("").to_numpy(object) if is_text else cells.to_numpy(float)
    return session.run(None, feed)


def table(seed, towns=("Ås", "Bern", "Cork")):
    rng = np.random.default_rng(seed)
    steps = rng.integers(0, 40, (3, 400))
    X = pd.DataFrame(
        {
            "fine": 1e9 + steps[0] / 1000,  # all equal in single precision
            "prediction": rng.choice(towns, 400),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(steps[1] * 5, unit="h"),
        }
    )
    amount = steps.sum(axis=0) + 20.0 * (X["prediction"] == "Bern") + 30 * (steps[2] < 5)
    return X.mask(rng.random(X.shape) < 0.15), amount


@pytest.mark.parametrize("combiner", ["soft", "sv", "wv", "softmax", "mean"])
def test_onnxruntime_agrees_with_the_forest(combiner):
    X, amount = table(0)
    y = np.array(["low", "middle", "high"])[np.digitize(amount, [55, 80])]
    settings = {"n_estimators": 6, "random_state": 0, "min_samples_leaf": 2}
    if combiner == "mean":
        model = RandomForestRegressor(**settings).fit(X, amount)
    elif combiner == "softmax":
        model = federate([(X[:200], y[:200]), (X[200:], y[200:])], "refit", **settings)
    else:
        model = RandomForestClassifier(voting=combiner, **settings).fit(X, y)
    assert model.forest_.combiner == combiner
    fresh, _ = table(1, ("Ås", "Bern", "never seen"))
    found = run(model.forest_, fresh)
    if combiner == "mean":
        np.testing.assert_allclose(found[0], model.predict(fresh), rtol=1e-6)
    else:
        np.testing.assert_allclose(found[1], model.predict_proba(fresh), atol=1e-6)
        assert found[0].tolist() == model.predict(fresh).tolist()


@pytest.mark.parametrize("classes", [(3, 7), (False, True), (1.0, 2.0), (5,)])
def test_numbers_go_in_as_one_matrix_and_classes_keep_their_type(classes):
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = RandomForestClassifier(3, random_state=0).fit(X, np.resize(classes, 60))
    cuts = model.forest_.trees.cut_thresholds[:, None].repeat(3, axis=1)
    rows = np.vstack([X, cuts, np.nextafter(cuts, np.inf)])
    labels, shares = run(model.forest_, rows)
    np.testing.assert_allclose(shares, model.predict_proba(rows), atol=1e-6)
    assert labels.tolist() == model.predict(rows).tolist()
    assert labels.dtype.kind == model.classes_.dtype.kind
    described = {p.key: json.loads(p.value) for p in to_onnx(model.forest_).metadata_props}
    assert described == {"columns": ["x0", "x1", "x2"], "classes": list(classes)}


def test_missing_markers_of_training_are_in_the_graph():
    X, amount = table(0)
    forest = RandomForestRegressor(5, random_state=0).fit(X, amount).forest_
    reading = parse_reading(missing=["FINE=0", "-1,5", "seen=1900-01-01", "unknown"])
    forest = replace(forest, schema=replace(forest.schema, reading=reading))
    for marker in (0, -1.5):
        marked = X.fillna({"fine": marker, "seen": pd.Timestamp("1900-01-01")})
        expected = forest.outputs(encode(forest.schema, X))
        np.testing.assert_allclose(run(forest, marked)[0], expected, rtol=1e-6)


def test_forests_with_nothing_to_add():
    X = np.arange(20.0)[:, None]
    assert not run(RandomForestRegressor(2).fit(X, np.zeros(20)).forest_, X)[0].any()
    forest = RandomForestClassifier(2, voting="wv").fit(X, X[:, 0] > 9).forest_
    unweighted = replace(forest, trees=replace(forest.trees, vote_weights=SparseRows.empty(2)))
    assert (run(unweighted, X)[1] == 0.5).all()


def test_values_past_single_precision_are_refused():
    X = np.arange(20.0)[:, None]
    with pytest.raises(ValueError, match="overflow"):
        to_onnx(RandomForestRegressor(2).fit(X, X[:, 0] * 1e50).forest_)
