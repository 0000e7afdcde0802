"""The one reader of files, in every format. docs/files.md gives its rules."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from drf_flower.limits import MAX_CATEGORIES, MAX_CLASSES
from drf_flower.table import cells
from drf_flower.table.categories import stack_tables
from drf_flower.table.column_reader import STYLE_OPTIONS, ColumnReader
from drf_flower.table.layout import Block
from drf_flower.table.parquet import ParquetSource
from drf_flower.table.reading import Kind, Reading, fold
from drf_flower.table.sources import first_bytes, open_source, starts_as_parquet

_DEFAULTS = Reading()


class ParsedTable(msgspec.Struct, frozen=True):
    """A file's rows, or a block of them.

    Args:
        X: The features.
        y: The targets, if a target was named. With a time, a table of `time` and `event`.
        remarks: What was skipped or assumed, from the start of the file.
        reading: The options, with what the file settled.
        copied: The columns that were asked for as plain text.
        counts: How many cells or rows were passed over so far, by the reason.
    """

    X: pd.DataFrame
    y: pd.Series | pd.DataFrame | None
    remarks: list[str]
    reading: Reading
    copied: list[pa.ChunkedArray] = []
    counts: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        """The remarks and the counts, for people to read."""
        return self.remarks + count_notes(self.counts)


def count_notes(counts: Mapping[str, int]) -> list[str]:
    """A note for each of the `counts`, by reason, that is not zero."""
    return [f"{what}: {count:,}." for what, count in counts.items() if count]


def read_table(
    path: str | os.PathLike[str],
    reading: Reading = _DEFAULTS,
    kinds: Mapping[str, Kind] | None = None,
) -> ParsedTable:
    """The whole file at `path`, read as `reading` says. Rows with no label are left out.

    With `kinds`, a model's columns, it holds just those and the targets.
    """
    with _naming(path):
        reader = _Reader(Path(path), reading, kinds, labelled=True)
        frames = [frame for frame, _ in reader.frames()]
        return reader.table(stack_tables(frames, one_table=True))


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
        reader = _Reader(Path(path), reading, kinds, labelled=kinds is None)
        copied = reader.find(copy, "--copy names")
        for frame, block in reader.frames(as_text=copied):
            texts = [block.columns[index].cast(pa.string()) for index in copied]
            yield msgspec.structs.replace(reader.table(frame), copied=texts)


def count_row_groups(path: str | os.PathLike[str]) -> int:
    """Those of the file at `path`. Only Parquet has any."""
    with _naming(path):
        is_parquet = starts_as_parquet(first_bytes(Path(path)))
        return len(ParquetSource(Path(path)).row_groups) if is_parquet else 0


def read_row_groups(
    path: str | os.PathLike[str], reading: Reading, row_groups: range
) -> Iterator[ParsedTable]:
    """Some `row_groups` of a Parquet file, as blocks, some of which may have no rows.

    The start of the file settles the columns, as in `read_blocks`. If it leaves a decimal mark or
    date order open and these rows show one, that is a ValueError: later rows depend on it, so the
    file must be read in order.
    """
    with _naming(path):
        reader = _Reader(Path(path), reading, None, labelled=True)
        assert isinstance(reader.source, ParquetSource)
        reader.source.row_groups = row_groups
        settled = [column.style for column in reader.columns]
        for frame, _ in reader.labelled_frames():
            if [column.style for column in reader.columns] != settled:
                raise ValueError("only its later rows show a decimal mark or date order")
            yield reader.table(frame)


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


class _Reader:
    def __init__(
        self, path: Path, reading: Reading, kinds: Mapping[str, Kind] | None, labelled: bool
    ) -> None:
        self.reading = reading
        self.outcomes = list(map(fold, reading.outcome_columns)) if labelled else []
        expected = kinds or reading.outcome_columns
        self.source = open_source(path, reading, set(map(fold, expected)))
        self.notes = list(self.source.notes)
        self.n_unlabelled = 0
        self.styles: dict[Kind, str | None] = {"number": reading.decimal, "date": reading.dates}
        self.target: ColumnReader | None = None
        self.time: ColumnReader | None = None
        self.places: dict[str, list[int]] = {}
        for index, name in enumerate(self.source.names):
            self.places.setdefault(fold(name), []).append(index)
        self.columns = self._choose_columns(kinds)
        self._settle()

    def find(self, names: Sequence[str], need: str) -> list[int]:
        """The index of each of `names`. The error lists all that are absent, and who has `need`."""
        if absent := [name for name in names if fold(name) not in self.places]:
            present = self.source.names
            close = len(absent) == 1 and difflib.get_close_matches(absent[0], present, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {str(present)[:200]}"
            if not any(fold(name) in self.places for name in names) and not close:
                hint += ": if those are not its names, pass --header-line"
            listed = " or ".join(map(repr, absent))
            raise ValueError(f"there is no column {listed}, which {need}; {hint}")
        return [self.places[fold(name)][0] for name in names]

    def _training_kinds(self) -> dict[str, Kind | None]:
        """The columns to learn from and the target, each with its kind if an option gives it."""
        reading, names = self.reading, self.source.names
        named_by = {
            "--event" if reading.time else "--target": [reading.target] if reading.target else [],
            "--time": [reading.time] if reading.time else [],
            "--drop": reading.drop,
            "--missing": [name for name in reading.missing if name != "*"],
            "--category": reading.categories,
            "--number": reading.numbers,
        }
        faulty = [o for o, given in named_by.items() if set(map(fold, given)) - self.places.keys()]
        need = f"{' and '.join(faulty)} name{'s' * (len(faulty) == 1)}"
        self.find([name for option in faulty for name in named_by[option]], need)
        numbers, categories = set(map(fold, reading.numbers)), set(map(fold, reading.categories))
        if both := numbers & categories:
            raise ValueError(f"--number and --category both name {min(both)!r}")
        dropped = {"", *map(fold, reading.drop)}
        for name in reading.outcome_columns:
            if fold(name) in dropped:
                raise ValueError(f"--drop names the target, {name!r}")
        forced: dict[str, Kind] = dict.fromkeys([*numbers, *self.outcomes[1:]], "number")
        forced.update(dict.fromkeys(categories, "category"))
        for name in (names[at] for at in sorted(self.source.index)):
            if fold(name) not in {*dropped, *forced, *self.outcomes}:
                dropped.add(fold(name))
                self.notes.append(
                    f"Left out the index {name!r}: --number or --category makes it a column."
                )
        if nameless := len(self.places.get("", [])):
            self.notes.append(f"Columns left out for having no name: {nameless:,}.")
        return {name: forced.get(fold(name)) for name in names if fold(name) not in dropped}

    def _choose_columns(self, kinds: Mapping[str, Kind] | None) -> list[ColumnReader]:
        if len(set(self.outcomes)) < len(self.outcomes):
            raise ValueError("--time and --event name the same column")
        wanted: dict[str, Kind | None] = self._training_kinds() if kinds is None else dict(kinds)
        if kinds is not None and self.outcomes:
            forced = self.outcomes[0] in map(fold, self.reading.categories)
            of_outcomes: list[Kind | None] = ["category" if forced else None, "number"]
            wanted |= zip(self.reading.outcome_columns, of_outcomes, strict=False)
        self.find(list(wanted), "the model needs")
        columns = []
        for name, kind in wanted.items():
            index, *others = self.places[fold(name)]
            if others:
                raise ValueError(f"columns {index + 1} and {others[0] + 1} are both named {name!r}")
            is_target = fold(name) in self.outcomes[:1]
            for_model = kinds is not None and not is_target
            columns.append(
                ColumnReader(name, index, self.source, self.reading, kind, is_target, for_model)
            )
            if is_target:
                self.target = columns[-1]
            elif fold(name) in self.outcomes:
                self.time = columns[-1]
        if len(columns) <= len(self.outcomes):
            raise ValueError("there are no columns to learn from: check --separator and --drop")
        return columns

    def _settle(self) -> None:
        """Fixes each column's kind and style from the first block in which it has values."""
        samples: list[tuple[ColumnReader, pa.ChunkedArray]] = []
        waiting = self.columns
        for block in self.source.blocks():
            for column in waiting:
                self.notes += column.settle_kind(block)
                if column.kind in self.styles:
                    samples.append((column, column.cleaned(block)))
            if not (waiting := [column for column in waiting if column.kind is None]):
                break
        for column in waiting:
            column.kind = "number"
            self.notes.append(f"Column {column.name!r} has no values.")
        for kind in self.styles:
            self._settle_style(kind, [pair for pair in samples if pair[0].kind == kind])

    def _settle_style(
        self, kind: Kind, samples: list[tuple[ColumnReader, pa.ChunkedArray]]
    ) -> None:
        """A column's own cells decide; failing that the other columns; failing that the option."""
        given = self.styles[kind]
        if kind == "number" and all(
            column.has_decimal_points(given) and cells.plain_numbers(sample) is not None
            for column, sample in samples
        ):
            return
        proofs = [cells.styles(sample, kind)[0] for _, sample in samples]
        shown = set().union(*proofs)
        usual = self.styles[kind] = shown.pop() if len(shown) == 1 else given
        for (column, _), proof in zip(samples, proofs, strict=True):
            column.style = proof.pop() if len(proof) == 1 else usual
        if usual != given and (given or usual != "."):
            self.notes.append(f"Read with {STYLE_OPTIONS[kind]} {usual!r}, as the cells show.")

    def labelled_frames(self, as_text: Sequence[int] = ()) -> Iterator[tuple[pd.DataFrame, Block]]:
        plain = {
            column.index
            for column in self.columns
            if column.kind == "number" and column.has_decimal_points(self.styles["number"])
        }
        for block in self.source.blocks(plain - set(as_text)):
            self.notes += block.skipped[: max(0, 100 - len(self.notes))]
            frame = pd.DataFrame({c.name: c.read(block, self.styles) for c in self.columns})
            outcomes = [column.name for column in (self.target, self.time) if column]
            if outcomes and (unlabelled := frame[outcomes].isna().any(axis=1)).any():
                self.n_unlabelled += int(unlabelled.sum())
                frame = frame[~unlabelled].reset_index(drop=True)
            yield frame, block

    def frames(self, as_text: Sequence[int] = ()) -> Iterator[tuple[pd.DataFrame, Block]]:
        """Those that have rows. It is an error if none has."""
        rows = 0
        for frame, block in self.labelled_frames(as_text):
            if len(frame):
                rows += len(frame)
                yield frame, block
        if not rows:
            raise ValueError("the file has no rows" + " with a label" * bool(self.target))

    def table(self, frame: pd.DataFrame) -> ParsedTable:
        for column in self.columns:
            if column.kind == "category":
                limit = MAX_CLASSES if column is self.target else MAX_CATEGORIES
                if len(frame[column.name].cat.categories) > limit:
                    raise ValueError(
                        f"column {column.name!r} has more than the limit of {limit:,} distinct "
                        "values" + ": check --target and --drop" * bool(self.target)
                    )
        labels = frame.pop(self.target.name) if self.target else None
        if labels is not None and labels.dtype == "category":
            labels = labels.astype(str)
        elif labels is not None and ((labels % 1 == 0) & (labels.abs() <= 2**53)).all():
            labels = labels.astype(np.int64)
        if self.time:
            labels = pd.DataFrame({"time": frame.pop(self.time.name), "event": labels})
        counts = {f"Cells of {c.name!r} taken as missing": c.n_unreadable for c in self.columns}
        counts["Rows left out for having no label"] = self.n_unlabelled
        # The sheet is not kept: the next workbook has other sheets.
        reading = msgspec.structs.replace(
            self.reading, decimal=self.styles["number"], dates=self.styles["date"], sheet=None
        )
        return ParsedTable(frame, labels, list(self.notes), reading, counts=counts)
