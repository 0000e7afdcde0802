"""How a guarded site blurs the figures that it sends.

Counts go out in multiples of its floor, and parts always add up to their rounded total, so nothing
follows by subtraction. Values go out only as the mean and spread of a *group* of at least the
floor's number of people. Whoever reads a group puts five *stand-ins* in the place of its people.
"""

import math

import numpy as np

from drf_flower.compiled import Array

# Evenly spaced quantiles of a normal distribution, scaled to a spread of 1.
STAND_INS = np.array([-1.4634, -0.5988, 0.0, 0.5988, 1.4634])


def in_steps(count: int, step: int) -> int:
    """The multiple of `step` that is nearest to `count`."""
    return (2 * count + step) // (2 * step) * step


def apportion(counts: Array, total: int, step: int) -> Array:
    """Multiples of `step` that add up to `total`, in the proportions of `counts`."""
    shares = counts * (total // step) / (counts.sum() or 1)
    steps = np.floor(shares).astype(np.int64)
    n_left = total // step - steps.sum() if counts.any() else 0
    steps[np.argsort(steps - shares, kind="stable")[:n_left]] += 1
    return np.asarray(steps * step)


def rounded_counts(counts: Array, total: int, floor: int) -> Array:
    """`counts` of people, rounded to add up to `total`. Those under the `floor` read 0.

    If those are the floor or more together, the result falls short of the total by their share.
    """
    small = counts < floor
    kept = np.append(np.where(small, 0, counts), counts[small].sum())
    kept[kept < floor] = 0
    least = floor * (kept > 0)  # so that no count is rounded down to nothing
    if least.sum() > total:
        return apportion(kept, total, floor)[:-1]
    beyond = np.maximum(kept * total / (kept.sum() or 1) - least, 0)
    return np.asarray(least + apportion(beyond, total - least.sum(), floor))[:-1]


def to_digits(value: float, digits: int = 2) -> float:
    """`value` with only so many significant `digits`."""
    return float(f"{value:.{digits - 1}e}")


def to_within(value: float, margin: float) -> float:
    """`value` with the fewest decimals that keep it within half of `margin`."""
    return round(value, -math.floor(math.log10(margin))) if margin > 0 else float(value)


def rounded_sums(values: Array, rows: int) -> tuple[float, float]:
    """The sum and the sum of squares of so many `rows` like `values`, to half a standard error."""
    variance = float(values.var())
    mean = to_within(float(values.mean()), math.sqrt(variance / rows) / 2)
    return rows * mean, rows * (to_digits(variance) + mean * mean)


def count_groups(n_people: int, rows: int, floor: int) -> int:
    """Into how many groups `n_people` can go, who are reported as `rows`."""
    # One fewer than `rows` would fill, or their number would tell which way they were rounded.
    return max(1, min(rows // floor - 1, n_people // floor))


def group_starts(n_people: int, n_groups: int) -> Array:
    """Where each of `n_groups` even groups starts among `n_people`, and then the end."""
    return np.arange(n_groups + 1) * n_people // n_groups


def merged_starts(sizes: Array, least: int) -> list[int]:
    """Where stretches of neighbouring `sizes` start, so that each holds `least`, if all do."""
    starts, held = [0], 0
    for at in range(1, len(sizes)):
        held += sizes[at - 1]
        if min(held, sizes[at:].sum()) >= least:
            starts, held = [*starts, at], 0
    return starts


def means_and_spreads(values: Array, starts: Array) -> tuple[Array, Array]:
    """The mean and standard deviation of `values` from each of `starts` to the next."""
    sizes = np.diff(starts)
    means = np.add.reduceat(values, starts[:-1]) / sizes
    squares = np.add.reduceat((values - np.repeat(means, sizes)) ** 2, starts[:-1])
    return means, np.sqrt(squares / sizes)
