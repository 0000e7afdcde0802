"""Regression: the target is a number, nodes sum it, and leaves hold its mean."""

from typing import Any, ClassVar, Literal, Self

import numpy as np

from drf_flower.compiled import Array
from drf_flower.table.labels import as_numbers
from drf_flower.tasks.error_tally import ErrorTally
from drf_flower.tasks.tally import Tally
from drf_flower.tasks.task import ONLY_SURVIVAL, Combiner, NodeTargets, Reached, Task, TreeScores


class Regression(Task, frozen=True):
    """Predicts a number. Both scores of a tree are minus its mean squared error."""

    name = "regression"
    statistic = "sums"
    criteria = ("squared_error",)
    max_features: ClassVar[Literal["sqrt"] | float] = 1.0
    combiners: ClassVar[tuple[Combiner, ...]] = ("mean",)
    tally_type: ClassVar[type[Tally]] = ErrorTally

    @classmethod
    def of(cls, y: Any) -> Self:
        as_numbers(y)
        return cls()

    def check(self) -> None:
        if self.classes:
            raise ValueError("a schema lists classes for classification, and none for regression")
        if self.times or self.horizon is not None:
            raise ValueError(ONLY_SURVIVAL)

    def encode(self, y: Any) -> Array:
        return as_numbers(y)

    def usable(self, targets: Array) -> Array:
        return np.ones(len(targets), bool)

    @classmethod
    def strata(cls, y: Any) -> Array:
        return as_numbers(y)

    def node_targets(self, targets: Array) -> NodeTargets:
        return NodeTargets(np.zeros(len(targets), np.int64), np.array(targets, np.float64))

    @property
    def width(self) -> int:
        return 1

    def predictions(self, outputs: Array) -> Array:
        return outputs

    def amounts(self, targets: Array) -> Array:
        return targets

    def empty_tally(self) -> Tally:
        return ErrorTally()

    def score_trees(
        self, n_trees: int, reached: Reached, leaf_predictions: Array, targets: Array
    ) -> TreeScores:
        scores = np.zeros(n_trees)
        for rows, leaves in reached:
            scores -= ((leaf_predictions[leaves] - targets[rows]) ** 2).sum(axis=1) / len(targets)
        return TreeScores(scores, scores, np.zeros((n_trees, 1)))
