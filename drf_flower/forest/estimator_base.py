"""What the scikit-learn estimators of all tasks share."""

import warnings
from collections.abc import Callable
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.utils import check_random_state

from drf_flower.checks import check_count
from drf_flower.compiled import Array
from drf_flower.forest.binning import bin_table
from drf_flower.forest.explanation import explain_table
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.hold_out import HELD_OUT_SHARE, stratified_places
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.out_of_bag import residual_rows, with_residuals
from drf_flower.forest.rare import rare_rows
from drf_flower.forest.splitter import LOW_HALF
from drf_flower.forest.storage import save_forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_TREES
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.table.encoding import (
    as_table,
    describe_features,
    encode,
    in_schema_order,
)
from drf_flower.table.unknown import grouping_columns, refuse_unknown_columns
from drf_flower.tasks.task import Combiner, Task
from drf_flower.threads import in_threads

_BLOCK_CELLS = 2**17  # predicted at once: 1 MiB of values, which stays in the cache
_TEXT_ROWS = 2**16  # looking up a text column has a fixed cost for each block


class ForestEstimator(BaseEstimator):  # type: ignore[misc]
    """A subclass names its `_task`, takes its parameters, and has `fit` and `predict`."""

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
        watched = np.empty(0, np.intp)
        if voting == "mean" and growth.bootstrap:
            watched = residual_rows(np.arange(len(table))[counted], int(seed))
        in_bag = np.empty((self.n_estimators, len(watched)), bool)

        def on_tree(index: int, sample: Array) -> None:
            in_bag[index] = sample[watched] & LOW_HALF

        indices = range(self.n_estimators)
        trees = grow_trees(binned, growth, indices, int(seed), n_jobs=self.n_jobs, on_tree=on_tree)
        if voting == "wv":
            values = encode(schema, table[held])
            scores = Forest(schema, trees).score_trees(values, targets[held], self.n_jobs)
            trees = trees.with_vote_weights(scores.vote_weights)
        forest = Forest(schema, trees, voting, grown_with=growth.storable())
        if not len(watched):
            return forest
        values = encode(schema, getattr(table, "iloc", table)[watched])
        return with_residuals(forest, values, targets[watched], in_bag, self.n_jobs)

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
