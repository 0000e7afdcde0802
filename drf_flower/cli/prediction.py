"""A raw file through a model and out as CSV, one block of rows at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from msgspec.structs import asdict, replace

from drf_flower.cli.reasons import Reasons
from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.schema import Schema
from drf_flower.table.columns import as_text
from drf_flower.table.encoding import encode, in_schema_order
from drf_flower.table.files import ParsedTable, column_names, read_blocks
from drf_flower.table.reading import Kind, Reading, fold

_OUTPUT_CELLS = 2**21  # at once, however many classes there are
_FORMULA, _NUMBER = r"^(\s*[-=+@]|[\t\r])", r"^[-+]?\d*[.,]?\d+([eE][-+]?\d+)?$"
_NEEDS_QUOTES = re.compile('[",;\t\r\n]')  # spreadsheets may split at semicolons and tabs too


def write_predictions(
    forest: Forest,
    path: Path,
    given: Reading,
    copy: Sequence[str],
    out: BinaryIO,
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
        n_reasons: How many of each row's strongest reasons to add.
        background: The file that reasons compare rows with, in place of `path`.
    """
    schema, counts = forest.schema, Counter[str]()
    reading = _as_in_training(schema, given)
    kinds = _kinds(schema, path, reading)
    reasons, notes = None, list[str]()
    if n_reasons:
        read = partial(_encoded_blocks, schema, reading)
        reasons = Reasons(forest, n_reasons, path, background, read)
        notes.append(reasons.note)
    blocks = read_blocks(path, reading, kinds, [*copy, *(kinds if reasons else ())])
    classes = list(map(as_text, schema.classes))
    as_written = replace(schema.task, classes=tuple(_inert(classes).to_pylist()))
    no_outputs = forest.outputs(np.empty((0, len(schema.columns))))
    header = [*copy, "prediction", *schema.task.details(no_outputs)]
    header += reasons.header if reasons else []
    # pyarrow quotes all text or none.
    quoting = "needed" if copy or reasons or _NEEDS_QUOTES.search("".join(classes)) else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    step = reasons.block_rows if reasons else max(1, _OUTPUT_CELLS // schema.width)
    for at, block in enumerate(_read_ahead(blocks)):
        values, copied = encode(schema, block.X), list(map(_inert, block.copied))
        copied, cells = copied[: len(copy)], dict(zip(kinds, copied[len(copy) :], strict=False))
        counts.update(_unknown(schema, block, values))
        if at == 0:  # not before, so that a file that cannot be read leaves no output
            out.write(",".join(map(_quoted, _inert(header).to_pylist())).encode() + b"\n")
        for rows in (slice(first, first + step) for first in range(0, len(values), step)):
            outputs = forest.outputs(values[rows], n_jobs=-1)
            predicted = [as_written.predictions(outputs), *schema.task.details(outputs).values()]
            if reasons:
                predicted += reasons.columns(values[rows], outputs, *_as_shown(schema, cells, rows))
            table = pa.table([*(column[rows] for column in copied), *predicted], header)
            pyarrow.csv.write_csv(table, out, options)
    absent = [
        column.name for column in schema.columns if column.optional and column.name not in kinds
    ]
    notes += [f"Optional column {name!r} is absent: it counts as missing." for name in absent]
    return block.notes + notes + [f"{what}: {count:,}." for what, count in counts.items() if count]


def _encoded_blocks(schema: Schema, reading: Reading, path: Path) -> Iterator[Array]:
    for block in read_blocks(path, reading, _kinds(schema, path, reading)):
        yield encode(schema, block.X)


def _as_shown(schema: Schema, cells: dict[str, Any], rows: slice) -> tuple[Any, list[Any]]:
    """The name of each of the model's columns, and its `cells` in `rows`: none, if it is absent."""
    names = list(cells) if len(cells) == len(schema.columns) else schema.names
    texts = {name: column[rows] for name, column in cells.items()}
    absent = pa.chunked_array([pa.nulls(len(next(iter(texts.values()))), pa.string())])
    return _inert(names), [texts.get(name, absent) for name in names]


def _inert(texts: Any) -> Any:
    """Spreadsheets show a cell that starts with an apostrophe, and do not run it."""
    cells = pa.array(texts, pa.string()) if isinstance(texts, list) else texts
    runs = pc.and_not(*(pc.match_substring_regex(cells, form) for form in (_FORMULA, _NUMBER)))
    return pc.if_else(runs, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if _NEEDS_QUOTES.search(name) else name


def _unknown(schema: Schema, block: ParsedTable, values: Array) -> dict[str, int]:
    missing = np.isnan(values)
    counts = {"Rows with no value to predict from": int(missing.all(axis=1).sum())}
    given = in_schema_order(schema, block.X, "the model")
    for at, column in enumerate(schema.columns):
        if column.kind == "category":
            what = f"Cells of {column.name!r} taken as missing, as the model does not know them"
            counts[what] = int((missing[:, at] & given.iloc[:, at].notna()).sum())
        elif column.bounds:
            outside = (values[:, at] < column.bounds[0]) | (values[:, at] > column.bounds[1])
            counts[f"Values of {column.name!r} outside the model's range"] = int(outside.sum())
    return counts


def _as_in_training(schema: Schema, given: Reading) -> Reading:
    """The model's options. Given markers and number columns add to them; the rest replace them."""
    trained, defaults = schema.reading or Reading(), asdict(Reading())
    changes = {name: value for name, value in asdict(given).items() if value != defaults[name]}
    changes["numbers"] = trained.numbers + given.numbers
    changes["categories"] = tuple(c.name for c in schema.columns if "NA" in c.categories)
    changes["missing"] = trained.missing | {
        name: trained.missing.get(name, ()) + markers for name, markers in given.missing.items()
    }
    return replace(trained, **changes)


def _kinds(schema: Schema, path: Path, reading: Reading) -> dict[str, Kind]:
    """The file's columns that the model needs. One trained on an array takes them by position."""
    names = schema.names
    if not schema.named and not set(names) <= set(in_file := column_names(path, reading)):
        if len(in_file) != len(names):
            raise ValueError(
                f"{path} has {len(in_file)} columns. The model's have no names, so it takes "
                f"exactly {len(names)}, in the order of training"
            )
        names = in_file
    absent = {fold(column.name) for column in schema.columns if column.optional}
    if absent:
        absent -= set(map(fold, column_names(path, reading)))
    columns = zip(names, schema.columns, strict=True)
    return {name: column.kind for name, column in columns if fold(name) not in absent}


def _read_ahead(blocks: Iterator[ParsedTable]) -> Iterator[ParsedTable]:
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = reader.submit(next, blocks, None)
            yield block
