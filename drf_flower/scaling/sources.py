"""Tables from which a rank can take just the rows that it needs."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.table.categories import join_categories
from drf_flower.table.columns import Column
from drf_flower.table.encoding import describe_columns, encode
from drf_flower.table.files import read_blocks
from drf_flower.table.reading import Reading
from drf_flower.tasks.task import Task
from drf_flower.threads import in_threads

_BLOCK_CELLS = 2**23  # loaded at once: 64 MiB as float64


class Source(Protocol):
    """A table that gives the encoded `columns`, or the targets, of any ascending `rows`."""

    @property
    def schema(self) -> Schema: ...
    def features(self, rows: Array, columns: range) -> Array: ...
    def targets(self, rows: Array) -> Array: ...


class Selection(NamedTuple):
    """Some rows of a source."""

    source: Source
    numbers: Array  # ascending

    def part(self, places: range) -> "Selection":
        """The rows at these consecutive `places` among this selection's."""
        return Selection(self.source, self.numbers[places.start : places.stop])

    def targets(self) -> Array:
        """The encoded targets."""
        return self.source.targets(self.numbers)

    def blocks(self, scale: int = 1) -> Iterator["Selection"]:
        """Consecutive parts whose features, or votes, take `scale` times a block's memory."""
        schema = self.source.schema
        step = max(256, scale * _BLOCK_CELLS // max(len(schema.columns), 4 * schema.width))
        return (self.part(range(at, at + step)) for at in range(0, len(self.numbers), step))

    def load(self, worker: Worker, columns: range | None = None) -> Array:
        """The encoded `columns`, by default all, loaded on the threads of `worker`."""
        wanted = range(len(self.source.schema.columns)) if columns is None else columns

        def work(start: int, stop: int) -> Array:
            return self.source.features(self.numbers[start:stop], wanted)

        with worker.phase("load"):
            n_rows = len(self.numbers)
            parts = in_threads(work, n_rows, worker.threads, 4 * n_rows * len(wanted))
            return parts[0] if len(parts) == 1 else np.concatenate(parts)


class BlockSource:
    """Encoded rows in blocks. A block is mapped only while it is read, so its pages do not stay.

    Args:
        schema: That of the rows.
        targets: Those of all rows.
        starts: The number of each block's first row.
        block: Gives a block's encoded features, by its index.
    """

    def __init__(
        self, schema: Schema, targets: Array, starts: list[int], block: Callable[[int], Array]
    ) -> None:
        self.schema, self.n_rows = schema, len(targets)
        self._targets, self._starts, self._block = targets, starts, block

    def targets(self, rows: Array) -> Array:
        return np.asarray(self._targets[rows])

    def features(self, rows: Array, columns: range) -> Array:
        by_block = np.split(rows, rows.searchsorted(self._starts[1:]))
        parts = [
            self._block(at)[numbers - self._starts[at], columns.start : columns.stop]
            for at, numbers in enumerate(by_block)
            if len(numbers)
        ]
        return np.concatenate(parts) if parts else np.empty((0, len(columns)), np.float32)


def _with_targets(schema: Schema, y: Array, task: type[Task]) -> tuple[Schema, Array]:
    target = task.of(y)
    return Schema.of(schema, target), target.encode(y)


def _open_matrix(path: Path, reading: Reading, task: type[Task]) -> BlockSource:
    """A .npy matrix, one of whose columns is the target."""
    try:
        matrix = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a .npy file of numbers: {error}") from None
    if (
        matrix.ndim != 2
        or matrix.dtype.kind not in "biuf"
        or matrix.shape[1] < 2
        or not matrix.size
    ):
        raise ValueError(f"{path} must hold a matrix of numbers, with the target as one column")
    (n_rows, width), name = matrix.shape, reading.target or ""
    if not name.removeprefix("-").isdecimal() or not -width <= int(name) < width:
        raise ValueError(f"--target must be a column number from 0 to {width - 1}, or -1")
    if reading != Reading(name):
        raise ValueError("of the options for reading, a .npy file takes only --target")
    target, step = int(name), max(1, _BLOCK_CELLS // width)
    schema = Schema(tuple(Column(f"x{at}") for at in range(width - 1)), named=False)

    def window(start: int) -> Array:
        return np.asarray(np.lib.format.open_memmap(path, "r")[start : start + step])

    def block(at: int) -> Array:
        return encode(schema, np.delete(window(starts[at]), target, axis=1))

    starts = list(range(0, n_rows, step))
    y = np.concatenate([window(start)[:, target].copy() for start in starts])
    # A matrix of floats holds labels as floats too. Name whole ones as a CSV file would.
    if task.statistic == "counts" and (np.abs(y) < 2**53).all() and not (y % 1).any():
        y = y.astype(np.int64)
    return BlockSource(*_with_targets(schema, y, task), starts, block)


def _convert(
    path: Path, reading: Reading, task: type[Task], folder: Path
) -> tuple[Schema, list[int], list[str]]:
    """Write a file's rows as encoded blocks. Returns their schema, their starts and notes."""
    categories: dict[str, list[Column]] = {}
    for table in read_blocks(path, reading):
        columns = describe_columns(table.X)
        for column in columns:
            if column.kind == "category":
                categories.setdefault(column.name, []).append(column)
        if not categories:
            break
    joined = {name: join_categories(name, parts, True) for name, parts in categories.items()}
    schema = Schema(tuple(joined.get(column.name, column) for column in columns))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)
    starts, y = [0], []
    for at, table in enumerate(read_blocks(path, reading)):
        values = encode(schema, table.X)
        with np.errstate(over="ignore"):
            single = values.astype(np.float32)
        np.save(folder / f"{at}.npy", single if np.array_equal(single, values, True) else values)
        starts.append(starts[-1] + len(values))
        y.append(table.y)
    schema, targets = _with_targets(replace(schema, reading=table.reading), pd.concat(y), task)
    np.save(folder / "targets.npy", targets)
    return schema, starts[:-1], table.notes


@contextmanager
def open_file(
    worker: Worker, path: Path, reading: Reading, task: type[Task], scratch: Path
) -> Iterator[tuple[BlockSource, list[str]]]:
    """A file's rows, and notes on them. Every rank must call this.

    Args:
        worker: This rank.
        path: A .npy matrix, or a file of any other format, which only rank 0 parses.
        reading: How it is read.
        task: What its target is.
        scratch: A folder for the parsed rows, which is removed afterwards.
    """
    ranks = worker.ranks

    def block(name: int | str) -> Array:
        return np.lib.format.open_memmap(scratch / f"{name}.npy", "r")

    try:
        with worker.phase("load"):
            if path.suffix.lower() == ".npy":
                stored, notes = _open_matrix(path, reading, task), []
            else:
                converted = None if ranks.rank else _convert(path, reading, task, scratch)
                schema, starts, notes = ranks.from_first(
                    converted, tuple[Schema, list[int], list[str]]
                )
                stored = BlockSource(schema, block("targets"), starts, block)
        yield stored, notes
        ranks.comm.Barrier()
    finally:
        if ranks.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
