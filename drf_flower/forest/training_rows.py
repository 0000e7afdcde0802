"""The table that an estimator is fitted on: described, checked against its targets, and binned."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.binning import SORTED_CELLS, Bins, bin_rows, empty_bins, find_bins
from drf_flower.forest.tree_record import Records, TreeRecord
from drf_flower.schema import Schema
from drf_flower.table.encoding import as_table, describe_for_encoding, encode, encode_columns
from drf_flower.tasks.task import Task
from drf_flower.threads import in_threads, stop_if_cancelled


class TrainingRows(NamedTuple):
    """A table in its schema's order, with a target and perhaps a weight for each row."""

    schema: Schema
    table: Any
    targets: Array
    weights: Array | None
    cells: list[Any]  # from describe_for_encoding; if it is empty, `table` is encoded

    @classmethod
    def of(
        cls, X: Any, task: Task, targets: Array, sample_weight: Any, n_jobs: int | None = 1
    ) -> Self:
        """The table `X` with `targets` as `task` encodes them, or a ValueError if they misfit.

        Its text is read on `n_jobs` threads.
        """
        table = as_table(X, sparse=True)
        if len(table) != len(targets) or not len(table):
            raise ValueError(
                f"X has {len(table)} samples and y {len(targets)}: need as many, not 0"
            )
        weights = None if sample_weight is None else np.asarray(sample_weight, np.float64)
        if weights is not None and weights.shape != targets.shape:
            raise ValueError(f"sample_weight has shape {weights.shape}, and needs {targets.shape}")
        features, cells = describe_for_encoding(table, n_jobs)
        return cls(Schema.of(features, task), table, targets, weights, cells)

    @property
    def counted(self) -> Any:
        """A mask or slice of the rows that have any weight."""
        return slice(None) if self.weights is None or self.weights.all() else self.weights != 0

    @property
    def checksum(self) -> int:
        """Tells these rows from others, by their targets."""
        return zlib.crc32(self.targets.tobytes())

    def bootstrapped_in(self, records: Records) -> list[TreeRecord] | None:
        """The `records`, if each is known to be of a tree on a bootstrap of these rows."""
        checksum, known = self.checksum, [record for record in records if record]
        same = all(r.fit.checksum == checksum and r.fit.settings.bootstrap for r in known)
        return known if same and len(known) == len(records) else None

    def binned(
        self, rare: Sequence[Array], max_bins: int | None, n_jobs: int | None
    ) -> tuple[Bins, Array]:
        """The table's bins and codes, made a few columns at a time so that it is never copied.

        `rare` and `max_bins` are as `find_bins` takes them, for the `counted` rows, which decide
        the edges. It uses `n_jobs` threads.
        """
        bins, n_rows, counted = empty_bins(self.schema, max_bins), len(self.targets), self.counted
        codes = np.empty((len(bins.edges), n_rows), np.uint8)
        # An array's columns may be interleaved, and 16 of them use up each cache line that is read.
        at_once = max(16 if isinstance(self.table, np.ndarray) else 1, SORTED_CELLS // n_rows)

        def work(start: int, stop: int) -> None:
            for first in range(start, stop, at_once):
                stop_if_cancelled()
                last = min(first + at_once, stop)
                part = replace(self.schema, columns=self.schema.columns[first:last], named=False)
                if self.cells:
                    values = encode_columns(part, self.cells[first:last], n_rows)
                else:
                    values = encode(part, getattr(self.table, "iloc", self.table)[:, first:last])
                part_bins = find_bins(part, values[counted], rare=rare, max_bins=max_bins)
                lanes = slice(*bins.lane_start[[first, last]])
                bins.edges[lanes] = part_bins.edges
                bin_rows(part_bins, values, out=codes[lanes])

        in_threads(work, len(self.schema.columns), n_jobs, 15 * self.table.size)
        return bins, codes
