"""The study file: its draft, its errors and its fingerprint."""

import dataclasses
import socket
import ssl
import threading
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from study_files import SITES, clinic, draft, edit

from drf_flower import Study
from drf_flower.certificates import tls_key_path
from drf_flower.cli.drafting import widened
from drf_flower.forest.tree_settings import CONSTRAINTS, TreeSettings
from drf_flower.site_data import read_for_study
from drf_flower.study_file import MethodEntry
from drf_flower.toml_file import spell, spell_key

STORED = Path(__file__).parent / "stored" / "study-v1.toml"
STORED_FINGERPRINT = "TDUE-DZKR-RC32-Q3SQ-K3R7-ZHEG"


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "study.toml").write_bytes(STORED.read_bytes())
    return tmp_path / "study.toml"


def test_a_stored_study_opens_with_its_fingerprint():
    study = Study.load(STORED)
    assert study.fingerprint == STORED_FINGERPRINT
    assert (study.methods, study.seed, study.n_estimators) == (("rf_s_dts_wa",), 7, 20)
    assert (study.group, study.leaf_floor, study.evaluate) == ("patient", 6, True)
    assert (study.reading.target, study.positive) == ("ill", "yes")
    assert study.reading.labels == {"0": "no", "1": "yes", "2": "yes"}
    assert study.method_settings == {"n_total_trees": 30}
    assert list(study.consortium.sites) == ["a", "b", "c"]
    chol, sex, ward, seen = study.schema.columns
    assert (chol.unit, chol.bounds, sex.coded, ward.optional) == ("mg/dl", (70, 600.5), True, True)
    assert seen.bounds == (18262, 20088)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("version = 1", "\ufeff# a remark\nversion   =   1"),
        ("\n", "\r\n"),
        ('name = "chol"\nkind = "number"', "kind = 'number'\nname = 'chol'"),
        ("range = [0, 1]", "range = [-0.0, 1.0]\noptional = false"),
        ("missing = [0, 999]", 'missing = ["999", 0]'),
        ("seed = 7", 'seed = 7\ncriterion = "gini"\nbootstrap = true\nhonest_sites = 1'),
        ('"\nb = ', ' ann@hospital"\nb = '),
        ("\n-----END", "\n\n   -----END"),
    ],
)
def test_layout_and_defaults_leave_the_fingerprint(stored, old, new):
    assert Study.load(edit(stored, old, new)).fingerprint == STORED_FINGERPRINT


def test_every_value_changes_the_fingerprint(stored):
    changes = {
        '"patient"': '"person"',
        "[-9]": "[-8]",
        '"hold-out"': '"none"',
        "leaf_floor = 6": "leaf_floor = 5",
        "sites = false": "sites = true",
        '"ill"': '"sick"',
        '["no", "yes"]': '["no", "yes", "maybe"]',
        'positive = "yes"': 'positive = "no"',
        '2 = "yes"': '2 = "no"',
        '["unknown"]': '["lost"]',
        '"rf_s_dts_wa"': '"rf_s_dts_a"',
        "seed = 7": "seed = 8",
        "trees = 20": "trees = 21",
        "max_depth = 9": "max_depth = 8",
        "max_features = 1": "max_features = 1.0",
        "yes = 2": "yes = 3",
        "n_total_trees = 30": "n_total_trees = 31",
        '"chol"': '"ldl"',
        '"mg/dl"': '"mmol/l"',
        "600.5": "600",
        "[0, 999]": "[0]",
        "text_is_missing = true": "",
        '"code"': '"number"',
        '"west"': '"north"',
        "optional = true": "",
        "2024-12-31": "2024-12-30",
        "\na = ": "\nd = ",
        ":8443": ":8444",
    }
    prints = {STORED_FINGERPRINT}
    for old, new in changes.items():
        stored.write_bytes(STORED.read_bytes())
        prints.add(Study.load(edit(stored, old, new)).fingerprint)
    assert len(prints) == len(changes) + 1


def test_only_what_is_agreed_changes_the_digest_in_python():
    study = Study.load(STORED)
    agreed = [
        {"seed": 1},
        {"methods": ("all",)},
        {"voting": "sv"},
        {"tree": replace(study.tree, max_features=None)},
        {"schema": replace(study.schema, named=False)},
        {"schema": replace(study.schema, reading=None)},
        {"schema": replace(study.schema, columns=study.schema.columns[::-1])},
        {"consortium": replace(study.consortium, certificate="another")},
    ]
    digests = {dataclasses.replace(study, **change).digest for change in [{}, *agreed]}
    assert len(digests) == len(agreed) + 1
    assert dataclasses.replace(study, n_jobs=3, files=(STORED,)).digest == study.digest
    assert study.with_settings({}).digest == study.digest


def test_the_file_has_a_key_for_every_tree_setting():
    assert set(TreeSettings.__struct_fields__) - set(CONSTRAINTS) <= set(
        MethodEntry.__struct_fields__
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2\nnovelty = 1", "version 2, from a newer release"),
        ("version = 1", "", "version"),
        ("leaf_floor", "leaf_flor", "unknown key 'leaf_flor': did you mean 'leaf_floor'"),
        ("max_depth", "max_dept", r"'max_dept' in \[method\]: did you mean 'max_depth'"),
        ("optional", "optinal", r"'optinal' in \[columns\] number 3: did you mean 'optional'"),
        ("seed = 7", "seed = 7\nseed = 8", "given twice"),
        ("seed = 7", 'seed = "x"', r"method\.seed"),
        ("trees = 20", "trees = 0", "trees must be"),
        ("trees = 20", "honest_sites = 4", "honest_sites must be"),
        ("trees = 20", "epsilon = 1", "no exact score"),
        ("leaf_floor = 6", "leaf_floor = 0", "leaf_floor must be"),
        ('"hold-out"', '"holdout"', "validation"),
        ("[70, 600.5]", "[600, 70]", "'chol' must be finite, the lower first"),
        ("[70, 600.5]", "[70, nan]", "'chol' must be finite"),
        ("2020-01-01", "5", "takes dates"),
        ("range = [0, 1]", "", "needs a range"),
        ('categories = ["east", "west"]', "", "needs categories"),
        ('name = "sex"', 'name = "CHOL"', "'chol' occurs 2 times"),
        ('name = "sex"', 'name = "ill"', "'ill' occurs 2 times"),
        ('positive = "yes"', 'positive = "ja"', "positive class 'ja'"),
        ('2 = "yes"', '2 = "ja"', "'ja', which is not among the classes"),
        ("\nb = ", "\nA = ", "site name 'a' occurs 2 times"),
        ('b = "ecdsa', 'b = "x', "key of site 'b'"),
        (":8443", "", "HOST:PORT"),
        ("MII", "MI", "certificate"),
        ("[-9]", "[" * 5000, "nested too deeply|not valid TOML"),
    ],
)
def test_a_bad_study_names_its_fault(stored, old, new, message):
    with pytest.raises(ValueError, match=f"study.toml is not a valid study: .*({message})"):
        Study.load(edit(stored, old, new))


def test_keys_must_be_ecdsa_and_distinct(stored):
    keys, forms = Study.load(stored).consortium.sites, serialization
    with pytest.raises(ValueError, match="'a' and 'b' have the same key"):
        Study.load(edit(stored, keys["b"], keys["a"]))
    other = ed25519.Ed25519PrivateKey.generate().public_key()
    line = other.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()
    with pytest.raises(ValueError, match="not an ECDSA key"):
        Study.load(edit(stored, keys["a"], line))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n_total_trees", "n_total_tree", "did you mean 'n_total_trees'"),
        ("n_total_trees = 30", 'n_total_trees = "many"', "n_total_trees"),
        ('"rf_s_dts_wa"', '"jiont"', "not 'jiont'"),
    ],
)
def test_fingerprint_checks_the_method(run, stored, old, new, message):
    assert run("fingerprint", stored).out == f"Fingerprint: {STORED_FINGERPRINT}\n"
    assert message in run("fingerprint", edit(stored, old, new), code=1).err


def test_keys_and_a_study_for_sites(run):
    clinic().to_csv("a.csv", index=False)
    for name in "abc":
        run("key", name)
    command = "study", "a.csv", "--target", "ill", *SITES, "--out", "study.toml"
    last_line = run(*command).out.splitlines()[-1]
    study, secret = Study.load("study.toml"), tls_key_path("study.toml")
    assert last_line == f"Fingerprint: {study.fingerprint}"
    assert (study.methods, study.evaluate, study.leaf_floor) == (("joint",), "out-of-bag", 5)
    assert study.consortium.sites["b"] == Path("b.key.pub").read_text().strip()
    assert "PRIVATE" not in Path("study.toml").read_text()
    assert secret.stat().st_mode & 0o777 == Path("a.key").stat().st_mode & 0o777 == 0o600

    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "never overwritten" in run(*command, code=1).err
    assert "never overwritten" in run("key", "a", code=1).err
    for site, message in [("d=a.key", "private key"), ("d=a.key.pub", "same key"), ("d", "NAME=")]:
        assert message in run(*command[:-1], "other.toml", "--site", site, code=1).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before

    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(secret)
    client = ssl.create_default_context(cadata=study.consortium.certificate)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    near, far = socket.socketpair()
    near.settimeout(10), far.settimeout(10)
    thread = threading.Thread(target=lambda: server.wrap_socket(far, server_side=True).close())
    thread.start()
    with client.wrap_socket(near, server_hostname="localhost") as connection:
        assert ("DNS", "localhost") in connection.getpeercert()["subjectAltName"]
        thread.join()


def test_options_enter_the_draft(run):
    study = draft(run, clinic(), "--epsilon", 2, "--honest-sites", 3, "--trees", 9, "--seed", 4)
    assert (study.methods, study.privacy.epsilon, study.evaluate) == (("private",), 2, False)
    assert (study.honest_sites, study.n_estimators, study.seed) == (3, 9, 4)


def test_a_marker_for_the_time_is_never_dropped_from_the_draft(run):
    days = np.where(np.arange(200) < 20, 9999, np.arange(200))
    clinic().drop(columns="ill").assign(days=days, died=days % 2).to_csv("s.csv", index=False)
    command = "study", "s.csv", "--time", "days", "--event", "died", "--out", "study.toml"
    assert "Give --missing 9999 for all" in run(*command, "--missing", "days=9999", code=1).err
    run(*command, "--missing", "9999")
    _, y, _ = read_for_study("s.csv", Study.load("study.toml"))
    assert (len(y), y.time.max()) == (180, 199)


def test_a_declared_class_enters_the_draft(run):
    table = clinic().replace({"no": "0", "yes": "1"})
    declared = "--class", 0, "--class", 1, "--class", 2
    assert draft(run, table, *declared).schema.classes == (0, 1, 2)


def test_counts_are_not_drafted_as_codes(run):
    first = np.arange(200) == 0
    table = clinic().assign(falls=3 * first, visits=np.where(first, 5, np.arange(200) % 5))
    assert [column.name for column in draft(run, table).schema.columns if column.coded] == ["sex"]


def test_the_draft_shows_no_single_row(run):
    table = clinic().assign(record=[f"R{at:05}" for at in range(200)])
    table.loc[0, ["chol", "ward", "ill", "sex"]] = 98765, "leprosy", "plague", 9
    table.loc[1, "seen"] = pd.Timestamp("1931-05-17")
    study = draft(run, table)
    text = Path("study.toml").read_text()
    assert not any(cell in text for cell in ("leprosy", "plague", "1931", "R000"))
    assert all(words in text for words in ("Some categories", "Some classes", '"record" is left'))
    bounds = {column.name: column.bounds for column in study.schema.columns}
    assert bounds["chol"][1] < 600 and bounds["sex"] == (0, 1)
    assert len(read_for_study("sample.csv", study)[1]) == 199  # it fits its own draft


def test_the_draft_counts_people_not_rows(run):
    table = clinic().assign(person=np.arange(200) // 8)
    table.loc[:7, ["chol", "ward", "ill"]] = 98765, "leprosy", "plague"
    study = draft(run, table, "--group", "person")
    assert study.schema.classes == ("no", "yes") and "person" not in study.schema.names
    assert study.schema.columns[0].bounds[1] < 600
    assert "leprosy" not in Path("study.toml").read_text()


@given(st.lists(st.floats(-1e12, 1e12).map(lambda end: round(end, 6)), min_size=2, max_size=2))
def test_a_widened_range_has_room_on_both_sides(ends):
    low, high = sorted(ends)
    wide_low, wide_high = widened(low, high)
    assert wide_low < low or wide_low == low == 0
    assert wide_high > high or wide_high == high == 0


@given(st.text(), st.text())
def test_text_stays_text(key, value):
    assert tomllib.loads(f"{spell_key(key)} = {spell([value])}") == {key: [value]}


def test_odd_names_survive_the_draft(run):
    name, ward = 'a "b"\n[sites]\\', '"""\n# x = 1'
    table = clinic().replace({"east": ward}).rename(columns={"ward": name})
    table[f"{name} id"] = np.arange(200)
    study = draft(run, table)
    assert ward in study.schema.columns[study.schema.names.index(name)].categories
    assert read_for_study("sample.csv", study)[0].notna().all(axis=None)
