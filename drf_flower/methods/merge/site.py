"""A site's half of the merges: it grows trees on its own rows, and scores them."""

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.private_side import ONLY_PRIVATE
from drf_flower.federation.protocol import Refused
from drf_flower.federation.site_rows import SiteRows
from drf_flower.federation.spending import PrivateRows
from drf_flower.forest.trees import Trees
from drf_flower.methods.merge.messages import Grow, SiteTrees
from drf_flower.privacy.diffprivlib_forest import grow_with_diffprivlib
from drf_flower.privacy.local_forest import grow_private
from drf_flower.seeds import derive_seed
from drf_flower.tasks.task import TreeScores


def rows_to_grow_on(rows: SiteRows, request: Grow) -> Array:
    """A mask of the `rows` that the trees of this `request` learn from."""
    return rows.training_rows & ~rows.ranking_rows if request.hold_out else rows.training_rows


def _reply(request: Grow, trees: Trees, scores: TreeScores | None) -> SiteTrees:
    if scores and request.weigh:
        trees = trees.with_vote_weights(scores.vote_weights)
    if scores and request.score:
        return SiteTrees(trees, scores.accuracy, scores.weighted_accuracy)
    return SiteTrees(trees, np.empty(0), np.empty(0))


def grow(rows: SiteRows, request: Grow) -> SiteTrees:
    """The trees that `request` asks for, from the exact `rows`."""
    asked = request.n_trees, request.settings, rows_to_grow_on(rows, request)
    scored = request.score or request.weigh
    forest, scores = rows.grow_and_score(*asked) if scored else (rows.grow(*asked), None)
    return replace(_reply(request, forest.trees, scores), grown_with=forest.grown_with)


def grow_privately(site: PrivateRows, request: Grow) -> SiteTrees:
    """The same as a private forest, for which `site` pays. Its scores come from noisy counts."""
    if site.privacy is None:
        raise Refused(ONLY_PRIVATE)
    request.settings.check(type(site.rows.schema.task))
    size = None if request.any_size else request.n_trees, request.settings.max_depth
    epsilon, delta = site.privacy.epsilon, site.privacy.delta
    if site.engine == "diffprivlib":
        trees, scores = grow_with_diffprivlib(site.rows, epsilon, *size, site.spending)
        delta = 0.0
    else:
        seed = derive_seed("private site", site.seed, site.name)
        trees, scores = grow_private(site.rows, site.privacy, *size, seed, site.spending)
    return replace(_reply(request, trees, scores), guarantee=(epsilon, delta))
