"""Ways to deal one table's rows out to sites. Each returns one sorted array of rows per site."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import ive, logsumexp, softmax

from drf_flower.limits import MAX_CLASSES

RowIndices = NDArray[np.intp]
Seed = int | np.random.Generator | None


def uniform(n_rows: int, n_clients: int, random_state: Seed = None) -> list[RowIndices]:
    """Random rows, in equal numbers."""
    _check_clients(n_clients)
    return sized(n_rows, [1] * n_clients, random_state)


def sized(n_rows: int, sizes: Sequence[float], random_state: Seed = None) -> list[RowIndices]:
    """Random rows, in proportion to `sizes`: exactly those sizes if they add up to `n_rows`."""
    shares = np.asarray(sizes, dtype=np.float64)
    if shares.ndim != 1 or not (0 < shares.sum() < math.inf and shares.min() >= 0):
        raise ValueError("sizes must be a list of numbers, none negative and not all 0")
    ends = np.rint(shares.cumsum() / shares.sum() * n_rows).astype(np.intp)
    rows = np.random.default_rng(random_state).permutation(n_rows)
    return [np.sort(part) for part in np.split(rows, ends[:-1])]


def by_feature(X: Any, feature: str | int, n_clients: int | None = None) -> list[RowIndices]:
    """One site per value of a column, or `n_clients` quantile bins of it, in the values' order.

    Equal values stay together, so a column of few values makes fewer sites. Missing values count
    as one value, the last. `feature` is a column's name or, failing that, its position.
    """
    table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X, copy=False)
    names = list(table.columns)
    position = names.index(feature) if feature in names else feature
    if isinstance(position, str) or not -len(names) <= position < len(names):
        raise ValueError(f"there is no column {feature!r} to partition by")
    codes = _codes(table.iloc[:, position])
    if n_clients is None:
        return _rows_of(codes)
    _check_clients(n_clients)
    return _rows_of(_quantile_bins(codes, n_clients))


def skellam(y: ArrayLike, n_clients: int, mu: float, random_state: Seed = None) -> list[RowIndices]:
    """Each site favours its own run of classes: the smaller `mu`, the more strongly."""
    _check_clients(n_clients)
    classes = _class_rows(y)
    log_weights = _skellam_log_weights(len(classes), mu)
    shifts = (2 * np.arange(n_clients) * len(classes) + n_clients) // (2 * n_clients)
    shares = softmax(log_weights[np.arange(len(classes))[:, None] - shifts], axis=1)
    return _deal(classes, shares, np.random.default_rng(random_state))


def dirichlet(
    y: ArrayLike, n_clients: int, alpha: float, random_state: Seed = None
) -> list[RowIndices]:
    """Each class is spread by its own Dirichlet draw: the smaller `alpha`, the less evenly."""
    _check_clients(n_clients)
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a finite number above 0, not {alpha}")
    classes = _class_rows(y)
    rng = np.random.default_rng(random_state)
    return _deal(classes, rng.dirichlet(np.full(n_clients, alpha), len(classes)), rng)


def skellam_weights(n_classes: int, mu: float) -> NDArray[np.float64]:
    """Class shares that peak at the middle class; an infinite `mu` makes them equal."""
    return np.exp(_skellam_log_weights(n_classes, mu))


def deciles(y: ArrayLike) -> RowIndices:
    """Each value's decile. Pass this as `y` where a regression target holds whole numbers."""
    return _quantile_bins(_codes(y), 10)


def _skellam_log_weights(n_classes: int, mu: float) -> NDArray[np.float64]:
    if not mu >= 0:
        raise ValueError(f"mu must be 0 or more, not {mu}")
    if mu == math.inf:
        return np.full(n_classes, -math.log(n_classes))
    k = np.abs(np.arange(n_classes) - n_classes // 2)
    x = 2 * max(mu, 1e-300)
    pmf = ive(k, x)
    # Where the Bessel function leaves float64's range, Debye's expansion gives its logarithm.
    root = np.hypot(k, x)
    tail = k**2 / (root + x) + k * np.log(x / (k + root)) - np.log(2 * np.pi * root) / 2
    log_pmf = np.log(pmf, out=tail, where=pmf > 0)
    return np.asarray(log_pmf - logsumexp(log_pmf))


def _check_clients(n_clients: int) -> None:
    if not isinstance(n_clients, int | np.integer) or n_clients < 1:
        raise ValueError(f"n_clients must be a whole number, 1 or more, not {n_clients!r}")


def _codes(values: Any) -> RowIndices:
    if np.ndim(values) != 1 or not len(values):
        raise ValueError("a partition needs one column of values, with at least one row")
    codes, distinct = pd.factorize(pd.Series(values), sort=True)
    return np.where(codes < 0, len(distinct), codes)


def _rows_of(groups: RowIndices, at_least: int = 0) -> list[RowIndices]:
    ends = np.bincount(groups, minlength=at_least).cumsum()
    return np.split(np.argsort(groups, kind="stable"), ends[:-1])


def _quantile_bins(codes: RowIndices, n_bins: int) -> RowIndices:
    """Each bin takes its share of the rows still left, so that a common value empties none."""
    counts = np.bincount(codes)
    ends = counts.cumsum()
    middles = ends - counts / 2
    starts, start, taken = [], 0, 0
    for left in range(min(n_bins, len(counts)), 1, -1):
        nearest = int(middles.searchsorted(taken + (len(codes) - taken) / left))
        start = min(max(nearest, start + 1), len(counts) - left + 1)
        taken = ends[start - 1]
        starts.append(start)
    return np.searchsorted(starts, codes, side="right")


def _class_rows(y: Any) -> list[RowIndices]:
    codes, values = _codes(y), pd.Series(y)
    if pd.api.types.is_numeric_dtype(values):
        fractional = (values.astype(float) % 1 > 0).any()
        if fractional or codes.max() >= MAX_CLASSES:
            codes = deciles(y)
    return _rows_of(codes)


def _deal(
    classes: list[RowIndices], shares: NDArray[Any], rng: np.random.Generator
) -> list[RowIndices]:
    sites = np.empty(sum(map(len, classes)), dtype=np.intp)
    for rows, class_shares in zip(classes, shares, strict=True):
        # A random offset keeps rounding from favouring the same sites in every class.
        marks = (np.arange(len(rows)) + rng.random()) / len(rows)
        sites[rng.permutation(rows)] = class_shares.cumsum()[:-1].searchsorted(marks, side="right")
    return _rows_of(sites, shares.shape[1])
