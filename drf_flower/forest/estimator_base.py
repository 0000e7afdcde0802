"""What the scikit-learn estimators of all tasks share."""

import warnings
from collections.abc import Callable, Iterator
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning, NotFittedError

from drf_flower.checks import check_count, require
from drf_flower.compiled import Array
from drf_flower.forest.explanation import explain_table
from drf_flower.forest.fitting import Fitted, fit_forest, seed_from
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.out_of_bag import out_of_bag_outputs
from drf_flower.forest.prediction import TablePredictor
from drf_flower.forest.storage import save_forest
from drf_flower.forest.training_rows import TrainingRows
from drf_flower.forest.tree_record import Records
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_TREES
from drf_flower.table.encoding import in_schema_order
from drf_flower.table.unknown import grouping_columns, refuse_unknown_columns
from drf_flower.tasks.task import Combiner, Task

_OF_ONE_FIT = ("feature_names_in_", "oob_score_", "oob_decision_function_", "oob_prediction_")


class ForestEstimator(BaseEstimator):  # type: ignore[misc]
    """A subclass names its `_task`, takes its parameters, and has `fit` and `predict`."""

    _task: ClassVar[type[Task]]
    n_estimators: int
    n_jobs: int | None
    random_state: Any
    # A subclass need not take these three.
    oob_score: bool | Callable[[Array, Array], float] = False
    verbose: int = 0
    warm_start: bool = False
    forest_: Forest
    _records: Records = ()  # empty unless this estimator grew trees itself

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_views"}

    # Fitting

    def _settings(self) -> TreeSettings:
        settings = TreeSettings.of_estimator(self, criterion=self._task.criteria[0])
        settings.check_for_estimator(self._task)
        return settings

    def _grow(
        self, X: Any, y: Any, task: Task, targets: Array, sample_weight: Any, voting: Combiner
    ) -> Forest:
        """All of `fit` that tasks share. `targets` is `y` as `task` encodes it."""
        settings = self._settings()
        self._check_parameters(settings)
        rows = TrainingRows.of(X, task, targets, sample_weight, self.n_jobs)
        if np.asarray(y).ndim == 2 if not hasattr(y, "ndim") else y.ndim == 2:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        earlier = self._with_records() if self._is_warm else None
        if earlier:
            rows = self._rows_for_more_trees(earlier, rows, settings)
        else:
            self.grouping_columns_ = grouping_columns(rows.schema, rows.cells)
        indices = range(len(earlier.records) if earlier else 0, self.n_estimators)
        if earlier and not indices:
            message = "warm_start grows no tree unless n_estimators is raised."
            warnings.warn(message, stacklevel=3)
            return earlier.forest
        forest, self._records = fit_forest(
            rows,
            settings,
            indices,
            seed_from(self.random_state),
            voting,
            earlier=earlier,
            n_jobs=self.n_jobs,
            verbose=bool(self.verbose),
        )
        return forest

    def _check_parameters(self, settings: TreeSettings) -> None:
        check_count("n_estimators", self.n_estimators, 1, MAX_TREES)
        if not isinstance(self.verbose, bool | np.bool_):
            check_count("verbose", self.verbose, 0)
        if not isinstance(self.warm_start, bool | np.bool_):
            raise ValueError(f"warm_start must be True or False, not {self.warm_start!r}")
        if not isinstance(self.oob_score, bool | np.bool_) and not callable(self.oob_score):
            raise ValueError(f"oob_score must be True, False or a function, not {self.oob_score!r}")
        require(settings.bootstrap or not self.oob_score, "oob_score needs bootstrap=True")

    @property
    def _is_warm(self) -> bool:
        """Whether `fit` adds to the trees that there are."""
        return bool(self.warm_start) and "forest_" in vars(self)

    def _rows_for_more_trees(
        self, earlier: Fitted, rows: TrainingRows, settings: TreeSettings
    ) -> TrainingRows:
        """`rows` under the `earlier` trees' schema, or a ValueError if none may be added."""
        forest, schema = earlier.forest, earlier.forest.schema
        if forest.federation or forest.combiner == "softmax":
            raise ValueError("warm_start cannot add to a forest that was trained across sites")
        if self.n_estimators < len(forest.trees):
            raise ValueError(
                f"warm_start keeps all {len(forest.trees)} trees, "
                f"so n_estimators cannot be {self.n_estimators}"
            )
        if settings.monotonic_cst != (forest.grown_with and forest.grown_with.monotonic_cst):
            raise ValueError("warm_start cannot change monotonic_cst, which binds every tree")
        if not schema.task.usable(rows.targets).all():
            raise ValueError("warm_start cannot add a class, but y has a new one")
        if self.oob_score and not rows.bootstrapped_in(earlier.records):
            raise ValueError(
                "oob_score with warm_start needs the earlier trees to be this estimator's own, "
                "grown on bootstraps of the same rows"
            )
        table = in_schema_order(schema, rows.table, type(self).__name__)
        refuse_unknown_columns(schema, table, None, self._predictor().grouping)
        return rows._replace(schema=schema, table=table, cells=[])

    def _adopt(self, forest: Forest) -> Self:
        """Become the fitted estimator of `forest`."""
        for name in (*_OF_ONE_FIT, "_views"):
            self.__dict__.pop(name, None)
        self.forest_ = forest
        self.n_features_in_, self.n_outputs_ = len(forest.schema.columns), 1
        if forest.schema.named:
            self.feature_names_in_ = np.array(forest.schema.names, dtype=object)
        return self

    def _out_of_bag(self, X: Any, sample_weight: Any) -> tuple[Array, Array]:
        """The outputs out of bag for the rows `X` of the last fit, and a mask of those to score."""
        table, records = self._predictor().table(X), [r for r in self._records if r]
        rows = np.arange(len(table))
        outputs = out_of_bag_outputs(self._fitted(), records, table, rows, self.n_jobs)
        scored = ~np.isnan(outputs.reshape(len(rows), -1)[:, 0])
        if not scored.all():
            warnings.warn(
                f"{np.count_nonzero(~scored):,} rows were in every tree's bootstrap. They are NaN "
                "out of bag, and left out of oob_score_: grow more trees.",
                stacklevel=3,
            )
        return outputs, scored & (sample_weight is None or np.asarray(sample_weight) != 0)

    def _score_out_of_bag(self, usual: Callable[..., Any], truth: Array, predicted: Array) -> None:
        metric = self.oob_score if callable(self.oob_score) else usual
        self.oob_score_ = metric(truth, predicted) if len(truth) else np.nan

    # Predicting

    def _fitted(self) -> Forest:
        if "forest_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first.")
        return self.forest_

    def _predictor(self) -> TablePredictor:
        grouping = vars(self).get("grouping_columns_", ())
        return TablePredictor(self._fitted(), type(self).__name__, grouping, self.n_jobs)

    def _outputs(self, X: Any, finish: Callable[[Array], Array] = np.asarray) -> Array:
        """The forest's outputs for `X`, with `finish` applied to each block of them."""
        return self._predictor().outputs(X, finish)

    def apply(self, X: Any) -> Array:
        """Rows × trees: the leaf that each row of `X` reaches, as a node of that tree's `tree_`."""
        return self._predictor().leaves(X)

    def decision_path(self, X: Any) -> tuple[Any, Array]:
        """A sparse matrix of rows × all trees' nodes, with 1 where a row of `X` passes.

        The second result has the column at which each tree starts, and last where all end.
        """
        return self._predictor().paths(X)

    def explain(self, X: Any, background: Any) -> Any:
        """Exact interventional SHAP values for the rows of `X`, against all rows of `background`.

        Time grows with the background, for which 50 to 100 typical rows are usual. The result has
        `values`, `base_values`, `data`, `feature_names`, `output_names` and `scale`, which names
        what the values add up to. Where shap is installed, it is a `shap.Explanation`.
        """
        return explain_table(self._fitted(), X, background, self._predictor().grouping, self.n_jobs)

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

    # The trees

    def _with_records(self) -> Fitted:
        forest = self._fitted()
        return Fitted(forest, self._records or (None,) * len(forest.trees))

    @property
    def estimator(self) -> Any:
        """An unfitted tree with this forest's settings."""
        from drf_flower.forest.tree_views import new_tree  # sklearn.tree is slow to import

        settings = TreeSettings.of_estimator(self, criterion=self._task.criteria[0])
        return new_tree(self._task, settings, self.random_state)

    @property
    def estimators_(self) -> tuple[Any, ...]:
        """A view of each tree, which predicts and has a `tree_`."""
        from drf_flower.forest.tree_views import tree_views

        if self._fitted().combiner == "softmax":
            raise AttributeError("this forest adds up log scores, so no tree predicts by itself")
        if "_views" not in vars(self):
            self._views = tree_views(self._with_records(), self._predictor().grouping)
        return self._views

    @property
    def estimators_samples_(self) -> list[Array]:
        """The rows that each tree grew on, ascending, and each as often as it was drawn."""
        records = self._with_records().records
        if not all(records):
            raise AttributeError("only the estimator that grew a tree knows its rows")
        draws = (record.draws() for record in records if record)
        return [np.repeat(np.arange(len(counts), dtype=np.int32), counts) for counts in draws]

    def __len__(self) -> int:
        return len(self._fitted().trees)

    def __getitem__(self, index: int | slice) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)

    def __bool__(self) -> bool:
        return True  # or Python would ask for the length, which an unfitted forest lacks
