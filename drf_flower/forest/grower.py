"""The kernel that grows one tree, depth first, on binned rows."""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import (
    KEYS_AT_ONCE,
    Array,
    count_below,
    inlined,
    kernel,
    prefetch,
    random_below,
    signed,
    unsigned,
)
from drf_flower.forest.splitter import (
    BIN_SHIFT,
    ENTROPY,
    LANE_SIZE,
    LOW_HALF,
    MISSING,
    SQUARED_ERROR,
    Node,
    Search,
    add_cell,
    best_cut,
    goes_right,
    midway,
    purity_of,
    split_code,
)

_RANKED_ROWS = 64  # up to here, comparing all pairs beats a counting sort
_CELLS_PER_ROW = 3  # a histogram pays once it has no more cells than this for each row
_CACHED_BYTES = 2**20  # larger tables are worth prefetching
_PREFETCHED_ROWS = 4096
_LINES_AHEAD = 48


class Rules(NamedTuple):
    criterion: int
    max_depth: int
    max_features: int
    min_split: int
    min_leaf: int


class Data(NamedTuple):
    codes: Array
    lane_start: Array
    lane_bins: Array
    targets: Array  # empty for classification


class Work(NamedTuple):
    """One thread's memory. `tags` and `features` are set for each tree."""

    tags: Array  # by row: class << 32 | weight
    features: Array  # a permutation, with those known to be constant in the node first
    rows: Array  # the tree's rows, each node's together and ascending
    spare: Array
    entries: Array  # by position in the node: channel << 32 | weight
    amounts: Array  # by position in the node: weight × centred target
    channel_of: Array  # by class, or -1
    class_of: Array  # by channel
    masses: Array  # a histogram, all zero between uses
    sums: Array  # the same, of amounts
    keys: Array
    stack: Array
    drafts: Array  # nodes as they were made: code, left child or first entry, entries
    draft_columns: Array
    draft_values: Array


class FinishedTree(NamedTuple):
    """The finished tree in the layout of Trees."""

    nodes: Array
    leaf_sizes: Array
    leaf_columns: Array
    leaf_values: Array
    gains: Array  # by feature


def new_work(n_rows: int, n_features: int, width: int) -> tuple[Work, FinishedTree]:
    work = Work(
        tags=np.empty(n_rows, np.int64),
        features=np.empty(n_features, np.int64),
        rows=np.empty(n_rows + 1, np.uint32),
        spare=np.empty(n_rows + 1, np.uint32),
        entries=np.empty(n_rows, np.int64),
        amounts=np.empty(n_rows),
        channel_of=np.full(width, -1, np.int64),
        class_of=np.empty(width + 1, np.int64),
        masses=np.zeros(2 * LANE_SIZE * width + LANE_SIZE, np.int64),
        sums=np.zeros(2 * LANE_SIZE),
        keys=np.zeros(_RANKED_ROWS + KEYS_AT_ONCE, np.int16),
        stack=np.empty((n_rows + 1, 5), np.int32),
        drafts=np.empty((2 * n_rows, 3), np.int32),
        draft_columns=np.empty(n_rows, np.int32),
        draft_values=np.empty(n_rows),
    )
    nodes, sizes, columns = (np.empty(size * n_rows, np.int32) for size in (2, 1, 1))
    return work, FinishedTree(nodes, sizes, columns, np.empty(n_rows), np.empty(n_features))


@inlined
def _count_classes(work: Work, search: Search, rules: Rules, rows: Array) -> tuple[Node, float]:
    """Number the node's classes and total them. Also returns the gain of a perfect split."""
    n_channels, weight, totals = 0, 0, search.totals
    entries, channel_of = work.entries, work.channel_of
    if len(channel_of) == 2:  # the common case needs no tables
        second = 0
        for at in range(len(rows)):
            tag = entries[at] = work.tags[rows[at]]
            weight += tag & LOW_HALF
            second += tag & LOW_HALF & -(tag >> 32)
        totals[0], totals[1] = weight - second, second
        n_channels = 1 + (0 < second < weight)
        work.class_of[0], work.class_of[1] = second == weight, 1
    else:
        if len(rows) > 2 * len(channel_of):
            # Four sums a class, so that a run of one class does not wait on one cell.
            for at in range(len(rows)):
                tag = entries[at] = work.tags[rows[at]]
                work.masses[unsigned(4 * (tag >> 32) + (at & 3))] += tag & LOW_HALF
            for label in range(len(channel_of)):
                total = 0
                for copy in range(4):
                    total += work.masses[4 * label + copy]
                    work.masses[4 * label + copy] = 0
                channel_of[label] = n_channels if total else -1
                work.class_of[unsigned(n_channels)], totals[unsigned(n_channels)] = label, total
                n_channels += total > 0
            for at in range(len(rows) if 1 < n_channels < len(channel_of) else 0):
                tag = entries[at]
                entries[at] = channel_of[unsigned(tag >> 32)] << 32 | tag & LOW_HALF
        else:
            for at in range(len(rows)):
                tag = work.tags[rows[at]]
                label = unsigned(tag >> 32)
                channel = channel_of[label]
                if channel < 0:
                    channel = channel_of[label] = n_channels
                    work.class_of[unsigned(channel)], totals[unsigned(channel)] = label, 0
                    n_channels += 1
                totals[unsigned(channel)] += tag & LOW_HALF
                entries[at] = channel << 32 | tag & LOW_HALF
        for channel in range(n_channels):
            channel_of[unsigned(work.class_of[channel])] = -1
            weight += totals[channel]
    purity = purity_of(search, rules.criterion, n_channels)
    impurity = weight - purity / weight
    if rules.criterion == ENTROPY:
        impurity = weight * np.log(weight) - purity if n_channels == 2 else np.inf
    node = Node(rules.criterion, rules.min_leaf, n_channels, len(rows), weight, 0.0, purity)
    return node, impurity if n_channels > 1 else 0.0


@inlined
def _sum_targets(data: Data, work: Work, rules: Rules, rows: Array) -> tuple[Node, float]:
    """The same for regression. Targets are centred on the node's first, to keep their precision."""
    centre = data.targets[rows[0]]
    weight, amount, squares = 0, 0.0, 0.0
    for at in range(len(rows)):
        step, target = work.tags[rows[at]], data.targets[rows[at]] - centre
        work.entries[at], work.amounts[at] = step, step * target
        weight += step
        amount += step * target
        squares += step * target * target
    node = Node(rules.criterion, rules.min_leaf, 1, len(rows), weight, amount, 0.0)
    return node, squares - amount * amount / weight


@inlined
def _items_by_histogram(
    work: Work, search: Search, node: Node, lane: Array, n_bins: int, rows: Array
) -> int:
    masses, sums, width = work.masses, work.sums, node.n_channels
    regression = node.criterion == SQUARED_ERROR
    # Odd rows go to a second copy, so that a run of equal values does not wait on one cell.
    if regression:
        for at in range(len(rows)):
            cell = unsigned(2 * lane[rows[at]] + (at & 1))
            masses[cell] += work.entries[at] << 32 | 1
            sums[cell] += work.amounts[at]
    else:
        for at in range(len(rows)):
            entry = work.entries[at]
            cell = unsigned(2 * (lane[rows[at]] * width + (entry >> 32)) + (at & 1))
            masses[cell] += entry << 32 | 1
    n_items, n_rows, code = 0, 0, 0
    while n_rows < len(rows):
        for channel in range(width):
            even = unsigned(2 * (code * width + channel))
            odd = even + unsigned(1)
            mass = masses[even] + masses[odd]
            masses[even] = masses[odd] = 0
            n_rows += mass & LOW_HALF
            if regression:
                search.amounts[unsigned(n_items)] = sums[even] + sums[odd]
                sums[even] = sums[odd] = 0.0
            n_items = add_cell(search, n_items, n_rows, code, channel, mass)
        code = code + 1 if code + 1 < n_bins else MISSING
    return n_items


@inlined
def _put_row(work: Work, search: Search, node: Node, at: int, code: int, rank: int) -> None:
    search.items[unsigned(rank)] = code << BIN_SHIFT | work.entries[at]
    search.rows_through[at] = at + 1
    if node.criterion == SQUARED_ERROR:
        search.amounts[unsigned(rank)] = work.amounts[at]


@inlined
def _items_by_rank(work: Work, search: Search, node: Node, lane: Array, rows: Array) -> int:
    """Sort a few rows without a branch: a row's place is the number of smaller keys."""
    keys, n_rows = work.keys, len(rows)
    first, differences = lane[rows[0]], 0
    for at in range(KEYS_AT_ONCE):
        keys[unsigned(n_rows + at)] = 2**15 - 1
    for at in range(n_rows):
        code = lane[rows[at]]
        keys[at] = code * _RANKED_ROWS + at
        differences |= code ^ first
    if not differences:
        return 0
    for at in range(n_rows):
        rank = count_below(keys, 0, keys[at])
        if n_rows > KEYS_AT_ONCE:
            rank += count_below(keys, KEYS_AT_ONCE, keys[at])
        _put_row(work, search, node, at, signed(unsigned(keys[at]) // unsigned(_RANKED_ROWS)), rank)
    return n_rows


@inlined
def _items_by_counting(
    work: Work, search: Search, node: Node, lane: Array, n_bins: int, rows: Array
) -> int:
    places, codes = work.masses, work.spare
    for at in range(len(rows)):
        codes[at] = code = lane[rows[at]]
        places[code] += 1
    place = 0
    for code in range(n_bins):
        places[code], place = place, place + places[code]
    places[MISSING] = place
    for at in range(len(rows)):
        _put_row(work, search, node, at, signed(codes[at]), places[codes[at]])
        places[codes[at]] += 1
    for code in range(LANE_SIZE):
        places[code] = 0
    return len(rows)


@inlined
def _sorted_items(
    work: Work, search: Search, node: Node, lane: Array, n_bins: int, rows: Array
) -> int:
    """Fill the search with the node's items in one lane. Returns 0 if the lane is constant."""
    if n_bins * node.n_channels <= _CELLS_PER_ROW * len(rows) and len(rows) > 8:
        n_items = _items_by_histogram(work, search, node, lane, n_bins, rows)
    elif len(rows) <= _RANKED_ROWS:
        return _items_by_rank(work, search, node, lane, rows)
    else:
        n_items = _items_by_counting(work, search, node, lane, n_bins, rows)
    return n_items if (search.items[0] ^ search.items[n_items - 1]) >> BIN_SHIFT else 0


@inlined
def _find_split(
    data: Data,
    work: Work,
    search: Search,
    rules: Rules,
    node: Node,
    impurity: float,
    rows: Array,
    n_constant: int,
    seed: int,
) -> tuple[float, int, int, int, int, int]:
    """The best split's gain, feature, lane (or -1), last left bin and side for missing values.

    As in scikit-learn, constant features count towards max_features, but the draw goes on until
    one varies. The last result is the new number of features known to be constant.
    """
    features, n_features = work.features, len(work.features)
    drawn, constants_left = n_constant, n_constant
    for draw in range(rules.max_features):
        pick = random_below(seed, draw + 1, n_features - draw) - constants_left
        if pick < 0:
            constants_left -= 1
        else:
            features[drawn], features[drawn + pick] = features[drawn + pick], features[drawn]
            drawn += 1
    best, best_feature, best_lane, best_below, best_above, best_side = -1.0, 0, -1, 0, 0, 0
    at = fetched = n_constant
    prefetching = data.codes.size > _CACHED_BYTES and len(rows) <= _PREFETCHED_ROWS
    while at < drawn or at == n_constant < n_features:
        if at == drawn:
            pick = at + random_below(seed, n_features + at + 1, n_features - at)
            features[at], features[pick] = features[pick], features[at]
            drawn += 1
        while prefetching and fetched < drawn and (fetched - at - 1) * len(rows) < _LINES_AHEAD:
            lane = data.codes[data.lane_start[features[fetched]]]
            for row in rows:
                prefetch(lane, row)
            fetched += 1
        feature, varies = features[at], False
        for index in range(data.lane_start[feature], data.lane_start[feature + 1]):
            lane, n_bins = data.codes[index], data.lane_bins[index]
            n_items = _sorted_items(work, search, node, lane, n_bins, rows)
            if n_items:
                varies = True
                gain, below, above, side = best_cut(search, node, n_items, best)
                if below >= 0:
                    best, best_feature, best_lane = gain, feature, index
                    best_below, best_above, best_side = below, above, side
        if not varies:
            features[at], features[n_constant] = features[n_constant], feature
            n_constant += 1
        if best >= impurity * (1 - 1e-12):
            break
        at += 1
    last_left = midway(best_below, best_above, seed & 1)
    return best, best_feature, best_lane, last_left, best_side, n_constant


@inlined
def partition(lane: Array, rows: Array, spare: Array, last_left: int, missing_left: int) -> int:
    n_left, n_right = 0, 0
    for at in range(len(rows)):
        row = rows[at]
        right = goes_right(lane[row], last_left, missing_left)
        rows[unsigned(n_left)] = spare[unsigned(n_right)] = row
        n_right += right
        n_left += 1 - right
    for at in range(n_right):
        rows[unsigned(n_left + at)] = spare[at]
    return n_left


@inlined
def _draft_leaf(data: Data, work: Work, search: Search, node: Node, row: int, first: int) -> int:
    """Write a leaf's mean, or its shares in class order, from entry `first` on."""
    columns, values = work.draft_columns, work.draft_values
    if node.criterion == SQUARED_ERROR:
        columns[first], values[first] = 0, data.targets[row] + node.amount / node.weight
        return 1
    for channel in range(node.n_channels):
        at, label = first + channel, work.class_of[channel]
        while at > first and columns[at - 1] > label:
            columns[at], values[at] = columns[at - 1], values[at - 1]
            at -= 1
        columns[at], values[at] = label, np.float32(search.totals[channel] / node.weight)
    return node.n_channels


@inlined
def _breadth_first(work: Work, grown: FinishedTree, n_nodes: int) -> tuple[int, int, int]:
    nodes = grown.nodes  # holds the queue of drafts ahead of the finished nodes
    nodes[0], queued, n_leaves, n_entries = 0, 1, 0, 0
    for at in range(n_nodes):
        draft = work.drafts[nodes[at]]
        nodes[at] = draft[0]
        if draft[0] > 0:
            nodes[queued], nodes[queued + 1] = draft[1], draft[1] + 1
            queued += 2
        elif draft[0] == 0:
            grown.leaf_sizes[n_leaves] = draft[2]
            n_leaves += 1
            for entry in range(draft[1], draft[1] + draft[2]):
                grown.leaf_columns[n_entries] = work.draft_columns[entry]
                grown.leaf_values[n_entries] = work.draft_values[entry]
                n_entries += 1
    return n_nodes, n_leaves, n_entries


@inlined
def _push(stack: Array, top: int, entry: tuple[int, int, int, int, int]) -> int:
    for field in range(5):
        stack[top, field] = entry[field]
    return top + 1


@kernel
def grow_tree(
    data: Data, rules: Rules, seed: int, work: Work, search: Search, grown: FinishedTree
) -> tuple[int, int, int]:
    """Grow on the rows that `work.tags` weights. Returns the counts of nodes, leaves, entries."""
    n_rows = 0
    for row in range(len(work.tags)):
        work.rows[unsigned(n_rows)] = row
        n_rows += work.tags[row] & LOW_HALF > 0
    for feature in range(len(grown.gains)):
        grown.gains[feature] = 0.0
    stack, regression = work.stack, rules.criterion == SQUARED_ERROR
    n_nodes, n_entries = 1, 0
    top = _push(stack, signed(0), (0, 0, n_rows, 0, 0))
    while top:
        top -= 1
        at, start, stop = signed(stack[top, 0]), signed(stack[top, 1]), signed(stack[top, 2])
        depth, n_constant = signed(stack[top, 3]), signed(stack[top, 4])
        rows, draft = work.rows[start:stop], work.drafts[at]
        if regression:
            node, impurity = _sum_targets(data, work, rules, rows)
        else:
            node, impurity = _count_classes(work, search, rules, rows)
        if impurity > 0 and depth < rules.max_depth and len(rows) >= rules.min_split:
            node_seed = random_below(seed, at, 2**53)
            gain, feature, lane, last_left, side, n_constant = _find_split(
                data, work, search, rules, node, impurity, rows, n_constant, node_seed
            )
            if lane >= 0:
                middle = start + partition(data.codes[lane], rows, work.spare, last_left, side)
                grown.gains[feature] += max(gain, 0.0)
                draft[0], draft[1] = split_code(lane, last_left, side), n_nodes
                top = _push(stack, top, (n_nodes + 1, middle, stop, depth + 1, n_constant))
                top = _push(stack, top, (n_nodes, start, middle, depth + 1, n_constant))
                n_nodes += 2
                continue
        if node.n_channels == 1 and not regression:
            draft[0] = -1 - work.class_of[0]
        else:
            draft[0], draft[1] = 0, n_entries
            draft[2] = _draft_leaf(data, work, search, node, rows[0], n_entries)
            n_entries += draft[2]
    return _breadth_first(work, grown, n_nodes)
