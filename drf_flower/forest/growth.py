"""Growing many trees: their settings, seeds and bootstrap samples."""

import hashlib
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np

from drf_flower.forest.bins import Bins
from drf_flower.forest.compiled import Array, kernel, random_below, unsigned
from drf_flower.forest.cuts import CRITERIA, LANE_SIZE, LOW_HALF, new_search
from drf_flower.forest.grower import Data, Rules, grow_tree, new_work
from drf_flower.forest.threads import in_threads
from drf_flower.forest.trees import Rows, Trees, on_edges
from drf_flower.table.labels import positions
from drf_flower.table.limits import MAX_ROWS, MAX_TREES_TIMES_CLASSES
from drf_flower.table.schema import Label, Schema, refuse_past

_TOTAL_WEIGHT = 2**30


def check_count(name: str, value: Any, least: int, most: int = MAX_ROWS) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def _check_size(name: str, value: Any, least: int, most_share: int = 1) -> None:
    if isinstance(value, Integral):
        check_count(name, value, least)
    elif not isinstance(value, Real) or not 0 < float(value) <= most_share:
        raise ValueError(
            f"{name} must be a whole number or a share in (0, {most_share}], not {value!r}"
        )


def _rows(size: float, n_rows: int) -> int:
    return size if isinstance(size, int) else math.ceil(size * n_rows)


class Growth(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """scikit-learn's settings for growing a tree."""

    criterion: str = "gini"
    max_depth: int | None = None
    max_features: Literal["sqrt", "log2"] | int | float | None = "sqrt"
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    bootstrap: bool = True
    max_samples: int | float | None = None
    class_weight: str | tuple[tuple[Label, float], ...] | None = None

    def __post_init__(self) -> None:
        if self.criterion not in CRITERIA:
            raise ValueError(f"criterion must be one of {list(CRITERIA)}, not {self.criterion!r}")
        if self.max_depth is not None:
            check_count("max_depth", self.max_depth, 1)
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
        if not isinstance(self.class_weight, tuple | None) and not self.balanced:
            raise ValueError('class_weight must be "balanced", "balanced_subsample" or a dict')

    @classmethod
    def of(cls, regression: bool, **settings: Any) -> Self:
        """From keyword arguments as scikit-learn takes them, with the task's defaults."""
        if unknown := settings.keys() - set(cls.__struct_fields__):
            raise TypeError(f"unknown setting {min(unknown)!r}")
        defaults = {"criterion": "squared_error", "max_features": 1.0} if regression else {}
        if isinstance(settings.get("class_weight"), dict):
            settings["class_weight"] = tuple(settings["class_weight"].items())
        growth = cls(
            **defaults | msgspec.to_builtins(settings, enc_hook=lambda value: value.item())
        )
        growth.check_task(regression)
        return growth

    def check_task(self, regression: bool) -> None:
        if regression != (self.criterion == "squared_error"):
            task = "regression" if regression else "classification"
            raise ValueError(f"criterion {self.criterion!r} is not one for {task}")
        if regression and self.class_weight is not None:
            raise ValueError("class_weight is not a setting for regression")

    @property
    def balanced(self) -> bool:
        return self.class_weight in ("balanced", "balanced_subsample")

    def rules(self, n_rows: int, n_features: int, leaf_floor: int = 1) -> Rules:
        wanted = self.max_features
        if wanted is None or isinstance(wanted, str):
            wanted = int({"sqrt": math.sqrt, "log2": math.log2, None: float}[wanted](n_features))
        drawn = wanted if isinstance(wanted, int) else int(wanted * n_features)
        min_leaf = max(_rows(self.min_samples_leaf, n_rows), leaf_floor)
        return Rules(
            criterion=CRITERIA[self.criterion],
            max_depth=self.max_depth or MAX_ROWS,
            max_features=min(max(drawn, 1), n_features),
            min_split=max(_rows(self.min_samples_split, n_rows), 2 * min_leaf),
            min_leaf=min_leaf,
        )

    def class_weights(self, classes: Sequence[Label], totals: Array) -> Array:
        if self.balanced:
            return np.asarray(totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1))
        weights = np.ones(len(classes))
        if isinstance(self.class_weight, tuple):
            found = positions(classes, [label for label, _ in self.class_weight])
            for at, (label, weight) in zip(found, self.class_weight, strict=True):
                if at >= 0:
                    weights[at] = weight
                elif (found >= 0).sum() < len(classes):
                    raise ValueError(f"class_weight names {label!r}, which is not a class")
        return weights


def derive_seed(*parts: object, secret: bytes = b"") -> int:
    """63 bits that depend on the parts and the secret alone."""
    digest = hashlib.blake2b(repr((parts, secret)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def feature_order(schema: Schema) -> Array:
    """The order in which features are drawn, the same however a site orders its columns."""
    names = [name.casefold() for name in schema.names]
    return np.argsort(names, kind="stable") if schema.named else np.arange(len(names))


class Binned(NamedTuple):
    """Rows that are ready to grow trees on."""

    schema: Schema
    bins: Bins
    codes: Array  # from bin_rows
    targets: Array  # class indices, or numbers
    weights: Array | None = None  # a row of weight 0 is left out


class _Sampling(NamedTuple):
    tags: Array  # each row's class, and without a bootstrap its weight
    n_draws: int  # 0 without a bootstrap
    rows: Array  # those that can be drawn
    cumulative: Array  # their weights; empty if all are equal
    class_totals: Array  # scratch; empty unless classes are balanced in each sample
    min_rows: int


def _sampling(table: Binned, growth: Growth, leaf_floor: int) -> _Sampling:
    classes = table.schema.classes
    labels = table.targets.astype(np.int64) if classes else np.zeros(len(table.targets), np.int64)
    weights = np.ones(len(labels)) if table.weights is None else table.weights.astype(np.float64)
    per_sample = growth.bootstrap and growth.class_weight == "balanced_subsample"
    if growth.class_weight is not None and not per_sample:
        weights *= growth.class_weights(classes, np.bincount(labels, weights, len(classes)))[labels]
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("weights must be finite and not negative")
    rows = np.flatnonzero(weights)
    if len(rows) < leaf_floor:
        raise ValueError("too few rows have a weight above zero to grow a tree")
    n_draws, cumulative, tags = 0, np.empty(0), labels << 32
    if growth.bootstrap:
        n_draws = growth.max_samples if isinstance(growth.max_samples, int) else len(rows)
        if isinstance(growth.max_samples, float):
            n_draws = min(max(int(growth.max_samples * weights.sum()), 1), MAX_ROWS)
        if np.ptp(weights[rows]):
            cumulative = np.cumsum(weights[rows])
    else:
        if (weights % 1).any() or weights.sum() > _TOTAL_WEIGHT:
            weights = np.ceil(weights * (_TOTAL_WEIGHT / weights.sum()))
        tags |= weights.astype(np.int64)
    totals = np.zeros(len(classes) if per_sample else 0, np.int64)
    return _Sampling(tags, n_draws, rows.astype(np.uint32), cumulative, totals, leaf_floor)


@kernel
def _draw_sample(sampling: _Sampling, seed: int, tags: Array) -> None:
    """Weight each row by how often the bootstrap draws it."""
    rows, cumulative, totals = sampling.rows, sampling.cumulative, sampling.class_totals
    for row in range(len(tags)):
        tags[row] = sampling.tags[row]
    if not sampling.n_draws:
        return
    n_distinct = 0
    for draw in range(sampling.n_draws):
        at = random_below(seed, draw, len(rows))
        if len(cumulative):
            point = random_below(seed, draw, 2**53) * 2.0**-53 * cumulative[-1]
            at, size = 0, len(rows)
            while size > 1:
                half = size // 2
                at += half * (cumulative[unsigned(at + half - 1)] <= point)
                size -= half
        row = rows[unsigned(at)] if len(rows) < len(tags) else unsigned(at)
        n_distinct += tags[row] & LOW_HALF == 0
        tags[row] += 1
    # Even a tree that is one leaf must rest on enough distinct rows.
    at = random_below(seed, sampling.n_draws, len(rows))
    while n_distinct < sampling.min_rows:
        at = (at + 1) % len(rows)
        if tags[rows[at]] & LOW_HALF == 0:
            tags[rows[at]] += 1
            n_distinct += 1
    if len(totals):
        for label in range(len(totals)):
            totals[label] = 0
        for tag in tags:
            totals[tag >> 32] += tag & LOW_HALF
        for row in rows:
            label, count = tags[row] >> 32, tags[row] & LOW_HALF
            if count:
                weight = 1 + count * (_TOTAL_WEIGHT // len(totals)) // totals[label]
                tags[row] = label << 32 | weight


def grow_trees(
    table: Binned,
    growth: Growth,
    indices: Sequence[int],
    seed: int,
    *,
    site: str = "",
    secret: bytes = b"",
    leaf_floor: int = 1,
    n_jobs: int | None = 1,
) -> Trees:
    """Grow the trees with these indices. Each depends on its index, not on the others."""
    schema, n_rows = table.schema, len(table.targets)
    growth.check_task(regression=not schema.classes)
    refuse_past(MAX_TREES_TIMES_CLASSES, len(indices) * schema.width, "trees × classes")
    in_range = not schema.classes or ((table.targets >= 0) & (table.targets < schema.width)).all()
    if table.codes.shape != (len(table.bins.edges), n_rows) or not in_range:
        raise ValueError("the binned rows and their targets do not match")
    sampling = _sampling(table, growth, leaf_floor)
    rules = growth.rules(len(sampling.rows), len(schema.columns), leaf_floor)
    targets = np.empty(0) if schema.classes else np.array(table.targets, np.float64)
    data = Data(table.codes, table.bins.lane_start, table.bins.lane_bins, targets)
    order = feature_order(schema)

    def work(start: int, stop: int) -> list[tuple[Array, ...]]:
        memory, grown = new_work(n_rows, len(order), schema.width)
        search = new_search(min(n_rows, LANE_SIZE * schema.width), schema.width)
        own = sampling._replace(class_totals=sampling.class_totals.copy())
        trees: list[tuple[Array, ...]] = []
        for index in indices[start:stop]:
            memory.features[:] = order
            _draw_sample(
                own, derive_seed("rows", seed, site, int(index), secret=secret), memory.tags
            )
            tree_seed = derive_seed("features", seed, site, int(index))
            n_nodes, n_leaves, n_entries = grow_tree(data, rules, tree_seed, memory, search, grown)
            used = grown.gains.nonzero()[0]
            sizes = (n_nodes, n_leaves, n_entries, n_entries)
            parts = (part[:size].copy() for part, size in zip(grown, sizes, strict=False))
            trees.append((*parts, used, grown.gains[used]))
        return trees

    if not len(indices):
        return Trees.none()
    nanoseconds = 40 * len(indices) * n_rows * (rules.max_features + 2)
    shares = in_threads(work, len(indices), n_jobs, nanoseconds)
    parts = list(zip(*(tree for share in shares for tree in share), strict=True))
    nodes, sizes, columns, values, used, gains = map(np.concatenate, parts)
    tree_sizes, n_used = (np.array(list(map(len, parts[at])), np.int32) for at in (0, 4))
    del shares, parts
    leaves, importances = Rows(sizes, columns, values), Rows(n_used, used.astype(np.int32), gains)
    return on_edges(table.bins, tree_sizes, nodes, leaves, importances, site)
