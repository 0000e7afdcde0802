"""A site's table against a study: mismatches, the mapping that mends them, and training."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from study_files import SITES, clinic, draft, edit

from drf_flower import SitePolicy, Study, federate, load
from drf_flower.client import ForestClient
from drf_flower.site_data import conform, read_for_study
from drf_flower.strategies import ForestStrategy

MERGE = "--method", "rf_s_dts_wa", "--trees", 6


@pytest.fixture
def study(run):
    return draft(run, clinic(), *MERGE)


def read(table, study, mapping=None, **saving):
    table.to_csv("site.csv", index=False, **saving)
    Path("map.toml").write_text(mapping or "")
    return read_for_study("site.csv", study, "map.toml")


def faults(table, study, mapping=None):
    with pytest.raises(ValueError) as caught:
        read(table, study, mapping)
    return str(caught.value)


def pair(table):
    return table.drop(columns="ill"), table.ill


def foreign(table):
    changed = table.assign(
        chol=table.chol / 38.67,
        sex=table.sex + 1,
        ward=table.ward.str.upper() + "ERN",
        ill=table.ill.str[0],
    )
    return changed.rename(columns={"seen": "seen_on"})


def test_one_error_names_every_mismatch_and_its_lines_mend_them(study):
    table = clinic(1)
    message = faults(foreign(table), study)
    assert len(re.findall("^- ", message, re.M)) == 5
    first_mends = re.findall(r"^- .*\n    (.*)", message, re.M)
    X, y, notes = read(foreign(table), study, "\n".join(first_mends))
    clean_X, clean_y, _ = read(table, study)
    pd.testing.assert_frame_equal(X, clean_X)
    assert (y.tolist(), notes) == (clean_y.tolist(), [])


def test_wrong_kinds_are_named_together_and_mended(study):
    table = clinic(1).astype({"chol": object})
    table.loc[3, "chol"] = "pending"
    table = table.assign(sex=table.sex.map({0: "F", 1: "M"}), seen=table.seen.astype(str))
    table.loc[5, "seen"] = "soon"
    message = faults(table.drop(columns="ward"), study)
    assert all(word in message for word in ("'ward'", "'seen'", 'missing.chol = ["pending"]'))
    assert "recode.sex" in message and 'missing.seen = ["soon"]' in message
    mapping = """
        missing = { chol = ["pending"], seen = ["soon"] }
        recode.sex = { F = 0, M = 1 }
        constant.ward = "west"
    """
    X, _, _ = read(table.drop(columns="ward"), study, mapping)
    assert X.sex.tolist() == clinic(1).sex.tolist() and X.chol.isna().sum() == 1
    assert set(X.ward) == {"west"}


@pytest.mark.parametrize("n_women", [1, 6, 100])
def test_codes_one_and_two_are_caught_however_few_the_twos(study, n_women):
    message = faults(clinic(1).assign(sex=1 + (np.arange(200) < n_women)), study)
    assert "recode.sex = { 2 = 0 }" in message


def test_codes_that_are_off_by_one_are_caught_however_rare_the_first(run):
    pain = np.where(np.arange(200) < 2, 0, 1 + np.arange(200) % 3)
    study = draft(run, clinic().assign(pain=1 + np.arange(200) % 4))
    assert "{ 0 = 1, 1 = 2, 2 = 3, 3 = 4 }" in faults(clinic().assign(pain=pain), study)


def test_strays_are_noted(study):
    table = clinic(1)
    table.loc[0, ["chol", "sex", "ward"]] = 2000, 9, "roof"
    table.loc[1, "ill"], table.loc[2, "ill"] = "perhaps", None
    X, y, notes = read(table, study)
    assert X.chol[0] == 2000 and X.loc[0, ["sex", "ward"]].isna().all()
    assert len(y) == 198 and set(y) == {"no", "yes"}
    assert all(word in " ".join(notes) for word in ("'chol'", "'sex'", "roof", "perhaps"))
    table.loc[:5, "ill"] = "perhaps"
    assert 'has "perhaps" in 6 rows' in faults(table, study)


def test_a_marker_is_suggested_for_a_column_of_zeros(study):
    assert "missing.chol = [0]" in faults(clinic(1).assign(chol=0), study)
    assert read(clinic(1).assign(chol=0), study, "missing.chol = [0]")[0].chol.isna().all()


def test_other_columns_and_the_way_of_saving_do_not_matter(study):
    table = clinic(1).assign(chol=lambda rows: rows.chol + 0.5)
    odd = pd.DataFrame({"x": [*range(199), "oops"], "y": "01/02/2020"}).set_axis(["x", "x"], axis=1)
    saved = pd.concat([odd, table.rename(columns=str.upper)], axis=1)
    X, _, _ = read(saved, study, 'encoding = "utf-16"', sep=";", decimal=",", encoding="utf-16")
    pd.testing.assert_frame_equal(X, read(table, study)[0])
    table.to_parquet("site.parquet")
    pd.testing.assert_frame_equal(X, read_for_study("site.parquet", study)[0])
    pd.testing.assert_frame_equal(X, conform(*pair(table), study, "it")[0])


def test_text_in_a_dataframe_follows_the_rules_for_files(study, caplog):
    table = clinic(1).astype(str)
    table.loc[:30, ["chol", "sex", "ward", "seen"]] = "?"
    pd.testing.assert_frame_equal(conform(*pair(table), study, "it")[0], read(table, study)[0])
    assert not caplog.records


@pytest.mark.parametrize(
    ("cell", "saved_as", "number"), [("1.250", 'decimal = ","', 1250), ("240,5", "", 240.5)]
)
def test_numbers_beside_a_recoded_word_keep_their_decimal_mark(study, cell, saved_as, number):
    table = clinic(1).assign(chol=["<100", cell, "", *["200"] * 197])
    X, _, _ = read(table, study, f'{saved_as}\nrecode.chol = {{ "<100" = 99.5 }}', sep=";")
    np.testing.assert_array_equal(X.chol[:4], [99.5, number, np.nan, 200])


@pytest.mark.parametrize(("order", "day"), [("dmy", "2024-02-01"), ("mdy", "2024-01-02")])
def test_dates_beside_a_recoded_word_keep_their_order(study, order, day):
    table = clinic(1).assign(seen=["before", *["01/02/2024"] * 199])
    X, _, _ = read(table, study, f'dates = "{order}"\nrecode.seen = {{ before = "2024-01-01" }}')
    assert X.seen[:2].tolist() == [pd.Timestamp("2024-01-01"), pd.Timestamp(day)]


@pytest.mark.parametrize("label", ["M", "Group 2"])
def test_a_value_label_that_is_not_recoded_is_not_taken_by_its_code(study, label):
    pyreadstat.write_sav(clinic(1), "site.sav", variable_value_labels={"sex": {0: label, 1: "F"}})
    Path("map.toml").write_text("recode.sex = { F = 0 }")
    with pytest.raises(ValueError, match=f'should hold numbers, but has "{label}"'):
        read_for_study("site.sav", study, "map.toml")


def test_a_mapping_names_the_sheet(study):
    with pd.ExcelWriter("site.xlsx") as book:
        clinic(2).to_excel(book, sheet_name="old", index=False)
        clinic(1).to_excel(book, sheet_name="new", index=False)
    Path("map.toml").write_text('sheet = "new"')
    assert read_for_study("site.xlsx", study, "map.toml")[0].chol.tolist() == list(clinic(1).chol)


def test_renaming_can_swap_columns(study):
    table = clinic(1).rename(columns={"chol": "sex", "sex": "chol"})
    X, _, _ = read(table, study, 'rename = { chol = "sex", sex = "chol" }')
    assert X.chol.tolist() == clinic(1).chol.tolist()


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("scael.chol = 2", "unknown key 'scael': did you mean 'scale'"),
        ("scale.chl = 2", "did you mean 'chol'"),
        ("scale.ward = 2", "no number"),
        ("scale.chol = 0", "cannot be 0"),
        ('rename = { a = "sex", b = "sex" }', "'sex' occurs 2 times"),
        ('rename.gender = "sex"', "no column 'gender'"),
        ('constant.ward = "roof"', '"roof"'),
    ],
)
def test_a_bad_mapping_names_its_fault(study, mapping, message):
    assert message in faults(clinic(1), study, mapping)


def test_labels_are_mapped_once(run):
    table = clinic().replace({"no": "1", "yes": "2"})
    study = draft(run, table, "--label", "1=0", "--label", "2=1")
    X, y, _ = read(table, study)
    assert y.tolist() == (clinic().ill == "yes").astype(int).tolist()
    assert conform(X, y, study, "it")[1].tolist() == y.tolist()
    assert conform(*pair(table), study, "it")[1].tolist() == y.tolist()
    assert "recode.ill = { 0 = " in faults(table.assign(ill=y), study)


def test_a_numeric_target_in_other_units_is_caught(run):
    study = draft(run, clinic(), "--task", "regression", target="chol")
    assert "scale.chol" in faults(clinic(1).assign(chol=lambda rows: rows.chol / 38.67), study)
    assert read(clinic(1), study)[1].tolist() == clinic(1).chol.tolist()


def test_federate_takes_a_study(study):
    sites = {name: pair(clinic(seed).assign(note="x")) for seed, name in enumerate("xyz")}
    model = federate(sites, study=study)
    assert model.forest_.schema == study.schema and model.score(*pair(clinic(9))) > 0.85
    assert set(model.evaluations_) == set("xyz")
    assert len(federate(sites, "all", study=study, n_estimators=2).forest_.trees) == 6
    with pytest.raises(ValueError, match="the study settles task"):
        federate(sites, study=study, task="regression")
    with pytest.raises(ValueError, match=r"(?s)Site 0 does not.*'chol'.*Site 2 does not.*'seen'"):
        federate([pair(foreign(clinic())), sites["x"], pair(foreign(clinic()))], study=study)


def test_a_strategy_takes_the_study_setting_as_federate_does():
    assert ForestStrategy(study=None, n_estimators=7).study.n_trees == 7
    with pytest.raises(ValueError, match="study must be a Study"):
        ForestStrategy(study="study.toml")


def test_sites_in_a_study_are_guarded_unless_it_accepts_few(run):
    sites = [pair(clinic(seed)) for seed in (1, 2)]
    with pytest.raises(ValueError, match="at least 3 sites"):
        federate(sites, study=draft(run, clinic(), "--trees", 4))
    edit(Path("study.toml"), "uneven_sites = false", "uneven_sites = true")
    assert federate(sites, study=Study.load("study.toml")).forest_.federation.method == "joint"


def test_a_client_shows_cells_only_to_its_operator(run):
    for name in "abc":
        run("key", name)
    study, policy = draft(run, clinic(), *MERGE, *SITES), SitePolicy(folder="state")
    ForestClient(*pair(clinic(1)), study=study, key="a.key", policy=policy)
    with pytest.raises(ValueError, match='"chol", "sex", "ward"') as caught:
        ForestClient(*pair(foreign(clinic(1))), study=study, key="a.key", policy=policy)
    assert "EAST" not in str(caught.value) and "EAST" in caught.value.__notes__[0]


@pytest.mark.parametrize("absent", [["chol"], ["ward", "seen"]])
def test_an_optional_column_may_be_absent(run, study, absent):
    path = Path("study.toml")
    text = path.read_text()
    for name in absent:
        text = re.sub(rf'(?s)(name = "{name}".*?optional = )false', r"\1true", text, count=1)
    path.write_text(text)
    study, lacking = Study.load(path), clinic(1).drop(columns=absent)
    X, _, notes = read(lacking, study)
    assert X[absent].isna().all(axis=None) and absent[0] in notes[0]
    sites = [pair(clinic()), pair(lacking), pair(clinic(2))]
    federate(sites, "all", schema=study.schema, n_estimators=2, policy=SitePolicy.guarded())
    federate(sites, study=study).save("model.drf")
    model = load("model.drf")
    expected = model.predict_proba(clinic(1).assign(**dict.fromkeys(absent, np.nan)))
    assert (model.predict_proba(lacking) == expected).all()
    output = run("predict", "model.drf", "site.csv")
    assert [float(line.split(",")[2]) for line in output.out.split()[1:]] == list(expected[:, 1])
    assert absent[0] in output.err
    with pytest.raises(ValueError, match="'sex' is missing"):
        model.predict(lacking.drop(columns="sex"))


def test_evaluate_refuses_a_group_that_the_study_lacks(run, study):
    federate([pair(clinic(seed)) for seed in range(2)], study=study).save("model.drf")
    command = "evaluate", "model.drf", "sample.csv", "--study", "study.toml", "--out", "out"
    assert "--group does not go with --study" in run(*command, "--group", "ward", code=1).err
    run(*command)
    assert json.loads(Path("out/results.json").read_text())["fingerprint"] == study.fingerprint


def test_check_and_simulate_take_a_study(run, study):
    clinic(1).to_csv("a.csv", index=False)
    clinic(2).assign(sex=clinic(2).sex + 1).to_csv("b.csv", index=False)
    Path("b.toml").write_text("recode.sex = { 1 = 0, 2 = 1 }")
    check = "check", "b.csv", "--study", "study.toml"
    assert "\n    recode.sex = { 1 = 0, 2 = 1 }" in run(*check, code=1).err
    assert study.fingerprint in run(*check, "--mapping", "b.toml").out
    assert "set in the study" in run(*check, "--label", "a=b", code=1).err
    simulate = "simulate", "a.csv", "b.csv", "--study", "study.toml", "--out", "out"
    assert "--mapping b=FILE" in run(*simulate, code=1).err
    output = run(*simulate, "--mapping", "b=b.toml", "--method", "joint")
    assert "fewer than 3 sites" in output.err
    assert load("out/model.drf").forest_.schema == study.schema
    assert "'sex' outside the model's range" in run("predict", "out/model.drf", "b.csv").err


@pytest.mark.parametrize("column", ["ward", "town"])
def test_simulate_divides_one_file_by_any_column(run, study, column):
    table = clinic(1, 400).assign(town=np.arange(400) % 8 // 3 * (np.arange(400) % 2))
    table.to_csv("all.csv", index=False)
    options = "--study", "study.toml", "--site-column", column, "--method", "refit"
    output = run("simulate", "all.csv", *options, "--out", "out")
    assert ("over half the rows" in output.err) == (column == "town")
    assert len(json.loads(Path("out/results.json").read_text())["sites"]) == 3


def test_one_hospitals_draft_serves_all_four(run, real_data):
    files = sorted((real_data / "heart").glob("*.csv"))
    labels = "--label", "0=absent", "--label", "1,2,3,4=present"
    options = "--target", "num", *labels, "--missing", "chol=0", "--trees", 20
    run("study", real_data / "heart" / "cleveland.csv", *options, "--out", "study.toml")
    study = Study.load("study.toml")
    assert sum(len(read_for_study(path, study)[1]) for path in files) == 920
    run("simulate", *files, "--study", "study.toml", "--out", "out")
    assert json.loads(Path("out/results.json").read_text())["methods"]["joint"]["auc"] > 0.8
