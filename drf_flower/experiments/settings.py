"""An experiment's run config, and the rows and training settings that it stands for."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec.structs import replace

from drf_flower.evaluation.split import Pair, Split, sites_by_column
from drf_flower.table.files import ParsedTable, read_table
from drf_flower.table.reading import Reading, parse_reading

_Count = Annotated[int, msgspec.Meta(ge=0)]
# The keys that say how a file is read. Flower's config has no lists, so ";" separates items.
_READING_WORDS = ("target", "separator", "decimal", "dates", "encoding")
_READING_LISTS = {
    "drop": "drop",
    "missing": "missing",
    "label": "labels",
    "category": "categories",
    "number": "numbers",
}


class Best(msgspec.Struct, frozen=True):
    """The settings that exp1 finds."""

    n_estimators: int
    criterion: str
    voting: str


class _Tuned(msgspec.Struct):
    best: Best


def _existing(name: str) -> Path:
    path = Path(name).expanduser().resolve()
    if not path.exists():
        raise ValueError(
            f"{path} does not exist. Flower keeps the working directory of the first `flwr run` "
            f"({Path.cwd()}) for all later ones, so give an absolute path."
        )
    return path


class Settings(msgspec.Struct, frozen=True, dict=True, rename="kebab", forbid_unknown_fields=True):
    """docs/experiments.md explains each. An app's pyproject.toml lists those that it uses."""

    out: str
    seed: _Count = 0
    data: str = ""
    task: str = "classification"
    reading: Reading = msgspec.field(default_factory=Reading)
    site_column: str = ""
    partition: str = "uniform"
    feature: str = ""
    alpha: float = 0.5
    mu: float = 0.5
    n_estimators: int = 100
    n_trees_per_client: _Count = 0
    n_total_trees: _Count = 0
    criterion: str = ""
    voting: str = "soft"
    tuned: str = ""
    methods: str = ""
    epsilons: str = ""
    delta: float = 1e-6
    samples: _Count = 0
    features: _Count = 0

    @classmethod
    def of(cls, run_config: Mapping[str, Any]) -> Self:
        """With paths resolved, and `out` made, so that a bad one fails before any training."""
        config = dict(run_config)
        lists: Any = {name: str(config.pop(key)).split(";") for key, name in _READING_LISTS.items()}
        words = {key: str(config.pop(key)) for key in _READING_WORDS}
        try:
            line = msgspec.convert(config.pop("header-line"), int)
            reading = parse_reading(**lists, **words, header_line=line)
            settings = replace(msgspec.convert(config, cls), reading=reading)
        except msgspec.ValidationError as error:
            raise ValueError(f"the run config is not valid: {error}") from None
        if reading.target and not settings.data:
            raise ValueError('a target needs data="FILE" too')
        if settings.data:
            if not reading.target:
                raise ValueError('a data file needs target="COLUMN", the column to predict')
            settings = replace(settings, data=str(_existing(settings.data)))
        if settings.tuned:
            file = _existing(f"{settings.tuned}/results.json")
            try:
                best = msgspec.json.decode(file.read_bytes(), type=_Tuned).best
            except msgspec.DecodeError as error:
                raise ValueError(f"{file} is not a result of exp1: {error}") from None
            settings = replace(settings, **msgspec.structs.asdict(best))
        out = Path(settings.out).expanduser().resolve()
        out.mkdir(parents=True, exist_ok=True)
        return replace(settings, out=str(out))

    @property
    def source(self) -> str:
        return Path(self.data).name or "scikit-learn's digits"

    @cached_property
    def table(self) -> ParsedTable:
        if not self.data:
            from sklearn.datasets import load_digits

            X, y = load_digits(return_X_y=True, as_frame=True)
            return ParsedTable(X, y, [], Reading())
        return read_table(self.data, self.reading)

    def split(self, n_sites: int, partition: str = "", mu: float | None = None) -> Split:
        rows: Pair = (self.table.X, self.table.y)
        if self.site_column:
            return Split.of_sites(sites_by_column(*rows, self.site_column), self.task, self.seed)
        return Split.of_partition(
            rows,
            partition or self.partition,
            n_sites,
            self.task,
            self.seed,
            feature=self.feature or ("" if self.data else "pixel_4_4"),
            alpha=self.alpha,
            mu=self.mu if mu is None else mu,
        )

    @property
    def training(self) -> dict[str, Any]:
        """Keyword arguments for a strategy or a Study."""
        optional = ("n_trees_per_client", "n_total_trees", "criterion")
        return {
            "task": self.task,
            "n_estimators": self.n_estimators,
            "voting": self.voting,
            "random_state": self.seed,
        } | {name: value for name in optional if (value := getattr(self, name))}
