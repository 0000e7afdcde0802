"""The coordinator's kernels for joint growth: which histograms to ask for, and what they decide."""

import math
from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined, kernel, random_below, signed, unsigned
from drf_flower.forest.grower import Rules
from drf_flower.forest.splitter import (
    BIN_SHIFT,
    LAST_BIN,
    MISSING,
    SQUARED_ERROR,
    Node,
    Search,
    add_cell,
    best_cut,
    count_present,
    goes_right,
    midway,
    purity_of,
    split_code,
)

LOW, HIGH, MAY_MISS = range(3)
_RETRY_FACTOR = 4  # a node that found no cut asks for this many times the features and bins


class Level(NamedTuple):
    """The open nodes. `decide` corrects their counts, sums and reach in place."""

    ids: Array
    keys: Array  # seeds that follow from a node's path, whatever else is open
    depths: Array
    attempts: Array
    n_rows: Array
    amounts: Array  # regression: the sum of targets
    class_start: Array
    classes: Array
    counts: Array  # beside `classes`
    reach: Array  # nodes × lanes × (LOW, HIGH, MAY_MISS): the codes that its rows can have


class Decisions(NamedTuple):
    splits: Array  # a split code, or 0
    retry: Array
    gains: Array
    gap: Array  # nodes × 2: the highest code on the left, and the lowest on the right
    left_amounts: Array
    left_counts: Array  # beside Level.classes

    @classmethod
    def blank(cls, level: Level) -> "Decisions":
        n_nodes = len(level.ids)
        return cls(
            np.zeros(n_nodes, np.int32),
            np.zeros(n_nodes, bool),
            np.zeros(n_nodes),
            np.zeros((n_nodes, 2), np.uint8),
            np.zeros(n_nodes, np.int64),
            np.zeros(len(level.classes), np.int64),
        )


@inlined
def _can_vary(reach: Array) -> bool:
    return bool(reach[HIGH] + reach[MAY_MISS] > reach[LOW] and reach[HIGH] >= reach[LOW])


@kernel
def choose_candidates(
    level: Level,
    first_node: int,
    rules: Rules,
    lane_start: Array,
    features: Array,
    picks: Array,
    byte_budget: int,
    wanted: tuple[Array, ...],
    retry: Array,
) -> tuple[int, int]:
    """Fill `wanted` for as many nodes as fit. Returns their number and that of the candidates.

    `retry` says whether a node that finds no cut has anything left to try.
    """
    widths, n_candidates, lanes, origins, strides, slots = wanted
    n_features, n_wanted, n_bytes = len(features), 0, 0
    for node in range(first_node, len(level.ids)):
        if n_bytes > byte_budget or n_wanted + lane_start[-1] > len(lanes):
            return node - first_node, n_wanted
        n_rows, attempt, reach = level.n_rows[node], level.attempts[node], level.reach[node]
        seed = random_below(level.keys[node], attempt, 2**53)
        effort = _RETRY_FACTOR ** min(attempt, 8)
        # Few rows have few ways to be split, so they need few features and few cuts.
        most_features = min(rules.max_features, 2 ** min(n_rows, 20) - 1) * effort
        most_bins = max(4, int(3 * math.sqrt(n_rows))) * effort
        before, n_drawn, n_varying, n_slots, coarse = n_wanted, 0, 0, 0, False
        while n_drawn < n_features and n_varying < most_features:
            if n_varying and not attempt and n_drawn >= rules.max_features:
                break
            pick = picks[n_drawn] = n_drawn + random_below(seed, n_drawn, n_features - n_drawn)
            features[n_drawn], features[pick] = features[pick], features[n_drawn]
            feature, varies = features[n_drawn], False
            n_drawn += 1
            for lane in range(lane_start[feature], lane_start[feature + 1]):
                # A root asks even when nothing can vary, to learn its own counts.
                if _can_vary(reach[lane]) or (not level.depths[node] and n_wanted == before):
                    low, high = signed(reach[lane, LOW]), signed(reach[lane, HIGH])
                    stride = max(high - low, 0) // most_bins + 1
                    origin = low - random_below(seed, n_features + n_drawn, stride)
                    lanes[n_wanted], origins[n_wanted], strides[n_wanted] = lane, origin, stride
                    slots[n_wanted] = max(high - origin, 0) // stride + 1 + reach[lane, MAY_MISS]
                    n_slots += slots[n_wanted]
                    n_wanted += 1
                    varies, coarse = True, coarse or stride > 1
            n_varying += varies
        for at in range(n_drawn - 1, -1, -1):
            features[at], features[picks[at]] = features[picks[at]], features[at]
        retry[node] = n_wanted > before and (coarse or n_drawn < n_features)
        width = (n_rows >= 2**8) + (n_rows >= 2**16)
        widths[node - first_node], n_candidates[node - first_node] = width, n_wanted - before
        cell_bytes = (4 << min(width, 1)) * (rules.criterion == SQUARED_ERROR) + (1 << width)
        n_bytes += n_slots * (level.class_start[node + 1] - level.class_start[node]) * cell_bytes
    return len(level.ids) - first_node, n_wanted


@inlined
def _count(counts: tuple[Array, ...], width: int, cell: int) -> int:
    at = unsigned(cell)
    return int(
        signed(counts[0][at] if width == 0 else counts[1][at] if width == 1 else counts[2][at])
    )


@inlined
def _sum(sums: tuple[Array, ...], width: int, cell: int) -> int:
    if width == 0:
        return int(signed(np.int32(signed(sums[0][cell]))))
    return int(signed(sums[1][cell] if width == 1 else sums[2][cell]))


class _Histogram(NamedTuple):
    """Where one candidate's cells are, and which codes its slots stand for."""

    width: int
    first_cell: int
    n_channels: int
    n_slots: int
    n_bins: int  # a further slot holds the missing values
    origin: int
    stride: int


@inlined
def _read_items(
    own: _Histogram,
    counts: tuple[Array, ...],
    sums: tuple[Array, ...],
    regression: bool,
    centre: int,
    search: Search,
) -> tuple[int, int, int]:
    """Fill the search and its totals. Returns the number of items and of rows, and their sum."""
    n_items, n_rows, amount = 0, 0, 0
    for channel in range(own.n_channels):
        search.totals[channel] = 0
    for slot in range(own.n_slots):
        code = slot if slot < own.n_bins else MISSING
        for channel in range(own.n_channels):
            count = _count(counts, own.width, own.first_cell + slot * own.n_channels + channel)
            search.totals[channel] += count
            n_rows += count
            if regression:
                total = _sum(sums, own.width, own.first_cell + slot)
                search.amounts[unsigned(n_items)] = total - count * centre
                amount += total
            n_items = add_cell(search, n_items, n_rows, code, channel, count << 32)
    return n_items, n_rows, amount


@inlined
def _narrow(reach: Array, own: _Histogram, items: Array, n_items: int) -> None:
    """Shrink a lane's reach to the slots that hold rows."""
    n_present = count_present(items, n_items)
    reach[MAY_MISS] = n_present < n_items
    if n_present:
        lowest, highest = items[0] >> BIN_SHIFT, items[n_present - 1] >> BIN_SHIFT
        reach[LOW] = max(reach[LOW], own.origin + lowest * own.stride)
        reach[HIGH] = min(reach[HIGH], own.origin + (highest + 1) * own.stride - 1)
    else:
        reach[LOW], reach[HIGH] = 1, 0


@inlined
def _record_split(
    level: Level,
    node: int,
    lane: int,
    own: _Histogram,
    cut: tuple[int, int, int],
    counts: tuple[Array, ...],
    sums: tuple[Array, ...],
    regression: bool,
    made: Decisions,
) -> None:
    below, above, missing_left = cut
    for slot in range(own.n_slots):
        if not goes_right(slot if slot < own.n_bins else MISSING, below, missing_left):
            for channel in range(own.n_channels):
                count = _count(counts, own.width, own.first_cell + slot * own.n_channels + channel)
                made.left_counts[level.class_start[node] + channel] += count
            if regression:
                made.left_amounts[node] += _sum(sums, own.width, own.first_cell + slot)
    highest = min(own.origin + (below + 1) * own.stride - 1, LAST_BIN)
    lowest = MISSING if above == MISSING else own.origin + above * own.stride
    made.splits[node] = split_code(
        lane, midway(highest, lowest, level.keys[node] & 1), missing_left
    )
    made.gap[node, 0], made.gap[node, 1] = highest, lowest


@kernel
def decide(
    level: Level,
    first_node: int,
    rules: Rules,
    wanted: tuple[Array, ...],
    counts: tuple[Array, ...],
    sums: tuple[Array, ...],
    search: Search,
    next_cell: Array,
    made: Decisions,
) -> bool:
    """Find each node's best cut. Returns False if the sums contradict each other."""
    widths, n_classes, n_candidates, _, lanes, origins, strides, slots = wanted
    regression, candidate = rules.criterion == SQUARED_ERROR, 0
    for index in range(len(widths)):
        node, width, size = first_node + index, signed(widths[index]), signed(n_classes[index])
        totals = level.counts[level.class_start[node] :]
        best, lane, cut, chosen = -1.0, -1, (0, 0, 0), _Histogram(0, 0, 0, 0, 0, 0, 0)
        for at in range(candidate, candidate + n_candidates[index]):
            reach, n_slots = level.reach[node, lanes[at]], signed(slots[at])
            codes = n_slots - reach[MAY_MISS], signed(origins[at]), signed(strides[at])
            own = _Histogram(width, next_cell[width], size, n_slots, *codes)
            next_cell[width] += n_slots * size
            centre = level.amounts[node] // max(level.n_rows[node], 1) if regression else 0
            n_items, n_rows, amount = _read_items(own, counts, sums, regression, centre, search)
            # A root's counts are only a bound until its first histogram arrives.
            if level.depths[node] == 0 and at == candidate and n_rows <= level.n_rows[node]:
                level.n_rows[node], level.amounts[node] = n_rows, amount
                for channel in range(size):
                    totals[channel] = search.totals[channel]
            for channel in range(size):
                if totals[channel] != search.totals[channel] or n_rows != level.n_rows[node]:
                    return False
            _narrow(reach, own, search.items, n_items)
            if _can_vary(reach):
                centred, purity = (
                    float(amount - n_rows * centre),
                    purity_of(search, rules.criterion, size),
                )
                summary = Node(
                    rules.criterion, rules.min_leaf, size, n_rows, n_rows, centred, purity
                )
                gain, below, above, missing_left = best_cut(search, summary, n_items, best)
                if below >= 0:
                    best, lane, cut, chosen = gain, lanes[at], (below, above, missing_left), own
        candidate += n_candidates[index]
        n_held = 0
        for channel in range(size):
            n_held += totals[channel] > 0
        settled = best == 0 if regression else n_held < 2
        if settled or level.n_rows[node] < rules.min_split:
            made.retry[node] = False
        elif lane >= 0:
            _record_split(level, node, lane, chosen, cut, counts, sums, regression, made)
            made.gains[node], made.retry[node] = max(best, 0.0), False
    return True
