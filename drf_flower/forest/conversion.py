"""Fitted scikit-learn forests as ours, read through their public attributes."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees, breadth_first


def _exact_thresholds(thresholds: Array) -> Array:
    """scikit-learn rounds a value to float32 before it compares: find the last that goes left."""
    low = thresholds.astype(np.float32)
    low = np.where(low > thresholds, np.nextafter(low, np.float32(-np.inf)), low)
    boundary = low.astype(np.float64) / 2 + np.nextafter(low, np.float32(np.inf)).astype(float) / 2
    rounds_up = boundary.astype(np.float32) > low
    return np.asarray(np.where(rounds_up, np.nextafter(boundary, -np.inf), boundary))


def convert_tree(
    tree: Any, thresholds: Array, missing_left: Array, columns: Array | None, site: str = ""
) -> Trees:
    """One tree in scikit-learn's layout as ours, without importances.

    Args:
        tree: An estimator's `tree_`.
        thresholds: By its node, the greatest value that goes left.
        missing_left: By its node, whether missing values go left.
        columns: Our index for each of its classes, or None for regression.
        site: Who grew it.
    """
    children = np.column_stack([tree.children_left, tree.children_right])
    order, sizes = breadth_first(children, 1)
    is_split = children[order, 0] >= 0
    splits, values = order[is_split], tree.value[order[~is_split], 0]
    nodes = np.zeros(len(order), np.int32)
    nodes[is_split] = 1 + 2 * np.arange(len(splits)) + missing_left[splits]
    if columns is None:
        leaves = SparseRows.of(values)
    else:
        pure = np.count_nonzero(values, axis=1) == 1
        nodes[~is_split] = np.where(pure, -1 - columns[values.argmax(axis=1)], 0)
        mixed = SparseRows.of(values[~pure]).shares()
        leaves = SparseRows(mixed.sizes, columns[mixed.columns].astype(np.int32), mixed.values)
    return Trees.of(sizes, nodes, tree.feature[splits], thresholds[splits], leaves, site=site)


def _convert_estimator(estimator: Any, columns: Array | None, site: str) -> Trees:
    tree = estimator.tree_
    thresholds = _exact_thresholds(tree.threshold)
    converted = convert_tree(tree, thresholds, tree.missing_go_to_left, columns, site)
    importances = SparseRows.of(np.maximum(estimator.feature_importances_, 0)[None])
    return replace(converted, importances=importances.shares())


def convert_trees(forest: Any, columns: Array | None, site: str = "") -> Trees:
    """The trees of a scikit-learn forest, which send every value the same way as there.

    Args:
        forest: A fitted RandomForest or ExtraTrees estimator.
        columns: Our index for each of its classes, or None for regression.
        site: Who grew it.
    """
    trees = getattr(forest, "estimators_", None)
    is_forest = isinstance(trees, list) and all(hasattr(tree, "tree_") for tree in trees)
    if not is_forest or not hasattr(forest, "criterion") or forest.n_outputs_ != 1:
        raise ValueError("expected a fitted RandomForest or ExtraTrees estimator with one output")
    return Trees.join([_convert_estimator(tree, columns, site) for tree in forest.estimators_])
