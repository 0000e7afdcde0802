"""The scores and vote weights of a guarded site's own trees, from counts with noise.

Each tree's noise follows from the site's secret, like the tree itself. Asking again therefore tells
nothing new, and the allowance of trees is also that of their scores.
"""

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of
from drf_flower.tasks.task import TreeScores

NOISE_PEOPLE = 10  # the standard deviation of each count's noise
# A recall on few people is mostly noise, and is drawn towards what trees usually reach.
_USUAL_RECALL, _USUAL_SPREAD = 0.7, 0.1


def _of_classes(forest: Forest, right: Array, targets: Array, noise: Array) -> TreeScores:
    """`right` has each tree's hits by class."""
    wrong = np.bincount(targets, minlength=forest.schema.width) - right
    right, wrong = np.rint(right + noise[..., 0]), np.rint(wrong + noise[..., 1])
    prior_people = NOISE_PEOPLE / _USUAL_SPREAD

    def share(hits: Array, misses: Array) -> Array:
        people = np.maximum(hits + misses, 0)
        weight = people / (people**2 + prior_people**2)
        return np.asarray(_USUAL_RECALL + weight * (hits - _USUAL_RECALL * people)).clip(0.01, 1)

    recall = share(right, wrong)
    accuracy = np.clip(right.sum(axis=1) / np.maximum((right + wrong).sum(axis=1), 1), 0, 1)
    mean_recall = recall.mean(axis=1)
    return TreeScores(accuracy, accuracy * mean_recall, recall * mean_recall[:, None])


def noised_tree_scores(
    forest: Forest, values: Array, targets: Array, seed: int, n_jobs: int | None
) -> TreeScores:
    """As Forest.score_trees, on one row of each person. Only the site may know the `seed`."""
    n_trees, width = len(forest.trees), max(len(forest.schema.classes), 1)
    noise = np.random.default_rng(seed).normal(0, NOISE_PEOPLE, (n_trees, width, 2))
    predictions, totals = forest.leaf_predictions(), np.zeros((n_trees, width))
    if forest.has_shares:
        for rows, leaves in forest.reached(values, n_jobs):
            trees, hit = np.nonzero(predictions[leaves] == targets[rows])
            cells = trees * width + targets[rows][hit]
            totals += np.bincount(cells, minlength=totals.size).reshape(totals.shape)
        return _of_classes(forest, totals, targets, noise)
    targets = forest.schema.task.node_targets(targets).amounts
    # An error counts up to half the range of the tree's leaves, which leave the site anyway.
    means, firsts = (
        np.where(forest.trees.nodes > 0, np.nan, predictions),
        starts_of(forest.trees.sizes),
    )
    reach = np.fmax.reduceat(means, firsts[:-1]) - np.fmin.reduceat(means, firsts[:-1])
    most = (reach[:, None] / 2) ** 2
    for rows, leaves in forest.reached(values, n_jobs):
        errors = np.minimum((predictions[leaves] - targets[rows]) ** 2, most)
        totals += errors.sum(axis=1, keepdims=True)
    people = np.maximum(len(targets) + noise[..., 1], NOISE_PEOPLE)
    scores = -(np.maximum(totals + most * noise[..., 0], 0) / people)[:, 0]
    return TreeScores(scores, scores, np.zeros((n_trees, 1)))
