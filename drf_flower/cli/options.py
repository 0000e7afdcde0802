"""The file-reading options, declared once for every command."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from drf_flower.table.reading import parse_reading

Command = Callable[..., None]

# By parse_reading's keyword: the flag, its type, what it takes, and its help.
_READING: dict[str, tuple[str, Any, str, str]] = {
    "target": ("--target", str, "COL", "The column to predict."),
    "drop": ("--drop", list[str], "COL", "Leave a column out."),
    "missing": ("--missing", list[str], "[COL=]MARK", "Take a value as missing, as in chol=0."),
    "labels": ("--label", list[str], "A,B=CLASS", "Map labels to a class, as in 1,2=disease."),
    "categories": ("--category", list[str], "COL", "Read a column as categories."),
    "numbers": ("--number", list[str], "COL", "Read a column as numbers; bad cells are missing."),
    "separator": ("--separator", str, "CHAR", "One character, 'tab' or 'space'."),
    "decimal": ("--decimal", str, ".|,", "The decimal mark, if the cells do not show it."),
    "dates": ("--dates", str, "dmy|mdy", "Day or month first, if the cells do not show it."),
    "encoding": ("--encoding", str, "NAME", "For text that is not UTF-8, such as cp1252."),
    "header_line": ("--header-line", int, "N", "The line that names the columns."),
}


def reads_files(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Turn a command's `reading: Reading` parameter into the options that build one.

    `without` lists the fields that the command has no use for. Unless it is among them, --target
    is required.
    """
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if name == "target" else None,
            annotation=Annotated[kind | None, typer.Option(flag, metavar=takes, help=text)],
        )
        for name, (flag, kind, takes, text) in _READING.items()
        if name not in without
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            chosen = {option.name: given.pop(option.name) for option in options}
            command(reading=parse_reading(**{k: v for k, v in chosen.items() if v}), **given)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.name != "reading"]
        run.__signature__ = inspect.Signature(parameters + options)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters + options}
        return run

    return decorate
