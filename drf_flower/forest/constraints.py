"""Constraints on a tree beyond its depth and the rows in its leaves.

The grower and the splitter take them as an argument that is None by default. numba then drops every
branch that uses it, so this code is compiled, and costs time, only for a fit that asks for it.

A tree is *monotone* in a feature if its prediction moves only one way as that feature rises. For
two classes, the prediction is the share of the second. Each node has *bounds* on the predictions of
all leaves below it. A cut of such a feature must leave its sides' means in order and within the
bounds, and the value halfway between them then bounds both children. Leaves are clipped to their
bounds. Missing values have no place in the order, so the cut that parts only them is always free.
"""

from typing import NamedTuple

from drf_flower.compiled import Array, inlined
from drf_flower.forest.frontier import Frontier


class Constraints(NamedTuple):
    """One tree's constraints, and one thread's memory for them."""

    min_weight: int  # of a leaf
    min_gain: float  # of a split
    max_leaves: int  # 0 sets no limit, and then the tree grows depth first
    directions: Array  # by feature: 1 if predictions must rise with it, -1 if fall, or 0
    bounds: Array  # by node: the least and greatest prediction. The root's are infinite.
    frontier: Frontier


class CutLimits(NamedTuple):
    """What the constraints ask of the cuts of one feature in one node."""

    min_weight: int
    direction: int
    least: float  # the node's bounds, centred as its targets are
    greatest: float


@inlined
def cut_limits(constraints: Constraints, node: int, feature: int, centre: float) -> CutLimits:
    """The limits on cuts of `feature` in `node`, whose targets are centred on `centre`."""
    least, greatest = constraints.bounds[node, 0] - centre, constraints.bounds[node, 1] - centre
    return CutLimits(constraints.min_weight, constraints.directions[feature], least, greatest)


@inlined
def keeps_order(limits: CutLimits, left_mean: float, right_mean: float) -> bool:
    """Whether a cut whose sides have these means keeps the tree monotone."""
    lower, upper = (left_mean, right_mean) if limits.direction > 0 else (right_mean, left_mean)
    return limits.direction == 0 or limits.least <= lower <= upper <= limits.greatest


@inlined
def clipped(bounds: Array, node: int, prediction: float) -> float:
    """The value nearest to `prediction` within the `bounds` of `node`."""
    return float(min(max(prediction, bounds[node, 0]), bounds[node, 1]))


@inlined
def bound_children(bounds: Array, node: int, left: int, direction: int, halfway: float) -> None:
    """Hand the `bounds` of `node` on to its children, of which `left` is the first.

    With a `direction`, they part at `halfway` between the children's means.
    """
    for child in range(left, left + 2):
        bounds[child, 0], bounds[child, 1] = bounds[node, 0], bounds[node, 1]
    if direction:
        lower, upper = (left, left + 1) if direction > 0 else (left + 1, left)
        bounds[lower, 1] = bounds[upper, 0] = clipped(bounds, node, halfway)
