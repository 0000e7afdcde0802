"""One set of rules serves files and DataFrames, across sites and at prediction."""

import datetime
import io
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut, cross_val_score

from drf_flower import RandomForestClassifier, SitePolicy, federate
from drf_flower.cli.prediction import write_predictions
from drf_flower.evaluation.split import pool
from drf_flower.table import cells as cell_rules
from drf_flower.table.categories import join_categories
from drf_flower.table.columns import Column, Features
from drf_flower.table.encoding import describe_features, encode
from drf_flower.table.files import read_table
from drf_flower.table.labels import sorted_classes
from drf_flower.table.reading import Reading

Y = np.random.default_rng(0).random(120) < 0.5


def column(if_true, if_false):
    return pd.DataFrame({"a": [if_true if truth else if_false for truth in Y]})


def fit(X, y=Y):
    return RandomForestClassifier(5, random_state=0).fit(X, y)


@pytest.mark.parametrize("repeats", [1, 20])
@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1.5", " 2", "?", "1e3"], "number"),
        (["1.234,5", "2,5", "-"], "number"),
        (["<0.01", "3", ">50"], "number"),
        (["TRUE", "false", "True"], "number"),
        (["2024-03-01", "9999-12-31", "?"], "date"),
        (["25/07/45", "01/02/03"], "date"),
        (["0031", "031", "31"], "category"),
        (["250.0", "250.00", "V58", "E11", "E12"], "category"),
        (["TRUE", "true", "unsure", " unsure", "?"], "category"),
    ],
)
def test_text_reads_the_same_both_ways(tmp_path, cells, kind, repeats):
    frame = pd.DataFrame({"a": cells * repeats, "b": 1.0})
    frame.to_csv(path := tmp_path / "site.csv", index=False)
    from_file, features = read_table(path).X, describe_features(frame)
    assert features == describe_features(from_file)
    assert features.columns[0].kind == kind
    np.testing.assert_array_equal(encode(features, frame), encode(features, from_file))


def test_the_short_cut_for_words_never_changes_a_kind():
    texts = ["red", "11th", "0_no", "007", "1,5", "$3", "< 5", "≥\u00a05", "TRUE", "inf", "1e5"]
    texts += ["2 days", "2020-01-31", "Jan 5, 2020", "31.1.20", "May", "none", "-", "NA", "a\nb"]
    texts += ["-Infinity", "+nan", "nan(1)", " 3\u2003"]
    words = set()
    for one, other in itertools.product(texts, repeat=2):
        if cell_rules.are_words([one, other]):
            mostly_one = cell_rules.clean(pa.chunked_array([[one] * 9 + [other]]))
            assert cell_rules.infer_kind(mostly_one) == "category"
            words.add((one, other))
    assert {("red", "11th"), ("0_no", "NA"), ("May", "none")} <= words


def test_letter_case_counts_only_where_a_column_uses_it():
    sites = [
        (column("Male", "female"), np.where(Y, "Yes", "no")),
        (column("MALE", "Female"), np.where(Y, "yes", "NO")),
    ]
    for policy in SitePolicy.open(), SitePolicy.guarded():
        model = federate(sites, "all", policy=policy, n_estimators=5)
        assert model.classes_.tolist() == ["NO", "Yes"]
        assert model.predict(column("male", "FEMALE")).tolist() == np.where(Y, "Yes", "NO").tolist()
    genotypes = Column("a", "category", ("AA", "Aa"))
    assert [genotypes.code(text) for text in ("AA", "Aa", "aa")] == [0, 1, None]
    joined = join_categories("a", [genotypes, Column("a", "category", ("aa",))])
    assert joined.categories == ("AA", "Aa", "aa")


def test_a_bad_cell_among_numbers_is_an_error_that_shows_no_cell():
    X = pd.DataFrame({"a": [*map(str, range(119)), "Smith"]})
    with pytest.raises(ValueError, match=r"'a' holds a value that is no number.*category") as error:
        fit(X)
    assert "Smith" not in str(error.value)
    assert len(fit(X.astype("category")).forest_.schema.columns[0].categories) == 120
    with pytest.raises(ValueError, match="two ways"):
        fit(column("01/02/2024", "03/04/2024"))


TRUTHS = [(True, False), ("TRUE", "FALSE"), ("true", "false"), (1, 0), ("1.0", "0.0")]


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("trained", TRUTHS)
def test_spellings_match_at_prediction(trained, dtype):
    model = fit(column(*trained).astype(dtype), column(*trained)["a"])
    for given in TRUTHS:
        X = column(*given)
        assert model.score(X, X["a"]) == model.score(X[:3], X["a"][:3]) == 1


@pytest.mark.parametrize("dtype", [object, "category"])
def test_spellings_match_across_sites(dtype):
    sites = [(column(*pair).astype(dtype), column(*pair)["a"]) for pair in TRUTHS]
    model = federate(sites, "all", n_estimators=2, random_state=0)
    assert (len(model.classes_), model.federation_.left_out) == (2, {})
    assert [model.score(X, y) for X, y in sites] == [1] * len(sites)


@pytest.mark.parametrize(
    ("sites", "categories"),
    [
        ([["1", "x"], ["1.0"]], ("1", "x")),
        ([["250", "250.0"], ["250"]], ("250", "250.0")),
        ([["250.0"], ["250.00"]], ("250.0", "250.00")),
        ([["031"], ["31"]], ("31", "031")),
    ],
)
def test_codes_stay_codes_across_sites(sites, categories):
    parts = [Column("a", "category", tuple(texts)) for texts in sites]
    assert join_categories("a", parts).categories == categories


def test_codes_stay_codes_at_prediction_and_in_labels():
    codes = Column("a", "category", ("0031", "250.0", "7", "02139"))
    cells = ["031", "31", "250.00", "250", 250.0, "7.00", 2139]
    assert list(map(codes.code, cells)) == [None, None, None, 1, 1, 2, 3]
    assert sorted_classes(["401.1", "401.10", "031", "31"]) == ("031", "31", "401.1", "401.10")
    assert sorted_classes([1, "1.0", "TRUE", "0"]) == ("0", "1")


def test_an_order_is_kept_alone_across_sites_and_pooled():
    levels = ["none", "mild", "bad", "awful"]

    def site(held):
        cells = pd.Categorical(np.resize(held, len(Y)), held, ordered=True)
        return pd.DataFrame({"a": cells}), pd.Series(Y)

    sites = [site(levels[1:]), site(levels[:2])]
    assert fit(*site(levels)).forest_.schema.columns[0].categories == tuple(levels)
    model = federate(sites, "all", n_estimators=2)
    assert model.forest_.schema.columns[0].categories == tuple(levels)
    assert describe_features(pool(sites)[0]).columns[0].categories == tuple(levels)


def test_durations_and_far_dates():
    hour, last = datetime.timedelta(hours=1), datetime.date(9999, 12, 31)
    frame = pd.DataFrame(
        {
            "ms": np.array([hour], "timedelta64[ms]"),
            "objects": pd.Series([hour], dtype=object),
            "typed": np.array([last], "datetime64[s]"),
            "dates": [last],
        }
    )
    days = (last - datetime.date(1970, 1, 1)).days
    assert encode(describe_features(frame), frame).tolist() == [[3600, 3600, days, days]]


def test_every_absent_column_is_named():
    with pytest.raises(ValueError, match="columns 'b', 'c' are missing"):
        encode(Features(columns=tuple(map(Column, "abc"))), column(1, 0))


@pytest.mark.parametrize("given", [("M", "F"), (1, 2), ("other", "other")])
def test_a_mostly_unknown_column_is_an_error(given):
    model, X = fit(column("male", "female")), column(*given)
    for rows in X, pd.concat([X] * 2000), X.to_numpy():
        with pytest.raises(ValueError, match="most values in column 'a' are unknown"):
            model.predict(rows)
    assert len(model.predict(X[:1])) == 1
    assert len(model.predict(column("?", None))) == len(Y)


@pytest.mark.parametrize(
    ("cells", "folds"),
    [
        ([f"p{at}" for at in range(120)], KFold(3)),
        (np.repeat(list("xyz"), 40), KFold(3)),
        (np.repeat(list("xy"), 60), LeaveOneGroupOut()),
        (np.tile(list("abcdefghij"), 12), GroupKFold(5)),
        (pd.Categorical(np.tile(list("xyz"), 40)), LeaveOneGroupOut()),
    ],
)
def test_cross_validation_meets_new_identifiers_and_groups(cells, folds):
    X, model = column(1, 0).assign(b=cells), RandomForestClassifier(5, max_features=None)
    groups = None if type(folds) is KFold else np.asarray(cells)
    assert cross_val_score(model, X, Y, groups=groups, cv=folds, error_score="raise").min() == 1


def test_the_command_knows_na_if_the_model_does(tmp_path):
    X = pd.DataFrame({"a": ["NA", "EU", None] * 40, "b": 0})
    (path := tmp_path / "new.csv").write_text("a,b\nNA,0\n,0\n")
    write_predictions(fit(X, X["a"] == "NA").forest_, path, Reading(), (), out := io.BytesIO())
    assert pd.read_csv(io.BytesIO(out.getvalue()))["prediction"].tolist() == [True, False]


def test_onnx_takes_other_spellings():
    onnxruntime = pytest.importorskip("onnxruntime")
    from drf_flower.export import to_onnx

    graph = to_onnx(fit(column("TRUE", "2.0").astype("category")).forest_).SerializeToString()
    cells = np.array(["true", "True", "1", "2", "2.0"], object)
    predicted, _ = onnxruntime.InferenceSession(graph).run(None, {"a": cells})
    assert predicted.tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("blank", [[np.nan], [None], pd.Categorical([None])])
def test_a_site_with_a_blank_column_leaves_the_pooled_dtype_alone(blank):
    full = pd.DataFrame({"day": pd.to_datetime(["2020-01-01"]), "dose": [0.5], "age": [70]})
    tables = full.assign(day=blank, dose=blank), full
    X, _ = pool([(table, pd.Series([0])) for table in tables])
    assert list(X.dtypes.items()) == list(full.dtypes.items()) and X.count().tolist() == [1, 1, 2]
