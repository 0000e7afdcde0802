"""The `private` method's rule: guided trees, fitted in turn to noisy sums of residuals.

It sees only released values, so none of its choices costs privacy.
"""

import numpy as np
from msgspec.structs import replace

from drf_flower.forest.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.trees import Rows, Trees
from drf_flower.privacy.guided import guided_trees
from drf_flower.privacy.releases import UNIT, Queries, Query
from drf_flower.privacy.sketch import by_tree, sketch
from drf_flower.table.schema import Schema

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
    return trees.with_leaves(Rows.of(scores.astype(np.float32)))


def boost(schema: Schema, n_sites: int, rho: float, rng: np.random.Generator) -> Queries[Forest]:
    """Its queries cost each site `rho` in all."""
    seen, n_classes = (yield from sketch(schema, n_sites, rho, _SKETCH_PARTS)), schema.width
    bias = tuple(np.log(seen.prior).tolist())
    weight = min(1, _START_WEIGHT / np.sqrt(len(schema.columns)))  # columns repeat each other
    model = _scored(seen.evidence, weight * seen.evidence.leaves.dense(n_classes))

    n_leaves = round(np.clip(1.5 * seen.strength**1.5, 2, _MOST_LEAVES))
    n_values = min(_MOST_VALUES, 20 * seen.n_rows)
    n_trees = int(np.clip(n_values / (_STEPS * n_leaves * n_classes), 1, _MOST_TREES_A_STEP))
    step_rho = rho * (1 - sum(_SKETCH_PARTS)) / _STEPS
    ease = np.clip(seen.strength / 10, 0.1, 10)
    rate = _RATE * (n_classes / 6) ** 0.8 * ease**0.2
    noise_step = _NOISE_STEP * (n_classes / 6) ** 0.3 * ease**0.1
    noise_damping = np.sqrt(n_sites / (2 * step_rho)) / noise_step

    for step in range(_STEPS):
        trees, expected = guided_trees(seen, n_trees, n_leaves, rng)
        asked = replace(trees, importances=Rows.empty(n_trees))
        centred = yield Query(asked, step_rho, model=model, bias=bias)
        sums = np.concatenate([_leaf_sums(own) for own in by_tree(trees, centred)])
        damping = expected.sum(axis=1, keepdims=True) / rate + noise_damping
        scores = sums / (damping * n_trees * (1 + step / _STEPS))
        model = Trees.join([model, _scored(trees, scores)])
    return Forest(schema, model, "softmax", bias)
