"""Sums over test rows, which stand in for a model's predictions wherever those cannot travel."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from drf_flower.compiled import Array
from drf_flower.tasks.estimates import Estimate, around, around_positive, margin_of
from drf_flower.tasks.rounding import in_steps, rounded_sums

_MAX_ROWS = 10**12
MAX_SUM = 1e250  # leaves room to add up many sites' sums
NOISED_NOTE = (
    "The scores are rough: guarded sites add noise to their counts, and clip large errors. "
    "Exact scores stay at each site."
)


class Tally(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """What every task counts. A task's own tally adds to it, and works out the metrics.

    Args:
        rows: The number of test rows.
        loss: Their summed squared error, which is a proper score.
        loss_squares: The sum of the rows' squared losses.
        gain: The sum, and the sum of squares, of a rival's loss less the model's on each row.
        repeats: The ordered pairs of rows that are of one person.
        step: Counts are rounded to multiples of it; see rounding.py.
        noise_variance: Of the noise that sites added to a count of rows; 0 if there is none.
    """

    headline_metric: ClassVar[str]  # the key in `metrics` by which experiments compare
    loss_metric: ClassVar[str]  # the one that follows from `loss`
    ranking_metric: ClassVar[str]  # the one that is shown beside it
    output_dimensions: ClassVar[int]

    rows: int = 0
    loss: float = 0.0
    loss_squares: float = 0.0
    gain: tuple[float, float] | None = None
    repeats: int = 0
    step: int = 1
    noise_variance: float = 0.0

    def counted(
        self,
        outputs: ArrayLike,
        truth: ArrayLike,
        floor: int = 1,
        rival: ArrayLike | None = None,
        people: Array | None = None,
    ) -> Self:
        """This empty tally, filled in as Task.tally says."""
        scores, targets = np.asarray(outputs, dtype=np.float64), np.asarray(truth)
        other = None if rival is None else np.asarray(rival, dtype=np.float64)
        if scores.ndim != self.output_dimensions or targets.shape != scores.shape[:1]:
            raise ValueError(
                f"outputs of shape {scores.shape} do not match truth of {targets.shape}"
            )
        if other is not None and other.shape != scores.shape:
            raise ValueError(f"the rival's outputs have shape {other.shape}, not {scores.shape}")
        if not (np.isfinite(scores).all() and np.isfinite(targets).all()):
            raise ValueError("outputs and truth must be finite")
        rows, kept = in_steps(len(targets), floor), self.reportable(targets, floor)
        scores, targets = scores[kept], targets[kept]
        if len(targets) < floor:
            return self
        tally = replace(self, rows=rows, step=floor)
        errors = tally._squared_errors(scores, targets)
        losses, gain = tally._losses(errors), None
        if other is not None:
            gain = tally._sums(tally._losses(tally._squared_errors(other[kept], targets)) - losses)
        loss, loss_squares = tally._sums(losses)
        sizes = np.zeros(0, int) if people is None else np.bincount(people)
        return replace(
            tally,
            loss=loss,
            loss_squares=loss_squares,
            gain=gain,
            repeats=int(sizes @ (sizes - 1)),
            **tally._own_fields(scores, targets, errors),
        )

    def reportable(self, truth: Array, floor: int) -> Array:
        """A mask of the rows with this `truth` that are counted under `floor`."""
        return np.ones(len(truth), bool)

    def _sums(self, values: Array) -> tuple[float, float]:
        """The two sums from which the mean of `values` and its interval follow."""
        if self.step > 1:
            return rounded_sums(values, self.rows)
        return float(values.sum()), float(np.square(values).sum())

    def _squared_errors(self, outputs: Array, truth: Array) -> Array:
        """One for each row, or several, such as one at each of some times."""
        raise NotImplementedError

    def _losses(self, errors: Array) -> Array:
        """Each row's loss, from its squared `errors`."""
        return errors

    def _own_fields(self, outputs: Array, truth: Array, errors: Array) -> dict[str, Any]:
        """The subclass's fields, once `rows` and `step` are set. The `errors` are squared."""
        raise NotImplementedError

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        """The subclass's own fields for `parts` together, none of which is empty."""
        raise NotImplementedError

    def check(self, empty: Self) -> None:
        """Raise ValueError unless the `empty` tally of a task could be filled in like this."""
        require_part(0 <= self.rows <= _MAX_ROWS and 1 <= self.step <= _MAX_ROWS, "row count")
        require_part(0 <= self.repeats <= self.rows * (self.rows - 1), "row count")
        require_part(0 <= self.loss <= MAX_SUM and 0 <= self.loss_squares <= MAX_SUM, "sums")
        require_part(0 <= self.noise_variance <= _MAX_ROWS, "noise")
        if self.gain:
            total, squares = self.gain
            possible = total * total <= 1.001 * squares * self.rows  # Cauchy–Schwarz
            require_part(0 <= squares <= MAX_SUM and possible, "gain")

    def _figures(self) -> dict[str, Estimate | float]:
        """Every metric that these rows define, with its interval if it has one."""
        raise NotImplementedError

    @cached_property
    def _found(self) -> dict[str, Estimate | float]:
        return self._figures() if self.rows else {}

    def metrics(self) -> dict[str, float]:
        """Every metric that is defined on these rows."""
        found = self._found.items()
        return {name: each.value if isinstance(each, Estimate) else each for name, each in found}

    def estimates(self) -> dict[str, Estimate]:
        """Those of the metrics that have a 95% interval."""
        found = self._found.items() if self.rows > 1 else ()
        return {name: each for name, each in found if isinstance(each, Estimate)}

    def leading_metrics(self) -> list[str]:
        """The metrics that suit these rows, the most telling first."""
        return list(self._found)

    @property
    def is_one_sided(self) -> bool:
        """Whether a guarded site could report only one kind of outcome, which tests no model."""
        return self.step > 1 and self.ranking_metric not in self._found

    @property
    def design_effect(self) -> float:
        """How much wider variances are if all of a person's rows tell no more than one."""
        return 1 + self.repeats / self.rows

    def _margin(self, total: float, squares: float) -> float:
        """That of the mean of a value with this `total` and sum of `squares` over the rows."""
        variance = (squares - total * total / self.rows) / max(self.rows - 1, 1) / self.rows
        return margin_of(variance * self.design_effect, self.rows / self.design_effect)

    def _mean_loss(self) -> Estimate:
        return around_positive(self.loss / self.rows, self._margin(self.loss, self.loss_squares))

    def paired_gain(self) -> Estimate | None:
        """How much lower the `loss_metric` is than a rival's on the same rows, if there was one."""
        if self.gain is None or self.rows < 2 or self.is_one_sided:
            return None
        return around(self.gain[0] / self.rows, self._margin(*self.gain))

    @classmethod
    def best(cls, tallies: Mapping[str, Self]) -> str:
        """The name of the model to prefer, given the `tallies` of several on the same rows."""
        return min(tallies, key=lambda name: tallies[name].loss)


def combine(tallies: Iterable[Tally]) -> Tally:
    """The tally of the rows of all `tallies` together."""
    given = list(tallies)
    if len(set(map(type, given))) != 1:
        raise ValueError("combining needs one or more tallies, all of the same task")
    parts = [part for part in given if part.rows]
    if len(parts) < 2:
        return (parts or given)[0]
    summed = ("rows", "loss", "loss_squares", "repeats", "noise_variance")
    return replace(
        parts[0],
        gain=tuple(total_of(parts, "gain")) if all(part.gain for part in parts) else None,
        step=max(part.step for part in parts),
        **{name: total_of(parts, name) for name in summed},
        **given[0]._combined_fields(parts),
    )


def total_of(parts: Sequence[Tally], field: str) -> Any:
    """The sum of one `field` over `parts`; item by item if it is a list."""
    return np.sum([getattr(part, field) for part in parts], axis=0).tolist()


def require_part(holds: object, part: str) -> None:
    """Refuse a tally from a peer unless what is claimed of this `part` `holds`."""
    if not holds:
        raise ValueError(f"the evaluation counts are malformed: bad {part}")
