"""EXP4: what differential privacy costs, for sites alone, merged, and under `private`."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from drf_flower.evaluation.baselines import fit_alone, site_forests
from drf_flower.evaluation.comparison import alone, best, mean_of, tested
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.nodes import Nodes
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.privacy.budget import DEFAULT_DELTA, Privacy
from drf_flower.report.figures import Lines, Table
from drf_flower.report.results import MethodResult, Results
from drf_flower.runner import Trained
from drf_flower.schema import Schema
from drf_flower.study import Study


def privacy_sweep(
    study: Study,
    dataset: Dataset,
    nodes: Nodes,
    epsilons: Sequence[float] = (),
    delta: float = DEFAULT_DELTA,
) -> Trained:
    """Train the `study` on `dataset` across the `nodes`, at each of `epsilons` with `delta`."""
    if not epsilons:
        raise ValueError('epsilons takes numbers, such as "0.5 1"')
    guarantees = {epsilon: Privacy.of(epsilon, delta) for epsilon in sorted(epsilons)}
    epsilons, split = list(guarantees), dataset.split(len(nodes))
    study = dataclasses.replace(study, validation=split.validation)
    plain = nodes.train(study, split.train, list(POLICIES))
    policy = best(split, plain)
    # The validation rows are the server's own, so they can stand in for public ones.
    schema = replace(Schema.infer(*split.validation), classes=split.classes)
    at: dict[float, dict[str, MethodResult]] = {}
    sites: dict[float, dict[str, MethodResult]] = {}
    for epsilon, privacy in guarantees.items():
        # A private forest chooses its own size and splits, to suit its budget.
        merging = dataclasses.replace(
            study,
            n_estimators=None,
            tree=TreeSettings.of(study.task),
            privacy=privacy,
            schema=schema,
        )
        merged = nodes.train(merging, split.train, [policy, "all"])
        boosting = dataclasses.replace(merging, voting="soft", method_settings={}, validation=None)
        shared = nodes.train(boosting, split.train, ["private"])
        sites[epsilon] = {site: alone(split, f) for site, f in site_forests(merged["all"]).items()}
        mean = mean_of(list(sites[epsilon].values()))
        at[epsilon] = {
            "mean_site": replace(mean, scores={**mean.scores, "epsilon": epsilon}),
            policy: tested(split, merged[policy]),
            "private": tested(split, shared["private"]),
        }
    references = {
        policy: tested(split, plain[policy]),
        "pooled": alone(split, fit_alone(split.all_train, study)),
    }
    lines = {name: [(e, _accuracy(at[e][name])) for e in epsilons] for name in at[epsilons[0]]}
    dashed = {
        f"{name}, no privacy": [(e, _accuracy(method)) for e in epsilons]
        for name, method in references.items()
    }
    rows = [[site, *(_accuracy(sites[e].get(site)) for e in epsilons)] for site in split.train]
    results = Results(
        title=f"EXP4: {len(split.train)} private sites, {dataset.name}",
        methods={f"{name}@{e:g}": m for e in epsilons for name, m in at[e].items()} | references,
        figures=[
            Lines("Accuracy against ε", "ε", "Accuracy", lines | dashed, list(dashed), log_x=True),
            Table("Each site's private forest", ["Site", *(f"ε = {e:g}" for e in epsilons)], rows),
        ],
        notes=[
            f"{policy} is the best policy on the validation rows, without privacy.",
            "Each ε holds for one model. This comparison as a whole, scores too, is not private.",
            "Privacy noise comes from no seed, so scores vary from run to run.",
        ],
        extra={"best_policy": policy},
    )
    return Trained(results=results)


def _accuracy(method: MethodResult | None) -> float:
    return float(method.summary()["accuracy"] if method else "nan")
