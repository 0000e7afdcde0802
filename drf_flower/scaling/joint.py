"""Ranks as the carrier of the `joint` method.

Every rank runs the coordinator's half, and answers its requests with the site's half. An all-reduce
sums the answers, so all ranks see the same totals and take the same decisions. Each rank is an open
site, and nothing is masked or sealed.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from drf_flower.checks import refuse_past
from drf_flower.compiled import Array
from drf_flower.federation.commons import Commons
from drf_flower.federation.fixed_point import Layout
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Sealed, Summed
from drf_flower.federation.run import Conversation, log
from drf_flower.forest.binning import Bins
from drf_flower.forest.model import Forest
from drf_flower.forest.trees import Trees
from drf_flower.limits import MAX_ROWS
from drf_flower.methods.joint import METHOD, coordinator
from drf_flower.methods.joint.site import take_trees
from drf_flower.scaling.binning import bin_alone
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.study import Study

Result = TypeVar("Result")


class RankRows:
    """One rank's rows, as JointRows. They are loaded in blocks, and held only as codes.

    Args:
        worker: The rank.
        rows: Its rows.
        seed: The study's.
        weights: Their sample weights, if any.
    """

    policy, secret, may_dominate = SitePolicy.open(), b"", True

    def __init__(
        self, worker: Worker, rows: Selection, seed: int, weights: Array | None = None
    ) -> None:
        self._worker, self._rows = worker, rows
        self.name, self.seed, self.weights = str(worker.ranks.rank), seed, weights
        self.schema, self.targets = rows.source.schema, rows.targets()
        self.training_rows = self.schema.task.usable(self.targets)
        self.n_jobs: int | None = worker.threads
        self.commons = Commons(worker.threads)
        self.progress: Any = None
        self.people: Array | None = None
        self.built: Forest | None = None
        self.sealed_total: list[Array] | None = None
        self._binned: tuple[Bins, Array] | None = None

    def blocks(self) -> Iterator[Array]:
        return (block.load(self._worker) for block in self._rows.blocks())

    def binned(self, bins: Bins) -> Array:
        if not self._binned or not np.array_equal(self._binned[0].edges, bins.edges):
            self._binned = bins, bin_alone(self._worker, self._rows, bins).codes
        return self._binned[1]


class AllReduceRun:
    """A SummingRun of `study` among the ranks of `worker`, each of which passes its `rows`."""

    def __init__(self, worker: Worker, study: Study, rows: RankRows) -> None:
        self.study, self.schema, self._ranks, self._rows = study, rows.schema, worker.ranks, rows

    def note(self, text: str) -> None:
        if not self._ranks.rank:
            log.warning("%s", text)

    def total(self, request: Summed, layout: Layout) -> Conversation[list[Array]]:
        yield from ()  # no packet needs carrying, since every rank has made the request itself
        answer: Any = METHOD.answers[type(request)]
        return [self._ranks.add_up(vector) for vector in answer(self._rows, request)]

    def seal(self, request: Sealed, most_bytes: int) -> Conversation[None]:
        self._rows.sealed_total = yield from self.total(request, ())


def _outcome(conversation: Conversation[Result]) -> Result:
    """What a `conversation` returns that sends no packets."""
    try:
        next(conversation)
    except StopIteration as end:
        result: Result = end.value
        return result
    raise AssertionError("ranks carry only sums")


def joint_grower(worker: Worker, study: Study, rows: RankRows) -> Callable[[range], Trees]:
    """Agree the bins of `study`, and return a function that grows the trees of given indices.

    The `worker` of every rank must call both, with its own `rows` and the same rising indices.
    """
    run = AllReduceRun(worker, study, rows)
    sizes = worker.ranks.gather(len(rows.targets), int)
    refuse_past(MAX_ROWS, sum(sizes), "training rows")
    weighted = any(worker.ranks.gather(rows.weights is not None, bool))
    start = coordinator.start_of(study, {str(at): n for at, n in enumerate(sizes)}, 1, weighted)
    with worker.phase("bin"):
        _outcome(coordinator.prepare(run, start))

    def grow(indices: range) -> Trees:
        _outcome(coordinator.grow(run, start.plan, indices))
        return take_trees(rows)

    return grow
