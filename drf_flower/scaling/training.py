"""Growing one forest on shared, partitioned or joint data."""

import math
import time
from collections.abc import Callable, Sequence

import msgspec

from drf_flower.checks import check_count
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.trees import Trees
from drf_flower.limits import MAX_TREES
from drf_flower.scaling.binning import bin_alone, bin_together, choose_bins
from drf_flower.scaling.checkpoints import StoredTrees
from drf_flower.scaling.distributed import DistributedForest
from drf_flower.scaling.joint import RankRows, joint_grower
from drf_flower.scaling.ranks import share
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.study import Study

Grow = Callable[[range], Trees]
# The method whose forest each data mode gives. Without `joint`, all ranks' trees are kept.
METHOD_OF = {"shared": "all", "partitioned": "all", "joint": "joint"}


class ForestGrower(msgspec.Struct):
    """Grows one forest. Each site has a stretch of its trees, and rank r the sites r, r + p, …

    Args:
        worker: This rank.
        study: It gives the seed and the trees' settings.
        schema: That of the rows.
        n_trees: The size of the whole forest.
        n_sites: The number of local forests.
        stored: Where finished trees are saved, and those of an earlier job are found.
    """

    worker: Worker
    study: Study
    schema: Schema
    n_trees: int
    n_sites: int
    stored: StoredTrees | None = None
    _grown: dict[int, Trees] = {}  # by first index

    def __post_init__(self) -> None:
        check_count("the number of trees", self.n_trees, 1, MAX_TREES)

    def on_shared(self, rows: Selection) -> DistributedForest:
        """Every tree learns from all `rows`, which are the same on every rank."""
        ranks, missing = self.worker.ranks, self._missing(range(self.n_trees))
        if missing:
            indices = [missing[at] for at in ranks.own_share(len(missing))]
            with bin_together(self.worker, rows, self.study.tree.max_bins) as table:
                self._grow_on(table, indices, site="")
        return self._finished(None)

    def on_partitioned(self, rows_of: Callable[[int], Selection]) -> DistributedForest:
        """Each site's trees learn from `rows_of` that site alone."""
        for site, indices in self._own_sites().items():
            if missing := self._missing(indices):
                rows = rows_of(site)
                if not len(rows.numbers):
                    raise ValueError(f"site {site} gets no rows: use fewer sites, or more rows")
                bins = choose_bins(self.worker, rows, self.study.tree.max_bins, together=False)
                table = bin_alone(self.worker, rows, bins)
                self._grow_on(table, missing, str(site))
                del table  # before the next site's rows are loaded
        sites = range(self.n_sites)
        counts = tuple(len(share(self.n_trees, site, self.n_sites)) for site in sites)
        record = Federation("all", tuple(map(str, sites)), trees_per_site=counts)
        return self._finished(record)

    def on_joint(self, rows: RankRows) -> DistributedForest:
        """All ranks grow all trees together, each from its own `rows`."""
        if missing := self._missing(range(self.n_trees)):
            self._grow(missing, joint_grower(self.worker, self.study, rows), in_step=True)
        return self._finished(Federation("joint"))

    def _own_sites(self) -> dict[int, range]:
        """The indices of the trees of each of this rank's sites that has any."""
        sites = range(self.worker.ranks.rank, self.n_sites, self.worker.ranks.size)
        return {site: trees for site in sites if (trees := share(self.n_trees, site, self.n_sites))}

    def _missing(self, indices: range) -> list[int]:
        return sorted(set(indices) - (self.stored.indices() if self.stored else set()))

    def _grow_on(self, table: BinnedRows, indices: Sequence[int], site: str) -> None:
        study, threads = self.study, self.worker.threads

        def grow(batch: range) -> Trees:
            return grow_trees(table, study.tree, batch, study.seed, site=site, n_jobs=threads)

        self._grow(indices, grow)

    def _grow(self, indices: Sequence[int], grow: Grow, in_step: bool = False) -> None:
        """Grow trees in batches that each last about as long as the time between checkpoints.

        A batch is whole rounds of one tree a thread. Ranks that are `in_step` instead grow the same
        batches together, of any size, which rank 0 chooses and saves.
        """
        worker, stored, done = self.worker, self.stored, 0
        round_trees = 1 if in_step else worker.threads
        size = round_trees if stored else len(indices)
        while done < len(indices):
            start = indices[done]
            # A batch ends where a resumed job's indices skip a stored tree.
            count = sum(index - at == start for at, index in enumerate(indices[done : done + size]))
            started = time.perf_counter()
            with worker.phase("grow"):
                self._grown[start] = grow(range(start, start + count))
            if stored:
                round_seconds = (time.perf_counter() - started) / math.ceil(count / round_trees)
                size = round_trees * max(1, int(stored.seconds / round_seconds))
                size = worker.ranks.broadcast(size, int) if in_step else size
                if not (in_step and worker.ranks.rank):
                    with worker.phase("checkpoint"):
                        stored.put(start, Forest.averaging(self.schema, self._grown[start]))
            done += count
            worker.say(f"grown {done:,} of {len(indices):,} trees on rank 0")

    def _trees(self, wanted: range) -> Trees:
        """From memory if this rank grew them all, which it did unless the job was resumed."""
        parts = [
            trees if len(overlap) == len(trees) else trees.take(overlap)
            for at, trees in self._grown.items()
            if (overlap := range(max(wanted.start - at, 0), min(wanted.stop - at, len(trees))))
        ]
        if self.stored and sum(map(len, parts)) < len(wanted):
            return self.stored.take(wanted)
        return parts[0] if len(parts) == 1 else Trees.join(parts)

    def _finished(self, record: Federation | None) -> DistributedForest:
        if self.stored:
            with self.worker.phase("checkpoint"):
                self.stored.join_across(self.worker.ranks)
        with self.worker.phase("grow"):
            parts = {trees.start: self._trees(trees) for trees in self._own_sites().values()}
        self._grown.clear()
        blank = Forest.averaging(self.schema, Trees.none(), record, self.study.tree)
        return DistributedForest(self.worker, blank, parts, self.n_trees)
