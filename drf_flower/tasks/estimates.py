"""Figures with their 95% intervals. docs/validation.md gives each one's method."""

import math

import msgspec

Z = 1.959964  # the normal quantile of a 95% interval


class Estimate(msgspec.Struct, frozen=True, order=True):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


def proportion(share: float, rows: float) -> Estimate:
    """A `share` of so many `rows`, with Wilson's interval."""
    share = min(max(share, 0.0), 1.0)
    centre = (share * rows + Z**2 / 2) / (rows + Z**2)
    margin = Z * math.sqrt(rows * share * (1 - share) + Z**2 / 4) / (rows + Z**2)
    low, high = max(centre - margin, 0.0), min(centre + margin, 1.0)
    return Estimate(share, min(low, share), max(high, share))


def share_estimate(share: float, variance: float, rows: float) -> Estimate:
    """A figure from 0 to 1, as the proportion that would have its `variance`.

    A perfect score shows no variance, and counts as a `share` of the `rows` behind it.
    """
    spread = share * (1 - share)
    return proportion(share, spread / variance if min(spread, variance) > 1e-15 else rows)


def margin_of(variance: float, rows: float) -> float:
    """Half of Student's interval for an estimate with this `variance`, from so many `rows`."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(max(rows - 1, 1), 0.975)) * math.sqrt(max(variance, 0))


def around(value: float, margin: float) -> Estimate:
    """`value`, give or take a `margin`."""
    return Estimate(value, value - margin, value + margin)


def around_positive(value: float, margin: float) -> Estimate:
    """As `around`, on the log scale: a mean of errors is likelier too low than too high."""
    factor = math.exp(min(margin / value, 50)) if value > 0 else 1.0
    return Estimate(value, value / factor, value * factor)
