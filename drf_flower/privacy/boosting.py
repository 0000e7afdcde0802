"""The `private` method's rule: guided trees, fitted in turn to noisy sums of residuals.

It sees only released values, so none of its choices costs privacy.
"""

import math

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees
from drf_flower.privacy.guided import guided_trees
from drf_flower.privacy.releases import UNIT, Queries, Query, check_size
from drf_flower.privacy.sketch import Sketch, by_tree, one_leaf, sketch
from drf_flower.schema import Schema

_SKETCH_PARTS = 0.01, 0.04, 0.15  # of ρ; the steps share the rest equally
_STEPS = 24
ROUNDS = len(_SKETCH_PARTS) + _STEPS
_MOST_TREES_A_STEP = 12
_MOST_LEAVES = 24
_MOST_VALUES = 200_000  # that a site noises in all steps, unless a tree a step has more
_START_WEIGHT = 1.3
_RATE, _NOISE_STEP = 8.0, 0.45


def _leaf_sums(centred: Array) -> Array:
    # The true sums add up to zero both ways, so all that is removed here is noise.
    sums = centred / (UNIT * len(centred))
    sums -= sums.mean(axis=0)
    return np.asarray(sums - sums.mean(axis=1, keepdims=True))


def _scored(trees: Trees, scores: Array) -> Trees:
    return trees.with_leaves(SparseRows.of(scores.astype(np.float32)))


def _start(seen: Sketch, schema: Schema, most_trees: int) -> Trees:
    """The sketch's own trees, of as many columns as fit, the most telling first."""
    trees, scores = seen.evidence, seen.evidence.leaves.dense(schema.width)
    spreads = np.array([own.std() for own in by_tree(trees, scores)])
    kept = np.argsort(-spreads)[:most_trees]
    weight = _START_WEIGHT / max(_START_WEIGHT, np.sqrt(len(kept)))  # columns repeat each other
    return _scored(trees, weight * scores).take(kept) if len(kept) else Trees.none()


def boost(
    schema: Schema, n_sites: int, rho: float, rng: np.random.Generator, size: int | None = None
) -> Queries[Forest]:
    """Its queries cost each site `rho` in all. `size` overrides the rule's number of trees."""
    n_classes = schema.width
    check_size(math.ceil((size or 1) / _STEPS) * _MOST_LEAVES * n_classes)
    seen = yield from sketch(schema, n_sites, rho, _SKETCH_PARTS)
    bias = tuple(np.log(seen.prior).tolist())
    model = _start(seen, schema, size // 2 if size else len(schema.columns))

    n_leaves = round(np.clip(1.5 * seen.strength**1.5, 2, _MOST_LEAVES))
    affordable = min(_MOST_VALUES, 20 * seen.n_rows) / (_STEPS * n_leaves * n_classes)
    n_trees = (
        size - len(model) if size else _STEPS * int(np.clip(affordable, 1, _MOST_TREES_A_STEP))
    )
    n_steps = min(_STEPS, n_trees)
    step_rho = rho * (1 - sum(_SKETCH_PARTS)) / n_steps
    ease = np.clip(seen.strength / 10, 0.1, 10)
    rate = _RATE * (n_classes / 6) ** 0.8 * ease**0.2
    noise_step = _NOISE_STEP * (n_classes / 6) ** 0.3 * ease**0.1
    noise_damping = np.sqrt(n_sites / (2 * step_rho)) / noise_step

    for step in range(n_steps):
        trees, expected = guided_trees(seen, (n_trees + step) // n_steps, n_leaves, rng)
        asked = replace(trees, importances=SparseRows.empty(len(trees)))
        centred = yield Query(asked, step_rho, model=model or one_leaf(), bias=bias)
        sums = np.concatenate([_leaf_sums(own) for own in by_tree(trees, centred)])
        damping = expected.sum(axis=1, keepdims=True) / rate + noise_damping
        scores = sums / (damping * len(trees) * (1 + step / _STEPS))
        model = Trees.join([model, _scored(trees, scores)])
    return Forest(schema, model, "softmax", bias)
