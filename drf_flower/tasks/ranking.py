"""How one class's probability is spread over the rows of that class, and over all others.

The AUC, the average precision, calibration and every figure by threshold follow from this table.
"""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.tasks.estimates import Estimate, Z, around
from drf_flower.tasks.rounding import STAND_INS, count_groups, group_starts, means_and_spreads

SUREST = 1e-4  # a forest can say 0 or 1, whose log odds count as those of this distance from it
_GRID = 0.02  # in log odds: so fine that no figure moves in its third decimal
_MOST_SPREAD = 10.0

# (probability, spread in log odds, rows). Exact rows have no spread.
Groups = list[tuple[float, float, int]]


def log_odds(chances: Array) -> Array:
    """The log odds of `chances`, kept finite."""
    clipped = np.clip(chances, SUREST, 1 - SUREST)
    return np.asarray(np.log(clipped / (1 - clipped)))


def chance_of(odds: Array) -> Array:
    """The probabilities that have these log `odds`."""
    return np.asarray(0.5 + 0.5 * np.tanh(odds / 2))


def _merged(groups: Iterable[tuple[float, float, int]]) -> Groups:
    rows = Counter[tuple[float, float]]()
    for chance, spread, count in groups:
        rows[chance, spread] += count
    return [(*key, count) for key, count in sorted(rows.items())]


def exact_groups(chances: Array, most_values: int) -> Groups:
    """The rows with each of these `chances`, which snap to a grid if over `most_values` differ."""
    values, counts = np.unique(chances, return_counts=True)
    if len(values) > most_values:
        inner = (values > 0) & (values < 1)
        odds = np.log(values[inner] / (1 - values[inner]))
        values[inner] = chance_of(np.rint(odds / _GRID) * _GRID)
        values, inverse = np.unique(values, return_inverse=True)
        counts = np.bincount(inverse, counts).astype(np.int64)
    return [
        (value, 0.0, count) for value, count in zip(values.tolist(), counts.tolist(), strict=True)
    ]


def rounded_groups(chances: Array, rows: int, floor: int) -> Groups:
    """Groups of at least `floor` people with neighbouring `chances`, which stand for `rows`."""
    if not rows or len(chances) < floor:
        return []
    n_groups = count_groups(len(chances), rows, floor)
    odds = means_and_spreads(np.sort(log_odds(chances)), group_starts(len(chances), n_groups))
    means, spreads = np.round(odds, 1)
    sizes = np.diff(group_starts(rows, n_groups))
    return _merged(zip(chance_of(means).tolist(), spreads.tolist(), sizes.tolist(), strict=True))


def _points(groups: Groups) -> tuple[Array, Array]:
    chances, spreads, rows = np.array(groups, float).reshape(-1, 3).T
    wide = spreads > 0
    stand_ins = chance_of(log_odds(chances[wide, None]) + spreads[wide, None] * STAND_INS)
    weights = np.repeat(rows[wide] / len(STAND_INS), len(STAND_INS))
    return np.append(chances[~wide], stand_ins), np.append(rows[~wide], weights)


class Ranking(msgspec.Struct, frozen=True, array_like=True, dict=True):
    """The class's probability for its own rows, which are `inside`, and for those `outside`."""

    inside: Groups = []
    outside: Groups = []

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """The ranking of all the rows of `parts`."""
        sides = zip(*map(msgspec.structs.astuple, parts), strict=True)
        return cls(*(_merged(group for part in side for group in part) for side in sides))

    def mirrored(self) -> Self:
        """Of two classes, the other one's ranking."""
        sides = self.outside, self.inside
        return type(self)(*([(1 - p, spread, n) for p, spread, n in side] for side in sides))

    def is_possible(self, rows: int) -> bool:
        """Whether this could rank at most so many `rows`."""
        groups = self.inside + self.outside
        sound = all(
            0 <= p <= 1 and 0 <= spread <= _MOST_SPREAD and n > 0 for p, spread, n in groups
        )
        return sound and sum(n for *_, n in groups) <= rows

    @cached_property
    def table(self) -> tuple[Array, Array, Array]:
        """The distinct probabilities from the highest down, and the rows inside and outside."""
        (inside, n_inside), (outside, n_outside) = _points(self.inside), _points(self.outside)
        negated, at = np.unique(-np.append(inside, outside), return_inverse=True)
        sides = (at[: len(inside)], n_inside), (at[len(inside) :], n_outside)
        return -negated, *(np.bincount(*side, len(negated)) for side in sides)  # type: ignore[return-value]

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The rows inside, and those outside."""
        return sum(n for *_, n in self.inside), sum(n for *_, n in self.outside)

    def auc(self) -> tuple[float, float]:
        """The area under the ROC curve, and its variance by DeLong's method."""
        (_, inside, outside), (n_inside, n_outside) = self.table, self.sizes
        beats = 1 - (outside.cumsum() - outside / 2) / n_outside
        beaten_by = (inside.cumsum() - inside / 2) / n_inside
        area = float(inside @ beats) / n_inside
        sides = (inside, beats, n_inside), (outside, beaten_by, n_outside)
        return area, float(sum(w @ (x - area) ** 2 / n / max(n - 1, 1) for w, x, n in sides))

    def average_precision(self) -> tuple[float, float]:
        """The mean precision at the rows inside, and its variance from each row's influence."""
        (_, inside, outside), n_inside = self.table, self.sizes[0]
        found, flagged = inside.cumsum(), (inside + outside).cumsum()
        mean = float(inside @ (found / flagged)) / n_inside

        def from_here_down(values: Array) -> Array:
            return np.asarray((inside * values / flagged**2)[::-1].cumsum()[::-1])

        of_inside = found / flagged - mean + from_here_down(flagged - found)
        variance = inside @ of_inside**2 + outside @ from_here_down(found) ** 2
        return mean, float(variance) / n_inside / max(n_inside - 1, 1)

    def flagged(self, thresholds: Array) -> tuple[Array, Array]:
        """The rows inside, and those outside, whose probability reaches each of `thresholds`."""
        chances, inside, outside = self.table
        n_reaching = np.searchsorted(-chances, 1e-12 - thresholds, "right")
        return np.append(0, inside.cumsum())[n_reaching], np.append(0, outside.cumsum())[n_reaching]

    def calibration(self, design_effect: float) -> dict[str, Estimate]:
        """The slope and the intercept, unless their logistic fits have no solution.

        The intercept is that of a fit whose slope is held at 1. Variances grow by `design_effect`.
        """
        chances, inside, outside = self.table
        odds, ones, found = log_odds(chances), np.ones(len(chances)), {}
        fits = {
            "calibration_slope": ([ones, odds], 0 * odds),
            "calibration_intercept": ([ones], odds),
        }
        for name, (terms, offset) in fits.items():
            if fit := _last_coefficient(np.array(terms), offset, inside, inside + outside):
                found[name] = around(fit[0], Z * math.sqrt(fit[1] * design_effect))
        return found


def _last_coefficient(
    terms: Array, offset: Array, hits: Array, rows: Array
) -> tuple[float, float] | None:
    """Of a logistic regression, with its variance. None if the classes are cleanly apart."""
    coefficients = np.zeros(len(terms))
    for _ in range(50):
        fitted = chance_of(offset + coefficients @ terms)
        information = terms * (rows * fitted * (1 - fitted)) @ terms.T
        if np.linalg.eigvalsh(information)[0] < 1e-6:
            return None
        covariance = np.linalg.inv(information)
        step = covariance @ terms @ (hits - rows * fitted)
        if np.abs(step).max() < 1e-9:
            return float(coefficients[-1]), float(covariance[-1, -1])
        coefficients += step / max(1, np.abs(step).max())  # Newton's steps can overshoot
    return None
