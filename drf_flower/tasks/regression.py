"""Regression: the target is a number, nodes sum it, and leaves hold its mean."""

import math
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.table.labels import as_numbers
from drf_flower.tasks.tally import Estimate, Tally, require_part, sum_and_squares, total_of
from drf_flower.tasks.task import NodeTargets, Reached, Task, TreeScores

_MAX_SUM = 1e250  # leaves room to add up many sites' sums


class ErrorTally(Tally, frozen=True):
    """Sums of errors. A row's gain is the rival's squared error less the model's.

    Args:
        loss_squares: The sum of the rows' squared losses.
        absolute_error: The sum of their absolute errors.
        truth_mean: The mean of their targets.
        truth_spread: The sum of the targets' squared deviations from that mean.
    """

    headline_metric = "rmse"
    second_metric = "r2"
    headline_is_error = True
    output_dimensions = 1

    loss_squares: float = 0.0
    absolute_error: float = 0.0
    truth_mean: float = 0.0
    truth_spread: float = 0.0

    @classmethod
    def _count(cls, outputs: Array, truth: Array, floor: int, rival: Array | None) -> Self:
        if not len(truth):
            return cls()
        truth = truth.astype(np.float64)
        losses = (outputs - truth) ** 2
        loss, loss_squares = sum_and_squares(losses)
        return cls(
            rows=len(truth),
            loss=loss,
            gain=None if rival is None else sum_and_squares((rival - truth) ** 2 - losses),
            loss_squares=loss_squares,
            absolute_error=float(np.abs(outputs - truth).sum()),
            truth_mean=float(truth.mean()),
            truth_spread=float(truth.var() * len(truth)),
        )

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        mean = math.fsum(part.truth_mean * part.rows for part in parts) / total_of(parts, "rows")
        spreads = (part.truth_spread + part.rows * (part.truth_mean - mean) ** 2 for part in parts)
        sums = {name: total_of(parts, name) for name in ("loss_squares", "absolute_error")}
        return {"truth_mean": mean, "truth_spread": sum(spreads), **sums}

    def rounded(self) -> Self:
        if not self.rows:
            return self

        def coarse(value: float) -> float:
            """To fewer digits than would show an ordinary row's part in a sum."""
            return float(f"{value:.{max(1, len(str(self.rows)) - 2)}e}")

        gain = self.gain and (coarse(self.gain[0]), coarse(self.gain[1]))
        deviation = math.sqrt(self.truth_spread / self.rows) or abs(self.truth_mean) or 1.0
        sums = ("loss", "loss_squares", "absolute_error", "truth_spread")
        return msgspec.structs.replace(
            self,
            gain=gain and (gain[0], max(gain[1], gain[0] * gain[0] / self.rows)),
            truth_mean=round(self.truth_mean, 1 - math.floor(math.log10(deviation))),
            **{name: coarse(getattr(self, name)) for name in sums},
        )

    def check(self, width: int) -> None:
        self._check_shared(_MAX_SUM, _MAX_SUM)
        squared_mean = self.truth_mean * self.truth_mean
        sums = self.loss_squares, self.absolute_error, self.truth_spread, squared_mean
        require_part(all(0 <= value <= _MAX_SUM for value in sums), "sums")

    def metrics(self) -> dict[str, float]:
        if not self.rows:
            return {}
        found = {"rmse": math.sqrt(self.loss / self.rows), "mae": self.absolute_error / self.rows}
        targets_vary = math.sqrt(self.truth_spread / self.rows) > 1e-14 * abs(self.truth_mean)
        return found | ({"r2": 1 - self.loss / self.truth_spread} if targets_vary else {})

    def headline(self) -> Estimate | None:
        if self.rows < 2:
            return None
        squared = msgspec.structs.astuple(_mean_estimate(self.loss, self.loss_squares, self.rows))
        return Estimate(*(math.sqrt(max(bound, 0)) for bound in squared))

    def paired_gain(self) -> Estimate | None:
        if self.gain is None or self.rows < 2:
            return None
        total, squares = self.gain
        # A difference of two mean squares, over the sum of their roots, is that of the roots.
        roots = sum(math.sqrt(max(self.loss + extra, 0) / self.rows) for extra in (0, total))
        saved = msgspec.structs.astuple(_mean_estimate(total, squares, self.rows))
        return Estimate(*(bound / (roots or 1) for bound in saved))


def _mean_estimate(total: float, squares: float, rows: int) -> Estimate:
    """Student's interval for a mean."""
    from scipy.special import stdtrit  # slow to import, and sites never need it

    mean = total / rows
    variance = max(squares - total * mean, 0) / (rows - 1)
    margin = float(stdtrit(rows - 1, 0.975)) * math.sqrt(variance / rows)
    return Estimate(mean, mean - margin, mean + margin)


class Regression(Task, frozen=True):
    """Predicts a number. Both scores of a tree are minus its mean squared error."""

    name = "regression"
    statistic = "sums"
    criteria = ("squared_error",)
    max_features = 1.0
    combiners = ("mean",)
    tally_type = ErrorTally

    @classmethod
    def of(cls, y: Any) -> Self:
        as_numbers(y)
        return cls()

    def check(self) -> None:
        if self.classes:
            raise ValueError("a schema lists classes for classification, and none for regression")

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

    def score_trees(
        self, n_trees: int, reached: Reached, leaf_predictions: Array, targets: Array
    ) -> TreeScores:
        scores = np.zeros(n_trees)
        for rows, leaves in reached:
            scores -= ((leaf_predictions[leaves] - targets[rows]) ** 2).sum(axis=1) / len(targets)
        return TreeScores(scores, scores, np.zeros((n_trees, 1)))
