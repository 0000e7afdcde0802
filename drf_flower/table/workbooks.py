"""A sheet of an Excel or OpenDocument workbook as cells, through python-calamine.

The library settles what a cell holds: a formula's last result, a date in either of Excel's epochs,
and nothing for an error. The rows then follow the rules for text.
"""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat

import pyarrow as pa

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES
from drf_flower.table import layout
from drf_flower.table.cells import styles
from drf_flower.table.columns import as_text
from drf_flower.table.layout import Block, Record, Source
from drf_flower.table.reading import Reading, fold

WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and .xls
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, expat.ExpatError)
_FILLED_CELL = re.compile(rb"""\sr=["']([A-Za-z]{1,7})(\d{1,10})["'][^<>]{0,200}(?<!/)>""")
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

Rows = list[list[Any]]


class SheetSource(Source):
    """The workbook at `path`: the sheet that `reading` names, or else its one sheet of data.

    Its header should hold the folded names `expected`.
    """

    def __init__(self, path: Path, reading: Reading, expected: Collection[str]) -> None:
        rows, notes = _read_sheet(path, reading.sheet)
        records = (Record(at, at, [_text(cell) for cell in row]) for at, row in enumerate(rows, 1))
        from_start = islice(records, (reading.header_line or 1) - 1, None)
        filled = [record for record in from_start if any(record.cells)]
        head = filled[: layout.HEAD_LINES]
        header, above = layout.find_header(head, reading, expected, self.unit)
        self.names, self.notes = header.cells, notes + above
        body = (record for record in filled if record.first > header.last)
        texts, skipped = layout.data_rows(body, self.names, self.unit)
        skipped += _drop_footnotes(texts)
        block = layout.without_totals(layout.text_block(texts, len(self.names), skipped), self.unit)
        kept = [rows[position - 1] for position in block.positions]
        for at, column in enumerate(block.columns):
            block.columns[at] = _with_types([row[at] for row in kept], column)
        self._block = block

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        yield self._block


def _read_sheet(path: Path, wanted: str | None) -> tuple[Rows, list[str]]:
    """The chosen sheet's rows from row 1, without empty columns on the left, and a note."""
    import python_calamine as calamine

    try:
        if zipfile.is_zipfile(path):
            _check_archive(path)
        # Given a path, the library would go by its suffix.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            sheets = workbook.sheets_metadata
            names = [s.name for s in sheets if s.typ == calamine.SheetTypeEnum.WorkSheet]
            hidden = {s.name for s in sheets if s.visible != calamine.SheetVisibleEnum.Visible}
            if wanted:
                name = _named_sheet(names, wanted)
            else:
                name = _only_table(workbook, [name for name in names if name not in hidden])
            try:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
                merged = sheet.merged_cell_ranges
            except calamine.MergedCellsNotSupported:
                sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
            last_row, last_column = sheet.end or (0, 0)
            refuse_past(MAX_SHEET_CELLS, (last_row + 1) * (last_column + 1), "cells in a sheet")
            rows: Rows = sheet.to_python(skip_empty_area=False)
    except calamine.PasswordError:
        raise ValueError("the workbook has a password: save a copy without one") from None
    except (calamine.CalamineError, *_ARCHIVE_ERRORS) as error:
        raise ValueError(
            f"the file is a damaged workbook, or an archive or document of another kind ({error})"
        ) from None
    # A cell that is merged down a column, such as a ward's name, holds for each of its rows.
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1] if left <= last_column else ():
            row[left] = rows[top][left]
    if margin := (sheet.start or (0, 0))[1]:
        rows = [row[margin:] for row in rows]
    return rows, [f"Read the sheet {name!r}."] * (len(names) > 1)


def _named_sheet(names: list[str], wanted: str) -> str:
    choices = {str(at): name for at, name in enumerate(names, 1)} | {fold(n): n for n in names}
    if fold(wanted) not in choices:
        raise ValueError(f"there is no sheet {wanted!r}, which --sheet names; it has {names}")
    return choices[fold(wanted)]


def _only_table(workbook: Any, names: list[str]) -> str:
    """The one sheet with data. One of a single row or column holds only remarks."""
    if len(names) > 1:
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        sizes = {sheet.name: min(sheet.height, sheet.width) for sheet in sheets}
        names = [n for n in names if sizes[n] > 1] or [n for n in names if sizes[n]]
    if len(names) > 1:
        raise ValueError(f"several sheets hold data: pass --sheet with one of {names}")
    if not names:
        raise ValueError("the workbook is empty")
    return names[0]


def _check_archive(path: Path) -> None:
    """Refuse what would fill the memory, before the library tries to hold it."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        unpacked = sum(member.file_size for member in members)
        refuse_past(MAX_WORKBOOK_BYTES, unpacked, "bytes in the unpacked workbook")
        for member in members:
            # Reading to the end also shows, by the checksum, that the declared size is true.
            with archive.open(member) as part:
                count = _cells_repeated if member.filename == "content.xml" else _cells_spanned
                refuse_past(MAX_SHEET_CELLS, count(part), "cells in a sheet")


def _cells_spanned(part: IO[bytes]) -> int:
    """The library keeps every cell up to the farthest one with a value, however few have one."""
    height, letters, tail = 0, {b""}, b""
    while chunk := part.read(2**22):
        if places := _FILLED_CELL.findall(tail + chunk):
            columns, rows = zip(*places, strict=True)
            height = max(height, *map(int, set(rows)))
            letters.update(columns)
        tail = chunk[-256:]
    width = 0
    for letter in max(letters, key=lambda name: (len(name), name.upper())).upper():
        width = 26 * width + letter - ord("A") + 1
    return height * width


def _cells_repeated(part: IO[bytes]) -> int:
    """The same for all sheets of an ODS file, where a few bytes can repeat a row or a cell."""
    closed = row = column = height = width = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal closed, row, column, height, width
        if tag == "table:table":
            closed, row, height, width = closed + height * width, 0, 0, 0
        elif tag == "table:table-row":
            row, column = row + int(attributes.get("table:number-rows-repeated", 1)), 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            column += int(attributes.get("table:number-columns-repeated", 1))
            if any(name.startswith("office:") for name in attributes):  # it has a value
                height, width = row, max(width, column)

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.ParseFile(part)
    return closed + height * width


def _text(cell: Any) -> str:
    return as_text(cell.total_seconds() if isinstance(cell, timedelta) else cell).strip()


def _drop_footnotes(rows: dict[int, list[str]]) -> list[str]:
    """Remove the last of `rows` while they hold only a few words that are new to their columns."""
    notes: list[str] = []
    for line in list(islice(reversed(rows), layout.HEAD_LINES)):
        words = {at: cell for at, cell in enumerate(rows[line]) if cell}
        if 3 * len(words) > len(rows[line]) or not all(map(_has_letters, words.values())):
            break
        if any(row[at] == words[at] for n, row in rows.items() if n != line for at in words):
            break
        del rows[line]
        notes.insert(0, f"Skipped a remark, row {line}.")
    return notes


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _with_types(values: list[Any], texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column's `values` as numbers if all are; else its `texts`, with numbers beyond doubt."""
    types = {type(value) for value in values if value != ""}
    if types <= {int, float, timedelta}:
        return pa.chunked_array([[float(text) if text else None for text in texts.to_pylist()]])
    if not types & {float, timedelta}:
        return texts
    typed_in = pa.chunked_array([[v.strip() for v in values if isinstance(v, str)]], pa.string())
    mark = "," if styles(typed_in, "number")[0] == {","} else "."
    cells = [
        text
        if not isinstance(value, float | timedelta)
        else (text + "0" * bool(_LIKE_THOUSANDS.fullmatch(text))).replace(".", mark)
        for value, text in zip(values, texts.to_pylist(), strict=True)
    ]
    return pa.chunked_array([cells], pa.string())
