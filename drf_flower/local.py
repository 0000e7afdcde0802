"""The simplest carrier, with every site in this process, and `federate`, which uses it."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from drf_flower.checks import Faults
from drf_flower.federation.approval import policy_for
from drf_flower.federation.commons import Commons
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Ask
from drf_flower.federation.site import Site, read_ask
from drf_flower.methods import METHODS, check_study
from drf_flower.packet import Packet
from drf_flower.schema import Schema
from drf_flower.study import Evaluating, Study
from drf_flower.table.encoding import refuse_sparse
from drf_flower.threads import count_threads, in_order

if TYPE_CHECKING:
    from drf_flower.forest.estimators import Estimator

_THREADED_CELLS = 200_000  # on less work, threads only contend for the GIL

Table = tuple[Any, Any] | tuple[Any, Any, Any]  # X, y and perhaps sample_weight
Tables = Sequence[Table] | Mapping[str, Table]


def _by_name(tables: Tables) -> dict[Any, tuple[Any, Any, Any]]:
    named = dict(tables.items() if isinstance(tables, Mapping) else enumerate(tables))
    if not named or any(len(table) not in (2, 3) for table in named.values()):
        raise ValueError(
            "sites must be a list or a dict of (X, y) pairs or (X, y, sample_weight) triples, "
            "with at least one"
        )
    for name, (X, *_) in named.items():
        refuse_sparse(X, f"Site {name}: ")
    return {name: (X, y, rest[0] if rest else None) for name, (X, y, *rest) in named.items()}


def _one_for_each(policy: SitePolicy | Sequence[SitePolicy], n_sites: int) -> list[SitePolicy]:
    policies = list(policy) if isinstance(policy, Sequence) else [policy] * n_sites
    if not all(isinstance(each, SitePolicy) for each in policies):
        raise ValueError("policy must be a SitePolicy, or a list with one for each site")
    if len(policies) != n_sites:
        raise ValueError(f"there are {n_sites} sites but {len(policies)} policies")
    return policies


def make_sites(
    tables: Tables,
    policy: SitePolicy | Sequence[SitePolicy] | None,
    n_jobs: int | None,
    group: str | None = None,
) -> list[Site]:
    """Sites for `tables`, `policy` and `group` as `federate` takes them. They share `n_jobs`."""
    named = _by_name(tables)
    policies = _one_for_each(SitePolicy.open() if policy is None else policy, len(named))
    threads_per_row = count_threads(n_jobs) / max(1, sum(len(X) for X, _, _ in named.values()))
    commons = Commons(n_jobs)
    return [
        Site(
            name,
            X,
            y,
            site_policy,
            METHODS,
            sample_weight=weights,
            group=group,
            in_process=True,
            commons=commons,
            n_jobs=math.ceil(len(X) * threads_per_row),
        )
        for (name, (X, y, weights)), site_policy in zip(named.items(), policies, strict=True)
    ]


def _reply(node: int, site: Site, request: Packet, ask: Ask[Any]) -> tuple[int, Packet]:
    try:
        return node, site.reply(request, ask)
    except ValueError as error:
        raise ValueError(f"Site {site.name}: {error}") from error


def run_locally(
    sites: Sequence[Site], study: Study, after_round: Callable[[], object] = lambda: None
) -> Coordinator:
    """Carry a whole run of `study` among `sites`, and call `after_round` after each round.

    The results are in the returned coordinator's `forests` and `evaluations`.
    """
    coordinator = Coordinator(study, METHODS, strict=True)
    while (request := coordinator.request) is not None:
        nodes: Any = range(len(sites)) if coordinator.nodes is None else coordinator.nodes
        ask = read_ask(request, METHODS)
        calls = (functools.partial(_reply, node, sites[node], request, ask) for node in nodes)
        # A round passes over each row's columns, or over its place in each tree.
        n_passes = max(len(ask.schema.columns), study.n_trees) if ask.schema else 0
        n_cells = coordinator.run.total_rows * n_passes
        # Private sites do not tell their rows, and drawing noise releases the GIL.
        threaded = n_cells >= _THREADED_CELLS or (ask.privacy and ask.method)
        n_threads = min(count_threads(study.n_jobs), len(nodes)) if threaded else 1
        with closing(in_order(calls, n_threads)) as replies:
            coordinator.receive(replies)
        after_round()
    return coordinator


def _in_study(
    study: Study, tables: Tables, policy: SitePolicy | Sequence[SitePolicy] | None
) -> tuple[Study, Tables, list[SitePolicy]]:
    """The `study`, the sites' `tables` and their `policy` for a run in this process."""
    from drf_flower.site_data import conform  # brings in pandas

    check_study(study)
    fitted, faults = {}, list[str]()
    for name, (X, y, weights) in _by_name(tables).items():
        if weights is not None:
            raise ValueError("a study's sites are guarded, and only open sites take sample weights")
        try:
            fitted[name] = conform(X, y, study, f"Site {name}")
        except Faults as error:
            faults += error.lines
    if faults:
        raise Faults(*faults)
    policy = policy or SitePolicy(leaf_floor=study.leaf_floor, plain_sums=study.few_or_uneven_sites)
    validation = study.validation
    if validation and study.schema:
        validation = conform(*validation, replace(study, group=None), "The validation table")
    study = replace(study, consortium=None, validation=validation)
    return study, fitted, [policy_for(study, each) for each in _one_for_each(policy, len(fitted))]


def federate(
    sites: Tables,
    method: str | None = None,
    *,
    study: Study | None = None,
    task: str = "classification",
    policy: SitePolicy | Sequence[SitePolicy] | None = None,
    group: str | None = None,
    classes: Sequence[Any] | None = None,
    positive: Any = None,
    horizon: float | None = None,
    n_estimators: int | None = None,
    criterion: str | None = None,
    max_depth: int | None = None,
    max_features: Literal["default", "sqrt", "log2"] | float | None = "default",
    min_samples_split: float = 2,
    min_samples_leaf: float | None = None,
    bootstrap: bool = True,
    max_samples: float | None = None,
    max_bins: int | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    voting: str = "soft",
    validation: tuple[Any, Any] | None = None,
    evaluate: Evaluating = False,
    schema: Schema | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    honest_sites: int = 1,
    secure_sums: bool = False,
    min_sites: int = 1,
    n_jobs: int | None = -1,
    random_state: Any = None,
    **method_settings: Any,
) -> "Estimator":
    """Train one forest across sites in this process, and return it as a fitted estimator.

    Args:
        sites: A list of (X, y) pairs, named 0, 1 and so on, or a dict of them by name.
            For `joint` under the open policy, a site can be (X, y, sample_weight).
        method: One of those in docs/methods.md, which also gives the default.
        study: Gives the columns, floor and settings, and each site's table must fit it. Settings
            that are passed too replace its own. Its sites and keys are not used.
        task: "classification", "regression" or "survival".
        policy: What may leave the sites: one SitePolicy, or one for each. It is open by default,
            and guarded with a `study`.
        group: The column of X that names each row's person. It is no feature.
        classes: All labels. Declare them if one is too rare for any guarded site to name.
        positive: The class that figures such as average precision are about.
        horizon: For survival, the time that calibration is about.
        n_estimators: Trees that each site grows, or the size of a forest that is grown together.
            The default is 100; with `epsilon`, a rule chooses.
        criterion: As in the estimators, like the eight settings below. The default is the task's.
        max_depth: The longest path in a tree.
        max_features: How many features a split considers. The default is the task's.
        min_samples_split: The fewest rows that are split.
        min_samples_leaf: The fewest rows in a leaf: 1, or for survival 3. A policy may raise it.
        bootstrap: Whether each tree takes a sample of the rows.
        max_samples: The size of that sample.
        max_bins: The most bins of a feature.
        class_weight: A dict, "balanced" or "balanced_subsample".
        voting: "soft", "sv" or "wv", for a merged forest.
        validation: (X, y) at the coordinator, for ranking trees and calibrating `refit`.
        evaluate: With True, sites keep a fifth of their rows out of training, and test on them.
            With "out-of-bag", for joint, all rows train and all are scored. The counts are in the
            result's `evaluations_`.
        schema: A public Schema, used in place of what the sites describe.
        epsilon: With `delta`, train with this guarantee of differential privacy.
        delta: 1e-6 by default.
        honest_sites: For `private`, how many sites are trusted to add their share of the noise.
            More give a better model, whose guarantee rests on that trust.
        secure_sums: Mask sums even where no site's policy requires it.
        min_sites: Fail if fewer sites remain.
        n_jobs: Threads.
        random_state: A seed or a RandomState. It never enters privacy noise.
        method_settings: The method's own. The four policies take `n_trees_per_client` or
            `n_total_trees`, the number of trees to keep.
    """
    settings = dict(locals())
    from drf_flower.forest.estimators import as_estimator

    for name in ("sites", "method", "study", "policy", "method_settings"):
        del settings[name]
    if study is None:
        study = Study.of(method, **settings, **method_settings)
    elif isinstance(study, Study):
        defaults = inspect.signature(federate).parameters
        given = {k: v for k, v in settings.items() if repr(v) != repr(defaults[k].default)}
        given |= method_settings | ({"methods": method} if method else {})
        study, sites, policy = _in_study(study.with_settings(given), sites, policy)
    else:
        raise ValueError("study must be a Study, such as Study.load(path) returns")
    coordinator = run_locally(make_sites(sites, policy, n_jobs, study.group), study)
    model = as_estimator(coordinator.forests[study.methods[0]], n_jobs)
    if study.evaluate:
        model.evaluations_ = coordinator.evaluations
    return model
