"""A table under a public schema. No cell can raise an error, since an error would reveal it."""

from typing import Any

import numpy as np

from drf_flower.privacy.releases import Misfit, PublicRows
from drf_flower.privacy.sketch import check_schema
from drf_flower.schema import Schema
from drf_flower.table.columns import Column
from drf_flower.table.encoding import as_table, encode, in_schema_order
from drf_flower.table.labels import positions


def _columns_of(schema: Schema, table: Any) -> Any:
    import pandas as pd

    chosen = pd.DataFrame(in_schema_order(schema, table, "the public schema"))
    return chosen.set_axis(schema.names if schema.named else range(chosen.shape[1]), axis=1)


def _coerced(column: Column, cells: Any) -> Any:
    """`cells` as numbers or dates, and missing where they are neither."""
    import pandas as pd

    if column.kind == "date":
        return pd.to_datetime(cells, utc=True, format="ISO8601", errors="coerce")
    return pd.to_numeric(cells, errors="coerce")


def public_sample(
    X: Any, y: Any, schema: Schema, site_schema: Schema | None
) -> tuple[PublicRows, list[str]]:
    """The rows under a public schema, and warnings for the site's operator alone.

    Args:
        X: The site's array or DataFrame.
        y: Its labels. A row is left out if the schema lacks its class.
        schema: The public schema of the run. One that does not fit the columns raises Misfit.
        site_schema: The site's own public schema, if any. No column outside it can be reached.
    """
    table = as_table(X)
    labels = positions(schema.classes, np.asarray(y, dtype=object).ravel().tolist())
    if len(labels) != len(table):
        raise ValueError("X and y must have as many rows")
    try:
        check_schema(schema)
        table = _columns_of(schema, _columns_of(site_schema, table) if site_schema else table)
        present = table.notna().sum().to_numpy()
        for name, column in zip(table.columns, schema.columns, strict=True):
            if column.kind != "category" and table[name].dtype.kind == "O":
                table[name] = _coerced(column, table[name].astype(object))
        values, known = encode(schema, table), labels >= 0
    except ValueError as error:
        raise Misfit(str(error)) from None
    warnings = [
        f"{lost} cells of {name!r} do not fit the public schema, and count as missing."
        for name, lost in zip(schema.names, present - (~np.isnan(values)).sum(0), strict=True)
        if lost
    ]
    if not known.all():
        warnings.append(f"{(~known).sum()} rows do not train: the public schema lacks their class.")
    return PublicRows(schema, values[known], labels[known]), warnings
