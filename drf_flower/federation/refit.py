"""`refit`: merge all sites' trees, then set every leaf from the rows of all sites.

Classes are pooled in log space. Up to a constant for each leaf, which softmax ignores,
log((count + 0.1 prior) / (n + 0.1)) is log(prior) + log(1 + count / (0.1 prior)). The second
term is the leaf's evidence, and is zero for the classes that it lacks, so leaves stay sparse.
Evidence from a large leaf is less local, so it is weighted by n to the power -1/4.
"""

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require, within
from drf_flower.compiled import Array, kernel
from drf_flower.federation.fixed_point import (
    MOST_ROUND_BYTES,
    ROUND_BYTES,
    TARGET_BITS,
    count_type,
    in_steps,
    scale_between,
)
from drf_flower.federation.holding import Encoded
from drf_flower.federation.merging import collect_trees
from drf_flower.federation.messages import Calibrate, Grow, Scale, SumLeaves
from drf_flower.federation.plan import Plan
from drf_flower.federation.policy import LEAST_MASKED_SITES
from drf_flower.federation.run import Conversation, CutShort, Layout, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.sparse import SparseRows, starts_of
from drf_flower.forest.trees import Trees
from drf_flower.schema import Schema

_PRIOR_ROWS = 0.1
_DRAWS_PER_ROW = 3.0  # the leaves will hold all sites' rows, so finer trees do better
_CALIBRATION_ROWS = 2000  # at each site
_STEP_BITS = 33  # leaves average their rows, so targets may lie well outside the leaves' range
_UNIT = 2.0**20  # of the calibration sums

# Calibration picks the weight of the trees' mean evidence, and with it that of the log prior.
_SHARPNESS, _PRIOR_PART = (
    grid.ravel() for grid in np.meshgrid(np.geomspace(0.25, 128, 28), np.linspace(-0.2, 1, 9))
)
_PRIOR_WEIGHT = 1 + _PRIOR_PART * (_SHARPNESS - 1)


def rounds(plan: Plan) -> int:
    return 2 + (plan.validation is None)


def _bare(trees: Trees) -> Trees:
    """The splits alone."""
    none = SparseRows.empty(len(trees))
    bare = trees.with_leaves(SparseRows.empty((len(trees.nodes) + len(trees)) // 2))
    return replace(bare, importances=none, vote_weights=none)


def _leaf_layout(schema: Schema, n_leaves: int, total_rows: int) -> Layout:
    counts = count_type(total_rows), n_leaves * schema.width
    return [counts] if schema.classes else [counts, (np.dtype(np.uint64), n_leaves)]


def _router(schema: Schema, trees: Trees) -> Forest:
    return Forest(schema, trees, "mean")


@kernel
def _add_rows(
    reached: Array, leaf_numbers: Array, width: int, columns: Array, amounts: Array, totals: Array
) -> None:
    for tree in range(len(reached)):
        for row in range(len(columns)):
            totals[leaf_numbers[reached[tree, row]] * width + columns[row]] += amounts[row]


def sum_leaves(
    request: SumLeaves, rows: Encoded, training: Array, n_jobs: int | None
) -> list[Array]:
    """A site's counts for every leaf and class; for regression, its counts and target sums."""
    schema, trees = rows.schema, request.trees
    trees.check(len(schema.columns), schema.width, shares=False)
    layout = _leaf_layout(schema, len(trees.leaves.sizes), request.total_rows)
    require(sum(t.itemsize * size for t, size in layout) <= MOST_ROUND_BYTES, "too many leaves")
    vectors = [np.zeros(size, dtype) for dtype, size in layout]
    targets, numbers = rows.targets[training], trees.leaf_numbers()
    amounts = [np.ones(len(targets), np.uint64)]
    columns = targets if schema.classes else np.zeros(len(targets), np.int32)
    if not schema.classes:
        amounts.append(in_steps(targets, request.scale, _STEP_BITS).view(np.uint64))
    for block, reached in _router(schema, trees).reached(rows.values[training], n_jobs):
        for vector, own in zip(vectors, amounts, strict=True):
            _add_rows(reached, numbers, schema.width, columns[block], own[block], vector)
    return vectors


def _evidence(counts: Array, prior: Array) -> Array:
    return np.asarray(np.log1p(np.maximum(counts, 0) / (_PRIOR_ROWS * prior)))


def _leaf_weights(counts: SparseRows, less: int) -> Array:
    """By leaf, with `less` rows taken out of each."""
    n_rows = np.bincount(counts.row_of_entry, counts.values, len(counts.sizes))
    return np.asarray(np.maximum(n_rows - less, 1) ** -0.25)


def _scoring_forest(schema: Schema, pooled: Trees, prior: Array, less: int = 0) -> Forest:
    counts = pooled.leaves
    weights = np.repeat(_leaf_weights(counts, less), counts.sizes)
    evidence = (weights * _evidence(counts.values, prior[counts.columns])).astype(np.float32)
    leaves = replace(counts, values=evidence.astype(np.float64))
    return Forest(schema, replace(pooled, leaves=leaves), "softmax")


def _class_losses(
    schema: Schema, request: Calibrate, values: Array, labels: Array, own: int, n_jobs: int | None
) -> Array:
    """The log loss at each point of the grid. `own` is 1 if the rows are among those counted."""
    trees, prior = request.trees, request.prior
    forest = _scoring_forest(schema, trees, prior, own)
    evidence = forest.totals(values, n_jobs) / forest.vote_scale
    if own and len(trees.leaves.values):
        cells = trees.leaves.row_of_entry * schema.width + trees.leaves.columns
        numbers, weights = trees.leaf_numbers(), _leaf_weights(trees.leaves, own)
        for block, reached in forest.reached(values, n_jobs):
            truth = labels[block]
            found = np.searchsorted(cells, numbers[reached] * schema.width + truth)
            counts = trees.leaves.values.take(found, mode="clip")
            own_part = _evidence(counts, prior[truth]) - _evidence(counts - 1, prior[truth])
            evidence[block][np.arange(len(truth)), truth] -= np.sum(
                weights[numbers[reached]] * own_part, axis=0
            )
    mean = np.ascontiguousarray(evidence.T / len(trees), np.float32)
    log_prior, losses = np.log(prior, dtype=np.float32)[:, None], []
    for sharpness, prior_weight in zip(_SHARPNESS.tolist(), _PRIOR_WEIGHT.tolist(), strict=True):
        scores = sharpness * mean + prior_weight * log_prior
        scores -= scores.max(axis=0)
        chosen = scores[labels, np.arange(len(labels))]
        losses.append((np.log(np.exp(scores).sum(axis=0)) - chosen).sum(dtype=np.float64))
    return np.array(losses)


def _line_moments(
    schema: Schema, request: Calibrate, values: Array, targets: Array, own: int, n_jobs: int | None
) -> Array:
    """The sums that fit a line from the forest's prediction to the target."""
    counts, sums = request.trees.leaves.dense(2).T
    truth, predicted = in_steps(targets, request.scale, _STEP_BITS), np.empty(len(targets))
    numbers = request.trees.leaf_numbers()
    for block, reached in _router(schema, _bare(request.trees)).reached(values, n_jobs):
        leaves = numbers[reached]
        means = (sums[leaves] - own * truth[block]) / np.maximum(counts[leaves] - own, 1)
        predicted[block] = means.mean(axis=0)
    x, y = predicted / 2**TARGET_BITS, truth / 2**TARGET_BITS
    return np.array([len(x), x.sum(), y.sum(), x @ x, x @ y])


def sum_calibration(request: Calibrate, rows: Encoded, n_jobs: int | None) -> list[Array]:
    """A site's sums on rows that shaped no tree, each taken out of its own leaves' counts."""
    schema, prior = rows.schema, request.prior
    request.trees.check(len(schema.columns), max(schema.width, 2), shares=False)
    require(
        within(request.trees.leaves.columns, 0, schema.width - bool(schema.classes)), "bad leaves"
    )
    require(len(prior) == schema.width and within(prior, 1e-12, 1), "the prior is malformed")
    held = np.flatnonzero(rows.ranking_rows)
    held = held[:: max(1, -(-len(held) // _CALIBRATION_ROWS))]
    measure = _class_losses if schema.classes else _line_moments
    sums = measure(schema, request, rows.values[held], rows.targets[held], 1, n_jobs)
    return [np.rint(sums * _UNIT).astype(np.int64).view(np.uint64)]


def _pooled_leaves(run: Run, trees: Trees, scale: Scale) -> Conversation[SparseRows]:
    schema, n_leaves, tables = run.schema, (trees.sizes + 1) // 2, []
    leaf_bytes = sum(t.itemsize * size for t, size in _leaf_layout(schema, 1, run.total_rows))
    batch_of_tree = starts_of(n_leaves)[:-1] * leaf_bytes // ROUND_BYTES
    for batch in np.unique(batch_of_tree):
        part = _bare(trees.take(np.flatnonzero(batch_of_tree == batch)))
        layout = _leaf_layout(schema, len(part.leaves.sizes), run.total_rows)
        counts, *sums = yield from run.total(SumLeaves(part, run.total_rows, scale), layout)
        table = np.column_stack([counts, sums[0].view(np.int64)]) if sums else counts
        tables.append(SparseRows.of(table.reshape(len(part.leaves.sizes), -1)))
    return SparseRows.join(tables)


def _calibration(run: Run, request: Calibrate) -> Conversation[Array]:
    schema = run.schema
    measure = _class_losses if schema.classes else _line_moments
    if run.validation is not None:
        values, targets = run.validation
        known = targets >= 0 if schema.classes else slice(None)
        return measure(schema, request, values[known], targets[known], 0, run.plan.n_jobs)
    layout = [(np.uint64, len(_SHARPNESS) if schema.classes else 5)]
    return np.asarray((yield from run.total(request, layout))[0].view(np.int64) / _UNIT)


def _regression_forest(schema: Schema, request: Calibrate, moments: Array) -> Forest:
    n_rows, x, y, xx, xy = moments
    counts, sums = request.trees.leaves.dense(2).T
    means = sums / np.maximum(counts, 1) / 2**TARGET_BITS
    if n_rows >= 10 and xx * n_rows - x * x > 1e-4 * n_rows:
        # Averaging trees from unlike sites pulls predictions to the middle: stretch them back.
        slope = max(0.0, (xy * n_rows - x * y) / (xx * n_rows - x * x))
        slope = (n_rows * slope + 10) / (n_rows + 10)
        means = (y - slope * x) / n_rows + slope * means
    values = request.scale.centre + request.scale.step * 2**TARGET_BITS * means
    return Forest(schema, replace(request.trees, leaves=SparseRows.of(values[:, None])), "mean")


def train(run: Run) -> Conversation[Forest]:
    plan, schema = run.plan, run.schema
    if len(run.nodes) < LEAST_MASKED_SITES and any(
        run.descriptions[s].wants_masks for s in run.nodes
    ):
        raise ValueError(f"the sites need secure sums over at least {LEAST_MASKED_SITES} sites")
    growth = plan.growth
    if growth.bootstrap and growth.max_samples is None:
        growth = replace(growth, max_samples=_DRAWS_PER_ROW)
    grow = Grow(plan.n_estimators, growth, hold_out=run.validation is None, split_anyway=True)
    trees, _ = yield from collect_trees(run, grow)
    scale = Scale()
    if not schema.classes:
        grown = trees.leaves.dense(1)
        scale = scale_between(float(grown.min()), float(grown.max()))
    try:
        counts = yield from _pooled_leaves(run, trees, scale)
        prior = np.ones(1)
        if schema.classes:
            prior = np.bincount(counts.columns, counts.values, schema.width) / len(trees) + 0.5
        request = Calibrate(trees.with_leaves(counts), prior / prior.sum(), scale)
        measured = yield from _calibration(run, request)
    except CutShort as cause:
        run.note(f"The trees are merged but not refitted. {cause}")
        return Forest.averaging(schema, trees, Federation("refit", cut_short=True))
    if not schema.classes:
        return _regression_forest(schema, request, measured)
    # The penalty keeps a handful of calibration rows from making the forest certain.
    best = np.argmin(measured + 0.5 * np.log(_SHARPNESS / 2) ** 2 + 0.5 * (_PRIOR_PART - 0.25) ** 2)
    return replace(
        _scoring_forest(schema, request.trees, request.prior),
        bias=tuple((_PRIOR_WEIGHT[best] * np.log(request.prior)).tolist()),
        temperature=float(len(trees) / _SHARPNESS[best]),
    )
