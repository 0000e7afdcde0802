"""The same strategies for Flower's Message API. They talk to the same clients."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from logging import INFO
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import EvaluateIns, FitIns, MetricsAggregationFn, Scalar, log
from flwr.compat.common import recorddict_compat as records
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from drf_flower.strategies.training import Results, Training

Aggregate = Callable[[list[RecordDict], str], MetricRecord]


def _read(replies: Iterable[Message], parse: Callable[[RecordDict], Any]) -> Results:
    results = []
    for reply in replies:
        with suppress(KeyError, TypeError, ValueError):  # an error or foreign content: no reply
            result = parse(reply.content)
            for name, record in reply.content.metric_records.items():
                if not name.startswith(("fitres.", "evaluateres.")):  # added by a client mod
                    result.metrics = {**result.metrics, **record}
            results.append((reply.metadata.src_node_id, result))
    return results


def _metric_record(metrics: dict[str, Scalar]) -> MetricRecord | None:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    return MetricRecord({name: float(value) for name, value in numbers.items()}) or None


def _as_classic(aggregate: Aggregate, weight: str) -> MetricsAggregationFn:
    def classic(reported: list[tuple[int, dict[str, Scalar]]]) -> Any:
        own = (
            _metric_record({**found, weight: rows}) or MetricRecord() for rows, found in reported
        )
        return dict(aggregate([RecordDict({"metrics": record}) for record in own], weight))

    return classic


class ForestStrategy(Training, Strategy):
    """`action` addresses `@app.train(action)` and `@app.evaluate(action)` in a ClientApp."""

    def __init__(
        self,
        methods: str | Sequence[str] | None = None,
        *,
        action: str | None = None,
        min_available_nodes: int | None = None,
        min_train_nodes: int | None = None,
        min_evaluate_nodes: int | None = None,
        weighted_by_key: str = "num-examples",
        train_metrics_aggr_fn: Aggregate | None = None,
        evaluate_metrics_aggr_fn: Aggregate | None = None,
        **settings: Any,
    ) -> None:
        settings.setdefault("min_available_clients", min_available_nodes)
        settings.setdefault("min_fit_clients", min_train_nodes)
        settings.setdefault("min_evaluate_clients", min_evaluate_nodes)
        for phase, given in (
            ("fit", train_metrics_aggr_fn),
            ("evaluate", evaluate_metrics_aggr_fn),
        ):
            if given:
                settings[f"{phase}_metrics_aggregation_fn"] = _as_classic(given, weighted_by_key)
        super().__init__(methods, **settings)
        self._suffix = f".{action}" if action else ""

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Train to the end. The forest is then in `.model`, and `evaluate_fn` runs once."""
        self._grid, self.timeout = grid, timeout or self.timeout
        rounds = num_rounds or self.rounds
        result = super().start(grid, ArrayRecord(), rounds, self.timeout)
        if evaluate_fn and (found := evaluate_fn(rounds, ArrayRecord())) is not None:
            result.evaluate_metrics_serverapp[rounds] = found
        return result

    def summary(self) -> None:
        log(INFO, "\t└──> Methods: %s", ", ".join(self.study.methods))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes, parameters, scalars = self._next_request(True, grid.get_node_ids)
        content = records.fitins_to_recorddict(FitIns(parameters, scalars), True)
        return [Message(content, node, MessageType.TRAIN + self._suffix) for node in nodes]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[None, MetricRecord | None]:
        found: dict[str, Scalar] = {}
        while self._training:
            results = _read(replies, lambda content: records.recorddict_to_fitres(content, False))
            found = self._receive_training(results)
            # The number of rounds was fixed beforehand, and very large sums need more.
            if server_round < self.rounds or not self._training:
                break
            asked = self.configure_train(server_round, ArrayRecord(), ConfigRecord(), self._grid)
            replies = self._grid.send_and_receive(asked, timeout=self.timeout)
        return None, _metric_record(found)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes, parameters, scalars = self._next_request(False, grid.get_node_ids)
        content = records.evaluateins_to_recorddict(EvaluateIns(parameters, scalars), True)
        return [Message(content, node, MessageType.EVALUATE + self._suffix) for node in nodes]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._asked:
            return None
        loss, found = self._receive_evaluation(_read(replies, records.recorddict_to_evaluateres))
        return None if loss is None else _metric_record({"loss": loss, **found})


class PerClientAccuracy(ForestStrategy):
    methods = "rf_s_dts_a"


class PerClientWeightedAccuracy(ForestStrategy):
    methods = "rf_s_dts_wa"


class GlobalAccuracy(ForestStrategy):
    methods = "rf_s_dts_a_all"


class GlobalWeightedAccuracy(ForestStrategy):
    methods = "rf_s_dts_wa_all"


class RefitForest(ForestStrategy):
    methods = "refit"


class JointForest(ForestStrategy):
    methods = "joint"


class PrivateForest(ForestStrategy):
    methods = "private"
