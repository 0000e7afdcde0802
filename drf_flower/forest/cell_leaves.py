"""Leaves for a task with cells: each holds its mean score, and then each cell's share of its rows.

The grower leaves a tree's rows in order: within a node's stretch, those of the left child come
first. A binary search therefore finds where the children part, and no row is walked again.
"""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, kernel, unsigned
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.splitter import LANE_SIZE, LOW_HALF, goes_right
from drf_flower.forest.workspace import NODE, Batch


class _Room(NamedTuple):
    spans: Array  # by node: where its rows start and stop
    weights: Array  # by cell; all zero between leaves
    sizes: Array
    columns: Array
    values: Array


@kernel
def _fill_leaves(
    nodes: Array, codes: Array, rows: Array, sample: Array, cells: Array, scores: Array, room: _Room
) -> tuple[int, int]:
    """Returns how many leaves and entries `room` holds."""
    spans, weights, columns, values = room.spans, room.weights, room.columns, room.values
    spans[0, 0], spans[0, 1] = 0, len(rows)
    n_queued, n_leaves, n_entries = 1, 0, 0
    for at in range(len(nodes)):
        start, stop = spans[at, 0], spans[at, 1]
        if nodes[at] > 0:
            cut, missing_left = (nodes[at] - 1) >> 1, (nodes[at] - 1) & 1
            lane, middle, size = codes[cut // LANE_SIZE], start, stop - start
            while size > 1:
                half = size >> 1
                code = lane[rows[unsigned(middle + half)]]
                middle += half * (1 - goes_right(code, cut % LANE_SIZE, missing_left))
                size -= half
            spans[n_queued, 0], spans[n_queued, 1] = start, middle + 1
            spans[n_queued + 1, 0], spans[n_queued + 1, 1] = middle + 1, stop
            n_queued += 2
            continue
        first, weight, amount = n_entries, 0, 0.0
        n_entries += 1
        for row in rows[start:stop]:
            cell = unsigned(cells[row])
            columns[unsigned(n_entries)] = 1 + cells[row]
            n_entries += weights[cell] == 0
            weights[cell] += sample[row] & LOW_HALF
            weight += sample[row] & LOW_HALF
        for entry in range(first + 1, n_entries):
            cell = unsigned(columns[entry] - 1)
            values[entry] = np.float32(weights[cell] / weight)
            amount += weights[cell] * scores[cell]
            weights[cell] = 0
        columns[first], values[first] = 0, np.float32(amount / weight)
        room.sizes[n_leaves] = n_entries - first
        n_leaves += 1
    return n_leaves, n_entries


class CellLeaves:
    """Makes one thread's leaves, for rows with these bin `codes` and `cells` of these `scores`."""

    def __init__(self, codes: Array, cells: Array, scores: Array) -> None:
        self._codes, self._cells, self._scores, n_rows = codes, cells, scores, len(cells)
        self._room = _Room(
            spans=np.empty((2 * n_rows, 2), np.int64),
            weights=np.zeros(len(scores), np.int64),
            sizes=np.empty(n_rows, np.int32),
            columns=np.empty(2 * n_rows + 1, np.int32),
            values=np.empty(2 * n_rows),
        )

    def of_batch(self, batch: Batch, n_trees: int) -> SparseRows:
        """The leaves of the first `n_trees` trees of `batch`."""
        return SparseRows.join([self._of_tree(batch, tree) for tree in range(n_trees)])

    def _of_tree(self, batch: Batch, tree: int) -> SparseRows:
        sample, room = batch.samples[tree], self._room
        nodes = batch.nodes[batch.starts[tree, NODE] : batch.starts[tree + 1, NODE]]
        rows = batch.rows[tree, : np.count_nonzero(sample)]
        n_leaves, n_entries = _fill_leaves(
            nodes, self._codes, rows, sample, self._cells, self._scores, room
        )
        filled = room.sizes[:n_leaves], room.columns[:n_entries], room.values[:n_entries]
        return SparseRows(*(array.copy() for array in filled))
