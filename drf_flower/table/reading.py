"""The options that say how a file is read."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

Kind = Literal["number", "category", "date"]  # what a column's cells are read as


class Reading(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A user's options. Model files keep them, so that prediction reads as training did.

    Args:
        target: The column to predict. For survival, the one that says whether the event was seen.
        time: For survival, the column of times.
        drop: Columns to leave out.
        missing: By column, or "*" for all, the cells that stand for a missing value.
        labels: The class that each label in the file stands for.
        categories: Columns to read as categories, whatever they hold.
        numbers: Columns to read as numbers. Their other cells count as missing.
        separator: The character between cells. By default the file shows it.
        decimal: The decimal mark, for cells that read both ways.
        dates: Whether the day or the month comes first, for cells that read both ways.
        encoding: The text encoding.
        header_line: The line that names the columns, counted from 1.
        sheet: The sheet of a workbook, by name or by number from 1.
    """

    target: str | None = None
    time: str | None = None
    drop: tuple[str, ...] = ()
    missing: dict[str, tuple[str, ...]] = {}
    labels: dict[str, str] = {}
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy"] | None = None
    encoding: str = "utf-8"
    header_line: int | None = None
    sheet: str | None = None

    @property
    def outcome_columns(self) -> list[str]:
        """The target and any time, which are no features."""
        return [name for name in (self.target, self.time) if name]

    def markers(self, column: str) -> tuple[str, ...]:
        """The cells that stand for a missing value in `column`."""
        keys = ("*", fold(column))
        return sum((cells for name, cells in self.missing.items() if fold(name) in keys), ())

    def forces_number(self, column: str) -> bool:
        """Whether `column` is read as numbers whatever it holds."""
        return fold(column) in map(fold, self.numbers)


def fold(name: str) -> str:
    """The key under which a column's `name` matches: letter case and stray spaces are ignored."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def common_styles(readings: Iterable[Reading]) -> dict[str, Any]:
    """`decimal` and `dates`, each as those of `readings` that have it agree, or else None."""
    styles = [(reading.decimal, reading.dates) for reading in readings]
    shown = ({pair[at] for pair in styles} - {None} for at in range(2))
    decimal, dates = (values.pop() if len(values) == 1 else None for values in shown)
    return {"decimal": decimal, "dates": dates}


def parse_reading(
    *,
    target: str | None = None,
    time: str | None = None,
    drop: Iterable[str] = (),
    missing: Iterable[str] = (),
    labels: Iterable[str] = (),
    categories: Iterable[str] = (),
    numbers: Iterable[str] = (),
    separator: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
    sheet: str | None = None,
) -> Reading:
    """A Reading from options as users type them. An empty one counts as not given.

    Args:
        target: The column to predict.
        time: For survival, the column of times.
        drop: Columns to leave out.
        missing: Each is "COLUMN=MARKER", or "MARKER" for every column.
        labels: Each is "LABEL,LABEL=CLASS".
        categories: Columns to read as categories.
        numbers: Columns to read as numbers.
        separator: One character, "tab" or "space".
        decimal: "." or ",".
        dates: "dmy" or "mdy".
        encoding: The text encoding, by default UTF-8.
        header_line: The line that names the columns, counted from 1.
        sheet: The sheet of a workbook, by name or by number from 1.
    """
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator or "", separator)
    if separator and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
        raise ValueError(f"--separator takes one character, 'tab' or 'space', not {separator!r}")
    if decimal and decimal not in (".", ","):
        raise ValueError(f"--decimal takes '.' or ',', not {decimal!r}")
    if dates and dates not in ("dmy", "mdy"):
        raise ValueError(f"--dates takes 'dmy' (day first) or 'mdy' (month first), not {dates!r}")
    if header_line and header_line < 0:
        raise ValueError(f"--header-line counts from 1, not {header_line}")
    options = {
        "target": target,
        "time": time,
        "drop": _given(drop),
        "missing": _markers_by_column(_given(missing)),
        "labels": _label_map(_given(labels)),
        "categories": _given(categories),
        "numbers": _given(numbers),
        "separator": separator,
        "decimal": decimal,
        "dates": dates,
        "encoding": encoding,
        "header_line": header_line,
        "sheet": sheet,
    }
    return msgspec.convert({name: value for name, value in options.items() if value}, Reading)


def _given(items: Iterable[str]) -> list[str]:
    return [item.strip() for item in ([items] if isinstance(items, str) else items) if item.strip()]


def _markers_by_column(items: list[str]) -> dict[str, list[str]]:
    markers: dict[str, list[str]] = {}
    for item in items:
        # The last "=" splits, unless it is part of a marker such as "<=5".
        named = re.fullmatch("(.*)(?<![<>])=(.*)", item, re.DOTALL)
        column, marker = named.groups() if named else ("", item)
        markers.setdefault(column.strip() or "*", []).append(marker.strip())
    return markers


def _label_map(items: list[str]) -> dict[str, str]:
    classes: dict[str, str] = {}
    for item in items:
        # The last "=" splits, so that labels such as "<=50K" can be mapped.
        labels, _, name = (part.strip() for part in item.rpartition("="))
        if not labels or not name:
            raise ValueError(f"--label takes LABEL,LABEL=CLASS, such as 1,2=disease, not {item!r}")
        for label in _given(labels.split(",")):
            if classes.setdefault(label, name) != name:
                raise ValueError(f"--label maps {label!r} to both {classes[label]!r} and {name!r}")
    return classes
