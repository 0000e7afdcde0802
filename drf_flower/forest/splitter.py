"""The splitter: the best cut of one lane in one node.

A lane is one feature's bin codes, a byte for each row (see binning.py). The caller lists the node's
*items* in the order of their bins. An item is a single row, or a histogram's cell, which stands for
all rows of one bin and class. The splitter moves the items from the right side to the left one by
one, updates the impurity as it goes, and scores a cut wherever the bin changes. Missing values have
the highest code, so that scan sends them right. If there are any, a second scan starts with them.

An item is one int64, so that the scan reads one array:

    bits 47 to 62   the bin
    bits 32 to 46   the channel: its class, numbered among those in the node; 0 for regression
    bits  0 to 31   the weight: how often the bootstrap drew its rows, or their scaled weight

For regression an item also has an *amount*, its weighted sum of targets.

A cut's *gain* is the node's weight × impurity, less the same for its two children. With w for a
side's weight, c for its weight in each class and a for its amount, the best cut has the highest
sum over both sides of

    Gini            sum(c²) / w
    entropy         sum(c log c) - w log w
    squared error   a² / w
    Poisson         a log(a / w)

Each of these sums changes by one term when an item moves, so a step costs the same for any number
of classes.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined, signed, unsigned
from drf_flower.forest.constraints import CutLimits, keeps_order

LANE_SIZE = 256  # the codes that a byte can hold
MISSING = 255
LAST_BIN = 254  # cutting after it separates the missing from the rest
BIN_SHIFT = 47
LOW_HALF = 2**32 - 1  # masks the lower of two numbers that share an int64

GINI, ENTROPY, SQUARED_ERROR, POISSON = range(4)  # those for regression come last
CRITERIA = {
    "gini": GINI,
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "squared_error": SQUARED_ERROR,
    "friedman_mse": SQUARED_ERROR,  # for one target, it ranks cuts the same
    "poisson": POISSON,
}
_TWO_CLASSES = 4  # Gini on two classes is squared error on 0 and 1, which needs no class table
_ROUNDING = 1e-11  # a smaller share of a sum may be nothing but its rounding error
_TABULATED = 2**16  # x log x is looked up below this, which covers all but the largest nodes


class Search(NamedTuple):
    """One thread's memory for the split search. The caller fills the first four arrays."""

    items: Array  # in the order of their bins
    amounts: Array  # regression: each item's weighted target
    rows_through: Array  # distinct rows in the items up to and including this one
    totals: Array  # the node's weight in each channel
    left: Array  # the same, of the items that have moved left
    x_log_x: Array  # by x


@functools.cache
def _x_log_x_table() -> Array:
    counts = np.arange(_TABULATED, dtype=np.float64)
    return counts * np.log(np.maximum(counts, 1))


def new_search(most_items: int, n_channels: int) -> Search:
    """Memory to search up to `most_items` items, of up to `n_channels` channels."""
    room = 2 * most_items + 1  # the second half takes the items again, after the missing ones
    return Search(
        np.empty(room, np.int64),
        np.empty(room),
        np.empty(room, np.int64),
        np.zeros(n_channels + 1, np.int64),
        np.zeros(n_channels + 1, np.int64),
        _x_log_x_table(),
    )


class Node(NamedTuple):
    """What the search knows of a node, beside Search.totals."""

    criterion: int
    min_leaf: int  # the fewest distinct rows that a child may have
    n_channels: int
    n_rows: int  # distinct rows, whatever their weight
    weight: int
    centre: float  # regression: what was taken off each target
    amount: float  # regression: the weighted sum of targets
    purity: float  # from purity_of


@inlined
def goes_right(code: int, last_left: int, missing_left: int) -> int:
    """Whether bin `code` is right of a cut after `last_left`. `missing_left` is 0 or 1."""
    return (code + missing_left) & MISSING > last_left + missing_left  # MISSING + 1 wraps to 0


@inlined
def split_code(lane: int, last_left: int, missing_left: int) -> int:
    """The code in Trees.nodes for a cut of `lane` after bin `last_left`.

    It numbers cuts by their place in Bins.edges, which `trees.on_edges` turns into thresholds.
    `missing_left` is 1 if missing values go left.
    """
    return 1 + 2 * (lane * LANE_SIZE + last_left) + missing_left


@inlined
def _x_log_x(table: Array, x: int) -> float:
    return float(table[unsigned(x)]) if x < _TABULATED else x * math.log(x)


@inlined
def _bits(value: float) -> Any:
    """A float's bits as an integer, which is negative if the float is."""
    return np.float64(value).view(np.int64)


@inlined
def purity_of(search: Search, criterion: int, n_channels: int) -> float:
    """The sum of c², or for the entropy `criterion` of c log c, over `search.totals`.

    Only the first `n_channels` totals count.
    """
    purity = 0.0
    for channel in range(n_channels):
        total = search.totals[channel]
        purity += _x_log_x(search.x_log_x, total) if criterion == ENTROPY else total * total
    return purity


@inlined
def _poisson_gain(node: Node, left_amount: float, left_weight: int) -> float:
    """A cut's gain. No side may predict 0, under which any other count would be impossible."""
    right_amount, mean = node.amount - left_amount, node.amount / node.weight
    if min(left_amount, right_amount) <= _ROUNDING * node.amount:
        return -math.inf
    left, right = left_amount / left_weight, right_amount / (node.weight - left_weight)
    return left_amount * math.log(left / mean) + right_amount * math.log(right / mean)


@inlined
def _scan(
    search: Search,
    node: Node,
    limits: CutLimits | None,
    scoring: int,
    start: int,
    stop: int,
    missing: int,
    best: float,
) -> tuple[float, int, int]:
    """Score every cut of the items from `start` to `stop`, by a criterion or by _TWO_CLASSES.

    Returns the best gain above `best`, the last item left of that cut (-1 if no cut is better),
    and the weight on its left.
    """
    items, totals, left, table = search.items, search.totals, search.left, search.x_log_x
    if scoring < SQUARED_ERROR:
        for channel in range(node.n_channels):
            left[channel] = 0
    weight = float(node.weight)
    amount = float(totals[1]) if scoring == _TWO_CLASSES else node.amount
    # A cut's gain is (score / divisor - offset) * factor. Dividing is slow, so the loop tests
    # score > to_beat * divisor, and divides only when a cut wins.
    offset, factor = 0.0, (2.0 if scoring == _TWO_CLASSES else 1.0) / weight
    if scoring == GINI:
        offset, factor = node.purity / weight, 1.0
    elif scoring == ENTROPY:
        offset, factor = node.purity - _x_log_x(table, node.weight), 1.0
    elif limits is not None and scoring == POISSON:
        factor = 1.0
    to_beat = best / factor + offset
    rows_before = search.rows_through[start - 1] if start else 0
    best_item, best_weight = -1, 0
    left_weight, left_in_second, left_squares, right_squares = 0, 0, 0, signed(node.purity)
    left_amount, entropies = 0.0, node.purity
    for at in range(start, stop - 1):
        item = items[unsigned(at)]
        item_weight, channel = item & LOW_HALF, unsigned((item >> 32) & 0x7FFF)
        left_weight += item_weight
        on_left = float(left_weight)
        on_right = weight - on_left
        divisor = on_left * on_right
        if scoring == GINI:
            before = left[channel]
            left[channel] = before + item_weight
            left_squares += item_weight * (2 * before + item_weight)
            right_squares -= item_weight * (2 * (totals[channel] - before) - item_weight)
            score = left_squares * on_right + right_squares * on_left
        elif scoring == ENTROPY:
            before, rest = left[channel], totals[channel] - left[channel]
            left[channel] = before + item_weight
            entropies += (_x_log_x(table, before + item_weight) - _x_log_x(table, before)) + (
                _x_log_x(table, rest - item_weight) - _x_log_x(table, rest)
            )
            sides = _x_log_x(table, left_weight) + _x_log_x(table, node.weight - left_weight)
            score, divisor = entropies - sides, 1.0
        elif limits is not None and scoring == POISSON:
            left_amount += search.amounts[unsigned(at)]
            score, divisor = _poisson_gain(node, left_amount, left_weight), 1.0
        else:
            if scoring == _TWO_CLASSES:
                left_in_second += item_weight * signed(channel)
                left_amount = float(left_in_second)
            else:
                left_amount += search.amounts[unsigned(at)]
            score = (left_amount * weight - amount * on_left) ** 2
        # This is `score > to_beat * divisor and rise > 0`: the AND of two numbers is negative only
        # if both are. A branch of its own for `rise` would often be mispredicted.
        rise = (items[unsigned(at + 1)] >> BIN_SHIFT) - (item >> BIN_SHIFT)
        if _bits(to_beat * divisor - score) & -rise < 0:
            if limits is not None:
                if scoring == ENTROPY:
                    amount, left_amount = float(totals[1]), float(left[1])
                means = left_amount / on_left, (amount - left_amount) / on_right
                parts_missing = items[at + 1] >> BIN_SHIFT == missing
                in_order = parts_missing or keeps_order(limits, means[0], means[1])
                if not in_order or min(on_left, on_right) < limits.min_weight:
                    continue
            n_left = search.rows_through[unsigned(at)] - rows_before
            if min(n_left, node.n_rows - n_left) >= node.min_leaf:
                to_beat, best_item, best_weight = score / divisor, at, left_weight
    return (to_beat - offset) * factor, best_item, best_weight


@inlined
def _count_present(items: Array, n_items: int, missing: int) -> int:
    """How many of the first `n_items` sorted `items` come before those of the bin `missing`."""
    while n_items and items[n_items - 1] >> BIN_SHIFT == missing:
        n_items -= 1
    return n_items


@inlined
def best_cut(
    search: Search, node: Node, limits: CutLimits | None, n_items: int, missing: int, best: float
) -> tuple[float, int, int, int]:
    """The best cut of a node's items, if it beats the best so far.

    Args:
        search: Holds the items, and the node's totals.
        node: The node that they belong to.
        limits: What else a cut must meet. The Poisson criterion needs some, if only idle ones.
        n_items: How many there are.
        missing: The bin of missing values.
        best: The gain to beat.

    Returns:
        The cut's gain, the occupied bins on its left and right (-1 if no cut is better), and
        whether missing values go left. Where the node has none, they go with the heavier side.
    """
    items = search.items
    n_present = _count_present(items, n_items, missing)
    below, above, missing_left = -1, -1, 0
    for second_pass in range(2 if n_present < n_items else 1):
        # The second pass starts at the missing items, with a copy of the others behind them.
        start = n_present * second_pass
        for at in range(start):
            items[n_items + at], search.amounts[n_items + at] = items[at], search.amounts[at]
            search.rows_through[n_items + at] = search.rows_through[at] + node.n_rows
        stop = start + n_items
        # Constant arguments let the compiler make a tight loop of each.
        if node.criterion == SQUARED_ERROR:
            found = _scan(search, node, limits, signed(SQUARED_ERROR), start, stop, missing, best)
        elif limits is not None and node.criterion == POISSON:
            found = _scan(search, node, limits, signed(POISSON), start, stop, missing, best)
        elif node.criterion == ENTROPY:
            found = _scan(search, node, limits, signed(ENTROPY), start, stop, missing, best)
        elif node.n_channels == 2:
            found = _scan(search, node, limits, signed(_TWO_CLASSES), start, stop, missing, best)
        else:
            found = _scan(search, node, limits, signed(GINI), start, stop, missing, best)
        gain, at, left_weight = found
        if at >= 0:
            best, below, above = gain, items[at] >> BIN_SHIFT, items[at + 1] >> BIN_SHIFT
            missing_left = second_pass if n_present < n_items else 2 * left_weight > node.weight
    return best, below, above, missing_left


@inlined
def midway(below: int, above: int, coin: int) -> int:
    """The last bin that goes left, halfway between the occupied bins `below` and `above`.

    Exact trees cut halfway between two values, and binned ones lose accuracy unless they do the
    like. `coin`, 0 or 1, settles which side gets an odd bin.
    """
    return LAST_BIN if above == MISSING else (below + above - 1 + coin) // 2
