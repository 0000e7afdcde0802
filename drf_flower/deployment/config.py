"""Typed settings from Flower's node and run configs, which hold only scalars."""

from typing import Any, TypeVar

import msgspec
from flwr.app import UserConfig

from drf_flower.table.reading import Reading, parse_reading

Settings = TypeVar("Settings")

_LISTS = ("drop", "missing", "label", "category", "number", "allow", "keep-column")
# The command line's names for the reading options, to parse_reading's.
_READING = {name.replace("_", "-"): name for name in Reading.__struct_fields__}
_READING |= {"label": "labels", "category": "categories", "number": "numbers"}


def parse_config(config: UserConfig, kind: type[Settings]) -> tuple[Settings, Reading]:
    """An empty value counts as not given, and semicolons part the items of a list."""
    given: dict[str, Any] = {
        key: [item.strip() for item in str(value).split(";")] if key in _LISTS else value
        for key, value in config.items()
        if value != "" and key not in ("partition-id", "num-partitions")
    }
    options = {name: given.pop(key) for key, name in _READING.items() if key in given}
    return msgspec.convert(given, kind), parse_reading(**options)
