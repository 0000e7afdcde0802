"""The paper's experiments: strong and weak scaling, the scaling laws, and class imbalance."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.partition import skellam, uniform
from drf_flower.report.imbalance import Cell, mean_metrics
from drf_flower.scaling.binning import choose_bins
from drf_flower.scaling.checkpoints import Checkpoint
from drf_flower.scaling.distributed import DistributedForest
from drf_flower.scaling.record import Point, Settings
from drf_flower.scaling.sources import Selection, Source
from drf_flower.scaling.training import Training
from drf_flower.scaling.worker import Worker
from drf_flower.seeds import derive_seed
from drf_flower.synthetic import Synthetic
from drf_flower.tasks.tally import Tally, combine


class Study:
    """Runs one experiment. It leaves the last forest in `model`, and its tally in `tally`."""

    model: DistributedForest
    tally: Tally

    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        source: Source,
        n_rows: int,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._worker, self._settings, self._checkpoint = worker, settings, checkpoint
        self._source, self.n_sites = source, checkpoint.sites if checkpoint else 1
        if n_rows < 2:
            raise ValueError("there must be at least one row to train on, and one to test")
        order = np.arange(n_rows, dtype=np.int32)
        if settings.file:  # it may be sorted
            np.random.default_rng(derive_seed("split", settings.seed)).shuffle(order)
        self._training_rows, self._test_rows = order[: n_rows * 3 // 4], order[n_rows * 3 // 4 :]
        self._test_rows.sort()

    def run(self) -> dict[str, Any]:
        """The experiment's own fields of the Record."""
        settings = self._settings
        if settings.experiment == "laws":
            return {"laws": self._laws()}
        if settings.experiment == "imbalance":
            cells = [self._cell(a, b) for a in settings.mu_data for b in settings.mu_partition]
            return {"cells": cells}
        self._train(
            "forest", settings.trees * (self.n_sites if settings.experiment == "weak" else 1)
        )
        self._score(self.model)
        return {"local_scores": mean_metrics(self._local_tallies())}

    def _laws(self) -> list[Point]:
        settings, n_rows = self._settings, len(self._training_rows)
        factors = [2**step for step in range(settings.steps or 1)]
        counts = [settings.trees * factor for factor in factors]
        if settings.scale == "trees":
            return self._curve("all rows", n_rows, counts)
        sizes = [n_rows * factor // factors[-1] for factor in factors]
        if not sizes[0]:
            raise ValueError(f"{n_rows} training rows are too few to halve: pass fewer --steps")
        fewest = self._curve("fewest rows", sizes[0], counts)
        between = [
            self._curve("", n, [t])[0] for n, t in zip(sizes[1:-1], counts[1:], strict=False)
        ]
        most = self._curve("all rows", n_rows, counts)
        growing = [replace(p, series="growing rows") for p in (fewest[0], *between, most[-1])]
        return fewest + growing + most

    def _curve(self, series: str, n_rows: int, counts: Sequence[int]) -> list[Point]:
        # The first trees of a partitioned forest have seen only the first sites' rows.
        prefixes, points = self._settings.data != "partitioned", list[Point]()
        for count in counts:
            if not (prefixes and points):
                n_trees = counts[-1] if prefixes else count
                self._train(f"rows-{n_rows}-trees-{n_trees}", n_trees, n_rows)
            self._score(self.model.prefix(count))
            points.append(Point(series, count, n_rows, self.tally.metrics()))
        return points

    def _cell(self, mu_data: str, mu_partition: str) -> Cell:
        self._worker.say(f"mu_data {mu_data}, mu_partition {mu_partition}")
        if isinstance(self._source, Synthetic):
            self._source = replace(self._source, mu=float(mu_data))
        self._train(f"mu-{mu_data}-{mu_partition}", self._settings.trees, mu=float(mu_partition))
        self._score(self.model)
        return Cell.of(float(mu_data), float(mu_partition), self.tally, self._local_tallies())

    def _train(
        self, name: str, n_trees: int, n_rows: int | None = None, mu: float = math.inf
    ) -> None:
        worker, settings, source = self._worker, self._settings, self._source
        rows = Selection(source, np.sort(self._training_rows[:n_rows]))
        n_rows, n_sites = len(rows.numbers), self.n_sites
        worker.say(f"training {n_trees:,} trees on {n_rows:,} rows of {settings.data} data")
        shelf = self._checkpoint.shelf(name) if self._checkpoint else None
        training = Training(
            worker, source.schema, settings.growth, n_trees, n_sites, settings.seed, shelf
        )
        if settings.data == "shared":
            self.model = training.on_shared(rows)
        elif settings.data == "joint":
            bins = choose_bins(worker, rows, together=True)
            self.model = training.on_joint(rows.part(worker.ranks.mine(n_rows)), bins)
        else:
            seed = derive_seed("partition", settings.seed)
            if mu == math.inf:
                places = uniform(n_rows, n_sites, seed)
            else:
                places = skellam(rows.targets(), n_sites, mu, seed)
            self.model = training.on_partitioned(
                lambda site: Selection(source, rows.numbers[places[site]])
            )

    def _score(self, model: DistributedForest) -> None:
        worker, whole = self._worker, None
        worker.say(f"scoring {model.n_trees:,} trees on {len(self._test_rows):,} test rows")
        if self._settings.inference == "model":
            worker.ranks.comm.Barrier()
            with worker.phase("gather"):
                whole = model.whole()

        def outputs(block: Selection) -> list[Array]:
            if whole:
                return [self._score_own_rows(whole, block)]
            values = block.load(worker)
            worker.ranks.comm.Barrier()
            with worker.phase("predict"):
                return [model.vote(values)]

        (self.tally,) = self._tallies(outputs)

    def _score_own_rows(self, whole: Forest, block: Selection) -> Array:
        worker = self._worker
        values = block.part(worker.ranks.mine(len(block.numbers))).load(worker)
        with worker.phase("predict"):
            own = whole.outputs(values, worker.threads)
        return np.concatenate(worker.ranks.gather_arrays(own)).reshape(-1, *own.shape[1:])

    def _local_tallies(self) -> list[Tally]:
        """Those of each site's subforest, on all test rows."""
        worker, local = self._worker, self.model.local
        if self.n_sites == 1:
            return [self.tally]

        def outputs(block: Selection) -> list[Array]:
            values = block.load(worker)
            with worker.phase("local scores"):
                return [forest.outputs(values, worker.threads) for forest in local.values()]

        own = dict(zip(local, self._tallies(outputs), strict=True)) if local else {}
        tally_type: Any = self._source.schema.task.tally_type
        found = {
            k: v
            for sent in worker.ranks.gather(own, dict[int, tally_type])
            for k, v in sent.items()
        }
        return [found[start] for start in sorted(found)]

    def _tallies(self, outputs: Callable[[Selection], list[Array]]) -> list[Tally]:
        by_block = []
        for block in Selection(self._source, self._test_rows).blocks():
            truth = block.targets()
            by_block.append([self._source.schema.task.tally(own, truth) for own in outputs(block)])
        return [combine(parts) for parts in zip(*by_block, strict=True)]
