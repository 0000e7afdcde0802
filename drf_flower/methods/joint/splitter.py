"""The coordinator's choice: the best of each node's unlabelled candidates.

A candidate is only the sums of the rows on one of its sides, and the node's own sums give the other
side. Gains are those of forest/splitter.py. Candidates come in a secret order, so the first of
several equal ones is a random one.
"""

import math
from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined, inlined_early, kernel, signed
from drf_flower.forest.sparse import starts_of
from drf_flower.forest.splitter import ENTROPY, SQUARED_ERROR
from drf_flower.methods.joint.messages import DRAW_AGAIN, INSIDE, LEAF, OUTSIDE, Decisions
from drf_flower.methods.joint.outline import Cells, Limits, Outline, load_cells
from drf_flower.threads import in_threads

_ROWS, _WEIGHT, _INSIDE_TERM, _OUTSIDE_TERM, _LOADED = range(5)  # the rows of the scratch, by slot


class _Nodes(NamedTuple):
    """What the choice needs of an outline."""

    n_trees: int
    sizes: Array
    class_start: Array
    classes: Array
    trees: Array
    redraws: Array
    weight_plane: int
    class_weights: Array  # trees × classes


class _Choices(NamedTuple):
    """Decisions, with room for every node to be split."""

    picks: Array
    sizes: Array  # nodes × 2
    side_start: Array
    sides: Array


@inlined
def _x_log_x(x: float) -> float:
    return x * math.log(x) if x > 0 else 0.0


@inlined_early
def _score_slots(
    criterion: int, nodes: _Nodes, cells: Cells, at: int, sums: tuple[Array, ...], scratch: Array
) -> None:
    """Leave each slot's rows in scratch[_ROWS], and a score that rises with its gain in _LOADED."""
    node, n_slots = cells.nodes[at], cells.slot_start[at + 1] - cells.slot_start[at]
    rows, weight = scratch[_ROWS, :n_slots], scratch[_WEIGHT, :n_slots]
    inside, outside = scratch[_INSIDE_TERM, :n_slots], scratch[_OUTSIDE_TERM, :n_slots]
    loaded, first_class = scratch[_LOADED, :n_slots], nodes.class_start[node]
    for slot in range(n_slots):
        rows[slot], weight[slot], inside[slot], outside[slot] = 0.0, 0.0, 0.0, 0.0
    for entry in range(nodes.class_start[node + 1] - first_class):
        load_cells(sums, cells.types[at, 0], cells.firsts[at, 0] + entry * n_slots, loaded)
        for slot in range(n_slots):
            rows[slot] += loaded[slot]
        if nodes.weight_plane:
            load_cells(sums, cells.types[at, 1], cells.firsts[at, 1] + entry * n_slots, loaded)
        factor = nodes.class_weights[nodes.trees[at], nodes.classes[first_class + entry]]
        whole = loaded[0]
        if criterion == ENTROPY:
            for slot in range(n_slots):
                weight[slot] += loaded[slot] * factor
                inside[slot] += _x_log_x(loaded[slot] * factor)
                outside[slot] += _x_log_x((whole - loaded[slot]) * factor)
        else:
            for slot in range(n_slots):
                counted, rest = loaded[slot] * factor, (whole - loaded[slot]) * factor
                weight[slot] += counted
                inside[slot] += counted * counted
                outside[slot] += rest * rest
    all_weight = weight[0]
    if criterion == SQUARED_ERROR:
        plane = nodes.weight_plane + 1
        load_cells(sums, cells.types[at, plane], cells.firsts[at, plane], loaded)
        amount = loaded[0]
        for slot in range(n_slots):
            excess = loaded[slot] * all_weight - amount * weight[slot]
            loaded[slot] = excess * excess / (weight[slot] * (all_weight - weight[slot]))
    elif criterion == ENTROPY:
        for slot in range(n_slots):
            sides = _x_log_x(weight[slot]) + _x_log_x(all_weight - weight[slot])
            loaded[slot] = inside[slot] + outside[slot] - sides
    else:
        for slot in range(n_slots):
            loaded[slot] = inside[slot] / weight[slot] + outside[slot] / (all_weight - weight[slot])


@kernel
def _choose(
    limits: Limits,
    nodes: _Nodes,
    cells: Cells,
    sums: tuple[Array, ...],
    start: int,
    stop: int,
    scratch: Array,
    made: _Choices,
) -> bool:
    """Decide the nodes from `start` to `stop`. Returns False if the sums contradict their sizes."""
    rows, weight, scores = scratch[_ROWS], scratch[_WEIGHT], scratch[_LOADED]
    for at in range(start, stop):
        _score_slots(limits.criterion, nodes, cells, at, sums, scratch)
        node, n_slots = cells.nodes[at], cells.slot_start[at + 1] - cells.slot_start[at]
        size, all_weight, pick, best = rows[0], weight[0], LEAF, -np.inf
        if size > nodes.sizes[node] or (size < nodes.sizes[node] and node >= nodes.n_trees):
            return False
        for slot in range(1, n_slots):
            allowed = (rows[slot] >= limits.min_leaf) & (size - rows[slot] >= limits.min_leaf)
            better = allowed & (weight[slot] > 0) & (weight[slot] < all_weight)
            better &= scores[slot] > best
            pick, best = (slot, scores[slot]) if better else (pick, best)
        n_held, cell = 0, scores[:1]
        made.sizes[at, 0], made.sizes[at, 1] = signed(rows[pick]), signed(size - rows[pick])
        for entry in range(made.side_start[at + 1] - made.side_start[at]):
            first = cells.firsts[at, 0] + entry * n_slots
            load_cells(sums, cells.types[at, 0], first, cell)
            whole = cell[0]
            load_cells(sums, cells.types[at, 0], first + pick, cell)
            sides = INSIDE * (cell[0] > 0) + OUTSIDE * (cell[0] < whole)
            made.sides[made.side_start[at] + entry] = sides
            n_held += whole > 0
        # Only a root can be too small or pure: other nodes were known to be neither.
        settled = size < limits.min_split or n_held < limits.min_classes
        if settled or (limits.criterion == SQUARED_ERROR and best == 0 and size > 2):
            pick = LEAF
        elif pick == LEAF and nodes.redraws[at] < limits.most_redraws:
            pick = DRAW_AGAIN
        made.picks[at] = pick
    return True


def root_totals(outline: Outline, sums: list[Array]) -> tuple[Array, Array]:
    """The roots in the `sums` that `outline` asked for, and the weight of each class in each."""
    cells, plane = outline.asked, int(outline.plan.weighted)
    roots = np.flatnonzero(cells.nodes < outline.n_trees)
    n_slots, width = np.diff(cells.slot_start)[roots], outline.class_start[1]
    places = cells.firsts[roots, plane, None] + n_slots[:, None] * np.arange(width)
    return cells.nodes[roots], sums[cells.types[roots[0], plane]][places].astype(np.float64)


def decide(
    outline: Outline, sums: list[Array], class_weights: Array, n_jobs: int | None
) -> Decisions:
    """The decisions on the nodes that `outline` asked for.

    Args:
        outline: The trees so far.
        sums: The total of the sites' replies.
        class_weights: Trees × classes.
        n_jobs: Threads.
    """
    cells, queue = outline.asked, outline.queue
    n_asked, most_slots = len(cells.nodes), np.diff(cells.slot_start).max()
    n_classes = outline.class_start[cells.nodes + 1] - outline.class_start[cells.nodes]
    side_start = starts_of(n_classes)
    made = _Choices(
        np.empty(n_asked, np.int32),
        np.empty((n_asked, 2), np.int32),
        side_start,
        np.empty(side_start[-1], np.int32),
    )
    nodes = _Nodes(
        outline.n_trees,
        outline.sizes,
        outline.class_start,
        outline.classes,
        queue.trees,
        queue.redraws,
        int(outline.plan.weighted),
        class_weights,
    )

    def work(start: int, stop: int) -> bool:
        scratch = np.empty((_LOADED + 1, most_slots))
        return _choose(outline.limits, nodes, cells, tuple(sums), start, stop, scratch, made)

    if not all(in_threads(work, n_asked, n_jobs, 2 * cells.lengths.sum())):
        raise ValueError("The sites' sums contradict each other.")
    split = made.picks > LEAF
    sizes = made.sizes.compress(split, axis=0).ravel()
    return Decisions(made.picks, sizes, made.sides[np.repeat(split, n_classes)])
