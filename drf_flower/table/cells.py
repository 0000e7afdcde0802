"""Turns one column's raw cells into numbers, dates or categories."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from drf_flower.table.reading import Kind, Reading

MISSING = ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N"]
# These can be categories, so they mean "missing" only among numbers and dates.
_PLACEHOLDERS = pa.array(["-", "--", "–", "—", ".", "none", "na", "n/a", "nan", "nat", "null"])
_MISSING = pa.array(MISSING)

_SPACES = " \u00a0\u202f'\u2019"  # between thousands
_SYMBOLS = "$€£¥% \u00a0"
NUMBER_LIKE = (
    rf"[-+−(<>'{_SYMBOLS}]*((\d+|\d{{1,3}}([.,{_SPACES}]\d{{3}})+)([.,]\d*)?|[.,]\d+)"
    rf"([eE][-+]?\d+)?[-)'{_SYMBOLS}]*"
)
_NUMBER = {
    mark: rf"[-+]?((\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}
_FRACTION = re.compile(r"[-+]?((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d\d?)?", re.ASCII)

_DAY, _MONTH = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])"
_YEAR_AND_TIME = r"(\d{4}|\d\d)(,?[ T]\d\d?:\d\d.*)?"
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = {
    "dmy": rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR_AND_TIME}",
    "mdy": rf"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR_AND_TIME}",
}
_PLAIN_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([ T]\d\d?:\d\d.*)?"
    rf"|({_DAY}[- ]{_MONTH_NAME}|{_MONTH_NAME} {_DAY}),?[- ]{_YEAR_AND_TIME}"
)
# The two ways to write each kind, by the value of the option that names them.
_STYLES: dict[str, dict[str, str]] = {"number": _NUMBER, "date": _DATE}

_NUMBER_TYPES = {
    pa.type_for_alias(name).id
    for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
} | {pa.decimal128(1).id}
_TIME_TYPES = {pa.date32().id, pa.date64().id, pa.timestamp("s").id}


def clean(cells: pa.ChunkedArray, markers: Iterable[str]) -> pa.ChunkedArray:
    """`cells` with numbers and times kept, text stripped, and null for missing and `markers`."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_boolean(cells.type):
        cells = pc.if_else(cells, "True", "False")
    if not is_typed(cells):
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        cells = _without(cells, pc.is_in(cells, _MISSING))
    if markers:
        marked = {spell(marker, ",") for marker in markers}
        cells = _without(cells, pa.array(respell(cells, ",").isin(marked)))
    return cells


def is_typed(cells: pa.ChunkedArray) -> bool:
    """Whether `cells` already have a type of number or time, and need no parsing."""
    return cells.type.id in _NUMBER_TYPES or cells.type.id in _TIME_TYPES


def infer_kind(cells: pa.ChunkedArray) -> Kind:
    """What most `cells`, or most distinct ones, are: a few bad ones do not make a category."""
    if cells.type.id in _TIME_TYPES:
        return "date"
    if plain_numbers(cells) is not None:
        return "number"
    cells = without_placeholders(cells).drop_null()
    if not len(cells):
        return "number"
    patterns: dict[Kind, str] = {
        "number": NUMBER_LIKE,
        "date": "|".join([_PLAIN_DATE, *_DATE.values()]),
    }
    counted = cells.value_counts()
    counts = counted.field("counts").to_numpy()
    for kind, pattern in patterns.items():
        fits = _matches(counted.field("values"), pattern).to_numpy(zero_copy_only=False)
        if fits.mean() > 0.5 or counts[fits].sum() >= counts.sum() / 2:
            return kind
    return "category"


def doubt(cells: pa.ChunkedArray) -> str | None:
    """Why `cells`, read as categories, may not be what their writer meant; or None."""
    values = cells.unique().drop_null().cast(pa.string())
    if len(pc.utf8_lower(pc.utf8_rtrim(values, ".")).unique()) < len(values):
        return "some differ only in letter case or a full stop"
    with_unit = rf"({NUMBER_LIKE})( ?[\pL°/]{{1,6}})?"
    if len(values) > 2 and pc.mean(_matches(values, with_unit)).as_py() > 0.3:
        return "many look like numbers"
    return None


def styles(cells: pa.ChunkedArray, kind: Kind) -> tuple[set[str], str | None]:
    """The decimal marks or date orders that `cells` of this `kind` prove.

    The second result is a cell that reads both ways, if there is one.
    """
    if is_typed(cells) or kind == "category":
        return set(), None
    values = _bare(cells.unique(), True) if kind == "number" else cells.unique()
    (one, in_one), (other, in_other) = ((s, _matches(values, p)) for s, p in _STYLES[kind].items())
    only = {one: pc.and_not(in_one, in_other), other: pc.and_not(in_other, in_one)}
    both = values.filter(pc.and_(in_one, in_other))
    if kind == "number":
        both = both.filter(_matches(both, ".*[.,].*"))
    proven = {style for style, fits in only.items() if pc.any(fits).as_py()}
    return proven, both[0].as_py() if len(both) else None


def plain_numbers(cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """`cells` as numbers, if all of them are written as programs write numbers."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if cells.type != pa.float64():
            cells.slice(0, 16).cast(pa.float64(), safe=False)  # failing on a whole column is slow
            cells = cells.cast(pa.float64(), safe=False)
        return np.asarray(cells.to_numpy())
    return None


def to_numbers(cells: pa.ChunkedArray, decimal: str, drop_symbols: bool) -> NDArray[np.float64]:
    """`cells` as numbers with this `decimal` mark, and NaN where a cell is not one.

    With `drop_symbols`, currency and percent signs around a number are ignored.
    """
    text = _bare(cells.cast(pa.string()), drop_symbols)
    text = pc.if_else(_matches(text, _NUMBER[decimal]), text, None)
    text = pc.replace_substring_regex(text, f"[^-+0-9eE{decimal}]", "")
    return np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy())


def to_truths(cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """1 and 0, if all `cells` are true or false. A DataFrame's booleans train as numbers."""
    if is_typed(cells):
        return None
    found = pc.index_in(pc.utf8_lower(cells), pa.array(["false", "true"]))
    return plain_numbers(found) if found.null_count == cells.null_count else None


def to_dates(cells: pa.ChunkedArray, order: str) -> NDArray[np.datetime64]:
    """`cells` as times, in UTC where they have a zone, and NaT where a cell is not a date.

    `order` is "dmy" or "mdy", for dates that end in the year.
    """
    if cells.type.id in _TIME_TYPES:
        return np.asarray(cells.cast(pa.timestamp("us"), safe=False).to_numpy())
    text = cells.cast(pa.string())
    text = pc.if_else(_matches(text, f"{_PLAIN_DATE}|{_DATE[order]}"), text, None)
    iso = r"\3-\2-\1\4" if order == "dmy" else r"\3-\1-\2\4"
    text = pc.replace_substring_regex(text, f"^{_DATE[order]}$", iso)
    for years, century in ((r"69|[7-9]\d", "19"), (r"\d\d", "20")):
        text = pc.replace_substring_regex(text, rf"^({years})-(\d)", rf"{century}\1-\2")
    codes, values = pd.factorize(text.to_pandas(), use_na_sentinel=False)
    dates = np.full(len(values), np.datetime64("NaT", "us"))
    for form in ("ISO8601", "mixed"):
        left = np.isnat(dates)
        parsed = pd.to_datetime(values[left], format=form, errors="coerce", utc=True)
        dates[left] = parsed.tz_localize(None).as_unit("us").to_numpy()
    return np.asarray(dates[codes])


def respell(cells: pa.ChunkedArray, decimal: str | None) -> pd.Categorical:
    """`cells` as sorted categories, with one spelling for each number. `decimal` is its mark."""
    encoded = cells.combine_chunks().dictionary_encode()
    values = encoded.dictionary.cast(pa.string()).to_pylist()
    spelled = [None if value == "nan" else spell(value, decimal) for value in values]
    codes, names = pd.factorize(pd.Series([*spelled, None], dtype=object), sort=True)
    rows = codes[encoded.indices.fill_null(-1).to_numpy()]
    return pd.Categorical.from_codes(rows, pd.Index(names, dtype=str))


def spell(text: str, decimal: str | None) -> str:
    """`text` in one spelling: `1.0` as `1` and `.50` as `0.5`. Codes such as `007` stay.

    If `decimal` is ",", a comma counts as a decimal point too.
    """
    if not text.isascii():
        return unicodedata.normalize("NFC", text).replace("\u00a0", " ")
    number = text.replace(",", ".") if decimal == "," else text
    return f"{Decimal(number).normalize() + 0:f}" if _FRACTION.fullmatch(number) else text


def without_placeholders(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """`cells` with null for the likes of "-" and "none", which are missing numbers or dates."""
    if is_typed(cells):
        return cells
    return _without(cells, pc.is_in(pc.utf8_lower(cells), _PLACEHOLDERS))


def _without(cells: pa.ChunkedArray, unwanted: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(unwanted, None, cells) if pc.any(unwanted).as_py() else cells


def _bare(text: pa.ChunkedArray, drop_symbols: bool) -> pa.ChunkedArray:
    text = pc.replace_substring(text, "−", "-")
    if drop_symbols:
        text = pc.replace_substring_regex(pc.utf8_trim(text, _SYMBOLS), f"^-[{_SYMBOLS}]+", "-")
    return text


def _matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, f"^({pattern})$")


def encoded_markers(reading: Reading, name: str, kind: str) -> list[float]:
    """The missing markers that `reading` gives the column `name`, as encoded values.

    `kind` is "number" or "date".
    """
    texts = pa.chunked_array([[spell(marker, ",") for marker in reading.markers(name)]])
    if kind == "number":
        return list(to_numbers(texts, ".", False))
    dates = to_dates(texts, reading.dates or "dmy")
    return list((dates - np.datetime64(0, "D")) / np.timedelta64(1, "D"))
