"""The secret candidates: which cuts a node's slots stand for. Only sites ever know them.

Each slot has 64 bits of its own from the group secret's stream for its tree and level. They choose
a feature, a cut among those that the node's path leaves open, where missing values go, which side
is counted, and the slot's place in the node. A feature's cuts are one from each of several equal
stretches of its open bins.

A candidate is one int64, which replaces its random bits:

    bits  0 to  7   how many codes after the first are counted
    bits  8 to 15   the first code that is counted
    bit  16         1 if the counted side is the right one
    bits 17 to 25   twice the last bin on the left, plus 1 if missing values go left
    bits 26 on      the lane

Codes are counted round a circle, on which MISSING lies between the highest bin and the lowest. So
either side of any cut is one stretch, and one comparison tells whether a row is in it.
"""

from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined, kernel, signed, unsigned
from drf_flower.forest.binning import EDGES_PER_LANE
from drf_flower.forest.splitter import LANE_SIZE, LAST_BIN
from drf_flower.methods.joint.draws import Streams
from drf_flower.methods.joint.outline import Limits, Outline, cuts_per_feature
from drf_flower.packet import Ints
from drf_flower.threads import in_threads

CUT_SHIFT, LANE_SHIFT = 16, 26
WHOLE_NODE = (2 * LAST_BIN + 1) << (CUT_SHIFT + 1) | 255  # every code is left, and is counted
_DRAW_BITS = 20  # of a slot's random bits, for each of its feature, its cut and its place
_LOW, _HIGH, _MAY_MISS = range(3)


class Features(NamedTuple):
    """What can be cut, by feature."""

    order: Ints  # those that vary at all, in an order that does not depend on the columns'
    lane_start: Ints
    n_edges: Ints
    has_missing: Ints
    of_lane: Ints  # by lane: its feature


class Paths(NamedTuple):
    """The splits so far."""

    n_trees: int
    parents: Array
    cuts: Array  # each winning candidate >> CUT_SHIFT


@inlined
def _candidate(lane: int, last_left: int, missing_left: int, counts_right: int) -> int:
    first, n_counted = -missing_left & 255, last_left + 1 + missing_left
    if counts_right:
        first, n_counted = last_left + 1, LANE_SIZE - n_counted
    cut = ((lane * LANE_SIZE + last_left) * 2 + missing_left) * 2 + counts_right
    return cut << CUT_SHIFT | first << 8 | (n_counted - 1)


@inlined
def _below(bits: int, field: int, bound: int) -> Any:
    """A number under `bound`, from one `field` of a slot's random `bits`."""
    return ((bits >> (field * _DRAW_BITS)) & (2**_DRAW_BITS - 1)) * bound >> _DRAW_BITS


@inlined
def _narrow(features: Features, paths: Paths, node: int, reach: Array, touched: Array) -> int:
    """Narrow `reach` to what the path to `node` leaves open, and list the features on that path."""
    n_touched = 0
    while node >= paths.n_trees:
        split, is_outside = unsigned((node - paths.n_trees) >> 1), (node - paths.n_trees) & 1
        cut, node = signed(paths.cuts[split]), signed(paths.parents[split])
        is_right, missing_left = (cut ^ is_outside) & 1, (cut >> 1) & 1
        last_left, lane = (cut >> 2) & 255, cut >> 10
        feature = unsigned(features.of_lane[unsigned(lane)])
        edge = (lane - features.lane_start[feature]) * EDGES_PER_LANE + last_left
        edge = signed(features.n_edges[feature]) if last_left == LAST_BIN else edge
        reach[feature, _LOW] = max(reach[feature, _LOW], (edge + 1) * is_right)
        reach[feature, _HIGH] = min(reach[feature, _HIGH], edge + (is_right << 30))
        reach[feature, _MAY_MISS] &= is_right ^ missing_left
        touched[unsigned(n_touched)] = feature
        n_touched += 1
    return n_touched


@inlined
def _draw_node(
    features: Features, reach: Array, order: Array, n_wanted: int, n_cuts: int, slots: Array
) -> None:
    """Turn the random bits in `slots` into candidates: `n_cuts` each of `n_wanted` features."""
    n_filled, n_drawn, n_varying, n_offered = 0, 0, 0, len(order)
    while n_filled < len(slots):
        if n_drawn == n_offered or n_varying == n_wanted:
            if not n_varying:
                break
            n_drawn, n_varying, n_offered = 0, 0, n_drawn  # the same features get more cuts
        bits = slots[unsigned(n_filled)]
        pick = unsigned(n_drawn + _below(bits, 0, n_offered - n_drawn))
        feature = unsigned(order[pick])
        order[pick], order[unsigned(n_drawn)] = order[unsigned(n_drawn)], feature
        n_drawn += 1
        low, may_miss = reach[feature, _LOW], reach[feature, _MAY_MISS]
        n_open = reach[feature, _HIGH] - low
        if n_open < 0 or n_open + may_miss == 0:
            continue
        n_varying += 1
        n_parts = min(n_cuts, n_open, len(slots) - n_filled)
        cuts_missing = may_miss & ((n_open == 0) | ((bits >> 60) & 3 < n_cuts // 2))
        per_part = n_open / max(n_parts, 1) / 2**_DRAW_BITS
        for part in range(-cuts_missing, min(n_parts, len(slots) - n_filled - cuts_missing)):
            bits = slots[unsigned(n_filled)]
            edge = low + signed(((part << _DRAW_BITS) + _below(bits, 1, 2**_DRAW_BITS)) * per_part)
            lane, missing_left = signed(features.lane_start[feature]), (bits >> 62) & may_miss
            if part < 0:
                edge, missing_left = LAST_BIN, 0
            elif edge >= EDGES_PER_LANE:
                lane, edge = lane + edge // EDGES_PER_LANE, edge % EDGES_PER_LANE
            # Each candidate takes a random place among those so far, which shuffles them all.
            place = unsigned(_below(bits, 2, n_filled + 1))
            slots[unsigned(n_filled)] = slots[place]
            slots[place] = _candidate(lane, edge, missing_left, (bits >> 63) & 1)
            n_filled += 1
    for slot in range(n_filled, len(slots)):
        slots[slot] = WHOLE_NODE


@kernel
def _draw(
    features: Features,
    paths: Paths,
    limits: Limits,
    nodes: Array,
    sizes: Array,
    class_start: Array,
    redraws: Array,
    tree_start: Array,
    slot_start: Array,
    scratch: tuple[Array, Array, Array],
    slots: Array,
) -> None:
    """Draw for the trees whose `nodes` start at `tree_start`. `slots` come with random bits."""
    reach, order, touched = scratch
    for tree in range(len(tree_start) - 1):
        for at in range(len(order)):  # so that no tree depends on those that grow beside it
            order[at] = features.order[at]
        for at in range(tree_start[tree], tree_start[tree + 1]):
            n_touched = _narrow(features, paths, signed(nodes[at]), reach, touched)
            first, stop = slot_start[at], slot_start[at + 1]
            n_classes = class_start[nodes[at] + 1] - class_start[nodes[at]]
            n_cuts = cuts_per_feature(limits, sizes[nodes[at]], n_classes)
            n_wanted = len(order) if redraws[at] else limits.n_features
            slots[first] = WHOLE_NODE
            _draw_node(features, reach, order, n_wanted, n_cuts, slots[first + 1 : stop])
            for feature in touched[:n_touched]:
                reach[feature, _LOW], reach[feature, _HIGH] = 0, features.n_edges[feature]
                reach[feature, _MAY_MISS] = features.has_missing[feature]


def draw_candidates(
    key: bytes, features: Features, outline: Outline, cuts: Array, n_jobs: int | None
) -> Array:
    """The candidate in each slot of the nodes that `outline` asks for.

    Args:
        key: The group's, for cuts.
        features: What can be cut.
        outline: The trees so far.
        cuts: The winning candidate of each of their splits, >> CUT_SHIFT.
        n_jobs: Threads.
    """
    cells, tree_start = outline.asked, outline.tree_start
    slots, trees = np.empty(cells.slot_start[-1], np.int64), outline.queue.trees[tree_start[:-1]]
    stream_names = np.column_stack([trees + outline.first_tree, outline.levels[trees]]).tolist()
    ends = cells.slot_start[tree_start].tolist()
    paths = Paths(outline.n_trees, outline.parents, cuts)

    def work(start: int, stop: int) -> None:
        streams = Streams(key)
        for at in range(start, stop):
            streams.fill(slots[ends[at] : ends[at + 1]], *stream_names[at])
        whole = np.zeros_like(features.n_edges), features.n_edges, features.has_missing
        reach, touched = np.column_stack(whole), np.empty(outline.levels.max() + 1, np.int64)
        _draw(
            features,
            paths,
            outline.limits,
            cells.nodes,
            outline.sizes,
            outline.class_start,
            outline.queue.redraws,
            tree_start[start : stop + 1],
            cells.slot_start,
            (reach.astype(np.int64), features.order.copy(), touched),
            slots,
        )

    in_threads(work, len(trees), n_jobs, 10 * len(slots))
    return slots
