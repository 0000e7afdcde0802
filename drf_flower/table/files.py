"""The one reader of CSV, TSV and Parquet files. docs/files.md gives its rules."""

import difflib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from drf_flower.limits import MAX_CATEGORIES, MAX_CLASSES
from drf_flower.table import cells
from drf_flower.table.reading import Kind, Reading, fold
from drf_flower.table.sources import Block, open_source

_DEFAULTS = Reading()
_STYLE_OPTIONS: dict[Kind, str] = {"number": "--decimal", "date": "--dates"}


class ParsedTable(msgspec.Struct, frozen=True):
    """A file's rows, or a block of them.

    Args:
        X: The features.
        y: The targets, if a target was named.
        notes: What was skipped or assumed, from the start of the file.
        reading: The options, with what the file settled.
        copied: The columns that were asked for as plain text.
    """

    X: pd.DataFrame
    y: pd.Series | None
    notes: list[str]
    reading: Reading
    copied: list[pa.ChunkedArray] = []


def read_table(path: str | os.PathLike[str], reading: Reading = _DEFAULTS) -> ParsedTable:
    """The whole file at `path`, read as `reading` says. Rows with no label are left out."""
    with _naming(path):
        reader = _Reader(Path(path), reading, None)
        frames = [frame for frame, _ in reader.frames()]
        for column in reader.columns:
            if column.kind == "category" and len(frames) > 1:
                names = sorted(set().union(*(f[column.name].cat.categories for f in frames)))
                for frame in frames:
                    frame[column.name] = frame[column.name].cat.set_categories(names)
        return reader.table(pd.concat(frames, ignore_index=True))


def read_blocks(
    path: str | os.PathLike[str],
    reading: Reading = _DEFAULTS,
    kinds: Mapping[str, Kind] | None = None,
    copy: Sequence[str] = (),
) -> Iterator[ParsedTable]:
    """Read a file in bounded memory, as blocks whose columns have the same kinds.

    Args:
        path: The file.
        reading: The options for reading it.
        kinds: For prediction, a model's columns. Blocks hold just those, of every row, unlabelled.
        copy: Columns to pass on as they are written.
    """
    with _naming(path):
        reader = _Reader(Path(path), reading, kinds)
        copied = [reader.find(name, "--copy names")[0] for name in copy]
        for frame, block in reader.frames(as_text=copied):
            texts = [block.columns[index].cast(pa.string()) for index in copied]
            yield msgspec.structs.replace(reader.table(frame), copied=texts)


def column_names(path: str | os.PathLike[str], reading: Reading = _DEFAULTS) -> list[str]:
    """The names in the header of the file at `path`, read as `reading` says."""
    with _naming(path):
        return [name for name in open_source(Path(path), reading).names if name]


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error


class _Column(msgspec.Struct):
    name: str
    index: int
    markers: tuple[str, ...]
    forced_number: bool
    kind: Kind | None
    style: str | None = None  # its decimal mark or date order


class _Reader:
    def __init__(self, path: Path, reading: Reading, kinds: Mapping[str, Kind] | None) -> None:
        self.reading = reading
        self.source = open_source(path, reading)
        self.notes = list(self.source.notes)
        self.counts: Counter[str] = Counter()
        self.styles: dict[Kind, str | None] = {"number": reading.decimal, "date": reading.dates}
        self.target: _Column | None = None
        self.places: dict[str, list[int]] = {}
        for index, name in enumerate(self.source.names):
            self.places.setdefault(fold(name), []).append(index)
        self.columns = self._choose_columns(kinds)
        self._settle()

    def find(self, name: str, need: str) -> list[int]:
        if fold(name) not in self.places:
            names = self.source.names
            close = difflib.get_close_matches(name, names, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {str(names)[:200]}"
            raise ValueError(f"there is no column {name!r}, which {need}; {hint}")
        return self.places[fold(name)]

    def _choose_columns(self, kinds: Mapping[str, Kind] | None) -> list[_Column]:
        reading, names = self.reading, self.source.names
        numbers, categories = set(map(fold, reading.numbers)), set(map(fold, reading.categories))
        wanted: dict[str, Kind | None] = dict(kinds or {})
        if kinds is None:
            for option, given in {
                "--target": [reading.target] if reading.target else [],
                "--drop": reading.drop,
                "--missing": [name for name in reading.missing if name != "*"],
                "--category": reading.categories,
                "--number": reading.numbers,
            }.items():
                for name in given:
                    self.find(name, f"{option} names")
            if both := numbers & categories:
                raise ValueError(f"--number and --category both name {min(both)!r}")
            dropped = {"", *map(fold, reading.drop)}
            if reading.target and fold(reading.target) in dropped:
                raise ValueError(f"--drop names the target, {reading.target!r}")
            forced: dict[str, Kind] = dict.fromkeys(numbers, "number")
            forced.update(dict.fromkeys(categories, "category"))
            wanted = {name: forced.get(fold(name)) for name in names if fold(name) not in dropped}
            self.counts["Columns left out for having no name"] = len(self.places.get("", []))

        columns = []
        for name, kind in wanted.items():
            key, (index, *others) = fold(name), self.find(name, "the model needs")
            if others:
                raise ValueError(f"columns {index + 1} and {others[0] + 1} are both named {name!r}")
            columns.append(_Column(name, index, reading.markers(name), key in numbers, kind))
            if kinds is None and reading.target and key == fold(reading.target):
                self.target = columns[-1]
        if len(columns) <= (self.target is not None):
            raise ValueError("there are no columns to learn from: check --separator and --drop")
        return columns

    def _cells(self, column: _Column, block: Block) -> pa.ChunkedArray:
        raw = block.columns[column.index]
        if pa.types.is_nested(raw.type):
            raise ValueError(f"column {column.name!r} holds lists or records: pass --drop")
        found = cells.clean(raw, column.markers)
        if column is self.target and self.reading.labels:
            classes = {cells.spell(old, ","): new for old, new in self.reading.labels.items()}
            labels = cells.respell(found, ",").map(lambda x: classes.get(x, x), na_action="ignore")
            found = pa.chunked_array(
                [pa.array(labels.astype(object), pa.string(), from_pandas=True)]
            )
        return found

    def _settle(self) -> None:
        """Fixes each column's kind and style from the first block in which it has values."""
        samples: list[tuple[_Column, pa.ChunkedArray]] = []
        if self.target and self.reading.labels:
            classes = pa.chunked_array([list(self.reading.labels.values())])
            if cells.plain_numbers(classes) is None:
                self.target.kind = "category"
        waiting = self.columns
        for block in self.source.blocks():
            empty = []
            for column in waiting:
                found = self._cells(column, block)
                if pa.types.is_dictionary(block.columns[column.index].type):
                    column.kind = column.kind or "category"
                if found.null_count < len(found):
                    if column.kind is None:
                        column.kind = cells.infer_kind(found)
                        if column.kind == "category" and (doubt := cells.doubt(found)):
                            self.notes.append(f"Column {column.name!r} holds categories: {doubt}.")
                    samples.append((column, found))
                elif column.kind is None:
                    empty.append(column)
            if not (waiting := empty):
                break
        for column in waiting:
            column.kind = "number"
            self.notes.append(f"Column {column.name!r} has no values.")
        if self.target and self.target.kind == "date":
            self.target.kind = "category"
        for kind in self.styles:
            self._settle_style(kind, [pair for pair in samples if pair[0].kind == kind])

    def _settle_style(self, kind: Kind, samples: list[tuple[_Column, pa.ChunkedArray]]) -> None:
        """A column's own cells decide; failing that the other columns; failing that the option."""
        plain = (cells.plain_numbers(found) is not None for _, found in samples)
        if kind == "number" and self._points_are_decimal() and all(plain):
            return
        proofs = [cells.styles(found, kind)[0] for _, found in samples]
        shown, given = set().union(*proofs), self.styles[kind]
        usual = self.styles[kind] = shown.pop() if len(shown) == 1 else given
        for (column, _), proof in zip(samples, proofs, strict=True):
            column.style = proof.pop() if len(proof) == 1 else usual
        if usual != given and (given or usual != "."):
            self.notes.append(f"Read with {_STYLE_OPTIONS[kind]} {usual!r}, as the cells show.")

    def _points_are_decimal(self, style: str | None = None) -> bool:
        """Whether 1.234 is near 1. Files with semicolons come from places where it may not be."""
        mark = style or self.styles["number"]
        return mark == "." if mark else self.source.separator != ";"

    def frames(self, as_text: Sequence[int] = ()) -> Iterator[tuple[pd.DataFrame, Block]]:
        plain = {
            column.index
            for column in self.columns
            if column.kind == "number" and self._points_are_decimal(column.style)
        }
        rows = 0
        for block in self.source.blocks(plain - set(as_text)):
            self.notes += block.skipped[: max(0, 100 - len(self.notes))]
            frame = pd.DataFrame({c.name: self._convert(c, block) for c in self.columns})
            if self.target and (unlabelled := frame[self.target.name].isna()).any():
                self.counts["Rows left out for having no label"] += int(unlabelled.sum())
                frame = frame[~unlabelled].reset_index(drop=True)
            if len(frame):
                rows += len(frame)
                yield frame, block
        if not rows:
            raise ValueError("the file has no rows" + " with a label" * bool(self.target))

    def _convert(self, column: _Column, block: Block) -> Any:
        found = self._cells(column, block)
        if column.kind == "category":
            return cells.respell(found, self.styles["number"])
        values: Any = None
        if column.kind == "number" and (
            cells.is_typed(found) or self._points_are_decimal(column.style)
        ):
            values = cells.plain_numbers(found)
            if values is not None and not np.isinf(values).any():
                return values
        found = cells.without_placeholders(found)
        if column.kind == "number" and (truths := cells.to_truths(found)) is not None:
            return truths
        if column.kind == "date":
            values = cells.to_dates(found, self._style(column, "date", found) or "dmy")
        elif values is None:
            decimal = self._style(column, "number", found) or "."
            values = cells.to_numbers(found, decimal, column.forced_number)
        bad = ~np.isfinite(values) & ~found.is_null(nan_is_null=True).to_numpy()
        if column.forced_number:
            self.counts[f"Cells of {column.name!r} taken as missing"] += int(bad.sum())
            return np.where(bad, np.nan, values)
        if bad.any():
            row, name = int(bad.argmax()), column.name
            cell = str(found[row].as_py())[:40]
            option = "--number" if column.kind == "number" else "--drop"
            raise ValueError(
                f"{self.source.unit} {block.positions[row]}: {cell!r} in column {name!r} is not a "
                f"{column.kind} like the others: correct it, or pass --missing "
                f"{f'{name}={cell}'!r}, {option} {name!r} or --category {name!r}"
            )
        return values

    def _style(self, column: _Column, kind: Kind, found: pa.ChunkedArray) -> str | None:
        if column.style is None:
            proof, example = cells.styles(found, kind)
            column.style = max(proof) if proof else self.styles[kind]
            if column.style is None and example:
                choices = "dmy or mdy" if kind == "date" else "'.' or ','"
                raise ValueError(
                    f"{example!r} in column {column.name!r} can be read two ways: "
                    f"pass {_STYLE_OPTIONS[kind]} {choices}"
                )
        return column.style

    def table(self, frame: pd.DataFrame) -> ParsedTable:
        for column in self.columns:
            if column.kind == "category":
                limit = MAX_CLASSES if column is self.target else MAX_CATEGORIES
                if len(frame[column.name].cat.categories) > limit:
                    raise ValueError(
                        f"column {column.name!r} has more than the limit of {limit:,} distinct "
                        "values: check --target and --drop"
                    )
        labels = frame.pop(self.target.name) if self.target else None
        if labels is not None and labels.dtype == "category":
            labels = labels.astype(str)
        elif labels is not None and ((labels % 1 == 0) & (labels.abs() <= 2**53)).all():
            labels = labels.astype(np.int64)
        counted = [f"{what}: {count:,}." for what, count in self.counts.items() if count]
        # The decimal mark is not kept: it changes with the program that saves the file.
        reading = msgspec.structs.replace(self.reading, dates=self.styles["date"])
        return ParsedTable(frame, labels, self.notes + counted, reading)
