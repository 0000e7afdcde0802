"""Checks of options that several commands share."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from typer import BadParameter

from drf_flower.options import OPTIONS


def require_target(given: Mapping[str, Any], alternative: str = "") -> None:
    """Refuse options `given` that name nothing to predict. `alternative` ends the message."""
    if given.keys().isdisjoint({"target", "time", "event"}):
        raise BadParameter(f"give --target, or --time and --event{alternative}")


def check_mapping(mapping: object, study: Path | None) -> None:
    """Refuse a `mapping` that has no `study` to map onto."""
    if mapping and not study:
        raise BadParameter("--mapping goes with --study")


def refuse_beside_study(names: Iterable[str]) -> None:
    """Refuse the options with these `names`, if there are any, since a study settles them."""
    for name in names:
        raise ValueError(f"--{OPTIONS[name].keys[0]} does not go with --study, which settles it")
