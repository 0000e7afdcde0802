"""The ServerApp of every experiment: it hands sites' rows to Flower's nodes and trains there."""

import dataclasses
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from msgspec.structs import replace

import drf_flower.report.page  # noqa: F401 (matplotlib loads while Ray is starting, not after)
from drf_flower.console import print_in_utf8
from drf_flower.evaluation.split import Pair
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.node import SEAT, TARGET
from drf_flower.experiments.run_config import resolved, study_of
from drf_flower.forest.model import Forest
from drf_flower.report.results import Results
from drf_flower.runner import Trained, run
from drf_flower.strategies.message import ForestStrategy
from drf_flower.study import Study

# It takes a Study, its Dataset, the Nodes and, by name, any options that are its own.
Experiment = Callable[..., Trained]


class _Strategy(ForestStrategy):
    """The experiment holds the test rows, so the model need not travel back to the nodes."""

    def configure_evaluate(self, *_: Any, **__: Any) -> list[Message]:
        return []

    def aggregate_evaluate(self, *_: Any, **__: Any) -> None:
        return None


class Nodes:
    """The nodes of a `grid`. Strategies see only those that hold a site, so others sit out."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self.rounds = grid, 0
        self._ids: list[int] = []
        self._seats: dict[int, ConfigRecord] = {}
        # Flower registers its nodes while the ServerApp is starting.
        while (connected := sorted(grid.get_node_ids())) != self._ids or not connected:
            self._ids = connected
            time.sleep(0.1)

    def __len__(self) -> int:
        return len(self._ids)

    def get_node_ids(self) -> list[int]:
        """As Grid's, for the nodes that hold a site."""
        return list(self._seats)

    def send_and_receive(self, messages: Sequence[Message], timeout: float) -> Iterable[Message]:
        """As Grid's. Each of the `messages` also tells its node where its rows are."""
        for message in messages:
            seat = self._seats[message.metadata.dst_node_id]
            message.content = RecordDict({**message.content, SEAT: seat})
        self.rounds += bool(messages)
        return self._grid.send_and_receive(messages, timeout=timeout) if messages else []

    def train(
        self, study: Study, sites: Mapping[str, Pair], methods: Sequence[str]
    ) -> dict[str, Forest]:
        """The forest of each of `methods`, under the `study`'s settings, from the `sites`' rows."""
        if len(sites) > len(self):
            raise ValueError(
                f"there are {len(sites)} sites but {len(self)} Flower nodes: pass "
                f"--federation-config 'num-supernodes={len(sites)} client-resources-num-cpus=1'"
            )
        strategy = _Strategy(
            study=dataclasses.replace(study, methods=tuple(dict.fromkeys(methods)))
        )
        with tempfile.TemporaryDirectory(prefix="drf-flower-") as folder:
            self._seats = {}
            for node, (site, (X, y)) in zip(self._ids, sites.items(), strict=False):
                file = Path(folder, f"{node}.feather")
                X.assign(**{TARGET: y}).reset_index(drop=True).to_feather(
                    file, compression="uncompressed"
                )
                self._seats[node] = ConfigRecord({"site": site, "file": str(file)})
            strategy.start(cast(Grid, self))
        return strategy.forests


def _with_reading(forest: Forest, dataset: Dataset) -> Forest:
    """So that prediction reads a file as training did."""
    reading = dataset.table.reading if dataset.file else forest.schema.reading
    return replace(forest, schema=replace(forest.schema, reading=reading))


def _summary(results: Results) -> str:
    return "\n".join(["", results.title, "", results.table(), "", *results.notes])


def server_app(experiment: Experiment) -> ServerApp:
    """An app that runs the `experiment`, writes its folder and prints its table."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        logging.getLogger("flwr").setLevel(logging.WARNING)  # or every round logs a paragraph
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")  # it concerns GPUs
        config = resolved(context.run_config)
        study, options = study_of(config)

        def carrier(study: Study) -> Trained:
            dataset, nodes = Dataset(study), Nodes(grid)
            source = f" on {dataset.file}" if dataset.file else ""
            print(f"Running with {len(nodes)} Flower nodes{source} ...", flush=True)
            trained = experiment(study, dataset, nodes, **options)
            results = replace(
                trained.results,
                notes=[*(dataset.table.notes if dataset.file else ()), *trained.results.notes],
                settings=config,
                extra={**trained.results.extra, "nodes": len(nodes), "flower_rounds": nodes.rounds},
            )
            forests = {name: _with_reading(each, dataset) for name, each in trained.forests.items()}
            return replace(trained, results=results, forests=forests)

        print_in_utf8()
        print(run(study, carrier, config["out"], _summary))

    return app
