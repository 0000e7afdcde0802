"""What a fit learns from the rows that a tree's bootstrap left out."""

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.residuals import ResidualGrid
from drf_flower.seeds import derive_seed

_RESIDUAL_ROWS = 4096  # enough to place an interval's coverage within about a point


def residual_rows(rows: Array, seed: int) -> Array:
    """Those of the training `rows` whose residuals are counted, as `seed` draws them."""
    random = np.random.default_rng(derive_seed("residuals", seed))
    return np.sort(random.choice(rows, min(len(rows), _RESIDUAL_ROWS), replace=False))


def with_residuals(
    forest: Forest, values: Array, targets: Array, in_bag: Array, n_jobs: int | None
) -> Forest:
    """`forest` with its residuals on these encoded `values` and `targets`, on `n_jobs` threads.

    `in_bag` masks, as trees × rows, which of the rows each tree grew on.
    """
    scored, outputs = forest.out_of_bag(values, in_bag, n_jobs)
    grid = ResidualGrid(forest.trees.leaves.values)
    return forest.with_residuals(grid.residuals(grid.count(outputs, targets[scored])))
