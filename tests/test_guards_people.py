"""Floors that count people, and the screen for the columns that name them."""

import json

import numpy as np
import pandas as pd
import pytest
from tables import deal

from drf_flower import SitePolicy, federate
from drf_flower.evaluation.split import Split
from drf_flower.federation.site_table import SiteTable
from drf_flower.local import make_sites, run_locally
from drf_flower.study import Division, Study
from drf_flower.table.encoding import encode

rng = np.random.default_rng(0)
WHO = np.repeat(rng.choice(900_000, 100, replace=False) + 100_000, 10)
NAMES = np.repeat(["".join(rng.choice(list("abcdefgh"), 9)) for _ in range(100)], 10)
X = pd.DataFrame({"height": np.repeat(rng.normal(170, 9, 100), 10), "pulse": rng.normal(size=1000)})
y = np.repeat(rng.integers(2, size=100), 10)
GUARDED = SitePolicy(secret=b"s" * 32, folder=None, max_trees=10**6)


def table(group=None, **columns):
    return SiteTable("a", X.assign(**columns), y, GUARDED, group)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient_id", WHO),
        ("PatientID", np.arange(1000) // 200),
        ("mrn", [f"M{at // 250}" for at in range(1000)]),
        ("ssn", [f"123-{at // 10000}-{at % 10000:04}" for at in WHO]),
        ("patient_name", NAMES),
        ("contact", [f"{name}@example.org" for name in NAMES]),
        ("ref", [f"MRN{at}" for at in WHO]),
    ],
)
def test_an_identifier_is_left_out_however_often_it_repeats_and_names_people(name, cells):
    site = table(**{name: cells})
    assert (site.withheld, site.found_group) == ((name,), name)
    assert site.people.max() + 1 == len(set(cells))


def test_text_with_a_value_for_nearly_every_person_is_left_out():
    assert table("who", who=WHO, street=NAMES).withheld == ("street",)
    assert table(mrn=WHO, street=NAMES).withheld == ("mrn", "street")


def test_the_group_is_the_column_that_surely_tells_people_apart():
    assert table(id=np.arange(1000), patient_name=NAMES).found_group == "patient_name"
    assert table(mrn=np.arange(1000), patient_name=NAMES).found_group is None
    assert table(first_name=NAMES, shop_id=np.arange(1000) % 12).found_group is None


def test_small_sites_do_not_name_what_a_large_one_screens():
    sites = deal(X.assign(patient_name=NAMES), y, [range(820), range(820, 910), range(910, 1000)])
    model = federate(sites, "all", policy=GUARDED, n_estimators=2)
    assert model.feature_names_in_.tolist() == list(X)


def test_real_features_stay():
    columns = {
        "price": rng.choice(8 * 10**6, 1000, replace=False) + 10**6,
        "Air Quality Index": rng.integers(0, 400, 1000),
        "phone_minutes": rng.integers(0, 3000, 1000),
        "unix_time": 16 * 10**8 + np.arange(1000),
        "has_id": rng.integers(2, size=1000),
        "income": rng.choice([f"{at}0000-{at}9999" for at in range(1, 13)], 1000),
    }
    assert table(**columns).withheld == ()


def test_the_real_sets_raise_no_false_alarm(real_data):
    for path in sorted(real_data.glob("*.parquet")):
        rows = pd.read_parquet(path).iloc[:, :-1][:20_000]
        site = SiteTable("a", rows, np.zeros(len(rows)), GUARDED)
        assert (set(site.withheld) - {"id"}, site.found_group) == (set(), None), path.name


def test_no_record_number_reaches_the_model_file(tmp_path, caplog):
    rows = X.assign(patient_id=[f"MRN{at}" for at in WHO])
    federate(deal(rows, y, [range(500), range(500, 1000)]), "all", policy=GUARDED).save(
        tmp_path / "m"
    )
    assert b"MRN" not in (tmp_path / "m").read_bytes()
    assert "rows with the same 'patient_id' for one person's" in caplog.text


def test_floors_count_people():
    few = np.arange(1000) < 40  # four people
    rows, labels = X.assign(who=WHO, ward=np.where(few, "attic", "east")), np.where(few, 2, y)
    forest = federate([(rows, labels)], "all", policy=GUARDED, group="who", n_estimators=10).forest_
    assert (forest.schema.classes, forest.schema.columns[2].categories) == ((0, 1), ("east",))
    ((_, reached),) = forest.reached(encode(forest.schema, rows))
    assert pd.Series(np.tile(WHO, 10)).groupby(reached.ravel()).nunique().min() >= 5
    cuts = forest.trees.cut_thresholds[forest.trees.cut_features == 0]
    assert np.bincount(cuts.searchsorted(X.height[::10])).min() >= 5


@pytest.mark.parametrize("policy", [GUARDED, SitePolicy.open()])
def test_hold_outs_keep_a_person_together(policy):
    (site,) = make_sites([(X.assign(who=WHO), y)], policy, 1, "who")
    sent = run_locally([site], Study.of("rf_s_dts_wa", n_estimators=2, evaluate=True)).evaluations[
        "0"
    ]
    for held in (site._rows.test_rows, site._rows.ranking_rows):
        assert held.any()
        assert not set(WHO[held]) & set(WHO[~held])
    assert sent.federated.rows == (20 if policy.screens else site._rows.test_rows.sum())


def test_a_person_stays_together_after_a_run_that_did_not_evaluate():
    (site,) = make_sites([(X.assign(patient_id=WHO), y)], None, 1)
    for evaluate in (False, True):
        run_locally([site], Study.of("all", n_estimators=2, evaluate=evaluate, random_state=0))
    held = site._rows.test_rows
    assert held.any()
    assert not set(WHO[held]) & set(WHO[~held])


@pytest.mark.parametrize("partition", ["uniform", "dirichlet", None])
def test_a_rehearsals_split_keeps_a_person_together(partition):
    rows = X.assign(who=WHO), pd.Series(y)
    if partition:
        split = Split.of_partition(rows, Division(partition=partition), "classification", 0, "who")
    else:
        halves = {str(at): (rows[0][at::2], rows[1][at::2]) for at in range(2)}
        split = Split.of_sites(halves, "classification", 0, "who")
    people = [set(part.who) for part, _ in (split.all_train, split.validation, split.all_test)]
    assert sum(map(len, people)) == len(set().union(*people)) == 100


@pytest.mark.parametrize(("column", "options"), [("who", ["--group", "who"]), ("mrn", [])])
def test_the_commands_take_or_find_the_group(column, options, tmp_path, run):
    X.assign(**{column: WHO}, ill=y).to_csv("rows.csv", index=False)
    given = "rows.csv", "--target", "ill", *options
    assert f"same {column} count as one person, which makes 100" in run("check", *given).out
    run("simulate", *given, "--out", ".", "--method", "all", "--trees", "9", "--sites", "2")
    # The labels are coin flips, which a forest can only learn by meeting a person again.
    methods = json.loads((tmp_path / "results.json").read_text())["methods"]
    assert methods["pooled"]["accuracy"] < 0.75
