"""The ranks parse a file once, into blocks of floats from which any rank can load any row.

Each rank parses its own row groups of a Parquet file. Other formats can only be read from their
start, so rank 0 parses them. It also takes over if a rank meets anything that depends on the rows
before its own, such as which fault is the file's first.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from drf_flower.checks import require
from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.table.categories import join_categories
from drf_flower.table.columns import Column
from drf_flower.table.encoding import describe_columns, encode
from drf_flower.table.files import (
    ParsedTable,
    count_notes,
    count_row_groups,
    read_blocks,
    read_row_groups,
)
from drf_flower.table.reading import Reading

# Reads this rank's blocks of the file, afresh at each call. A lower rank has earlier rows.
ReadOwnBlocks = Callable[[], Iterable[ParsedTable]]


class ParsedFile(NamedTuple):
    """A file whose features are on disk as .npy blocks."""

    schema: Schema  # without a target
    block_paths: list[Path]
    starts: list[int]  # the number of each block's first row
    y: Any  # the targets of all rows as the reader gives them; None except on rank 0
    notes: list[str]


class _RankPart(msgspec.Struct):
    """What one rank has parsed. The last three fields are those of its last ParsedTable."""

    block_rows: list[int] = []
    remarks: list[str] = []
    counts: dict[str, int] = {}
    reading: Reading | None = None


def parse_file(worker: Worker, path: Path, reading: Reading, folder: Path) -> ParsedFile:
    """Parse the file at `path` under `reading`, into a new `folder`. Every `worker` must call."""
    ranks = worker.ranks
    n_groups = ranks.broadcast(None if ranks.rank else count_row_groups(path), int)
    _make_shared_folder(ranks, folder)
    if (n_readers := min(n_groups, ranks.size)) > 1:
        worker.say(f"reading {n_groups:,} row groups on {n_readers} ranks")
        own = ranks.own_share(n_groups)
        try:
            return _parse(ranks, lambda: read_row_groups(path, reading, own) if own else (), folder)
        except ValueError:
            worker.say("the row groups cannot be read apart: reading them on rank 0 alone")
    return _parse(ranks, lambda: () if ranks.rank else read_blocks(path, reading), folder)


def _make_shared_folder(ranks: Ranks, folder: Path) -> None:
    if ranks.rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700, parents=True)
    ranks.comm.Barrier()
    with ranks.failing_together(ValueError):
        require(
            folder.is_dir(),
            f"rank {ranks.rank} cannot see {folder}, which rank 0 has made: "
            "put --out on a file system that all hosts share",
        )


def _parse(ranks: Ranks, read: ReadOwnBlocks, folder: Path) -> ParsedFile:
    """A fault in any rank's rows is a ValueError on all `ranks`."""

    def block_path(rank: int, block: int) -> Path:
        return folder / f"{rank}-{block}.npy"

    schema, own, y = Schema(_agree_columns(ranks, read)), _RankPart(), []
    with ranks.failing_together(ValueError):
        for table in read():
            own.remarks, own.counts, own.reading = table.remarks, table.counts, table.reading
            if len(table.X):
                _save_block(block_path(ranks.rank, len(own.block_rows)), schema, table.X)
                own.block_rows.append(len(table.X))
                y.append(table.y)
    parts: list[_RankPart] = ranks.gather(own, _RankPart)
    counts, n_rows = Counter[str](), dict[Path, int]()
    for rank, part in enumerate(parts):
        counts.update(part.counts)
        n_rows |= {block_path(rank, at): n for at, n in enumerate(part.block_rows)}
    first = next(part for part in parts if part.block_rows)
    return ParsedFile(
        msgspec.structs.replace(schema, reading=first.reading),
        list(n_rows),
        list(accumulate(n_rows.values(), initial=0))[:-1],
        _gather_targets(ranks, y),
        first.remarks + count_notes(counts),
    )


def _agree_columns(ranks: Ranks, read: ReadOwnBlocks) -> tuple[Column, ...]:
    """The file's columns, each with the categories of all blocks of all `ranks`."""
    variants: dict[Column, None] = {}  # of each column, one for each distinct list of categories
    with ranks.failing_together(ValueError):
        for table in read():
            if len(table.X):
                variants |= dict.fromkeys(columns := describe_columns(table.X))
                if all(column.kind != "category" for column in columns):
                    break
    by_name: dict[str, list[Column]] = {}
    for sent in ranks.gather(list(variants), list[Column], everywhere=False):
        for column in sent:
            by_name.setdefault(column.name, []).append(column)
    with ranks.failing_together(ValueError):
        joined = tuple(
            join_categories(name, same, one_table=True) if same[0].kind == "category" else same[0]
            for name, same in by_name.items()
        )
    agreed: tuple[Column, ...] = ranks.broadcast(joined, tuple[Column, ...])
    return agreed


def _save_block(path: Path, schema: Schema, X: pd.DataFrame) -> None:
    """Write `X` encoded, in single precision if that changes no value."""
    values = encode(schema, X)
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    np.save(path, single if np.array_equal(single, values, equal_nan=True) else values)


def _gather_targets(ranks: Ranks, y: list[Any]) -> Any:
    """On rank 0, the blocks `y` of all `ranks` as one Series, or DataFrame of several columns."""
    sink = pa.BufferOutputStream()
    if y:
        own = pa.Table.from_pandas(pd.DataFrame(pd.concat(y)), preserve_index=False)
        with pa.ipc.new_stream(sink, own.schema) as writer:
            writer.write_table(own)
    parts = ranks.gather_arrays(np.frombuffer(sink.getvalue(), np.uint8), everywhere=False)
    streams = (pa.ipc.open_stream(part) for part in parts if len(part))
    frames = [stream.read_pandas(use_threads=False) for stream in streams]
    return pd.concat(frames).squeeze("columns") if frames else None
