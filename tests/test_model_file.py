import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sklearn import clone, ensemble
from tables import blobs, contents, curve, deal, patients

from drf_flower import (
    RandomForestClassifier,
    RandomForestRegressor,
    Schema,
    federate,
    from_sklearn,
    load,
)
from drf_flower.forest import storage
from drf_flower.forest.estimators import as_estimator
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.packet import Packet, pack, unpack
from drf_flower.table.reading import Reading

X, y = patients()


@pytest.fixture(scope="module")
def model():
    return RandomForestClassifier(4, min_samples_leaf=3, voting="wv", random_state=0).fit(X, y)


def test_every_kind_of_model_survives_saving(model, tmp_path):
    refitted = federate(deal(X, y, 3), "refit", n_estimators=3)
    for fitted, rows in (
        (model, X),
        (refitted, X),
        (RandomForestRegressor(3).fit(*curve()), curve()[0]),
    ):
        fitted.save(tmp_path / "new folder" / "model.drf")
        loaded = load(tmp_path / "new folder" / "model.drf")
        assert type(loaded) is type(fitted)
        assert contents(loaded) == contents(fitted)
        assert loaded.forest_.federation == fitted.forest_.federation
        assert np.array_equal(loaded.predict(rows), fitted.predict(rows))


def test_a_file_of_version_1_reports_the_default_settings():
    stored = load(Path(__file__).parent / "stored" / "models" / "model-v1.drf")
    assert stored.forest_.grown_with is None
    assert tree_settings(stored) == tree_settings(RandomForestClassifier())


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.drf")
    return load(tmp_path / "model.drf")


def tree_settings(model):
    """With their types, since a min_samples_leaf of 1 is not one of 1.0."""
    given = TreeSettings.of_estimator(model).parameters()
    return {name: (value, type(value)) for name, value in given.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"criterion": np.str_("entropy"), "max_depth": np.int8(3), "max_features": None},
        {"max_features": 1, "min_samples_leaf": 1.0, "bootstrap": np.False_},
        {"max_features": 1.0, "min_samples_split": np.float32(0.25), "max_samples": 2.0},
        {"class_weight": "balanced_subsample", "max_samples": 90, "voting": "sv"},
        {"class_weight": {np.str_("low"): np.float32(0.5), "mid": np.int64(3)}},
    ],
    ids=str,
)
def test_a_loaded_model_has_the_settings_that_grow_it_again(settings, tmp_path):
    fitted = RandomForestClassifier(3, random_state=7, **settings).fit(X, y)
    loaded = reloaded(fitted, tmp_path)
    assert tree_settings(loaded) == tree_settings(fitted)
    assert loaded.random_state is None
    assert contents(clone(loaded).set_params(random_state=7).fit(X, y)) == contents(fitted)


@pytest.mark.parametrize("labels", [[4, 7], [0.0, 1.0], [False, True], ["1", "2"]], ids=str)
def test_class_weights_keep_their_labels(labels, tmp_path):
    rows, codes = blobs(n_classes=2)
    labels = np.array(labels)
    weights = dict(zip(labels, np.array([1, 5]), strict=True))
    theirs = ensemble.RandomForestClassifier(2, class_weight=weights)
    ours = RandomForestClassifier(2, class_weight=weights).fit(rows, labels[codes])
    converted = [] if labels.dtype.kind == "U" else [from_sklearn(theirs.fit(rows, labels[codes]))]
    for fitted in (ours, *converted):
        kept = reloaded(fitted, tmp_path).class_weight
        assert kept == weights
        assert list(map(type, kept)) == list(map(type, labels.tolist()))


def test_the_file_records_the_fit_and_not_later_changes(tmp_path):
    fitted = RandomForestRegressor(2, max_depth=2).fit(*curve()).set_params(max_depth=9)
    assert reloaded(fitted, tmp_path).max_depth == 2


def test_a_converted_forest_reports_even_a_criterion_that_we_cannot_grow(tmp_path):
    rows, targets = curve(60)
    theirs = ensemble.ExtraTreesRegressor(2, criterion="absolute_error", max_depth=np.int64(3))
    loaded = reloaded(from_sklearn(theirs.fit(rows, targets)), tmp_path)
    assert tree_settings(loaded) == tree_settings(theirs)
    assert np.allclose(loaded.predict(rows), theirs.predict(rows))
    with pytest.raises(ValueError, match="criterion 'absolute_error'"):
        clone(loaded).fit(rows, targets)


@pytest.mark.parametrize("odd", [{None: 1}, {"absent": np.inf}, {(1, 2): 1}, {...: 1}], ids=str)
def test_settings_that_no_file_can_hold_do_not_cost_the_model(odd, tmp_path):
    rows, codes = blobs(n_classes=2)
    weights = {0: 1, 1: 2} | odd
    theirs = ensemble.RandomForestClassifier(2).fit(rows, codes).set_params(class_weight=weights)
    ours = RandomForestClassifier(2, class_weight=weights).fit(rows, codes)
    for fitted in (ours, from_sklearn(theirs)):
        assert np.array_equal(reloaded(fitted, tmp_path).predict(rows), fitted.predict(rows))


def with_grown_with(model, grown_with, path):
    header, arrays = pack(model.forest_)
    header = json.dumps(json.loads(header) | {"grown_with": grown_with}).encode()
    path.write_bytes(storage.file_bytes(Packet(header, arrays)))
    return path


@pytest.mark.parametrize(
    "nonsense", [7, {"max_depth": "deep"}, {"class_weight": [[1]]}, {"save": 1}], ids=str
)
def test_settings_of_the_wrong_type_are_damage(model, nonsense, tmp_path):
    with pytest.raises(ValueError, match=r"damaged.*grown_with"):
        load(with_grown_with(model, nonsense, tmp_path / "model.drf"))


@pytest.mark.parametrize(
    "nonsense", [{"max_depth": -5}, {"criterion": "?"}, {"class_weight": "?"}], ids=str
)
def test_settings_out_of_range_change_no_prediction_and_grow_nothing(model, nonsense, tmp_path):
    loaded = load(with_grown_with(model, nonsense, tmp_path / "model.drf"))
    assert np.array_equal(loaded.predict_proba(X), model.predict_proba(X))
    with pytest.raises(ValueError, match=next(iter(nonsense))):
        loaded.fit(X, y)


def test_a_failed_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    path = tmp_path / "models" / "model.drf"
    model.save(path)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        RandomForestClassifier(1).fit(X, y).save(path)
    assert contents(load(path)) == contents(model)
    assert list(path.parent.iterdir()) == [path]


def test_a_newer_file_says_so(model, tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(storage, "VERSION", 3)
        model.save(tmp_path / "model.drf")
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        load(tmp_path / "model.drf")


def test_a_damaged_file_is_refused(model, tmp_path):
    path = tmp_path / "model.drf"
    model.save(path)
    whole = path.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(0, len(whole), 41)
    )
    for damaged in (b"", b"\x80\x04pickle", whole[:-1], whole[:50], whole + b"0", *flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"damaged|format version"):
            load(path)


def test_a_crafted_file_with_a_right_checksum_is_still_validated(model, tmp_path):
    trees = replace(model.forest_.trees, cut_features=model.forest_.trees.cut_features + 4)
    storage.save_forest(replace(model.forest_, trees=trees), tmp_path / "model.drf")
    with pytest.raises(ValueError, match="unknown feature"):
        load(tmp_path / "model.drf")


@given(data=st.data())
def test_any_changed_array_is_refused_or_predicts_probabilities(model, data):
    header, arrays = pack(model.forest_)
    arrays = [array.copy() for array in arrays]
    array = data.draw(st.sampled_from(arrays))
    limits = np.iinfo(array.dtype) if array.dtype.kind == "i" else None
    values = st.integers(limits.min, limits.max) if limits else st.floats(width=32)
    array[data.draw(st.integers(0, len(array) - 1))] = data.draw(values)
    try:
        forest = unpack(Packet(header, arrays), Forest)
        forest.check()
    except ValueError:
        return
    assert np.allclose(forest.outputs(np.random.default_rng(0).normal(size=(50, 4))).sum(axis=1), 1)


def test_a_model_applies_the_missing_markers_that_it_was_trained_with(model):
    schema = replace(model.forest_.schema, reading=Reading(missing={"DOSE": ("-99", "n/a")}))
    marked = as_estimator(replace(model.forest_, schema=schema))
    assert np.array_equal(marked.predict_proba(X.fillna({"dose": -99})), model.predict_proba(X))


def test_a_schema_is_a_file_that_people_can_edit(tmp_path):
    schema, path = Schema.infer(X, y), tmp_path / "schema.json"
    schema.save(path)
    assert Schema.load(path) == schema
    assert schema.columns[0].bounds == (20, 89)
    path.write_text(path.read_text().replace("89.0", "10"))
    with pytest.raises(ValueError, match="bounds of column 'age'"):
        Schema.load(path)
