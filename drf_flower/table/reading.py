"""The options that say how a file is read."""

import unicodedata
from collections.abc import Iterable
from typing import Literal

import msgspec

Kind = Literal["number", "category", "date"]  # what a column's cells are read as


class Reading(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A user's options. Model files keep them, so that prediction reads as training did."""

    target: str | None = None
    drop: tuple[str, ...] = ()
    missing: dict[str, tuple[str, ...]] = {}  # column, or "*" for all, to its missing markers
    labels: dict[str, str] = {}  # label in the file to class
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy"] | None = None
    encoding: str = "utf-8"
    header_line: int | None = None  # the first line is 1

    def markers(self, column: str) -> tuple[str, ...]:
        keys = ("*", fold(column))
        return sum((found for name, found in self.missing.items() if fold(name) in keys), ())


def fold(name: str) -> str:
    """The key under which column names match: letter case and stray spaces are ignored."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def parse_reading(
    *,
    target: str | None = None,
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
) -> Reading:
    """Builds a Reading from options as users type them. An empty one counts as not given.

    `missing` items are "COLUMN=MARKER", or "MARKER" for every column. `labels` items are
    "LABEL,LABEL=CLASS".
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
    }
    return msgspec.convert({name: value for name, value in options.items() if value}, Reading)


def _given(items: Iterable[str]) -> list[str]:
    return [item.strip() for item in ([items] if isinstance(items, str) else items) if item.strip()]


def _markers_by_column(items: list[str]) -> dict[str, list[str]]:
    markers: dict[str, list[str]] = {}
    for item in items:
        column, _, marker = item.rpartition("=")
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
