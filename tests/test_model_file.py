import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tables import contents, curve, deal, patients

from drf_flower import RandomForestClassifier, RandomForestRegressor, Schema, federate, load
from drf_flower.forest import storage
from drf_flower.forest.estimators import as_estimator
from drf_flower.forest.model import Forest
from drf_flower.packet import Packet, pack, unpack
from drf_flower.table.reading import Reading

X, y = patients()


@pytest.fixture(scope="module")
def model():
    return RandomForestClassifier(4, min_samples_leaf=3, voting="wv", random_state=0).fit(X, y)


def test_every_kind_of_model_survives_saving(model, tmp_path):
    refitted = federate(deal(X, y, 3), "refit", n_estimators=3)
    for own, rows in (
        (model, X),
        (refitted, X),
        (RandomForestRegressor(3).fit(*curve()), curve()[0]),
    ):
        own.save(tmp_path / "new folder" / "model.drf")
        loaded = load(tmp_path / "new folder" / "model.drf")
        assert type(loaded) is type(own)
        assert contents(loaded) == contents(own)
        assert loaded.forest_.federation == own.forest_.federation
        assert np.array_equal(loaded.predict(rows), own.predict(rows))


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
