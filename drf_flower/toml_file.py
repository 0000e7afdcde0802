"""TOML files that people edit: read with errors that say what to correct, and written by line."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.inspect import ListType, StructType, Type, type_info

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_TOML_BYTES

Shape = TypeVar("Shape", bound=msgspec.Struct)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keys and values in the file at `path`."""
    with open(path, "rb") as file:
        data = file.read(MAX_TOML_BYTES + 1)
    refuse_past(MAX_TOML_BYTES, len(data), "bytes or more")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace("Cannot overwrite a value", "a key is given twice")
        raise ValueError(f"it is not valid TOML: {cause}") from None


def convert(document: dict[str, Any], shape: type[Shape]) -> Shape:
    """The `document` as a Struct of this `shape`. The error names every unknown key."""
    if unknown := list(_unknown_keys(document, type_info(shape), "")):
        raise ValueError("; ".join(unknown[:10]))
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from None


def _unknown_keys(value: Any, shape: Type, place: str) -> Iterable[str]:
    if isinstance(shape, ListType) and isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _unknown_keys(item, shape.item_type, f"{place} number {number}")
    elif isinstance(shape, StructType) and isinstance(value, dict):
        known = {field.encode_name: field.type for field in shape.fields}
        for key, item in value.items():
            if key in known:
                yield from _unknown_keys(item, known[key], f" in [{key}]")
            else:
                yield f"unknown key {key!r}{place}: {advise(key, known)}"


def advise(key: str, known: Iterable[str]) -> str:
    """What to tell someone who wrote `key`, which is not among those `known`."""
    names = list(known)
    if close := difflib.get_close_matches(key.lower(), names, 1):
        return f"did you mean {close[0]!r}?"
    return f"it takes {', '.join(names[:20]) or 'none'}"


def spell_key(key: str) -> str:
    """`key` as TOML, in quotes if it needs them."""
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else spell(key)


def spell(value: Any) -> str:
    """`value` as TOML on one line, with no character that a terminal would act on."""
    if isinstance(value, str):
        text = value.replace("\\", "\\\\").replace('"', '\\"')
        return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in text) + '"'
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{spell_key(k)} = {spell(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spell, value))}]"
    return str(value).lower()  # truth values, numbers and dates
