"""The mapping file, in which a site says how its own export differs from a study."""

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import msgspec

from drf_flower import toml_file
from drf_flower.checks import require
from drf_flower.table.columns import Column, Label, refuse_repeats


class SiteMapping(msgspec.Struct, frozen=True, kw_only=True):
    """One site's mapping. Apart from those of `rename`, the keys are the study's column names.

    Args:
        rename: The study's name for a column of the file.
        missing: Cells that stand for a missing value. They are taken out first.
        recode: The study's value for each of the file's.
        scale: What to multiply by, after recoding.
        constant: The value of a column in every row, whatever the file has.
        separator: Like those below, the reading option of that name.
    """

    rename: dict[str, str] = {}
    missing: dict[str, list[Label]] = {}
    recode: dict[str, dict[str, Label]] = {}
    scale: dict[str, float] = {}
    constant: dict[str, Label] = {}
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    sheet: str | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], columns: Sequence[Column]) -> Self:
        """Read the mapping at `path`, for a study that reads these `columns`."""
        try:
            mapping = toml_file.convert(toml_file.read_toml(path), cls)
            mapping._check({column.name: column for column in columns})
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} is not a valid mapping: {error}") from None
        return mapping

    def _check(self, columns: dict[str, Column]) -> None:
        refuse_repeats(self.rename.values(), "in rename, the study's column")
        for action in ("rename", "missing", "recode", "scale", "constant"):
            for name in self.rename.values() if action == "rename" else getattr(self, action):
                if name not in columns:
                    advice = toml_file.advise(name, columns)
                    raise ValueError(f"{action} names {name!r}, which the study lacks: {advice}")
        for name, factor in self.scale.items():
            require(columns[name].kind == "number", f"scale names {name!r}, which is no number")
            require(factor and math.isfinite(factor), f"the scale of {name!r} cannot be {factor}")

    def line(self, action: str, name: str, value: Any) -> str:
        """The line that gives `name` this `value` under `action`, on top of what it has."""
        if (before := getattr(self, action).get(name)) is not None:
            if action == "missing":
                value = [*before, *value]
            elif action == "recode":
                value = before | value
        return f"{action}.{toml_file.spell_key(name)} = {toml_file.spell(value)}"
