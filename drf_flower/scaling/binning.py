"""Binning in blocks, so that no rank holds its training rows as floats."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.binning import Bins, bin_rows, empty_bins, find_bins
from drf_flower.forest.growth import BinnedRows
from drf_flower.forest.rare import rare_rows
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.seeds import derive_seed

_LEAST_SAMPLE = 2**15  # rows: over a hundred to a bin
_SAMPLE_CELLS = 2**24  # a narrow table can afford more rows than that
_RARE_ROWS = 2**12  # added to a sample, shared among the rare sets
_CELLS_AT_ONCE = 2**23  # of the sample: 64 MiB as float64


def _sample(rows: Selection) -> tuple[Selection, list[Array]]:
    """The rows that decide the bins, and the rare sets among them, as `find_bins` takes those.

    They are all of a small table. Of a large one they are a random part, as evenly spaced rows
    would miss a pattern that repeats, and more of each rare set. Every rank draws the same sample.
    """
    schema, n_rows = rows.source.schema, len(rows.numbers)
    rare = rare_rows(schema.task, rows.targets())
    thinning = n_rows // max(_LEAST_SAMPLE, _SAMPLE_CELLS // len(schema.columns))
    if thinning < 2:
        return rows, rare
    generator = np.random.default_rng(derive_seed("bin sample"))
    parts = [generator.choice(n_rows, n_rows // thinning, replace=False)]
    parts += [generator.permutation(members)[: _RARE_ROWS // len(rare)] for members in rare]
    drawn = np.unique(np.concatenate(parts))
    rare = [np.flatnonzero(np.isin(drawn, members)) for members in rare]
    return Selection(rows.source, rows.numbers[drawn]), rare


def choose_bins(worker: Worker, rows: Selection, max_bins: int | None, together: bool) -> Bins:
    """Up to `max_bins` bins for each feature, from a sample of `rows`.

    If `together`, all ranks pass the same rows, and each `worker` takes its share of the columns.
    """
    schema, (sample, rare) = rows.source.schema, _sample(rows)
    own = worker.ranks.own_share(len(schema.columns)) if together else range(len(schema.columns))
    step, edges = max(worker.threads, _CELLS_AT_ONCE // len(sample.numbers)), [np.empty(0)]
    for first in range(0, len(own), step):
        columns = own[first : first + step]
        values = sample.load(worker, columns)
        with worker.phase("bin"):
            part = replace(schema, columns=schema.columns[columns.start : columns.stop])
            part_bins = find_bins(part, values, worker.threads, rare=rare, max_bins=max_bins)
            edges.append(part_bins.edges.ravel())
    with worker.phase("bin"):
        if together:
            edges = worker.ranks.gather_arrays(np.concatenate(edges))
        bins = empty_bins(schema, max_bins)
        np.concatenate(edges, out=bins.edges.reshape(-1))
    return bins


def _bin_into(worker: Worker, rows: Selection, bins: Bins, codes: Array, first_row: int) -> None:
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
    _bin_into(worker, rows, bins, codes, 0)
    return BinnedRows(rows.source.schema, bins, codes, rows.targets())


@contextmanager
def bin_together(
    worker: Worker, rows: Selection, max_bins: int | None = None
) -> Iterator[BinnedRows]:
    """All `rows` in up to `max_bins` bins, once on each host. Each `worker` bins only its share."""
    ranks, bins = worker.ranks, choose_bins(worker, rows, max_bins, together=True)
    own = ranks.own_share(len(rows.numbers))
    with ranks.host_array((len(bins.edges), len(rows.numbers))) as codes:
        _bin_into(worker, rows.part(own), bins, codes, own.start)
        with worker.phase("bin"):
            ranks.join_parts(codes)
        yield BinnedRows(rows.source.schema, bins, codes, rows.targets())
