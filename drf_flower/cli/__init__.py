"""The `drf-flower` command. Its modules import NumPy and the rest only once a command runs."""

import sys
from collections.abc import Sequence

import typer


def build_app() -> typer.Typer:
    from drf_flower.cli import commands

    app = typer.Typer(
        help="Train one random forest across sites that cannot pool their rows.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (commands.predict, commands.export):
        app.command()(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """A command reports bad input by raising ValueError or OSError."""
    try:
        build_app()(arguments, prog_name="drf-flower")
    except (ValueError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
