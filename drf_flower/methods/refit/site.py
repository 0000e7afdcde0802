"""A site's half of `refit`: its trees, its sums in all sites' leaves, and its calibration sums."""

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import MOST_ROUND_BYTES, bytes_of
from drf_flower.federation.site_rows import SiteRows
from drf_flower.forest.sparse import SparseRows
from drf_flower.methods.merge import site as merge_site
from drf_flower.methods.merge.messages import Grow, SiteTrees
from drf_flower.methods.refit.leaves import pooling_for
from drf_flower.methods.refit.messages import CALIBRATION_UNIT, Calibrate, SumLeaves

_CALIBRATION_ROWS = 2000  # at each site; enough to fit two numbers


def grow(rows: SiteRows, request: Grow) -> SiteTrees:
    """As for a merge, but `rows` of one class are split at random, for other sites to refit."""
    training = merge_site.rows_to_grow_on(rows, request)
    n_classes = len(np.unique(rows.targets[training]))
    if rows.guard and rows.schema.width > 1:
        n_classes = len(rows.guard.common_classes(training))
    if rows.schema.width == 1 or n_classes != 1 or rows.estimator is not None:
        return merge_site.grow(rows, request)
    settings = replace(request.settings, max_features=1, class_weight=None)
    trees = rows.grow(request.n_trees, settings, training, at_random=True).trees
    trees = replace(trees, importances=SparseRows.empty(len(trees)))
    return SiteTrees(trees, np.empty(0), np.empty(0), request.settings)


def sum_leaves(rows: SiteRows, request: SumLeaves) -> list[Array]:
    """The sums of the training `rows` in every leaf of the `request`'s trees."""
    schema, pooling = rows.schema, pooling_for(rows.schema, rows.n_jobs)
    request.trees.check(len(schema.columns), schema.width, shares=False)
    layout = pooling.layout(len(request.trees.leaves.sizes), request.total_rows)
    require(bytes_of(layout) <= MOST_ROUND_BYTES, "too many leaves")
    training = rows.training_rows
    return pooling.sums(request, rows.values[training], rows.targets[training])


def sum_calibration(rows: SiteRows, request: Calibrate) -> list[Array]:
    """What the `request` measures, on those of the `rows` that shaped no tree."""
    schema, pooling = rows.schema, pooling_for(rows.schema, rows.n_jobs)
    request.trees.check(len(schema.columns), pooling.pooled_width, shares=False)
    valid = len(request.prior) == schema.width and within(request.prior, 1e-12, 1)
    require(valid, "the prior is malformed")
    held = np.flatnonzero(rows.ranking_rows)
    held = held[:: max(1, -(-len(held) // _CALIBRATION_ROWS))]
    sums = pooling.measure(request, rows.values[held], rows.targets[held], counted=True)
    return [np.rint(sums * CALIBRATION_UNIT).astype(np.int64).view(np.uint64)]
