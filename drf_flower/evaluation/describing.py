"""The cohort table's part for rows that are at hand, and need no blurring."""

import numpy as np
from msgspec.structs import replace

from drf_flower.cohort import Cohort
from drf_flower.compiled import Array
from drf_flower.federation.people import one_row_each
from drf_flower.schema import Schema

_MOST_CODES = 5  # a number with no more values says more by its counts than by its quartiles


def with_codes(schema: Schema, values: Array) -> Schema:
    """`schema`, with those of its numbers marked as codes that have few distinct `values`."""
    columns = [
        replace(column, coded=True)
        if column.kind == "number" and len(np.unique(cells[~np.isnan(cells)])) <= _MOST_CODES
        else column
        for column, cells in zip(schema.columns, values.T, strict=True)
    ]
    return replace(schema, columns=tuple(columns))


def cohort_of(schema: Schema, values: Array, targets: Array, people: Array | None) -> Cohort:
    """For one row of each of the `people`, from `values` and `targets` encoded by `schema`."""
    rows = one_row_each(people, schema.task.usable(targets), seed=0)
    return Cohort.of(schema, values[rows], targets[rows])
