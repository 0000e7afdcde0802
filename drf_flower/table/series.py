"""One column of a DataFrame, described and encoded. Its text follows the rules for files' cells.

No message here shows a cell, because a site may pass it on.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from drf_flower.table import cells
from drf_flower.table.columns import Column, as_text, sorted_categories
from drf_flower.table.reading import Kind, Reading
from drf_flower.table.spelling import merge_spellings

# What pandas.api.types.infer_dtype calls the columns that we take as numbers.
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_TELLING_CELLS = 2**16  # about as many as a file's first block has rows
_CONVERTERS = {"number": "pd.to_numeric", "date": "pd.to_datetime"}


class Factorized(NamedTuple):
    """A column as its distinct values. Finding them is most of the cost of reading text."""

    indices: NDArray[np.signedinteger[Any]]  # of each cell among `values`, or -1 if it is missing
    values: list[Any]


def factorize(series: Any) -> Factorized:
    """The distinct values of `series`, and where each occurs."""
    indices, values = series.array.factorize()
    return Factorized(indices.astype(np.min_scalar_type(-1 - len(values))), values.tolist())


def _as_cells(values: list[Any]) -> pa.ChunkedArray:
    """The `values` as a file would hold them."""
    return cells.clean(pa.chunked_array([list(map(as_text, values))], pa.string()))


def _kind_of(indices: NDArray[Any], texts: list[str]) -> Kind:
    """The first cells with a value give the kind, as a file's first block does."""
    first = indices[indices >= 0][:_TELLING_CELLS]
    texts = texts[: first.max(initial=0) + 1]  # values are numbered as they come
    return "category" if cells.are_words(texts) else cells.infer_kind(_as_cells(texts).take(first))


def describe_series(name: str, series: Any) -> tuple[Column, Any]:
    """The column `series`, called `name`, and its cells as `encode_series` reads them fastest."""
    holds = pd.api.types.infer_dtype(series)
    if holds in _NUMBERS or holds.startswith("timedelta"):
        return Column(name), series
    if holds.startswith("date"):
        return Column(name, "date"), series
    declared = holds == "categorical"
    ordered = declared and bool(series.cat.ordered)
    distinct = factorize(series)
    texts = list(map(as_text, series.cat.categories.tolist() if ordered else distinct.values))
    if not declared and (kind := _kind_of(distinct.indices, texts)) != "category":
        return Column(name, kind), series
    merged, missing = merge_spellings([texts]), set(() if declared else cells.MISSING_BUT_NA)
    kept = dict.fromkeys(merged[text] for text in texts if text.strip() not in missing)
    categories = tuple(kept) if ordered else sorted_categories(kept)
    return Column(name, "category", categories, ordered=ordered), distinct


def encode_series(column: Column, series: Any, reading: Reading | None) -> Any:
    """The cells of `series` as the floats of `column`. `reading` is that of training, if any."""
    if column.kind == "category":
        indices, values = series if isinstance(series, Factorized) else factorize(series)
        return np.array([*map(column.code, values), None], np.float64).take(indices)
    held = series.dtype.kind
    with suppress(TypeError, ValueError, OverflowError):  # what is left is read as text
        if held == "m" or (held == "O" and pd.api.types.infer_dtype(series) == "timedelta"):
            if column.kind == "number":
                return pd.to_timedelta(series).dt.total_seconds().to_numpy(float, na_value=np.nan)
        elif column.kind == "date" and held not in "iuf":
            dates = pd.DatetimeIndex(pd.to_datetime(series, utc=True, format="ISO8601"))
            return cells.to_days(dates.tz_localize(None).to_numpy())
        elif held not in "Mc":
            return series.to_numpy(dtype=np.float64, na_value=np.nan)
    indices, values = factorize(series)
    text = _as_cells(values).take(pa.array(indices, mask=indices < 0))
    return _parse(column, text, reading or Reading())


def _parse(column: Column, text: pa.ChunkedArray, reading: Reading) -> NDArray[np.float64]:
    kind, text = column.kind, cells.clean(text, reading.markers(column.name))
    text = cells.without_placeholders(text)
    if kind == "number" and (seconds := cells.to_seconds(text)) is not None:
        return seconds
    proven, two_ways = cells.styles(text, kind)
    style = max(proven) if proven else reading.decimal if kind == "number" else reading.dates
    if not style and two_ways and (kind == "date" or cells.plain_numbers(text) is None):
        raise ValueError(
            f"column {column.name!r} holds a {kind} that can be read two ways: "
            f"convert it with {_CONVERTERS[kind]}"
        )
    forced = reading.forces_number(column.name)
    if kind == "date":
        values = cells.to_days(cells.to_dates(text, style or "dmy"))
    else:
        values = cells.to_numbers(text, style or ".", forced)
    if not forced and (np.isnan(values) & text.is_valid().to_numpy()).any():
        raise ValueError(
            f"column {column.name!r} holds a value that is no {kind}: correct it, or, to train "
            'on categories, convert the column with .astype("category")'
        )
    return values
