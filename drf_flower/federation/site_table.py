"""A site's table as its operator gave it: what the site says of it, and how it is encoded."""

import logging
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Description, Refused
from drf_flower.federation.screening import is_identifying
from drf_flower.schema import Schema
from drf_flower.table.columns import Features
from drf_flower.table.encoding import as_table, describe_features, encode, match_names, names_of
from drf_flower.table.labels import WrongTask
from drf_flower.table.reading import fold
from drf_flower.tasks.task import Task

# What a site tells its own operator about its rows. None of it is sent.
remarks = logging.getLogger("drf_flower.rows")


def split_off_people(table: Any, group: str | None) -> tuple[Any, Array | None]:
    """The `table` without its column `group`, and the number of each row's person in it."""
    if group is None:
        return table, None
    (at,) = match_names([group], names_of(table) or [])
    if at is None:
        raise ValueError(f"there is no column {group!r} to tell people by")
    people = table.iloc[:, at].factorize()[0]
    if (people < 0).any():
        raise ValueError(f"column {group!r} names no person in {(people < 0).sum():,} rows")
    return table.drop(columns=table.columns[at]), people


class SiteTable:
    """The rows `X` and targets `y` of the site called `name`, screened by its `policy`.

    The column that `group` names is no feature. It gives `people`: each row's person, from 0.
    """

    def __init__(
        self, name: str, X: Any, y: Any, policy: SitePolicy, group: str | None = None
    ) -> None:
        self.name, self.y, self.policy = name, y, policy
        if len(X) < policy.leaf_floor:
            raise Refused("it has too few rows" if policy.screens else "it has no rows")
        self.table, self.people = split_off_people(as_table(X), group)
        if y is None or len(y) != len(self.table):
            raise ValueError(f"X has {len(self.table):,} rows, and y must have as many")

    @cached_property
    def _features(self) -> Features:
        """All of the table's columns and categories, which stay here."""
        return describe_features(self.table)

    @cached_property
    def _values(self) -> Array:
        return encode(self._features, self.table)

    @cached_property
    def withheld(self) -> tuple[str, ...]:
        """The columns that look like identifiers or free text."""
        if not self.policy.screens:
            return ()
        features, kept = self._features, set(map(fold, self.policy.keep_columns))
        return tuple(
            column.name
            for column, values in zip(features.columns, self._values.T, strict=True)
            if fold(column.name) not in kept
            and is_identifying(column, values, self.policy.leaf_floor, features.named)
        )

    def describe(self, task: type[Task]) -> Description:
        """What the site says at the start of a run of `task`. It names nothing under its floor."""
        features, floor = self._features, self.policy.leaf_floor
        if self.withheld:
            message = "Site %s leaves out %s: they look like identifiers or free text."
            remarks.warning(message, self.name, ", ".join(map(repr, self.withheld)))
        columns = []
        for column, codes in zip(features.columns, self._values.T, strict=True):
            if column.categories and floor > 1:
                counts = np.bincount(codes[codes >= 0].astype(np.intp))
                common = np.flatnonzero((counts >= floor) & (column.name not in self.withheld))
                column = replace(column, categories=tuple(column.categories[at] for at in common))
            columns.append(column)
        try:
            classes = task.of(self.y, floor).classes
        except WrongTask as error:
            raise Refused(str(error)) from None
        blank = np.flatnonzero(np.isnan(self._values).all(axis=0))
        return Description(
            columns=tuple(columns),
            classes=classes,
            named=features.named,
            rows=len(self.table),
            leaf_floor=floor,
            blank=tuple(features.names[at] for at in blank),
            withheld=self.withheld,
        )

    def encode(self, schema: Schema) -> tuple[Array, Array]:
        """The values and targets under `schema`. Withheld columns are missing throughout."""
        table = self.table.copy(deep=False) if self.withheld else self.table
        for name in self.withheld:
            table.isetitem(self._features.names.index(name), np.full(len(table), np.nan))
        values, targets = encode(schema, table), schema.task.encode(self.y)
        if n_unused := np.count_nonzero(~schema.task.usable(targets)):
            message = "Site %s: %d rows do not train, since no site or schema names their class."
            remarks.warning(message, self.name, n_unused)
        if self.policy.screens:
            self._remark_on_unnamed_categories(schema, values)
        return values, targets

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
