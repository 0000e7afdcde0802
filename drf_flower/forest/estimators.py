"""The scikit-learn estimators."""

import warnings
from collections.abc import Callable
from os import PathLike
from typing import Any, ClassVar, Self, get_args

import numpy as np
from msgspec.structs import replace
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.utils import check_consistent_length, check_random_state

from drf_flower.checks import check_count
from drf_flower.compiled import Array
from drf_flower.forest import estimator_docs
from drf_flower.forest.binning import bin_table
from drf_flower.forest.conversion import convert_trees
from drf_flower.forest.explanation import explain_table
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.hold_out import HELD_OUT_SHARE, stratified_places
from drf_flower.forest.model import Federation, Forest, parse_voting
from drf_flower.forest.rare import rare_rows
from drf_flower.forest.storage import load_forest, save_forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_TREES
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.table import labels
from drf_flower.table.columns import Column, Features
from drf_flower.table.encoding import (
    as_table,
    describe_features,
    encode,
    in_schema_order,
)
from drf_flower.table.unknown import grouping_columns, refuse_unknown_columns
from drf_flower.tasks.classification import Classification
from drf_flower.tasks.regression import Regression
from drf_flower.tasks.task import Combiner, Task
from drf_flower.threads import in_threads

_BLOCK_CELLS = 2**17  # predicted at once: 1 MiB of values, which stays in the cache
_TEXT_ROWS = 2**16  # looking up a text column has a fixed cost for each block


class _ForestEstimator(BaseEstimator):  # type: ignore[misc]
    _task: ClassVar[type[Task]]
    n_estimators: int
    n_jobs: int | None
    random_state: Any
    forest_: Forest

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _grow(
        self, X: Any, y: Any, task: Task, targets: Array, sample_weight: Any, voting: Combiner
    ) -> Forest:
        """All of `fit` that tasks share. `targets` is `y` as `task` encodes it."""
        check_count("n_estimators", self.n_estimators, 1, MAX_TREES)
        growth = TreeSettings.of_estimator(self)
        growth.check(self._task)
        table = as_table(X)
        if len(table) != len(targets) or not len(table):
            raise ValueError(
                f"X has {len(table)} samples and y {len(targets)}: need as many, not 0"
            )
        if np.asarray(y).ndim == 2 if not hasattr(y, "ndim") else y.ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        weights: Any = None if sample_weight is None else np.asarray(sample_weight, np.float64)
        if weights is not None and weights.shape != targets.shape:
            raise ValueError(f"sample_weight has shape {weights.shape}, and needs {targets.shape}")
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        schema = Schema.of(describe_features(table), task)
        self.grouping_columns_ = grouping_columns(schema, table)
        counted = slice(None) if weights is None or weights.all() else weights != 0
        if voting == "wv":
            held = stratified_places(targets, derive_seed("hold-out", int(seed))) < HELD_OUT_SHARE
            weights = ~held * (1.0 if weights is None else weights)
        # The targets of held-out rows must not shape the bins.
        rare = rare_rows(task, targets[counted], None if weights is None else weights[counted] != 0)
        bins, codes = bin_table(schema, table, counted, rare, growth.max_bins, self.n_jobs)
        binned = BinnedRows(schema, bins, codes, targets, weights)
        trees = grow_trees(binned, growth, range(self.n_estimators), int(seed), n_jobs=self.n_jobs)
        if voting == "wv":
            values = encode(schema, table[held])
            scores = Forest(schema, trees).score_trees(values, targets[held], self.n_jobs)
            trees = trees.with_vote_weights(scores.vote_weights)
        return Forest(schema, trees, voting, grown_with=growth.storable())

    def _adopt(self, forest: Forest) -> Self:
        """Become the fitted estimator of `forest`."""
        self.forest_ = forest
        self.n_features_in_ = len(forest.schema.columns)
        self.__dict__.pop("feature_names_in_", None)
        if forest.schema.named:
            self.feature_names_in_ = np.array(forest.schema.names, dtype=object)
        return self

    def _fitted(self) -> Forest:
        if "forest_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self.forest_

    def _outputs(self, X: Any, finish: Callable[[Array], Array] = np.asarray) -> Array:
        """The forest's outputs for `X`, with `finish` applied to each block of them."""
        forest = self._fitted()
        schema = forest.schema
        table = in_schema_order(schema, as_table(X), type(self).__name__)
        step = max(_BLOCK_CELLS // max(table.shape[1], schema.width), 2048)
        whole = encode(schema, table) if len(table) <= 2 * step else None
        refuse_unknown_columns(schema, table, whole, vars(self).get("grouping_columns_", ()))
        if whole is not None:
            return finish(forest.outputs(whole, self.n_jobs))
        # In blocks that stay in the cache, so that encoding and combining are threaded too.
        rows = getattr(table, "iloc", table)
        sample = finish(forest.outputs(encode(schema, rows[:1])))  # packs the trees, once
        outputs = np.empty((len(table), *sample.shape[1:]), sample.dtype)
        encoded_rows = step if schema.all_numbers else max(step, _TEXT_ROWS)

        def work(start: int, stop: int) -> None:
            for first in range(start, stop, encoded_rows):
                values = encode(schema, rows[first : min(first + encoded_rows, stop)])
                for at in range(0, len(values), step):
                    block = values[at : at + step]
                    outputs[first + at : first + at + len(block)] = finish(forest.outputs(block))

        in_threads(work, len(table), self.n_jobs, 20 * len(table) * len(forest.trees))
        return outputs

    def explain(self, X: Any, background: Any) -> Any:
        """Exact interventional SHAP values for the rows of `X`, against all rows of `background`.

        Time grows with the background, for which 50 to 100 typical rows are usual. The result has
        `values`, `base_values`, `data`, `feature_names`, `output_names` and `scale`, which names
        what the values add up to. Where shap is installed, it is a `shap.Explanation`.
        """
        grouping = vars(self).get("grouping_columns_", ())
        return explain_table(self._fitted(), X, background, grouping, self.n_jobs)

    @property
    def feature_importances_(self) -> Array:
        """Each feature's share of the decrease in impurity, averaged over trees."""
        return self._fitted().feature_importances()

    @property
    def federation_(self) -> Federation:
        """How the forest was trained across sites."""
        if (federation := self._fitted().federation) is None:
            raise AttributeError("this forest was not trained across sites")
        return federation

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted forest to the file `path`, atomically. `drf_flower.load` reads it."""
        save_forest(self._fitted(), path)


class RandomForestClassifier(ClassifierMixin, _ForestEstimator):  # type: ignore[misc]
    __doc__ = estimator_docs.CLASSIFIER
    _task = Classification

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        max_features: str | float | None = "sqrt",
        bootstrap: bool = True,
        max_samples: float | None = None,
        max_bins: int | None = None,
        class_weight: str | dict[Any, float] | None = None,
        voting: str = "soft",
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.bootstrap = bootstrap
        self.max_samples = max_samples
        self.max_bins = max_bins
        self.class_weight = class_weight
        self.voting = voting
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the forest on the table `X` and its labels `y`, and return self.

        `sample_weight` has a weight for each row. A row of weight 0 is as if absent.
        """
        classes, codes = labels.factorize(y)
        task = Classification(tuple(classes.tolist()))
        self._adopt(self._grow(X, y, task, codes, sample_weight, parse_voting(self.voting)))
        self.classes_ = classes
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


class RandomForestRegressor(RegressorMixin, _ForestEstimator):  # type: ignore[misc]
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
        max_features: str | float | None = 1.0,
        bootstrap: bool = True,
        max_samples: float | None = None,
        max_bins: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.bootstrap = bootstrap
        self.max_samples = max_samples
        self.max_bins = max_bins
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the forest on the table `X` and its numbers `y`, and return self.

        `sample_weight` has a weight for each row. A row of weight 0 is as if absent.
        """
        targets = labels.as_numbers(y)
        return self._adopt(self._grow(X, y, Regression(), targets, sample_weight, "mean"))

    def predict(self, X: Any) -> Array:
        """The mean of the trees' predictions for each row of `X`."""
        return self._outputs(X, self._fitted().schema.task.predictions)


Estimator = RandomForestClassifier | RandomForestRegressor


def new_estimator(task: type[Task], settings: TreeSettings | None, **parameters: Any) -> Estimator:
    """The unfitted estimator for `task`, given those `settings` and `parameters` that it takes."""
    kind = next(kind for kind in get_args(Estimator) if issubclass(task, kind._task))
    estimator: Estimator = kind()
    wanted = (settings.parameters() if settings else {}) | parameters
    for name in wanted.keys() & vars(estimator).keys():
        setattr(estimator, name, wanted[name])
    return estimator


def as_estimator(forest: Forest, n_jobs: int | None = -1) -> Estimator:
    """`forest` as a fitted estimator that has its settings, and predicts on `n_jobs` threads."""
    estimator = new_estimator(
        type(forest.schema.task),
        forest.grown_with,
        n_estimators=len(forest.trees),
        voting=forest.combiner if forest.has_shares else "soft",
        n_jobs=n_jobs,
    )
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
