"""The simplest carrier: every site in this process."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.messages import Ask, Release
from drf_flower.federation.plan import Plan
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site import Site
from drf_flower.packet import Packet, unpack
from drf_flower.threads import count_threads, in_order

if TYPE_CHECKING:
    from drf_flower.forest.estimators import Estimator

_THREADED_CELLS = 200_000  # on smaller tables, threads only contend for the GIL

Tables = Sequence[tuple[Any, Any]] | Mapping[str, tuple[Any, Any]]


def make_sites(
    tables: Tables, policy: SitePolicy | Sequence[SitePolicy] | None, n_jobs: int | None
) -> list[Site]:
    """Sites that run side by side, each with threads in proportion to its rows."""
    named: dict[Any, tuple[Any, Any]] = dict(
        tables.items() if isinstance(tables, Mapping) else enumerate(tables)
    )
    if not named or any(len(pair) != 2 for pair in named.values()):
        raise ValueError("sites must be a list or a dict of (X, y) pairs, with at least one")
    policies = (
        policy if isinstance(policy, Sequence) else [policy or SitePolicy.open()] * len(named)
    )
    if len(policies) != len(named):
        raise ValueError(f"there are {len(named)} sites but {len(policies)} policies")
    threads_per_row = count_threads(n_jobs) / max(1, sum(len(X) for X, _ in named.values()))
    return [
        Site(name, X, y, own, n_jobs=math.ceil(len(X) * threads_per_row))
        for (name, (X, y)), own in zip(named.items(), policies, strict=True)
    ]


def _reply(node: int, site: Site, request: Packet, ask: Ask) -> tuple[int, Packet]:
    try:
        return node, site.reply(request, ask)
    except ValueError as error:
        raise ValueError(f"Site {site.name}: {error}") from error


def run_locally(
    sites: Sequence[Site], plan: Plan, after_round: Callable[[], object] = lambda: None
) -> Coordinator:
    """Carry a whole run. Its results are in the coordinator's `forests` and `evaluations`."""
    coordinator = Coordinator(plan, strict=True)
    while (request := coordinator.request) is not None:
        nodes: Any = range(len(sites)) if coordinator.nodes is None else coordinator.nodes
        ask: Ask = unpack(request, Ask)
        tasks = (functools.partial(_reply, node, sites[node], request, ask) for node in nodes)
        n_threads = min(count_threads(plan.n_jobs), len(nodes))
        n_cells = coordinator.run.total_rows * len(ask.schema.columns) if ask.schema else 0
        if n_cells < _THREADED_CELLS and not isinstance(ask.request, Release):
            n_threads = 1
        coordinator.receive(in_order(tasks, n_threads))
        after_round()
    return coordinator


def federate(
    sites: Tables,
    method: str = "rf_s_dts_wa",
    *,
    policy: SitePolicy | Sequence[SitePolicy] | None = None,
    **settings: Any,
) -> "Estimator":
    """Train one forest across sites in this process, and return it as a fitted estimator.

    `sites` is a list of (X, y) pairs, named 0, 1 and so on, or a dict of them by name. `policy` is
    one SitePolicy or one for each site, and is open by default. docs/api.md lists the settings.
    """
    from drf_flower.forest.estimators import as_estimator

    plan = Plan.of(method, **settings)
    coordinator = run_locally(make_sites(sites, policy, plan.n_jobs), plan)
    model = as_estimator(coordinator.forests[method], plan.n_jobs)
    if plan.evaluate:
        model.evaluations_ = coordinator.evaluations
    return model
