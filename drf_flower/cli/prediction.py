"""A raw file through a model and out as CSV, one block of rows at a time."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
from msgspec.structs import asdict, replace

from drf_flower.forest.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.table.encoding import encode
from drf_flower.table.files import Table, column_names, read_blocks
from drf_flower.table.reading import Reading
from drf_flower.table.schema import Kind, Schema, as_text

_OUTPUT_CELLS = 2**21  # at once, however many classes there are
_FORMULA = re.compile(r"(?![-+]?\d*\.?\d+([eE][-+]?\d+)?\Z)(\s*[-=+@]|[\t\r])")


def as_cell(text: str) -> str:
    """Spreadsheets show a cell that starts with an apostrophe, and do not run it."""
    return f"'{text}" if _FORMULA.match(text) else text


def write_predictions(forest: Forest, path: Path, given: Reading, out: BinaryIO) -> list[str]:
    """Returns notes on what was skipped, assumed or unknown."""
    schema, unseen = forest.schema, Counter[str]()
    reading = _as_in_training(schema, given)
    blocks = read_blocks(path, reading, _kinds(schema, path, reading))
    labels = [as_cell(as_text(label)) for label in schema.classes]
    header = ["prediction", *(f"p_{as_text(label)}" for label in schema.classes)]
    # pyarrow quotes all text or none.
    quoting = "needed" if re.search('[",;\t\r\n]', "".join(labels)) else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    step = max(1, _OUTPUT_CELLS // schema.width)
    for at, block in enumerate(_read_ahead(blocks)):
        values = encode(schema, block.X)
        for place, column in enumerate(schema.columns):
            if column.kind == "category":
                unknown = np.isnan(values[:, place]) & block.X.iloc[:, place].notna()
                unseen[column.name] += unknown.sum()
        if at == 0:  # not before, so that a file that cannot be read leaves no output
            out.write(_line(header))
        for first in range(0, len(values), step):
            outputs = forest.outputs(values[first : first + step], n_jobs=-1)
            pyarrow.csv.write_csv(pa.table(_columns(outputs, labels), header), out, options)
    return block.notes + [
        f"Cells of {name!r} taken as missing, as the model does not know their value: {count:,}."
        for name, count in unseen.items()
        if count
    ]


def _as_in_training(schema: Schema, given: Reading) -> Reading:
    """The model's options. Given markers and number columns add to them; the rest replace them."""
    trained, defaults = schema.reading or Reading(), asdict(Reading())
    changes = {name: value for name, value in asdict(given).items() if value != defaults[name]}
    changes["numbers"] = trained.numbers + given.numbers
    changes["missing"] = trained.missing | {
        name: trained.missing.get(name, ()) + markers for name, markers in given.missing.items()
    }
    return replace(trained, **changes)


def _kinds(schema: Schema, path: Path, reading: Reading) -> dict[str, Kind]:
    """The file's columns that the model needs. One trained on an array takes them by position."""
    names = schema.names
    if not schema.named and not set(names) <= set(found := column_names(path, reading)):
        if len(found) != len(names):
            raise ValueError(
                f"{path} has {len(found)} columns. The model's have no names, so it takes "
                f"exactly {len(names)}, in the order of training"
            )
        names = found
    return {name: column.kind for name, column in zip(names, schema.columns, strict=True)}


def _read_ahead(blocks: Iterator[Table]) -> Iterator[Table]:
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = reader.submit(next, blocks, None)
            yield block


def _line(cells: Sequence[str]) -> bytes:
    line = io.StringIO()
    # A spreadsheet that splits at semicolons must not find a formula inside a class name.
    quoting: Any = csv.QUOTE_ALL if re.search("[;\t\r]", "".join(cells)) else csv.QUOTE_MINIMAL
    csv.writer(line, lineterminator="\n", quoting=quoting).writerow(cells)
    return line.getvalue().encode()


def _columns(outputs: Array, labels: list[str]) -> list[Any]:
    if not labels:
        return [outputs]
    return [pa.array(labels).take(outputs.argmax(axis=1)), *np.ascontiguousarray(outputs.T)]
