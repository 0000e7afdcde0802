"""Leaf values as integers, whose sum does not depend on the order of trees, threads or ranks.

One unit cannot serve all values: beside a leaf of 1e15, those near 1 would lose their digits. So
values are grouped by size into *bands*. Each band has its own unit and its own total, and the
totals meet only at the end, as floats. Ordinary forests have one or two bands.

A *scale* says, for each band from the largest values down, what a value of 1 counts there.
"""

import math
from collections.abc import Iterable

import numpy as np

from drf_flower.compiled import Array

VoteScale = tuple[float, ...]

_BAND_BITS = 24  # the span of a band: of 100 trees' 55 bits, its smallest values keep 31
_LEAST_EXPONENT = -900  # smaller values share a band, as their own unit would overflow


def exponents_of(values: Array) -> list[int]:
    """The distinct binary exponents of those `values` that are not 0, ascending."""
    exponents = np.maximum(np.frexp(values[values != 0])[1] - _LEAST_EXPONENT, 0)
    return [int(at) + _LEAST_EXPONENT for at in np.flatnonzero(np.bincount(exponents))]


def _vote_bits(n_trees: int) -> int:
    return 62 - n_trees.bit_length()  # so that a total fits in an int64


def banded_scale(exponents: Iterable[int], n_trees: int) -> VoteScale:
    """The scale for a forest of `n_trees`, whose leaf values have these `exponents`."""
    tops: list[int] = []
    for exponent in sorted(exponents, reverse=True):
        if not tops or exponent <= tops[-1] - _BAND_BITS:
            tops.append(exponent)
    return tuple(math.ldexp(1, _vote_bits(n_trees) - top) for top in tops or [0])


def bands_of(values: Array, scale: VoteScale, n_trees: int) -> Array:
    """For each of `values`, the finest band of `scale` that holds it in a forest of `n_trees`."""
    bands = np.zeros(len(values), np.int32)
    for unit in scale[1:]:
        bands += np.abs(values) < 2.0 ** _vote_bits(n_trees) / unit
    return bands


def mean_of(totals: Array, scale: VoteScale, n_trees: int | Array) -> Array:
    """The mean vote of `n_trees`, from their `totals` as rows × bands of `scale`."""
    means = np.zeros(len(totals))
    for band in reversed(range(len(scale))):
        # Dividing the integers first gives back exactly a value that all trees agree on.
        whole, rest = np.divmod(totals[:, band], n_trees)
        means += (whole + rest / n_trees) / scale[band]
    return means
