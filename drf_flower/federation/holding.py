"""A site's rows: how they are described, encoded under the agreed schema, and held out."""

import logging
import zlib
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.messages import Description, Refused
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.screening import is_identifying
from drf_flower.forest.binning import Bins, find_bins
from drf_flower.forest.hold_out import HELD_OUT_SHARE, stratified_places
from drf_flower.schema import Schema
from drf_flower.table import labels
from drf_flower.table.encoding import as_table, describe_columns, encode, match_names, names_of
from drf_flower.table.reading import fold

log = logging.getLogger("drf_flower")


class SiteTable:
    """The table as the site's operator gave it."""

    def __init__(self, name: str, X: Any, y: Any, policy: SitePolicy) -> None:
        self.name, self.y, self.policy = name, y, policy
        if len(X) < policy.leaf_floor:
            raise Refused("it has too few rows" if policy.screens else "it has no rows")
        self.table = as_table(X)
        if y is None or len(y) != len(self.table):
            raise ValueError(f"X has {len(self.table):,} rows, and y must have as many")

    @cached_property
    def _own(self) -> tuple[Schema, Array]:
        """The table under a schema of all its own columns and categories, which stays here."""
        schema = Schema(describe_columns(self.table), named=names_of(self.table) is not None)
        return schema, encode(schema, self.table)

    @cached_property
    def withheld(self) -> tuple[str, ...]:
        if not self.policy.screens:
            return ()
        (schema, values), kept = self._own, set(map(fold, self.policy.keep_columns))
        return tuple(
            column.name
            for column, own in zip(schema.columns, values.T, strict=True)
            if fold(column.name) not in kept
            and is_identifying(column, own, self.policy.leaf_floor, schema.named)
        )

    def describe(self, task: str) -> Description:
        (schema, values), floor = self._own, self.policy.leaf_floor
        if self.withheld:
            message = "Site %s leaves out %s: they look like identifiers or free text."
            log.warning(message, self.name, ", ".join(map(repr, self.withheld)))
        columns = []
        for column, own in zip(schema.columns, values.T, strict=True):
            if column.categories and floor > 1:
                counts = np.bincount(own[own >= 0].astype(np.intp))
                common = np.flatnonzero((counts >= floor) & (column.name not in self.withheld))
                column = replace(column, categories=tuple(column.categories[at] for at in common))
            columns.append(column)
        classes = np.empty(0)
        try:
            if task == "classification":
                classes, codes = labels.factorize(self.y)
                classes = classes[np.bincount(codes) >= floor]
            else:
                labels.as_numbers(self.y)
        except labels.WrongTask as error:
            raise Refused(str(error)) from None
        blank = np.flatnonzero(np.isnan(values).all(axis=0))
        return Description(
            tuple(columns),
            tuple(classes.tolist()),
            schema.named,
            len(values),
            floor,
            tuple(schema.names[at] for at in blank),
            self.withheld,
        )

    def encode(self, schema: Schema, seed: int) -> "Encoded":
        table = self.table.copy(deep=False) if self.withheld else self.table
        for name in self.withheld:
            table.isetitem(self._own[0].names.index(name), np.full(len(table), np.nan))
        values, targets = encode(schema, table), schema.task.encode(self.y)
        if schema.classes and (targets < 0).any():
            message = "Site %s: %d rows do not train, since no site or schema names their class."
            log.warning(message, self.name, np.count_nonzero(targets < 0))
        if self.policy.screens:
            self._warn_of_unnamed_categories(schema, values)
        return Encoded(schema, values, targets, self, seed)

    def _warn_of_unnamed_categories(self, schema: Schema, values: Array) -> None:
        own_schema, own = self._own
        named = schema.named and own_schema.named
        places = match_names(schema.names, own_schema.names) if named else range(own.shape[1])
        for column, agreed, at in zip(schema.columns, values.T, places, strict=True):
            if column.kind == "category" and own_schema.names[at or 0] not in self.withheld:
                lost = np.count_nonzero(np.isnan(agreed) & ~np.isnan(own[:, at]))
                if lost:
                    message = "Site %s: %d rows count as missing in %r, whose value no site names."
                    log.warning(message, self.name, lost, column.name)


class Encoded:
    """The rows under one schema. The methods that choose rows return masks."""

    def __init__(
        self, schema: Schema, values: Array, targets: Array, holding: SiteTable, seed: int
    ) -> None:
        self.schema, self.values, self.targets, self.seed = schema, values, targets, seed
        self._holding = holding
        self._usable = targets >= 0 if schema.classes else np.ones(len(targets), bool)

    @cached_property
    def bins(self) -> Bins:
        return find_bins(self.schema, self.values, strict=self._holding.policy.screens)

    @cached_property
    def fingerprint(self) -> int:
        return zlib.crc32(self.values.ravel("K").data, zlib.crc32(self.targets.data))

    @cached_property
    def _places(self) -> Array:
        # Strata are the site's own classes, so that no schema can move the hold-outs.
        own = labels.factorize(self._holding.y)[1] if self.schema.classes else self.targets
        return stratified_places(own, self.seed)

    @property
    def test_rows(self) -> Array:
        return np.asarray(self._usable & (self._places < HELD_OUT_SHARE))

    @property
    def ranking_rows(self) -> Array:
        return np.asarray(self._usable & (self._places > 1 - HELD_OUT_SHARE))

    def training_rows(self, evaluating: bool) -> Array:
        return self._usable & ~self.test_rows if evaluating else self._usable
