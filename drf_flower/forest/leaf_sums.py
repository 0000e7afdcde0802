"""Sums over the rows that reach each leaf, from which leaves are refitted or released."""

import numpy as np

from drf_flower.checks import require, within
from drf_flower.compiled import Array, kernel, unsigned
from drf_flower.forest.model import Forest
from drf_flower.forest.trees import Trees
from drf_flower.schema import Schema


@kernel
def _add_to_leaves(
    reached: Array, leaf_numbers: Array, columns: Array, amounts: Array, sums: Array
) -> None:
    """Add each row's `amounts` to its leaf in every tree, from the row's column on."""
    for tree in range(len(reached)):
        if amounts.shape[1] == 1:  # an inner loop of one step would cost more than the addition
            for row in range(len(amounts)):
                leaf = unsigned(leaf_numbers[reached[tree, row]])
                sums[leaf, unsigned(columns[row])] += amounts[row, 0]
            continue
        for row in range(len(amounts)):
            leaf = unsigned(leaf_numbers[reached[tree, row]])
            for at in range(amounts.shape[1]):
                sums[leaf, unsigned(columns[row] + at)] += amounts[row, at]


def sum_by_leaf(
    schema: Schema,
    trees: Trees,
    values: Array,
    amounts: Array,
    columns: Array | None = None,
    n_jobs: int | None = 1,
) -> Array:
    """Send rows down every tree, and add up their amounts in the leaves that they reach.

    Args:
        schema: That of the rows and the trees.
        trees: Checked trees in which every leaf has a row of `leaves`, as after `with_leaves`.
        values: The encoded rows.
        amounts: Rows × k integers. The sums have the same type, and wrap around as it does.
        columns: Each row's channel, such as its class, to sum the channels apart. k must be 1.
        n_jobs: Threads for the walk down the trees.

    Returns:
        Leaves × k sums, or with `columns` leaves × schema.width. Leaves are in node order.
    """
    width = amounts.shape[1] if columns is None else schema.width
    columns = np.zeros(len(values), np.int32) if columns is None else columns
    fits = len(values) == len(amounts) == len(columns)
    require(fits and within(columns, 0, width - amounts.shape[1]), "the amounts do not fit")
    require(trees.nodes.min(initial=0) >= 0, "a leaf has no row in the table")
    columns, amounts = columns.astype(np.int32), np.ascontiguousarray(amounts)
    sums = np.zeros((len(trees.leaves.sizes), width), amounts.dtype)
    leaf_numbers = trees.leaf_numbers()
    for rows, reached in Forest(schema, trees, "mean").reached(values, n_jobs):
        _add_to_leaves(reached, leaf_numbers, columns[rows], amounts[rows], sums)
    return sums
