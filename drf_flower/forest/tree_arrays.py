"""One tree as parallel arrays by node, under the names of scikit-learn's `tree_`."""

import warnings
from typing import Any

import numpy as np
from scipy.special import entr, xlogy

from drf_flower.compiled import Array
from drf_flower.forest.prediction import TablePredictor
from drf_flower.forest.splitter import CRITERIA, ENTROPY, GINI, POISSON
from drf_flower.forest.tree_record import TreeRecord

# scikit-learn's marks for a leaf's children, and for its feature and threshold.
_NO_CHILD, _NO_CUT = -1, -2


class TreeArrays:
    """The one tree of a `predictor`'s forest. Nodes are numbered breadth first.

    Counts, impurities and the values of splits come from the `record` of its fit, and without one
    they are NaN. So are the impurities of a monotone tree, whose leaves are not their rows' means.

    Attributes:
        children_left, children_right: By node, or -1 for a leaf.
        feature, threshold: Encoded values up to the threshold go left. A leaf has -2.
        missing_go_to_left: 1 where they do.
        value: Nodes × 1 × classes, of shares; or nodes × 1 × 1, of means.
        n_node_samples: The distinct rows that the node grew on.
        weighted_n_node_samples: Their weight, which counts a row as often as it was drawn.
        impurity: By the criterion. Entropy is in bits.
    """

    n_outputs = 1

    def __init__(self, predictor: TablePredictor, record: TreeRecord | None) -> None:
        forest, self._predictor, self._record = predictor.forest, predictor, record
        trees, width = forest.trees, forest.schema.width if forest.has_shares else 1
        codes, is_split = trees.nodes.astype(np.int64), trees.nodes > 0
        self.node_count, self.n_leaves = len(codes), int(trees.leaf_counts[0])
        self.n_features, self.n_classes = len(forest.schema.columns), np.array([width])
        self.children_left = np.where(is_split, trees.left_children(), _NO_CHILD)
        self.children_right = np.where(is_split, self.children_left + 1, _NO_CHILD)
        cuts = np.where(is_split, (codes - 1) >> 1, -1)
        self.feature = np.append(trees.cut_features, _NO_CUT)[cuts]
        self.threshold = np.append(trees.cut_thresholds, _NO_CUT)[cuts]
        self.missing_go_to_left = (is_split & (codes % 2 == 0)).astype(np.uint8)
        levels, level = [], np.zeros(1, np.int64)  # the splits at each depth
        while len(level := level[is_split[level]]):
            levels.append(level)
            level = np.append(self.children_left[level], self.children_right[level])
        self.max_depth = len(levels)
        values = np.zeros((len(codes), width))
        leaves = trees.leaves if forest.has_shares else trees.leaves.first_column()
        values[codes == 0], values[is_split] = leaves.dense(width), np.nan
        values[codes < 0, -1 - codes[codes < 0]] = 1
        self.value = values[:, None]
        self._n_rows, self.weighted_n_node_samples, self.impurity = np.full((3, len(codes)), np.nan)
        if record:
            self._add_up(record, values, levels)

    def _add_up(self, record: TreeRecord, values: Array, levels: list[Array]) -> None:
        """Fill in all that follows from the leaves' counts, from the deepest splits up."""
        leaves = np.flatnonzero(self.children_left == _NO_CHILD)
        criterion = CRITERIA[record.fit.settings.criterion]
        counts, losses = np.zeros((self.node_count, 2), np.int64), np.zeros(self.node_count)
        counts[leaves], losses[leaves[record.impure_leaves]] = record.leaf_counts, record.impurities
        weights, means = counts[:, 1], values[:, 0]
        for splits in reversed(levels):
            children = np.array([self.children_left[splits], self.children_right[splits]])
            counts[splits] = counts[children].sum(axis=0)
            shares = weights[children] / weights[splits]
            values[splits] = (shares[..., None] * values[children]).sum(axis=0)
            if criterion == POISSON:
                between = xlogy(means[children], means[children] / means[splits])
            else:
                between = (means[children] - means[splits]) ** 2
            losses[splits] = (losses[children] + weights[children] * between).sum(axis=0)
        self._n_rows = counts[:, 0]
        self.weighted_n_node_samples = weights * (record.sampling.weight / weights[0])
        if any(record.fit.settings.monotonic_cst or ()):
            return
        self.impurity = losses / weights
        if criterion == GINI:
            self.impurity = 1 - (values**2).sum(axis=1)
        elif criterion == ENTROPY:
            self.impurity = entr(values).sum(axis=1) / np.log(2)

    @property
    def n_node_samples(self) -> Array:
        # Drawing reads this, and would take NaN shares for a majority of the first class.
        if not self._record:
            warnings.warn(
                "A loaded, converted or federated tree has no counts, so they are NaN. Draw it "
                "with proportion=True, and without class_names or filled.",
                stacklevel=2,
            )
        return np.asarray(self._n_rows)

    def apply(self, X: Any) -> Array:
        """The leaf that each row of `X` reaches."""
        return self._predictor.leaves(X)[:, 0]
