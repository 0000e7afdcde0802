"""The table of options as flags of a typer command, for `drf-flower` and for MPI alike."""

import atexit
import functools
import gc
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, get_args, get_origin

import typer
import typer.core

from drf_flower.console import print_in_utf8
from drf_flower.options import OPTIONS, Option, checked

Command = Callable[..., None]


def _parameter(name: str, option: Option, required: bool) -> inspect.Parameter:
    # Limits are checked afterwards.
    kind: Any = get_args(option.kind)[0] if get_origin(option.kind) is Annotated else option.kind
    flags = [f"--{key}" for key in option.keys]
    declared = typer.Option(*flags, metavar=option.metavar or None, help=option.help)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[(list[kind] if option.repeats else kind) | None, declared],
    )


def with_options(
    names: Iterable[str], required: Collection[str] = (), helps: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """Give a command flags from the table. Its parameter `given` gets those used, by name.

    Args:
        names: The options, in the order of `--help`.
        required: Those of them that must be given.
        helps: Help texts that say more, for this command, than the table's.
    """
    options = {
        name: OPTIONS[name]._replace(help=(helps or {}).get(name, OPTIONS[name].help))
        for name in names
    }

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in options}
            given = {
                name: checked(options[name], value)
                for name, value in values.items()
                if value is not None and value != []
            }
            command(given=given, **arguments)

        written = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in written if p.name != "given"]
        parameters += [_parameter(name, each, name in required) for name, each in options.items()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _collect_garbage_seldom() -> None:
    """Imports make many objects that are never garbage, and going over them slows a short run."""
    # Only full passes are put off. Young garbage can hold large messages, and goes as usual.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)  # which spares a last pass at exit


def new_app(summary: str) -> typer.Typer:
    """An app with plain help, which `summary` opens. From here on, output is UTF-8."""
    print_in_utf8()
    _collect_garbage_seldom()
    # Even for plain help, typer 0.20 would load rich, slowly, and escape brackets for it.
    typer.core.HAS_RICH = False
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
