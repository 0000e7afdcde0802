"""EXP4: what differential privacy costs, for sites alone, merged, and under `private`."""

from msgspec.structs import replace

from drf_flower.evaluation.comparison import alone, best, fit_alone, mean_of, site_forests, tested
from drf_flower.experiments.nodes import Nodes, Outcome
from drf_flower.experiments.settings import Settings
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.privacy.budget import Privacy
from drf_flower.report.figures import Lines, Table
from drf_flower.report.results import MethodResult, Results
from drf_flower.schema import Schema
from drf_flower.study import Study


def _epsilons(settings: Settings) -> list[float]:
    try:
        found = sorted({float(word) for word in settings.epsilons.replace(",", " ").split()})
    except ValueError:
        found = []
    if not found:
        raise ValueError(f'epsilons takes numbers, such as "0.5 1", not {settings.epsilons!r}')
    return [Privacy.of(epsilon, settings.delta).epsilon for epsilon in found]


def privacy_sweep(settings: Settings, nodes: Nodes) -> Outcome:
    epsilons, split = _epsilons(settings), settings.split(len(nodes))
    merging = settings.training | {"validation": split.validation}
    plain = nodes.train(split.train, list(POLICIES), **merging)
    policy = best(split, plain)
    # A private forest chooses its own size and splits, to suit its budget.
    merging = {k: v for k, v in merging.items() if k not in ("n_estimators", "criterion")}
    # The validation rows are the server's own, so they can stand in for public ones.
    schema = replace(Schema.infer(*split.validation), classes=split.classes)
    at: dict[float, dict[str, MethodResult]] = {}
    sites: dict[float, dict[str, MethodResult]] = {}
    for epsilon in epsilons:
        privacy = {"epsilon": epsilon, "delta": settings.delta, "schema": schema}
        merged = nodes.train(split.train, [policy, "all"], **merging, **privacy)
        shared = nodes.train(split.train, ["private"], random_state=settings.seed, **privacy)
        sites[epsilon] = {site: alone(split, f) for site, f in site_forests(merged["all"]).items()}
        mean = mean_of(list(sites[epsilon].values()))
        at[epsilon] = {
            "mean_site": replace(mean, scores={**mean.scores, "epsilon": epsilon}),
            policy: tested(split, merged[policy]),
            "private": tested(split, shared["private"]),
        }
    references = {
        policy: tested(split, plain[policy]),
        "pooled": alone(split, fit_alone(split.all_train, Study.of("all", **settings.training))),
    }
    lines = {name: [(e, _accuracy(at[e][name])) for e in epsilons] for name in at[epsilons[0]]}
    dashed = {
        f"{name}, no privacy": [(e, _accuracy(method)) for e in epsilons]
        for name, method in references.items()
    }
    rows = [[site, *(_accuracy(sites[e].get(site)) for e in epsilons)] for site in split.train]
    results = Results(
        title=f"EXP4: {len(split.train)} private sites, {settings.source}",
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
    return results, None


def _accuracy(method: MethodResult | None) -> float:
    return float(method.summary()["accuracy"] if method else "nan")
