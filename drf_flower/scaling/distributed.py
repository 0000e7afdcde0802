"""A forest whose trees are spread over the ranks, and the two ways to predict with it."""

import itertools
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.trees import Trees
from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.worker import Worker
from drf_flower.table.encoding import as_table, encode, in_schema_order
from drf_flower.table.unknown import refuse_unknown_columns

if TYPE_CHECKING:
    from drf_flower.forest.estimators import Estimator


def require_same(ranks: Ranks, advice: str, *arrays: Array) -> None:
    """Raise a ValueError with this `advice` on all `ranks`, unless they hold equal `arrays`."""
    checksums = [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]
    if any(other != checksums for other in ranks.gather(checksums, list[int])):
        raise ValueError(f"the ranks passed different rows: {advice}")


class DistributedForest:
    """A forest of which each rank holds some trees. All ranks must call each method.

    Args:
        worker: This rank.
        blank: The forest without its trees: its schema, and the record of its training.
        parts: This rank's trees, by the index of the first of each stretch.
        n_trees: The size of the whole forest.
    """

    def __init__(
        self, worker: Worker, blank: Forest, parts: dict[int, Trees], n_trees: int
    ) -> None:
        self._worker, self._blank, self.schema, self.n_trees = worker, blank, blank.schema, n_trees
        self.local = {start: Forest.averaging(self.schema, trees) for start, trees in parts.items()}
        # Votes add up only on one scale, which is that of the whole forest.
        exponents = [item for forest in self.local.values() for item in forest.leaf_exponents]
        by_rank = worker.ranks.gather(exponents, list[int])
        self._scale = blank.scale_for(itertools.chain(*by_rank), n_trees)

    @property
    def classes_(self) -> Array:
        """The labels, in the order of `predict_proba`'s columns."""
        return np.array(self.schema.classes)

    def predict_proba(self, X: Any) -> Array:
        """The outputs for `X`, by voting: all ranks pass the same rows, and all get the answer."""
        table = in_schema_order(self.schema, as_table(X), "the forest")
        values = encode(self.schema, table)
        require_same(self._worker.ranks, "to score rows of its own, use gather()", values)
        refuse_unknown_columns(self.schema, table, values)
        return self.vote(values)

    def predict(self, X: Any) -> Array:
        """The predictions for `X`, which is the same on every rank."""
        return self.schema.task.predictions(self.predict_proba(X))

    def gather(self) -> "Estimator":
        """The whole forest on every rank, as an estimator that needs no MPI."""
        from drf_flower.forest.estimators import as_estimator

        return as_estimator(self.whole(), self._worker.threads)

    def vote(self, values: Array) -> Array:
        """The outputs for encoded `values`, from an all-reduce of each rank's votes."""
        totals = np.zeros((len(values), self.schema.width * len(self._scale)), np.int64)
        for forest in self.local.values():
            totals += forest.totals(values, self._worker.threads, (self._scale, self.n_trees))
        self._worker.ranks.add_up(totals)
        return self._blank.combine(totals, self.n_trees, self._scale)

    def whole(self, everywhere: bool = True) -> Forest:
        """All trees in order. Unless `everywhere`, only rank 0 gets any."""
        held = {start: forest.trees for start, forest in self.local.items()}
        gathered = self._worker.ranks.gather(held, dict[int, Trees], everywhere)
        parts = {start: trees for sent in gathered for start, trees in sent.items()}
        for trees in parts.values():
            Forest.averaging(self.schema, trees).check()
        trees = Trees.join([parts[start] for start in sorted(parts)]) if parts else Trees.none()
        return replace(self._blank, trees=trees)

    def prefix(self, n_trees: int) -> "DistributedForest":
        """The forest of the first `n_trees` trees."""
        parts = {
            start: forest.trees.take(range(min(len(forest.trees), n_trees - start)))
            for start, forest in self.local.items()
            if start < n_trees
        }
        return DistributedForest(self._worker, self._blank, parts, n_trees)
