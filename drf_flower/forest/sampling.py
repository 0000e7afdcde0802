"""Sampling: which rows each tree grows on, and how much each of them weighs.

No row is ever copied. A tree's *sample* has one int64 for each row of the table, class << 32 |
weight, and a row of weight 0 is left out. Weights are whole numbers, so their sums are exact.

- With a bootstrap, a row's weight is how often it was drawn. Sample and class weights set its
  chance of being drawn.
- Without one, it is its sample weight × its class weight, scaled up if these are not whole.

`plan_sampling` does the work that all trees share, and `draw_samples` draws for each tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined_early, kernel, random_below, signed, unsigned
from drf_flower.forest.splitter import LOW_HALF
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_ROWS
from drf_flower.table.columns import Label

# Scaled weights add up to this. Rounding up adds at most MAX_ROWS, so a sum fits in LOW_HALF.
_TOTAL_WEIGHT = 2**30


class Sampling(NamedTuple):
    """How to draw each tree's sample."""

    start: Array  # the sample before any draw: classes, and without a bootstrap also weights
    n_draws: int  # 0 without a bootstrap
    rows: Array  # those that can be drawn
    cumulative: Array  # the running sum of their weights; empty if all are equal
    balances: bool  # whether each sample is reweighted so that its classes weigh the same
    min_rows: int
    weight: float  # of a whole sample: its draws, or its rows' weights before any scaling

    def guide(self) -> Array:
        """For equal stretches of `cumulative`, the first place that reaches into each.

        A weighted draw starts its search there, and ends it a step or two later.
        """
        n_stretches = 2 ** len(self.cumulative).bit_length()  # a power of two has exact ends
        points = np.arange(n_stretches) / n_stretches * self.cumulative[-1:]
        return np.asarray(self.cumulative[:-1].searchsorted(points, "right"), np.uint32)


def checked_weights(sample_weight: Any, n_rows: int) -> Array:
    """`sample_weight` as floats, or a ValueError unless it can weigh `n_rows` rows."""
    weights = np.array(sample_weight, np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, and needs {(n_rows,)}")
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("weights must be finite and not negative")
    return weights


def _rescaled(weights: Array) -> Array:
    """Checked `weights` as floats whose sums cannot overflow. Only their ratios matter."""
    weights = checked_weights(weights, len(weights))
    largest = weights.max(initial=0)
    are_counts = largest <= _TOTAL_WEIGHT and not (weights % 1).any()
    return weights if are_counts else np.asarray(weights / largest)


def plan_sampling(
    classes: Sequence[Label],
    labels: Array,
    sample_weight: Array | None,
    growth: TreeSettings,
    leaf_floor: int,
) -> Sampling:
    """Work out the draws that `growth` asks for.

    Args:
        classes: The task's labels, which class weights refer to.
        labels: Each row's index among them as int64, or 0 if there are none.
        sample_weight: Each row's weight, or None if all are 1.
        growth: Gives bootstrap, max_samples and class_weight.
        leaf_floor: The fewest distinct rows that a sample may have.
    """
    weights = np.ones(len(labels)) if sample_weight is None else _rescaled(sample_weight)
    given = weights.copy() if sample_weight is None else sample_weight
    per_sample = growth.bootstrap and growth.class_weight == "balanced_subsample"
    if growth.class_weight is not None and not per_sample:
        by_class = growth.class_weights(classes, np.bincount(labels, weights, len(classes)))
        weights *= _rescaled(by_class)[labels]
        with np.errstate(over="ignore"):
            given = given * by_class[labels]
    rows = np.flatnonzero(weights)
    if len(rows) < leaf_floor:
        raise ValueError("too few rows have a weight above zero to grow a tree")
    n_draws, cumulative, start = 0, np.empty(0), labels << 32
    if growth.bootstrap:
        n_draws = growth.max_samples if isinstance(growth.max_samples, int) else len(rows)
        if isinstance(growth.max_samples, float):
            n_draws = min(max(int(growth.max_samples * len(rows)), 1), MAX_ROWS)
        if np.ptp(weights[rows]):
            cumulative = np.cumsum(weights[rows])
    else:
        if (weights % 1).any() or weights.sum() > _TOTAL_WEIGHT:
            weights = np.ceil(weights * (_TOTAL_WEIGHT / weights.sum()))
        start |= weights.astype(np.int64)
    with np.errstate(over="ignore"):
        weight = float(n_draws or given.sum())
    return Sampling(
        start, n_draws, rows.astype(np.uint32), cumulative, per_sample, leaf_floor, weight
    )


@inlined_early
def _draw_sample(sampling: Sampling, guide: Array, seed: int, totals: Array, sample: Array) -> None:
    rows, cumulative = sampling.rows, sampling.cumulative
    for row in range(len(sample)):
        sample[row] = sampling.start[row]
    if not sampling.n_draws:
        return
    n_distinct = 0
    for draw in range(sampling.n_draws):
        at = random_below(seed, draw, len(rows))
        if len(cumulative):  # find the row whose weight covers a random point
            point = random_below(seed, draw, 2**53) * 2.0**-53 * cumulative[-1]
            at = signed(guide[unsigned(random_below(seed, draw, len(guide)))])
            while at < len(rows) - 1 and cumulative[unsigned(at)] <= point:
                at += 1
        row = rows[unsigned(at)] if len(rows) < len(sample) else unsigned(at)
        n_distinct += sample[row] & LOW_HALF == 0
        sample[row] += 1
    # Even a tree that is one leaf must rest on enough distinct rows.
    at = random_below(seed, sampling.n_draws, len(rows))
    while n_distinct < sampling.min_rows:
        at = (at + 1) % len(rows)
        if sample[rows[at]] & LOW_HALF == 0:
            sample[rows[at]] += 1
            n_distinct += 1
    if sampling.balances:
        for label in range(len(totals)):
            totals[label] = 0
        for packed in sample:
            totals[packed >> 32] += packed & LOW_HALF
        for row in rows:
            label, count = sample[row] >> 32, sample[row] & LOW_HALF
            if count:
                weight = 1 + count * (_TOTAL_WEIGHT // len(totals)) // totals[label]
                sample[row] = label << 32 | weight


@kernel
def draw_samples(
    sampling: Sampling, guide: Array, seeds: Array, totals: Array, samples: Array
) -> None:
    """Fill a row of `samples` with `sampling`'s draw for each of `seeds`.

    `guide` is its own. `totals` is scratch, with an int64 for each class.
    """
    for tree in range(len(seeds)):
        _draw_sample(sampling, guide, seeds[tree], totals, samples[tree])
