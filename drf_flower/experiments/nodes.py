"""The ServerApp of every experiment: it hands sites' rows to Flower's nodes and trains there."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from msgspec.structs import replace

import drf_flower.report.page  # noqa: F401 (matplotlib loads while Ray is starting, not after)
from drf_flower.evaluation.split import Pair
from drf_flower.experiments.node import SEAT, TARGET
from drf_flower.experiments.settings import Settings
from drf_flower.forest.model import Forest
from drf_flower.report.results import Results
from drf_flower.runner import Trained, run
from drf_flower.strategies.message import ForestStrategy
from drf_flower.study import Study

Outcome = tuple[Results, Forest | None]


class _Strategy(ForestStrategy):
    """The experiment holds the test rows, so the model need not travel back to the nodes."""

    def configure_evaluate(self, *_: Any, **__: Any) -> list[Message]:
        return []

    def aggregate_evaluate(self, *_: Any, **__: Any) -> None:
        return None


class Nodes:
    """Flower's nodes. A strategy sees only those that hold a site, so spare ones sit out."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self.rounds = grid, 0
        self._ids: list[int] = []
        self._seats: dict[int, ConfigRecord] = {}
        # Flower registers its nodes while the ServerApp is starting.
        while (found := sorted(grid.get_node_ids())) != self._ids or not found:
            self._ids = found
            time.sleep(0.1)

    def __len__(self) -> int:
        return len(self._ids)

    def get_node_ids(self) -> list[int]:
        return list(self._seats)

    def send_and_receive(self, messages: Sequence[Message], timeout: float) -> Iterable[Message]:
        for message in messages:
            seat = self._seats[message.metadata.dst_node_id]
            message.content = RecordDict({**message.content, SEAT: seat})
        self.rounds += bool(messages)
        return self._grid.send_and_receive(messages, timeout=timeout) if messages else []

    def train(
        self, sites: Mapping[str, Pair], methods: Sequence[str], **settings: Any
    ) -> dict[str, Forest]:
        """Each method's forest. `settings` are those of a strategy."""
        if len(sites) > len(self):
            raise ValueError(
                f"there are {len(sites)} sites but {len(self)} Flower nodes: pass "
                f"--federation-config 'num-supernodes={len(sites)} client-resources-num-cpus=1'"
            )
        strategy = _Strategy(
            methods, evaluate=False, secure_sums=False, min_train_nodes=1, **settings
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


def server_app(experiment: Callable[[Settings, Nodes], Outcome]) -> ServerApp:
    """An app that runs the experiment, writes its folder and prints its table."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        logging.getLogger("flwr").setLevel(logging.WARNING)  # or every round logs a paragraph
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray")  # it concerns GPUs
        settings, nodes = Settings.of(context.run_config), Nodes(grid)
        print(f"Running with {len(nodes)} Flower nodes ...", flush=True)
        results, model = experiment(settings, nodes)
        used = {**context.run_config, **msgspec.to_builtins(settings)}
        results = replace(
            results,
            notes=[*(settings.table.notes if settings.data else ()), *results.notes],
            settings={key: used[key] for key in context.run_config if used[key] != ""},
            extra={**results.extra, "nodes": len(nodes), "flower_rounds": nodes.rounds},
        )
        if model and settings.data:  # so that prediction reads a file as training did
            model = replace(model, schema=replace(model.schema, reading=settings.table.reading))
        trained = Trained(results=results, forests={str(results.chosen): model} if model else {})
        print(run(Study.of("all"), lambda _: trained, settings.out))

    return app
