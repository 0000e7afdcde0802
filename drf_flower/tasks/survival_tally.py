"""What a survival forest's metrics follow from: its rows' risks and times, or groups of them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from drf_flower.checks import within
from drf_flower.compiled import Array
from drf_flower.limits import GUARDED_FLOOR
from drf_flower.tasks import rounding
from drf_flower.tasks.estimates import Estimate, share_estimate
from drf_flower.tasks.ranking import chance_of, log_odds
from drf_flower.tasks.tally import Tally, require_part, total_of
from drf_flower.tasks.time_grid import free_at
from drf_flower.tasks.time_to_event import concordance, kaplan_meier, times_and_events

_SCORE_TIMES = 10
_EXACT_ROWS = 50_000  # more are put in groups, even without a floor
# The most stretches of time that groups are cut into, and the most groups by risk within each.
_GUARDED_CUTS, _FINE_CUTS = (20, 10), (200, 25)


class Group(NamedTuple):
    """People with a like time and risk, who all had the event or were all censored."""

    rows: int
    event: bool
    time: float
    risk: float
    odds: float  # the log odds that the model gives the event by the horizon
    time_spread: float = 0.0
    risk_spread: float = 0.0
    odds_spread: float = 0.0
    correlation: float = 0.0  # of time and risk


class Followed(NamedTuple):
    """Rows, or their stand-ins, as columns."""

    weights: Array
    events: Array
    times: Array
    risks: Array
    chances: Array  # of the event by the horizon

    def where(self, chosen: Array) -> "Followed":
        """The `chosen` ones, by a mask or by their indices."""
        return Followed(*(column[chosen] for column in self))

    def curve(self, at: Array) -> tuple[Array, Array]:
        """Their Kaplan–Meier curve and their number at risk, `at` these times."""
        return kaplan_meier(self.times, self.events, self.weights, at)


class SurvivalTally(Tally, frozen=True, kw_only=True):
    """A row's loss is its Brier score, averaged over time and weighted for censoring.

    The weights are those of the tally's own rows, and it ends where few of them are left.

    Args:
        grid: The model's times.
        horizon: The time that calibration is about.
        groups: The rows.
        brier_rows: At each of `score_times`, all rows, or none if too few were followed that long.
        brier_sums: Their summed Brier scores.
    """

    headline_metric = ranking_metric = "c_index"
    loss_metric = "integrated_brier"
    output_dimensions = 2

    grid: tuple[float, ...]
    horizon: float
    groups: list[Group] = []
    brier_rows: list[int] = []
    brier_sums: list[float] = []

    @property
    def score_times(self) -> Array:
        """The times at which the Brier score is taken."""
        places = np.arange(1, _SCORE_TIMES + 1) * len(self.grid) // (_SCORE_TIMES + 1)
        return np.unique(np.take(self.grid, places))

    def reportable(self, truth: Array, floor: int) -> Array:
        """As Tally.reportable: events, or censored people, are left out if there are too few."""
        events = times_and_events(truth)[1].astype(np.intp)
        return np.asarray(np.bincount(events, minlength=2)[events] >= floor)

    def _squared_errors(self, outputs: Array, truth: Array) -> Array:
        """Rows × times: Brier scores at the first `score_times`, while enough rows outlast them."""
        times, events = times_and_events(truth)
        outlasting = np.count_nonzero(times[:, None] > self.score_times, axis=0)
        at = self.score_times[outlasting >= max(GUARDED_FLOOR, self.step, len(times) / 20)]
        # An event comes before a censoring at the same time, and so is not at risk of it.
        ends = np.where(events, np.nextafter(times, -1), times)
        followed = kaplan_meier(ends, ~events, np.ones(len(times)), np.append(at, ends))[0]
        free = free_at(np.array(self.grid), outputs[:, 1:], at)
        if_ended = (events / np.maximum(followed[len(at) :], 1e-9))[:, None] * free**2
        if_lasting = (1 - free) ** 2 / followed[: len(at)]
        return np.asarray(np.where(times[:, None] > at, if_lasting, if_ended))

    def _losses(self, errors: Array) -> Array:
        at = self.score_times[: errors.shape[1]]
        if len(at) < 2:
            return np.asarray(errors.sum(axis=1))
        return np.asarray(np.trapezoid(errors, at) / (at[-1] - at[0]))

    def _own_fields(self, outputs: Array, truth: Array, errors: Array) -> dict[str, Any]:
        sums = np.zeros(len(self.score_times))
        reached = np.arange(len(sums)) < errors.shape[1]
        sums[reached] = [self._sums(column)[0] for column in errors.T]
        times, events = times_and_events(truth)
        free = free_at(np.array(self.grid), outputs[:, 1:], np.array([self.horizon]))[:, 0]
        columns = np.array([times, outputs[:, 0], log_odds(1 - free)])
        if self.step == 1 and len(truth) <= _EXACT_ROWS:
            groups = [
                Group(1, *row) for row in zip(events.tolist(), *columns.tolist(), strict=True)
            ]
        else:
            sizes = rounding.rounded_counts(np.bincount(events, minlength=2), self.rows, self.step)
            groups = [
                group
                for event, rows in zip((False, True), sizes.tolist(), strict=True)
                for group in self._grouped(columns[:, events == event], event, rows)
            ]
        return {
            "groups": groups,
            "brier_rows": (self.rows * reached).tolist(),
            "brier_sums": sums.tolist(),
        }

    def _grouped(self, columns: Array, event: bool, rows: int) -> list[Group]:
        """Groups that stand for `rows`, from the time, risk and odds of people of one kind."""
        if not rows:
            return []
        n_people, cuts = columns.shape[1], _GUARDED_CUTS if self.step > 1 else _FINE_CUTS
        n_groups = rounding.count_groups(n_people, rows, self.step)
        n_stretches = min(n_groups, cuts[0])
        by_risk = min(n_groups // n_stretches, cuts[1])
        starts = rounding.group_starts(n_people, n_stretches * by_risk)
        columns = columns[:, np.argsort(columns[0], kind="stable")]
        stretches = np.repeat(np.arange(n_stretches), np.diff(starts[::by_risk]))
        columns = columns[:, np.lexsort((columns[1], stretches))]
        moments = np.array([rounding.means_and_spreads(column, starts) for column in columns])
        centred = columns[:2] - np.repeat(moments[:2, 0], np.diff(starts), axis=1)
        together = rounding.means_and_spreads(centred.prod(axis=0), starts)[0]
        spreads = moments[:2, 1].prod(axis=0)
        correlations = np.round(together / np.where(spreads > 0, spreads, 1), 1).clip(-1, 1)
        if self.step > 1:
            for pair, column in zip(moments, columns, strict=True):
                margin = float(column.std()) / 10
                pair.flat = [rounding.to_within(value, margin) for value in pair.ravel().tolist()]
        sizes = np.diff(rounding.group_starts(rows, len(starts) - 1)).tolist()
        described = moments.transpose(2, 1, 0).reshape(len(sizes), -1)
        described = np.column_stack([described, correlations]).tolist()
        return [Group(n, event, *values) for n, values in zip(sizes, described, strict=True)]

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        summed = {name: total_of(parts, name) for name in ("brier_rows", "brier_sums")}
        return {"groups": [group for part in parts for group in part.groups], **summed}

    def check(self, empty: Self) -> None:
        super().check(empty)
        require_part((self.grid, self.horizon) == (empty.grid, empty.horizon), "times")
        n_times = len(self.score_times) if self.rows else 0
        sized = len(self.brier_rows) == len(self.brier_sums) == n_times
        counted = all(0 <= rows <= self.rows for rows in self.brier_rows)
        require_part(sized and counted and within(np.array(self.brier_sums), 0, 1e100), "sums")
        sizes = [group.rows for group in self.groups]
        require_part(min(sizes, default=1) > 0 and sum(sizes) == self.rows, "groups")
        require_part(within(np.array(self.groups, float), -1e100, 1e100), "groups")

    @cached_property
    def followed(self) -> Followed:
        """The rows. A group's stand-ins take every pair of a time and a risk."""
        table = np.array(self.groups, float).reshape(-1, len(Group._fields))
        wide, n_places = table[:, 5:].any(axis=1), len(rounding.STAND_INS)
        stand_ins = np.repeat(table[wide], n_places**2, axis=0)
        pairs = np.reshape(np.meshgrid(rounding.STAND_INS, rounding.STAND_INS), (2, -1))
        (in_time, apart), shared = np.tile(pairs, int(wide.sum())), stand_ins[:, 8].clip(-1, 1)
        in_risk = shared * in_time + np.sqrt(1 - shared**2) * apart
        stand_ins[:, 0] /= n_places**2
        stand_ins[:, 2:5] += stand_ins[:, 5:8] * np.column_stack([in_time, in_risk, in_risk])
        weights, events, times, risks, odds = np.vstack([table[~wide], stand_ins]).T[:5]
        return Followed(weights, events > 0, np.maximum(times, 0), risks, chance_of(odds))

    def _figures(self) -> dict[str, Estimate | float]:
        found: dict[str, Estimate | float] = {}
        rows, effect = self.followed, self.design_effect
        if pairs := concordance(rows.risks, rows.times, rows.events, rows.weights):
            n_events = math.fsum(rows.weights[rows.events])
            found["c_index"] = share_estimate(pairs[0], pairs[1] * effect, n_events / effect)
        if any(self.brier_rows):
            found["integrated_brier"] = self._mean_loss()
        return found
