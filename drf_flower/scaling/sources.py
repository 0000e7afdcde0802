"""Tables from which a rank can take just the rows that it needs."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from drf_flower.compiled import Array
from drf_flower.scaling.parsing import parse_file
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.table.columns import Column
from drf_flower.table.encoding import encode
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


def _mapped(path: Path) -> Array:
    return np.lib.format.open_memmap(path, "r")


def _with_targets(schema: Schema, y: Any, task: type[Task]) -> tuple[Schema, Array]:
    """The `schema` with the target that a file's `y` holds, and `y` encoded."""
    target = task.of(y)
    target.check_targets(targets := target.encode(y))
    return Schema.of(schema, target), targets


def _open_matrix(path: Path, reading: Reading, task: type[Task]) -> BlockSource:
    """A .npy matrix, one of whose columns is the target."""
    try:
        matrix = _mapped(path)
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
        return np.asarray(_mapped(path)[start : start + step])

    def block(at: int) -> Array:
        return encode(schema, np.delete(window(starts[at]), target, axis=1))

    starts = list(range(0, n_rows, step))
    y = np.concatenate([window(start)[:, target].copy() for start in starts])
    # A matrix of floats holds labels as floats too. Name whole ones as a CSV file would.
    if task.statistic == "counts" and (np.abs(y) < 2**53).all() and not (y % 1).any():
        y = y.astype(np.int64)
    return BlockSource(*_with_targets(schema, y, task), starts, block)


def _open_table(
    worker: Worker, path: Path, reading: Reading, task: type[Task], folder: Path
) -> tuple[BlockSource, list[str]]:
    """A file of any other format, through encoded blocks in `folder`, and the notes on it."""
    ranks, targets_path = worker.ranks, folder / "targets.npy"
    parsed, schema = parse_file(worker, path, reading, folder), None
    if ranks.rank == 0:
        schema, targets = _with_targets(parsed.schema, parsed.y, task)
        np.save(targets_path, targets)
    schema, paths = ranks.broadcast(schema, Schema), parsed.block_paths
    source = BlockSource(schema, _mapped(targets_path), parsed.starts, lambda n: _mapped(paths[n]))
    return source, parsed.notes


@contextmanager
def open_file(
    worker: Worker, path: Path, reading: Reading, task: type[Task], scratch: Path
) -> Iterator[tuple[BlockSource, list[str]]]:
    """A file's rows, and notes on them. Every rank must call this.

    Args:
        worker: This rank.
        path: A .npy matrix, or a table in any other format.
        reading: How it is read.
        task: What its target is.
        scratch: A folder for the parsed rows, which is removed afterwards.
    """
    try:
        with worker.phase("load"):
            if path.suffix.lower() == ".npy":
                opened = _open_matrix(path, reading, task), list[str]()
            else:
                opened = _open_table(worker, path, reading, task, scratch)
        yield opened
        worker.ranks.comm.Barrier()
    finally:
        if worker.ranks.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
