"""The settings that shape a tree, under scikit-learn's names."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, Self

import msgspec
import numpy as np

from drf_flower.checks import check_count, require
from drf_flower.compiled import Array
from drf_flower.forest.constraints import Constraints
from drf_flower.forest.frontier import new_frontier
from drf_flower.forest.splitter import CRITERIA, ENTROPY, LOW_HALF
from drf_flower.forest.workspace import Rules
from drf_flower.limits import MAX_BINS, MAX_ROWS
from drf_flower.table.columns import Label
from drf_flower.table.labels import positions
from drf_flower.tasks.task import Task

# What only the estimators take. Training across sites or ranks refuses these.
CONSTRAINTS = (
    "max_leaf_nodes",
    "min_impurity_decrease",
    "min_weight_fraction_leaf",
    "monotonic_cst",
)
_MORE_CRITERIA = {"regression": ("friedman_mse", "poisson")}


def _check_size(name: str, value: Any, least: int, most_share: int = 1) -> None:
    if isinstance(value, Integral):
        check_count(name, value, least)
    elif not isinstance(value, Real) or not 0 < float(value) <= most_share:
        raise ValueError(
            f"{name} must be a whole number or a share in (0, {most_share}], not {value!r}"
        )


def _check_range(name: str, value: Any, most: float) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise ValueError(f"{name} must be a number from 0 to {most}, not {value!r}")


def _plain(value: Any) -> Any:
    """`value` with Python's own numbers and strings in place of NumPy's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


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
    max_leaf_nodes: int | None = None
    # Not 0.0: msgspec leaves a default out only if it is the same object, as a small int always is.
    min_impurity_decrease: float = 0
    min_weight_fraction_leaf: float = 0
    monotonic_cst: tuple[int | float, ...] | None = None

    def __repr__(self) -> str:
        # A guarded site's trees and ledger follow from this text, so unset constraints stay out.
        names = [name for name in self.__struct_fields__ if name not in CONSTRAINTS]
        shown = (f"{name}={getattr(self, name)!r}" for name in names + self._set_constraints)
        return f"TreeSettings({', '.join(shown)})"

    @property
    def _set_constraints(self) -> list[str]:
        return [n for n in CONSTRAINTS if getattr(self, n) != getattr(TreeSettings(), n)]

    @classmethod
    def of(cls, task: type[Task], **parameters: Any) -> Self:
        """Checked settings from `parameters` as scikit-learn takes them, with `task`'s defaults."""
        if unknown := parameters.keys() - set(cls.__struct_fields__):
            raise TypeError(f"unknown setting {min(unknown)!r}")
        defaults = {"criterion": task.criteria[0], "max_features": task.max_features}
        defaults["min_samples_leaf"] = task.min_samples_leaf
        settings = cls._from_parameters(defaults | parameters)
        settings.check(task)
        return settings

    @classmethod
    def of_estimator(cls, estimator: Any, **defaults: Any) -> Self:
        """Those of any scikit-learn forest `estimator`, even if we could not grow with them.

        `defaults` stand in for parameters that it does not take.
        """
        given = defaults | vars(estimator)
        return cls._from_parameters({n: given[n] for n in cls.__struct_fields__ if n in given})

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any]) -> Self:
        if isinstance(parameters.get("class_weight"), dict):
            parameters["class_weight"] = tuple(parameters["class_weight"].items())
        plain = {name: _plain(value) for name, value in parameters.items()}
        for name in ("min_impurity_decrease", "min_weight_fraction_leaf"):
            if plain.get(name) == 0:
                del plain[name]
        return cls(**plain)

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
        return msgspec.structs.asdict(self) | {
            "class_weight": weights,
            "min_impurity_decrease": float(self.min_impurity_decrease),
            "min_weight_fraction_leaf": float(self.min_weight_fraction_leaf),
            "monotonic_cst": self.monotonic_cst and list(self.monotonic_cst),
        }

    def check(self, task: type[Task]) -> None:
        """Raise ValueError unless sites or ranks can grow trees for `task` under these settings."""
        refused = self._set_constraints
        if self.criterion in _MORE_CRITERIA.get(task.name, ()):
            refused.append(f"criterion {self.criterion!r}")
        if refused:
            raise ValueError(
                f"only an estimator's own fit takes {' and '.join(refused)}: "
                "training across sites or ranks does not"
            )
        self._check_values(task, task.criteria)

    def check_for_estimator(self, task: type[Task]) -> None:
        """As `check`, for an estimator's own fit, which takes more."""
        self._check_values(task, task.criteria + _MORE_CRITERIA.get(task.name, ()))
        if self.max_leaf_nodes is not None:
            check_count("max_leaf_nodes", self.max_leaf_nodes, 2)
        _check_range("min_impurity_decrease", self.min_impurity_decrease, math.inf)
        _check_range("min_weight_fraction_leaf", self.min_weight_fraction_leaf, 0.5)
        if (signs := self.monotonic_cst) is not None:
            fits = isinstance(signs, tuple) and all(sign in (-1, 0, 1) for sign in signs)
            require(fits, "monotonic_cst must list 1, -1 or 0 for each column")

    def check_table(self, n_features: int, n_classes: int, amounts: Array) -> None:
        """Raise ValueError unless these settings suit a table whose rows add these `amounts`."""
        if (signs := self.monotonic_cst) is not None:
            if len(signs) != n_features:
                raise ValueError(f"monotonic_cst has {len(signs)} items for {n_features} columns")
            require(n_classes <= 2, f"monotonic_cst needs two classes, and y has {n_classes}")
        if self.criterion == "poisson" and not amounts.max() > 0 <= amounts.min():
            raise ValueError('criterion "poisson" needs a y that is never negative, and not all 0')

    def _check_values(self, task: type[Task], criteria: Sequence[str]) -> None:
        if self.criterion not in criteria:
            raise ValueError(
                f"criterion {self.criterion!r} is not one for {task.name}: "
                f"use one of {list(criteria)}"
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

    @property
    def needs_constraints(self) -> bool:
        """Whether the grower must be given `constraints`."""
        return bool(self._set_constraints) or self.criterion == "poisson"

    def constraints(self, sample: Array, n_features: int) -> Constraints:
        """Those of a tree on `n_features` with this `sample`."""
        weight, n_nodes = int((sample & LOW_HALF).sum()), 2 * len(sample)
        # scikit-learn measures entropy in bits. A split may fall short by its rounding error.
        unit = math.log(2) if CRITERIA[self.criterion] == ENTROPY else 1.0
        min_gain = self.min_impurity_decrease * weight * unit * (1 - 1e-12)
        bounds = np.empty((n_nodes, 2))
        bounds[0] = -np.inf, np.inf
        return Constraints(
            min_weight=math.ceil(self.min_weight_fraction_leaf * weight),
            min_gain=min_gain or -math.inf,
            max_leaves=self.max_leaf_nodes or 0,
            directions=np.array(self.monotonic_cst or np.zeros(n_features), np.int64),
            bounds=bounds,
            frontier=new_frontier(n_nodes if self.max_leaf_nodes else 0),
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
