"""What a table looks like: names, kinds, bounds, categories and classes, but never counts."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from drf_flower.table.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_COLUMNS
from drf_flower.table.reading import Reading

Label = bool | int | float | str
Kind = Literal["number", "category", "date"]
Task = Literal["classification", "regression"]


def as_text(value: object) -> str:
    """The one spelling under which categories and classes match: 1.0 and 1 are both "1"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def sorted_categories(categories: Iterable[str]) -> tuple[str, ...]:
    """Shorter numerals come first, so that codes such as 2 and 10 keep their order."""
    return tuple(
        sorted(
            set(categories), key=lambda text: (len(text) if text.isdecimal() else math.inf, text)
        )
    )


def _refuse_repeats(values: Iterable[str], what: str) -> None:
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise ValueError(f"{what} {value!r} occurs {count} times")


def refuse_past(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}")


class Column(
    msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True
):
    """One feature. A date, and so its bounds, counts days since 1970."""

    name: str
    kind: Kind = "number"
    categories: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.categories:
            refuse_past(MAX_CATEGORIES, len(self.categories), f"categories in column {self.name!r}")
            _refuse_repeats(self.categories, f"in column {self.name!r}, category")
        if self.bounds and not -math.inf < self.bounds[0] <= self.bounds[1] < math.inf:
            raise ValueError(f"the bounds of column {self.name!r} must be finite, the lower first")

    @cached_property
    def codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}


class Schema(
    msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The columns and classes of a model. Without classes, it describes a regression."""

    columns: tuple[Column, ...]
    classes: tuple[Label, ...] = ()
    named: bool = True  # False for arrays, whose columns match by position
    reading: Reading | None = None

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("a schema needs at least one column")
        refuse_past(MAX_COLUMNS, len(self.columns), "columns")
        refuse_past(MAX_CLASSES, len(self.classes), "classes")
        _refuse_repeats(self.names, "column name")
        _refuse_repeats(map(as_text, self.classes), "class")

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def all_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def markers(self) -> dict[int, list[float]]:
        """By column, the values that stand for missing. A marked category has no code anyway."""
        if not self.reading or not self.reading.missing:
            return {}
        from drf_flower.table.cells import encoded_markers

        return {
            at: encoded_markers(self.reading, column.name, column.kind)
            for at, column in enumerate(self.columns)
            if column.kind != "category" and self.reading.markers(column.name)
        }

    @property
    def width(self) -> int:
        """How many numbers a prediction has."""
        return len(self.classes) or 1

    @classmethod
    def infer(cls, X: Any, y: Any, task: Task = "classification") -> Self:
        """Read a schema off a table. Its bounds are values of single rows: use public rows."""
        from drf_flower.table import encoding, labels

        table = encoding.as_table(X)
        named = encoding.names_of(table) is not None
        columns = encoding.describe_columns(table)
        values = encoding.encode(cls(columns, named=named), table)
        classes = labels.factorize(y)[0].tolist() if task == "classification" else []
        return cls(tuple(map(encoding.with_bounds, columns, values.T)), tuple(classes), named)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the schema as JSON that people can edit."""
        Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=cls)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid schema: {error}") from None
