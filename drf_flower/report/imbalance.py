"""The study of class imbalance: a grid of µ_data × µ_partition, and its heat maps."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import msgspec

from drf_flower.report.confusion import confusion_map
from drf_flower.report.figures import Figure, HeatMap, Table
from drf_flower.report.wording import METRIC_NAMES
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.tally import Tally

MU_GRID = (math.inf, 10.0, 5.0, 2.0, 1.0, 0.5)
_SHOWN = ("balanced_accuracy", "accuracy", "kappa")


def mu_text(mu: float) -> str:
    """`mu` as cells hold it: as text, since JSON has no infinity."""
    return f"{mu:g}"


def mean_metrics(tallies: Sequence[Tally]) -> dict[str, float]:
    """The mean over `tallies` of each metric that all of them have."""
    metrics = [tally.metrics() for tally in tallies]
    shared = [name for name in METRIC_NAMES if metrics and all(name in each for each in metrics)]
    return {name: fmean(each[name] for each in metrics) for name in shared}


def confusion_of(tally: Tally) -> list[tuple[int, int, int]]:
    """The `tally`'s (true class, predicted class, rows), if its task counts any."""
    return tally.confusion if isinstance(tally, ClassTally) else []


class Cell(msgspec.Struct, frozen=True):
    """The global forest's metrics, and the mean of the local forests', on the same test rows."""

    mu_data: str
    mu_partition: str
    global_metrics: dict[str, float]
    local_metrics: dict[str, float]
    confusion: list[tuple[int, int, int]]  # the global forest's, as in a Tally
    local_confusion: list[tuple[int, int, int]]  # that of the middle site's forest

    @classmethod
    def of(cls, mu_data: float, mu_partition: float, whole: Tally, local: Sequence[Tally]) -> Self:
        """The cell at `mu_data` and `mu_partition`, from the `whole` and the `local` forests."""
        example = confusion_of(local[len(local) // 2]) if local else []
        mus = mu_text(mu_data), mu_text(mu_partition)
        return cls(*mus, whole.metrics(), mean_metrics(local), confusion_of(whole), example)


def figures(cells: Sequence[Cell], classes: Sequence[object]) -> list[Figure | Table]:
    """A table of all `cells`, heat maps if there are several, and confusions of `classes`."""
    columns = [f"{METRIC_NAMES[name]}, {of}" for name in _SHOWN for of in ("global", "local")]
    rows = [
        [_mu(cell.mu_data), _mu(cell.mu_partition)]
        + [of.get(name) for name in _SHOWN for of in (cell.global_metrics, cell.local_metrics)]
        for cell in cells
    ]
    caption = "A smaller µ is a stronger imbalance. Local scores are the mean over sites."
    drawn: list[Figure | Table] = [
        Table("Class imbalance", ["µ data", "µ partition", *columns], rows, caption)
    ]
    if len(cells) > 1:
        drawn += [heat_map for name in _SHOWN for heat_map in _heat_maps(cells, name)]
    # Of a whole grid, the two cells that the paper looks into.
    pair = [c for c in cells if c.mu_data == "2" and c.mu_partition in ("inf", "1")]
    for cell in cells if len(cells) <= 2 else pair or (cells[0], cells[-1]):
        where = f"µ data {_mu(cell.mu_data)}, µ partition {_mu(cell.mu_partition)}"
        matrices = {"Global forest": cell.confusion, "One local forest": cell.local_confusion}
        drawn += [confusion_map(f"{of}: {where}", m, classes) for of, m in matrices.items() if m]
    return drawn


def _mu(text: str) -> str:
    return text.replace("inf", "∞")


def _heat_maps(cells: Sequence[Cell], name: str) -> list[HeatMap]:
    across = sorted({cell.mu_data for cell in cells}, key=float, reverse=True)
    down = sorted({cell.mu_partition for cell in cells}, key=float, reverse=True)
    scores = {
        "global forest": {(c.mu_data, c.mu_partition): c.global_metrics.get(name) for c in cells},
        "local forests": {(c.mu_data, c.mu_partition): c.local_metrics.get(name) for c in cells},
    }
    known = {of: {at: v for at, v in grid.items() if v is not None} for of, grid in scores.items()}
    values = [value for grid in known.values() for value in grid.values()]
    return [
        HeatMap(
            f"{METRIC_NAMES[name]} of the {of}",
            "µ data",
            "µ partition",
            list(map(_mu, across)),
            list(map(_mu, down)),
            [[grid.get((x, y), math.nan) for x in across] for y in down],
            limits=(min(values), max(values)),
        )
        for of, grid in known.items()
        if grid
    ]
