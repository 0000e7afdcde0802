"""The coordinator's half of `refit`."""

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import ROUND_BYTES, Scale, bytes_of
from drf_flower.federation.policy import LEAST_MASKED_SITES
from drf_flower.federation.release import unmarked
from drf_flower.federation.run import Conversation, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.sparse import SparseRows, starts_of
from drf_flower.forest.trees import Trees
from drf_flower.methods.merge.coordinator import collect_trees
from drf_flower.methods.merge.messages import Grow
from drf_flower.methods.refit.leaves import LeafPooling, pooling_for, splits_only
from drf_flower.methods.refit.messages import CALIBRATION_UNIT, Calibrate, SumLeaves
from drf_flower.study import Study

MOST_SUM_ROUNDS = 8  # sites in a study answer no more, so a vast forest takes larger rounds
_DRAWS_PER_ROW = 3.0  # the leaves will hold all sites' rows, so finer trees do better


def _pooled_leaves(
    run: Run, pooling: LeafPooling, trees: Trees, scale: Scale
) -> Conversation[SparseRows]:
    leaf_bytes, tables = bytes_of(pooling.layout(1, run.total_rows)), []
    bytes_before = starts_of(trees.leaf_counts) * leaf_bytes
    batch_of_tree = bytes_before[:-1] // max(ROUND_BYTES, bytes_before[-1] // MOST_SUM_ROUNDS + 1)
    for batch in np.unique(batch_of_tree):
        part = splits_only(trees.take(np.flatnonzero(batch_of_tree == batch)))
        n_leaves = len(part.leaves.sizes)
        layout = pooling.layout(n_leaves, run.total_rows)
        counts, *sums = yield from run.total(SumLeaves(part, run.total_rows, scale), layout)
        table = np.column_stack([counts, sums[0].view(np.int64)]) if sums else counts
        tables.append(SparseRows.of(table.reshape(n_leaves, -1)))
    return SparseRows.join(tables)


def _measured(run: Run, pooling: LeafPooling, request: Calibrate) -> Conversation[Array]:
    if run.validation is not None:
        values, targets = run.validation
        known = run.schema.task.usable(targets)
        return pooling.measure(request, values[known], targets[known], counted=False)
    (total,) = yield from run.total(request, [(np.dtype(np.uint64), pooling.n_measures)])
    return np.asarray(total.view(np.int64) / CALIBRATION_UNIT)


def request_for(study: Study) -> Grow:
    """The trees that `study` asks of the sites."""
    settings = study.tree
    if settings.bootstrap and settings.max_samples is None:
        settings = replace(settings, max_samples=_DRAWS_PER_ROW)
    return Grow(study.n_trees, settings, hold_out=study.validation is None)


def train(run: Run) -> Conversation[dict[str, Forest]]:
    """Merge the trees of the `run`'s sites, refit their leaves, and calibrate the forest."""
    study, pooling = run.study, pooling_for(run.schema, run.study.n_jobs)
    masked = any(run.descriptions[site].wants_masks for site in run.nodes)
    if masked and not study.few_or_uneven_sites and len(run.nodes) < LEAST_MASKED_SITES:
        raise ValueError(f"the sites need secure sums over at least {LEAST_MASKED_SITES} sites")
    merged, _ = yield from collect_trees(run, request_for(study))
    trees = unmarked(merged.trees) if run.guarded else merged.trees
    scale = pooling.scale(trees, run.total_rows)
    pooled = yield from _pooled_leaves(run, pooling, trees, scale)
    prior = pooling.prior(pooled, len(trees))
    request = Calibrate(trees.with_leaves(pooled), run.total_rows, prior, scale)
    measured = yield from _measured(run, pooling, request)
    record = Federation("refit", trees_per_site=tuple(map(merged.trees.sites.count, run.nodes)))
    refitted = pooling.forest(request, measured)
    return {"refit": replace(refitted, federation=record, grown_with=merged.grown_with)}
