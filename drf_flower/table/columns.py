"""What a table's features look like: names, kinds, bounds and categories, but never counts."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import msgspec

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_CATEGORIES, MAX_COLUMNS
from drf_flower.table.reading import Kind, Reading
from drf_flower.table.spelling import Spellings

Label = bool | int | float | str


def as_text(value: object) -> str:
    """The one spelling of `value` by which categories and classes match: 1.0 and 1 are "1"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def sorted_categories(categories: Iterable[str]) -> tuple[str, ...]:
    """The distinct `categories` in order: numerals first and by length, so "2" precedes "10"."""
    return tuple(
        sorted(
            set(categories), key=lambda text: (len(text) if text.isdecimal() else math.inf, text)
        )
    )


def refuse_repeats(values: Iterable[str], what: str) -> None:
    """Raise ValueError if any of `values` occurs twice. The message calls it `what`."""
    if len(set(listed := list(values))) < len(listed):
        ((value, count),) = Counter(listed).most_common(1)
        raise ValueError(f"{what} {value!r} occurs {count} times")


class Column(
    msgspec.Struct, frozen=True, dict=True, omit_defaults=True, forbid_unknown_fields=True
):
    """One feature.

    Args:
        name: The name by which tables are matched to it.
        kind: "number", "category" or "date". A date, and so its bounds, counts days since 1970.
        categories: The texts that a column of categories can hold, in the order of their codes.
        bounds: The least and greatest value of a number or date, where they are known.
        ordered: Whether the categories were given in an order, which joining sites then keeps.
        unit: What a number is measured in, for people to read.
        optional: A table may lack the column, which then counts as missing.
        coded: Its numbers are codes, so a study knows none outside `bounds`.
    """

    name: str
    kind: Kind = "number"
    categories: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None
    ordered: bool = False
    unit: str = ""
    optional: bool = False
    coded: bool = False

    def __post_init__(self) -> None:
        if self.categories:
            refuse_past(MAX_CATEGORIES, len(self.categories), f"categories in column {self.name!r}")
            refuse_repeats(self.categories, f"in column {self.name!r}, category")
        if self.bounds and not -math.inf < self.bounds[0] <= self.bounds[1] < math.inf:
            raise ValueError(f"the bounds of column {self.name!r} must be finite, the lower first")

    @cached_property
    def spellings(self) -> Spellings:
        """Finds a category's code, which is its index in `categories`."""
        return Spellings(self.categories)

    def code(self, cell: object) -> int | None:
        """The code of the category that `cell` stands for, or None."""
        if isinstance(cell, str):
            return self.spellings.find(cell)
        return self.spellings.find(as_text(cell), is_number=True)


class Features(
    msgspec.Struct,
    kw_only=True,
    frozen=True,
    dict=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
):
    """The columns of a model's input: all that is needed to encode a table.

    Args:
        columns: In the order of the encoded matrix.
        named: False for arrays, whose columns match by position.
        reading: The options with which the training files were read, if there were files.
    """

    columns: tuple[Column, ...]
    named: bool = True
    reading: Reading | None = None

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("a schema needs at least one column")
        refuse_past(MAX_COLUMNS, len(self.columns), "columns")
        refuse_repeats(self.names, "column name")

    @cached_property
    def names(self) -> list[str]:
        """The columns' names, in order."""
        return [column.name for column in self.columns]

    @cached_property
    def all_numbers(self) -> bool:
        """Whether no column holds categories or dates."""
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def markers(self) -> dict[int, list[float]]:
        """By column index, the encoded values that stand for missing.

        Columns of categories need no entry: a marker is no category, so it has no code.
        """
        if not self.reading or not self.reading.missing:
            return {}
        from drf_flower.table.cells import encoded_markers  # brings in pandas, which is slow

        return {
            at: encoded_markers(self.reading.markers(column.name), column.kind, self.reading.dates)
            for at, column in enumerate(self.columns)
            if column.kind != "category" and self.reading.markers(column.name)
        }
