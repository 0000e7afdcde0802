"""The `drf-flower` command. Its modules import NumPy and the rest only once a command runs."""

import sys
from collections.abc import Sequence

import typer
import typer.core


def build_app() -> typer.Typer:
    from drf_flower.cli import commands
    from drf_flower.deployment.commands import init, site

    app = typer.Typer(
        help="Train one random forest across sites that cannot pool their rows.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    local = (commands.check, commands.simulate, commands.predict, commands.export, commands.schema)
    for command in (*local, init, site):
        app.command()(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """A command reports bad input by raising ValueError or OSError."""
    # Even for plain help, typer 0.20 would load rich, slowly, and escape brackets for it.
    typer.core.HAS_RICH = False
    try:
        build_app()(arguments, prog_name="drf-flower")
    except (ValueError, OSError) as error:
        message = "".join(letter if letter.isprintable() else " " for letter in str(error))
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
