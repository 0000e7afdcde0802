"""Rows dealt out to sites, with validation and test rows set aside."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
import pandas as pd

from drf_flower import partition
from drf_flower.compiled import Array
from drf_flower.federation.people import number_people
from drf_flower.forest.hold_out import HELD_OUT_SHARE, stratified_places
from drf_flower.seeds import derive_seed
from drf_flower.study import Division
from drf_flower.table.categories import stack_tables
from drf_flower.table.columns import Label, as_text
from drf_flower.table.encoding import match_names
from drf_flower.table.reading import fold
from drf_flower.tasks import find_task
from drf_flower.tasks.task import Task

PARTITIONS = ("uniform", "by_feature", "sized", "skellam", "dirichlet")
VALIDATION_SHARE = 0.1
_TRAIN, _VALIDATION, _TEST = _ROLES = range(3)

Pair = tuple[pd.DataFrame, pd.Series]


def pool(pairs: Iterable[Pair]) -> Pair:
    """One table of the rows of all `pairs`, with columns matched by name."""
    tables, targets = zip(*pairs, strict=True)
    spelling = {fold(name): name for X in tables for name in X.columns}
    renamed = [X.rename(columns=lambda name: spelling[fold(name)]) for X in tables]
    return stack_tables(renamed), pd.concat(targets, ignore_index=True)


def _column(X: pd.DataFrame, name: str) -> str:
    (at,) = match_names([name], list(X.columns))
    if at is None:
        raise ValueError(f"there is no column {name!r} to make sites by")
    return str(X.columns[at])


def _by_value(X: pd.DataFrame, column: str) -> dict[str, Array]:
    parts, values = partition.by_feature(X, column), X[column]
    firsts = values.iloc[[rows[0] for rows in parts]].tolist()
    names = ["(missing)" if pd.isna(value) else as_text(value) for value in firsts]
    return dict(zip(names, parts, strict=True))


def sites_by_column(X: pd.DataFrame, y: pd.Series, name: str) -> dict[str, Pair]:
    """One site of `X` and `y` for each value of the column `name`, which is then no feature."""
    column = _column(X, name)
    features = X.drop(columns=column)
    return {site: (features.iloc[at], y.iloc[at]) for site, at in _by_value(X, column).items()}


def _strata(y: pd.Series, task: str) -> Array:
    strata = find_task(task).strata(y)
    return partition.deciles(strata) if strata.dtype.kind == "f" else strata


def _identifiers(X: pd.DataFrame, group: str | None) -> pd.Series | None:
    """The column `group` of `X`, if there is one. A site says so itself if it lacks one."""
    at = None if group is None else match_names([group], list(X.columns))[0]
    return None if at is None else X.iloc[:, at]


def _people(identifiers: pd.Series | None) -> Array | None:
    if identifiers is None:
        return None
    codes = identifiers.factorize()[0]
    return number_people(np.where(codes < 0, np.nan, codes))


def _roles(strata: Array, seed: int, people: Array | None = None) -> Array:
    places = stratified_places(strata, seed, people)
    return np.select([places < HELD_OUT_SHARE, places > 1 - VALIDATION_SHARE], [_TEST, _VALIDATION])


def _numbered(parts: Iterable[Array]) -> dict[str, Array]:
    return {str(at): rows for at, rows in enumerate(parts)}


def _by_feature(X: pd.DataFrame, feature: str, n_sites: int) -> dict[str, Array]:
    if not feature:
        raise ValueError("partitions by_feature and sized need a feature to make sites by")
    column = _column(X, feature)
    if pd.api.types.is_numeric_dtype(X[column]) and X[column].nunique(dropna=False) > n_sites:
        return _numbered(partition.by_feature(X, column, n_sites))
    return _by_value(X, column)


class Split(msgspec.Struct, frozen=True, dict=True):
    """70% of the rows train, 10% validate and 20% test, stratified by class or target decile.

    Args:
        task: The task's name.
        train: Each site's training rows.
        validation: The rows on which choices are made, pooled.
        test: Each site's test rows.
        whole: Each site's rows of all three kinds, if they are known.
        group: The column that names people, if any.
        declared: The task with its classes, if those are known apart from the rows.
    """

    task: str
    train: dict[str, Pair]
    validation: Pair
    test: dict[str, Pair]
    whole: dict[str, Pair] = {}
    group: str | None = None
    declared: Task | None = None

    @classmethod
    def of_sites(
        cls, sites: Mapping[str, Pair], task: str, seed: int, group: str | None = None
    ) -> Self:
        """For `sites` that are given: each sets aside rows of its own, by `task` and `seed`.

        Rows with the same value in the column `group` get one role, even at different sites.
        """
        roles, role_of = {}, dict[str, int]()
        for name, (X, y) in sites.items():
            identifiers, site_seed = _identifiers(X, group), derive_seed("split", seed, name)
            roles[name] = _roles(_strata(y, task), site_seed, _people(identifiers))
            for row, person in enumerate(() if identifiers is None else identifiers.tolist()):
                if not pd.isna(person):
                    roles[name][row] = role_of.setdefault(as_text(person), roles[name][row])
        return cls._of(sites, roles, task, group)

    @classmethod
    def of_partition(
        cls, table: Pair, division: Division, task: str, seed: int, group: str | None = None
    ) -> Self:
        """For rows that are dealt out. Every partition sets the same aside, so results compare.

        Args:
            table: All rows.
            division: How to deal them. by_feature makes a site of each value, or quantile bins if
                a numeric column has more values than there are sites. sized gives random rows to
                sites of by_feature's sizes.
            task: The task's name.
            seed: It fixes both the dealing and the rows that are set aside.
            group: A column that names people, whose rows are dealt and set aside together.
        """
        name, n_sites, feature = division.partition, division.sites, division.feature
        X, y = table
        people = _people(_identifiers(X, group))
        if people is not None:  # each person's first row stands for them
            firsts = np.unique(people, return_index=True)[1]
            X, y = X.iloc[firsts], y.iloc[firsts]
        strata, rng = _strata(y, task), np.random.default_rng(derive_seed("partition", seed))
        roles = _roles(strata, derive_seed("split", seed))
        if name == "uniform":
            groups = [np.flatnonzero(roles == role) for role in _ROLES]
            dealt = [[g[at] for at in partition.uniform(len(g), n_sites, rng)] for g in groups]
            parts = _numbered(map(np.concatenate, zip(*dealt, strict=True)))
        elif name == "by_feature":
            parts = _by_feature(X, feature, n_sites)
        elif name == "sized":
            swapped = np.arange(len(y))
            for role in _ROLES:
                swapped[roles == role] = rng.permutation(swapped[roles == role])
            parts = _numbered(swapped[at] for at in _by_feature(X, feature, n_sites).values())
        elif name == "skellam":
            parts = _numbered(partition.skellam(strata, n_sites, division.mu, rng))
        elif name == "dirichlet":
            parts = _numbered(partition.dirichlet(strata, n_sites, division.alpha, rng))
        else:
            raise ValueError(f"the partition must be one of {', '.join(PARTITIONS)}, not {name!r}")
        if people is not None:
            (X, y), roles = table, roles[people]
            parts = {site: np.flatnonzero(np.isin(people, at)) for site, at in parts.items()}
        sites = {site: (X.iloc[at], y.iloc[at]) for site, at in parts.items()}
        return cls._of(sites, {site: roles[at] for site, at in parts.items()}, task, group)

    @classmethod
    def _of(
        cls, sites: Mapping[str, Pair], roles: Mapping[str, Array], task: str, group: str | None
    ) -> Self:
        train, validation, test = (
            {name: (X[roles[name] == r], y[roles[name] == r]) for name, (X, y) in sites.items()}
            for r in _ROLES
        )
        split = cls(task, train, pool(validation.values()), test, dict(sites), group)
        if not len(split.validation[1]):
            raise ValueError("there are too few rows to set any aside for validation")
        return split

    def people(self, X: pd.DataFrame) -> Array | None:
        """The person of each row of `X`, numbered from 0. None if each row is a person."""
        return _people(_identifiers(X, self.group))

    @cached_property
    def all_train(self) -> Pair:
        """All sites' training rows together."""
        return pool(self.train.values())

    @cached_property
    def all_test(self) -> Pair:
        """All sites' test rows together."""
        return pool(self.test.values())

    @cached_property
    def target(self) -> Task:
        """The task with the classes of all rows, of which a forest may know only some."""
        if self.declared is not None:
            return self.declared
        parts = [y for _, y in (*self.train.values(), self.validation, self.all_test) if len(y)]
        return find_task(self.task).of(pd.concat(parts))

    @property
    def classes(self) -> tuple[Label, ...]:
        """The labels of all rows, in the order that tallies count them."""
        return self.target.classes
