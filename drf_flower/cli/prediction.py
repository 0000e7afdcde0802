"""A raw file through a model and out as CSV, one block of rows at a time."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from drf_flower.cli.decisions import PLAIN, Wanted
from drf_flower.cli.model_reading import CategorySample, as_in_training, count_unknown, model_kinds
from drf_flower.cli.reasons import Reasons
from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.schema import Schema
from drf_flower.table.columns import as_text
from drf_flower.table.encoding import encode
from drf_flower.table.files import ParsedTable, count_notes, read_blocks
from drf_flower.table.inert import inert
from drf_flower.table.reading import Reading
from drf_flower.threads import in_order

_OUTPUT_CELLS = 2**20  # in a block, however many classes there are
_BLOCKS_AT_ONCE = 2  # so that the cores have work while one block is read, or turned into text
_HELD_BYTES = 2**24  # of output that waits in memory; more waits in a temporary file
_NEEDS_QUOTES = re.compile('[",;\t\r\n]')  # spreadsheets may split at semicolons and tabs too


def write_predictions(
    forest: Forest,
    path: Path,
    given: Reading,
    copy: Sequence[str],
    out: BinaryIO,
    wanted: Wanted = PLAIN,
    n_reasons: int | None = None,
    background: Path | None = None,
) -> list[str]:
    """Predict each row of a file, and return notes on what was skipped, assumed or unknown.

    Args:
        forest: The model.
        path: The file.
        given: Reading options, beside those that the model was trained with.
        copy: Columns of the file to put in front.
        out: Takes the CSV.
        wanted: What to say of each row.
        n_reasons: How many of each row's strongest reasons to add.
        background: The file that reasons compare rows with, in place of `path`.
    """
    schema, counts = forest.schema, Counter[str]()
    reading = as_in_training(schema, given)
    kinds = model_kinds(schema, path, reading)
    reasons, notes = None, list[str]()
    if n_reasons:
        read = partial(_encoded_blocks, schema, reading)
        reasons = Reasons(forest, n_reasons, path, background, read)
        notes.append(reasons.note)
    blocks = read_blocks(path, reading, kinds, [*copy, *(kinds if reasons else ())])
    classes = list(map(as_text, schema.classes))
    labels = inert(classes).to_pylist()
    no_outputs = forest.outputs(np.empty((0, len(schema.columns))))
    header = [*copy, *wanted.columns(forest, no_outputs, labels)]
    header += reasons.header if reasons else []
    # pyarrow quotes all text or none.
    quoting = "needed" if copy or reasons or _NEEDS_QUOTES.search("".join(classes)) else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    step = reasons.block_rows if reasons else max(1, _OUTPUT_CELLS // schema.width)
    sample = CategorySample(schema)
    last: ParsedTable

    def as_csv(values: Array, copied: list[Any]) -> pa.Buffer:
        outputs = forest.outputs(values, n_jobs=-1)
        predicted = list(wanted.columns(forest, outputs, labels).values())
        if reasons:
            cells = dict(zip(kinds, copied[len(copy) :], strict=True))
            predicted += reasons.columns(values, outputs, *_as_shown(schema, cells))
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table([*copied[: len(copy)], *predicted], header), text, options)
        return text.getvalue()

    def tasks() -> Iterator[Callable[[], pa.Buffer]]:
        nonlocal last
        for last in blocks:
            values, copied = encode(schema, last.X), list(map(inert, last.copied))
            counts.update(count_unknown(schema, last, values))
            sample.add(last)
            for rows in (slice(first, first + step) for first in range(0, len(values), step)):
                yield partial(as_csv, values[rows], [column[rows] for column in copied])

    # Only the whole file shows whether a column is mostly unknown, so the rows wait for that.
    with (
        _held_back(out) if sample.places else nullcontext(out) as sink,
        closing(in_order(tasks(), _BLOCKS_AT_ONCE)) as texts,
    ):
        for at, text in enumerate(texts):
            if at == 0:  # not before, so that a file that cannot be read leaves no output
                sink.write(",".join(map(_quoted, inert(header).to_pylist())).encode() + b"\n")
            sink.write(text)
        sample.refuse_unknown()
    absent = [
        column.name for column in schema.columns if column.optional and column.name not in kinds
    ]
    notes += [f"Optional column {name!r} is absent: it counts as missing." for name in absent]
    return last.notes + notes + count_notes(counts)


@contextmanager
def _held_back(out: BinaryIO) -> Iterator[IO[bytes]]:
    """A file whose contents reach `out` at the end, unless there was an error."""
    with SpooledTemporaryFile(_HELD_BYTES) as held:
        yield held
        held.seek(0)
        shutil.copyfileobj(held, out)


def _encoded_blocks(schema: Schema, reading: Reading, path: Path) -> Iterator[Array]:
    for block in read_blocks(path, reading, model_kinds(schema, path, reading)):
        yield encode(schema, block.X)


def _as_shown(schema: Schema, cells: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The name of each of the model's columns, and its `cells`: none, if it is absent."""
    names = list(cells) if len(cells) == len(schema.columns) else schema.names
    absent = pa.chunked_array([pa.nulls(len(next(iter(cells.values()))), pa.string())])
    return inert(names), [cells.get(name, absent) for name in names]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if _NEEDS_QUOTES.search(name) else name
