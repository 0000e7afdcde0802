"""Survival: the target is a time, and whether the event was seen then or the row was censored.

Each row gets a score from its cell in time_grid.py: the expected share of all rows that last
longer, less the share that end sooner, by Kaplan–Meier. That is the log-rank score
with Peto and Prentice's weights. It is bounded, and it suffers less than the plain one where
hazards cross. Trees are grown on it as on a number. A leaf holds its mean score, which is the
*risk*, and then each cell's share of its rows. The forest's mean shares give a Kaplan–Meier curve.
"""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.table.columns import as_text
from drf_flower.tasks import time_grid
from drf_flower.tasks.regression import Regression
from drf_flower.tasks.rounding import in_steps, to_digits
from drf_flower.tasks.survival_tally import SurvivalTally
from drf_flower.tasks.task import ALL, FollowUp, NodeTargets, Reached, TreeScores
from drf_flower.tasks.time_to_event import read_targets, times_and_events


class Survival(Regression, frozen=True):
    """Predicts a risk, which is higher for a sooner event, and a curve over `times`."""

    name = "survival"
    max_features = "sqrt"
    min_samples_leaf = 3
    combiners = ("curve",)
    tally_type = SurvivalTally

    @classmethod
    def of(cls, y: Any) -> Self:
        return cls(times=cls.shared_times([cls.follow_up(y)], guarded=False))

    @classmethod
    def follow_up(cls, y: Any, floor: int = 1, rows: Array | slice = ALL) -> FollowUp:
        if len(targets := read_targets(y)[rows]) < floor:
            return ()
        if floor > 1:
            targets = time_grid.grouped_targets(targets, np.ones(len(targets), bool), floor)
        times, counts = np.unique(time_grid.rounded_up(np.abs(targets)), return_counts=True)
        sizes = (max(in_steps(count, floor), floor) for count in counts.tolist())
        return tuple(zip(times.tolist(), sizes, strict=True))

    @classmethod
    def shared_times(cls, follow_ups: Iterable[FollowUp], guarded: bool) -> tuple[float, ...]:
        most = time_grid.MOST_GUARDED_TIMES if guarded else time_grid.MOST_TIMES
        return time_grid.choose_times(chain.from_iterable(follow_ups), most)

    def check(self) -> None:
        require(
            not self.classes, "a schema lists classes for classification, and none for survival"
        )
        times, most = self.times, time_grid.MOST_TIMES
        rising = all(before < after for before, after in pairwise(times))
        require(
            1 <= len(times) <= most and rising and times[0] >= 0 and times[-1] < 1e100,
            f"survival needs 1 to {most} times from 0 on, in rising order",
        )
        if self.horizon is not None:
            self.check_time(self.horizon, "the horizon")

    def check_time(self, time: float, name: str) -> None:
        """Refuse a `time`, called `name`, that the curves do not reach."""
        fault = f"{name} must be from 0 to {self.times[-1]:g}, the longest follow-up, not {time:g}"
        require(0 <= time <= self.times[-1], fault)

    def encode(self, y: Any) -> Array:
        return read_targets(y)

    @classmethod
    def strata(cls, y: Any) -> Array:
        return times_and_events(read_targets(y))[1].astype(np.int32)

    def node_targets(self, targets: Array) -> NodeTargets:
        cells = self.cells(targets)
        return super().node_targets(self.cell_scores(np.bincount(cells, None, self.n_cells))[cells])

    @property
    def n_cells(self) -> int:
        return 2 * len(self.times) + 1

    def cells(self, targets: Array) -> Array:
        return time_grid.cells_of(np.array(self.times), targets)

    def cell_scores(self, sizes: Array) -> Array:
        hazards = time_grid.hazards_of(sizes.astype(float))
        free = np.append(1, np.cumprod(1 - hazards))  # after so many intervals
        cells = np.arange(self.n_cells)
        return np.asarray(cells % 2 * free[cells // 2] + free[(cells + 1) // 2] - 1)

    def check_cells(self, sizes: Array, floor: int) -> None:
        events = "no events at all" if floor == 1 else f"fewer than {floor} events in all"
        require(sizes[1::2].sum() >= floor, f"there are {events}, so there is nothing to learn")

    def merged_cells(self, sizes: Array, floor: int) -> Array:
        return time_grid.merge_cells(sizes, floor)

    def blurred(self, targets: Array, counted: Array, floor: int) -> Array:
        return time_grid.grouped_targets(targets, counted, floor)

    @property
    def width(self) -> int:
        return 1 + self.n_cells

    @property
    def explained_width(self) -> int:
        return 1

    def predictions(self, outputs: Array) -> Array:
        return outputs[:, 0]

    @property
    def report_time(self) -> float:
        """The `horizon`, or else a round time near the middle of the grid."""
        if self.horizon is not None:
            return self.horizon
        middle = self.times[len(self.times) // 2]
        return min(to_digits(middle, 1), self.times[-1])

    def chances_by(self, outputs: Array, times: Iterable[float]) -> dict[str, Array]:
        """The chance of the event by each of `times`, for `outputs`, as named columns."""
        times = list(times)
        free = time_grid.free_at(np.array(self.times), outputs[:, 1:], np.array(times, float))
        return {f"p_by_{as_text(time)}": 1 - at for time, at in zip(times, free.T, strict=True)}

    def details(self, outputs: Array) -> dict[str, Array]:
        return self.chances_by(outputs, [self.report_time])

    def score_trees(
        self, n_trees: int, reached: Reached, leaf_predictions: Array, targets: Array
    ) -> TreeScores:
        scores = self.node_targets(targets).amounts
        return super().score_trees(n_trees, reached, leaf_predictions, scores)

    def outputs_from(self, other: Any, outputs: Array) -> Array:
        if other.times == self.times:
            return outputs
        free = time_grid.free_at(np.array(other.times), outputs[:, 1:], np.array(self.times))
        moved = np.zeros((len(outputs), self.width))
        moved[:, 0], moved[:, 2::2], moved[:, -1] = (
            outputs[:, 0],
            -np.diff(free, prepend=1),
            free[:, -1],
        )
        return moved

    def empty_tally(self) -> SurvivalTally:
        return SurvivalTally(grid=self.times, horizon=self.report_time)

    def outcomes(self, targets: Array) -> tuple[list[str], Array]:
        return ["censored", "event"], times_and_events(targets)[1].astype(np.intp)

    def amounts(self, targets: Array) -> Array:
        return np.asarray(np.abs(targets))
