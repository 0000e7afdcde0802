"""Random trees whose splits a sketch guides. They cost no privacy beyond the sketch's.

No row is looked at. A node is a box of the sketch's cells, with the share of all rows of each class
that the sketch expects in it: its mass. As in naive Bayes, columns are taken to be independent
within a class, so a cut parts each class's mass as it parts that class's histogram of the column.

A tree grows best first. The node with the most impure mass is split next, by the better of a few
random cuts, until the tree has its leaves. The constants are empirical.
"""

import heapq
from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees, breadth_first
from drf_flower.privacy.sketch import Sketch

# Random cuts that compete at each node. More give greedier trees, which are more alike and lean
# harder on a noisy sketch.
_CANDIDATES = 2
# The worth of an even split, against its predicted Gini gain. Even splits keep every leaf's rows
# above the noise.
_BALANCE = 0.5
# Added to the divisor of the Gini gain, so that a cut does not win by shaving off a sliver.
_SLIVER_DAMPING = 0.01
# A node's turn follows mass × (Gini impurity + _SIZE_BONUS - 1), so large nodes that look pure are
# still split: the sketch misses what columns tell only together.
_SIZE_BONUS = 1.1
# A cut's place is the mean of two uniform draws, which favours the middle. A tree of fewer leaves
# than this can afford a lopsided cut even less, and takes the mean of three.
_FEW_LEAVES = 6


class _Node(NamedTuple):
    mass: Array  # by class: the share of all rows that the sketch expects here
    starts: Array  # by column: the first cell that the node spans
    stops: Array  # by column: one past its last cell
    depth: int = 0


class _Split(NamedTuple):
    worth: float  # by which candidates are compared
    gain: float  # the predicted Gini gain times the node's mass, for feature importances
    column: int
    boundary: int  # the first cell on the right
    left_mass: Array


def _candidate(sketched: Sketch, node: _Node, column: int, place: float) -> _Split:
    """The split of `node` at `place`, from 0 to 1, along its cells of `column`."""
    start, stop, below = node.starts[column], node.stops[column], sketched.below[column]
    boundary, total = start + 1 + int(place * (stop - start - 1)), node.mass.sum()
    left = node.mass * (below[boundary] - below[start]) / (below[stop] - below[start])
    share = left.sum() / total
    # By class, the mass on the left beyond what a cut that tells nothing would put there.
    evenness, surplus = share * (1 - share), (left - share * node.mass) / total
    gain = surplus @ surplus / (evenness + _SLIVER_DAMPING)
    return _Split(gain + _BALANCE * evenness / len(left), gain * total, column, boundary, left)


def _grow(
    sketched: Sketch, n_leaves: int, rng: np.random.Generator, depth: int | None
) -> tuple[Trees, Array]:
    """One tree with empty leaves, and the mass of each leaf (leaves × classes)."""
    n_cells = np.array([len(edges) + 1 for edges in sketched.edges])
    nodes, queue = [_Node(sketched.prior, np.zeros_like(n_cells), n_cells)], [(0.0, 0)]
    children, codes = np.full((2 * n_leaves - 1, 2), -1), np.zeros(2 * n_leaves - 1, np.int32)
    features, thresholds, gains = [], [], np.zeros((1, len(n_cells)))
    while queue and len(nodes) < len(codes):
        node = nodes[parent := heapq.heappop(queue)[1]]
        columns = np.flatnonzero(node.stops - node.starts > 1)
        if not len(columns) or node.depth == depth:
            continue
        places = rng.random((_CANDIDATES, 3 if n_leaves < _FEW_LEAVES else 2)).mean(axis=1)
        drawn = zip(columns[rng.integers(len(columns), size=_CANDIDATES)], places, strict=True)
        splits = (_candidate(sketched, node, column, place) for column, place in drawn)
        _, gain, column, boundary, left = max(splits, key=lambda split: split.worth)
        features.append(column)
        thresholds.append(sketched.edges[column][boundary - 1])
        gains[0, column] += gain
        # The node code of the newest cut, with missing values on the left (docs/model-format.md).
        children[parent], codes[parent] = (len(nodes), len(nodes) + 1), 2 * len(features)
        stops, starts = node.stops.copy(), node.starts.copy()
        stops[column] = starts[column] = boundary
        right = np.maximum(node.mass - left, 1e-30)  # never 0, since masses are divided by
        deeper = node._replace(depth=node.depth + 1)
        sides = deeper._replace(mass=left, stops=stops), deeper._replace(mass=right, starts=starts)
        for child in sides:
            total = child.mass.sum()
            heapq.heappush(
                queue, (child.mass @ child.mass / total - _SIZE_BONUS * total, len(nodes))
            )
            nodes.append(child)
    order, sizes = breadth_first(children, 1)
    masses = np.array([nodes[at].mass for at in order if not codes[at]])
    cuts = np.array(features, np.int32), np.array(thresholds)
    return Trees.of(
        sizes, codes[order], *cuts, SparseRows.empty(len(masses)), SparseRows.of(gains)
    ), masses


def guided_trees(
    sketched: Sketch,
    n_trees: int,
    n_leaves: int,
    rng: np.random.Generator,
    depth: int | None = None,
) -> tuple[Trees, Array]:
    """Trees with empty leaves, and the rows that the sketch expects (all leaves × classes).

    Args:
        sketched: The sketch that guides the splits.
        n_trees: How many trees to draw.
        n_leaves: The leaves of each, or fewer where it runs out of cells or of depth.
        rng: Draws the candidate cuts.
        depth: The greatest depth, if there is one.
    """
    trees, masses = zip(
        *(_grow(sketched, n_leaves, rng, depth) for _ in range(n_trees)), strict=True
    )
    return Trees.join(trees), sketched.n_rows * np.concatenate(masses)
