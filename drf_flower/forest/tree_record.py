"""What a fit knows of a tree beyond what predicts. An estimator keeps it; a model file does not."""

from typing import NamedTuple, Self

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.growth import FreshTree
from drf_flower.forest.sampling import Sampling, draw_sample
from drf_flower.forest.tree_settings import TreeSettings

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
    def of(cls, fit: Fit, tree: FreshTree, regression: bool) -> Self:
        """The record of a `tree` that this `fit` has just grown, for `regression` or not."""
        counts, impurities = tree.finished.counts[: tree.n_leaves], tree.finished.impurities
        impure = (impurities[: tree.n_leaves] > 0).nonzero()[0] if regression else _NOTHING
        narrow = counts.astype(np.min_scalar_type(counts.max()))
        sampling = tree.sampling._replace(start=_NOTHING)
        return cls(fit, sampling, tree.rows_seed, narrow, impure, impurities[impure])

    def draws(self) -> Array:
        """How often each row was drawn. Without a bootstrap, 1 for each row of any weight."""
        start = np.zeros(self.fit.n_rows, np.int64)
        if not self.sampling.n_draws:
            start[self.sampling.rows] = 1
        sampling, draws = self.sampling._replace(start=start, balances=False), np.empty_like(start)
        draw_sample(sampling, self.rows_seed, _NOTHING, draws)
        return draws
