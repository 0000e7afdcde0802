"""A forest whose trees are spread over the ranks, and the two ways to predict with it."""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.trees import Trees
from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.table.encoding import encode

if TYPE_CHECKING:
    from drf_flower.forest.estimators import Estimator


def require_same(ranks: Ranks, advice: str, *arrays: Array) -> None:
    checksums = [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]
    if any(other != checksums for other in ranks.gather(checksums, list[int])):
        raise ValueError(f"the ranks passed different rows: {advice}")


class DistributedForest:
    """Every method is collective: all ranks must call it."""

    def __init__(
        self,
        worker: Worker,
        schema: Schema,
        parts: dict[int, Trees],
        n_trees: int,
        record: Federation | None,
    ) -> None:
        self._worker, self.schema, self.n_trees, self._record = worker, schema, n_trees, record
        self.local = {start: Forest.averaging(schema, trees) for start, trees in parts.items()}
        scales = [float(forest.vote_scale) for forest in self.local.values()]
        self._scale = min(
            scale for own in worker.ranks.gather(scales, list[float]) for scale in own
        )

    @property
    def classes_(self) -> Array:
        return np.array(self.schema.classes)

    def predict_proba(self, X: Any) -> Array:
        """By voting: all ranks pass the same rows, and all get the answer."""
        values = encode(self.schema, X)
        require_same(self._worker.ranks, "to score rows of its own, use gather()", values)
        return self.vote(values)

    def predict(self, X: Any) -> Array:
        outputs = self.predict_proba(X)
        return self.classes_[outputs.argmax(axis=1)] if self.schema.classes else outputs

    def gather(self) -> "Estimator":
        """The whole forest on every rank, as an estimator that needs no MPI."""
        from drf_flower.forest.estimators import as_estimator

        return as_estimator(self.whole(), self._worker.threads)

    def vote(self, values: Array) -> Array:
        totals = np.zeros((len(values), self.schema.width), np.int64)
        for forest in self.local.values():
            totals += forest.totals(values, self._worker.threads, self._scale)
        self._worker.ranks.add_up(totals)
        return Forest.averaging(self.schema, Trees.none()).combine(
            totals, self.n_trees, self._scale
        )

    def whole(self, everywhere: bool = True) -> Forest:
        """All trees in order. Unless `everywhere`, only rank 0 gets any."""
        own = {start: forest.trees for start, forest in self.local.items()}
        gathered = self._worker.ranks.gather(own, dict[int, Trees], everywhere)
        parts = {start: trees for sent in gathered for start, trees in sent.items()}
        for trees in parts.values():
            Forest.averaging(self.schema, trees).check()
        trees = Trees.join([parts[start] for start in sorted(parts)]) if parts else Trees.none()
        return replace(Forest.averaging(self.schema, trees), federation=self._record)

    def prefix(self, n_trees: int) -> "DistributedForest":
        parts = {
            start: forest.trees.take(range(min(len(forest.trees), n_trees - start)))
            for start, forest in self.local.items()
            if start < n_trees
        }
        return DistributedForest(self._worker, self.schema, parts, n_trees, self._record)
