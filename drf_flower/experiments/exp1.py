"""EXP1: a central search for the tree count, the criterion and the voting."""

import dataclasses
import itertools

import numpy as np
from msgspec.structs import replace

from drf_flower.evaluation.baselines import fit_alone
from drf_flower.evaluation.comparison import tested
from drf_flower.evaluation.split import Pair
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.nodes import Nodes
from drf_flower.experiments.run_config import Best
from drf_flower.forest.model import Forest
from drf_flower.report.figures import Lines
from drf_flower.report.results import Results
from drf_flower.runner import Trained
from drf_flower.study import Study
from drf_flower.table.encoding import encode


def prefix_accuracy(forest: Forest, rows: Pair) -> dict[int, float]:
    """On `rows`, that of the first 1, 3, 5, ... trees of `forest`. Each tree is walked once."""
    values, truth = encode(forest.schema, rows[0]), forest.schema.task.encode(rows[1])
    totals, accuracies = np.zeros((len(truth), forest.schema.width), np.int64), {}
    for start, count in itertools.pairwise([0, *range(1, len(forest.trees) + 1, 2)]):
        totals += replace(forest, trees=forest.trees.take(range(start, count))).totals(values)
        accuracies[count] = float(np.mean(totals.argmax(axis=1) == truth))
    return accuracies


def search(study: Study, dataset: Dataset, _: Nodes) -> Trained:
    """Try each odd tree count up to the `study`'s on the `dataset`. It needs no nodes."""
    split = dataset.split(1)
    curves, forests, peaks = {}, {}, {}
    for criterion, voting in itertools.product(("gini", "entropy"), ("sv", "wv")):
        name = f"{criterion}_{voting}"
        tree = replace(study.tree, criterion=criterion)
        forest = fit_alone(split.all_train, dataclasses.replace(study, tree=tree, voting=voting))
        curves[name] = prefix_accuracy(forest, split.validation)
        count = max(curves[name], key=curves[name].__getitem__)
        forests[name] = replace(forest, trees=forest.trees.take(range(count)))
        peaks[name] = Best(count, criterion, voting)
    chosen = max(peaks, key=lambda name: (max(curves[name].values()), -peaks[name].n_estimators))
    forests["pooled"] = fit_alone(split.all_train, Study.of("all", random_state=study.seed))
    series = {name: list(curve.items()) for name, curve in curves.items()}
    results = Results(
        title=f"EXP1: one central forest, {dataset.name}",
        methods={name: tested(split, forest) for name, forest in forests.items()},
        chosen=chosen,
        classes=split.classes,
        figures=[Lines("The search", "Trees", "Accuracy on the validation rows", series)],
        notes=[
            f"Tree counts and the best row ({chosen}) were chosen on "
            f"{len(split.validation[1]):,} validation rows; the scores are on test rows.",
            "pooled has the default settings: 100 trees, gini and soft voting.",
            'Other experiments take the best settings with tuned="FOLDER", for this folder.',
        ],
        extra={"best": peaks[chosen]},
    )
    return Trained(results=results, forests={chosen: forests[chosen]})
