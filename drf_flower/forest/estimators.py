"""The scikit-learn estimators."""

from collections.abc import Callable
from os import PathLike
from typing import Any, Self, get_args

import numpy as np
from msgspec.structs import replace
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length

from drf_flower.compiled import Array
from drf_flower.forest import estimator_docs
from drf_flower.forest.conversion import convert_trees
from drf_flower.forest.estimator_base import ForestEstimator
from drf_flower.forest.model import Forest, parse_voting
from drf_flower.forest.storage import load_forest
from drf_flower.forest.survival_estimator import RandomSurvivalForest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.schema import Schema
from drf_flower.table import labels
from drf_flower.table.columns import Column, Features
from drf_flower.tasks.classification import Classification
from drf_flower.tasks.regression import Regression


class RandomForestClassifier(ClassifierMixin, ForestEstimator):  # type: ignore[misc]
    __doc__ = estimator_docs.CLASSIFIER
    _task = Classification
    classes_: Array

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        monotonic_cst: Any = None,
        bootstrap: bool = True,
        oob_score: bool | Callable[[Array, Array], float] = False,
        max_samples: float | None = None,
        max_bins: int | None = None,
        class_weight: str | dict[Any, float] | None = None,
        voting: str = "soft",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.monotonic_cst = monotonic_cst
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.max_samples = max_samples
        self.max_bins = max_bins
        self.class_weight = class_weight
        self.voting = voting
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the forest on the table `X` and its labels `y`, and return self.

        `sample_weight` has a weight for each row. A row of weight 0 is as if absent.
        """
        classes, codes = labels.factorize(y)
        if self._is_warm:
            classes, codes = self.classes_, self.forest_.schema.task.encode(y)
        task = Classification(tuple(classes.tolist()))
        self._adopt(self._grow(X, y, task, codes, sample_weight, parse_voting(self.voting)))
        self.classes_ = classes
        if self.oob_score:
            from sklearn.metrics import accuracy_score  # slow to import

            self.oob_decision_function_, scored = self._out_of_bag(X, sample_weight)
            winners = self.oob_decision_function_[scored].argmax(axis=1)
            self._score_out_of_bag(accuracy_score, classes[codes[scored]], classes[winners])
        return self

    def _adopt(self, forest: Forest) -> Self:
        self.classes_ = np.array(forest.schema.classes)
        self.n_classes_ = len(self.classes_)
        return super()._adopt(forest)

    def _fitted(self) -> Forest:
        """The forest, under the voting that is set now."""
        forest, voting = super()._fitted(), parse_voting(self.voting)
        if forest.combiner == "softmax":
            if voting != "soft":
                raise ValueError('this forest adds up log scores, so its voting must be "soft"')
        elif forest.combiner != voting:
            if voting == "wv" and not len(forest.trees.vote_weights.values):
                raise ValueError('voting="wv" needs weights: fit again with that setting')
            self.forest_ = replace(forest, combiner=voting)
        return self.forest_

    def predict_proba(self, X: Any) -> Array:
        """Each class's probability for each row of `X`, as rows × `classes_`."""
        return self._outputs(X)

    def predict_log_proba(self, X: Any) -> Array:
        """The natural logarithm of `predict_proba(X)`."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self._outputs(X)))

    def predict(self, X: Any) -> Array:
        """The most probable label for each row of `X`; on a tie, the first in `classes_`."""
        winners = self._outputs(X, lambda shares: shares.argmax(axis=1))
        return np.asarray(self.classes_[winners])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows of `X` that get their label in `y`, however that is spelled.

        `sample_weight` has a weight for each row.
        """
        winners = self._outputs(X, lambda shares: shares.argmax(axis=1))
        truth = self._fitted().schema.task.encode(y)
        check_consistent_length(winners, truth, sample_weight)
        return float(np.average(winners == truth, weights=sample_weight))


class RandomForestRegressor(RegressorMixin, ForestEstimator):  # type: ignore[misc]
    __doc__ = estimator_docs.REGRESSOR
    _task = Regression

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        monotonic_cst: Any = None,
        bootstrap: bool = True,
        oob_score: bool | Callable[[Array, Array], float] = False,
        max_samples: float | None = None,
        max_bins: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.monotonic_cst = monotonic_cst
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.max_samples = max_samples
        self.max_bins = max_bins
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the forest on the table `X` and its numbers `y`, and return self.

        `sample_weight` has a weight for each row. A row of weight 0 is as if absent.
        """
        targets = labels.as_numbers(y)
        self._adopt(self._grow(X, y, Regression(), targets, sample_weight, "mean"))
        if self.oob_score:
            from sklearn.metrics import r2_score

            self.oob_prediction_, scored = self._out_of_bag(X, sample_weight)
            self._score_out_of_bag(r2_score, targets[scored], self.oob_prediction_[scored])
        return self

    def predict(self, X: Any) -> Array:
        """The mean of the trees' predictions for each row of `X`."""
        return self._outputs(X, self._fitted().schema.task.predictions)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Lower and upper bounds for each row of `X`, from the forest's errors out of bag.

        Of new rows like those of training, about the share `coverage` have their target within.
        """
        return self._fitted().interval(self.predict(X), coverage)


# A task takes the first whose own task it derives from.
Estimator = RandomSurvivalForest | RandomForestClassifier | RandomForestRegressor


def as_estimator(forest: Forest, n_jobs: int | None = -1) -> Estimator:
    """`forest` as a fitted estimator that has its settings, and predicts on `n_jobs` threads."""
    kind = next(kind for kind in get_args(Estimator) if isinstance(forest.schema.task, kind._task))
    estimator: Estimator = kind(len(forest.trees), n_jobs=n_jobs)
    settings = forest.grown_with.parameters() if forest.grown_with else {}
    settings["voting"] = forest.combiner if forest.has_shares else "soft"
    for name in settings.keys() & vars(estimator).keys():
        setattr(estimator, name, settings[name])
    return estimator._adopt(forest)


def load(path: str | PathLike[str]) -> Estimator:
    """Read the model file at `path`, as a fitted estimator that predicts on all cores."""
    return as_estimator(load_forest(path))


def from_sklearn(forest: Any) -> Estimator:
    """Convert a fitted scikit-learn RandomForest or ExtraTrees `forest`. It predicts the same."""
    classes = getattr(forest, "classes_", None)
    trees = convert_trees(forest, None if classes is None else np.arange(len(classes)))
    names = getattr(forest, "feature_names_in_", None)
    positional = (f"x{at}" for at in range(forest.n_features_in_))
    columns = tuple(map(Column, positional if names is None else names))
    task = Regression() if classes is None else Classification(tuple(classes.tolist()))
    schema = Schema.of(Features(columns=columns, named=names is not None), task)
    converted = Forest.averaging(
        schema, trees, grown_with=TreeSettings.of_estimator(forest).storable()
    )
    return as_estimator(converted, forest.n_jobs)
