"""The survival forest, with the conventions of scikit-survival."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils import check_consistent_length

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest.estimator_base import ForestEstimator
from drf_flower.forest.model import Forest
from drf_flower.tasks.survival import Survival
from drf_flower.tasks.time_grid import hazards_of
from drf_flower.tasks.time_to_event import concordance, read_targets, times_and_events


@dataclass(frozen=True, eq=False)
class StepFunction:
    """A curve that is `start` before the first time in `x`, and `y[i]` from `x[i]` on."""

    x: Array
    y: Array
    start: float

    @property
    def domain(self) -> tuple[float, float]:
        """The times that training covered. Later ones get the last value."""
        return 0.0, float(self.x[-1])

    def __call__(self, times: Any) -> Any:
        """The curve at one or several `times`."""
        require(not np.isnan(times).any(), "a time is NaN")
        return np.append(self.start, self.y)[self.x.searchsorted(times, "right")]


class RandomSurvivalForest(ForestEstimator):
    """A random forest for a time to an event, with censored rows.

    Args:
        n_estimators: The number of trees.
        max_depth: The longest path in a tree; by default there is no limit.
        min_samples_split: The fewest distinct rows that are split, or their share of all rows.
        min_samples_leaf: The same for a leaf.
        max_features: How many features a split considers: "sqrt", "log2", a number or a share.
        bootstrap: Whether each tree draws its rows with replacement.
        max_samples: How many it draws, or their share of all rows.
        max_bins: The most bins of a feature.
        n_jobs: Threads, with -1 for all cores. They change no result.
        random_state: A seed or a RandomState.

    Attributes:
        unique_times_: The times that curves are known at: at most 64, chosen from those of `y`.
    """

    _task = Survival

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 6,
        min_samples_leaf: float = 3,
        max_features: str | float | None = "sqrt",
        bootstrap: bool = True,
        max_samples: float | None = None,
        max_bins: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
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
        """Grow the forest on the table `X`, and return self.

        `y` is a structured array of (event, time), or a DataFrame with the columns time and event.
        `sample_weight` has a weight for each row. A row of weight 0 is as if absent.
        """
        task, targets = Survival.of(y), read_targets(y)
        task.check_targets(targets)
        return self._adopt(self._grow(X, targets, task, targets, sample_weight, "curve"))

    def _adopt(self, forest: Forest) -> Self:
        self.unique_times_ = np.array(forest.schema.times)
        return super()._adopt(forest)

    def predict(self, X: Any) -> Array:
        """The risk of each row of `X`. A higher one means a sooner event."""
        return self._predictor().risks(X)

    def _curves(
        self, X: Any, of_hazards: Callable[[Array], Array], start: float, as_array: bool
    ) -> Array:
        curves = self._outputs(X, lambda outputs: of_hazards(hazards_of(outputs[:, 1:])))
        if as_array:
            return curves
        return np.array([StepFunction(self.unique_times_, curve, start) for curve in curves])

    def predict_survival_function(self, X: Any, return_array: bool = False) -> Array:
        """Each row of `X`'s chance of no event yet: functions of time, or rows × `unique_times_`.

        `return_array` chooses the second form.
        """
        return self._curves(X, lambda hazards: (1 - hazards).cumprod(axis=1), 1.0, return_array)

    def predict_cumulative_hazard_function(self, X: Any, return_array: bool = False) -> Array:
        """The cumulative hazard of each row of `X`; `return_array` as for the survival function."""
        return self._curves(X, lambda hazards: hazards.cumsum(axis=1), 0.0, return_array)

    def score(self, X: Any, y: Any) -> float:
        """Harrell's C-index of the risks of `X` against `y`: 0.5 is chance, and 1 is perfect."""
        risks, targets = self.predict(X), read_targets(y)
        check_consistent_length(risks, targets)
        found = concordance(risks, *times_and_events(targets), np.ones(len(risks)))
        if found is None:
            raise ValueError("the C-index needs an event that comes before another row's time")
        return found[0]
