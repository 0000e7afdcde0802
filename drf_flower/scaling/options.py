"""The command line's options."""

import argparse
from pathlib import Path
from typing import Any, NoReturn, get_args

from drf_flower.checks import check_count
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_ROWS, MAX_TREES
from drf_flower.partition import skellam_weights
from drf_flower.report.imbalance import MU_GRID, mu_text
from drf_flower.scaling.record import Inference, Settings
from drf_flower.scaling.training import DataMode
from drf_flower.synthetic import PAPER_SETS
from drf_flower.table.reading import Reading, parse_reading
from drf_flower.tasks import TASKS, find_task

_EXPERIMENTS = {
    "strong": ("grow --trees trees in all, spread over the ranks", 100),
    "weak": ("grow --trees trees on each rank", 100),
    "laws": ("accuracy against trees, and against trees and rows, from --trees trees up", 7),
    "imbalance": ("class imbalance in the data and between sites", 224),
}
_REPEATED_READING = {
    "drop": "--drop",
    "missing": "--missing",
    "labels": "--label",
    "categories": "--category",
    "numbers": "--number",
}
_SINGLE_READING = ("separator", "decimal", "dates", "encoding")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")  # argparse would print on every rank


def _add_data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data: --dataset, or --samples and --features, or --file")
    add.add_argument("--dataset", choices=PAPER_SETS, help="one of the paper's synthetic sets")
    add.add_argument("--samples", type=int, help="rows to generate: 75%% train, 25%% test")
    add.add_argument("--features", type=int, help="features to generate")
    add.add_argument("--classes", type=int, help="classes to generate (10)")
    add.add_argument("--file", type=Path, help="a Parquet, CSV or .npy file")
    add.add_argument("--target", help="the file's column to predict; for .npy, its number")
    reading = parser.add_argument_group("reading a file, as in `drf-flower check`")
    for name, flag in _REPEATED_READING.items():
        reading.add_argument(flag, dest=name, action="append", default=[], metavar="TEXT")
    for name in _SINGLE_READING:
        reading.add_argument(f"--{name}", metavar="TEXT")
    reading.add_argument("--header-line", type=int, metavar="N")


def _add_experiment(parser: argparse.ArgumentParser, name: str, trees: int) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the run's folder, which all ranks can reach")
    add("--trees", type=int, default=trees, help="(%(default)s)")
    add("--seed", type=int, default=0, help="of the data and the trees (0)")
    if name == "imbalance":
        parser.set_defaults(data="partitioned", task="classification", sites=16)
        add("--mu-data", type=float, nargs="+", help="inf is balanced (inf 10 5 2 1 0.5)")
        add("--mu-partition", type=float, nargs="+", help="inf is IID (inf 10 5 2 1 0.5)")
    else:
        add("--data", choices=get_args(DataMode), default="shared", help="(shared)")
        add("--task", choices=list(TASKS), default="classification", help="(classification)")
    if name == "laws":
        add("--steps", type=int, default=5, help="forest sizes, each twice the last (5)")
        add("--scale", choices=("trees", "both"), default="both", help="rows too, or not (both)")
    add("--inference", choices=get_args(Inference), default="voting", help="(voting)")
    add("--sites", type=int, help="local forests (one a rank; 16 for imbalance)")
    add("--threads", type=int, help="on each rank (its share of the host's cores)")
    add("--max-depth", type=int, help="(none; 32 for joint data)")
    add("--min-samples-leaf", type=int, default=1, help="(1)")
    add("--checkpoint-seconds", type=float, default=60, help="of growth between saves (60)")
    add("--no-model", action="store_true", help="write no model.drf, which rank 0 must hold")
    _add_data(parser)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = _Parser("mpirun -n P python -m drf_flower.scaling", description="Forests over MPI.")
    commands = parser.add_subparsers(dest="experiment", required=True)
    for name, (about, trees) in _EXPERIMENTS.items():
        _add_experiment(commands.add_parser(name, help=about, description=about), name, trees)
    report = commands.add_parser("report", help="tables and plots from a folder of runs")
    report.add_argument("folder", type=Path)
    report.add_argument("--out", type=Path, help="(FOLDER/report)")
    return parser.parse_args(arguments)


def _data(given: argparse.Namespace) -> dict[str, Any]:
    names = ("target", "header_line", *_REPEATED_READING, *_SINGLE_READING)
    reading = parse_reading(**{name: vars(given)[name] for name in names})
    size = (given.samples, given.features)
    if (
        sum((bool(given.dataset), bool(given.file), size != (None, None))) != 1
        or size.count(None) == 1
    ):
        raise ValueError("pass one of: --dataset, --samples with --features, --file with --target")
    if given.classes is not None and (given.file or given.task == "regression"):
        raise ValueError("--classes is only for generated classes")
    if given.file:
        if not reading.target:
            raise ValueError("--file needs --target, the column to predict")
        return {"file": str(given.file.resolve()), "reading": reading}
    if reading != Reading():
        raise ValueError("--target and the options for reading need --file")
    samples, features = PAPER_SETS.get(given.dataset, size)
    classes = None if given.task == "regression" else given.classes or 10
    return {"samples": samples, "features": features, "classes": classes}


def _grid(given: argparse.Namespace) -> dict[str, Any]:
    if given.file and given.mu_data:
        raise ValueError(
            "--mu-data weights generated classes: on a file only --mu-partition varies"
        )
    grid = {
        "mu_data": given.mu_data or (MU_GRID[:1] if given.file else MU_GRID),
        "mu_partition": given.mu_partition or MU_GRID,
    }
    for mu in (*grid["mu_data"], *grid["mu_partition"]):
        skellam_weights(2, mu)
    return {name: tuple(dict.fromkeys(map(mu_text, mus))) for name, mus in grid.items()}


def settings_of(given: argparse.Namespace) -> Settings:
    limits = {"trees": (1, MAX_TREES), "sites": (1, MAX_TREES), "threads": (1, MAX_ROWS)}
    limits |= {"samples": (2, MAX_ROWS), "classes": (2, MAX_ROWS), "steps": (2, 20)}
    for name, (least, most) in (limits | {"seed": (0, 2**63 - 1)}).items():
        if (value := vars(given).get(name)) is not None:
            check_count(f"--{name}", value, least, most)
    if not 0 <= given.checkpoint_seconds < 1e9:
        raise ValueError("--checkpoint-seconds must be from 0 to 1e9")
    growth = {"max_depth": given.max_depth, "min_samples_leaf": given.min_samples_leaf}
    fields = {name: vars(given).get(name) for name in Settings.__struct_fields__}
    fields |= {"growth": TreeSettings.of(find_task(given.task), **growth), **_data(given)}
    fields |= _grid(given) if given.experiment == "imbalance" else {}
    chosen: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    return Settings(**chosen)
