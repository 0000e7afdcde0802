"""How pooled sums become leaves, for each kind of node statistic. Both halves use it."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import Layout, Scale, count_type, to_fixed_point
from drf_flower.forest.leaf_sums import sum_by_leaf
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees
from drf_flower.methods.refit.messages import Calibrate, SumLeaves
from drf_flower.schema import Schema

_PRIOR_ROWS = 0.1  # every leaf starts with this many rows' worth of the class prior
_DOUBT_ROWS = 10  # a fitted stretch is drawn towards 1, as if by this many more rows
_STRETCHES = 1 + np.append(0, np.geomspace(0.02, 3, 15))  # those that calibration tries
_HEADROOM = 2**10  # leaves average their rows, so targets may lie well outside the leaves' range
_USUAL_STEPS = 2**20  # the fewest that the usual leaves span, even if an extreme target is clipped
_ERROR_UNIT = 2**28  # in steps; it keeps all sites' summed errors within 64 bits

# Calibration picks the weight of the trees' mean evidence, and with it that of the log prior.
_SHARPNESS, _PRIOR_PART = (
    grid.ravel() for grid in np.meshgrid(np.geomspace(0.25, 128, 28), np.linspace(-0.2, 1, 9))
)
_PRIOR_WEIGHT = 1 + _PRIOR_PART * (_SHARPNESS - 1)


def splits_only(trees: Trees) -> Trees:
    """The splits of `trees` alone."""
    nothing = SparseRows.empty(len(trees))
    emptied = trees.with_leaves(SparseRows.empty(int(trees.leaf_counts.sum())))
    return replace(emptied, importances=nothing, vote_weights=nothing)


class LeafPooling:
    """The steps of refitting that depend on what `schema`'s nodes sum. `n_jobs` is for threads."""

    n_measures: ClassVar[int]  # the length of what `measure` returns

    def __init__(self, schema: Schema, n_jobs: int | None) -> None:
        self.schema, self.n_jobs = schema, n_jobs

    @property
    def pooled_width(self) -> int:
        """How many sums a leaf has."""
        return sum(size for _, size in self.layout(1, 1))

    def layout(self, n_leaves: int, total_rows: int) -> Layout:
        """The vectors that hold the sums of `n_leaves` leaves over `total_rows` rows."""
        raise NotImplementedError

    def scale(self, trees: Trees, total_rows: int) -> Scale:
        """The scale on which to sum `total_rows` targets, judged from the sites' own `trees`."""
        return Scale()

    def sums(self, request: SumLeaves, values: Array, targets: Array) -> list[Array]:
        """The vectors of `layout`, for one site's `values` and `targets`."""
        raise NotImplementedError

    def prior(self, pooled: SparseRows, n_trees: int) -> Array:
        """Calibrate.prior, from the `pooled` sums of `n_trees` trees."""
        return np.ones(1)

    def measure(self, request: Calibrate, values: Array, targets: Array, counted: bool) -> Array:
        """Sums over these rows from which `forest` calibrates.

        If the rows are `counted` in the request's leaves, each is first taken out of its own.
        """
        raise NotImplementedError

    def forest(self, request: Calibrate, measured: Array) -> Forest:
        """The refitted forest, given the total of what was `measured` for `request`."""
        raise NotImplementedError


class PooledClasses(LeafPooling):
    """Pools class counts in log space.

    Up to a constant for each leaf, which softmax ignores, log((count + 0.1 prior) / (n + 0.1)) is
    log(prior) + log(1 + count / (0.1 prior)). The second term is the leaf's evidence. It is zero
    for the classes that the leaf lacks, so leaves stay sparse. Evidence from a large leaf is less
    local, so it is weighted by n to the power -1/4.
    """

    n_measures = len(_SHARPNESS)

    def layout(self, n_leaves: int, total_rows: int) -> Layout:
        return [(count_type(total_rows), n_leaves * self.schema.width)]

    def sums(self, request: SumLeaves, values: Array, targets: Array) -> list[Array]:
        ones = np.ones((len(targets), 1), count_type(request.total_rows))
        return [sum_by_leaf(self.schema, request.trees, values, ones, targets, self.n_jobs).ravel()]

    def prior(self, pooled: SparseRows, n_trees: int) -> Array:
        rows = np.bincount(pooled.columns, pooled.values, self.schema.width) / n_trees + 0.5
        return np.asarray(rows / rows.sum())

    @staticmethod
    def _evidence(counts: Array, prior: Array) -> Array:
        return np.asarray(np.log1p(np.maximum(counts, 0) / (_PRIOR_ROWS * prior)))

    @staticmethod
    def _leaf_weights(counts: SparseRows, less_one: bool) -> Array:
        n_rows = np.bincount(counts.row_of_entry, counts.values, len(counts.sizes))
        return np.asarray(np.maximum(n_rows - less_one, 1) ** -0.25)

    def _uncalibrated(self, request: Calibrate, less_one: bool = False) -> Forest:
        counts = request.trees.leaves
        weights = np.repeat(self._leaf_weights(counts, less_one), counts.sizes)
        evidence = weights * self._evidence(counts.values, request.prior[counts.columns])
        leaves = replace(counts, values=evidence.astype(np.float32).astype(np.float64))
        return Forest(self.schema, replace(request.trees, leaves=leaves), "softmax")

    def measure(self, request: Calibrate, values: Array, targets: Array, counted: bool) -> Array:
        """The log loss at each point of the grid of sharpness and prior weight."""
        trees, prior, width = request.trees, request.prior, self.schema.width
        forest = self._uncalibrated(request, less_one=counted)
        evidence = forest.totals(values, self.n_jobs) / forest.vote_scale[0]
        if counted and len(trees.leaves.values):
            cells = trees.leaves.row_of_entry * width + trees.leaves.columns
            numbers, weights = trees.leaf_numbers(), self._leaf_weights(trees.leaves, True)
            for block, reached in forest.reached(values, self.n_jobs):
                truth, leaves = targets[block], numbers[reached]
                entries = np.searchsorted(cells, leaves * width + truth)
                counts = trees.leaves.values.take(entries, mode="clip")
                with_row, without = (self._evidence(n, prior[truth]) for n in (counts, counts - 1))
                row_itself = np.sum(weights[leaves] * (with_row - without), axis=0)
                evidence[block][np.arange(len(truth)), truth] -= row_itself
        mean = np.ascontiguousarray(evidence.T / len(trees), np.float32)
        log_prior, losses = np.log(prior, dtype=np.float32)[:, None], []
        for sharpness, weight in zip(_SHARPNESS.tolist(), _PRIOR_WEIGHT.tolist(), strict=True):
            scores = sharpness * mean + weight * log_prior
            scores -= scores.max(axis=0)
            chosen = scores[targets, np.arange(len(targets))]
            losses.append((np.log(np.exp(scores).sum(axis=0)) - chosen).sum(dtype=np.float64))
        return np.array(losses)

    def forest(self, request: Calibrate, measured: Array) -> Forest:
        # The penalty keeps a handful of calibration rows from making the forest certain.
        penalty = 0.5 * np.log(_SHARPNESS / 2) ** 2 + 0.5 * (_PRIOR_PART - 0.25) ** 2
        best = np.argmin(measured + penalty)
        return replace(
            self._uncalibrated(request),
            bias=tuple((_PRIOR_WEIGHT[best] * np.log(request.prior)).tolist()),
            temperature=float(len(request.trees) / _SHARPNESS[best]),
        )


def _step_bits(total_rows: int) -> int:
    """The bits of one target: as many as a sum over `total_rows` has room for, and a float too."""
    return min(44, 62 - total_rows.bit_length())


class PooledMeans(LeafPooling):
    """Gives each leaf the pooled mean, and stretches the means away from their own mean.

    Averaging trees from unlike sites pulls predictions to the middle, which the stretch undoes. No
    leaf leaves the range that they had, so no prediction leaves that of the targets. Calibration
    picks the stretch with the least absolute error. Where a skewed or an extreme target would make
    one harmful, that is none.
    """

    n_measures = 1 + len(_STRETCHES)

    def layout(self, n_leaves: int, total_rows: int) -> Layout:
        return [(count_type(total_rows), n_leaves), (np.dtype(np.uint64), n_leaves)]

    def scale(self, trees: Trees, total_rows: int) -> Scale:
        means = trees.leaves.dense(1)
        middle = float(np.median(means))
        span = float(np.ptp(means)) or abs(middle) or 1.0
        # Where most leaves are equal, as with costs that are mostly 0, the distinct ones tell.
        usual_spans = (np.ptp(np.quantile(part, [0.1, 0.9])) for part in (means, np.unique(means)))
        usual_span = next(filter(None, usual_spans), span)
        step = min(_HEADROOM * span / 2 ** _step_bits(total_rows), usual_span / _USUAL_STEPS)
        step = math.ldexp(1, math.frexp(max(step, 1e-200))[1])  # a power of two, so exact
        return Scale(round(middle / step) * step, step)

    def sums(self, request: SumLeaves, values: Array, targets: Array) -> list[Array]:
        steps = to_fixed_point(targets, request.scale, _step_bits(request.total_rows))
        amounts = np.column_stack([np.ones_like(steps), steps])
        counts, sums = sum_by_leaf(self.schema, request.trees, values, amounts, None, self.n_jobs).T
        return [counts.astype(count_type(request.total_rows)), sums.astype(np.uint64)]

    @staticmethod
    def _stretcher(counts: Array, sums: Array) -> Callable[[Array, float], Array]:
        """A function of some means and a stretch, for leaves with these `counts` and `sums`."""
        pivot, leaf_means = sums.sum() / max(counts.sum(), 1), sums / np.maximum(counts, 1)
        bounds = leaf_means.min(), leaf_means.max()
        return lambda means, stretch: np.clip(means + (stretch - 1) * (means - pivot), *bounds)

    def measure(self, request: Calibrate, values: Array, targets: Array, counted: bool) -> Array:
        """The number of rows, and their absolute error under each stretch."""
        counts, sums = request.trees.leaves.dense(2).T
        truth = to_fixed_point(targets, request.scale, _step_bits(request.total_rows))
        numbers, router = request.trees.leaf_numbers(), splits_only(request.trees)
        stretched, errors = self._stretcher(counts, sums), np.zeros(len(_STRETCHES))
        for block, reached in Forest(self.schema, router, "mean").reached(values, self.n_jobs):
            leaves = numbers[reached]
            others = np.maximum(counts[leaves] - counted, 1)
            means = (sums[leaves] - counted * truth[block]) / others
            for at, stretch in enumerate(_STRETCHES):
                errors[at] += np.abs(stretched(means, stretch).mean(axis=0) - truth[block]).sum()
        return np.append(len(targets), errors / _ERROR_UNIT)

    def forest(self, request: Calibrate, measured: Array) -> Forest:
        n_rows, best = measured[0], _STRETCHES[np.argmin(measured[1:])]
        stretch = (n_rows * best + _DOUBT_ROWS) / (n_rows + _DOUBT_ROWS)
        counts, sums = request.trees.leaves.dense(2).T
        means = self._stretcher(counts, sums)(sums / np.maximum(counts, 1), stretch)
        leaves = SparseRows.of((request.scale.centre + request.scale.step * means)[:, None])
        return Forest(self.schema, replace(request.trees, leaves=leaves), "mean")


def pooling_for(schema: Schema, n_jobs: int | None) -> LeafPooling:
    """The pooling that suits `schema`'s task, on `n_jobs` threads."""
    return {"counts": PooledClasses, "sums": PooledMeans}[schema.task.statistic](schema, n_jobs)
