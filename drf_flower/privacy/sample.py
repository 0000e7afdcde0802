"""A table under a public schema, read so that no row has a say in how another is read.

No cell can raise an error, since an error would reveal it. A cell is also read the same whatever
its column's dtype, because one odd cell can turn a column of numbers into floats or text.

The readers in drf_flower.table do not serve here: they refuse bad cells, and choose a parser and a
decimal mark by looking at the whole column.
"""

import datetime
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array
from drf_flower.privacy.releases import Misfit, PublicRows, secret_parts
from drf_flower.privacy.sketch import bounds_of, check_schema
from drf_flower.schema import Schema
from drf_flower.table.columns import Column, Label, as_text
from drf_flower.table.encoding import (
    as_table,
    in_schema_order,
    match_names,
    split_off_group,
)
from drf_flower.table.labels import positions
from drf_flower.table.spelling import TRUTHS, Spellings

_DAY = re.compile(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)")  # as loosely as `predict` reads it
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)

CellReader = Callable[[Any], float]


def _number(cell: Any) -> float:
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        return float(cell / np.timedelta64(1, "s"))
    if isinstance(cell, np.datetime64):
        return math.nan
    if isinstance(cell, str) and cell.lower() in TRUTHS:
        return float(TRUTHS[cell.lower()])
    try:
        return float(cell.real if isinstance(cell, complex) and not cell.imag else cell)
    except OverflowError:
        return math.inf if cell > 0 else -math.inf
    except (TypeError, ValueError):
        return math.nan


def _days(cell: Any) -> float:
    """Since 1970. A number counts days already."""
    if not math.isnan(number := _number(cell)):
        return number
    text = _DAY.sub(lambda day: "{}-{:0>2}-{:0>2}".format(*day.groups()), str(cell).strip())
    moment = datetime.datetime.fromisoformat(text)
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) / datetime.timedelta(1)


def _coder(names: Sequence[Label]) -> CellReader:
    """Finds a cell among `names` by its spelling, or else by its value: 1, "1.0" and True match."""
    spellings = Spellings(list(map(as_text, names)))
    by_value: dict[float, int] = {}
    for code, number in enumerate(map(_number, names)):
        if not math.isnan(number):
            by_value.setdefault(number, code)

    def code_of(cell: Any) -> float:
        code = spellings.find(as_text(cell))
        return by_value.get(_number(cell), math.nan) if code is None else code

    return code_of


def _read_cell(cell: Any, read: CellReader) -> float:
    try:
        if isinstance(cell, np.number | np.bool_) and not isinstance(cell, np.timedelta64):
            cell = cell.item()
        return math.nan if cell is None or cell != cell else read(cell)
    except Exception:  # a cell can be any object, and whatever it raises would show that it is here
        return math.nan


def _read(cells: Any, read: CellReader) -> Array:
    """An array or Series of `cells` as floats, with NaN for those that cannot be `read`."""
    if cells.dtype == object:  # grouping them would let the first of 1 and True speak for both
        return np.array([_read_cell(cell, read) for cell in cells], np.float64)
    if isinstance(cells, np.ndarray):
        distinct, codes = np.unique(cells, return_inverse=True)
    else:
        codes, distinct = cells.array.factorize()
    return np.asarray(np.array([*(_read_cell(cell, read) for cell in distinct), np.nan])[codes])


def _read_column(column: Column, cells: Any) -> Array:
    if column.kind == "category":
        return _read(cells, _coder(column.categories))
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return np.asarray(cells, np.float64)
    return _read(cells, _days if column.kind == "date" else _number)


def _read_people(cells: Any) -> Array:
    """Each row's person, numbered from 0, or -1. 7, 7.0 and "7.0" are one person."""
    numbers: dict[str, int] = {}

    def number_of(cell: Any) -> float:
        return numbers.setdefault(as_text(cell).removesuffix(".0"), len(numbers))

    return np.asarray(np.nan_to_num(_read(cells, number_of), nan=-1).astype(np.intp))


def _as_table(X: Any, n_columns: int) -> Any:
    """`as_table` without its refusals that one row can cause."""
    if any(hasattr(X, name) for name in ("iloc", "to_pandas", "tocsr")):
        return as_table(X)
    cells = X if isinstance(X, np.ndarray) else np.array(X, dtype=object)
    if cells.ndim != 2 and len(cells):
        raise ValueError("X must have rows and columns, and as many cells in every row")
    return cells if cells.ndim == 2 else np.empty((0, n_columns))


class Encoded(NamedTuple):
    """All rows of a table. A label or a person that could not be read is -1."""

    values: Array
    labels: Array
    people: Array | None


class PublicTable:
    """A site's table under its own public schema. Making one reads the columns' names, and no cell.

    Args:
        X: An array or a DataFrame.
        y: Its labels.
        schema: The site's public schema. One that does not fit the columns raises Misfit.
        group: The column that names each row's person. Only one row of a person is then used.
        warn: Is told what did not fit the schema, for the site's operator alone.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        schema: Schema,
        group: str | None,
        warn: Callable[[str], None] = lambda warning: None,
    ) -> None:
        self.schema, self._y, self._warn, self._people = schema, y, warn, None
        table = _as_table(X, len(schema.columns))
        if y is None or len(y) != len(table):
            raise ValueError("X and y must have as many rows")
        shape = y.shape if hasattr(y, "shape") else np.array(y, dtype=object).shape
        if math.prod(shape[1:]) != 1:
            raise ValueError("y must have one label for each row")
        if group is not None:
            table, self._people = split_off_group(table, group)
        try:
            check_schema(schema)
            self._table = in_schema_order(schema, table, "the public schema")
        except ValueError as error:
            raise Misfit(str(error)) from None

    def _columns(self) -> Iterator[Array]:
        table = self._table
        columns = table.T if isinstance(table, np.ndarray) else (c for _, c in table.items())
        for at, (column, cells) in enumerate(zip(self.schema.columns, columns, strict=True)):
            values = _read_column(column, cells)
            if (missing := np.isnan(values)).any():
                present = _read(cells[missing], lambda cell: 1.0)
                if lost := np.count_nonzero(present == 1):
                    self._warn(
                        f"{lost} cells of {column.name!r} do not fit the public schema, "
                        "and count as missing."
                    )
            marked = np.isin(values, self.schema.markers.get(at, []))
            yield np.where(marked, np.nan, values.clip(*bounds_of(column)))

    @cached_property
    def encoded(self) -> Encoded:
        """Every row, with values clipped to their bounds."""
        typed = isinstance(self._y, np.ndarray)
        cells = np.asarray(self._y, dtype=None if typed else object).ravel()
        labels = np.nan_to_num(_read(cells, _coder(self.schema.classes)), nan=-1).astype(np.int32)
        people = None if self._people is None else _read_people(self._people)
        if n_rows := np.count_nonzero(labels < 0):
            self._warn(f"{n_rows} rows do not train: the public schema lacks their class.")
        if people is not None and (n_rows := np.count_nonzero(people < 0)):
            self._warn(f"{n_rows} rows do not train: they name no person.")
        return Encoded(np.column_stack(list(self._columns())), labels, people)

    @cached_property
    def _used(self) -> Array:
        """The rows that train. Of a person's, one is drawn in secret."""
        _, labels, people = self.encoded
        if people is None:
            return np.flatnonzero(labels >= 0)
        rows = np.flatnonzero((labels >= 0) & (people >= 0))
        rows = rows[np.argsort(secret_parts(len(rows), 2**63))]
        return np.sort(rows[np.unique(people[rows], return_index=True)[1]])

    def _places(self, asked: Schema) -> Sequence[int | None]:
        """Where the site's schema has each column of `asked`. It may lack an optional one."""
        check_schema(asked)
        columns = self.schema.columns
        if asked.named and self.schema.named:
            places: Sequence[int | None] = match_names(asked.names, self.schema.names)
        elif len(asked.columns) == len(columns):
            places = range(len(columns))
        else:
            raise ValueError(f"its public schema has {len(columns)} columns")
        for column, at in zip(asked.columns, places, strict=True):
            if not (column.optional if at is None else columns[at].kind == column.kind):
                raise ValueError(f"its public schema has no {column.kind} column {column.name!r}")
        return places

    def under(self, asked: Schema) -> PublicRows:
        """The rows for a run whose schema is `asked`, or Misfit.

        It can pick and order the site's columns, and renumber categories and classes. It has no
        say in how a cell is read.
        """
        try:
            places = self._places(asked)
        except ValueError as error:
            raise Misfit(str(error)) from None

        def read() -> tuple[Array, Array]:
            labels = positions(asked.classes, self.schema.classes)[self.encoded.labels[self._used]]
            chosen = np.array([at or 0 for at in places])
            values = self.encoded.values[np.ix_(self._used[labels >= 0], chosen)]
            for column, at, cells in zip(asked.columns, places, values.T, strict=True):
                if at is None:
                    cells[:] = np.nan
                elif column.kind == "category":
                    texts = self.schema.columns[at].categories
                    codes = np.array([*map(column.code, texts), None], np.float64)
                    cells[:] = codes[np.nan_to_num(cells, nan=-1).astype(np.intp)]
            return values, labels[labels >= 0]

        return PublicRows(asked, read)
