"""The paper's experiments: strong and weak scaling, the scaling laws, and class imbalance."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.evaluation.imbalance import walk_grid
from drf_flower.forest.model import Forest
from drf_flower.partition import skellam, uniform
from drf_flower.report.imbalance import Cell, mean_metrics, mu_text
from drf_flower.scaling.checkpoints import Checkpoint
from drf_flower.scaling.distributed import DistributedForest
from drf_flower.scaling.joint import RankRows
from drf_flower.scaling.options import Experiment
from drf_flower.scaling.report import LawPoint
from drf_flower.scaling.sources import Selection, Source
from drf_flower.scaling.training import ForestGrower
from drf_flower.scaling.worker import Worker
from drf_flower.seeds import derive_seed
from drf_flower.study import Study
from drf_flower.synthetic import Synthetic
from drf_flower.tasks.tally import Tally, combine


class ExperimentRun:
    """Runs one experiment. It leaves the last forest in `model`, and its tally in `tally`.

    Args:
        worker: This rank.
        study: What to train.
        experiment: Which forests to train, on what data, and how they predict.
        source: The table.
        n_rows: How many of its rows to use. Three quarters train, and the rest test.
        checkpoint: Where trees are saved. Without one there is a single site.
    """

    model: DistributedForest
    tally: Tally

    def __init__(
        self,
        worker: Worker,
        study: Study,
        experiment: Experiment,
        source: Source,
        n_rows: int,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._worker, self.study, self.experiment = worker, study, experiment
        self._checkpoint = checkpoint
        self.local_scores: dict[str, float] = {}  # of `strong` and `weak`: the mean over sites
        self.laws: list[LawPoint] = []
        self.cells: list[Cell] = []
        self._source, self.n_sites = source, checkpoint.sites if checkpoint else 1
        if n_rows < 2:
            raise ValueError("there must be at least one row to train on, and one to test")
        order = np.arange(n_rows, dtype=np.int32)
        if experiment.file:  # it may be sorted
            np.random.default_rng(derive_seed("split", study.seed)).shuffle(order)
        self._training_rows, self._test_rows = order[: n_rows * 3 // 4], order[n_rows * 3 // 4 :]
        self._test_rows.sort()

    def train_and_score(self) -> None:
        """Do so for all of the experiment's forests."""
        experiment = self.experiment
        if experiment.name == "laws":
            self.laws = self._laws()
        elif experiment.name == "imbalance":
            mu_data = [float(mu) for mu in experiment.mu_data]
            mu_partition = [float(mu) for mu in experiment.mu_partition]
            self.cells = walk_grid(mu_data, mu_partition, self._score_cell)
        else:
            factor = self.n_sites if experiment.name == "weak" else 1
            self._train("forest", self.study.n_trees * factor)
            self._score(self.model)
            self.local_scores = mean_metrics(self._local_tallies())

    def _laws(self) -> list[LawPoint]:
        n_rows = len(self._training_rows)
        factors = [2**step for step in range(self.experiment.steps or 1)]
        counts = [self.study.n_trees * factor for factor in factors]
        if self.experiment.scale == "trees":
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

    def _curve(self, series: str, n_rows: int, counts: Sequence[int]) -> list[LawPoint]:
        # The first trees of a partitioned forest have seen only the first sites' rows.
        prefixes, points = self.experiment.data_mode != "partitioned", list[LawPoint]()
        for count in counts:
            if not (prefixes and points):
                n_trees = counts[-1] if prefixes else count
                self._train(f"rows-{n_rows}-trees-{n_trees}", n_trees, n_rows)
            self._score(self.model.prefix(count))
            points.append(LawPoint(series, count, n_rows, self.tally.metrics()))
        return points

    def _score_cell(self, mu_data: float, mu_partition: float) -> tuple[Tally, list[Tally]]:
        texts = mu_text(mu_data), mu_text(mu_partition)
        self._worker.say("mu_data {}, mu_partition {}".format(*texts))
        if isinstance(self._source, Synthetic):
            self._source = replace(self._source, mu=mu_data)
        self._train("mu-{}-{}".format(*texts), self.study.n_trees, mu=mu_partition)
        self._score(self.model)
        return self.tally, self._local_tallies()

    def _train(
        self, name: str, n_trees: int, n_rows: int | None = None, mu: float = math.inf
    ) -> None:
        """Grow the forest that checkpoints call `name`, on the first `n_rows` training rows."""
        worker, study, source = self._worker, self.study, self._source
        data_mode = self.experiment.data_mode
        rows = Selection(source, np.sort(self._training_rows[:n_rows]))
        n_rows, n_sites = len(rows.numbers), self.n_sites
        worker.say(f"training {n_trees:,} trees on {n_rows:,} rows of {data_mode} data")
        stored = self._checkpoint.trees_of(name) if self._checkpoint else None
        grower = ForestGrower(worker, study, source.schema, n_trees, n_sites, stored)
        if data_mode == "shared":
            self.model = grower.on_shared(rows)
        elif data_mode == "joint":
            own = worker.ranks.own_share(n_rows)
            self.model = grower.on_joint(RankRows(worker, rows.part(own), study.seed))
        else:
            seed = derive_seed("partition", study.seed)
            if mu == math.inf:
                places = uniform(n_rows, n_sites, seed)
            else:
                places = skellam(rows.targets(), n_sites, mu, seed)
            self.model = grower.on_partitioned(
                lambda site: Selection(source, rows.numbers[places[site]])
            )

    def _score(self, model: DistributedForest) -> None:
        worker, whole = self._worker, None
        worker.say(f"scoring {model.n_trees:,} trees on {len(self._test_rows):,} test rows")
        if self.experiment.inference == "model":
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
        values = block.part(worker.ranks.own_share(len(block.numbers))).load(worker)
        with worker.phase("predict"):
            outputs = whole.outputs(values, worker.threads)
        return np.concatenate(worker.ranks.gather_arrays(outputs)).reshape(-1, *outputs.shape[1:])

    def _local_tallies(self) -> list[Tally]:
        """Those of each site's subforest, on all test rows."""
        worker, local = self._worker, self.model.local
        if self.n_sites == 1:
            return [self.tally]

        def outputs(block: Selection) -> list[Array]:
            values = block.load(worker)
            with worker.phase("local scores"):
                return [forest.outputs(values, worker.threads) for forest in local.values()]

        counted = dict(zip(local, self._tallies(outputs), strict=True)) if local else {}
        tally_type: Any = self._source.schema.task.tally_type
        gathered = worker.ranks.gather(counted, dict[int, tally_type])
        by_start = {start: tally for sent in gathered for start, tally in sent.items()}
        return [by_start[start] for start in sorted(by_start)]

    def _tallies(self, outputs: Callable[[Selection], list[Array]]) -> list[Tally]:
        """A tally for each of the forests whose `outputs` are given for a block of test rows."""
        by_block = []
        for block in Selection(self._source, self._test_rows).blocks():
            truth = block.targets()
            by_block.append(
                [self._source.schema.task.tally(each, truth) for each in outputs(block)]
            )
        return [combine(parts) for parts in zip(*by_block, strict=True)]
