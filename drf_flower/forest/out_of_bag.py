"""What a fit learns from the rows that a tree's bootstrap left out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drf_flower.compiled import Array, kernel, unsigned
from drf_flower.forest.growth import FreshTree
from drf_flower.forest.model import Forest
from drf_flower.forest.prediction import encoded_blocks
from drf_flower.forest.splitter import LANE_SIZE, LOW_HALF, goes_right
from drf_flower.forest.tree_record import TreeRecord
from drf_flower.seeds import derive_seed

_RESIDUAL_ROWS = 4096  # enough to place an interval's coverage within about a point


def residual_rows(rows: Array, seed: int) -> Array:
    """Those of the training `rows` whose residuals are counted, as `seed` draws them."""
    if len(rows) <= _RESIDUAL_ROWS:
        return rows
    random = np.random.default_rng(derive_seed("residuals", seed))
    return np.sort(random.choice(rows, _RESIDUAL_ROWS, replace=False))


def out_of_bag_outputs(
    forest: Forest, records: Sequence[TreeRecord], table: Any, rows: Array, n_jobs: int | None
) -> Array:
    """The outputs for training `rows` of the trees that left each out, or NaN if none did.

    Args:
        forest: The fitted forest.
        records: One for each of its trees.
        table: All rows that it was fitted on.
        rows: Which of them to predict.
        n_jobs: The threads to use.
    """
    in_bag = np.array([record.draws()[rows] > 0 for record in records])
    blocks = []
    for block, values in encoded_blocks(forest.schema, table, rows):
        scored, outputs = forest.out_of_bag(values, in_bag[:, block], n_jobs)
        blocks.append(np.full((len(values), *outputs.shape[1:]), np.nan))
        blocks[-1][scored] = outputs
    return np.concatenate(blocks)


@kernel
def _walk_left_out(
    linked: Array, values: Array, codes: Array, sample: Array, rows: Array, room: Array, out: Array
) -> None:
    """Write to `out` the leaf's value for each of `rows` that is not in `sample`.

    All rows take one step together, so that no load waits for the one before.
    """
    walking, places, n_walking = room[0], room[1], 0
    for at in range(len(rows)):
        walking[unsigned(n_walking)], places[at] = at, 0
        n_walking += sample[unsigned(rows[at])] & LOW_HALF == 0
    while n_walking:
        n_before, n_walking = n_walking, 0
        for step in range(n_before):
            at, node = walking[step], linked[places[step]]
            if node[0] == 0:
                out[at] = values[unsigned(node[1])]
                continue
            cut = unsigned(node[0] - 1) >> unsigned(1)
            code = codes[cut // unsigned(LANE_SIZE), unsigned(rows[at])]
            right = goes_right(code, (node[0] - 1 >> 1) & LANE_SIZE - 1, node[0] - 1 & 1)
            walking[unsigned(n_walking)], places[unsigned(n_walking)] = at, node[1] + right
            n_walking += 1


def predict_left_out(tree: FreshTree, codes: Array, rows: Array) -> Array:
    """A regression `tree`'s predictions for `rows` of the table's `codes`; NaN if it grew on one.

    It walks the tree while that is still in the cache. `out_of_bag_outputs` would first have to
    pack the whole forest, which would slow every fit by a tenth.
    """
    space, predictions = tree.space, np.full(len(rows), np.nan)
    room = np.empty((2, len(rows)), np.uint32)
    _walk_left_out(
        space.linked_nodes, space.leaf_values, codes, space.sample, rows, room, predictions
    )
    return predictions
