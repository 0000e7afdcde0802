"""Workbooks, statistics files and Parquet give what the same table gives as text."""

import datetime
import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from drf_flower.table import parquet, statistics, workbooks
from drf_flower.table.files import read_blocks, read_table
from drf_flower.table.reading import Reading, parse_reading

MARCH = datetime.date(2024, 3, 1)
HEADER = ["ward", "dose", "seen", "smokes", "sick"]
ROWS = [
    ["east", 1.234, MARCH, True, "yes"],
    ["east", "#DIV/0!", None, False, "no"],
    ["west", 7, datetime.datetime(1945, 7, 25, 12), True, "no"],
]
EXPECTED = pd.DataFrame(
    {
        "ward": pd.Categorical(["east", "east", "west"]),
        "dose": [1.234, np.nan, 7],
        "seen": np.array(["2024-03-01", "NaT", "1945-07-25T12"], "datetime64[us]"),
        "smokes": [1.0, 0, 1],
    }
)


def read(path, **options):
    return read_table(path, parse_reading(**options))


@pytest.fixture
def workbook(tmp_path):
    def workbook(rows, change=lambda book: None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book)
        book.save(path := tmp_path / "site.xlsx")
        return path

    return workbook


def add_sheet(book, state="visible", rows=(["a", "b"], [1, 2])):
    sheet = book.create_sheet("Other")
    sheet.sheet_state = state
    for row in rows:
        sheet.append(row)


SHEETS = {
    "clean": ([HEADER, *ROWS],),
    "title and blank rows": ([["Export"], [], HEADER, ROWS[0], [], *ROWS[1:]],),
    "margin": ([[None, None, *row] for row in [HEADER, *ROWS]],),
    "totals and a remark": ([HEADER, *ROWS, ["Total", 8.234], [], ["From the registry"]],),
    "1904": ([HEADER, *ROWS], lambda book: setattr(book, "epoch", CALENDAR_MAC_1904)),
    "merged rows": ([HEADER, *ROWS], lambda book: book.active.merge_cells("A2:A3")),
    "merged title": ([["Export"], HEADER, *ROWS], lambda book: book.active.merge_cells("A1:E1")),
    "hidden sheet": ([HEADER, *ROWS], lambda book: add_sheet(book, "hidden")),
    "sheet of remarks": ([HEADER, *ROWS], lambda book: add_sheet(book, rows=[["See"], ["us"]])),
    "far empty cell": (
        [HEADER, *ROWS],
        lambda book: setattr(book.active["XFD9999"], "number_format", "0.0"),
    ),
}


@pytest.mark.parametrize("form", SHEETS)
def test_sheets_give_the_clean_result(workbook, form):
    table = read(workbook(*SHEETS[form]), target="sick")
    pd.testing.assert_frame_equal(table.X, EXPECTED)
    assert table.y.tolist() == ["yes", "no", "no"]


def test_several_sheets_of_data_need_a_choice(workbook):
    path = workbook([HEADER, *ROWS], add_sheet)
    with pytest.raises(ValueError, match=r"pass --sheet with one of \['Sheet', 'Other'\]"):
        read(path)
    with pytest.raises(ValueError, match="no sheet 'third'"):
        read(path, sheet="third")
    assert list(read(path, sheet="other").X) == list(read(path, sheet="2").X) == ["a", "b"]


@pytest.mark.parametrize(("text", "value"), [("2,5", 2.5), ("2.5", 2.5), ("?", np.nan)])
def test_a_number_cell_does_not_depend_on_the_decimal_mark(workbook, text, value):
    path = workbook([["a", "b"], [1.234, datetime.timedelta(hours=30)], [text, None]])
    X = read(path, decimal=",").X
    np.testing.assert_array_equal(X, [[1.234, 108000], [value, np.nan]])


def ods(path, rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="One">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


def ods_row(cell, rows=1, columns=1):
    kind = "string" if isinstance(cell, str) else "float"
    value = "" if isinstance(cell, str) else f'office:value="{cell}"'
    return (
        f'<table:table-row table:number-rows-repeated="{rows}"><table:table-cell '
        f'table:number-columns-repeated="{columns}" office:value-type="{kind}" {value}>'
        f"<text:p>{cell}</text:p></table:table-cell></table:table-row>"
    )


def test_ods(tmp_path):
    path = ods(tmp_path / "site.ods", ods_row("dose") + ods_row(1.5, rows=2))
    assert read(path).X.to_dict("list") == {"dose": [1.5, 1.5]}


def test_workbooks_past_a_limit_are_refused(workbook, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="cells in a sheet are past the limit"):
        read(workbook([HEADER], lambda book: book.active.cell(1_000_000, 16_000, "far")))
    with pytest.raises(ValueError, match="cells in a sheet are past the limit"):
        read(ods(tmp_path / "site.ods", ods_row(1, rows=1_000_000, columns=90)))
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(ValueError, match="bytes in the unpacked workbook are past the limit"):
        read(workbook([HEADER, *ROWS]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04" + bytes(99), "damaged workbook"),
        (b"\xd0\xcf\x11\xe0" + bytes(999), "damaged workbook"),
        (b"$FL2" + bytes(99), "SPSS file cannot be read"),
        (b"<stata_dta>" + bytes(99), "Stata file cannot be read"),
        (gzip.compress(b"a,b\n1,2\n"), "compressed with gzip"),
        (b"%PDF-1.7", "a PDF document"),
        (bytes(range(256)), "binary, of no known format"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_gets_a_true_message(tmp_path, content, message):
    (path := tmp_path / "site.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message) as raised:
        read(path)
    assert "--encoding" not in str(raised.value)


@pytest.fixture(params=["sav", "dta"])
def labelled(request, tmp_path):
    frame = pd.DataFrame(
        {"pain": [3, 1, 2, 9], "age": [40, 50, 60, 999], "seen": [MARCH] * 4, "sick": [0, 1, 2, 0]}
    )
    labels = {
        "pain": {1: "none", 2: "mild", 3: "bad"},
        "age": {999: "refused"},
        "sick": {0: "well", 1: "ill", 2: "dead"},
    }
    declared = {"missing_ranges": {"pain": [9]}}
    if request.param == "dta":
        frame["pain"], declared = [3, 1, 2, "a"], {"missing_user_values": {"pain": ["a"]}}
    write = getattr(pyreadstat, f"write_{request.param}")
    write(frame, path := tmp_path / "site.data", variable_value_labels=labels, **declared)
    return path


def test_value_labels_are_ordered_categories(labelled):
    table = read(labelled, target="sick")
    pain = pd.Categorical(["bad", "none", "mild", None], ["none", "mild", "bad"], ordered=True)
    pd.testing.assert_extension_array_equal(table.X["pain"].array, pain)
    assert table.X["age"].tolist() == [40, 50, 60, 999]
    assert "999 is not read as 'refused'" in table.notes[0]
    assert table.X["seen"].dt.date.tolist() == [MARCH] * 4
    assert table.y.tolist() == ["well", "ill", "dead", "well"]


def test_options_take_codes_or_labels(labelled):
    table = read(labelled, target="sick", labels=["1,dead=bad"], missing=["age=refused", "pain=1"])
    assert table.y.tolist() == ["well", "bad", "bad", "well"]
    assert table.X[["pain", "age"]].count().tolist() == [2, 3]
    (block,) = read_blocks(labelled, Reading(), {"pain": "number"})
    np.testing.assert_array_equal(block.X["pain"], [3, 1, 2, np.nan])


def test_a_statistics_file_past_the_limit_is_refused(labelled, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_STATISTICS_CELLS", 10)
    with pytest.raises(ValueError, match="cells are past the limit"):
        read(labelled)


def test_sas_transport(tmp_path):
    frame = pd.DataFrame({"dose": [1.5, np.nan], "ward": ["east", ""]})
    pyreadstat.write_xport(frame, path := tmp_path / "site.xpt")
    pd.testing.assert_frame_equal(read(path).X, frame.assign(ward=pd.Categorical(["east", None])))


def test_parquet_from_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BLOCK_CELLS", 1)
    levels = pd.CategoricalDtype(["low", "NA", "high"], ordered=True)
    frame = pd.DataFrame(
        {
            "level": pd.Series(["high", "NA", "low"]).repeat(200).astype(levels).array,
            "stay": np.full(600, 1500, "timedelta64[ms]"),
            "zip": pd.Categorical([10, 20] * 300),
        },
        pd.Index(np.arange(600) ** 2, name="patient"),
    )
    frame.to_parquet(path := tmp_path / "site.parquet", row_group_size=200)
    X = read(path).X
    assert list(X) == ["level", "stay", "zip"]
    pd.testing.assert_extension_array_equal(X["level"].array, frame["level"].array)
    assert set(X["stay"]) == {1.5}
    assert X["zip"].cat.categories.tolist() == ["10", "20"]
    block = next(read_blocks(path, Reading(), {"stay": "number"}, ["patient"]))
    assert block.copied[0][2].as_py() == "4"


def test_int96_timestamps_keep_far_years(tmp_path):
    last = datetime.datetime(9999, 12, 31)
    path = tmp_path / "site.parquet"
    pq.write_table(pa.table({"end": [last]}), path, use_deprecated_int96_timestamps=True)
    assert read(path).X["end"].tolist() == [last]


def test_real_files_agree_across_formats(real_data):
    formats = real_data / "formats"
    iris = [read(formats / f"haven/iris.{end}").X for end in ("sav", "dta", "sas7bdat")]
    assert iris[0].to_numpy().tolist() == iris[1].to_numpy().tolist()
    assert iris[0].iloc[:, :4].to_numpy().tolist() == iris[2].iloc[:, :4].to_numpy().tolist()
    old, new = (
        read(formats / f"readxl/deaths.{end}", sheet="arts", target="Profession").X
        for end in ("xls", "xlsx")
    )
    pd.testing.assert_frame_equal(old, new)
    assert new["Age"].tolist() == [69, 60, 90, 61, 57, 69, 82, 89, 99, 53]
    catalogued = read(formats / "pyreadstat/test_data_linux.sas7bdat").X
    assert catalogued["SEXA"].tolist() == ["Male", "Female", "Male"]
