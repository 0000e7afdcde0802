"""From the leaves' sealed sums to trees, if those sums bear out all that the coordinator declared.

`Outline.descend` has seen to it that each split's children add up to their node, in size and in
classes. So if every leaf is as declared, every node was. A lie can only make a leaf's counts too
low, since rows of an undeclared class are left out and a count that outgrows its type wraps round.
Each class's count over all leaves is therefore compared with a plain count of the sampled rows.
"""

import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array, kernel, signed
from drf_flower.forest.sparse import SparseRows, starts_of, stretches
from drf_flower.forest.splitter import ENTROPY, SQUARED_ERROR
from drf_flower.forest.trees import Trees, on_edges
from drf_flower.methods.joint.census import Coding
from drf_flower.methods.joint.outline import Cells, Outline, load_cells
from drf_flower.methods.joint.targets import CellCoding, leaf_bounds
from drf_flower.schema import Schema


def leaf_cells(outline: Outline, coding: Coding) -> Cells:
    """Where the sums of the leaves of `outline` lie, under `coding`. Each has only slot 0."""
    bounds = leaf_bounds(coding.leaf_targets, outline.plan.weighted)
    return outline.cells_of(outline.leaves, np.ones(len(outline.leaves), np.int64), bounds)


@kernel
def _read_leaves(
    cells: Cells,
    sums: tuple[Array, ...],
    n_trees: int,
    sizes: Array,
    class_start: Array,
    classes: Array,
    totals: Array,
    class_totals: Array,
) -> bool:
    """Fill the leaves' `totals`, planes × entries. Returns whether each is as it was declared."""
    as_declared = True
    for at in range(len(cells.nodes)):
        node, size = cells.nodes[at], 0.0
        first, stop = class_start[node], class_start[node + 1]
        for plane in range(len(totals)):
            out = totals[plane, first:stop]
            load_cells(sums, cells.types[at, plane], cells.firsts[at, plane], out)
        for entry in range(first, stop):
            size += totals[0, entry]
            class_totals[classes[entry]] += totals[0, entry]
            as_declared &= totals[0, entry] > 0 or node < n_trees
        as_declared &= size == sizes[node] or node < n_trees
    return as_declared


@kernel
def _add_up(
    n_trees: int, parents: Array, class_start: Array, classes: Array, totals: Array
) -> None:
    """Add each node's `totals`, one for each of its classes, to its parent's."""
    for node in range(len(class_start) - 2, n_trees - 1, -1):
        above = signed(class_start[parents[(node - n_trees) >> 1]])
        for entry in range(class_start[node], class_start[node + 1]):
            while classes[above] != classes[entry]:
                above += 1
            totals[above] += totals[entry]


@kernel
def _lay_out(
    split_of: Array,
    cuts: Array,
    sizes: Array,
    has_missing: Array,
    of_lane: Array,
    purities: Array,
    order: Array,
    codes: Array,
    tree_sizes: Array,
    gains: Array,
) -> None:
    """List the nodes in the `order` of Trees, with their `codes`, and sum `gains` by feature."""
    at, n_listed, n_trees = 0, 0, len(tree_sizes)
    for tree in range(n_trees):
        first, order[n_listed] = at, tree
        n_listed += 1
        while at < n_listed:
            node, codes[at] = order[at], 0
            split = split_of[node]
            if split >= 0:
                cut, feature = cuts[split], of_lane[cuts[split] >> 10]
                left = n_trees + 2 * split + (cut & 1)
                right = n_trees + 2 * split + 1 - (cut & 1)
                order[n_listed], order[n_listed + 1] = left, right
                n_listed += 2
                # If training saw no missing value, later ones go with the larger side.
                missing_left = not has_missing[feature] and sizes[left] > sizes[right]
                codes[at] = 1 + ((cut >> 1) | missing_left)
                gains[tree, feature] += max(purities[left] + purities[right] - purities[node], 0.0)
            at += 1
        tree_sizes[tree] = at - first


def _verified_totals(outline: Outline, coding: Coding, total: list[Array]) -> Array:
    """The leaves' sums as planes × entries, where an entry is one class of one node."""
    *sums, true_totals = total
    cells = leaf_cells(outline, coding)
    totals = np.zeros((cells.types.shape[1], len(outline.classes)))
    class_totals = np.zeros(len(true_totals))
    nodes = outline.n_trees, outline.sizes, outline.class_start, outline.classes
    as_declared = _read_leaves(cells, tuple(sums), *nodes, totals, class_totals)
    require(
        as_declared and np.array_equal(class_totals, true_totals),
        "the coordinator declared sizes or classes that the leaves do not bear out",
    )
    return totals


def _with_class_weights(outline: Outline, schema: Schema, weights: Array) -> Array:
    tree_of = np.arange(len(outline.sizes))
    tree_of[outline.n_trees :] = np.repeat(outline.parents, 2)
    while tree_of.max() >= outline.n_trees:
        tree_of = tree_of[tree_of]
    roots = weights[: outline.class_start[outline.n_trees]].reshape(outline.n_trees, -1)
    factors = outline.class_weights(schema, roots)
    trees = np.repeat(tree_of, np.diff(outline.class_start))
    return np.asarray(weights * factors[trees, outline.classes])


def _x_log_x(x: Array) -> Array:
    return np.asarray(x * np.log(np.where(x > 0, x, 1)))


def _purities(outline: Outline, weights: Array, amounts: Array) -> Array:
    """By node, the term of forest/splitter.py whose rise from parent to children is the gain."""
    firsts, criterion = outline.class_start[:-1], outline.limits.criterion
    if criterion == SQUARED_ERROR:
        return np.asarray(amounts * (amounts / np.maximum(weights, 1)))
    node_weights = np.add.reduceat(weights, firsts)
    if criterion == ENTROPY:
        return np.asarray(np.add.reduceat(_x_log_x(weights), firsts) - _x_log_x(node_weights))
    return np.asarray(np.add.reduceat(weights**2, firsts) / np.maximum(node_weights, 1e-300))


def build_trees(
    outline: Outline, cuts: Array, coding: Coding, schema: Schema, total: list[Array]
) -> Trees:
    """The finished trees. It is a ValueError if the coordinator lied about any node.

    Args:
        outline: What it declared.
        cuts: The winning candidate of each split, >> CUT_SHIFT.
        coding: The sites'.
        schema: The agreed one.
        total: The sealed sums of the leaves, the sampled rows of each class, and last any cells.
    """
    task_cells = coding.task_cells
    if task_cells:
        *total, by_cell = total
    totals, n_trees = _verified_totals(outline, coding, total), outline.n_trees
    plane = int(outline.plan.weighted)
    weights, amounts = totals[plane].copy(), np.empty(0)
    if task_cells:
        counted = SparseRows.of(by_cell.reshape(len(outline.leaves), -1))
        amounts = np.zeros(len(weights))
        amounts[outline.leaves] = _score_sums(counted, task_cells)
    elif coding.targets:
        amounts = coding.targets.amounts(totals[plane + 1 :], weights)
    for sums in (weights, amounts) if coding.targets else (weights,):
        _add_up(n_trees, outline.parents, outline.class_start, outline.classes, sums)
    if outline.plan.tree.class_weight is not None:
        weights = _with_class_weights(outline, schema, weights)

    split_of = np.full(len(outline.sizes), -1, np.int32)
    split_of[outline.parents] = np.arange(len(cuts))
    order, codes = np.empty((2, len(split_of)), np.int32)
    tree_sizes, gains = np.empty(n_trees, np.int32), np.zeros((n_trees, len(schema.columns)))
    features, purities = coding.features, _purities(outline, weights, amounts)
    splits = split_of, cuts, outline.sizes, features.has_missing, features.of_lane
    _lay_out(*splits, purities, order, codes, tree_sizes, gains)

    # A tree that drew fewer people than a leaf needs says only what the census does.
    roots = slice(outline.class_start[n_trees])
    drawn = totals[0, roots].reshape(n_trees, -1).sum(axis=1)
    empty = np.flatnonzero((split_of[:n_trees] < 0) & (drawn < outline.limits.min_leaf))
    for tree in empty:
        weights[roots].reshape(n_trees, -1)[tree], amounts[tree : tree + 1] = coding.class_sizes, 0
    places = np.flatnonzero(codes == 0)
    if task_cells:
        rows = np.where(
            np.isin(order[places], empty), -1, outline.leaves.searchsorted(order[places])
        )
        with_census = SparseRows.join([SparseRows.of(task_cells.sizes[None]), counted])
        leaves = _cell_leaves(with_census.take(rows + 1), task_cells)
    elif coding.targets:
        means = coding.targets.centre + amounts[order[places]] / weights[order[places]]
        leaves = SparseRows.of(means[:, None])
    else:
        codes[places], leaves = _class_leaves(outline, order[places], weights)
    return on_edges(coding.bins, tree_sizes, codes, leaves, SparseRows.of(gains))


def _score_sums(counted: SparseRows, coding: CellCoding) -> Array:
    amounts = counted.values * coding.scores[counted.columns]
    return np.bincount(counted.row_of_entry, amounts, len(counted.sizes))


def _cell_leaves(counted: SparseRows, coding: CellCoding) -> SparseRows:
    """Each leaf's mean score and then its shares, from the weight `counted` in its cells."""
    shares = counted.shares()
    firsts, means = starts_of(shares.sizes)[:-1], _score_sums(shares, coding).astype(np.float32)
    columns = np.insert(1 + coding.cells[shares.columns], firsts, 0)
    return SparseRows(shares.sizes + 1, columns, np.insert(shares.values, firsts, means))


def _class_leaves(outline: Outline, leaves: Array, weights: Array) -> tuple[Array, SparseRows]:
    """The code of each of `leaves`, and the class shares of those that have several classes."""
    firsts = outline.class_start[leaves]
    n_classes = outline.class_start[leaves + 1] - firsts
    mixed = n_classes > 1
    entries = stretches(firsts[mixed], n_classes[mixed])
    table = SparseRows(n_classes[mixed], outline.classes[entries], weights[entries])
    if not table.values.all():  # in a root, or under a class weight of zero
        leaf_weights = np.add.reduceat(table.values, starts_of(table.sizes)[:-1])
        values = table.values + np.repeat(leaf_weights == 0, table.sizes)
        sizes = np.bincount(table.row_of_entry[values > 0]).astype(np.int32)
        table = SparseRows(sizes, table.columns[values > 0], values[values > 0])
    return np.where(mixed, 0, -1 - outline.classes[firsts]), table.shares()
