"""Noisy sums over the leaves of given trees. No other code of our private forests sees rows."""

import math
import secrets
from collections.abc import Generator
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest.leaf_sums import sum_by_leaf
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees
from drf_flower.privacy import noise
from drf_flower.schema import Schema

_MAX_NOISY_VALUES = 10_000_000  # in one release; a few minutes of drawing
UNIT = 1024  # the greatest length of a row's integer residual
# Residuals longer than this are scaled to UNIT, and shorter ones in proportion. The noise is set by
# the longest, so a low value lifts most rows above it, but hides how wrong each is. Empirical.
_CLIP = 0.1
_RESIDUAL_ROWS = 2**16  # at once, since their residuals take rows × classes numbers


class Misfit(ValueError):
    """A request does not fit the table's columns or our limits. It tells nothing of the rows."""


def check_size(n_values: int) -> None:
    """Raise Misfit if `n_values` are too many to noise in one release."""
    if n_values > _MAX_NOISY_VALUES:
        raise Misfit(f"{n_values:,} noisy values are past the limit of {_MAX_NOISY_VALUES:,}")


class Query(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """A request for one sum in each leaf: of its rows, its rows by class, or its residuals.

    Args:
        trees: The trees whose leaves group the rows.
        rho: What the answer may cost, as zCDP. It sets the noise.
        by_class: False to count rows whatever their class.
        model: Trees of log scores. If given, rows add their residuals under it instead of 1.
        bias: The log scores that `model` starts from, one for each class.
    """

    trees: Trees
    rho: Annotated[float, msgspec.Meta(ge=1e-15, le=1e9)]
    by_class: bool = True
    model: Trees | None = None
    bias: tuple[float, ...] = ()

    def shape(self, schema: Schema) -> tuple[int, int]:
        """The shape of the answer under `schema`: leaves × (classes or 1)."""
        return len(self.trees.leaves.sizes), schema.width if self.by_class else 1

    def check(self, schema: Schema) -> None:
        """Raise ValueError unless `release` is safe under `schema`. It looks at no row."""
        self.trees.check(len(schema.columns), schema.width, shares=False)
        check_size(math.prod(self.shape(schema)))
        if self.model is not None:
            require(self.by_class, "residuals are by class")
            Forest(schema, self.model, "softmax", self.bias).check()


Result = TypeVar("Result")
Queries = Generator[Query, Array, Result]  # each is answered with a table of leaves × width


class PublicRows(NamedTuple):
    """A site's rows under a public `schema`: their encoded `values`, and `labels` as indices."""

    schema: Schema
    values: Array
    labels: Array


def secret_parts(n_rows: int, n_parts: int) -> Array:
    """One of `n_parts` for each of `n_rows`, drawn in secret and apart: no row moves another."""
    return np.frombuffer(secrets.token_bytes(8 * n_rows), np.uint64) % np.uint64(n_parts)


def _residuals(model: Forest, values: Array, labels: Array) -> Array:
    """Each row's one-hot class less its probabilities, as integers of length UNIT at most."""
    residuals = -model.outputs(values)
    residuals[np.arange(len(labels)), labels] += 1
    lengths = np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), _CLIP)
    vectors = np.nan_to_num(UNIT * residuals / lengths).clip(-UNIT, UNIT).astype(np.int64)
    # The bound is enforced on the integers, so it rests on no floating-point argument.
    return np.asarray(vectors * (np.square(vectors).sum(axis=1, keepdims=True) <= UNIT**2))


def exact_sums(sample: PublicRows, query: Query) -> tuple[Array, float]:
    """The answer to `query` on `sample` before noise, and the most that a row moves it in L2."""
    (schema, values, labels), trees = sample, query.trees
    if query.model is None:
        ones = np.ones((len(labels), 1), np.int64)
        counts = sum_by_leaf(schema, trees, values, ones, labels if query.by_class else None)
        return counts, math.sqrt(len(trees))
    model = Forest(schema, query.model, "softmax", query.bias)
    sums = np.zeros(query.shape(schema), np.int64)
    for first in range(0, len(values), _RESIDUAL_ROWS):
        rows = slice(first, first + _RESIDUAL_ROWS)
        residuals = _residuals(model, values[rows], labels[rows])
        sums += sum_by_leaf(schema, trees, values[rows], residuals)
    # All trees have the same total, and leaving it out halves a stump's noise variance. A row
    # then adds L - 1 times its residual to one of a tree's L leaves, and -1 times to the others.
    sizes = trees.leaf_counts
    totals = np.add.reduceat(sums, starts_of(sizes)[:-1])
    centred = np.repeat(sizes, sizes)[:, None] * sums - np.repeat(totals, sizes, axis=0)
    return centred, UNIT * math.sqrt(max(1, sizes @ (sizes - 1)))


def release(sample: PublicRows, query: Query) -> Array:
    """The noisy answer to a checked `query` on `sample`. It costs `query.rho`."""
    return noise.gaussian(*exact_sums(sample, query), query.rho)


def release_parts(sample: PublicRows, trees: Trees, epsilon: float, by_class: bool = True) -> Array:
    """Noisy counts in the leaves of `trees`, where each row of `sample` goes to one tree only.

    They cost a pure `epsilon`. With `by_class`, a leaf has one count for each class.
    """
    parts, tables = secret_parts(len(sample.labels), len(trees)), []
    for tree in range(len(trees)):
        part = PublicRows(sample.schema, sample.values[parts == tree], sample.labels[parts == tree])
        tables.append(exact_sums(part, Query(trees.take([tree]), 1, by_class))[0])
    return noise.laplace(np.concatenate(tables), epsilon)
