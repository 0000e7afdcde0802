"""An experiment's run config, as a study. docs/experiments.md explains each key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from drf_flower.options import DIVISION, EXPERIMENT, READING, TRAINING, from_config, take
from drf_flower.study import Study

# These go to the experiment, and not into its study. `delta` goes with each of `epsilons`.
_PASSED_ON = (*EXPERIMENT, "samples", "features", "delta")


class Best(msgspec.Struct, frozen=True):
    """The settings that exp1 finds, and that the key `tuned` takes from its results."""

    n_estimators: int
    criterion: str
    voting: str


class _Tuned(msgspec.Struct):
    best: Best


def resolved(config: Mapping[str, Any]) -> dict[str, Any]:
    """The run `config` as it takes effect: with absolute paths, tuned settings and no blanks."""
    used = {key: value for key, value in config.items() if value != ""}
    if "target" in used and "data" not in used:
        raise ValueError('a target needs data="FILE" too')
    if "data" in used:
        if "target" not in used:
            raise ValueError('a data file needs target="COLUMN", the column to predict')
        used["data"] = str(_existing(used["data"]))
    if "tuned" in used:
        file = _existing(f"{used['tuned']}/results.json")
        try:
            best = msgspec.json.decode(file.read_bytes(), type=_Tuned).best
        except msgspec.DecodeError as error:
            raise ValueError(f"{file} is not a result of exp1: {error}") from None
        used |= {"n-estimators": best.n_estimators, "criterion": best.criterion}
        used["voting"] = best.voting
    return used | {"out": str(Path(str(config["out"])).expanduser().resolve())}


def study_of(config: Mapping[str, Any]) -> tuple[Study, dict[str, Any]]:
    """The study in a `resolved` run `config`, and the options that are the experiment's own."""
    given = from_config(config, [*READING, *TRAINING, *DIVISION, *_PASSED_ON, "data", "out"])
    take(given, ("out", "tuned"))
    options = take(given, _PASSED_ON)
    given.setdefault("methods", ["rf_s_dts_wa"])  # a policy, so that "" adds nothing to exp3
    files = [Path(given.pop("data"))] if "data" in given else []
    return Study.from_options(given, files), options


def _existing(name: object) -> Path:
    path = Path(str(name)).expanduser().resolve()
    if not path.exists():
        raise ValueError(
            f"{path} does not exist. Flower keeps the working directory of the first `flwr run` "
            f"({Path.cwd()}) for all later ones, so give an absolute path."
        )
    return path
