"""Noisy sums over the leaves of given trees. No other code of our private forests sees rows."""

import math
import secrets
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Annotated, Self, TypeVar

import msgspec
import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees
from drf_flower.privacy import noise
from drf_flower.privacy.walk import MAX_DEPTH, Paths, add_along
from drf_flower.schema import Schema

# What one request may ask for. docs/differential-privacy.md lists these.
MAX_TREES = 10_000  # beside one for each column
_MAX_NOISY_VALUES = 2_000_000  # under a minute of drawing
_MAX_LEAF_SCORES = 10_000_000  # in a model
_MAX_MEAN_DEPTH = 24  # of MAX_TREES trees, whose levels each row must walk
_LEAST_RHO = 1e-12  # under any release of a run at the least ε and δ

UNIT = 1024  # the greatest length of a row's integer residual
# Residuals longer than this are scaled to UNIT, and shorter ones in proportion. The noise is set by
# the longest, so a low value lifts most rows above it, but hides how wrong each is. Empirical.
_CLIP = 0.1
# Log scores are added as integers, and a probability stays above exp(-_WIDEST_GAP). Arithmetic on
# the tiniest floats is slow, so a model that gave them to one row could time it.
_SCORE_UNIT, _LARGEST_SCORE, _WIDEST_GAP = 2**24, 2**20, 50
_BLOCK_CELLS = 2**22  # rows × classes that are worked on at once


class Misfit(ValueError):
    """A request does not fit the table's columns or our limits. It tells nothing of the rows."""


def check_limit(most: int, count: int, what: str) -> None:
    """Raise Misfit if a request's `count` of `what` is over `most`."""
    if count > most:
        raise Misfit(f"{count:,} {what} are past the limit of {most:,}")


def check_size(n_values: int) -> None:
    """Raise Misfit if `n_values` are too many to noise in one release."""
    check_limit(_MAX_NOISY_VALUES, n_values, "noisy values")


def check_model_size(schema: Schema, n_trees: int, n_leaves: int) -> None:
    """Raise Misfit if `n_trees` trees with `n_leaves` in all are too many under `schema`."""
    check_limit(MAX_TREES + len(schema.columns), n_trees, "trees")
    check_limit(_MAX_LEAF_SCORES, n_leaves * schema.width, "leaves × classes")


class Query(msgspec.Struct, frozen=True, eq=False, dict=True, forbid_unknown_fields=True):
    """A request for one sum in each leaf: of its rows, its rows by class, or its residuals.

    Args:
        trees: The trees whose leaves group the rows.
        rho: What the answer may cost, as zCDP. It sets the noise.
        by_class: False to count rows whatever their class.
        model: Trees of log scores. If given, rows add their residuals under it instead of 1.
        bias: The log scores that `model` starts from, one for each class.
    """

    trees: Trees
    rho: Annotated[float, msgspec.Meta(gt=0, le=1e9)]
    by_class: bool = True
    model: Trees | None = None
    bias: tuple[float, ...] = ()

    def shape(self, schema: Schema) -> tuple[int, int]:
        """The shape of the answer under `schema`: leaves × (classes or 1).

        The residuals of two classes mirror each other, so only the second class's are summed.
        """
        mirrored = self.model is not None and schema.width == 2
        return len(self.trees.leaves.sizes), schema.width if self.by_class and not mirrored else 1

    @property
    def sensitivity(self) -> float:
        """The most that one row moves the exact answer, in L2."""
        if self.model is None:
            return math.sqrt(len(self.trees))
        # A row adds L - 1 times its residual to one of a tree's L leaves, and -1 times to the rest.
        sizes = self.trees.leaf_counts
        return UNIT * math.sqrt(max(1, sizes @ (sizes - 1)))

    @cached_property
    def paths(self) -> list[Paths]:
        """Those of `trees`, and of `model` if there is one."""
        return [Paths.of(trees) for trees in (self.trees, self.model) if trees is not None]

    def check(self, schema: Schema) -> None:
        """Raise ValueError unless `release` is safe and quick under `schema`. It reads no row."""
        require(self.rho >= _LEAST_RHO, f"ρ is under the limit of {_LEAST_RHO:g}")
        check_size(math.prod(self.shape(schema)))
        for trees in filter(None, (self.trees, self.model)):
            check_model_size(schema, len(trees), len(trees.nodes) // 2)
        self.trees.check(len(schema.columns), schema.width, shares=False)
        if self.model is not None:
            require(self.by_class, "residuals are by class")
            Forest(schema, self.model, "softmax", self.bias).check()
        most_levels = MAX_TREES * _MAX_MEAN_DEPTH + MAX_DEPTH * len(schema.columns)
        for paths in self.paths:
            check_limit(most_levels, int(paths.depths.sum()), "levels in all trees")


Result = TypeVar("Result")
Queries = Generator[Query, Array, Result]  # each is answered with a table of its `shape`


class PublicRows:
    """A site's rows under a public schema.

    Args:
        schema: The public one.
        read: Gives the encoded values, and the labels as indices. It waits for the first release,
            so that a request which was not paid for cannot time it.
    """

    def __init__(self, schema: Schema, read: Callable[[], tuple[Array, Array]]) -> None:
        self.schema, self._read = schema, read
        self._last_scored: tuple[Paths, Array, Array] | None = None

    @classmethod
    def of(cls, schema: Schema, values: Array, labels: Array) -> Self:
        """From `values` and `labels` that are encoded under `schema` already."""
        return cls(schema, lambda: (values, labels))

    @cached_property
    def _rows(self) -> tuple[Array, Array]:
        return self._read()

    @property
    def values(self) -> Array:
        """The encoded features."""
        return self._rows[0]

    @property
    def labels(self) -> Array:
        """Each row's class, as an index."""
        return self._rows[1]

    def scores(self, model: Paths, leaf_scores: Array, rows: slice) -> Array:
        """The sum of the `leaf_scores` that these `rows` reach in `model`.

        Boosting sends its last model again with a few more trees, so only those are walked,
        unless the rows are so many that they come in blocks.
        """
        values = self.values[rows]
        scores, unwalked = np.zeros((len(values), leaf_scores.shape[1]), np.int64), model
        if len(values) < len(self.values):
            add_along(model, values, scores, leaf_scores, to_leaves=False)
            return scores
        if self._last_scored:
            last, last_leaves, last_scores = self._last_scored
            same_leaves = np.array_equal(leaf_scores[: len(last_leaves)], last_leaves)
            if same_leaves and model.starts_with(last):
                scores, unwalked = last_scores.copy(), model.after(len(last.roots))
        add_along(unwalked, values, scores, leaf_scores, to_leaves=False)
        self._last_scored = model, leaf_scores, scores
        return scores


def secret_parts(n_rows: int, n_parts: int) -> Array:
    """One of `n_parts` for each of `n_rows`, drawn in secret and apart: no row moves another."""
    return np.frombuffer(secrets.token_bytes(8 * n_rows), np.uint64) % np.uint64(n_parts)


def _whole_scores(scores: Array) -> Array:
    return np.asarray(np.rint(scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE) * _SCORE_UNIT), np.int64)


def _residuals(scores: Array, labels: Array) -> Array:
    """Each row's one-hot class less its probabilities, as integers of length UNIT at most."""
    # Classes × rows, since numpy is slow to sum along a short last axis.
    scores = np.ascontiguousarray(scores.T) / _SCORE_UNIT
    odds = np.exp(np.maximum(scores - scores.max(axis=0), -_WIDEST_GAP))
    residuals = (np.arange(len(odds))[:, None] == labels) - odds / odds.sum(axis=0)
    if len(residuals) == 2:
        residuals = math.sqrt(2) * residuals[1:]  # as long as the pair
    lengths = np.maximum(np.sqrt(np.square(residuals).sum(axis=0)), _CLIP)
    vectors = (UNIT * residuals / lengths).clip(-UNIT, UNIT).astype(np.int64)
    # The bound is enforced on the integers, so it rests on no floating-point argument.
    return np.ascontiguousarray((vectors * (np.square(vectors).sum(axis=0) <= UNIT**2)).T)


def exact_sums(sample: PublicRows, query: Query) -> Array:
    """The answer to `query` on `sample` before noise."""
    width, sums = sample.schema.width, np.zeros(query.shape(sample.schema), np.int64)
    if query.model is not None:
        leaf_scores = _whole_scores(query.model.leaves.dense(width))
        bias = _whole_scores(np.array(query.bias))
    step = _BLOCK_CELLS // width
    for first in range(0, len(sample.labels), step):
        rows = slice(first, first + step)
        labels = sample.labels[rows]
        if query.model is not None:
            amounts = _residuals(sample.scores(query.paths[1], leaf_scores, rows) + bias, labels)
        elif query.by_class:
            amounts = (labels[:, None] == np.arange(width)).astype(np.int64)
        else:
            amounts = np.ones((len(labels), 1), np.int64)
        add_along(query.paths[0], sample.values[rows], amounts, sums, to_leaves=True)
    if query.model is None:
        return sums
    # All trees have the same total, and leaving it out halves a stump's noise variance.
    sizes = query.trees.leaf_counts
    totals = np.add.reduceat(sums, starts_of(sizes)[:-1])
    return np.asarray(np.repeat(sizes, sizes)[:, None] * sums - np.repeat(totals, sizes, axis=0))


def release(sample: PublicRows, query: Query) -> Array:
    """The noisy answer to a checked `query` on `sample`. It costs `query.rho`."""
    return noise.gaussian(exact_sums(sample, query), query.sensitivity, query.rho)


def release_share(sample: PublicRows, query: Query, honest_sites: int) -> Array:
    """As `release`, with one of `honest_sites` shares of the noise. It must leave only masked."""
    exact = exact_sums(sample, query)
    return noise.gaussian_share(exact, query.sensitivity, query.rho, honest_sites)


def release_parts(sample: PublicRows, trees: Trees, epsilon: float, by_class: bool = True) -> Array:
    """Noisy counts in the leaves of `trees`, where each row of `sample` goes to one tree only.

    They cost a pure `epsilon`. With `by_class`, a leaf has one count for each class.
    """
    parts, tables = secret_parts(len(sample.labels), len(trees)), []
    for tree in range(len(trees)):
        rows = parts == tree
        part = PublicRows.of(sample.schema, sample.values[rows], sample.labels[rows])
        tables.append(exact_sums(part, Query(trees.take([tree]), 1, by_class)))
    return noise.laplace(np.concatenate(tables), epsilon)
