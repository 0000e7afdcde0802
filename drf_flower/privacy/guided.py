"""Random trees whose splits a sketch guides. They cost no privacy beyond the sketch's."""

import heapq
from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.trees import Trees, breadth_first
from drf_flower.privacy.sketch import Sketch

_CANDIDATES = 2  # random splits that compete at each node
_BALANCE = 0.5  # the worth of an even split, against its predicted Gini gain


class _Node(NamedTuple):
    mass: Array  # the share of all rows that the sketch expects here, by class
    starts: Array  # by column: the cells that it spans
    stops: Array
    depth: int = 0


def _candidate(
    seen: Sketch, node: _Node, column: int, place: float
) -> tuple[float, float, int, int, Array]:
    """A split's worth, Gini gain, column and cell boundary, and the mass on its left."""
    start, stop, below = node.starts[column], node.stops[column], seen.below[column]
    at, total = start + 1 + int(place * (stop - start - 1)), node.mass.sum()
    left = node.mass * (below[at] - below[start]) / (below[stop] - below[start])
    share = left.sum() / total
    evenness, lean = share * (1 - share), (left - share * node.mass) / total
    gain = lean @ lean / (evenness + 0.01)
    return gain + _BALANCE * evenness / len(left), gain * total, column, at, left


def _grow(
    seen: Sketch, n_leaves: int, rng: np.random.Generator, depth: int | None
) -> tuple[Trees, Array]:
    n_cells = np.array([len(edges) + 1 for edges in seen.edges])
    nodes, queue = [_Node(seen.prior, np.zeros_like(n_cells), n_cells)], [(0.0, 0)]
    children, codes = np.full((2 * n_leaves - 1, 2), -1), np.zeros(2 * n_leaves - 1, np.int32)
    features, thresholds, gains = [], [], np.zeros((1, len(n_cells)))
    while queue and len(nodes) < len(codes):
        node = nodes[parent := heapq.heappop(queue)[1]]
        columns = np.flatnonzero(node.stops - node.starts > 1)
        if not len(columns) or node.depth == depth:
            continue
        # A mean of uniform draws favours the middle, the more so in small trees.
        places = rng.random((_CANDIDATES, 3 if n_leaves < 6 else 2)).mean(axis=1)
        drawn = zip(columns[rng.integers(len(columns), size=_CANDIDATES)], places, strict=True)
        splits = (_candidate(seen, node, *own) for own in drawn)
        _, gain, column, at, left = max(splits, key=lambda split: split[0])
        features.append(column)
        thresholds.append(seen.edges[column][at - 1])
        gains[0, column] += gain
        children[parent], codes[parent] = (len(nodes), len(nodes) + 1), 2 * len(features)
        stops, starts = node.stops.copy(), node.starts.copy()
        stops[column] = starts[column] = at
        right = np.maximum(node.mass - left, 1e-30)
        parted = node._replace(depth=node.depth + 1)
        sides = parted._replace(mass=left, stops=stops), parted._replace(mass=right, starts=starts)
        for child in sides:
            total = child.mass.sum()
            heapq.heappush(queue, (child.mass @ child.mass / total - 1.1 * total, len(nodes)))
            nodes.append(child)
    order, sizes = breadth_first(children, 1)
    masses = np.array([nodes[at].mass for at in order if not codes[at]])
    cuts = np.array(features, np.int32), np.array(thresholds)
    return Trees.of(
        sizes, codes[order], *cuts, SparseRows.empty(len(masses)), SparseRows.of(gains)
    ), masses


def guided_trees(
    seen: Sketch, n_trees: int, n_leaves: int, rng: np.random.Generator, depth: int | None = None
) -> tuple[Trees, Array]:
    """Trees with empty leaves, and the rows of each class that the sketch expects in each leaf."""
    trees, masses = zip(*(_grow(seen, n_leaves, rng, depth) for _ in range(n_trees)), strict=True)
    return Trees.join(trees), seen.n_rows * np.concatenate(masses)
