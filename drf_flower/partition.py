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
    """Random rows, in equal numbers.

    Args:
        n_rows: The size of the table.
        n_clients: The number of sites.
        random_state: A seed or a NumPy generator, to repeat the result.
    """
    _check_clients(n_clients)
    return sized(n_rows, [1] * n_clients, random_state)


def sized(n_rows: int, sizes: Sequence[float], random_state: Seed = None) -> list[RowIndices]:
    """Random rows, in given proportions.

    Args:
        n_rows: The size of the table.
        sizes: Each site's weight, which is exactly its size if they add up to `n_rows`.
        random_state: A seed or a NumPy generator, to repeat the result.
    """
    shares = np.asarray(sizes, dtype=np.float64)
    if shares.ndim != 1 or not (0 < shares.sum() < math.inf and shares.min() >= 0):
        raise ValueError("sizes must be a list of numbers, none negative and not all 0")
    ends = np.rint(shares.cumsum() / shares.sum() * n_rows).astype(np.intp)
    rows = np.random.default_rng(random_state).permutation(n_rows)
    return [np.sort(part) for part in np.split(rows, ends[:-1])]


def by_feature(X: Any, feature: str | int, n_clients: int | None = None) -> list[RowIndices]:
    """One site for each value of a column, or each quantile bin of it, in the values' order.

    Equal values stay together, so a column of few values makes fewer sites. Missing values count
    as one value, the last.

    Args:
        X: An array or a DataFrame.
        feature: The column's name or, failing that, its position.
        n_clients: The number of quantile bins. By default each value is a site.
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
    """Each site favours its own run of classes, by Skellam weights shifted from site to site.

    Args:
        y: Each row's class. Numbers with fractions, or too many to be classes, count by decile.
        n_clients: The number of sites.
        mu: The smaller, the more strongly a site favours its classes. Infinity is balanced.
        random_state: A seed or a NumPy generator, to repeat the result.
    """
    _check_clients(n_clients)
    classes = _class_rows(y)
    log_weights = _skellam_log_weights(len(classes), mu)
    # Site i's weights are rotated by i × classes / sites, rounded half up.
    shifts = (2 * np.arange(n_clients) * len(classes) + n_clients) // (2 * n_clients)
    shares = softmax(log_weights[np.arange(len(classes))[:, None] - shifts], axis=1)
    return _deal(classes, shares, np.random.default_rng(random_state))


def dirichlet(
    y: ArrayLike, n_clients: int, alpha: float, random_state: Seed = None
) -> list[RowIndices]:
    """Each class is spread over the sites by its own Dirichlet draw.

    Args:
        y: Each row's class. Numbers with fractions, or too many to be classes, count by decile.
        n_clients: The number of sites.
        alpha: The concentration: the smaller, the less evenly a class is spread.
        random_state: A seed or a NumPy generator, to repeat the result.
    """
    _check_clients(n_clients)
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a finite number above 0, not {alpha}")
    classes = _class_rows(y)
    rng = np.random.default_rng(random_state)
    return _deal(classes, rng.dirichlet(np.full(n_clients, alpha), len(classes)), rng)


def skellam_weights(n_classes: int, mu: float) -> NDArray[np.float64]:
    """Shares of `n_classes` classes that peak at the middle one; an infinite `mu` evens them."""
    return np.exp(_skellam_log_weights(n_classes, mu))


def deciles(y: ArrayLike) -> RowIndices:
    """The decile of each value of `y`, to deal out a regression target of whole numbers by."""
    return _quantile_bins(_codes(y), 10)


def _skellam_log_weights(n_classes: int, mu: float) -> NDArray[np.float64]:
    if not mu >= 0:
        raise ValueError(f"mu must be 0 or more, not {mu}")
    if mu == math.inf:
        return np.full(n_classes, -math.log(n_classes))
    # The difference of two Poisson(mu) counts is k with probability exp(-2 mu) I_k(2 mu).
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
    """Each value's rank among the distinct values. Missing ones come last."""
    if np.ndim(values) != 1 or not len(values):
        raise ValueError("a partition needs one column of values, with at least one row")
    codes, distinct = pd.factorize(pd.Series(values), sort=True)
    return np.where(codes < 0, len(distinct), codes)


def _rows_of(groups: RowIndices, at_least: int = 0) -> list[RowIndices]:
    """The sorted rows of each group, from each row's group, for `at_least` that many groups."""
    ends = np.bincount(groups, minlength=at_least).cumsum()
    return np.split(np.argsort(groups, kind="stable"), ends[:-1])


def _quantile_bins(codes: RowIndices, n_bins: int) -> RowIndices:
    """Each bin takes its share of the rows still left, so that a common value empties none."""
    counts = np.bincount(codes)
    ends = counts.cumsum()
    middles = ends - counts / 2
    starts, start, taken = [], 0, 0
    for bins_left in range(min(n_bins, len(counts)), 1, -1):
        nearest = int(middles.searchsorted(taken + (len(codes) - taken) / bins_left))
        start = min(max(nearest, start + 1), len(counts) - bins_left + 1)
        taken = ends[start - 1]
        starts.append(start)
    return np.searchsorted(starts, codes, side="right")


def _class_rows(y: Any) -> list[RowIndices]:
    """The rows of each class, or of each decile if `y` is no set of classes."""
    codes, values = _codes(y), pd.Series(y)
    if pd.api.types.is_numeric_dtype(values):
        fractional = (values.astype(float) % 1 > 0).any()
        if fractional or codes.max() >= MAX_CLASSES:
            codes = deciles(y)
    return _rows_of(codes)


def _deal(
    classes: list[RowIndices], shares: NDArray[Any], rng: np.random.Generator
) -> list[RowIndices]:
    """Each site's rows, from each class's rows and their `shares` (classes × sites)."""
    sites = np.empty(sum(map(len, classes)), dtype=np.intp)
    for rows, class_shares in zip(classes, shares, strict=True):
        # A random offset keeps rounding from favouring the same sites in every class.
        marks = (np.arange(len(rows)) + rng.random()) / len(rows)
        sites[rng.permutation(rows)] = class_shares.cumsum()[:-1].searchsorted(marks, side="right")
    return _rows_of(sites, shares.shape[1])
