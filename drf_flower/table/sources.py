"""Cuts delimited text and Parquet files into blocks of raw cells, under their column names.

Arrow gets its own files and buffers, never Python's: a thread of Arrow's that lets go of a Python
object while the interpreter exits aborts the process (apache/arrow#34314).
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import TextIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from drf_flower.limits import MAX_COLUMNS
from drf_flower.table.cells import MISSING, NUMBER_LIKE
from drf_flower.table.reading import Reading, fold

BLOCK_SIZE = 2**23  # characters of text; wide files take up to four times as many
HEAD_LINES = 100  # in which the separator and the header are looked for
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


class ParquetSource:
    """The Parquet file at `path`."""

    unit = "row"
    separator = None

    def __init__(self, path: Path) -> None:
        self.path = path
        with pa.OSFile(str(path)) as file:
            names = pyarrow.parquet.read_schema(file).names
        self.names = ["" if name.startswith("__index_level_") else name.strip() for name in names]
        self.notes: list[str] = []
        _check_width(len(names))

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        """The file's rows in order. `numbers` is ignored, since the columns have their types."""
        start, rows = 1, max(256, BLOCK_SIZE // 4 // max(1, len(self.names)))
        with pa.OSFile(str(self.path)) as file:
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**14, pre_buffer=False)
            for batch in parquet.iter_batches(rows):
                yield Block(pa.table(batch).columns, np.arange(start, start + len(batch)))
                start += len(batch)


class TextSource:
    """The text file at `path`. Its separator and header are found unless `reading` has them."""

    unit = "line"

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.encoding = path, reading.encoding
        start = (reading.header_line or 1) - 1
        with self._open() as file:
            head, size = [], 0
            for line in islice(file, start, start + HEAD_LINES):
                head.append(line)
                if (size := size + len(line)) > 2**20 and len(head) > 10:
                    break
            self.separator = reading.separator or max("\t;|,", key=lambda s: _regularity(head, s))
            rows = list(islice(_records(chain(head, file), self.separator, start), len(head)))
        filled = [sum(map(bool, row)) for _, _, row in rows]
        if not any(filled):
            raise ValueError(f"the file is empty from line {start + 1} on")
        # A title fills few cells; a header fills most.
        widths = sorted(count for count in filled if count)
        least = 0 if reading.header_line else widths[len(widths) * 3 // 4] / 2
        at = next(i for i, count in enumerate(filled) if count > least)
        first, self.header_end, self.names = rows[at]
        _check_width(len(self.names))
        self.notes = [f"Skipped the text above the header, line {first}."] * any(filled[:at])
        if not reading.header_line:
            self._check_header(first, [row for _, _, row in rows[at + 1 :]], reading.target)

    def _check_header(self, line: int, below: list[list[str]], target: str | None) -> None:
        names, advice = self.names, "pass --header-line with the line that names the columns"
        numeric = sum(bool(re.fullmatch(NUMBER_LIKE, name)) for name in names)
        has_target = target and not target.isdigit() and fold(target) in map(fold, names)
        counts_up = all(name == str(i) for i, name in enumerate(names[:-1])) and len(names) > 2
        if numeric > len(names) / 2 and not has_target and not counts_up:
            raise ValueError(f"line {line} holds numbers, not names: add a header, or {advice}")
        for i, name in enumerate(names[1:], 1):
            if not name and any(any(row[i : i + 1]) for row in below):
                raise ValueError(f"column {i + 1} has no name on line {line}: name it, or {advice}")

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            encoding = "utf-8-sig" if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
            with self.path.open(encoding=encoding) as file:
                yield file
        except UnicodeError:
            raise ValueError(
                f"the file is neither Parquet nor {self.encoding} text: save it as UTF-8 CSV, "
                "or pass --encoding, such as cp1252 or utf-16"
            ) from None
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is not a known encoding") from None

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        """Cells are text, but for the columns in `numbers` where they parse as they stand."""
        size = BLOCK_SIZE * min(4, 1 + len(self.names) // 1000)
        with self._open() as file:
            done = sum(1 for _ in islice(file, self.header_end))
            while text := file.read(size) + file.readline():
                lines = text.count("\n") + (not text.endswith("\n"))
                columns = self._parse_regular(text, lines, numbers)
                if numbers and not columns:
                    columns = self._parse_regular(text, lines, ())
                if columns:
                    block = Block(columns, np.arange(done + 1, done + lines + 1))
                    done += lines
                else:
                    # A quoted cell may run on past the block's end.
                    block, done = self._parse_untidy(chain(io.StringIO(text), file), done, lines)
                yield _without_totals(block) if len(text) < size else block

    def _parse_regular(self, text: str, lines: int, numbers: Collection[int]) -> list[pa.Array]:
        """The columns, at native speed, if each line is one row of data; otherwise nothing."""
        last_line = text[text.rfind("\n", 0, -1) + 1 :]
        if '"' in text and (last_line.count('"') % 2 or f'{self.separator} "' in text):
            return []
        types = {
            str(i): pa.float64() if i in numbers else pa.string() for i in range(len(self.names))
        }
        data = pa.py_buffer(text.encode())
        owned = pa.allocate_buffer(len(data))
        pa.FixedSizeBufferWriter(owned).write(data)
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.BufferReader(owned),
                pyarrow.csv.ReadOptions(
                    column_names=list(types), block_size=max(2**20, 2**11 * len(types))
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=MISSING),
            )
            columns: list[pa.Array] = table.columns
            if len(table) == lines and not self._has_remarks(columns):
                return columns
        return []

    def _has_remarks(self, columns: list[pa.ChunkedArray]) -> bool:
        """Whether some row may be blank, a title, or the header again."""
        first = columns[0]
        if first.type == pa.string() and self.names[0]:
            first = pc.utf8_lower(pc.utf8_trim_whitespace(first))
            if pc.any(pc.equal(first, self.names[0].lower())).as_py():
                return True
        blank = pa.scalar(True)
        for cells in columns[1:] or columns:
            is_text = cells.type == pa.string()
            empty = pc.equal(pc.utf8_trim_whitespace(cells), "") if is_text else cells.is_null()
            if not pc.any(blank := pc.and_(blank, empty)).as_py():
                return False
        return True

    def _parse_untidy(self, lines: Iterable[str], done: int, count: int) -> tuple[Block, int]:
        """The rows that start in the next `count` lines, and the last line that they take."""
        width, header = len(self.names), [fold(name) for name in self.names]
        named = max(i for i, name in enumerate(self.names, 1) if name)
        rows: dict[int, list[str]] = {}
        skipped, last = [], done
        for line, last, row in _records(lines, self.separator, done):
            if not any(row):
                pass
            elif fold(row[0]) == header[0] and list(map(fold, row[:named])) == header[:named]:
                while rows and width > 2 and not any(rows[next(reversed(rows))][1:]):
                    skipped.append(f"Skipped a title, line {rows.popitem()[0]}.")
                skipped.append(f"Skipped a repeat of the header, line {line}.")
            elif len(row) == 1 and named > 2 and _is_prose(row[0]):
                skipped.append(f"Skipped a remark, line {line}.")
            elif len(row) < named or any(row[width:]):
                raise ValueError(
                    f"line {line} has {len(row)} cells where the header has {width}: "
                    "correct it, or check --separator and --header-line"
                )
            else:
                rows[line] = row[:width] + [""] * (width - len(row))
            if last >= done + count:
                break
        cells = zip(*rows.values(), strict=True) if rows else [()] * width
        columns = [pa.chunked_array([column], pa.string()) for column in cells]
        return Block(columns, np.array(list(rows), np.int64), skipped), last


def open_source(path: Path, reading: Reading) -> ParquetSource | TextSource:
    """The file at `path`, as Parquet if it is that, and otherwise as text under `reading`."""
    if not path.is_file():
        raise ValueError("this is not a file" if path.exists() else "there is no such file")
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" and path.suffix.lower() not in (".csv", ".tsv")
    return ParquetSource(path) if is_parquet else TextSource(path, reading)


def _records(
    lines: Iterable[str], separator: str, done: int
) -> Iterator[tuple[int, int, list[str]]]:
    """Each record's first line, last line and stripped cells. Reads no line ahead."""
    lines, again = tee(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    first = done + 1
    try:
        for row in reader:
            last = done + reader.line_num
            taken = list(islice(again, last - first + 1))
            if last > first:  # an open quote would swallow the rows below it
                next(csv.reader(taken, reader.dialect, strict=True))
            yield first, last, [cell.strip() for cell in row]
            first = last + 1
    except csv.Error:
        raise ValueError(
            f"a cell on line {first} opens a quote and never closes it, or is too long"
        ) from None


def _regularity(head: list[str], separator: str) -> tuple[int, bool]:
    """How many rows this separator cuts into the usual number of cells. Commas win if none."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        rows = csv.reader(head, delimiter=separator, skipinitialspace=True)
        widths.update(len(row) for row in rows if row)
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    return (count, False) if width > 1 else (0, separator == ",")


def _without_totals(block: Block) -> Block:
    """Drops a spreadsheet's totals from a file's last block. They leave some cells empty."""
    if not len(block.positions) or not _TOTAL.fullmatch(str(block.columns[0][-1].as_py())):
        return block
    above = [cells[:-1] for cells in block.columns]
    is_category = above[0].type == pa.string() and block.columns[0][-1] in above[0].unique()
    if is_category or all(cells[-1].as_py() not in ("", None) for cells in block.columns):
        return block
    note = f"Skipped the totals, line {block.positions[-1]}."
    return Block(above, block.positions[:-1], [*block.skipped, note])


def _is_prose(cell: str) -> bool:
    return not re.search("[,;\t|].*[,;\t|]", cell) and bool(re.search(r"[^\W\d]", cell))


def _check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"the file has {columns:,} columns; the limit is {MAX_COLUMNS:,}")
