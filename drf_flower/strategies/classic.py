"""The protocol as a strategy of Flower's classic API."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    MetricsAggregationFn,
    NDArrays,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server import ClientManager, ServerConfig
from flwr.server.strategy import Strategy

from drf_flower.flower.carrier import DEFAULT_TIMEOUT, FlowerCarrier, Results
from drf_flower.flower.internals import ClientProxy
from drf_flower.packet import pack

Evaluated = tuple[float, dict[str, Scalar]] | None


class ForestStrategy(FlowerCarrier, Strategy):
    """Trains by any method, or by several at once. The forest is then in `.model`."""

    def __init__(
        self,
        methods: str | Sequence[str] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        min_available_clients: int | None = None,
        min_fit_clients: int | None = None,
        min_evaluate_clients: int | None = None,
        accept_failures: bool = True,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_fn: Callable[[int, NDArrays, dict[str, Scalar]], Evaluated] | None = None,
        **settings: Any,
    ) -> None:
        """Set up one run.

        Args:
            methods: A method's name, or several to compare. The default is the class's own.
            out: A file for the model.
            timeout: Seconds, for the wait for nodes and for each round.
            min_available_clients: How many nodes to wait for. After `timeout`, the run starts
                without the absent ones if enough are there to train.
            min_fit_clients: The run fails when fewer sites remain. The default is 2, or
                `min_available_clients` if that is less.
            min_evaluate_clients: Also a number of nodes to wait for.
            accept_failures: If false, the run fails when any site is left out.
            fit_metrics_aggregation_fn: Gets the metrics that client mods add. Each site counts as
                one example.
            evaluate_metrics_aggregation_fn: Gets each site's number of test rows and its scores.
                By default the scores are pooled, and also given for each site.
            evaluate_fn: Runs once, when `.model` is ready.
            settings: Those of `drf_flower.federate`, such as `n_estimators`, but not `policy`,
                which is each client's. `evaluate` and `secure_sums` are on by default. Any other
                name is a TypeError.
        """
        super().__init__(
            methods,
            settings,
            out=out,
            timeout=timeout,
            min_available_clients=min_available_clients,
            min_fit_clients=min_fit_clients,
            min_evaluate_clients=min_evaluate_clients,
            accept_failures=accept_failures,
            fit_metrics_aggregation_fn=fit_metrics_aggregation_fn,
            evaluate_metrics_aggregation_fn=evaluate_metrics_aggregation_fn,
        )
        self._evaluate_fn = evaluate_fn
        self._proxies: dict[str, ClientProxy] = {}

    def server_config(self) -> ServerConfig:
        """Enough rounds for the method. Any that are left over pass at once."""
        return ServerConfig(num_rounds=self.rounds, round_timeout=self.timeout)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return ndarrays_to_parameters([])

    def _instructions(
        self, kind: type[FitIns | EvaluateIns], manager: ClientManager
    ) -> list[tuple[ClientProxy, Any]]:
        def connected() -> dict[str, ClientProxy]:
            self._proxies = dict(manager.all())
            return self._proxies

        self._manager = manager
        nodes, parameters, config = self._next_request(kind is FitIns, connected)
        return [(self._proxies[node], kind(parameters, config)) for node in nodes]

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        return self._instructions(FitIns, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, dict[str, Scalar]]:
        by_node = [(proxy.cid, result) for proxy, result in results]
        return ndarrays_to_parameters([]), self._aggregate_training(server_round, by_node)

    def _extra_round(self, server_round: int) -> Results:
        asked = self._instructions(FitIns, self._manager)
        with ThreadPoolExecutor(len(asked)) as pool:
            calls = {
                proxy.cid: pool.submit(proxy.fit, instruction, self.timeout, server_round)
                for proxy, instruction in asked
            }
        return [(node, call.result()) for node, call in calls.items() if not call.exception()]

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return self._instructions(EvaluateIns, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return self._receive_evaluation([(proxy.cid, result) for proxy, result in results])

    def evaluate(self, server_round: int, parameters: Parameters) -> Evaluated:
        if self._training or not self._evaluate_fn:
            return None
        evaluate_fn, self._evaluate_fn = self._evaluate_fn, None
        return evaluate_fn(server_round, list(pack(self.model.forest_).arrays), {})
