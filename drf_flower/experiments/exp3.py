"""EXP3: the four policies on the same trees, beside the other methods and the baselines."""

import dataclasses

from drf_flower.evaluation.baselines import site_forests
from drf_flower.evaluation.comparison import best
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.nodes import Nodes
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.report.results import Results
from drf_flower.runner import Trained
from drf_flower.study import Study


def compare_methods(study: Study, dataset: Dataset, nodes: Nodes) -> Trained:
    """Train the policies, `all` and the `study`'s methods on `dataset`, across the `nodes`."""
    split = dataset.split(len(nodes))
    with_validation = dataclasses.replace(study, validation=split.validation)
    forests = nodes.train(with_validation, split.train, [*POLICIES, "all", *study.methods])
    policy = best(split, {name: forests[name] for name in POLICIES})
    results = Results(
        title=f"EXP3: {len(split.train)} sites, {dataset.name}",
        notes=[f"The best of the four policies on the validation rows is {policy}."],
        extra={"best_policy": policy},
    )
    by_site = site_forests(forests["all"])
    return Trained(results=results, forests=forests, split=split, site_forests=by_site)
