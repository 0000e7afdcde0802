"""A table under a public schema. Only its shape can raise an error, since errors leave a site."""

from typing import Any

import numpy as np

from drf_flower.privacy.releases import Sample
from drf_flower.table.encoding import _in_schema_order, as_table, encode
from drf_flower.table.labels import positions
from drf_flower.table.schema import Column, Schema


def _only(schema: Schema, table: Any) -> Any:
    import pandas as pd

    chosen = pd.DataFrame(_in_schema_order(schema, table, "the public schema"))
    return chosen.set_axis(schema.names if schema.named else range(chosen.shape[1]), axis=1)


def _readable(column: Column, cells: Any) -> Any:
    import pandas as pd

    if column.kind == "category" or cells.dtype.kind != "O":
        return cells
    if column.kind == "date":
        return pd.to_datetime(cells.astype(object), utc=True, format="ISO8601", errors="coerce")
    return pd.to_numeric(cells.astype(object), errors="coerce")


def public_sample(X: Any, y: Any, schema: Schema, own: Schema | None) -> tuple[Sample, list[str]]:
    """The rows, and warnings for the site's operator. Columns outside `own` cannot be reached."""
    table = as_table(X)
    table = _only(schema, _only(own, table) if own else table)
    labels = positions(schema.classes, np.asarray(y, dtype=object).ravel().tolist())
    if len(labels) != len(table):
        raise ValueError("X and y must have as many rows")
    present = table.notna().sum().to_numpy()
    for name, column in zip(table.columns, schema.columns, strict=True):
        table[name] = _readable(column, table[name])
    values, known = encode(schema, table), labels >= 0
    warnings = [
        f"{lost} cells of {name!r} do not fit the public schema, and count as missing."
        for name, lost in zip(schema.names, present - (~np.isnan(values)).sum(0), strict=True)
        if lost
    ]
    if not known.all():
        warnings.append(f"{(~known).sum()} rows do not train: the public schema lacks their class.")
    return Sample(schema, values[known], labels[known]), warnings
