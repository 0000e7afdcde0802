"""Checks of values that come from users, files and peers. Each raises ValueError."""

from numbers import Integral
from typing import Any

from drf_flower.limits import MAX_ROWS


class Faults(ValueError):
    """Several faults at once, as `lines` that a terminal shows apart."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(lines))
        self.lines = lines


def require(condition: object, fault: str) -> None:
    """Raise ValueError with the text `fault` unless `condition` holds."""
    if not condition:
        raise ValueError(fault)


def within(array: Any, least: float, most: float) -> bool:
    """Whether every item of `array` lies from `least` to `most`. NaN does not."""
    return not len(array) or bool(least <= array.min() and array.max() <= most)


def check_count(name: str, value: Any, least: int, most: int = MAX_ROWS) -> None:
    """Refuse the setting `name` unless its `value` is a whole number from `least` to `most`."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def refuse_past(limit: int, count: int, what: str) -> None:
    """Refuse a `count` of things, named in the plural by `what`, that is over `limit`."""
    if count > limit:
        raise ValueError(f"{count:,} {what} are past the limit of {limit:,}")
