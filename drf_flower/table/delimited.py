"""Cuts delimited text into blocks of raw cells, under their column names.

Arrow gets its own files and buffers, never Python's: a thread of Arrow's that lets go of a Python
object while the interpreter exits aborts the process (apache/arrow#34314).
"""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from drf_flower.table import layout
from drf_flower.table.cells import MISSING
from drf_flower.table.layout import Block, Record, Source
from drf_flower.table.reading import Reading

BLOCK_SIZE = 2**23  # characters of text; wide files take up to four times as many


class TextSource(Source):
    """The text file at `path`. Its separator and header are found unless `reading` has them.

    The header should hold the folded names `expected`.
    """

    unit = "line"
    separator: str

    def __init__(self, path: Path, reading: Reading, expected: Collection[str]) -> None:
        self.path, self.encoding = path, reading.encoding
        start, last_comment = (reading.header_line - 1, "") if reading.header_line else self._top()
        with self._open() as file:
            head, size = [], 0
            for line in islice(file, start, start + layout.HEAD_LINES):
                head.append(line)
                if (size := size + len(line)) > 2**20 and len(head) > 10:
                    break
            self.separator = reading.separator or max("\t;|,", key=lambda s: _regularity(head, s))
            records = list(islice(_records(chain(head, file), self.separator, start), len(head)))
        if last_comment and records:
            with suppress(ValueError):  # a comment may hold anything
                comment = next(_records([last_comment], self.separator, start - 1))
                if _names_columns(comment.cells, records[0].cells, expected):
                    records.insert(0, comment)
                    start -= 1
        header, self.notes = layout.find_header(records, reading, expected, self.unit)
        self.header_end, self.names = header.last, header.cells
        if last_comment and start:
            self.notes = [f"Skipped the comments that end on line {start}.", *self.notes]

    def _top(self) -> tuple[int, str]:
        """The number of the last line of comment at the file's top, and that line."""
        last = 0, ""
        with self._open() as file:
            for number, line in enumerate(file, 1):
                if line.startswith(("#", '"#')):
                    last = number, line
                elif line.strip():
                    return last
        return 0, ""  # every row starts with #, as in #1 and #2

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            encoding = "utf-8-sig" if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
            with self.path.open(encoding=encoding) as file:
                yield file
        except UnicodeError:
            others = [name for name in ("cp1252", "utf-16") if name != self.encoding.lower()]
            raise ValueError(
                f"the file is not {self.encoding} text: save it as UTF-8 CSV, or pass "
                f"--encoding, such as {' or '.join(others)}"
            ) from None
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is not a known encoding") from None

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        """Cells are text, but for the columns in `numbers` where they parse as they stand."""
        size = BLOCK_SIZE * min(4, 1 + len(self.names) // 1000)
        with self._open() as file:
            done = sum(1 for _ in islice(file, self.header_end))
            while text := file.read(size) + file.readline():
                owned = pa.scalar(text, pa.large_string()).as_buffer()
                lines = int(np.count_nonzero(np.frombuffer(owned, np.uint8) == ord("\n")))
                lines += not text.endswith("\n")
                columns = self._parse_regular(text, owned, lines, numbers)
                if numbers and not columns:
                    columns = self._parse_regular(text, owned, lines, ())
                if columns:
                    block = Block(columns, np.arange(done + 1, done + lines + 1))
                    done += lines
                else:
                    # A quoted cell may run on past the block's end.
                    block, done = self._parse_untidy(chain(io.StringIO(text), file), done, lines)
                yield layout.without_totals(block, self.unit) if len(text) < size else block

    def _parse_regular(
        self, text: str, owned: pa.Buffer, lines: int, numbers: Collection[int]
    ) -> list[pa.Array]:
        """The columns, at native speed, if each line is one row of data; otherwise nothing.

        `owned` is the `text` in Arrow's own memory.
        """
        last_line = text[text.rfind("\n", 0, -1) + 1 :]
        if '"' in text and (last_line.count('"') % 2 or f'{self.separator} "' in text):
            return []
        types = {
            str(i): pa.float64() if i in numbers else pa.string() for i in range(len(self.names))
        }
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
        last = done

        def records() -> Iterator[Record]:
            nonlocal last
            for record in _records(lines, self.separator, done):
                yield record
                if (last := record.last) >= done + count:
                    return

        rows, skipped = layout.data_rows(records(), self.names, self.unit)
        return layout.text_block(rows, len(self.names), skipped), last


def _names_columns(comment: list[str], below: list[str], expected: Collection[str]) -> bool:
    """Whether a line that starts with # is itself the header, as in `#,age` or NumPy's `# x,y`."""
    if len(comment) != len(below) or layout.count_expected(below, expected):
        return False
    return bool(layout.count_expected(comment, expected) or layout.count_numbers(below))


def _records(lines: Iterable[str], separator: str, done: int) -> Iterator[Record]:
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
            yield Record(first, last, [cell.strip() for cell in row])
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
