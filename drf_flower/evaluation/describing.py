"""Which numbers the cohort table shows as codes, where all rows are at hand."""

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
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
