"""The same strategies for Flower's Message API. They talk to the same clients."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from logging import INFO
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import EvaluateIns, FitIns, MetricsAggregationFn, Scalar, log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from drf_flower.flower import internals
from drf_flower.flower.carrier import DEFAULT_TIMEOUT, FlowerCarrier, Results
from drf_flower.flower.patient_grid import PatientGrid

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


def _read_training(replies: Iterable[Message]) -> Results:
    return _read(replies, lambda content: internals.recorddict_to_fitres(content, False))


def _as_classic(aggregate: Aggregate | None, weight: str) -> MetricsAggregationFn | None:
    if aggregate is None:
        return None

    def classic(reported: list[tuple[int, dict[str, Scalar]]]) -> Any:
        records = (_metric_record({**metrics, weight: rows}) for rows, metrics in reported)
        contents = [RecordDict({"metrics": record or MetricRecord()}) for record in records]
        return dict(aggregate(contents, weight))

    return classic


class ForestStrategy(FlowerCarrier, Strategy):
    """Trains by any method, or by several at once. After `start`, the forest is in `.model`."""

    def __init__(
        self,
        methods: str | Sequence[str] | None = None,
        *,
        action: str | None = None,
        out: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        min_available_nodes: int | None = None,
        min_train_nodes: int | None = None,
        min_evaluate_nodes: int | None = None,
        accept_failures: bool = True,
        train_metrics_aggr_fn: Aggregate | None = None,
        evaluate_metrics_aggr_fn: Aggregate | None = None,
        weighted_by_key: str = "num-examples",
        **settings: Any,
    ) -> None:
        """Set up one run.

        Args:
            methods: A method's name, or several to compare. The default is the class's own.
            action: Addresses `@app.train(action)` and `@app.evaluate(action)` in the ClientApp.
            out: A file for the model.
            timeout: Seconds, for the wait for nodes and for each round.
            min_available_nodes: How many nodes to wait for. After `timeout`, the run starts
                without the absent ones if enough are there to train.
            min_train_nodes: The run fails when fewer sites remain. The default is 2, or
                `min_available_nodes` if that is less.
            min_evaluate_nodes: Also a number of nodes to wait for.
            accept_failures: If false, the run fails when any site is left out.
            train_metrics_aggr_fn: Gets the metrics that client mods add. Each site counts as
                one example.
            evaluate_metrics_aggr_fn: Gets each site's number of test rows and its scores.
                By default the scores are pooled, and also given for each site.
            weighted_by_key: The metric in which those two functions get the number of examples.
            settings: Those of `drf_flower.federate`, such as `n_estimators`, but not `policy`,
                which is each client's. `evaluate` and `secure_sums` are on by default. Any other
                name is a TypeError.
        """
        super().__init__(
            methods,
            settings,
            out=out,
            timeout=timeout,
            min_available_clients=min_available_nodes,
            min_fit_clients=min_train_nodes,
            min_evaluate_clients=min_evaluate_nodes,
            accept_failures=accept_failures,
            fit_metrics_aggregation_fn=_as_classic(train_metrics_aggr_fn, weighted_by_key),
            evaluate_metrics_aggregation_fn=_as_classic(evaluate_metrics_aggr_fn, weighted_by_key),
        )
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
        """Train to the end. The forest is then in `.model`.

        Args:
            grid: The ServerApp's.
            initial_arrays: Ignored, since the method fixes the requests.
            num_rounds: The default is as many as the method needs.
            timeout: Replaces the strategy's.
            train_config: Ignored.
            evaluate_config: Ignored.
            evaluate_fn: Runs once, when `.model` is ready.
        """
        grid = cast(Grid, PatientGrid(grid)) if internals.is_remote(grid) else grid
        self._grid, self.timeout = grid, timeout or self.timeout
        rounds = num_rounds or self.rounds
        result = super().start(grid, ArrayRecord(), rounds, self.timeout)
        if evaluate_fn and (metrics := evaluate_fn(rounds, ArrayRecord())) is not None:
            result.evaluate_metrics_serverapp[rounds] = metrics
        return result

    def summary(self) -> None:
        log(INFO, "\t└──> Methods: %s", ", ".join(self.study.methods))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes, parameters, scalars = self._next_request(True, grid.get_node_ids)
        content = internals.fitins_to_recorddict(FitIns(parameters, scalars), True)
        return [Message(content, node, MessageType.TRAIN + self._suffix) for node in nodes]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[None, MetricRecord | None]:
        if not self._training:
            return None, None
        return None, _metric_record(self._aggregate_training(server_round, _read_training(replies)))

    def _extra_round(self, server_round: int) -> Results:
        asked = self.configure_train(server_round, ArrayRecord(), ConfigRecord(), self._grid)
        return _read_training(self._grid.send_and_receive(asked, timeout=self.timeout))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes, parameters, scalars = self._next_request(False, grid.get_node_ids)
        content = internals.evaluateins_to_recorddict(EvaluateIns(parameters, scalars), True)
        return [Message(content, node, MessageType.EVALUATE + self._suffix) for node in nodes]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._asked:
            return None
        loss, metrics = self._receive_evaluation(
            _read(replies, internals.recorddict_to_evaluateres)
        )
        return None if loss is None else _metric_record({"loss": loss, **metrics})


# Written out for each API, because editors and type checkers cannot see classes made in a loop.


class PerClientAccuracy(ForestStrategy):
    """Keeps each site's best trees by accuracy."""

    methods = "rf_s_dts_a"


class PerClientWeightedAccuracy(ForestStrategy):
    """Keeps each site's best trees by accuracy × mean recall."""

    methods = "rf_s_dts_wa"


class GlobalAccuracy(ForestStrategy):
    """Keeps the best trees of all sites by accuracy on `validation`."""

    methods = "rf_s_dts_a_all"


class GlobalWeightedAccuracy(ForestStrategy):
    """Keeps the best trees of all sites by accuracy × mean recall on `validation`."""

    methods = "rf_s_dts_wa_all"


class RefitForest(ForestStrategy):
    """Merges all trees, then sets their leaves from the rows of all sites."""

    methods = "refit"


class JointForest(ForestStrategy):
    """Grows all trees together, as if the rows were pooled."""

    methods = "joint"


class PrivateForest(ForestStrategy):
    """Fits shared trees to noisy sums, with differential privacy at `epsilon` and `delta`."""

    methods = "private"
