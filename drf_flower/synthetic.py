"""The scaling paper's synthetic data, any rows at a time.

The distribution is that of scikit-learn's make_classification with one cluster a class, a tenth of
the features informative and a tenth redundant. Each value follows from the seed and its own
position, so it is the same in whatever blocks, order or process it is generated.
"""

import functools
import math
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import ndtri

from drf_flower.checks import check_count
from drf_flower.compiled import Array, kernel, random_below, random_bits, unsigned
from drf_flower.limits import MAX_CLASSES, MAX_COLUMNS
from drf_flower.partition import skellam_weights
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.table.columns import Column

# Rows (training and test together) and features.
PAPER_SETS = {
    "100K": (10**5, 10**3),
    "1M": (10**6, 10**4),
    "10M": (10**7, 10**3),
    "1M-b": (10**6, 10**2),
}

_FLIPPED_SHARE = 0.01  # of labels, drawn anew at random: make_classification's flip_y
_MAX_MIXING_CELLS = 2**28  # 2 GiB of float64
_CELLS_AT_ONCE = 2**22  # bounds each temporary matrix to 32 MiB
# The normal quantile function is tabulated at evenly spaced knots. 4,096 take 32 KiB, and so stay
# in the processor's first cache.
_KNOT_BITS = 12
_KNOTS = 2**_KNOT_BITS
_QUANTILES = ndtri(np.arange(_KNOTS + 1) / _KNOTS)


@kernel
def _fill_uniform(seed: int, rows: Array, out: Array) -> None:
    """Put a uniform draw from [0, 1) for each of the numbered `rows` into `out`."""
    for at in range(len(rows)):
        out[at] = random_below(seed, rows[at], 2**53) * 2.0**-53


@kernel
def _fill_normal(seed: int, rows: Array, first_column: int, quantiles: Array, out: Array) -> None:
    """Fill `out` with standard normal draws for the numbered `rows`, from `first_column` on.

    A draw's top bits pick one of the equally likely intervals between `quantiles`, and its low bits
    a place within it. The two outermost intervals are endless, so there the place follows
    Marsaglia's approximation of the tail, sqrt(a² - 2 log u).
    """
    for at in range(len(rows)):
        row_seed, cells = random_bits(seed, rows[at]), out[at]
        for column in range(len(cells)):
            bits = random_bits(row_seed, first_column + column)
            knot = bits >> unsigned(64 - _KNOT_BITS)
            within = (np.int64(bits & unsigned(2**32 - 1)) + 0.5) * 2.0**-32
            if 0 < knot < _KNOTS - 1:
                low = quantiles[knot]
                cells[column] = low + within * (quantiles[knot + unsigned(1)] - low)
            else:
                tail = math.sqrt(quantiles[1] ** 2 - 2 * math.log(within))
                cells[column] = tail if knot else -tail


def _on_grid(values: Array, bits: int) -> Array:
    """Round to multiples of 2**-bits, whose products add up exactly in any BLAS's order."""
    return np.asarray(np.rint(values * 2.0**bits) * 2.0**-bits)


class _Clusters(NamedTuple):
    columns: Array  # where the informative features are, then the redundant ones
    mixing: Array  # class × informative × columns
    centres: Array  # class × columns


class Synthetic(msgspec.Struct, frozen=True, dict=True):
    """An endless table of random rows.

    Args:
        n_features: The number of columns.
        n_classes: With 0 it follows make_regression: normal features, and a target that is linear
            in the first tenth of them.
        mu: The parameter of the classes' Skellam weights. Infinity balances the classes.
        seed: Fixes the distribution and every row.
    """

    n_features: int
    n_classes: int = 10
    mu: float = math.inf
    seed: int = 0

    def __post_init__(self) -> None:
        if self.n_classes:
            check_count("the number of classes", self.n_classes, 2, MAX_CLASSES)
            skellam_weights(self.n_classes, self.mu)
        check_count("the number of features", self.n_features, self.n_informative, MAX_COLUMNS)
        if 2 * self.n_classes * self.n_informative**2 > _MAX_MIXING_CELLS:
            raise ValueError("the classes' covariances would take over 2 GiB: use fewer features")

    @property
    def n_informative(self) -> int:
        """A tenth of the features, or enough to give each class its own corner of a cube."""
        return max(self.n_features // 10, (self.n_classes - 1).bit_length())

    @property
    def schema(self) -> Schema:
        """Numeric columns that match by position, and the classes 0, 1, 2 and so on."""
        columns = tuple(Column(f"x{at}") for at in range(self.n_features))
        return Schema(columns, tuple(range(self.n_classes)), named=False)

    def rows(self, rows: range | Array) -> tuple[Array, Array]:
        """The features and targets of the rows whose numbers are in `rows`."""
        return self.features(rows), self.targets(rows)

    def targets(self, rows: range | Array) -> Array:
        """Class indices or numbers for `rows`. They cost little, so partitions can use them."""
        numbers = _numbers(rows)
        if not self.n_classes:
            weights = _on_grid(100 * self._rng().random(self.n_informative), 10)
            parts = np.array_split(numbers, 1 + len(numbers) * len(weights) // _CELLS_AT_ONCE)
            return np.concatenate([self._latent(part, "noise") @ weights for part in parts])
        labels, flip = self._cluster_of(numbers), self._uniform(numbers, "flip") / _FLIPPED_SHARE
        labels[flip < 1] = flip[flip < 1] * self.n_classes
        return labels

    def features(self, rows: range | Array, columns: range | None = None) -> Array:
        """Single-precision values for `rows`, of all columns or of the stretch `columns`."""
        numbers, columns = _numbers(rows), range(self.n_features) if columns is None else columns
        out = np.empty((len(numbers), len(columns)), np.float32)
        _fill_normal(derive_seed("noise", self.seed), numbers, columns.start, _QUANTILES, out)
        if not self.n_classes:
            return out
        at, mixing, centres = self._clusters
        wanted = slice(*at.searchsorted([columns.start, columns.stop]))
        clusters = self._cluster_of(numbers)
        for label in np.unique(clusters):
            members = np.flatnonzero(clusters == label)
            for part in np.array_split(members, 1 + len(members) * len(at) // _CELLS_AT_ONCE):
                mixed = self._latent(numbers[part], "latent") @ mixing[label, :, wanted]
                out[part[:, None], at[wanted] - columns.start] = mixed + centres[label, wanted]
        return out

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed("shape", self.seed))

    def _uniform(self, rows: Array, stream: str) -> Array:
        out = np.empty(len(rows))
        _fill_uniform(derive_seed(stream, self.seed), rows, out)
        return out

    def _latent(self, rows: Array, stream: str) -> Array:
        """Independent normal values, one for each informative feature, from the named stream."""
        out = np.empty((len(rows), self.n_informative), np.float32)
        _fill_normal(derive_seed(stream, self.seed), rows, 0, _QUANTILES, out)
        return _on_grid(out, 14).astype(np.float64)

    def _cluster_of(self, rows: Array) -> Array:
        ends = skellam_weights(self.n_classes, self.mu).cumsum()[:-1]
        return ends.searchsorted(self._uniform(rows, "class"), side="right")

    @functools.cached_property
    def _clusters(self) -> _Clusters:
        """Each class's centre, at a corner of a cube, and the matrix that gives its covariance."""
        rng, size = self._rng(), self.n_informative
        n_redundant = min(self.n_features // 10, self.n_features - size)
        corners, n_distinct_bits = rng.integers(2, size=(self.n_classes, size)), min(size, 30)
        distinct = rng.choice(2**n_distinct_bits, self.n_classes, replace=False)
        corners[:, :n_distinct_bits] = distinct[:, None] >> np.arange(n_distinct_bits) & 1
        spread = np.hstack([np.eye(size), _on_grid(rng.uniform(-1, 1, (size, n_redundant)), 10)])
        columns = rng.permutation(self.n_features)[: size + n_redundant]
        spread = spread[:, columns.argsort()]
        mixing = [_on_grid(rng.uniform(-1, 1, (size, size)), 10) @ spread for _ in corners]
        return _Clusters(np.sort(columns), np.array(mixing), (2.0 * corners - 1) @ spread)


def _numbers(rows: range | Array) -> Array:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return np.array(rows, np.int64)
