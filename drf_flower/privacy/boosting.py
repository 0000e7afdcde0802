"""The `private` method's rule: guided trees, fitted in turn to noisy sums of residuals.

This is gradient boosting of log scores, with two changes that save privacy budget: the trees'
splits are drawn before any sum is seen, and a leaf's curvature is guessed instead of asked for.

1. Three releases make a sketch of the rows (sketch.py). Its class prior is the forest's bias, and
   its one-column trees are the first trees, so the forest starts as a damped naive Bayes.
2. Each step draws a few random trees that the sketch guides (guided.py), and asks the sites for
   every leaf's sum of residuals under the forest so far.
3. A leaf's score is that sum over a damping term, which grows with the rows that the sketch expects
   in the leaf and with the noise. A leaf that is mostly noise thus gets a score near zero.

It sees only released values, so none of its choices costs privacy. The constants are empirical.
"""

import math

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees
from drf_flower.privacy.guided import focused, guided_trees
from drf_flower.privacy.releases import UNIT, Queries, Query, check_model_size, check_size
from drf_flower.privacy.sketch import Sketch, by_tree, one_leaf, sketch
from drf_flower.schema import Schema

# The shares of ρ for the sketch's three releases. The steps share the rest equally, so a better
# sketch costs noisier leaves.
_SKETCH_PARTS = 0.01, 0.04, 0.15
# More steps correct more of the earlier errors, but each takes a round and gets less of ρ.
_STEPS = 24
ROUNDS = len(_SKETCH_PARTS) + _STEPS

# A tree has _LEAVES_AT_UNIT_STRENGTH × strength ** _LEAVES_POWER leaves. More leaves catch more
# interactions between columns, but leave fewer rows above each leaf's noise.
_LEAVES_AT_UNIT_STRENGTH, _LEAVES_POWER = 1.5, 1.5
_MOST_LEAVES = 24
# More trees average out the randomness of their splits, but noise is slow to draw. These bound the
# values that a site noises in all steps together. Each step gets one tree even so.
_MOST_TREES_A_STEP = 12
_MOST_VALUES = 200_000
_MOST_VALUES_A_ROW = 20
# With many classes, drawing noise is most of a run's time. A step then has fewer trees, which make
# up for it by favouring the columns that tell the classes apart.
_MANY_CLASSES, _MOST_FOCUSED_TREES = 8, 6

# Naive Bayes counts related columns several times over, so d one-column trees each get the weight
# _START_WEIGHT / √d, and at most 1.
_START_WEIGHT = 1.3
# Where rows dominate, a score is _RATE times the leaf's mean residual. Where noise dominates, it
# moves by an amount in proportion to _NOISE_STEP. Larger values fit in fewer steps, and overshoot
# or keep more noise. Both hold at the classes and strength below, and grow slowly with either.
_RATE, _NOISE_STEP = 8.0, 0.3
_USUAL_CLASSES, _USUAL_STRENGTH = 6, 10


def _leaf_sums(centred: Array) -> Array:
    """One tree's released table (leaves × classes) as sums of residuals, less their mean."""
    sums = centred / (UNIT * len(centred))
    if sums.shape[1] == 1:  # of two classes, only the second's is released, at the pair's length
        sums = sums * [-1, 1] / math.sqrt(2)
    # The exact table adds up to zero over leaves and over classes, so this removes only noise.
    sums -= sums.mean(axis=0)
    return np.asarray(sums - sums.mean(axis=1, keepdims=True))


def _with_scores(trees: Trees, scores: Array) -> Trees:
    return trees.with_leaves(SparseRows.of(scores.astype(np.float32)))


def _first_trees(sketched: Sketch, schema: Schema, most_trees: int) -> Trees:
    """The sketch's one-column trees, at most `most_trees`, those whose scores vary most first."""
    trees, scores = sketched.evidence, sketched.evidence.leaves.dense(schema.width)
    spreads = np.array([table.std() for table in by_tree(trees, scores)])
    kept = np.argsort(-spreads)[:most_trees]
    weight = _START_WEIGHT / max(_START_WEIGHT, np.sqrt(len(kept)))
    return _with_scores(trees, weight * scores).take(kept) if len(kept) else Trees.none()


def _step_sizes(n_classes: int, strength: float) -> tuple[float, float]:
    """_RATE and _NOISE_STEP, scaled to this problem."""
    classes, ease = n_classes / _USUAL_CLASSES, np.clip(strength / _USUAL_STRENGTH, 0.1, 10)
    return _RATE * classes**0.8 * ease**0.2, _NOISE_STEP * classes**0.3 * ease**0.1


def boost(
    schema: Schema, n_noises: float, rho: float, rng: np.random.Generator, size: int | None = None
) -> Queries[Forest]:
    """Yield the queries of one run, take the sites' summed answer to each, and return the forest.

    Args:
        schema: The public schema.
        n_noises: The variance of the noise in each answer, as a multiple of one full release's.
        rho: What all the queries together cost each site, as zCDP.
        rng: Draws the trees' splits, and never noise.
        size: The number of trees. By default it follows from the sketch.
    """
    n_classes = schema.width
    check_size(math.ceil((size or 1) / _STEPS) * _MOST_LEAVES * n_classes)
    check_model_size(schema, size or 0, (size or 0) * _MOST_LEAVES)
    sketched = yield from sketch(schema, n_noises, rho, _SKETCH_PARTS)
    bias = tuple(np.log(sketched.prior).tolist())
    model = _first_trees(sketched, schema, size // 2 if size else len(schema.columns))

    wanted_leaves = _LEAVES_AT_UNIT_STRENGTH * sketched.strength**_LEAVES_POWER
    n_leaves = round(np.clip(wanted_leaves, 2, _MOST_LEAVES))
    n_values = min(_MOST_VALUES, _MOST_VALUES_A_ROW * sketched.n_rows)
    affordable = n_values / (_STEPS * n_leaves * n_classes)
    most_trees = _MOST_TREES_A_STEP
    if n_classes >= _MANY_CLASSES:
        most_trees, sketched = _MOST_FOCUSED_TREES, focused(sketched)
    n_trees = size - len(model) if size else _STEPS * int(np.clip(affordable, 1, most_trees))
    n_steps = min(_STEPS, n_trees)
    step_rho = rho * (1 - sum(_SKETCH_PARTS)) / n_steps
    rate, noise_step = _step_sizes(n_classes, sketched.strength)
    noise_damping = np.sqrt(n_noises / (2 * step_rho)) / noise_step

    for step in range(n_steps):
        trees, expected_rows = guided_trees(sketched, (n_trees + step) // n_steps, n_leaves, rng)
        # Sites need only the splits, so the importances are not sent.
        asked = replace(trees, importances=SparseRows.empty(len(trees)))
        centred = yield Query(asked, step_rho, model=model or one_leaf(), bias=bias)
        sums = np.concatenate([_leaf_sums(table) for table in by_tree(trees, centred)])
        damping = expected_rows.sum(axis=1, keepdims=True) / rate + noise_damping
        scores = sums / (damping * len(trees))  # a step's trees share one correction
        model = Trees.join([model, _with_scores(trees, scores)])
    return Forest(schema, model, "softmax", bias)
