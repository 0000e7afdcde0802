"""Classification: the target is a label, nodes count each class, and leaves hold class shares."""

from typing import Any, Self

import numpy as np

from drf_flower.compiled import Array, kernel
from drf_flower.table.columns import Label, as_text
from drf_flower.table.labels import factorize, positions
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.task import ONLY_SURVIVAL, NodeTargets, Reached, Task, TreeScores


@kernel
def _count_hits(reached: Array, leaf_classes: Array, labels: Array, hits: Array) -> None:
    """Add to hits[tree, class] the rows of that class that the tree gets right."""
    for tree in range(len(reached)):
        for row in range(len(labels)):
            if labels[row] >= 0:
                hits[tree, labels[row]] += leaf_classes[reached[tree, row]] == labels[row]


class Classification(Task, frozen=True):
    """Predicts one of `classes`. A target is an index among them, or -1 for any other label."""

    name = "classification"
    statistic = "counts"
    criteria = ("gini", "entropy", "log_loss")
    max_features = "sqrt"
    combiners = ("soft", "sv", "wv", "softmax")
    tally_type = ClassTally

    @classmethod
    def of(cls, y: Any) -> Self:
        return cls(tuple(factorize(y)[0].tolist()))

    @classmethod
    def count_labels(cls, y: Any) -> dict[Label, int]:
        if not len(y):
            return {}
        classes, codes = factorize(y)
        return dict(zip(classes.tolist(), np.bincount(codes).tolist(), strict=True))

    def check(self) -> None:
        if not self.classes:
            raise ValueError(
                "classification needs classes, and neither a schema nor a site with enough rows of "
                "one names any. Declare them with classes= (--class), or for a continuous target "
                'use task="regression" (--task regression).'
            )
        if self.times or self.horizon is not None:
            raise ValueError(ONLY_SURVIVAL)

    def encode(self, y: Any) -> Array:
        labels, codes = factorize(y)
        return positions(self.classes, labels.tolist())[codes]

    def usable(self, targets: Array) -> Array:
        return np.asarray(targets >= 0)

    @classmethod
    def strata(cls, y: Any) -> Array:
        return factorize(y)[1]

    def node_targets(self, targets: Array) -> NodeTargets:
        return NodeTargets(np.maximum(targets, 0, dtype=np.int64), np.empty(0))

    @property
    def width(self) -> int:
        return len(self.classes)

    def predictions(self, outputs: Array) -> Array:
        return np.asarray(np.array(self.classes)[outputs.argmax(axis=1)])

    def details(self, outputs: Array) -> dict[str, Array]:
        names = (f"p_{as_text(label)}" for label in self.classes)
        return dict(zip(names, outputs.T, strict=True))

    def outputs_from(self, other: Task, outputs: Array) -> Array:
        known = positions(other.classes, self.classes)
        return np.where(known >= 0, outputs[:, known], 0)

    @property
    def positive_index(self) -> int | None:
        """That of the `positive` class. Of two classes it is by default the second."""
        if self.positive is not None:
            return self.classes.index(self.positive)
        return 1 if self.width == 2 else None

    def empty_tally(self) -> ClassTally:
        return ClassTally(class_rows=[0] * self.width, positive=self.positive_index)

    def outcomes(self, targets: Array) -> tuple[list[str], Array]:
        return list(map(as_text, self.classes)), targets

    def score_trees(
        self, n_trees: int, reached: Reached, leaf_predictions: Array, targets: Array
    ) -> TreeScores:
        if (targets >= self.width).any():
            raise ValueError("a target is not among the classes")
        hits = np.zeros((n_trees, self.width), np.int64)
        for rows, leaves in reached:
            _count_hits(leaves, leaf_predictions, targets[rows].astype(np.int64), hits)
        counts = np.bincount(targets[targets >= 0], minlength=self.width)
        recall = hits / np.maximum(counts, 1)
        mean_recall = recall.sum(axis=1, keepdims=True) / max(np.count_nonzero(counts), 1)
        accuracy = hits.sum(axis=1) / max(len(targets), 1)
        # A class too rare to be held out counts as easy as the others, or it could never win.
        recall = np.where(counts > 0, recall, mean_recall)
        weights = recall * mean_recall if counts.any() else np.ones_like(recall)
        return TreeScores(accuracy, accuracy * mean_recall[:, 0], weights)
