"""EXP2: how sites do alone, when their rows differ in kind, in nothing, or only in number."""

from drf_flower.evaluation.baselines import fit_alone, site_forests
from drf_flower.evaluation.comparison import alone, best, mean_of, score
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.nodes import Nodes
from drf_flower.report.figures import Table
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import METRIC_NAMES
from drf_flower.runner import Trained
from drf_flower.study import Study

_PARTS = {"by_feature": "2.1 By feature", "uniform": "2.2 Uniform", "sized": "2.3 Sized"}


def independent_sites(study: Study, dataset: Dataset, nodes: Nodes) -> Trained:
    """Grow the `study`'s forest on each of the `nodes`, under three partitions of `dataset`."""
    by_feature = dataset.split(len(nodes), "by_feature")
    splits = {
        "by_feature": by_feature,
        "uniform": dataset.split(len(by_feature.train), "uniform"),
        "sized": dataset.split(len(nodes), "sized"),
    }
    key = study.task.tally_type.headline_metric
    columns = ["Site", "Training rows", "On its own test rows", "On all test rows"]
    methods, tables = {}, []
    for name, split in splits.items():
        forests = site_forests(nodes.train(study, split.train, ["all"])["all"])
        whole = {site: alone(split, forest) for site, forest in forests.items()}
        on_slice = {
            site: MethodResult(
                tally=score(split, forest, split.test[site]), trees=len(forest.trees)
            )
            for site, forest in forests.items()
            if len(split.test[site][1])
        }
        if split is by_feature:
            methods["by_feature_own_slice"] = mean_of(list(on_slice.values()))
        methods[name] = mean_of(list(whole.values()))
        methods[f"{name}_best_site"] = whole[best(split, forests)]
        rows = [
            [
                site,
                len(y),
                *(of.get(site, MethodResult()).summary().get(key) for of in (on_slice, whole)),
            ]
            for site, (_, y) in split.train.items()
        ]
        tables.append(Table(f"{_PARTS[name]}: {METRIC_NAMES[key]} of each site", columns, rows))
    pooled = fit_alone(by_feature.all_train, study)
    results = Results(
        title=f"EXP2: {len(by_feature.train)} independent sites, {dataset.name}",
        methods=methods | {"pooled": alone(by_feature, pooled)},
        figures=tables,
        notes=[
            "A partition's row is the mean over sites; its best site is chosen on validation rows.",
            "own_slice scores each site on its own test rows, and the others on all test rows.",
        ],
    )
    return Trained(results=results)
