"""One site's own private forest, for the merge policies."""

from typing import Protocol

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees
from drf_flower.privacy.budget import SPENDABLE, Cost, Privacy
from drf_flower.privacy.guided import guided_trees
from drf_flower.privacy.releases import PublicRows, Query, check_size, release, release_parts
from drf_flower.privacy.sketch import Sketch, blind_sketch, by_tree, one_leaf, sketch
from drf_flower.tasks.task import TreeScores

_SKETCH_PARTS = 0.01, 0.06, 0.23  # of ρ; the leaves get the rest
_MOST_TREES = 10
_MOST_LEAVES = 256


class Account(Protocol):
    def affords(self, cost: Cost) -> bool: ...

    def charge(self, cost: Cost) -> None:
        """Raises if there is no room."""


def _own_sketch(sample: PublicRows, rho: float) -> Sketch:
    queries = sketch(sample.schema, 1, rho, _SKETCH_PARTS)
    query = next(queries)
    try:
        while True:
            query = queries.send(release(sample, query))
    except StopIteration as end:
        seen: Sketch = end.value
        return seen


def _scores(trees: Trees, evidence: Array) -> TreeScores:
    """How each tree does on the rows that its noisy counts describe, which costs nothing more."""
    tables = by_tree(trees, evidence)
    hits = np.array([np.bincount(own.argmax(1), own.max(1), own.shape[1]) for own in tables])
    counts = np.array([own.sum(axis=0) for own in tables])
    recall, accuracy = np.minimum(hits / counts, 1), np.minimum(hits.sum(1) / counts.sum(1), 1)
    return TreeScores(accuracy, accuracy * recall.mean(1), recall * recall.mean(1, keepdims=True))


def grow_private(
    sample: PublicRows,
    privacy: Privacy,
    size: int | None,
    depth: int | None,
    seed: int,
    account: Account,
) -> tuple[Trees, TreeScores]:
    """Trees of class shares: `size`, or else up to ten. `seed` picks splits, and never noise."""
    schema, rng = sample.schema, np.random.default_rng(seed)
    check_size((size or 1) * _MOST_LEAVES * schema.width)
    epsilon, rho = SPENDABLE * privacy.epsilon, SPENDABLE * privacy.rho
    pure_fits, gaussian_fits = account.affords(Cost.pure(epsilon)), account.affords(Cost(rho))
    if not (pure_fits or gaussian_fits):
        account.charge(Cost(rho))  # refused before anything is spent
    counting = min(epsilon / 20, (rho / 10) ** 0.5)
    account.charge(Cost.pure(counting))
    n_rows = max(release_parts(sample, one_leaf(), counting, by_class=False).item(), 1)
    epsilon, rho = epsilon - counting, rho - Cost.pure(counting).rho
    class_rows, n_trees = n_rows / schema.width, size or _MOST_TREES
    pays_for_sketch = class_rows * np.sqrt(2 * rho / len(schema.columns)) > 20
    if gaussian_fits and (pays_for_sketch or not pure_fits):
        account.charge(Cost(rho))
        seen, rho = _own_sketch(sample, rho), rho * (1 - sum(_SKETCH_PARTS))
        noise = np.sqrt(n_trees / (2 * rho))
        n_leaves = round(np.clip(n_rows / noise, 4, _MOST_LEAVES))
        trees, expected = guided_trees(seen, n_trees, n_leaves, rng, depth)
        counts = release(sample, Query(trees, rho))
    else:  # with few rows, one Laplace release is the cheapest
        account.charge(Cost.pure(epsilon))
        n_trees = size or round(np.clip(np.sqrt(class_rows * epsilon / 10), 1, n_trees))
        noise = np.sqrt(2) / epsilon
        n_leaves = round(np.clip(n_rows / n_trees / noise, 4, _MOST_LEAVES))
        trees, expected = guided_trees(blind_sketch(schema, n_rows), n_trees, n_leaves, rng, depth)
        counts = release_parts(sample, trees, epsilon)
    evidence = np.maximum(counts - noise, 0) + 1e-6 * counts  # the second term breaks ties
    evidence = np.maximum(evidence + noise * expected / expected.sum(1, keepdims=True), 1e-12)
    return trees.with_leaves(SparseRows.of(evidence).shares()), _scores(trees, evidence)
