"""Ranks as the carrier of the `joint` method.

Every rank runs the coordinator's half, and answers its requests with the site's half. An all-reduce
sums the answers, so all ranks see the same totals and take the same decisions.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from drf_flower.checks import refuse_past
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import Layout
from drf_flower.federation.protocol import Summed
from drf_flower.federation.run import Conversation
from drf_flower.forest.binning import Bins
from drf_flower.forest.trees import Trees
from drf_flower.limits import MAX_ROWS
from drf_flower.methods.joint import METHOD, coordinator
from drf_flower.scaling.binning import bin_alone
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.seeds import derive_seed
from drf_flower.study import Study

Result = TypeVar("Result")


class RankRows:
    """One rank's rows, as JointRows. They are loaded in blocks, and held only as codes.

    Args:
        worker: The rank.
        rows: Its rows.
        seed: The study's.
        site: The name of the site that the rows belong to.
        first_row: Where they start among that site's rows.
    """

    def __init__(
        self, worker: Worker, rows: Selection, seed: int, site: str, first_row: int = 0
    ) -> None:
        self._worker, self._rows, self._seed, self._site = worker, rows, seed, site
        self.schema, self.targets, self.first_row = rows.source.schema, rows.targets(), first_row
        self.training_rows = self.schema.task.usable(self.targets)
        self.progress: Any = None
        self._binned: tuple[Bins, Array] | None = None

    def blocks(self) -> Iterator[Array]:
        return (block.load(self._worker) for block in self._rows.blocks())

    def binned(self, bins: Bins) -> Array:
        if not self._binned or not np.array_equal(self._binned[0].edges, bins.edges):
            self._binned = bins, bin_alone(self._worker, self._rows, bins).codes
        return self._binned[1]

    def secret_seed(self, purpose: str) -> int:
        # That of a site under the open policy, which has no secret.
        return derive_seed(purpose, self._seed, self._site)


class AllReduceRun:
    """A SummingRun of `study` among the ranks of `worker`, each of which passes its `rows`."""

    leaf_floor = 1

    def __init__(self, worker: Worker, study: Study, rows: RankRows) -> None:
        self.study, self.schema, self._ranks, self._rows = study, rows.schema, worker.ranks, rows
        self.total_rows: int = sum(worker.ranks.gather(len(rows.targets), int))
        refuse_past(MAX_ROWS, self.total_rows, "training rows")

    def total(self, request: Summed, layout: Layout) -> Conversation[list[Array]]:
        yield from ()  # no packet needs carrying, since every rank has made the request itself
        answer: Any = METHOD.answers[type(request)]
        return [self._ranks.add_up(vector) for vector in answer(self._rows, request)]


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

    The `worker` of every rank must call both, with its own `rows` and the same indices.
    """
    run = AllReduceRun(worker, study, rows)
    with worker.phase("bin"):
        grower = _outcome(coordinator.prepare(run))

    def grow(indices: range) -> Trees:
        grower.batches.clear()
        _outcome(grower.grow(indices, run.total))
        return Trees.join(grower.batches)

    return grow
