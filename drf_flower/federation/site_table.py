"""A site's table as its operator gave it: what the site says of it, and how it is encoded."""

import logging
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.people import count_people, number_people
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Description, Refused
from drf_flower.federation.screening import Finding, person_column, screen
from drf_flower.limits import GUARDED_FLOOR, MAX_ROWS
from drf_flower.schema import Schema
from drf_flower.table.columns import Features, Label
from drf_flower.table.encoding import (
    as_table,
    describe_for_encoding,
    encode,
    encode_columns,
    match_names,
    split_off_group,
)
from drf_flower.table.labels import WrongTask
from drf_flower.table.reading import fold
from drf_flower.tasks.task import FollowUp, Task

# What a site tells its own operator about its rows. None of it is sent.
remarks = logging.getLogger("drf_flower.rows")


def people_by_any_sign(table: "SiteTable") -> Array | None:
    """The `table`'s people. Even under the open policy, an identifier that repeats names them."""
    if table.people is not None or table.policy.screens or len(table.table) < GUARDED_FLOOR:
        return table.people
    return SiteTable(table.name, table.table, table.y, SitePolicy(secret=b"", folder=None)).people


def split_off_people(table: Any, group: str | None) -> tuple[Any, Array | None]:
    """The `table` without its column `group`, and the number of each row's person in it."""
    if group is None:
        return table, None
    table, names = split_off_group(table, group)
    people = names.factorize()[0]
    if (people < 0).any():
        raise ValueError(f"column {group!r} names no person in {(people < 0).sum():,} rows")
    return table, people


def _rounded_up(n_rows: int) -> int:
    """`n_rows` to two digits and to whole tens, so that one row more or less seldom shows."""
    step = 10 ** max(1, len(str(n_rows)) - 2)
    return int(min(-(-n_rows // step) * step, MAX_ROWS))


class SiteTable:
    """The rows `X` and targets `y` of the site called `name`, screened by its `policy`.

    The column that `group` names is no feature. It tells which rows are one person's.
    """

    def __init__(
        self, name: str, X: Any, y: Any, policy: SitePolicy, group: str | None = None
    ) -> None:
        self.name, self.y, self.policy, self._group = name, y, policy, group
        if len(X) < policy.leaf_floor:
            raise Refused("it has too few rows" if policy.screens else "it has no rows")
        self.table, self._named_people = split_off_people(as_table(X), group)
        if y is None or len(y) != len(self.table):
            raise ValueError(f"X has {len(self.table):,} rows, and y must have as many")

    @cached_property
    def _features_and_cells(self) -> tuple[Features, list[Any]]:
        return describe_for_encoding(self.table)

    @property
    def _features(self) -> Features:
        """All of the table's columns and categories, which stay here."""
        return self._features_and_cells[0]

    def _encoded(self, features: Features) -> Array:
        """The table under its own `features`, with all of their categories or some."""
        cells = self._features_and_cells[1]
        return (
            encode_columns(features, cells, len(self.table))
            if cells
            else encode(features, self.table)
        )

    @cached_property
    def _values(self) -> Array:
        return self._encoded(self._features)

    def _screen(self, people: Array | None) -> dict[int, Finding]:
        """What each column looks like that is no plain feature, by its index."""
        if not self.policy.screens:
            return {}
        features, kept = self._features, set(map(fold, self.policy.keep_columns))
        findings = {
            at: screen(column, self._values[:, at], people, self.policy.leaf_floor, features.named)
            for at, column in enumerate(features.columns)
            if fold(column.name) not in kept
        }
        return {at: finding for at, finding in findings.items() if finding}

    @cached_property
    def _first_findings(self) -> dict[int, Finding]:
        return self._screen(self._named_people)

    @cached_property
    def found_group(self) -> str | None:
        """Where no group is named, the screened identifier that repeats and so stands for one."""
        if self._group is not None or not self._first_findings:
            return None
        at = person_column(self._first_findings, self._values)
        return None if at is None else self._features.names[at]

    @cached_property
    def people(self) -> Array | None:
        """Each row's person, numbered from 0. None if each row is a person."""
        if self.found_group is None:
            return self._named_people
        return number_people(self._values[:, self._features.names.index(self.found_group)])

    @cached_property
    def withheld(self) -> tuple[str, ...]:
        """The columns that look like identifiers or free text."""
        by_people = self._screen(self.people) if self.found_group else {}
        return tuple(self._features.names[at] for at in sorted(self._first_findings | by_people))

    def _common(self, codes: Array, n_codes: int) -> Array:
        """Those of `n_codes` that the floor's number of people hold, by the rows' `codes`."""
        return np.flatnonzero(count_people(codes, self.people, n_codes) >= self.policy.leaf_floor)

    @cached_property
    def _blank(self) -> tuple[str, ...]:
        """The columns in which too few people have a value."""
        return tuple(
            name
            for name, values in zip(self._features.names, self._values.T, strict=True)
            if not len(self._common(np.where(np.isnan(values), -1, 0), 1))
        )

    @property
    def silent(self) -> set[str]:
        """The columns from which the site's own trees take nothing."""
        return {*self.withheld, *self._blank}

    @cached_property
    def described(self) -> Features:
        """The columns, with only the categories that the site names."""
        if not self.policy.screens:
            return self._features
        columns = []
        for column, codes in zip(self._features.columns, self._values.T, strict=True):
            if texts := column.categories:
                common = () if column.name in self.withheld else self._common(codes, len(texts))
                column = replace(column, categories=tuple(texts[at] for at in common))
            columns.append(column)
        return replace(self._features, columns=tuple(columns))

    @cached_property
    def described_values(self) -> Array:
        """The rows, encoded by `described`."""
        same = self.described == self._features
        return self._values if same else self._encoded(self.described)

    def _follow_up(self, task: type[Task]) -> FollowUp:
        if self.people is None or not self.policy.screens:
            return task.follow_up(self.y, self.policy.leaf_floor)
        firsts = np.unique(self.people, return_index=True)[1]
        return task.follow_up(self.y, self.policy.leaf_floor, firsts)

    def _classes(self, task: type[Task]) -> tuple[Label, ...]:
        try:
            bound = task.of(self.y)
        except WrongTask as error:
            raise Refused(str(error)) from None
        if not bound.classes or not self.policy.screens:
            return bound.classes
        return tuple(bound.classes[at] for at in self._common(bound.encode(self.y), bound.width))

    @property
    def told_rows(self) -> int:
        """The number of rows, as the site may tell it."""
        return _rounded_up(len(self.table)) if self.policy.screens else len(self.table)

    def describe(self, task: type[Task]) -> Description:
        """What the site says at the start of a run of `task`. It names nothing under its floor."""
        if self.withheld:
            message = "Site %s leaves out %s: they look like identifiers or free text."
            remarks.warning(message, self.name, ", ".join(map(repr, self.withheld)))
        if self.found_group:
            message = "Site %s takes rows with the same %r for one person's. group= changes that."
            remarks.warning(message, self.name, self.found_group)
        return Description(
            columns=self.described.columns,
            classes=self._classes(task),
            named=self.described.named,
            rows=self.told_rows,
            leaf_floor=self.policy.leaf_floor,
            blank=self._blank,
            withheld=self.withheld,
            follow_up=self._follow_up(task),
        )

    def encode(self, schema: Schema) -> tuple[Array, Array]:
        """The values and targets under `schema`. Silent columns are missing throughout."""
        kept = set(map(fold, self.policy.keep_columns))
        hidden = [n for n in self.silent if fold(n) not in kept] if self.policy.screens else []
        table = self._without_values(hidden) if hidden else self.table
        values, targets = encode(schema, table), schema.task.encode(self.y)
        if n_unused := np.count_nonzero(~schema.task.usable(targets)):
            message = "Site %s: %d rows do not train, since no site or schema names their class."
            remarks.warning(message, self.name, n_unused)
        if self.policy.screens:
            self._remark_on_unnamed_categories(schema, values)
        return values, targets

    def _without_values(self, names: list[str]) -> Any:
        if isinstance(self.table, np.ndarray):
            return np.where(np.isin(self._features.names, names), np.nan, self.table)
        table = self.table.copy(deep=False)
        for name in names:
            table.isetitem(self._features.names.index(name), np.full(len(table), np.nan))
        return table

    def _remark_on_unnamed_categories(self, schema: Schema, values: Array) -> None:
        names = self._features.names
        by_name = schema.named and self._features.named
        places = match_names(schema.names, names) if by_name else range(len(names))
        for column, agreed, at in zip(schema.columns, values.T, places, strict=True):
            if column.kind == "category" and at is not None and names[at] not in self.withheld:
                lost = np.count_nonzero(np.isnan(agreed) & ~np.isnan(self._values[:, at]))
                if lost:
                    message = "Site %s: %d rows count as missing in %r, whose value no site names."
                    remarks.warning(message, self.name, lost, column.name)
