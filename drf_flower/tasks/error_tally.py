"""The sums behind a regressor's metrics."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec.structs import astuple

from drf_flower.compiled import Array
from drf_flower.tasks.estimates import Estimate, around_positive, margin_of
from drf_flower.tasks.rounding import to_digits, to_within
from drf_flower.tasks.tally import MAX_SUM, Tally, require_part, total_of


class ErrorTally(Tally, frozen=True):
    """Sums of errors. Below, d is a row's target less `truth_mean`.

    Args:
        absolute_error: The sum of the rows' absolute errors.
        truth_mean: The mean of their targets.
        truth_spread: The sum of d².
        moments: The sums of d³, d⁴, loss × d and loss × d², which give R² its interval.
    """

    headline_metric = loss_metric = "rmse"
    ranking_metric = "r2"
    output_dimensions = 1

    absolute_error: float = 0.0
    truth_mean: float = 0.0
    truth_spread: float = 0.0
    moments: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)

    def _squared_errors(self, outputs: Array, truth: Array) -> Array:
        return np.asarray((outputs - truth) ** 2)

    def _own_fields(self, outputs: Array, truth: Array, errors: Array) -> dict[str, Any]:
        mean = float(truth.mean())
        d = truth - mean
        moments = [float(terms.mean()) for terms in (d**3, d**4, errors * d, errors * d**2)]
        if self.step > 1:
            mean = to_within(mean, (float(d.std()) or abs(mean)) / math.sqrt(self.rows) / 2)
            moments = list(map(to_digits, moments))
        return {
            "absolute_error": self._sums(np.abs(outputs - truth))[0],
            "truth_mean": mean,
            "truth_spread": self._sums(d**2)[0],
            "moments": tuple(self.rows * moment for moment in moments),
        }

    def _about(self, mean: float) -> list[float]:
        """`truth_spread` and `moments`, if d were measured from `mean`."""
        shift, squares, rows = self.truth_mean - mean, self.truth_spread, self.rows
        cubes, fourths, loss_by_d, loss_by_square = self.moments
        squared = shift * shift
        return [
            squares + rows * squared,
            cubes + shift * (3 * squares + rows * squared),
            fourths + 4 * shift * cubes + squared * (6 * squares + rows * squared),
            loss_by_d + shift * self.loss,
            loss_by_square + 2 * shift * loss_by_d + squared * self.loss,
        ]

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        mean = math.fsum(part.truth_mean * part.rows for part in parts) / total_of(parts, "rows")
        spread, *moments = map(sum, zip(*(part._about(mean) for part in parts), strict=True))
        return {
            "absolute_error": total_of(parts, "absolute_error"),
            "truth_mean": mean,
            "truth_spread": spread,
            "moments": tuple(moments),
        }

    def check(self, empty: Self) -> None:
        super().check(empty)
        sums = self.absolute_error, self.truth_spread, self.truth_mean * self.truth_mean
        require_part(all(0 <= size <= MAX_SUM for size in (*sums, *map(abs, self.moments))), "sums")

    def _figures(self) -> dict[str, Estimate | float]:
        mae = around_positive(
            self.absolute_error / self.rows, self._margin(self.absolute_error, self.loss)
        )
        found: dict[str, Estimate | float] = {
            "rmse": Estimate(*map(math.sqrt, astuple(self._mean_loss()))),
            "mae": mae.value if self.noise_variance else mae,
        }
        if math.sqrt(self.truth_spread / self.rows) > 1e-14 * abs(self.truth_mean):
            r2 = self._r2()
            found["r2"] = r2.value if self.noise_variance else r2
        return found

    def _r2(self) -> Estimate:
        """Its interval is that of the log of loss / truth_spread, by the delta method."""
        loss, spread, effect = self.loss or math.inf, self.truth_spread, self.design_effect
        _, fourths, _, loss_by_square = self.moments
        variance = self.loss_squares / loss / loss + fourths / spread / spread
        variance -= 2 * loss_by_square / loss / spread
        ratio = self.loss / spread
        left = around_positive(ratio, ratio * margin_of(variance * effect, self.rows / effect))
        return Estimate(1 - left.value, 1 - left.high, 1 - left.low)

    def paired_gain(self) -> Estimate | None:
        if not (self.gain and (saved := super().paired_gain())):
            return None
        # A difference of two mean squares, over the sum of their roots, is that of the roots.
        roots = sum(math.sqrt(max(self.loss + extra, 0) / self.rows) for extra in (0, self.gain[0]))
        return Estimate(*(bound / (roots or 1) for bound in astuple(saved)))
