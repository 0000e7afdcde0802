"""Fitted scikit-learn forests as ours, read through their public attributes."""

from typing import Any

import numpy as np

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


def _convert(estimator: Any, columns: Array | None, site: str) -> Trees:
    tree = estimator.tree_
    children = np.column_stack([tree.children_left, tree.children_right])
    order, sizes = breadth_first(children, 1)
    is_split = children[order, 0] >= 0
    splits, values = order[is_split], tree.value[order[~is_split], 0]
    nodes = np.zeros(len(order), np.int32)
    nodes[is_split] = 1 + 2 * np.arange(len(splits)) + tree.missing_go_to_left[splits]
    if columns is None:
        leaves = SparseRows.of(values)
    else:
        pure = np.count_nonzero(values, axis=1) == 1
        nodes[~is_split] = np.where(pure, -1 - columns[values.argmax(axis=1)], 0)
        mixed = SparseRows.of(values[~pure]).shares()
        leaves = SparseRows(mixed.sizes, columns[mixed.columns].astype(np.int32), mixed.values)
    cuts = tree.feature[splits], _exact_thresholds(tree.threshold[splits])
    importances = SparseRows.of(np.maximum(estimator.feature_importances_, 0)[None])
    return Trees.of(sizes, nodes, *cuts, leaves, importances, site)


def convert_trees(forest: Any, columns: Array | None, site: str = "") -> Trees:
    """`columns` has our index for each of the forest's classes; it is None for regression."""
    trees = getattr(forest, "estimators_", None)
    is_forest = isinstance(trees, list) and all(hasattr(tree, "tree_") for tree in trees)
    if not is_forest or not hasattr(forest, "criterion") or forest.n_outputs_ != 1:
        raise ValueError("expected a fitted RandomForest or ExtraTrees estimator with one output")
    return Trees.join([_convert(tree, columns, site) for tree in forest.estimators_])
