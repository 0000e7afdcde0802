import csv
import datetime
import decimal
import re

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drf_flower.limits import MAX_COLUMNS
from drf_flower.table import delimited, files
from drf_flower.table.files import read_blocks, read_table
from drf_flower.table.reading import Reading, fold, parse_reading

CLEAN = """\
age,dose,ward,seen,sick
63,1234.5,east,2024-03-01,yes
41,,west,2024-03-25,no
57,0.25,east,,no
"""
EXPECTED = pd.DataFrame(
    {
        "age": [63.0, 41.0, 57.0],
        "dose": [1234.5, np.nan, 0.25],
        "ward": pd.Categorical(["east", "west", "east"]),
        "seen": np.array(["2024-03-01", "2024-03-25", "NaT"], "datetime64[us]"),
    }
)
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
SEMICOLONS = CLEAN.replace(",", ";")


def with_dates(first, second):
    return CLEAN.replace("2024-03-01", first).replace("2024-03-25", second)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "markers": CLEAN.replace("41,", "41,?").replace("east,,", "east,NA,"),
    "placeholders": CLEAN.replace("41,", "41,-").replace("east,,", "east,None,"),
    "blank rows": CLEAN.replace("no\n", "no\n\n,,,,\n"),
    "title": "Ward export, March\n\n" + CLEAN,
    "padded title": "Ward export,,,,\n" + CLEAN,
    "comments": '# a "registry, export\n\n#Age,Dose,Ward,Seen,Sick\n#,,,,\n' + CLEAN,
    "underlined header": HEADER + "---,----,,-,\n" + "".join(ROWS),
    "many comments": "# a remark\n" * 300 + CLEAN,
    "headings over the header": "Patient,,Stay,When,Result\n" + CLEAN,
    "two tables": HEADER + ROWS[0] + "Second ward,,,,\n" + HEADER + ROWS[1] + ROWS[2],
    "footer": CLEAN + "\nExported by the registry\n",
    "totals": CLEAN + "Total,1234.75,,,\n",
    "spaces and case": HEADER.upper().replace(",", " , ") + "".join(ROWS).replace(",", " , "),
    "space before quotes": CLEAN.replace("east", ' "east"'),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "index column": "," + HEADER + "".join(f"{i},{row}" for i, row in enumerate(ROWS)),
    "day first": with_dates("01/03/2024", "25/03/2024"),
    "month first": with_dates("3/1/24", "3/25/24"),
    "month names": with_dates("1 Mar 2024", '"March 25, 2024"'),
    "time zones": with_dates("2024-03-01T01:00:00+01:00", "2024-03-25T00:00:00Z"),
}


@pytest.fixture
def save(tmp_path):
    def save(text):
        path = tmp_path / "site [1]*.csv"
        path.write_bytes(text.encode())
        return path

    return save


@pytest.fixture
def read(save):
    return lambda text, **options: read_table(save(text), parse_reading(**options))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 40)


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_give_the_clean_result(read, form):
    table = read(SAVED[form], target="sick")
    pd.testing.assert_frame_equal(table.X.rename(columns=fold), EXPECTED)
    assert table.y.tolist() == ["yes", "no", "no"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,x\n2,x\n3o,x\n", {}, "line 4: '3o' in column 'a'.*--missing 'a=3o'"),
        ("a,b\n1,x\ninf,x\n", {}, "line 3: 'inf'"),
        ("a,b\n5%,x\n7%,x\n", {}, "--number 'a'"),
        ("a,b\n2024-01-01,x\n2024-02-30,x\n", {}, "line 3.*not a date"),
        ("a,b\n01/02/2024,x\n", {}, "two ways: pass --dates"),
        ("a;b\n1,234;x\n", {}, "two ways: pass --decimal"),
        ("a;b\n1.234;x\n", {}, "two ways: pass --decimal"),
        ("a,b,c\n1,2,3\n1,2,3\n4,5\n", {}, "line 4 has 2 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', {}, "line 2 opens a quote"),
        ("1,2.5,3\n4,5,6\n", {}, "line 1 holds numbers.*--header-line"),
        ("a,,c\n1,2,3\n", {}, "column 2 has no name"),
        ("a,A \n1,2\n", {}, "columns 1 and 2 are both named"),
        ("", {}, "empty"),
        ("a,b\n", {}, "no rows"),
        ("a,b\n1,?\n", {"target": "b"}, "no rows with a label"),
        (CLEAN, {"target": "sik"}, "no column 'sik'.*--target.*did you mean 'sick'"),
        (CLEAN, {"drop": ["id"]}, "no column 'id'.*--drop"),
        (CLEAN, {"encoding": "nope"}, "--encoding nope"),
        (CLEAN, {"labels": ["1"]}, "--label takes"),
        (CLEAN, {"labels": ["1=a", "1=b"]}, "both 'a' and 'b'"),
        (CLEAN, {"dates": "ymd"}, "--dates takes"),
    ],
)
def test_refusals_name_the_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("a;b\n1,234;x\n", {"decimal": ","}, [1.234]),
        ("a;b\n1.234;x\n", {"decimal": ","}, [1234]),
        ("a;b\n1,234;2,5\n", {}, [1.234]),
        ("a,b\n1.234,2.5\n", {"decimal": ","}, [1.234]),
        ("a,b\n01/02/2024,x\n", {"dates": "mdy"}, [pd.Timestamp("2024-01-02")]),
        ("a,b\n5%,x\n$7,x\n1 2,x\n", {"numbers": ["A"]}, [5, 7, None]),
        ("a,b\n1.0,x\n1,x\n007,x\n.50,x\n", {"categories": ["a"]}, ["1.0", "1", "007", ".50"]),
        ("a,b\n0031,x\n031,x\n31,x\n", {}, ["0031", "031", "31"]),
        ("a,b\n01,x\n09,x\n12,x\n", {}, [1, 9, 12]),
        ("a,b\n063,x\n41,x\n57,x\n58,x\n", {}, [63, 41, 57, 58]),
        ("a,b\nNA,x\nEU,x\n?,x\n", {"categories": ["a"]}, ["NA", "EU", None]),
        ("a,b\nNA,x\nEU,x\n", {"categories": ["a"], "missing": ["a=NA"]}, [None, "EU"]),
        ("a,b\nNA,x\n3,x\n", {"categories": ["a"]}, [None, "3"]),
        ("a,b\nNA,x\nEU,x\n", {}, [None, "EU"]),
        ("a,b\nTRUE,x\nfalse,x\nTrue,x\n0,x\n", {}, [1, 0, 1, 0]),
        ("a,b\n#NULL!,x\n#DIV/0!,x\n#VALUE!,x\n2,x\n", {}, [None, None, None, 2]),
        ("a,b\n<18,x\n18-65,x\n>65,x\n", {}, ["<18", "18-65", ">65"]),
        ("a,b\n1 days 01:00:00,x\n0 days 00:00:30,x\n", {}, [90000, 30]),
        ("a,b\n9999-12-31,x\n", {}, [datetime.datetime(9999, 12, 31)]),
        ("#,a\n#1,5\n", {}, [5]),
        ("#,a\n1,5\n2,6\n", {}, [5, 6]),
        ("# made by the registry\n#,a\n1,5\n", {}, [5]),
        ("a,b\n0.0,x\n0,x\n10,x\n", {"missing": ["a=0"]}, [None, None, 10]),
        ("a;b\n-200,0;x\n1,5;x\n", {"missing": ["-200"]}, [None, 1.5]),
        ("x,y\na,b\n1,2\n", {"header_line": 2}, [1]),
        ("a b\n1 2\n", {"separator": "space"}, [1]),
        ("a,b\ne\u0301,1\né,2\n", {}, ["é", "é"]),
        ('a,b\n"x\ny, z",1\n', {}, ["x\ny, z"]),
        ("a,b\nNone,1\nmild,2\n", {}, ["None", "mild"]),
        ("a,b\npartial,1\ntotal,2\ntotal,\n", {}, ["partial", "total", "total"]),
    ],
)
def test_values(read, text, options, values):
    assert [None if pd.isna(value) else value for value in read(text, **options).X["a"]] == values


@pytest.mark.parametrize(
    ("cells", "labels", "expected"),
    [
        ("1.0 0 2", [], [1, 0, 2]),
        ("1.5 0", [], [1.5, 0.0]),
        ("true false", [], ["true", "false"]),
        ("1.0 0 4", ["1,2,3,4=disease", "0=healthy"], ["disease", "healthy", "disease"]),
        ("0 0 0 2", ["1,2=disease"], ["0", "0", "0", "disease"]),
        ("<50 >=50", [], ["<50", ">=50"]),
        ("TRUE false", ["true=ill", "FALSE=well"], ["ill", "well"]),
        ("<=50K >50K", ["<=50K=0", ">50K=1"], [0, 1]),
    ],
)
def test_labels(read, cells, labels, expected):
    text = "x,y\n1,?\n" + "".join(f"1,{cell}\n" for cell in cells.split())
    table = read(text, target="y", labels=labels)
    assert [(type(y), y) for y in table.y.tolist()] == [(type(y), y) for y in expected]
    assert len(table.X) == len(expected)
    assert "Rows left out for having no label: 1." in table.notes


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_laboratory_results_lie_just_beyond_their_limit(read, separator, mark):
    results = ["<-2", "-2", "<0", "0", "<0.01", "0.01", "< 5", "≤5", "≥ 50", ">50", "50.1"]
    text = "".join(f"{result.replace('.', mark)}{separator}x\n" for result in results)
    values = read(f"a{separator}b\n{text}").X["a"].to_numpy(np.float32)
    assert (np.diff(values) > 0).all()
    np.testing.assert_allclose(values, [-2, -2, 0, 0, 0.01, 0.01, 5, 5, 50, 50, 50.1], atol=1e-4)


@pytest.mark.parametrize(
    "form", ["25/07/{}", "7/25/{}", "25.07.{} 10:45", "25-Jul-{}", "25JUL{}", "July 25, {} 10:45"]
)
def test_two_digit_years_have_a_fixed_century(read, form):
    years = [2000, 2029, 1930, 1945, 1968, 1999]
    dates = read("a;b\n" + "".join(f"{form.format(str(y)[2:])};x\n" for y in years)).X["a"]
    assert dates.dt.date.tolist() == [datetime.date(year, 7, 25) for year in years]


def test_prediction_takes_the_decimal_mark_of_training_unless_cells_prove_another(read, save):
    reading = read("a\tb\n1.234,5\tx\n").reading
    for cells, values in ("8.500 7.250", [8500, 7250]), ("8.500 7.25", [8.5, 7.25]):
        path = save("a\tb\n" + "".join(f"{cell}\tx\n" for cell in cells.split()))
        assert next(read_blocks(path, reading, {"a": "number"})).X["a"].tolist() == values


def test_errors_at_prediction_name_every_absent_column_and_no_option_for_training(save):
    def refusal(kinds):
        with pytest.raises(ValueError) as raised:
            next(read_blocks(save("a,b\nx,y\n"), Reading(), kinds))
        return str(raised.value)

    assert "no column 'c' or 'd'" in refusal(dict.fromkeys("acd", "number"))
    assert re.findall(r"--\w+", refusal({"a": "number"})) == ["--missing", "--number"]
    assert re.findall(r"--\w+", refusal({"a": "date"})) == ["--missing"]


def test_doubtful_categories_are_noted(read):
    notes = " ".join(read("a,b\n4.5 mm,Yes\n3 mm,yes\n2 mm,no\n").notes)
    assert "'a' holds categories: many look like numbers" in notes
    assert "'b' holds categories: some differ only in letter case" in notes


@pytest.mark.parametrize(
    ("one", "other", "noted"),
    [
        ("\uff21\uff22\u30001", "AB 1", True),
        ("\uff41", "A", True),
        ("\uff21", "B", False),
        ("cafe\u0301", "caf\xe9", False),  # which are one category
    ],
)
def test_a_category_that_is_also_written_in_full_width_is_noted(read, one, other, noted):
    note = "Column 'a' holds categories: some differ only in full-width characters."
    assert read(f"a,b\n{one},1\n{other},2\n").notes == [note] * noted


@pytest.mark.parametrize("day", ["2024-03-25", "25/03/2024", "25 Mar 2024"])
def test_a_zone_named_by_its_offset_is_ahead_of_utc(read, day):
    zones = ["+02:00", " UTC+02:00", " GMT+2", " GMT+0200", " UTC-05:30", " UTC"]
    times = read("a,b\n" + "".join(f"{day} 10:30{zone},1\n" for zone in zones)).X["a"]
    assert times.dt.strftime("%H:%M").tolist() == [*["08:30"] * 4, "16:00", "10:30"]


def test_a_missing_marker_matches_its_value_however_that_is_written(read):
    text = 'a,b,c\n"9,999",1900-01-01 00:00:00,01/02/1900\n1.5,2020-01-05 10:00:00,25/03/2020\n'
    table = read(text, missing=["a=9999", "b=1900-01-01", "c=1900-02-01"])
    assert table.X.isna().to_numpy().tolist() == [[True] * 3, [False] * 3]


def test_a_missing_marker_may_be_a_limit(read):
    table = read("a,age>=65\n<=5,9\n>=90,1\n7,0\n", missing=["a=<=5", ">=90", "age>=65=9"])
    np.testing.assert_array_equal(table.X, [[np.nan, np.nan], [np.nan, 1], [7, 0]])


def test_blocks_agree_on_kinds_and_with_the_whole_table(save, small_blocks):
    path = save("a,b,c\n" + "1,,\n" * 30 + '2,"x\ny",\n' * 30 + "3,a,\n")
    blocks = list(read_blocks(path))
    assert len(blocks) > 3
    assert {tuple(map(str, b.X.dtypes)) for b in blocks} == {("float64", "category", "float64")}
    whole = read_table(path).X
    assert whole["b"].value_counts().to_dict() == {"x\ny": 30, "a": 1}
    assert whole["a"].tolist() == [a for block in blocks for a in block.X["a"]]
    assert whole["c"].isna().all()


def test_a_late_bad_cell_is_found_on_its_line(read, small_blocks):
    with pytest.raises(ValueError, match="line 53: 'x'"):
        read("a,b\n\n" + "1,2\n" * 50 + "x,2\n")


def test_prediction_reads_columns_as_training_did(read, save):
    trained = read(SAVED["day first"], target="sick", drop=["dose"], missing=["age=0"])
    reading = msgspec.json.decode(msgspec.json.encode(trained.reading), type=Reading)
    kinds = {"age": "number", "ward": "category", "seen": "date"}
    (block,) = read_blocks(save("SEEN;Ward ;id;Age\n02/03/2024;1.0;7;0\n"), reading, kinds)
    assert list(block.X) == list(kinds)
    assert block.X.iloc[0].tolist()[1:] == ["1.0", pd.Timestamp("2024-03-02")]
    assert block.X["age"].isna().all()
    (block,) = read_blocks(save(CLEAN.replace("yes", "")), reading, kinds)
    assert len(block.X) == 3
    with pytest.raises(ValueError, match="no column 'seen', which the model needs"):
        next(read_blocks(save("age,ward\n1,x\n"), reading, kinds))


def test_parquet(tmp_path):
    columns = {
        "n": pa.array([0, 2], pa.int8()),
        "money": [decimal.Decimal("1.50"), None],
        "text": [" a", "?"],
        "code": pa.array(["1.0", "2"]).dictionary_encode(),
        "flag": [True, None],
        "day": [datetime.date(2024, 3, 1), None],
        "nothing": [None, None],
        "tags": [[1], [2]],
        "y": [1.0, 2.0],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "site.parquet")
    with pytest.raises(ValueError, match="'tags' holds lists"):
        read_table(path)
    table = read_table(path, parse_reading(target="y", missing=["n=0.0"], drop=["tags"]))
    expected = {
        "n": [np.nan, 2],
        "money": [1.5, np.nan],
        "text": pd.Categorical(["a", None]),
        "code": pd.Categorical(["1.0", "2"]),
        "flag": [1, np.nan],
        "day": np.array(["2024-03-01", "NaT"], "datetime64[us]"),
        "nothing": [np.nan, np.nan],
    }
    pd.testing.assert_frame_equal(table.X, pd.DataFrame(expected))
    assert table.y.dtype == np.int64


def test_limits(read, monkeypatch):
    with pytest.raises(ValueError, match="the limit is 50,000"):
        read(",".join(f"c{i}" for i in range(MAX_COLUMNS + 1)))
    monkeypatch.setattr(files, "MAX_CLASSES", 1)
    with pytest.raises(ValueError, match="'sick' has more than the limit"):
        read(CLEAN, target="sick")


@given(
    rows=st.lists(
        st.tuples(
            st.floats(allow_nan=False, allow_infinity=False),
            st.text('xy ,;"|\t', max_size=6).map("x{}y".format),
        ),
        min_size=1,
    ),
    separator=st.sampled_from(",\t|"),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("written") / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "text"), *rows])
    assert list(read_table(path).X.itertuples(index=False, name=None)) == rows


def test_the_hospitals(real_data):
    reading = parse_reading(target="num", missing=["chol=0"], labels=["1,2,3,4=1"])
    tables = [read_table(path, reading) for path in sorted(real_data.glob("heart/*.csv"))]
    assert [table.y.sum() for table in tables] == [139, 106, 115, 149]
    assert all((table.X.dtypes == np.float64).all() for table in tables)
    assert tables[2].X["chol"].isna().all()


def test_the_messy_files(real_data):
    def read(name, **options):
        return read_table(real_data / "messy" / f"{name}.csv", parse_reading(**options))

    air = read("air_quality_uci", missing=["-200"]).X
    assert air.shape == (1999, 15)
    assert (air["Date"][0], air["CO(GT)"][0]) == (pd.Timestamp("2004-03-10"), 2.6)
    assert air["NMHC(GT)"].min() > 0
    assert read("penguins_raw", target="species").X.shape == (344, 16)
    with pytest.raises(ValueError, match=r"line 171: '14\.6 9' in column 'DC'"):
        read("algerian_forest_fires")
    fires = read("algerian_forest_fires", target="Classes", numbers=["DC"])
    assert fires.y.value_counts().to_dict() == {"fire": 138, "not fire": 106}
    assert fires.X["DC"].isna().sum() == 1
    with pytest.raises(ValueError, match="--encoding"):
        read("avengers")
    assert read("avengers", encoding="latin-1").X.shape == (173, 21)
