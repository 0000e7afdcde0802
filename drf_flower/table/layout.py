"""Finds the table among what people put around it: titles, blank rows, remarks and totals."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from drf_flower.limits import MAX_COLUMNS
from drf_flower.table.cells import NUMBER_LIKE
from drf_flower.table.reading import Reading, fold

HEAD_LINES = 100  # in which the separator and the header are looked for
BLOCK_CELLS = 2**21  # of a file that is not text
_RULE = re.compile(r"[-=–—+ ]{2,}")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class Block(msgspec.Struct):
    """Some rows of a file, as raw cells.

    Args:
        columns: The cells of every column of the file.
        positions: Each row's line or row number, for messages.
        skipped: A note for each line that was passed over.
    """

    columns: list[pa.ChunkedArray]
    positions: NDArray[np.int64]
    skipped: list[str] = []


class Source:
    """A file as blocks of raw cells. Each format has a subclass.

    Attributes:
        names: Each column's name, or "".
        notes: What was skipped or assumed in opening the file.
        unit: What a block's positions count.
        separator: That of delimited text.
        index: The columns that label rows, and so are no features.
        value_labels: By column, the label of each code, in the order of the codes.
    """

    names: list[str]
    notes: Sequence[str] = ()
    unit = "row"
    separator: str | None = None
    index: Collection[int] = ()
    value_labels: Mapping[int, Mapping[str, str]] = {}

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        """The rows in order. The columns in `numbers` may come parsed, to save time."""
        raise NotImplementedError


class Record(NamedTuple):
    """A row of stripped texts, with its first and last line."""

    first: int
    last: int
    cells: list[str]


def check_width(columns: int) -> None:
    """Refuse a file of this many `columns`, if they are too many."""
    if columns > MAX_COLUMNS:
        raise ValueError(f"the file has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


def count_numbers(cells: Iterable[str]) -> int:
    """How many of `cells` look like numbers."""
    return sum(bool(re.fullmatch(NUMBER_LIKE, cell)) for cell in cells)


def count_expected(cells: Iterable[str], expected: Collection[str]) -> int:
    """How many of `cells` are among the folded names in `expected`."""
    return sum(fold(cell) in expected for cell in cells)


def find_header(
    head: Sequence[Record], reading: Reading, expected: Collection[str], unit: str
) -> tuple[Record, list[str]]:
    """The record that names the columns, and notes on what is skipped around it.

    Args:
        head: The first records, from `reading.header_line` on if that is given.
        reading: The user's options.
        expected: Folded names that the header should hold.
        unit: "line" or "row", for messages.
    """
    filled = [sum(map(bool, record.cells)) for record in head]
    if not any(filled):
        raise ValueError(f"the file is empty from {unit} {reading.header_line or 1} on")
    # A title fills few cells; a header fills most.
    widths = sorted(count for count in filled if count)
    least = 0 if reading.header_line else widths[len(widths) * 3 // 4] / 2
    at = next(at for at, count in enumerate(filled) if count > least)
    check_width(len(head[at].cells))
    if not reading.header_line:
        at = _past_wide_titles(head, at, expected)
        _check_header(head[at], head[at + 1 :], reading.target, unit)
    note = f"Skipped the text above the header, {unit} {head[at].first}."
    header, notes = head[at], [note] * any(filled[:at])
    for below in head[at + 1 : at + 2]:
        if _RULE.fullmatch("".join(below.cells)):
            header = header._replace(last=below.last)
            notes.append(f"Skipped the dashes under the header, {unit} {below.first}.")
    return header, notes


def _past_wide_titles(head: Sequence[Record], first: int, expected: Collection[str]) -> int:
    """The first record from `first` on that has an expected name and no gaps; else `first`."""
    for at in range(first, len(head)) if expected else ():
        cells = head[at].cells
        if count_expected(cells, expected) and _nameless_column(cells, head[at + 1 :]) is None:
            is_header = at == first or not count_numbers(cells)
            return at if is_header and sum(map(bool, cells)) >= len(cells) / 2 else first
        if count_numbers(cells) > len(cells) / 2:
            break
    return first


def _nameless_column(names: list[str], below: Sequence[Record]) -> int | None:
    """The first column with cells but no name. The very first may be a saved index."""
    empty = (at for at, name in enumerate(names) if at and not name)
    return next((at for at in empty if any(any(r.cells[at : at + 1]) for r in below)), None)


def _check_header(header: Record, below: Sequence[Record], target: str | None, unit: str) -> None:
    names, place = header.cells, f"{unit} {header.first}"
    advice = f"pass --header-line with the {unit} that names the columns"
    has_target = target and not target.isdigit() and fold(target) in map(fold, names)
    counts_up = all(name == str(i) for i, name in enumerate(names[:-1])) and len(names) > 2
    if count_numbers(names) > len(names) / 2 and not has_target and not counts_up:
        raise ValueError(f"{place} holds numbers, not names: add a header, or {advice}")
    if (at := _nameless_column(names, below)) is not None:
        raise ValueError(f"column {at + 1} has no name on {place}: name it, or {advice}")


def data_rows(
    records: Iterable[Record], names: list[str], unit: str
) -> tuple[dict[int, list[str]], list[str]]:
    """The `records` that are rows under `names`, by line, and notes that count in this `unit`."""
    width, header = len(names), [fold(name) for name in names]
    named = max(at for at, name in enumerate(names, 1) if name)
    rows: dict[int, list[str]] = {}
    skipped = []
    for line, _, row in records:
        if not any(row):
            continue
        if fold(row[0]) == header[0] and list(map(fold, row[:named])) == header[:named]:
            while rows and width > 2 and not any(rows[next(reversed(rows))][1:]):
                skipped.append(f"Skipped a title, {unit} {rows.popitem()[0]}.")
            skipped.append(f"Skipped a repeat of the header, {unit} {line}.")
        elif len(row) == 1 and named > 2 and _is_prose(row[0]):
            skipped.append(f"Skipped a remark, {unit} {line}.")
        elif len(row) < named or any(row[width:]):
            raise ValueError(
                f"{unit} {line} has {len(row)} cells where the header has {width}: "
                "correct it, or check --separator and --header-line"
            )
        else:
            rows[line] = row[:width] + [""] * (width - len(row))
    return rows, skipped


def text_block(rows: Mapping[int, list[str]], width: int, skipped: list[str]) -> Block:
    """A block of `width` columns from `rows` of texts, by line. `skipped` are its notes."""
    cells = zip(*rows.values(), strict=True) if rows else [()] * width
    columns = [pa.chunked_array([column], pa.string()) for column in cells]
    return Block(columns, np.array(list(rows), np.int64), skipped)


def without_totals(block: Block, unit: str) -> Block:
    """A file's last `block` without a spreadsheet's totals, which leave some cells empty.

    The note counts in this `unit`.
    """
    if not len(block.positions) or not _TOTAL.fullmatch(str(block.columns[0][-1].as_py())):
        return block
    above = [cells[:-1] for cells in block.columns]
    is_category = above[0].type == pa.string() and block.columns[0][-1] in above[0].unique()
    if is_category or all(cells[-1].as_py() not in ("", None) for cells in block.columns):
        return block
    note = f"Skipped the totals, {unit} {block.positions[-1]}."
    return Block(above, block.positions[:-1], [*block.skipped, note])


def _is_prose(cell: str) -> bool:
    return not re.search("[,;\t|].*[,;\t|]", cell) and bool(re.search(r"[^\W\d]", cell))
