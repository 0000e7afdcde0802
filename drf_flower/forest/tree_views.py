"""A forest's trees one by one, as scikit-learn's functions for reading and drawing take them.

Those functions ask for a DecisionTreeClassifier or DecisionTreeRegressor, so a view derives from
one. It replaces all that would grow or walk a tree by scikit-learn's code.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted

from drf_flower.compiled import Array
from drf_flower.forest.fitting import Fitted, fit_forest, seed_from
from drf_flower.forest.model import Forest
from drf_flower.forest.prediction import TablePredictor
from drf_flower.forest.training_rows import TrainingRows
from drf_flower.forest.tree_arrays import TreeArrays
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.tasks.classification import Classification
from drf_flower.tasks.regression import Regression
from drf_flower.tasks.task import Task


class _TreeView:
    """One tree. Its parameters are the forest's; `random_state` and `index` together seed it."""

    _task: ClassVar[type[Task]]
    splitter = "best"  # every cut of a drawn feature is tried, and not a random one
    n_outputs_ = 1

    def __init__(
        self,
        *,
        criterion: str,
        max_depth: int | None,
        min_samples_split: float,
        min_samples_leaf: float,
        min_weight_fraction_leaf: float,
        max_features: str | float | None,
        max_leaf_nodes: int | None,
        min_impurity_decrease: float,
        monotonic_cst: Any,
        max_bins: int | None,
        random_state: Any,
        index: int,
    ) -> None:
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.monotonic_cst = monotonic_cst
        self.max_bins = max_bins
        self.random_state = random_state
        self.index = index

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow a tree of its own on all rows of `X` and `y`. The forest stays as it is."""
        settings, task = replace(TreeSettings.of_estimator(self), bootstrap=False), self._task.of(y)
        settings.check_for_estimator(self._task)
        rows = TrainingRows.of(X, task, task.encode(y), sample_weight)
        alone, seed = range(self.index, self.index + 1), seed_from(self.random_state)
        fitted = fit_forest(rows, settings, alone, seed, task.combiners[0])
        return self._show(fitted, 0, np.array(task.classes), ())

    def _show(self, fitted: Fitted, at: int, classes: Array, grouping: Collection[str]) -> Self:
        """Become the tree `at` of `fitted`, whose classes are to be called `classes`."""
        for cached in ("_predictor", "tree_"):
            vars(self).pop(cached, None)
        self._whole, self._at, self._grouping = fitted, at, grouping
        self.n_features_in_ = len(fitted.forest.schema.columns)
        if len(classes):
            self.classes_, self.n_classes_ = classes, len(classes)
        return self

    @cached_property
    def _predictor(self) -> TablePredictor:
        check_is_fitted(self)
        schema, trees = self._whole.forest.schema, self._whole.forest.trees.take([self._at])
        return TablePredictor(Forest.averaging(schema, trees), type(self).__name__, self._grouping)

    @cached_property
    def tree_(self) -> TreeArrays:
        """The nodes, as arrays."""
        return TreeArrays(self._predictor, self._whole.records[self._at])

    @property
    def feature_importances_(self) -> Array:
        """Each feature's share of the decrease in impurity."""
        return self._predictor.forest.feature_importances()

    # These take `check_input` as scikit-learn's do, but always check.

    def apply(self, X: Any, check_input: bool = True) -> Array:
        """The leaf that each row of `X` reaches."""
        return self._predictor.leaves(X)[:, 0]

    def decision_path(self, X: Any, check_input: bool = True) -> Any:
        """A sparse matrix of rows × nodes, with 1 where a row of `X` passes."""
        return self._predictor.paths(X)[0]


class TreeClassifier(_TreeView, DecisionTreeClassifier):  # type: ignore[misc]
    """A classifier's tree. As in scikit-learn, a class is its place in the forest's classes."""

    _task = Classification

    def predict_proba(self, X: Any, check_input: bool = True) -> Array:
        """The class shares of the leaf that each row of `X` reaches."""
        return self._predictor.outputs(X)

    def predict(self, X: Any, check_input: bool = True) -> Array:
        """The largest class of that leaf."""
        winners = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[winners])


class TreeRegressor(_TreeView, DecisionTreeRegressor):  # type: ignore[misc]
    """A tree that predicts a number."""

    _task = Regression

    def predict(self, X: Any, check_input: bool = True) -> Array:
        """The value of the leaf that each row of `X` reaches."""
        return self._predictor.outputs(X, self._predictor.forest.schema.task.predictions)


def new_tree(
    task: type[Task], settings: TreeSettings, random_state: Any, index: int = 0
) -> TreeClassifier | TreeRegressor:
    """The unfitted tree number `index` of a forest for `task`, with its `settings` and seed."""
    parameters = settings.parameters()
    for of_sampling in ("bootstrap", "max_samples", "class_weight"):
        del parameters[of_sampling]
    kind = TreeClassifier if task.statistic == "counts" else TreeRegressor
    return kind(**parameters, random_state=random_state, index=index)


def tree_views(
    fitted: Fitted, grouping: Collection[str]
) -> tuple[TreeClassifier | TreeRegressor, ...]:
    """A view of each tree of `fitted`. None is laid out before it is used.

    `grouping` names the columns by which the training rows were grouped.
    """
    schema, views = fitted.forest.schema, []
    task, places = type(schema.task), np.arange(len(schema.classes), dtype=np.float64)
    usual = fitted.forest.grown_with or TreeSettings.of(task)
    for at, record in enumerate(fitted.records):
        settings, seed = (record.fit.settings, record.fit.seed) if record else (usual, None)
        views.append(new_tree(task, settings, seed, at)._show(fitted, at, places, grouping))
    return tuple(views)
