"""The `drf-flower` command. Its modules import NumPy and the rest only once a command runs."""

import sys
from collections.abc import Sequence

import typer

from drf_flower.checks import Faults
from drf_flower.cli.commands import check, evaluate, export, predict, schema, simulate
from drf_flower.cli.deployment_commands import coordinate, site
from drf_flower.cli.study_commands import fingerprint, key, study
from drf_flower.command_line import new_app
from drf_flower.console import printable


def build_app() -> typer.Typer:
    """The app with every command."""
    app = new_app("Train one random forest across sites that cannot pool their rows.")
    for command in (
        check,
        simulate,
        evaluate,
        predict,
        export,
        schema,
        key,
        study,
        fingerprint,
        site,
        coordinate,
    ):
        app.command()(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`. It reports bad input by raising ValueError or OSError."""
    try:
        build_app()(arguments, prog_name="drf-flower")
    except (ValueError, OSError) as error:
        lines = error.lines if isinstance(error, Faults) else [str(error)]
        shown = map(printable, lines)
        print("Error:", "\n".join(shown), file=sys.stderr)
        sys.exit(1)
