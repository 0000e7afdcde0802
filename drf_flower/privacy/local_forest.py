"""One site's own private forest, for the merge policies.

The splits are random (guided.py), and only the leaves' class counts are released. The site first
counts its rows under Laplace noise, and picks one of two routes by that count:

- With many rows, it makes a sketch (sketch.py) to guide the splits, and then counts every row in
  every tree under Gaussian noise.
- With few rows a sketch would be mostly noise. The splits then follow from the bounds alone, and
  each row counts in one tree only, under Laplace noise.

Either way a tree gets about as many leaves as keep a leaf's rows level with the noise, and the
noisy counts are shrunk towards what the sketch expects. The constants are empirical.
"""

from typing import Protocol

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees
from drf_flower.privacy.budget import SPENDABLE, Cost, Privacy
from drf_flower.privacy.guided import guided_trees
from drf_flower.privacy.releases import (
    PublicRows,
    Query,
    check_limit,
    check_size,
    release,
    release_parts,
)
from drf_flower.privacy.sketch import Sketch, blind_sketch, by_tree, one_leaf, sketch
from drf_flower.tasks.task import TreeScores

# The shares of ρ for the sketch's three releases. The leaves get the rest, so better splits cost
# noisier leaves.
_SKETCH_PARTS = 0.01, 0.06, 0.23
# The first row count takes at most one part in this many, of ε and of ρ. It only picks the route
# and sizes the trees, so it can be rough.
_COUNTING_PARTS = 20
# A sketch pays once a class has this many times more rows than the noise that one histogram of each
# column would get from the whole budget.
_SKETCH_ROWS_PER_NOISE = 20
# More trees average out the randomness of their splits, but each gets more noise or fewer rows.
_MOST_TREES = 10
# With few rows, T trees need T² times this much of ε × the rows of a class.
_ROWS_FOR_ONE_TREE = 10
_FEWEST_LEAVES, _MOST_LEAVES = 4, 256
MAX_LOCAL_TREES = 1_000  # that a coordinator can ask for


class Account(Protocol):
    """Where a site's releases are charged."""

    def affords(self, cost: Cost) -> bool:
        """Whether there is room for `cost`."""

    def charge(self, cost: Cost) -> None:
        """Spend `cost`, or raise if there is no room for it."""


def _sketch_locally(sample: PublicRows, rho: float) -> Sketch:
    """Answer the sketch's queries from `sample`. The caller has charged for them."""
    queries = sketch(sample.schema, 1, rho, _SKETCH_PARTS)
    query = next(queries)
    try:
        while True:
            query = queries.send(release(sample, query))
    except StopIteration as end:
        sketched: Sketch = end.value
        return sketched


def _scores(trees: Trees, evidence: Array) -> TreeScores:
    """How each tree does on the rows that its noisy counts describe, which costs nothing more."""
    tables = by_tree(trees, evidence)
    hits = np.array(
        [np.bincount(table.argmax(1), table.max(1), table.shape[1]) for table in tables]
    )
    counts = np.array([table.sum(axis=0) for table in tables])
    recall, accuracy = np.minimum(hits / counts, 1), np.minimum(hits.sum(1) / counts.sum(1), 1)
    return TreeScores(accuracy, accuracy * recall.mean(1), recall * recall.mean(1, keepdims=True))


def _shrunk(counts: Array, expected: Array, noise: float) -> Array:
    """Positive class counts for each leaf, from noisy ones whose standard deviation is `noise`.

    Each count loses `noise` rows, and the leaf gains as many in the `expected` class shares.
    """
    evidence = np.maximum(counts - noise, 0) + 1e-6 * counts  # the second term breaks ties
    evidence += noise * expected / expected.sum(1, keepdims=True)
    return np.asarray(np.maximum(evidence, 1e-12))


def grow_private(
    sample: PublicRows,
    privacy: Privacy,
    size: int | None,
    depth: int | None,
    seed: int,
    account: Account,
) -> tuple[Trees, TreeScores]:
    """Trees of class shares, and their scores by the same noisy counts.

    Args:
        sample: The site's rows.
        privacy: The guarantee for this forest.
        size: The number of trees. By default the rows decide, up to ten.
        depth: The greatest depth, if there is one.
        seed: Picks the splits, and never the noise.
        account: Is charged before each release.
    """
    schema, rng = sample.schema, np.random.default_rng(seed)
    check_limit(MAX_LOCAL_TREES, size or 1, "trees")
    check_size((size or 1) * _MOST_LEAVES * schema.width)
    epsilon, rho = SPENDABLE * privacy.epsilon, SPENDABLE * privacy.rho
    pure_fits, gaussian_fits = account.affords(Cost.pure(epsilon)), account.affords(Cost(rho))
    if not (pure_fits or gaussian_fits):
        account.charge(Cost(rho))  # raises the account's refusal, before anything is spent
    # A pure ε costs ρ = ε² / 2.
    counting = min(epsilon / _COUNTING_PARTS, (rho / (_COUNTING_PARTS / 2)) ** 0.5)
    account.charge(Cost.pure(counting))
    n_rows = max(release_parts(sample, one_leaf(), counting, by_class=False).item(), 1)
    epsilon, rho = epsilon - counting, rho - Cost.pure(counting).rho
    class_rows, n_trees = n_rows / schema.width, size or _MOST_TREES
    pays_for_sketch = class_rows * np.sqrt(2 * rho / len(schema.columns)) > _SKETCH_ROWS_PER_NOISE
    if gaussian_fits and (pays_for_sketch or not pure_fits):
        account.charge(Cost(rho))
        sketched, rho = _sketch_locally(sample, rho), rho * (1 - sum(_SKETCH_PARTS))
        noise = np.sqrt(n_trees / (2 * rho))
        n_leaves = round(np.clip(n_rows / noise, _FEWEST_LEAVES, _MOST_LEAVES))
        trees, expected = guided_trees(sketched, n_trees, n_leaves, rng, depth)
        counts = release(sample, Query(trees, rho))
    else:  # with few rows, one Laplace release is the cheapest
        account.charge(Cost.pure(epsilon))
        supported = np.sqrt(class_rows * epsilon / _ROWS_FOR_ONE_TREE)
        n_trees = size or round(np.clip(supported, 1, n_trees))
        noise = np.sqrt(2) / epsilon
        n_leaves = round(np.clip(n_rows / n_trees / noise, _FEWEST_LEAVES, _MOST_LEAVES))
        trees, expected = guided_trees(blind_sketch(schema, n_rows), n_trees, n_leaves, rng, depth)
        counts = release_parts(sample, trees, epsilon)
    evidence = _shrunk(counts, expected, noise)
    return trees.with_leaves(SparseRows.of(evidence).shares()), _scores(trees, evidence)
