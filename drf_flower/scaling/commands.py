"""The subcommands of `python -m drf_flower.scaling`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from threadpoolctl import threadpool_limits

from drf_flower.command_line import new_app, with_options
from drf_flower.options import READING
from drf_flower.report.folder import write_report
from drf_flower.scaling.job import Job
from drf_flower.scaling.options import interpret
from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.report import report_folder, summary
from drf_flower.study import DEFAULT_TREES

HELP_FLAGS = ("-h", "--help")
_CHECKPOINT_SECONDS = 60.0
_LIST_FLAGS = ("--mu-data", "--mu-partition")
_UsageError: Any = typer.BadParameter.__base__  # typer exports only this subclass of it

_SHARED_OPTIONS = (
    *("n_estimators", "random_state", "max_depth", "min_samples_leaf", "max_bins"),
    *("sites", "inference"),
    *("threads", "checkpoint_seconds", "no_model"),
    *("dataset", "samples", "features", "classes", "file", *READING, "event"),
)
_ANY_DATA = {"data_mode": "shared", "task": None}
# Each experiment's help, and the options of its own with their defaults, which are the paper's.
_EXPERIMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "strong": ("Grow --trees trees in all, spread over the ranks.", _ANY_DATA),
    "weak": ("Grow --trees trees for each site, by default one a rank.", _ANY_DATA),
    "laws": (
        "Score forests that double in trees, and in rows.",
        _ANY_DATA | {"n_estimators": 7, "steps": 5, "scale": "both"},
    ),
    "imbalance": (
        "Class imbalance in the data and between sites.",
        {"n_estimators": 224, "sites": 16, "mu_data": None, "mu_partition": None},
    ),
}


def _add_experiment(app: typer.Typer, name: str, comm: Any) -> None:
    about, options = _EXPERIMENTS[name]
    defaults = {option: value for option, value in options.items() if value is not None}
    if name == "imbalance":
        defaults["data_mode"] = "partitioned"
    helps = {
        "out": "The run's folder, which all ranks can reach.",
        "n_estimators": f"By default {defaults.get('n_estimators', DEFAULT_TREES)}.",
        "random_state": "Of the data and the trees; by default 0.",
        "max_depth": "By default none.",
        "sites": f"Local forests; by default {defaults.get('sites', 'one a rank')}.",
        "target": "The file's column to predict; for .npy, its number.",
    }

    @app.command(name, help=about)
    @with_options(("out", *options, *_SHARED_OPTIONS), required=("out",), helps=helps)
    def command(given: dict[str, Any]) -> None:
        out, save_model = Path(given.pop("out")).expanduser(), not given.pop("no_model", False)
        seconds = given.pop("checkpoint_seconds", _CHECKPOINT_SECONDS)
        if not 0 <= seconds < 1e9:
            raise ValueError("--checkpoint-seconds must be from 0 to 1e9")
        study, experiment = interpret(name, defaults | given)
        with threadpool_limits(1):  # our own threads call BLAS
            Job(Ranks(comm), experiment, out, seconds, save_model).run(study)


def _report(
    folder: Path,
    out: Annotated[Path | None, typer.Option(help="By default FOLDER/report.")] = None,
) -> None:
    """Make tables and plots of all runs below FOLDER."""
    results, out = report_folder(folder), out or folder / "report"
    earlier = out / "results.json"
    if earlier.exists() and "runs" not in json.loads(earlier.read_bytes()):
        raise ValueError(f"{out} holds a run's results: pass another --out")
    page = write_report(results, out)
    print(summary(results), *results.notes, f"Wrote {page.resolve()}", sep="\n\n")


def _one_value_a_flag(arguments: Sequence[str]) -> Iterator[str]:
    """Spell `--mu-data inf 2` as `--mu-data inf --mu-data 2`, which is all that typer reads."""
    flag, n_values = "", 0
    for argument in arguments:
        if argument.startswith("--") or argument in HELP_FLAGS:
            flag, n_values = argument, 0
        else:
            if flag in _LIST_FLAGS and n_values:
                yield flag
            n_values += 1
        yield argument


def run_command(arguments: Sequence[str], comm: Any) -> None:
    """Carry out these `arguments` on the communicator `comm`, which `report` does not need.

    A usage error is raised as a ValueError, since typer would print it on every rank.
    """
    app = new_app("Grow forests across MPI ranks: start it with mpirun -n P.")
    for name in _EXPERIMENTS:
        _add_experiment(app, name, comm)
    app.command("report")(_report)
    command = typer.main.get_command(app)
    # Calling the app would end the process quietly on Ctrl-C, and leave other ranks waiting.
    try:
        with command.make_context(
            "python -m drf_flower.scaling",
            list(_one_value_a_flag(arguments)) or ["--help"],
            help_option_names=list(HELP_FLAGS),
        ) as context:
            command.invoke(context)
    except typer.Exit:  # the help has been printed
        pass
    except _UsageError as error:
        raise ValueError(f"{error.format_message()} (see --help)") from None
