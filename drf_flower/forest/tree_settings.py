"""The settings that shape a tree, under scikit-learn's names."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, Self

import msgspec
import numpy as np

from drf_flower.checks import check_count
from drf_flower.compiled import Array
from drf_flower.forest.grower import Rules
from drf_flower.forest.splitter import CRITERIA
from drf_flower.limits import MAX_BINS, MAX_ROWS
from drf_flower.table.columns import Label
from drf_flower.table.labels import positions
from drf_flower.tasks.task import Task


def _check_size(name: str, value: Any, least: int, most_share: int = 1) -> None:
    if isinstance(value, Integral):
        check_count(name, value, least)
    elif not isinstance(value, Real) or not 0 < float(value) <= most_share:
        raise ValueError(
            f"{name} must be a whole number or a share in (0, {most_share}], not {value!r}"
        )


def _plain(value: Any) -> Any:
    """`value` with Python's own numbers and strings in place of NumPy's."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _rows(size: float, n_rows: int) -> int:
    return size if isinstance(size, int) else math.ceil(size * n_rows)


class TreeSettings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The parameters of RandomForestClassifier that shape a single tree, with its defaults.

    A dict of class weights is held as pairs. Settings from outside must pass `check`.
    """

    criterion: str = "gini"
    max_depth: int | None = None
    max_features: Literal["sqrt", "log2"] | int | float | None = "sqrt"
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    bootstrap: bool = True
    max_samples: int | float | None = None
    class_weight: str | tuple[tuple[Label, float], ...] | None = None
    max_bins: int | None = None

    @classmethod
    def of(cls, task: type[Task], **parameters: Any) -> Self:
        """Checked settings from `parameters` as scikit-learn takes them, with `task`'s defaults."""
        if unknown := parameters.keys() - set(cls.__struct_fields__):
            raise TypeError(f"unknown setting {min(unknown)!r}")
        defaults = {"criterion": task.criteria[0], "max_features": task.max_features}
        settings = cls._from_parameters(defaults | parameters)
        settings.check(task)
        return settings

    @classmethod
    def of_estimator(cls, estimator: Any) -> Self:
        """Those of any scikit-learn forest `estimator`, even if we could not grow with them."""
        given = vars(estimator)
        return cls._from_parameters({n: given[n] for n in cls.__struct_fields__ if n in given})

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any]) -> Self:
        if isinstance(parameters.get("class_weight"), dict):
            parameters["class_weight"] = tuple(parameters["class_weight"].items())
        return cls(**{name: _plain(value) for name, value in parameters.items()})

    def storable(self) -> Self | None:
        """These settings as a model file gives them back, or None if it cannot hold them.

        They are only a record, so an odd one must not make a model that cannot be opened.
        """
        try:
            return msgspec.json.decode(msgspec.json.encode(self), type=type(self))
        except (TypeError, msgspec.ValidationError):
            return None

    def parameters(self) -> dict[str, Any]:
        """The settings as an estimator takes them."""
        pairs = self.class_weight
        weights = dict(pairs) if isinstance(pairs, tuple) else pairs
        return msgspec.structs.asdict(self) | {"class_weight": weights}

    def check(self, task: type[Task]) -> None:
        """Raise ValueError unless trees for `task` can grow under these settings."""
        if self.criterion not in task.criteria:
            raise ValueError(
                f"criterion {self.criterion!r} is not one for {task.name}: "
                f"use one of {list(task.criteria)}"
            )
        if self.max_depth is not None:
            check_count("max_depth", self.max_depth, 1)
        if self.max_bins is not None:
            check_count("max_bins", self.max_bins, 2, MAX_BINS)
        if self.max_features not in ("sqrt", "log2", None):
            _check_size('max_features, unless "sqrt" or "log2",', self.max_features, 1)
        _check_size("min_samples_split", self.min_samples_split, 2)
        _check_size("min_samples_leaf", self.min_samples_leaf, 1)
        if not isinstance(self.bootstrap, bool):
            raise ValueError(f"bootstrap must be True or False, not {self.bootstrap!r}")
        if self.max_samples is not None:
            _check_size("max_samples", self.max_samples, 1, most_share=100)
            if not self.bootstrap:
                raise ValueError("max_samples needs bootstrap=True")
        if self.class_weight is not None and task.statistic != "counts":
            raise ValueError(f"class_weight is not a setting for {task.name}")
        if not isinstance(self.class_weight, tuple | None) and not self.balanced:
            raise ValueError('class_weight must be "balanced", "balanced_subsample" or a dict')

    @property
    def balanced(self) -> bool:
        """Whether class weights follow from the classes' sizes."""
        return self.class_weight in ("balanced", "balanced_subsample")

    def with_floor(self, leaf_floor: int, n_rows: int) -> Self:
        """These settings, with at least `leaf_floor` of the `n_rows` rows in every leaf."""
        if _rows(self.min_samples_leaf, n_rows) >= leaf_floor:
            return self
        return msgspec.structs.replace(self, min_samples_leaf=leaf_floor)

    def rules(self, n_rows: int, n_features: int) -> Rules:
        """The settings as whole numbers, for a table of `n_rows` × `n_features`."""
        wanted = self.max_features
        if wanted is None or isinstance(wanted, str):
            wanted = int({"sqrt": math.sqrt, "log2": math.log2, None: float}[wanted](n_features))
        drawn = wanted if isinstance(wanted, int) else int(wanted * n_features)
        min_leaf = _rows(self.min_samples_leaf, n_rows)
        return Rules(
            criterion=CRITERIA[self.criterion],
            max_depth=self.max_depth or MAX_ROWS,
            max_features=min(max(drawn, 1), n_features),
            min_split=max(_rows(self.min_samples_split, n_rows), 2 * min_leaf),
            min_leaf=min_leaf,
        )

    def class_weights(self, classes: Sequence[Label], totals: Array) -> Array:
        """The weight of each of the `classes`, whose rows weigh `totals` without it."""
        if self.balanced:
            return np.asarray(totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1))
        weights = np.ones(len(classes))
        if isinstance(self.class_weight, tuple):
            indices = positions(classes, [label for label, _ in self.class_weight])
            for at, (label, weight) in zip(indices, self.class_weight, strict=True):
                if at >= 0:
                    weights[at] = weight
                elif (indices >= 0).sum() < len(classes):
                    raise ValueError(f"class_weight names {label!r}, which is not a class")
        return weights
