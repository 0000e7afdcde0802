"""What a run was asked to do, and what it adds to results.json."""

from typing import Literal

import msgspec

from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.report.imbalance import Cell
from drf_flower.scaling.training import DataMode
from drf_flower.scaling.worker import Phase
from drf_flower.table.reading import Reading

Inference = Literal["voting", "model"]


class Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options of the command line. None means that the option was not given."""

    experiment: str
    trees: int
    seed: int
    task: str
    data: DataMode
    inference: Inference
    growth: TreeSettings
    file: str | None = None
    reading: Reading | None = None
    samples: int | None = None
    features: int | None = None
    classes: int | None = None
    sites: int | None = None
    threads: int | None = None
    steps: int | None = None
    scale: str | None = None
    mu_data: tuple[str, ...] = ()
    mu_partition: tuple[str, ...] = ()


class RankRecord(msgspec.Struct):
    host: str
    threads: int
    phases: dict[str, Phase]


class Point(msgspec.Struct):
    """One forest of the scaling laws."""

    series: str
    trees: int
    rows: int
    scores: dict[str, float]


class Record(msgspec.Struct, kw_only=True):
    settings: Settings
    dataset: str
    ranks: list[RankRecord]
    versions: dict[str, str]
    resumed_trees: int
    classes: list[bool | int | float | str]
    trees: int
    scores: dict[str, float]
    local_scores: dict[str, float] = {}
    confusion: list[tuple[int, int, int]] = []
    laws: list[Point] = []
    cells: list[Cell] = []

    def seconds(self, *phases: str) -> float:
        """Of the slowest rank."""
        return max(sum(r.phases.get(name, Phase()).seconds for name in phases) for r in self.ranks)

    def peak_memory(self, phase: str) -> int:
        return max(rank.phases.get(phase, Phase()).peak_memory_bytes for rank in self.ranks)

    def bytes_sent(self, phase: str) -> int:
        return sum(rank.phases.get(phase, Phase()).bytes_sent for rank in self.ranks)
