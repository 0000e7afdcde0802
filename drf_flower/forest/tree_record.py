"""What a fit knows of a tree beyond what predicts. An estimator keeps it; a model file does not."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.growth import FreshTrees
from drf_flower.forest.sampling import Sampling, draw_samples
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.workspace import LEAF

_NOTHING = np.empty(0, np.int64)


class Fit(NamedTuple):
    """What the trees of one call of `fit` share."""

    settings: TreeSettings
    seed: int
    n_rows: int
    checksum: int  # of the targets, to tell whether a later fit has the same rows


class TreeRecord(NamedTuple):
    """How one tree's rows were drawn, and how many of them each leaf holds."""

    fit: Fit
    sampling: Sampling  # without its start, which holds every row's class
    rows_seed: int
    leaf_counts: Array  # leaves × (distinct rows, weight)
    impure_leaves: Array  # for regression; most leaves of a full tree are pure
    impurities: Array  # beside them: weight × impurity

    @classmethod
    def of_batch(cls, fit: Fit, fresh: FreshTrees, regression: bool) -> list[Self]:
        """The records of the `fresh` trees of this `fit`, which is a `regression` or not."""
        starts = fresh.batch.starts[: len(fresh.indices) + 1, LEAF].tolist()
        counts = fresh.batch.counts[: starts[-1]]
        counts = counts.astype(np.min_scalar_type(counts.max()))
        sampling, records = fresh.sampling._replace(start=_NOTHING), []
        for seed, (start, stop) in zip(fresh.rows_seeds, pairwise(starts), strict=True):
            impurities = fresh.batch.impurities[start:stop]
            impure = (impurities > 0).nonzero()[0] if regression else _NOTHING
            records.append(cls(fit, sampling, seed, counts[start:stop], impure, impurities[impure]))
        return records

    def draws(self) -> Array:
        """How often each row was drawn. Without a bootstrap, 1 for each row of any weight."""
        start = np.zeros(self.fit.n_rows, np.int64)
        if not self.sampling.n_draws:
            start[self.sampling.rows] = 1
        sampling, draws = self.sampling._replace(start=start, balances=False), np.empty_like(start)
        draw_samples(sampling, sampling.guide(), np.array([self.rows_seed]), _NOTHING, draws[None])
        return draws


Records = tuple[TreeRecord | None, ...]  # by tree; None for one that was loaded or converted
