"""EXP1: a central search for the tree count, the criterion and the voting."""

import itertools

import numpy as np
from msgspec.structs import replace

from drf_flower.evaluation.comparison import fit_alone, tested
from drf_flower.evaluation.split import Pair
from drf_flower.experiments.nodes import Nodes, Outcome
from drf_flower.experiments.settings import Best, Settings
from drf_flower.forest.model import Forest
from drf_flower.report.figures import Lines
from drf_flower.report.results import Results
from drf_flower.study import Study
from drf_flower.table.encoding import encode


def prefix_accuracy(forest: Forest, rows: Pair) -> dict[int, float]:
    """The accuracy of the first 1, 3, 5, ... trees. Votes add up, so each tree is walked once."""
    values, truth = encode(forest.schema, rows[0]), forest.schema.task.encode(rows[1])
    totals, found = np.zeros((len(truth), forest.schema.width), np.int64), {}
    for start, count in itertools.pairwise([0, *range(1, len(forest.trees) + 1, 2)]):
        totals += replace(forest, trees=forest.trees.take(range(start, count))).totals(values)
        found[count] = float(np.mean(totals.argmax(axis=1) == truth))
    return found


def search(settings: Settings, _: Nodes) -> Outcome:
    split = settings.split(1)
    curves, forests, found = {}, {}, {}
    for criterion, voting in itertools.product(("gini", "entropy"), ("sv", "wv")):
        name = f"{criterion}_{voting}"
        plan = Study.of("all", **{**settings.training, "criterion": criterion, "voting": voting})
        forest = fit_alone(split.all_train, plan)
        curves[name] = prefix_accuracy(forest, split.validation)
        count = max(curves[name], key=curves[name].__getitem__)
        forests[name] = replace(forest, trees=forest.trees.take(range(count)))
        found[name] = Best(count, criterion, voting)
    chosen = max(found, key=lambda name: (max(curves[name].values()), -found[name].n_estimators))
    forests["pooled"] = fit_alone(split.all_train, Study.of("all", random_state=settings.seed))
    series = {name: list(curve.items()) for name, curve in curves.items()}
    results = Results(
        title=f"EXP1: one central forest, {settings.source}",
        methods={name: tested(split, forest) for name, forest in forests.items()},
        chosen=chosen,
        classes=split.classes,
        figures=[Lines("The search", "Trees", "Accuracy on the validation rows", series)],
        notes=[
            f"Tree counts and the best row ({chosen}) were chosen on "
            f"{len(split.validation[1]):,} validation rows; the scores are on test rows.",
            "pooled has the default settings: 100 trees, gini and soft voting.",
            f'Other experiments take the best settings with tuned="{settings.out}".',
        ],
        extra={"best": found[chosen]},
    )
    return results, forests[chosen]
