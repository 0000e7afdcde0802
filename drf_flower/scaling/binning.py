"""Binning in blocks, so that no rank holds its training rows as floats."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.binning import Bins, bin_rows, empty_bins, find_bins
from drf_flower.forest.growth import BinnedRows
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.seeds import derive_seed

_LEAST_SAMPLE = 2**15  # rows: over a hundred to a bin
_SAMPLE_CELLS = 2**24  # a narrow table can afford more rows than that
_CELLS_AT_ONCE = 2**23  # of the sample: 64 MiB as float64


def _sample(rows: Selection) -> Selection:
    """The rows that decide the bins: all of a small table, and a random part of a large one.

    Evenly spaced rows would miss a pattern that repeats. Every rank draws the same sample.
    """
    n_rows, n_columns = len(rows.numbers), len(rows.source.schema.columns)
    thinning = n_rows // max(_LEAST_SAMPLE, _SAMPLE_CELLS // n_columns)
    if thinning < 2:
        return rows
    generator = np.random.default_rng(derive_seed("bin sample"))
    drawn = generator.choice(rows.numbers, n_rows // thinning, replace=False)
    return Selection(rows.source, np.sort(drawn))


def choose_bins(worker: Worker, rows: Selection, together: bool) -> Bins:
    """Bins from a sample of `rows`.

    If `together`, all ranks pass the same rows, and each `worker` takes its share of the columns.
    """
    schema, sample = rows.source.schema, _sample(rows)
    mine = worker.ranks.mine(len(schema.columns)) if together else range(len(schema.columns))
    step, edges = max(worker.threads, _CELLS_AT_ONCE // len(sample.numbers)), [np.empty(0)]
    for first in range(0, len(mine), step):
        columns = mine[first : first + step]
        values = sample.load(worker, columns)
        with worker.phase("bin"):
            part = replace(schema, columns=schema.columns[columns.start : columns.stop])
            edges.append(find_bins(part, values, worker.threads).edges.ravel())
    with worker.phase("bin"):
        if together:
            edges = worker.ranks.gather_arrays(np.concatenate(edges))
        bins = empty_bins(schema)
        np.concatenate(edges, out=bins.edges.reshape(-1))
    return bins


def _fill(worker: Worker, rows: Selection, bins: Bins, codes: Array, first_row: int) -> None:
    done = 0
    for block in rows.blocks(scale=1 + worker.threads // 8):
        values = block.load(worker)
        with worker.phase("bin"):
            bin_rows(bins, values, worker.threads, codes, first_row + done)
        done += len(values)
        worker.say(f"binned {done:,} of {len(rows.numbers):,} rows on rank 0", after_silence=10)


def bin_alone(worker: Worker, rows: Selection, bins: Bins) -> BinnedRows:
    """The `rows` under `bins`, loaded and binned by this `worker` alone."""
    codes = np.empty((len(bins.edges), len(rows.numbers)), np.uint8)
    _fill(worker, rows, bins, codes, 0)
    return BinnedRows(rows.source.schema, bins, codes, rows.targets())


@contextmanager
def bin_together(worker: Worker, rows: Selection) -> Iterator[BinnedRows]:
    """All `rows`, once on each host. Each `worker` loads and bins only its share of them."""
    ranks, bins = worker.ranks, choose_bins(worker, rows, together=True)
    mine = ranks.mine(len(rows.numbers))
    with ranks.host_bytes((len(bins.edges), len(rows.numbers))) as codes:
        _fill(worker, rows.part(mine), bins, codes, mine.start)
        with worker.phase("bin"):
            ranks.complete(codes)
        yield BinnedRows(rows.source.schema, bins, codes, rows.targets())
