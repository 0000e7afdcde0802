"""The split search: the best cut of one lane in one node. Local and joint growth both use it.

The search reads items sorted by bin. An item is a row, or a cell of a histogram, packed into 64
bits: bin, channel (a class, numbered within the node) and weight. A mass packs a weight and a count
of distinct rows, so that one addition sums both.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined, signed, unsigned

LANE_SIZE = 256
MISSING = 255
LAST_BIN = 254  # cutting after it separates the missing from the rest
BIN_SHIFT = 48
LOW_HALF = 2**32 - 1

GINI, ENTROPY, SQUARED_ERROR = range(3)
CRITERIA = {"gini": GINI, "entropy": ENTROPY, "log_loss": ENTROPY, "squared_error": SQUARED_ERROR}
_TWO_CLASSES = 3  # Gini on two classes is squared error on 0 and 1, which needs no class table
_TABULATED = 2**16


class Search(NamedTuple):
    """One thread's memory for the search."""

    items: Array
    amounts: Array  # regression: each item's weighted target
    rows_through: Array  # distinct rows in the items up to and including this one
    totals: Array  # the node's weight in each channel
    left: Array
    x_log_x: Array


@functools.cache
def _x_log_x_table() -> Array:
    counts = np.arange(_TABULATED, dtype=np.float64)
    return counts * np.log(np.maximum(counts, 1))


def new_search(most_items: int, n_channels: int) -> Search:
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
    min_leaf: int
    n_channels: int
    n_rows: int
    weight: int
    amount: float  # regression: the weighted sum of targets
    purity: float  # from purity_of


@inlined
def goes_right(code: int, last_left: int, missing_left: int) -> int:
    return (code > last_left) & ((code != MISSING) | (missing_left == 0))


@inlined
def split_code(lane: int, last_left: int, missing_left: int) -> int:
    """A split as Trees.nodes holds it, with every edge of the bins as a cut."""
    return 1 + 2 * (lane * LANE_SIZE + last_left) + missing_left


@inlined
def _x_log_x(table: Array, x: int) -> float:
    return float(table[unsigned(x)]) if x < _TABULATED else x * math.log(x)


@inlined
def _bits(value: float) -> Any:
    return np.float64(value).view(np.int64)


@inlined
def purity_of(search: Search, criterion: int, n_channels: int) -> float:
    purity = 0.0
    for channel in range(n_channels):
        total = search.totals[channel]
        purity += _x_log_x(search.x_log_x, total) if criterion == ENTROPY else total * total
    return purity


@inlined
def _scan(
    search: Search, node: Node, scoring: int, start: int, stop: int, best: float
) -> tuple[float, int, int]:
    """The best gain above `best`, the last item left of that cut or -1, and the weight there."""
    items, totals, left, table = search.items, search.totals, search.left, search.x_log_x
    if scoring < SQUARED_ERROR:
        for channel in range(node.n_channels):
            left[channel] = 0
    weight = float(node.weight)
    amount = float(totals[1]) if scoring == _TWO_CLASSES else node.amount
    # A gain is (score - offset) * factor, and the loop compares scores without dividing.
    offset, factor = 0.0, (2.0 if scoring == _TWO_CLASSES else 1.0) / weight
    if scoring == GINI:
        offset, factor = node.purity / weight, 1.0
    elif scoring == ENTROPY:
        offset, factor = node.purity - _x_log_x(table, node.weight), 1.0
    to_beat = best / factor + offset
    rows_before = search.rows_through[start - 1] if start else 0
    best_item, best_weight = -1, 0
    left_weight, left_second, left_squares, right_squares = 0, 0, 0, signed(node.purity)
    left_amount, entropies = 0.0, node.purity
    for at in range(start, stop - 1):
        item = items[unsigned(at)]
        step, channel = item & LOW_HALF, unsigned((item >> 32) & 0xFFFF)
        left_weight += step
        on_left = float(left_weight)
        on_right = weight - on_left
        divisor = on_left * on_right
        if scoring == GINI:
            before = left[channel]
            left[channel] = before + step
            left_squares += step * (2 * before + step)
            right_squares -= step * (2 * (totals[channel] - before) - step)
            score = left_squares * on_right + right_squares * on_left
        elif scoring == ENTROPY:
            before, rest = left[channel], totals[channel] - left[channel]
            left[channel] = before + step
            entropies += (_x_log_x(table, before + step) - _x_log_x(table, before)) + (
                _x_log_x(table, rest - step) - _x_log_x(table, rest)
            )
            sides = _x_log_x(table, left_weight) + _x_log_x(table, node.weight - left_weight)
            score, divisor = entropies - sides, 1.0
        else:
            if scoring == _TWO_CLASSES:
                left_second += step * signed(channel)
                left_amount = float(left_second)
            else:
                left_amount += search.amounts[unsigned(at)]
            score = (left_amount * weight - amount * on_left) ** 2
        # A cut must beat the best, and a higher bin must follow. Both tests are in one sign bit,
        # because a branch on the second alone would mispredict.
        rise = (items[unsigned(at + 1)] >> BIN_SHIFT) - (item >> BIN_SHIFT)
        if _bits(to_beat * divisor - score) & -rise < 0:
            n_left = search.rows_through[at] - rows_before
            if min(n_left, node.n_rows - n_left) >= node.min_leaf:
                to_beat, best_item, best_weight = score / divisor, at, left_weight
    return (to_beat - offset) * factor, best_item, best_weight


@inlined
def count_present(items: Array, n_items: int) -> int:
    """How many items come before the missing ones."""
    while n_items and items[n_items - 1] >> BIN_SHIFT == MISSING:
        n_items -= 1
    return n_items


@inlined
def best_cut(search: Search, node: Node, n_items: int, best: float) -> tuple[float, int, int, int]:
    """The best cut of the items if it gains more than `best`.

    Returns its gain, the occupied bins on its left and right (-1 if no cut is better), and whether
    missing values go left. Where the node has none, they go with the heavier side.
    """
    items = search.items
    n_present = count_present(items, n_items)
    below, above, missing_left = -1, -1, 0
    for second_pass in range(2 if n_present < n_items else 1):
        start = n_present * second_pass
        for at in range(start):
            items[n_items + at], search.amounts[n_items + at] = items[at], search.amounts[at]
            search.rows_through[n_items + at] = search.rows_through[at] + node.n_rows
        stop = start + n_items
        # Constant arguments let the compiler make a tight loop of each.
        if node.criterion == SQUARED_ERROR:
            gain, at, left_weight = _scan(search, node, signed(SQUARED_ERROR), start, stop, best)
        elif node.criterion == ENTROPY:
            gain, at, left_weight = _scan(search, node, signed(ENTROPY), start, stop, best)
        elif node.n_channels == 2:
            gain, at, left_weight = _scan(search, node, signed(_TWO_CLASSES), start, stop, best)
        else:
            gain, at, left_weight = _scan(search, node, signed(GINI), start, stop, best)
        if at >= 0:
            best, below, above = gain, items[at] >> BIN_SHIFT, items[at + 1] >> BIN_SHIFT
            missing_left = second_pass if n_present < n_items else 2 * left_weight > node.weight
    return best, below, above, missing_left


@inlined
def midway(below: int, above: int, coin: int) -> int:
    """The last bin that goes left, halfway through the empty bins between two occupied ones."""
    return LAST_BIN if above == MISSING else (below + above - 1 + coin) // 2


@inlined
def add_cell(search: Search, n_items: int, n_rows: int, code: int, channel: int, mass: int) -> int:
    """Append a histogram's cell as an item unless it is empty; n_rows counts it already."""
    search.items[unsigned(n_items)] = code << BIN_SHIFT | channel << 32 | mass >> 32
    search.rows_through[unsigned(n_items)] = n_rows
    return n_items + (mass != 0)
