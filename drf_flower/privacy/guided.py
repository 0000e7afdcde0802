"""Random trees whose splits a sketch guides. They cost no privacy beyond the sketch's.

No row is looked at. A node is a box of the sketch's cells, with the share of all rows of each class
that the sketch expects in it: its mass. As in naive Bayes, columns are taken to be independent
within a class, so a cut parts each class's mass as it parts that class's histogram of the column.

A tree grows best first. The node with the most impure mass is split next, by the better of a few
random cuts, until the tree has its leaves. Many trees grow in step, one split of each at a time, so
that numpy does the looping. The constants are empirical.
"""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows, starts_of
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
# When cuts are focused, the average column earns these odds by what it tells alone. Every column
# gets the base odds too, since some tell much only together.
_EARNED_ODDS, _BASE_ODDS = 100, 100
_NUMBERS_AT_ONCE = 2**22  # nodes × (columns + classes) of the trees that grow in step


class _Nodes(NamedTuple):
    """Every field is indexed by node first."""

    mass: Array  # by class: the share of all rows that the sketch expects here
    starts: Array  # by column: the first cell that the node spans
    stops: Array  # by column: one past its last cell
    depth: Array

    def take(self, indices: Array) -> "_Nodes":
        return _Nodes(*(field[indices] for field in self))

    def turns(self, depth: int | None) -> Array:
        """The node with the lowest is split next. It is infinite if the node cannot be split."""
        total = self.mass.sum(axis=1)
        can_split = (self.stops - self.starts > 1).any(axis=1) & (self.depth != depth)
        return np.where(can_split, (self.mass**2).sum(axis=1) / total - _SIZE_BONUS * total, np.inf)


class _Splits(NamedTuple):
    """One for each of some nodes."""

    gain: Array  # the predicted Gini gain times the node's mass, for feature importances
    column: Array
    boundary: Array  # the first cell on the right
    left_mass: Array


def focused(sketched: Sketch) -> Sketch:
    """`sketched`, with higher odds for a column the further one cut of it can part the classes."""
    prior = sketched.prior
    variances = (np.square(below - below @ prior[:, None]) @ prior for below in sketched.below)
    spreads = np.sqrt([variance.max() for variance in variances])
    earned = _EARNED_ODDS * spreads / max(spreads.mean(), 1e-9)
    return sketched._replace(column_odds=_BASE_ODDS + earned.astype(int))


def _choose_splits(
    nodes: _Nodes,
    below: Array,
    firsts: Array,
    odds: Array | int,
    n_draws: int,
    rng: np.random.Generator,
) -> _Splits:
    """The best of a few random cuts in each of `nodes`. Arrays here are candidates × nodes.

    `below` is the sketch's for all columns end to end, and `firsts` has where each starts. A cut's
    column is drawn by its `odds`, and its place is the mean of `n_draws`.
    """
    each = np.arange(len(nodes.mass))
    splittable = np.cumsum(odds * (nodes.stops - nodes.starts > 1), axis=1)
    ranks = rng.integers(splittable[:, -1], size=(_CANDIDATES, len(each)))
    columns = (splittable > ranks[..., None]).argmax(axis=-1)
    start, stop = nodes.starts[each, columns], nodes.stops[each, columns]
    places = rng.random((n_draws, *columns.shape)).mean(axis=0)
    boundary = start + 1 + (places * (stop - start - 1)).astype(int)
    low, middle, high = (below[firsts[columns] + cell] for cell in (start, boundary, stop))
    left, total = nodes.mass * (middle - low) / (high - low), nodes.mass.sum(axis=1)
    share = left.sum(axis=-1) / total
    # By class, the mass on the left beyond what a cut that tells nothing would put there.
    surplus = (left - share[..., None] * nodes.mass) / total[:, None]
    evenness = share * (1 - share)
    gain = (surplus**2).sum(axis=-1) / (evenness + _SLIVER_DAMPING)
    best = (gain + _BALANCE * evenness / left.shape[-1]).argmax(axis=0), each
    return _Splits(gain[best] * total, columns[best], boundary[best], left[best])


def _grow(
    sketched: Sketch, n_trees: int, n_leaves: int, rng: np.random.Generator, depth: int | None
) -> tuple[Trees, Array]:
    """Trees with empty leaves, and the mass of each leaf (leaves × classes).

    Node i of tree t has the index i × n_trees + t, so the roots come first.
    """
    n_cells = np.array([len(edges) + 1 for edges in sketched.edges])
    below, firsts = np.concatenate(sketched.below), starts_of(n_cells + 1)
    n_nodes, n_draws = (2 * n_leaves - 1) * n_trees, 3 if n_leaves < _FEW_LEAVES else 2
    root = sketched.prior, np.zeros_like(n_cells), n_cells, np.array(0)
    nodes = _Nodes(*(np.repeat(field[None], n_nodes, axis=0) for field in root))
    turns = np.where(np.arange(n_nodes) < n_trees, nodes.turns(depth), np.inf)
    children, gains = np.full((n_nodes, 2), -1), np.zeros((n_trees, len(n_cells)))
    features, boundaries = np.zeros(n_nodes, np.int32), np.ones(n_nodes, int)
    for step in range(n_leaves - 1):
        parents = turns.reshape(-1, n_trees).argmin(axis=0) * n_trees + np.arange(n_trees)
        parents = parents[turns[parents] < np.inf]
        trees, split = parents % n_trees, nodes.take(parents)
        gain, column, boundary, left_mass = _choose_splits(
            split, below, firsts, sketched.column_odds, n_draws, rng
        )
        sides = (2 * step + np.array([[1], [2]])) * n_trees + trees
        nodes.starts[sides], nodes.stops[sides] = split.starts, split.stops
        nodes.stops[sides[0], column] = nodes.starts[sides[1], column] = boundary
        right_mass = np.maximum(split.mass - left_mass, 1e-30)  # never 0: masses are divided by
        nodes.mass[sides], nodes.depth[sides] = (left_mass, right_mass), split.depth + 1
        turns[parents], turns[sides.ravel()] = np.inf, nodes.take(sides.ravel()).turns(depth)
        children[parents], features[parents], boundaries[parents] = sides.T, column, boundary
        gains[trees, column] += gain
    order, sizes = breadth_first(children, n_trees)
    is_split = children[order, 0] >= 0
    splits, masses = order[is_split], nodes.mass[order[~is_split]]
    # Each split has a cut of its own, with missing values on the left (docs/model-format.md).
    codes = (2 * np.cumsum(is_split) * is_split).astype(np.int32)
    edges = starts_of(n_cells - 1)[features[splits]] + boundaries[splits] - 1
    cuts = features[splits], np.concatenate(sketched.edges)[edges]
    leaves = SparseRows.empty(len(masses))
    return Trees.of(sizes, codes, *cuts, leaves, SparseRows.of(gains)), masses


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
    step = max(1, _NUMBERS_AT_ONCE // (2 * n_leaves * (len(sketched.edges) + len(sketched.prior))))
    sizes = (min(step, n_trees - first) for first in range(0, n_trees, step))
    trees, masses = zip(*(_grow(sketched, n, n_leaves, rng, depth) for n in sizes), strict=True)
    return Trees.join(trees), sketched.n_rows * np.concatenate(masses)
