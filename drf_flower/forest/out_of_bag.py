"""What a fit learns from the rows that a tree's bootstrap left out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from drf_flower.compiled import Array, kernel, unsigned
from drf_flower.forest.growth import FreshTrees
from drf_flower.forest.model import Forest
from drf_flower.forest.prediction import encoded_blocks
from drf_flower.forest.splitter import LANE_SIZE, LOW_HALF, goes_right
from drf_flower.forest.tree_record import TreeRecord
from drf_flower.forest.workspace import ENTRY, NODE, Batch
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
    batch: Batch, codes: Array, rows: Array, links: Array, room: Array, out: Array
) -> None:
    """Write to `out`, as trees × `rows`, the leaf's value for each row outside the tree's sample.

    All rows take one step together, so that no load waits for the one before.
    """
    walking, places = room[0], room[1]
    for tree in range(len(out)):
        nodes = batch.nodes[batch.starts[tree, NODE] : batch.starts[tree + 1, NODE]]
        values, n_splits, n_walking = batch.leaf_values[batch.starts[tree, ENTRY] :], 0, 0
        for node in range(len(nodes)):  # a split links to its left child, and a leaf to its value
            is_split = nodes[node] > 0
            links[node] = 2 * n_splits + 1 if is_split else node - n_splits
            n_splits += is_split
        for at in range(len(rows)):
            walking[unsigned(n_walking)], places[at] = at, 0
            n_walking += batch.samples[tree, unsigned(rows[at])] & LOW_HALF == 0
        while n_walking:
            n_before, n_walking = n_walking, 0
            for step in range(n_before):
                at, split, link = walking[step], nodes[places[step]] - 1, links[places[step]]
                if split < 0:
                    out[tree, at] = values[link]
                    continue
                code = codes[unsigned(split >> 1) // unsigned(LANE_SIZE), unsigned(rows[at])]
                right = goes_right(code, (split >> 1) & LANE_SIZE - 1, split & 1)
                walking[unsigned(n_walking)], places[unsigned(n_walking)] = at, link + right
                n_walking += 1


def predict_left_out(fresh: FreshTrees, codes: Array, rows: Array) -> Array:
    """The `fresh` regression trees' predictions for `rows` of the table's `codes`, as trees × rows.

    They are NaN where a tree grew on the row. The walk finds the trees still in the cache.
    `out_of_bag_outputs` would first have to pack the whole forest, which would slow every fit by
    a tenth.
    """
    predictions = np.full((len(fresh.indices), len(rows)), np.nan)
    links, room = np.empty(2 * codes.shape[1], np.uint32), np.empty((2, len(rows)), np.uint32)
    _walk_left_out(fresh.batch, codes, rows, links, room, predictions)
    return predictions
