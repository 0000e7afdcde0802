"""Tells a file's format from its first bytes, since names often lie, and opens it."""

from collections.abc import Collection
from pathlib import Path

from drf_flower.table.delimited import TextSource
from drf_flower.table.layout import Source
from drf_flower.table.parquet import ParquetSource
from drf_flower.table.reading import Reading
from drf_flower.table.statistics import StatisticsSource, statistics_format
from drf_flower.table.workbooks import WORKBOOK_STARTS, SheetSource

_NO_TABLES = {
    b"%PDF-": "a PDF document",
    b"\x1f\x8b": "compressed with gzip",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"7z\xbc\xaf": "a 7z archive",
    b"SQLite format 3": "an SQLite database",
    b"ARROW1": "in Arrow's Feather format",
    b"\x89HDF": "in HDF5 format",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"\x93NUMPY": "a NumPy array",
    b"<?xml": "XML",
    b"<html": "a web page",
    b"<!DOCTYPE": "a web page",
}


def first_bytes(path: Path) -> bytes:
    """Enough of the file at `path` to tell its format."""
    if not path.is_file():
        raise ValueError("this is not a file" if path.exists() else "there is no such file")
    with path.open("rb") as file:
        return file.read(1024)


def starts_as_parquet(start: bytes) -> bool:
    """Whether these first bytes are Parquet's, and not text that begins with the same letters."""
    return start.startswith(b"PAR1") and b"\0" in start


def open_source(path: Path, reading: Reading, expected: Collection[str] = ()) -> Source:
    """The file at `path`, under `reading`. Its header should hold the folded names `expected`."""
    start = first_bytes(path)
    if starts_as_parquet(start):
        return ParquetSource(path)
    if start.startswith(WORKBOOK_STARTS):
        return SheetSource(path, reading, expected)
    if file_format := statistics_format(start):
        return StatisticsSource(path, file_format, reading)
    what = next((what for magic, what in _NO_TABLES.items() if start.startswith(magic)), None)
    # UTF-16 text has zero bytes too, but no other control codes beside them.
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff")) or reading.encoding != "utf-8"
    if what or (not is_utf16 and b"\0" in start and any(code in start for code in range(1, 9))):
        raise ValueError(
            f"the file is {what or 'binary, of no known format'}: unpack it, or save its table as "
            "CSV, Parquet, Excel, ODS, SPSS, Stata or SAS"
        )
    return TextSource(path, reading, expected)
