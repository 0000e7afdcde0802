"""Growing one forest on shared, partitioned or joint data."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Literal

import msgspec
import numpy as np

from drf_flower.checks import check_count, refuse_past
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import Layout, Scale, scale_between
from drf_flower.forest.binning import Bins
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.limits import MAX_ROWS, MAX_TREES
from drf_flower.methods.joint.coordinator import JointGrower
from drf_flower.methods.joint.messages import Histograms
from drf_flower.methods.joint.site import Frontier, integer_targets, sum_histograms
from drf_flower.scaling.binning import bin_alone, bin_together, choose_bins
from drf_flower.scaling.checkpoints import StoredTrees
from drf_flower.scaling.distributed import DistributedForest
from drf_flower.scaling.ranks import Ranks, share
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed

DataMode = Literal["shared", "partitioned", "joint"]
Grow = Callable[[range], Trees]


class Training(msgspec.Struct):
    """One forest. Each site has a stretch of its trees, and rank r has the sites r, r + p, …"""

    worker: Worker
    schema: Schema
    growth: TreeSettings
    n_trees: int
    n_sites: int
    seed: int
    shelf: StoredTrees | None = None
    _grown: dict[int, Trees] = {}  # by first index

    def __post_init__(self) -> None:
        check_count("the number of trees", self.n_trees, 1, MAX_TREES)

    def on_shared(self, rows: Selection) -> DistributedForest:
        """All ranks pass the same rows."""
        ranks, missing = self.worker.ranks, self._missing(range(self.n_trees))
        if missing:
            own = [missing[at] for at in ranks.mine(len(missing))]
            with bin_together(self.worker, rows) as table:
                self._grow(own, self._grower(table, ""), self.worker.threads)
        return self._finished(None)

    def on_partitioned(self, rows_of: Callable[[int], Selection]) -> DistributedForest:
        for site, indices in self._own_sites().items():
            if missing := self._missing(indices):
                rows = rows_of(site)
                if not len(rows.numbers):
                    raise ValueError(f"site {site} gets no rows: use fewer sites, or more rows")
                table = bin_alone(self.worker, rows, choose_bins(self.worker, rows, together=False))
                self._grow(missing, self._grower(table, str(site)), self.worker.threads)
                del table
        sites = range(self.n_sites)
        counts = tuple(len(share(self.n_trees, site, self.n_sites)) for site in sites)
        return self._finished(Federation("all", tuple(map(str, sites)), trees_per_site=counts))

    def on_joint(self, own: Selection, bins: Bins) -> DistributedForest:
        """Each rank passes its own rows. All ranks grow all trees, from all-reduced histograms."""
        if missing := self._missing(range(self.n_trees)):
            sums = _JointSums(self.worker.ranks, bin_alone(self.worker, own, bins), self.seed)

            def grow(indices: range) -> Trees:
                grower = JointGrower(
                    self.schema, bins, sums.scale, self.growth, sums.n_rows, self.seed
                )
                next(grower.grow(indices, sums.total), None)
                return Trees.join(grower.batches)

            self._grow(missing, grow, 1, in_step=True)
        return self._finished(Federation("joint"))

    def _own_sites(self) -> dict[int, range]:
        sites = range(self.worker.ranks.rank, self.n_sites, self.worker.ranks.size)
        return {site: own for site in sites if (own := share(self.n_trees, site, self.n_sites))}

    def _missing(self, indices: range) -> list[int]:
        return sorted(set(indices) - (self.shelf.indices() if self.shelf else set()))

    def _grower(self, table: BinnedRows, site: str) -> Grow:
        return lambda indices: grow_trees(
            table, self.growth, indices, self.seed, site=site, n_jobs=self.worker.threads
        )

    def _grow(self, indices: Sequence[int], grow: Grow, least: int, in_step: bool = False) -> None:
        """Grow trees in batches of about a checkpoint's length, each a multiple of `least`."""
        worker, shelf, done = self.worker, self.shelf, 0
        size = least if shelf else len(indices)
        while done < len(indices):
            start = indices[done]
            count = sum(index - at == start for at, index in enumerate(indices[done : done + size]))
            started = time.perf_counter()
            with worker.phase("grow"):
                self._grown[start] = grow(range(start, start + count))
            if shelf:
                per_round = (time.perf_counter() - started) / -(-count // least)
                size = least * max(1, int(shelf.seconds / per_round))
                size = worker.ranks.from_first(size, int) if in_step else size
                if not (in_step and worker.ranks.rank):
                    with worker.phase("checkpoint"):
                        shelf.put(start, Forest.averaging(self.schema, self._grown[start]))
            done += count
            worker.say(f"grown {done:,} of {len(indices):,} trees on rank 0")

    def _trees(self, wanted: range) -> Trees:
        """From memory if this rank grew them all, which it did unless the job was resumed."""
        parts = [
            trees if len(overlap) == len(trees) else trees.take(overlap)
            for at, trees in self._grown.items()
            if (overlap := range(max(wanted.start - at, 0), min(wanted.stop - at, len(trees))))
        ]
        if self.shelf and sum(map(len, parts)) < len(wanted):
            return self.shelf.take(wanted)
        return parts[0] if len(parts) == 1 else Trees.join(parts)

    def _finished(self, record: Federation | None) -> DistributedForest:
        if self.shelf:
            with self.worker.phase("checkpoint"):
                self.shelf.learn_from(self.worker.ranks)
        with self.worker.phase("grow"):
            parts = {own.start: self._trees(own) for own in self._own_sites().values()}
        self._grown.clear()
        return DistributedForest(self.worker, self.schema, parts, self.n_trees, record)


class _JointSums:
    """This rank's side of joint growth."""

    def __init__(self, ranks: Ranks, table: BinnedRows, seed: int) -> None:
        self._ranks, self._table, self._seed = ranks, table, derive_seed("joint rows", seed)
        sizes = ranks.gather(len(table.targets), int)
        self.n_rows, self._first_row = sum(sizes), sum(sizes[: ranks.rank])
        refuse_past(MAX_ROWS, self.n_rows, "training rows")
        self.scale = Scale()
        if not table.schema.classes:
            own = [table.targets.min(), table.targets.max()] if len(table.targets) else []
            ends = np.concatenate(ranks.gather_arrays(np.array(own, np.float64)))
            self.scale = scale_between(float(ends.min()), float(ends.max()))

    def total(self, request: Histograms, layout: Layout) -> Generator[None, None, list[Array]]:
        schema, _, codes, targets, _ = self._table
        if request.new_trees:
            # Rows are drawn by their place among all rows, so the rank count changes no tree.
            places = np.arange(self._first_row, self._first_row + len(targets))
            self._frontier = Frontier.started(request.new_trees, places, self._seed)
            self._frontier.rows -= self._first_row
            self._targets = integer_targets(request.new_trees, schema, targets)
        yield from ()
        sums = sum_histograms(self._frontier, request, codes, self._targets, schema)
        return list(map(self._ranks.add_up, sums))
