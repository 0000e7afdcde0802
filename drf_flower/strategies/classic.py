"""The protocol as a strategy of Flower's classic API."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    NDArrays,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server import ClientManager, ServerConfig
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from drf_flower.packet import pack
from drf_flower.strategies.training import Training

Evaluated = tuple[float, dict[str, Scalar]] | None


class ForestStrategy(Training, Strategy):
    """Trains by any method, or by several at once. `evaluate_fn` runs once, on the final model."""

    def __init__(
        self,
        methods: str | Sequence[str] | None = None,
        *,
        evaluate_fn: Callable[[int, NDArrays, dict[str, Scalar]], Evaluated] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(methods, **settings)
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
        found = self._receive_training([(proxy.cid, result) for proxy, result in results])
        # Flower fixed the number of rounds beforehand, and very large sums need more.
        while server_round >= self.rounds and self._training:
            asked = self._instructions(FitIns, self._manager)
            with ThreadPoolExecutor(len(asked)) as pool:
                calls = {
                    proxy.cid: pool.submit(proxy.fit, instruction, self.timeout, server_round)
                    for proxy, instruction in asked
                }
            answered = [
                (node, call.result()) for node, call in calls.items() if not call.exception()
            ]
            found = self._receive_training(answered)
        return ndarrays_to_parameters([]), found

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
