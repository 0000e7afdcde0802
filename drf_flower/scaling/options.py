"""From the options of a command to its Study, and to what only an MPI experiment has."""

from pathlib import Path
from typing import Any

import msgspec

from drf_flower.checks import check_count
from drf_flower.limits import MAX_ROWS, MAX_TREES
from drf_flower.options import OPTIONS, DataMode, Inference, take
from drf_flower.partition import skellam_weights
from drf_flower.report.imbalance import MU_GRID, mu_text
from drf_flower.scaling.training import METHOD_OF
from drf_flower.study import Study
from drf_flower.synthetic import PAPER_SETS
from drf_flower.table.reading import Reading

_DEFAULT_CLASSES = 10  # as in the paper
_LIMITS = {
    "n_estimators": (1, MAX_TREES),
    "sites": (1, MAX_TREES),
    "threads": (1, MAX_ROWS),
    "samples": (2, MAX_ROWS),
    "classes": (2, MAX_ROWS),
    "steps": (2, 20),
}


class Experiment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a command asks for beside its Study. Its fields are options, and None is not given.

    `name` is the subcommand. The rows are those of `file`, or else generated ones.
    """

    name: str = msgspec.field(name="experiment")
    data_mode: DataMode = msgspec.field(name="data")
    inference: Inference
    file: str | None = None
    samples: int | None = None
    features: int | None = None
    classes: int | None = None
    sites: int | None = None
    threads: int | None = None
    steps: int | None = None
    scale: str | None = None
    mu_data: tuple[str, ...] = ()
    mu_partition: tuple[str, ...] = ()


def _source(chosen: dict[str, Any], study: Study) -> dict[str, Any]:
    """The fields of Experiment that say where the rows come from."""
    size = chosen.get("samples"), chosen.get("features")
    if sum(("dataset" in chosen, "file" in chosen, any(size))) != 1 or size.count(None) == 1:
        raise ValueError("pass one of: --dataset, --samples with --features, --file with --target")
    generates_classes = "file" not in chosen and study.task.statistic == "counts"
    if "classes" in chosen and not generates_classes:
        raise ValueError("--classes is only for generated classes")
    if "file" in chosen:
        if not study.reading.target:
            raise ValueError("--file needs --target, the column to predict, or --time and --event")
        return {"file": str(Path(chosen["file"]).resolve())}
    if study.reading != Reading():
        raise ValueError("--target and the options for reading need --file")
    if (dataset := chosen.get("dataset")) is not None:
        if dataset not in PAPER_SETS:
            raise ValueError(f"--dataset is one of {', '.join(PAPER_SETS)}, not {dataset!r}")
        size = PAPER_SETS[dataset]
    classes = chosen.get("classes", _DEFAULT_CLASSES) if generates_classes else None
    return {"samples": size[0], "features": size[1], "classes": classes}


def _grid(chosen: dict[str, Any], study: Study) -> dict[str, Any]:
    if study.task.statistic != "counts":
        raise ValueError("imbalance needs classes: pass --target, not --time and --event")
    if "file" in chosen and "mu_data" in chosen:
        raise ValueError(
            "--mu-data weights generated classes: on a file only --mu-partition varies"
        )
    grid = {
        "mu_data": chosen.get("mu_data", MU_GRID[:1] if "file" in chosen else MU_GRID),
        "mu_partition": chosen.get("mu_partition", MU_GRID),
    }
    for mu in (*grid["mu_data"], *grid["mu_partition"]):
        skellam_weights(2, mu)  # refuses a bad µ before any cell is trained
    return {name: tuple(dict.fromkeys(map(mu_text, mus))) for name, mus in grid.items()}


def interpret(name: str, given: dict[str, Any]) -> tuple[Study, Experiment]:
    """What the subcommand `name` is to do, from the options `given` under the table's names."""
    for option, (least, most) in _LIMITS.items():
        if option in given:
            check_count(f"--{OPTIONS[option].keys[0]}", given[option], least, most)
    settings = {"random_state": 0, "inference": "voting", **given}
    chosen = take(settings, ("dataset", *Experiment.__struct_fields__))
    study = Study.from_options({"methods": METHOD_OF[chosen["data_mode"]], **settings})
    chosen |= _source(chosen, study) | (_grid(chosen, study) if name == "imbalance" else {})
    chosen.pop("dataset", None)
    return study, Experiment(name=name, **chosen)


def as_settings(study: Study, experiment: Experiment) -> dict[str, Any]:
    """`study` and `experiment` as `settings` in results.json, by which reports group runs."""
    settings = {"trees": study.n_trees, "seed": study.seed, "task": study.task.name}
    settings |= {"growth": study.tree} | ({"reading": study.reading} if experiment.file else {})
    return {**msgspec.to_builtins(experiment), **msgspec.to_builtins(settings)}
