"""Scoring single trees on held-out rows, for ranking and for weighted voting."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.forest.compiled import Array, kernel
from drf_flower.forest.model import Forest
from drf_flower.forest.trees import Rows, Trees

HELD_OUT_SHARE = 0.2


class Scores(NamedTuple):
    """By tree; higher is better. For regression, both are minus the mean squared error."""

    accuracy: Array
    weighted_accuracy: Array
    vote_weights: Array  # by tree and class


def stratified_places(targets: Array, seed: int) -> Array:
    """A place between 0 and 1 for each row, spread evenly within each class in random order.

    A class's only row lands at 0.5, so a hold-out from either end leaves it to training.
    """
    strata = targets if targets.dtype.kind == "i" else np.zeros(len(targets), np.int32)
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    _, firsts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    places = np.empty(len(strata))
    places[order] = (np.arange(len(order)) - np.repeat(firsts, sizes) + 0.5) / np.repeat(
        sizes, sizes
    )
    return places


@kernel
def _count_hits(reached: Array, node_classes: Array, labels: Array, hits: Array) -> None:
    for tree in range(len(reached)):
        for row in range(len(labels)):
            if labels[row] >= 0:
                hits[tree, labels[row]] += node_classes[reached[tree, row]] == labels[row]


def score_trees(forest: Forest, values: Array, targets: Array, n_jobs: int | None = 1) -> Scores:
    """Score on encoded rows. A label of -1 is a class that no tree knows."""
    n_trees, width = len(forest.trees), forest.schema.width
    if len(values) != len(targets) or (forest.schema.classes and (targets >= width).any()):
        raise ValueError("the rows and their targets do not match")
    if not forest.schema.classes:
        errors, node_values = np.zeros(n_trees), forest.node_values()
        for rows, reached in forest.reached(values, n_jobs):
            errors -= ((node_values[reached] - targets[rows]) ** 2).sum(axis=1) / len(targets)
        return Scores(errors, errors, np.zeros((n_trees, 1)))
    hits, node_classes = np.zeros((n_trees, width), np.int64), forest.node_classes()
    for rows, reached in forest.reached(values, n_jobs):
        _count_hits(reached, node_classes, targets[rows].astype(np.int64), hits)
    counts = np.bincount(targets[targets >= 0], minlength=width)
    recall = hits / np.maximum(counts, 1)
    mean_recall = recall.sum(axis=1, keepdims=True) / max(np.count_nonzero(counts), 1)
    accuracy = hits.sum(axis=1) / max(len(targets), 1)
    # A class too rare to be held out is taken to be as easy as the others, or it could never win.
    recall = np.where(counts > 0, recall, mean_recall)
    weights = recall * mean_recall if counts.any() else np.ones_like(recall)
    return Scores(accuracy, accuracy * mean_recall[:, 0], weights)


def with_vote_weights(trees: Trees, scores: Scores) -> Trees:
    return replace(trees, vote_weights=Rows.of(scores.vote_weights.astype(np.float32)))
