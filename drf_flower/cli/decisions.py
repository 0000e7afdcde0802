"""What `predict` says of each row: by a threshold, at given times, or with an interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.tasks.classification import Classification
from drf_flower.tasks.survival import Survival


class Wanted(NamedTuple):
    """The options that shape the columns.

    Args:
        threshold: The probability from which the positive class is predicted.
        at: Times by which to give the chance of the event.
        coverage: That of an interval around a predicted number.
    """

    threshold: float | None = None
    at: Sequence[float] = ()
    coverage: float | None = None

    def columns(self, forest: Forest, outputs: Array, labels: Sequence[str]) -> dict[str, Array]:
        """The named columns for the `forest`'s `outputs`, with its classes written as `labels`."""
        task = forest.schema.task
        written = replace(task, classes=tuple(labels))
        columns = {"prediction": written.predictions(self._decided(forest, outputs))}
        if self.coverage is not None:
            require(forest.combiner == "mean", "--coverage is for a model that predicts a number")
            lower, upper = forest.interval(outputs, self.coverage)
            columns |= {"lower": lower, "upper": upper}
        if not self.at:
            return columns | task.details(outputs)
        if not isinstance(task, Survival):
            raise ValueError("--at is for a survival model")
        for time in self.at:
            task.check_time(time, "--at")
        return columns | task.chances_by(outputs, self.at)

    def _decided(self, forest: Forest, outputs: Array) -> Array:
        """`outputs`, with the positive class highest just where it reaches the threshold."""
        if self.threshold is None:
            return outputs
        if not isinstance(task := forest.schema.task, Classification):
            raise ValueError("--threshold is for a model that predicts classes")
        require(0 <= self.threshold <= 1, f"--threshold is from 0 to 1, not {self.threshold:g}")
        require(
            task.positive_index is not None, "with over two classes, --threshold needs --positive"
        )
        decided, at = outputs.copy(), task.positive_index
        decided[:, at] = np.where(outputs[:, at] >= self.threshold - 1e-12, np.inf, -np.inf)
        return decided


PLAIN = Wanted()
