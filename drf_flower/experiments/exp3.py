"""EXP3: the four policies on the same trees, beside the other methods and the baselines."""

from drf_flower.evaluation.comparison import best, site_forests
from drf_flower.experiments.nodes import Nodes, Outcome
from drf_flower.experiments.settings import Settings
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.report.results import Results
from drf_flower.runner import Trained, conclude
from drf_flower.study import Study


def compare_methods(settings: Settings, nodes: Nodes) -> Outcome:
    split = settings.split(len(nodes))
    methods = [*POLICIES, "all", *settings.methods.replace(",", " ").split()]
    forests = nodes.train(split.train, methods, validation=split.validation, **settings.training)
    policy = best(split, {name: forests[name] for name in POLICIES})
    results = Results(
        title=f"EXP3: {len(split.train)} sites, {settings.source}",
        notes=[f"The best of the four policies on the validation rows is {policy}."],
        extra={"best_policy": policy},
    )
    own = site_forests(forests["all"])
    trained = Trained(results=results, forests=forests, split=split, site_forests=own)
    return conclude(Study.of("all", **settings.training), trained)
