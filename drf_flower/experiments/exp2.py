"""EXP2: how sites do alone, when their rows differ in kind, in nothing, or only in number."""

from drf_flower.evaluation.comparison import alone, best, fit_alone, mean_of, score, site_forests
from drf_flower.experiments.nodes import Nodes, Outcome
from drf_flower.experiments.settings import Settings
from drf_flower.report.figures import Table
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import METRIC_NAMES
from drf_flower.study import Study

_PARTS = {"by_feature": "2.1 By feature", "uniform": "2.2 Uniform", "sized": "2.3 Sized"}


def independent_sites(settings: Settings, nodes: Nodes) -> Outcome:
    by_feature = settings.split(len(nodes), "by_feature")
    splits = {
        "by_feature": by_feature,
        "uniform": settings.split(len(by_feature.train), "uniform"),
        "sized": settings.split(len(nodes), "sized"),
    }
    key = "accuracy" if by_feature.classes else "rmse"
    columns = ["Site", "Training rows", "On its own test rows", "On all test rows"]
    methods, tables = {}, []
    for name, split in splits.items():
        forests = site_forests(nodes.train(split.train, ["all"], **settings.training)["all"])
        whole = {site: alone(split, forest) for site, forest in forests.items()}
        own = {
            site: MethodResult(
                tally=score(split, forest, split.test[site]), trees=len(forest.trees)
            )
            for site, forest in forests.items()
            if len(split.test[site][1])
        }
        if split is by_feature:
            methods["by_feature_own_slice"] = mean_of(list(own.values()))
        methods[name] = mean_of(list(whole.values()))
        methods[f"{name}_best_site"] = whole[best(split, forests)]
        rows = [
            [
                site,
                len(y),
                *(of.get(site, MethodResult()).summary().get(key) for of in (own, whole)),
            ]
            for site, (_, y) in split.train.items()
        ]
        tables.append(Table(f"{_PARTS[name]}: {METRIC_NAMES[key]} of each site", columns, rows))
    pooled = fit_alone(by_feature.all_train, Study.of("all", **settings.training))
    results = Results(
        title=f"EXP2: {len(by_feature.train)} independent sites, {settings.source}",
        methods=methods | {"pooled": alone(by_feature, pooled)},
        figures=tables,
        notes=[
            "A partition's row is the mean over sites; its best site is chosen on validation rows.",
            "own_slice scores each site on its own test rows, and the others on all test rows.",
        ],
    )
    return results, None
