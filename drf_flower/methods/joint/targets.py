"""Targets and weights as the whole numbers that sums add.

The split search needs only a rough target, and its sums should be short. It gets a *score* of 12
bits: mostly the target itself, with wide empty stretches shrunk so that an outlier flattens
nothing, and a little of its rank, so that no scale of detail is lost. Leaves get the target itself,
in as many *digits* as its range needs.

Under a floor, an exact target would name its row. Targets are then first rounded to a few *levels*
that all sites share, and each score gets secret noise that is drawn anew for each tree.
"""

import math
from typing import Self

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.methods.joint.draws import Streams
from drf_flower.packet import Floats, Ints
from drf_flower.tasks.task import Task

MOST_SCORE = 2**12 - 1
MOST_WEIGHT = 2**19  # times a score or a short digit, it fits 32 bits
MOST_LEVELS = 32
_DIGIT_BITS, _SHORT_DIGIT_BITS = 23, 12  # 255 digits of 23 bits add up in 32
_MOST_DIGITS = 16
_LARGEST_TARGET = 1e100  # what a leaf may hold
_RANK_SHARE = 1 / 8
_NOISE_SHARE = 1 / 4  # of the scores' standard deviation
_FOUR_BYTES_MEAN, _FOUR_BYTES_SPREAD = 510, 147.8  # of the sum of four random bytes


def search_bounds(task: Task, weighted: bool) -> tuple[int, ...]:
    """The most that a row of `task`, `weighted` or not, adds to each plane of an open sum."""
    return _bounds(weighted, [MOST_SCORE] * (task.statistic == "sums"))


def _bounds(weighted: bool, amounts: list[int]) -> tuple[int, ...]:
    weight = MOST_WEIGHT if weighted else 1
    return (1, *[weight] * weighted, *(weight * amount for amount in amounts))


def _quantiles(values: Array, weights: Array, shares: list[float]) -> Array:
    through = np.cumsum(weights)
    return np.asarray(values[np.searchsorted(through, np.multiply(shares, through[-1]))])


def _positions(values: Array, counts: Array, rank_share: float) -> Array:
    """Where the sorted `values` lie from 0 to 1: by distance, and a `rank_share` by rank."""
    # A frequent value counts for little here, or a column of mostly zeros would have no spread.
    low, high = _quantiles(values, np.minimum(counts, counts.sum() / 64), [0.05, 0.95])
    distances = np.minimum(np.diff(values), 2 * (high - low) or np.inf)
    by_distance = np.append(0, np.cumsum(distances))
    by_rank = np.append(0, np.cumsum(counts[1:] + counts[:-1]))
    parts = ((1 - rank_share, by_distance), (rank_share, by_rank))
    return np.asarray(sum(share * part / (part[-1] or 1) for share, part in parts))


def _levels(values: Array, counts: Array, floor: int) -> Array:
    """Up to MOST_LEVELS round values, each the nearest for about `floor` or more of the rows."""
    through = np.cumsum(counts)
    ends = values[np.searchsorted(through, [floor, through[-1] - floor + 1])]
    values, inverse = np.unique(values.clip(ends.min(), ends.max()), return_inverse=True)
    counts, groups = np.bincount(inverse, counts), np.arange(len(values))
    if len(values) > MOST_LEVELS:
        groups = np.minimum(_positions(values, counts, 1 / 3) * MOST_LEVELS, MOST_LEVELS - 1)
    levels, total, n_rows = list[float](), 0.0, 0.0
    sums, sizes = (np.bincount(groups.astype(int), part) for part in (values * counts, counts))
    for group_total, size in zip(sums.tolist(), sizes.tolist(), strict=True):
        total, n_rows = total + group_total, n_rows + size
        if n_rows >= floor:
            levels.append(total / n_rows)
            total, n_rows = 0.0, 0.0
    # Each keeps two digits of its distance from the next.
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[1:], gaps[:-1]) if len(levels) > 1 else np.abs(levels) / 100
    decimals = (1 - int(f"{gap:e}".partition("e")[2]) for gap in nearest)
    return np.unique(list(map(round, levels, decimals)))


class TargetCoding(msgspec.Struct, frozen=True, eq=False):
    """How all sites turn numeric targets into scores and digits.

    Args:
        levels: What targets are rounded to. Empty if they stay exact.
        knots: Targets, ascending.
        scores: Their scores, from 0 to 1.
        spread: The standard deviation of those, over all rows.
        centre: A middling target.
        step: Leaves sum targets as whole steps from the centre.
        n_digits: How many digits those take.
        digit_bits: The size of a digit.
    """

    levels: Floats
    knots: Floats
    scores: Floats
    spread: float
    centre: float
    step: float
    n_digits: int
    digit_bits: int

    @classmethod
    def of(cls, lows: Array, highs: Array, counts: Array, floor: int, weighted: bool) -> Self:
        """From a survey of the targets.

        Args:
            lows: Each cell's least value.
            highs: Each cell's greatest.
            counts: Each cell's people.
            floor: The run's.
            weighted: Whether rows have weights, beside which digits must be short.
        """
        lows, highs = (ends.clip(-_LARGEST_TARGET, _LARGEST_TARGET) for ends in (lows, highs))
        levels, middles = np.empty(0), lows / 2 + highs / 2
        if floor > 1:
            levels = _levels(middles, counts, floor)
            counts = np.bincount(_nearest(levels, middles), counts, len(levels))
            lows = highs = middles = levels
        knots, inverse = np.unique(np.concatenate([lows, highs]), return_inverse=True)
        counts_at_knots = np.bincount(inverse, np.tile(counts, 2))
        scores = _positions(knots, counts_at_knots, _RANK_SHARE)
        shares = counts_at_knots / counts_at_knots.sum()
        spread = math.sqrt(math.fsum(shares * (scores - math.fsum(shares * scores)) ** 2))

        centre = float(_quantiles(highs, counts, [0.5])[0])
        reach = max(centre - knots[0], knots[-1] - centre, 1e-200)
        gaps = np.sort(np.diff(np.unique(middles)))
        finest = gaps[len(gaps) // 20] / 16 if len(gaps) else reach
        top = math.frexp(reach * 1.001)[1] + 1  # of the bits, with the sign
        bits = _SHORT_DIGIT_BITS if weighted else _DIGIT_BITS
        n_digits = min(-(-max(top - math.frexp(finest)[1], _DIGIT_BITS) // bits), _MOST_DIGITS)
        step = math.ldexp(1, max(top - n_digits * bits, -1000))
        return cls(levels, knots, scores, spread, centre, step, n_digits, bits)

    def _rounded(self, targets: Array) -> Array:
        if len(self.levels):
            return np.asarray(self.levels[_nearest(self.levels, targets)])
        return np.asarray(targets.clip(self.knots[0], self.knots[-1]))

    def search_scores(self, targets: Array, noise: Streams, trees: range) -> Array:
        """The scores of `targets`, as 1 × rows, or with `noise` for each of `trees` a row."""
        scores = np.interp(self._rounded(targets), self.knots, self.scores) * MOST_SCORE
        if not len(self.levels):
            return np.rint(scores)[None].astype(np.uint32)
        # Scores keep to the middle half of the range, which leaves the noise room.
        scale = _NOISE_SHARE * self.spread * MOST_SCORE / 2 / _FOUR_BYTES_SPREAD
        scores = scores / 2 + MOST_SCORE / 4 - _FOUR_BYTES_MEAN * scale
        noised = np.empty((len(trees), len(targets)), np.uint32)
        random = np.empty(4 * len(targets), np.uint8)
        for at, tree in enumerate(trees):
            bell = noise.fill(random, tree).reshape(4, -1).sum(axis=0, dtype=np.uint16)
            noised[at] = np.rint(scores + bell * scale).clip(0, MOST_SCORE)
        return noised

    def digits(self, targets: Array) -> list[Array]:
        """The digits of `targets`, the highest first. Each is raised by half its range."""
        rest, digits = np.rint((self._rounded(targets) - self.centre) / self.step), []
        for place in reversed(range(self.n_digits)):
            unit = math.ldexp(1, place * self.digit_bits)
            digit = np.rint(rest / unit)
            rest -= digit * unit
            digits.append((digit + 2 ** (self.digit_bits - 1)).astype(np.uint32)[None])
        return digits

    def amounts(self, digit_sums: Array, weights: Array) -> Array:
        """The weighted sums of targets less the centre, from their `digit_sums` and `weights`."""
        amounts = np.zeros(len(weights))
        for sums in digit_sums:
            amounts = amounts * 2**self.digit_bits + (sums - weights * 2 ** (self.digit_bits - 1))
        return amounts * self.step


class CellCoding(msgspec.Struct, frozen=True, eq=False):
    """The cells that leaves count, for a task with cells. Each holds the floor's number of people.

    Args:
        place_of: By the task's cell, the place among those below that takes its people.
        cells: The task's number for each.
        sizes: Its people.
        scores: Its score.
    """

    place_of: Ints
    cells: Ints
    sizes: Ints
    scores: Floats

    @classmethod
    def of(cls, task: Task, sizes: Array, floor: int) -> Self:
        """For a `task` whose cells hold so many people, `sizes`, under this `floor`."""
        merged = task.merged_cells(sizes, floor)
        sizes = np.bincount(merged, sizes, task.n_cells)
        cells = np.flatnonzero(sizes)
        places = np.minimum(cells.searchsorted(merged), len(cells) - 1)
        scores = task.cell_scores(sizes)[cells]
        return cls(places.astype("i4"), cells.astype("i4"), sizes[cells].astype("i4"), scores)

    def of_scores(self, floor: int, weighted: bool) -> TargetCoding:
        """How the split search takes the scores, under this `floor`, `weighted` or not."""
        scores, inverse = np.unique(self.scores, return_inverse=True)
        return TargetCoding.of(scores, scores, np.bincount(inverse, self.sizes), floor, weighted)

    def places(self, task: Task, targets: Array) -> Array:
        """The place of each of the `task`'s `targets`."""
        return np.asarray(self.place_of[task.cells(targets)])


def _nearest(levels: Array, values: Array) -> Array:
    return np.asarray(np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, values))


def leaf_bounds(coding: TargetCoding | None, weighted: bool) -> tuple[int, ...]:
    """The most that a row, `weighted` or not, adds to each plane of the leaves under `coding`."""
    return _bounds(weighted, [2**coding.digit_bits] * coding.n_digits if coding else [])


def addends_of(n_rows: int, weights: Array | None, amounts: list[Array]) -> Array:
    """What each of `n_rows` adds, as planes × trees × rows: 1, `weights`, then `amounts`."""
    planes = [np.ones((1, n_rows), np.uint32)]
    if weights is not None:
        planes.append(weights[None])
    planes += [planes[-1] * amount for amount in amounts]
    return np.stack(np.broadcast_arrays(*planes))
