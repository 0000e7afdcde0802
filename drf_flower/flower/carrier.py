"""What the strategies of both Flower APIs share: one run, carried in Flower's classic records."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flwr.common import (
    EvaluateRes,
    FitRes,
    MetricsAggregationFn,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)

from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.protocol import Evaluation
from drf_flower.federation.run import Interrupted, log
from drf_flower.flower.records import KEY, answer_in, arrays_of, scalars_of
from drf_flower.forest.model import Forest
from drf_flower.forest.storage import save_forest
from drf_flower.methods import METHODS
from drf_flower.study import Study
from drf_flower.tasks.tally import combine

if TYPE_CHECKING:
    from drf_flower.forest.estimators import Estimator

DEFAULT_TIMEOUT = 3600.0  # seconds, as in Flower's own `Strategy.start`
_POLL_SECONDS = 0.2  # between looks at the connected nodes
# A study that gets no further in so many restarts has a broken node, which waiting cannot mend.
_FRUITLESS_RESTARTS = 3

Results = Sequence[tuple[Hashable, FitRes | EvaluateRes]]


def _users_view(results: Results) -> list[tuple[int, dict[str, Scalar]]]:
    """The results as a user's aggregation function takes them, without our packets."""
    return [
        (
            result.num_examples,
            {name: value for name, value in result.metrics.items() if name != KEY},
        )
        for _, result in results
        if result.num_examples
    ]


def _given_study(methods: str | Sequence[str], study: Study, **settings: Any) -> Study:
    if not isinstance(study, Study):
        raise ValueError("study must be a Study, such as Study.load(path) returns")
    for name in settings:
        raise ValueError(f"the study holds all settings, so {name} cannot be given beside it")
    if methods and Study.of(methods).methods != study.methods:
        raise ValueError(f"the study's method is {study.methods[0]}, not {methods}")
    return study


class FlowerCarrier(ABC):
    """Carries a Coordinator's requests to Flower's nodes, and their replies back.

    Its parameters are those of the classic ForestStrategy, with `settings` as a dict.

    Attributes:
        study: What is trained.
        rounds: The rounds that Flower is to plan for.
    """

    methods: str | Sequence[str] = ()

    def __init__(
        self,
        methods: str | Sequence[str] | None,
        settings: dict[str, Any],
        *,
        out: str | os.PathLike[str] | None,
        timeout: float,
        min_available_clients: int | None,
        min_fit_clients: int | None,
        min_evaluate_clients: int | None,
        accept_failures: bool,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None,
    ) -> None:
        if (study := settings.pop("study", None)) is not None:
            self.study = _given_study(methods or self.methods, study, **settings)
            listed = self.study.consortium.sites if self.study.consortium else ()
            least = len(listed) or min_fit_clients or self.study.min_sites
        else:
            least = min_fit_clients or settings.pop("min_sites", min(2, min_available_clients or 2))
            defaults = {"evaluate": settings.get("epsilon") is None, "secure_sums": True}
            chosen = {**defaults, "min_sites": least, **settings}
            self.study = Study.of(methods or self.methods, **chosen)
        self.out, self.timeout = out, timeout
        self._least_nodes = max(min_available_clients or 0, min_evaluate_clients or 0, least)
        self._accept_failures = accept_failures
        self._fit_metrics = fit_metrics_aggregation_fn
        self._evaluate_metrics = evaluate_metrics_aggregation_fn
        self._coordinator = Coordinator(self.study, METHODS, deliver=True)
        self.rounds = self._coordinator.training_rounds
        self._asked: list[Any] = []
        self._furthest_round = self._fruitless_restarts = 0  # of a study that was interrupted

    @property
    def forests(self) -> dict[str, Forest]:
        """The forest of each method."""
        if not self._coordinator.forests:
            raise RuntimeError(
                f"there is no model yet: training takes {self.rounds} rounds, which "
                "ServerAppComponents(config=strategy.server_config()) provides"
            )
        return self._coordinator.forests

    @cached_property
    def model(self) -> "Estimator":
        """The trained forest, as a fitted estimator."""
        from drf_flower.forest.estimators import as_estimator

        return as_estimator(self.forests[self.study.methods[0]], self.study.n_jobs)

    @property
    def evaluations(self) -> dict[str, Evaluation[Any]]:
        """Each site's counts on its own test rows."""
        return self._coordinator.evaluations

    @property
    def _training(self) -> bool:
        return not self._coordinator.forests

    def _wait_for_nodes(self, connected: Callable[[], Iterable[Any]]) -> list[Any]:
        """The connected nodes, once there are enough and no more are arriving."""
        deadline, before = time.monotonic() + self.timeout, -1
        consortium = self.study.consortium
        needed = len(consortium.sites) if consortium else self.study.min_sites
        while len(nodes := list(connected())) < self._least_nodes or len(nodes) > before:
            if time.monotonic() > deadline and len(nodes) < self._least_nodes:
                if len(nodes) >= needed:
                    absent = self._least_nodes - len(nodes)
                    self._coordinator.run.note(f"{absent} expected nodes did not connect in time.")
                    break
                raise TimeoutError(
                    f"{len(nodes)} nodes connected in {self.timeout:g} s, "
                    f"and training needs {needed}"
                )
            before = len(nodes)
            time.sleep(_POLL_SECONDS)
        return nodes

    def _next_request(
        self, training: bool, connected: Callable[[], Iterable[Any]]
    ) -> tuple[list[Any], Parameters, dict[str, Scalar]]:
        """The nodes to ask, and what. There are none if the next request is of the other phase."""
        request, nodes = self._coordinator.request, self._coordinator.nodes
        if request is None or training != self._training:
            self._asked = []
            return [], ndarrays_to_parameters([]), {}
        self._asked = self._wait_for_nodes(connected) if nodes is None else nodes
        return self._asked, ndarrays_to_parameters(arrays_of(request)), scalars_of(request)

    def _receive(self, results: Results) -> None:
        by_node = dict(results)
        try:
            self._coordinator.receive(
                (
                    node,
                    answer_in(by_node[node]) if node in by_node else "it failed or did not reply",
                )
                for node in self._asked
            )
        except Interrupted as interruption:
            self._start_again(interruption)

    def _start_again(self, interruption: Interrupted) -> None:
        """Resume a study, whose sites answer as before, unless that has proved fruitless."""
        if (reached := self._coordinator.run.rounds) > self._furthest_round:
            self._furthest_round, self._fruitless_restarts = reached, 0
        else:
            self._fruitless_restarts += 1
        if self._fruitless_restarts == _FRUITLESS_RESTARTS:
            raise interruption
        log.warning("%s The study starts again once all are there.", interruption)
        self._coordinator = Coordinator(self.study, METHODS, deliver=True)

    @abstractmethod
    def _extra_round(self, server_round: int) -> Results:
        """Send the next training request within Flower's `server_round`, and wait for replies."""

    def _aggregate_training(self, server_round: int, results: Results) -> dict[str, Scalar]:
        """Take the results of one of Flower's rounds, and return the user's metrics."""
        metrics = self._receive_training(results)
        # Flower fixed the number of rounds beforehand, and a restart or very large sums need more.
        while server_round >= self.rounds and self._training:
            metrics = self._receive_training(self._extra_round(server_round))
        return metrics

    def _receive_training(self, results: Results) -> dict[str, Scalar]:
        self._receive(results)
        if not self._accept_failures and (left_out := self._coordinator.run.left_out):
            raise ValueError(" ".join(f"Site {site}: {why}." for site, why in left_out.items()))
        if not self._training and self.out is not None:
            save_forest(self.forests[self.study.methods[0]], self.out)
        reported = _users_view(results)
        return self._fit_metrics(reported) if self._fit_metrics and reported else {}

    def _receive_evaluation(self, results: Results) -> tuple[float | None, dict[str, Scalar]]:
        """The loss, and by default the metrics over all sites and, as `accuracy/SITE`, of each."""
        self._receive(results)
        tallies = {
            site: each.federated for site, each in self.evaluations.items() if each.federated
        }
        if not tallies or not (overall := combine(list(tallies.values()))).rows:
            return None, {}
        metrics: dict[str, Scalar] = {**overall.metrics()}
        for site, counts in tallies.items():
            metrics |= {f"{name}/{site}": value for name, value in counts.metrics().items()}
        if self._evaluate_metrics:
            metrics = self._evaluate_metrics(_users_view(results))
        return overall.loss / overall.rows, metrics
