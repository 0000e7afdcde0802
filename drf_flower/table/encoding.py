"""Arrays and DataFrames as matrices of floats, with columns matched to a schema by name.

pandas is imported only where a table needs it, since it would slow every start-up.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_COLUMNS, MAX_ROWS
from drf_flower.table.columns import Column, Features
from drf_flower.table.reading import fold
from drf_flower.table.sparse_table import SparseTable
from drf_flower.threads import in_threads

Matrix = NDArray[np.floating[Any]]
_POSITIONS = "positions in an array"  # marks the columns of a DataFrame that was an array
_FEW_ROWS = 32  # up to here a DataFrame is encoded cell by cell, which is quicker for so few


def refuse_sparse(X: Any, whose: str = "") -> None:
    """Raise TypeError if `X` is a sparse matrix. The message starts with `whose` it is."""
    if _is_sparse(X):
        raise TypeError(f"{whose}sparse input is not supported here: pass X.toarray()")


def _is_sparse(X: Any) -> bool:
    return hasattr(type(X), "tocsr")


def as_table(X: Any, *, sparse: bool = False) -> Any:
    """`X` as a two-dimensional array of numbers, or else a DataFrame. Its shape is checked.

    A sparse matrix becomes a SparseTable if `sparse` allows it.
    """
    if not sparse:
        refuse_sparse(X)
    is_sparse = _is_sparse(X)
    table = X.to_pandas() if not hasattr(X, "iloc") and hasattr(X, "to_pandas") else X
    if not hasattr(table, "iloc") and not is_sparse:
        table = np.asarray(X)
        if table.dtype.kind in "US":
            table = np.asarray(X, dtype=object)  # numbers beside text stay numbers
    if table.ndim != 2:
        raise ValueError(
            f"X must have rows and columns, but has shape {table.shape}. "
            "Reshape your data: X.reshape(1, -1) is one row, X.reshape(-1, 1) one column."
        )
    if table.shape[1] == 0:
        raise ValueError(
            f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    refuse_past(MAX_ROWS, table.shape[0], "rows")
    refuse_past(MAX_COLUMNS, table.shape[1], "columns")
    if not hasattr(table, "iloc") and table.dtype.kind not in "biuf":
        if table.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        import pandas as pd

        return pd.DataFrame(table).rename_axis(columns=_POSITIONS)
    return SparseTable(table) if is_sparse else table


def names_of(table: Any) -> list[str] | None:
    """The column names of `table`, or None if its columns only have positions."""
    if not hasattr(table, "iloc") or table.columns.name == _POSITIONS:
        return None
    return list(map(str, table.columns.tolist()))


def _is_numeric(table: Any) -> bool:
    return not hasattr(table, "iloc") or all(t.kind in "biuf" for t in set(table.dtypes.values))


def _described(table: Any, n_jobs: int | None = 1) -> tuple[tuple[Column, ...], list[Any]]:
    names = names_of(table) or [f"x{at}" for at in range(table.shape[1])]
    if _is_numeric(table):
        return tuple(map(Column, names)), []
    from drf_flower.table.series import describe_series

    every_series = [series for _, series in table.items()]

    def work(start: int, stop: int) -> list[tuple[Column, Any]]:
        return list(map(describe_series, names[start:stop], every_series[start:stop]))

    columns, cells = zip(*chain(*in_threads(work, len(names), n_jobs, 5 * table.size)), strict=True)
    return columns, list(cells)


def describe_columns(table: Any) -> tuple[Column, ...]:
    """The name and kind of each column of `table`, and its categories."""
    return _described(table)[0]


def describe_features(table: Any) -> Features:
    """The columns of `table`, with all of their categories."""
    return describe_for_encoding(table)[0]


def describe_for_encoding(table: Any, n_jobs: int | None = 1) -> tuple[Features, list[Any]]:
    """`describe_features(table)` on `n_jobs` threads, and each column for `encode_columns`.

    That spares a second pass over the text. The list is empty for a table of numbers alone.
    """
    columns, cells = _described(table, n_jobs)
    return Features(columns=columns, named=names_of(table) is not None), cells


def with_bounds(column: Column, values: Matrix) -> Column:
    """`column` with the range of its finite encoded `values`, unless it holds categories."""
    if column.kind == "category":
        return column
    finite = values[np.isfinite(values)]
    bounds = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    return msgspec.structs.replace(column, bounds=bounds)


def match_names(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """The index in `names` of each name in `wanted`, or None where it is absent.

    The same spelling matches first, and then one in another letter case or spacing.
    """
    exact = {name: at for at, name in enumerate(names)}
    if len(exact) < len(names):
        repeated = next(name for at, name in enumerate(names) if exact[name] != at)
        raise ValueError(f"column name {repeated!r} occurs more than once")
    taken = set(wanted)
    loose = {fold(name): at for name, at in exact.items() if name not in taken}
    return [exact[name] if name in exact else loose.get(fold(name)) for name in wanted]


def split_off_group(table: Any, group: str) -> tuple[Any, Any]:
    """`table` without the column `group`, which names people, and that column. No cell is read."""
    (at,) = match_names([group], names_of(table) or [])
    if at is None:
        raise ValueError(f"there is no column {group!r} to tell people by")
    return table.drop(columns=table.columns[at]), table.iloc[:, at]


def in_schema_order(schema: Features, table: Any, owner: str) -> Any:
    """The columns of `table` that `schema` has, in its order: by name if both have names.

    An absent column is all missing if it is optional, and otherwise a ValueError, whose message
    may name `owner` as the one who expects it.
    """
    names = names_of(table) if schema.named else None
    if names is None:
        if table.shape[1] != len(schema.columns):
            raise ValueError(
                f"X has {table.shape[1]} features, but {owner} is expecting "
                f"{len(schema.columns)} features as input"
            )
        return table
    if names == schema.names:
        return table
    places = match_names(schema.names, names)
    columns = zip(schema.columns, places, strict=True)
    if absent := [repr(c.name) for c, at in columns if at is None and not c.optional]:
        noun, verb = ("columns", "are") if len(absent) > 1 else ("column", "is")
        raise ValueError(f"{noun} {', '.join(absent)} {verb} missing")
    if None in places:
        by_place = table.set_axis(range(len(names)), axis=1)
        filled = by_place.reindex(columns=[-1 if at is None else at for at in places])
        return filled.set_axis(schema.names, axis=1)
    return table.iloc[:, places]


def encode_columns(schema: Features, cells: Iterable[Any], n_rows: int) -> Matrix:
    """The `n_rows` `cells` of each of `schema`'s columns as floats. Markers stay as they are."""
    from drf_flower.table.series import encode_series

    values = np.empty((n_rows, len(schema.columns)), order="F")
    for at, series in enumerate(cells):
        values[:, at] = encode_series(schema.columns[at], series, schema.reading)
    return values


def _encode_frame(schema: Features, frame: Any) -> Matrix:
    if len(frame) <= _FEW_ROWS:
        values = np.empty(frame.shape, order="F")
        # pandas takes longer to hand out a column than Python takes to read a few cells.
        with suppress(TypeError, ValueError):  # the way below reads dates, and names bad cells
            for at, cells in enumerate(frame.to_numpy(dtype=object).T.tolist()):
                if (column := schema.columns[at]).kind == "category":
                    cells = [
                        None if cell is None or cell != cell else column.code(cell)
                        for cell in cells
                    ]
                values[:, at] = cells
            return values
    return encode_columns(schema, (series for _, series in frame.items()), len(frame))


def encode(schema: Features, X: Any) -> Matrix:
    """`X` as floats in the column order of `schema`. Missing, marked and unseen values are NaN."""
    table = in_schema_order(schema, as_table(X), "the schema")
    if schema.all_numbers and not schema.markers and _is_numeric(table):
        if not isinstance(table, np.ndarray):
            dtypes = set(table.dtypes.values)
            single = dtypes == {np.dtype(np.float32)}
            table = table.to_numpy(dtype=np.float32 if single else np.float64, copy=False)
        exact_in_single = np.can_cast(table.dtype, np.float32)
        return np.asarray(table, dtype=np.float32 if exact_in_single else np.float64)
    if isinstance(table, np.ndarray):
        import pandas as pd

        table = pd.DataFrame(table)
    values = _encode_frame(schema, table)
    for at, markers in schema.markers.items():
        values[np.isin(values[:, at], markers), at] = np.nan
    return values
