"""Turns one column's raw cells into numbers, dates or categories."""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from drf_flower.table.reading import Kind
from drf_flower.table.spelling import FRACTION, TRUTHS, composed, plain_spelling

_SPREADSHEET_ERRORS = [
    *("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!"),
    *("#ERROR!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#GETTING_DATA"),
    *("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#N/D", "#¡DIV/0!"),
    *("#¡VALOR!", "#¡REF!", "#¡NULO!", "#VALORE!", "#N/B", "#WAARDE!", "#DEEL/0!", "Err:502"),
]
MISSING = ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N"]
MISSING += _SPREADSHEET_ERRORS
MISSING_BUT_NA = [marker for marker in MISSING if marker != "NA"]  # NA is also a code, as Namibia's
# These can be categories, so they mean "missing" only among numbers and dates.
_PLACEHOLDERS = {"-", "--", "–", "—", ".", "none", "na", "n/a", "nan", "nat", "null"}

# From the full-width characters that East Asian keyboards type, to their ASCII twins.
_TO_ASCII_WIDTH = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x3000: 0x20}

_SPACES = " \u00a0\u202f'\u2019"  # between thousands
_SYMBOLS = "$€£¥% \u00a0"
NUMBER_LIKE = (
    rf"[-+−('{_SYMBOLS}]*((\d+|\d{{1,3}}([.,{_SPACES}]\d{{3}})+)([.,]\d*)?|[.,]\d+)"
    rf"([eE][-+]?\d+)?[-)'{_SYMBOLS}]*"
)
_NUMBER = {
    mark: rf"[-+]?((\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}
# A laboratory's result past its limit, such as <0.01.
_COMPARISON = "(<=|>=|=<|=>|[<>≤≥\uff1c\uff1e])[ \u00a0]*"
# How far past its limit such a result is put, as a share of the limit. Single precision keeps it.
_PAST_LIMIT = 1e-6
_DURATION = r"-?\d+ days?(,? \+?\d\d?:\d\d:\d\d(\.\d+)?)?"  # as pandas writes one
_TRUTH = f"(?i:{'|'.join(TRUTHS)})"
_NOT_FINITE = r"[-+]?(?i:inf|infinity|nan(\(.*)?)"  # which `plain_numbers` takes
_PADDED_CODE = r"0\d\d+"  # two digits, as in 05, are more often a month or an hour

FIRST_SHORT_YEAR = 1930  # two-digit years run from here, as they do in Excel
_DAY, _MONTH = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])"
_YEAR_AND_TIME = r"(\d{4}|\d\d)(,?[ T]\d\d?:\d\d.*)?"
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = {
    "dmy": rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR_AND_TIME}",
    "mdy": rf"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR_AND_TIME}",
}
_NAMED_DATE = rf"({_DAY}\.?[-/ ]?{_MONTH_NAME},?[-/ ]?|{_MONTH_NAME}[-/ ]{_DAY},?[-/ ])"
_PLAIN_DATE = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?([ T]\d\d?:\d\d.*)?|{_NAMED_DATE}{_YEAR_AND_TIME}"
# The two ways to write each kind, by the value of the option that names them.
_STYLES: dict[str, dict[str, str]] = {"number": _NUMBER, "date": _DATE}

_NUMBER_TYPES = {
    pa.type_for_alias(name).id
    for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
} | {pa.decimal128(1).id}
_TIME_TYPES = {pa.date32().id, pa.date64().id, pa.timestamp("s").id}


def clean(
    cells: pa.ChunkedArray, markers: Iterable[str] = (), missing: Iterable[str] = MISSING
) -> pa.ChunkedArray:
    """`cells` with numbers and times kept, durations in seconds, and text stripped.

    Null takes the place of the texts in `missing`, and of the user's `markers` in any spelling.
    """
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_boolean(cells.type):
        cells = pc.if_else(cells, "True", "False")
    if pa.types.is_duration(cells.type):
        cells = pa.chunked_array([cells.to_numpy() / np.timedelta64(1, "s")])
    if not is_typed(cells):
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        cells = _without(cells, pc.is_in(cells, pa.array(missing, pa.string())))
    if markers:
        marked, written = set(map(loose_spelling, markers)), to_categories(cells, None)
        unwanted = [text for text in written.categories if loose_spelling(text) in marked]
        cells = _without(cells, pa.array(written.isin(unwanted)))
    return cells


def is_typed(cells: pa.ChunkedArray) -> bool:
    """Whether `cells` already have a type of number or time, and need no parsing."""
    return cells.type.id in _NUMBER_TYPES or cells.type.id in _TIME_TYPES


def infer_kind(cells: pa.ChunkedArray) -> Kind:
    """What most `cells`, or most distinct ones, are: a few bad ones do not make a category."""
    if is_typed(cells):
        return "date" if cells.type.id in _TIME_TYPES else "number"
    if _are_padded_codes(cells):
        return "category"
    if plain_numbers(cells) is not None:
        return "number"
    counted = without_placeholders(cells).drop_null().value_counts()
    values, counts = counted.field("values"), counted.field("counts").to_numpy()

    def fit(pattern: str) -> NDArray[np.bool_]:
        return np.asarray(_matches(values, pattern).to_numpy(zero_copy_only=False))

    numbers, limits = fit(NUMBER_LIKE), fit(_COMPARISON + NUMBER_LIKE)
    if (numbers | limits | fit(_TRUTH)).all() or fit(_DURATION).all():
        return "number"
    candidates: dict[Kind, NDArray[np.bool_]] = {
        # With no measurement beside them, limits are the ends of bands: <18, 18-65, >65.
        "number": numbers | limits & numbers.any(),
        "date": fit("|".join([_PLAIN_DATE, *_DATE.values()])),
    }
    for kind, fits in candidates.items():
        if fits.mean() > 0.5 or counts[fits].sum() >= counts.sum() / 2:
            return kind
    return "category"


def are_words(values: Iterable[str]) -> bool:
    """Whether these distinct `values` are surely categories, however often each occurs.

    It is far quicker than `infer_kind`, for which Arrow compiles every pattern anew.
    """
    texts = set(map(str.strip, values)).difference(MISSING)
    texts = {text for text in texts if text.lower() not in _PLACEHOLDERS}
    return bool(texts) and not any(map(_no_word().fullmatch, texts))


@functools.cache
def _no_word() -> re.Pattern[str]:
    number = f"(?>{_COMPARISON})?{NUMBER_LIKE}"  # atomic, or a run of spaces takes quadratic time
    others = number, _NOT_FINITE, _TRUTH, _DURATION, _PLAIN_DATE, *_DATE.values()
    return re.compile("|".join(others), re.ASCII)


def _are_padded_codes(cells: pa.ChunkedArray) -> bool:
    """Whether `cells` have leading zeros, in more than could be one typing mistake."""
    padded = cells.filter(pc.starts_with(cells, "0"))
    padded = padded.filter(pc.ascii_is_decimal(padded))  # far quicker than the pattern
    padded = padded.filter(_matches(padded, _PADDED_CODE))
    return len(padded.unique()) > 1 or 4 * len(padded) > len(cells) - cells.null_count


def are_class_names(cells: pa.ChunkedArray) -> bool:
    """Whether `cells` would be numbers as a feature, but name classes: TRUE, or <50 and >=50."""
    if is_typed(cells) or plain_numbers(cells) is not None:
        return False
    return not pc.any(_matches(cells.unique(), NUMBER_LIKE)).as_py()


def doubt(cells: pa.ChunkedArray) -> str | None:
    """Why text `cells`, read as categories, may not be what their writer meant; or None."""
    values = cells.unique().drop_null()
    if _are_padded_codes(cells):
        return "leading zeros mark them as codes"
    values = values.filter(pc.invert(pc.is_in(pc.utf8_lower(values), pa.array(TRUTHS))))
    if len(pc.utf8_lower(pc.utf8_rtrim(values, ".")).unique()) < len(values):
        return "some differ only in letter case or a full stop"
    if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        texts = set(map(composed, values.to_pylist()))
        if len({text.translate(_TO_ASCII_WIDTH).lower() for text in texts}) < len(texts):
            return "some differ only in full-width characters"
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
    values = cells.unique()
    if kind == "number":
        values = _bare(pc.replace_substring_regex(values, f"^{_COMPARISON}", ""), True)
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

    True is 1, and <5 is just under 5. With `drop_symbols`, currency and percent signs are ignored.
    """
    encoded = cells.cast(pa.string()).combine_chunks().dictionary_encode()
    written = text = encoded.dictionary
    past: NDArray[np.float64] | None = None
    if pc.any(pc.match_substring_regex(text, f"^({_COMPARISON}|[tTfF])")).as_py():
        for word, digit in TRUTHS.items():
            text = pc.replace_substring_regex(text, f"^(?i:{word})$", digit)
        text = pc.replace_substring_regex(text, f"^{_COMPARISON}", "")
        above, below = (_matches(written, f"[{s}][^=].*") for s in (">\uff1e", "<\uff1c"))
        past = np.asarray(above, np.float64) - np.asarray(below, np.float64)
    text = _bare(text, drop_symbols)
    text = pc.if_else(_matches(text, _NUMBER[decimal]), text, None)
    text = pc.replace_substring_regex(text, f"[^-+0-9eE{decimal}]", "")
    numbers = np.asarray(pc.replace_substring(text, ",", ".").cast(pa.float64()))
    if past is not None:
        numbers = numbers + past * _PAST_LIMIT * np.where(numbers == 0, 1, np.abs(numbers))
    return np.asarray(np.append(numbers, np.nan)[encoded.indices.fill_null(-1).to_numpy()])


def to_seconds(cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """`cells` in seconds, if all of them are durations such as `2 days 03:00:00`."""
    for some in (cells.slice(0, 16), cells):  # failing on a whole column is slow
        if is_typed(some) or not pc.all(_matches(some, _DURATION), min_count=0).as_py():
            return None
    return np.asarray(pd.to_timedelta(cells.to_pandas(), errors="coerce").dt.total_seconds())


def to_dates(cells: pa.ChunkedArray, order: str) -> NDArray[np.datetime64]:
    """`cells` as times, in UTC where they have a zone, and NaT where a cell is not a date.

    `order` is "dmy" or "mdy", for all-digit dates that end in the year.
    """
    if cells.type.id in _TIME_TYPES:
        return np.asarray(cells.cast(pa.timestamp("us"), safe=False).to_numpy())
    encoded = cells.cast(pa.string()).combine_chunks().dictionary_encode()
    text = encoded.dictionary
    text = pc.if_else(_matches(text, f"{_PLAIN_DATE}|{_DATE[order]}"), text, None)
    iso = r"\3-\2-\1\4" if order == "dmy" else r"\3-\1-\2\4"
    text = pc.replace_substring_regex(text, f"^{_DATE[order]}$", iso)
    # pandas would read UTC+2 as POSIX does, as two hours behind UTC.
    text = pc.replace_substring_regex(text, r"\s*(?:UTC|GMT)\s*([-+]\d)", r"\1")
    last_century = f"[{FIRST_SHORT_YEAR // 10 % 10}-9]\\d"
    for years, century in ((last_century, "19"), (r"\d\d", "20")):
        text = pc.replace_substring_regex(text, rf"^({years})-(\d)", rf"{century}\1-\2")
        named = rf"^{_NAMED_DATE}({years})($|[, T])"  # the day takes groups 2 and 3
        text = pc.replace_substring_regex(text, named, rf"\1{century}\4\5")
    values = text.to_numpy(zero_copy_only=False)
    dates = np.full(len(values) + 1, np.datetime64("NaT", "us"))
    for form in ("ISO8601", "mixed"):
        left = np.flatnonzero(np.isnat(dates[:-1]) & np.asarray(text.is_valid()))
        parsed = pd.to_datetime(values[left], format=form, errors="coerce", utc=True)
        dates[left] = parsed.tz_localize(None).as_unit("us").to_numpy()
    for at in left[np.isnat(dates[left])]:  # pandas 2 has no years past 2262
        with suppress(ValueError):
            dates[at] = datetime.fromisoformat(values[at]).replace(tzinfo=None)
    return np.asarray(dates[encoded.indices.fill_null(-1).to_numpy()])


def has_short_years(cells: pa.ChunkedArray) -> bool:
    """Whether some of the dates in `cells` have a year of two digits."""
    short = rf"(\d\d?[-/.]\d\d?[-/.]|{_NAMED_DATE})\d\d([, T].*)?"
    return not is_typed(cells) and bool(pc.any(_matches(cells.unique(), short)).as_py())


def to_days(dates: NDArray[np.datetime64]) -> NDArray[np.float64]:
    """`dates` as days since 1970, and NaN for NaT."""
    return np.asarray((dates - np.datetime64(0, "D")) / np.timedelta64(1, "D"))


def to_categories(
    cells: pa.ChunkedArray, decimal: str | None, order: Iterable[str] = ()
) -> pd.Categorical:
    """`cells` as categories, spelled as they are, but for a point in place of a `decimal` comma.

    They are sorted, unless `order` lists them.
    """
    if pa.types.is_floating(cells.type):
        cells = _without(cells, cells.is_null(nan_is_null=True))
    encoded = cells.combine_chunks().dictionary_encode()
    texts = list(map(composed, encoded.dictionary.cast(pa.string()).to_pylist()))
    declared = list(map(composed, order))
    if decimal == ",":
        texts, declared = list(map(_with_point, texts)), list(map(_with_point, declared))
    names = pd.Index(list(dict.fromkeys([*declared, *sorted(texts)])), dtype=str)
    codes = np.append(names.get_indexer(texts), -1)[encoded.indices.fill_null(-1).to_numpy()]
    return pd.Categorical.from_codes(codes, names, ordered=bool(declared))


def loose_spelling(text: str) -> str:
    """The spelling by which an option's `text` matches cells: 0 matches 0.0 and 0,0."""
    return plain_spelling(_with_point(text))


def _with_point(text: str) -> str:
    return number if "," in text and FRACTION.fullmatch(number := text.replace(",", ".")) else text


def without_placeholders(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """`cells` with null for the likes of "-" and "none", which are missing numbers or dates."""
    if is_typed(cells):
        return cells
    return _without(cells, pc.is_in(pc.utf8_lower(cells), pa.array(_PLACEHOLDERS)))


def _without(cells: pa.ChunkedArray, unwanted: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(unwanted, None, cells) if pc.any(unwanted).as_py() else cells


def _bare(text: pa.ChunkedArray, drop_symbols: bool) -> pa.ChunkedArray:
    text = pc.replace_substring(text, "−", "-")
    if drop_symbols:
        text = pc.replace_substring_regex(pc.utf8_trim(text, _SYMBOLS), f"^-[{_SYMBOLS}]+", "-")
    return text


def _matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, f"^({pattern})$")


def encoded_markers(markers: Iterable[str], kind: str, order: str | None) -> list[float]:
    """The missing `markers` of a column as encoded values.

    `kind` is "number" or "date". `order` is that of day and month, if it is known.
    """
    texts = pa.chunked_array([list(map(loose_spelling, markers))])
    if kind == "number":
        return list(to_numbers(texts, ".", False))
    return list(to_days(to_dates(texts, order or "dmy")))
