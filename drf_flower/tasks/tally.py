"""Sums over test rows, which stand in for a model's predictions wherever those cannot travel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from drf_flower.compiled import Array

_MAX_ROWS = 10**12
NOISED_NOTE = (
    "The scores are rough: guarded sites add noise to their counts, and clip large errors. "
    "Exact scores stay at each site."
)


class Estimate(msgspec.Struct, frozen=True, order=True):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class Tally(msgspec.Struct, frozen=True, omit_defaults=True):
    """What every task counts. A task's own tally adds to it, and works out the metrics.

    Args:
        rows: The number of test rows.
        loss: Their summed squared error.
        gain: The sum, and the sum of squares, of how much better than a rival each row fared.
        noise_variance: Of the noise that sites added to a count of rows; 0 if all is exact.
    """

    headline_metric: ClassVar[str]  # the key in `metrics` that reports lead with
    second_metric: ClassVar[str]  # the one that they show beside it
    headline_is_error: ClassVar[bool] = False  # lower is better, in the target's units
    output_dimensions: ClassVar[int]

    rows: int = 0
    loss: float = 0.0
    gain: tuple[float, float] | None = None
    noise_variance: float = 0.0

    @classmethod
    def of(
        cls, outputs: ArrayLike, truth: ArrayLike, floor: int = 1, rival: ArrayLike | None = None
    ) -> Self:
        """As Task.tally. Fewer than `floor` rows in all count as none."""
        scores, targets = np.asarray(outputs, dtype=np.float64), np.asarray(truth)
        other = None if rival is None else np.asarray(rival, dtype=np.float64)
        if scores.ndim != cls.output_dimensions or targets.shape != scores.shape[:1]:
            raise ValueError(
                f"outputs of shape {scores.shape} do not match truth of {targets.shape}"
            )
        if other is not None and other.shape != scores.shape:
            raise ValueError(f"the rival's outputs have shape {other.shape}, not {scores.shape}")
        if not (np.isfinite(scores).all() and np.isfinite(targets).all()):
            raise ValueError("outputs and truth must be finite")
        if len(targets) < floor:
            scores, targets, other = scores[:0], targets[:0], None
        return cls._count(scores, targets, floor, other)

    @classmethod
    def _count(cls, outputs: Array, truth: Array, floor: int, rival: Array | None) -> Self:
        raise NotImplementedError

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        """The subclass's own fields for `parts` together, none of which is empty."""
        raise NotImplementedError

    def rounded(self) -> Self:
        """With its sums rounded, since their last digits could carry single rows."""
        raise NotImplementedError

    def check(self, width: int) -> None:
        """Raise ValueError unless a model with outputs of this `width` could give this tally."""
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        """Every metric that is defined on these rows, and that no withheld count would bias."""
        raise NotImplementedError

    def headline(self) -> Estimate | None:
        """The headline metric, unless there are too few rows."""
        raise NotImplementedError

    def paired_gain(self) -> Estimate | None:
        """How much the headline metric beats the rival's on the same rows, if there was one."""
        raise NotImplementedError

    @classmethod
    def best(cls, tallies: Mapping[str, Self]) -> str:
        """The name of the model to prefer, given the `tallies` of several on the same rows."""
        return min(tallies, key=lambda name: tallies[name].loss)

    def _check_shared(self, most_loss: float, most_gain_squares: float) -> None:
        require_part(0 <= self.rows <= _MAX_ROWS, "row count")
        require_part(0 <= self.loss <= most_loss, "sums")
        require_part(0 <= self.noise_variance <= _MAX_ROWS, "noise")
        if self.gain:
            total, squares = self.gain
            possible = total * total <= 1.001 * squares * self.rows  # Cauchy–Schwarz
            require_part(0 <= squares <= most_gain_squares and possible, "gain")


def combine(tallies: Iterable[Tally]) -> Tally:
    """The tally of the rows of all `tallies` together."""
    given = list(tallies)
    if len(set(map(type, given))) != 1:
        raise ValueError("combining needs one or more tallies, all of the same task")
    parts = [part for part in given if part.rows]
    if not parts:
        return given[0]
    return type(given[0])(
        rows=total_of(parts, "rows"),
        loss=total_of(parts, "loss"),
        noise_variance=total_of(parts, "noise_variance"),
        gain=tuple(total_of(parts, "gain")) if all(part.gain for part in parts) else None,
        **given[0]._combined_fields(parts),
    )


def total_of(parts: Sequence[Tally], field: str) -> Any:
    """The sum of one `field` over `parts`; item by item if it is a list."""
    return np.sum([getattr(part, field) for part in parts], axis=0).tolist()


def sum_and_squares(values: Array) -> tuple[float, float]:
    """The two sums from which the mean of `values` and its interval follow."""
    return float(values.sum()), float(np.square(values).sum())


def require_part(holds: bool, part: str) -> None:
    """Refuse a tally from a peer unless what is claimed of this `part` `holds`."""
    if not holds:
        raise ValueError(f"the evaluation counts are malformed: bad {part}")
