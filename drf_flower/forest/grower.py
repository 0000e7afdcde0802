"""The grower: the kernel that grows trees, each depth first, on binned rows.

`Batch.rows` lists the rows of a tree's sample, and each node owns one stretch of that list.
A stack holds the nodes that wait. For each of them the grower

1. totals its classes or targets, and makes it a leaf if it is pure, too deep or too small;
2. draws features, and for each sorts the node's rows by bin into the splitter's items (items.py);
3. partitions its stretch by the best cut, and pushes the two halves as its children.

Classes are renumbered in each node to those present, as *channels*, so that deep nodes do not pay
for classes that they lack. splitter.py defines items, channels and amounts.

With a limit on its leaves, a tree grows best first. Step 3 then puts the split on the frontier in
place of pushing the children, and whenever the stack is empty, the frontier's best split is made.

Nodes are made with links to their children. A last pass puts them into the breadth-first order of
trees.py, which needs no links.
"""

import numpy as np

from drf_flower.compiled import (
    Array,
    inlined,
    inlined_early,
    kernel,
    prefetch,
    random_below,
    signed,
    unsigned,
)
from drf_flower.forest.constraints import Constraints, bound_children, clipped, cut_limits
from drf_flower.forest.frontier import add_split, take_best
from drf_flower.forest.items import prepare_histograms, sorted_items, sorted_wide_items
from drf_flower.forest.sparse_lanes import SparseLanes
from drf_flower.forest.splitter import (
    ENTROPY,
    LAST_BIN,
    LOW_HALF,
    MISSING,
    POISSON,
    SQUARED_ERROR,
    Node,
    Search,
    best_cut,
    goes_right,
    midway,
    purity_of,
    split_code,
)
from drf_flower.forest.wide_codes import WideCodes, cut_in_lane, wide_pays
from drf_flower.forest.workspace import (
    ENTRY,
    LEAF,
    NODE,
    RANKED_ROWS,
    TABLE_ROW,
    Batch,
    Rules,
    TrainingSet,
    Workspace,
)

# These constants affect only speed.
_CACHED_BYTES = 2**23  # stays in the shared cache; the codes of larger tables are worth prefetching
_PREFETCHED_ROWS = 4096  # a larger node's rows lie so close that the processor fetches ahead itself
_LINES_AHEAD = 48  # about as many loads as a core can have under way


@inlined
def _count_classes(
    space: Workspace, search: Search, rules: Rules, sample: Array, rows: Array
) -> tuple[Node, float]:
    """Number the node's classes as channels, and fill `node_sample` and `search.totals`.

    Also returns a bound that no split's gain can pass. It is 0 if the node is pure.
    """
    n_channels, weight, totals = 0, 0, search.totals
    node_sample, channel_of = space.node_sample, space.channel_of
    if len(channel_of) == 2:  # the common case needs no tables
        second = 0
        for at in range(len(rows)):
            packed = node_sample[at] = sample[rows[at]]
            weight += packed & LOW_HALF
            second += packed & LOW_HALF & -(packed >> 32)  # the weight, if the class is 1
        totals[0], totals[1] = weight - second, second
        n_channels = 1 + (0 < second < weight)
        space.class_of[0], space.class_of[1] = second == weight, 1
    else:
        if len(rows) > 2 * len(channel_of):
            # Rows take turns among four sums a class. With one, each addition in a run of the
            # same class would wait for the one before.
            for at in range(len(rows)):
                packed = node_sample[at] = sample[rows[at]]
                space.histogram[unsigned(4 * (packed >> 32) + (at & 3))] += packed & LOW_HALF
            for label in range(len(channel_of)):
                total = 0
                for copy in range(4):
                    total += space.histogram[4 * label + copy]
                    space.histogram[4 * label + copy] = 0
                channel_of[label] = n_channels if total else -1
                space.class_of[unsigned(n_channels)], totals[unsigned(n_channels)] = label, total
                n_channels += total > 0
            # Where every class is present, channels and classes are already the same.
            for at in range(len(rows) if 1 < n_channels < len(channel_of) else 0):
                packed = node_sample[at]
                node_sample[at] = channel_of[unsigned(packed >> 32)] << 32 | packed & LOW_HALF
        else:
            for at in range(len(rows)):
                packed = sample[rows[at]]
                label = unsigned(packed >> 32)
                channel = channel_of[label]
                if channel < 0:
                    channel = channel_of[label] = n_channels
                    space.class_of[unsigned(channel)], totals[unsigned(channel)] = label, 0
                    n_channels += 1
                totals[unsigned(channel)] += packed & LOW_HALF
                node_sample[at] = channel << 32 | packed & LOW_HALF
        for channel in range(n_channels):
            channel_of[unsigned(space.class_of[channel])] = -1
            weight += totals[channel]
    purity = purity_of(search, rules.criterion, n_channels)
    impurity = weight - purity / weight
    if rules.criterion == ENTROPY:
        impurity = weight * np.log(weight) - purity if n_channels == 2 else np.inf
    node = Node(rules.criterion, rules.min_leaf, n_channels, len(rows), weight, 0.0, 0.0, purity)
    return node, impurity if n_channels > 1 else 0.0


@inlined
def _sum_targets(
    data: TrainingSet, space: Workspace, rules: Rules, sample: Array, rows: Array
) -> tuple[Node, float]:
    """_count_classes for regression. Centring on the first target keeps the sums precise."""
    centre = data.targets[rows[0]]
    weight, amount, squares = 0, 0.0, 0.0
    for at in range(len(rows)):
        row_weight, target = sample[rows[at]], data.targets[rows[at]] - centre
        space.node_sample[at], space.amounts[at] = row_weight, row_weight * target
        weight += row_weight
        amount += row_weight * target
        squares += row_weight * target * target
    node = Node(rules.criterion, rules.min_leaf, 1, len(rows), weight, centre, amount, 0.0)
    return node, squares - amount * amount / weight


@inlined
def _sum_counts(
    data: TrainingSet, space: Workspace, rules: Rules, sample: Array, rows: Array
) -> tuple[Node, float]:
    """_sum_targets for the Poisson criterion, which changes if its targets are centred."""
    weight, amount, varies = 0, 0.0, False
    for at in range(len(rows)):
        row_weight, target = sample[rows[at]], data.targets[rows[at]]
        space.node_sample[at], space.amounts[at] = row_weight, row_weight * target
        weight += row_weight
        amount += row_weight * target
        varies |= target != data.targets[rows[0]]
    deviance = 0.0  # half of it, as scikit-learn counts
    for at in range(len(rows) if varies else 0):
        if space.amounts[at] > 0:
            deviance += space.amounts[at] * np.log(data.targets[rows[at]] * weight / amount)
    return Node(rules.criterion, rules.min_leaf, 1, len(rows), weight, 0.0, amount, 0.0), deviance


@inlined_early
def _find_split(
    data: TrainingSet,
    lists: SparseLanes | None,
    wide: WideCodes | None,
    space: Workspace,
    search: Search,
    rules: Rules,
    constraints: Constraints | None,
    node_index: int,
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
    features, n_features = space.features, len(space.features)
    drawn, constants_left = n_constant, n_constant
    # A partial shuffle puts the features to try at features[n_constant:drawn]. A draw that lands
    # on a known constant is used up without a search.
    for draw in range(rules.max_features):
        pick = random_below(seed, draw + 1, n_features - draw) - constants_left
        is_new = pick >= 0  # else feature 0 swaps with itself, which spares a branch
        here, there = unsigned(drawn * is_new), unsigned((drawn + pick) * is_new)
        features[here], features[there] = features[there], features[here]
        drawn, constants_left = drawn + is_new, constants_left - 1 + is_new
    best, best_feature, best_lane, best_side = -1.0, 0, -1, 0
    best_below = best_above = signed(0)
    at = fetched = n_constant
    prefetching = data.codes.size > _CACHED_BYTES and len(rows) <= _PREFETCHED_ROWS
    if lists is not None:
        prefetching &= len(rows) <= RANKED_ROWS  # larger nodes mostly read lists
        for place in range(len(rows)):
            lists.places[rows[place]] = place
    prepare_histograms(space, node)
    # `at == n_constant` means that every feature so far was constant, so one more is drawn.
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
        if constraints is None:
            limits = None
        else:
            limits = cut_limits(constraints, node_index, feature, node.centre)
        first_lane, stop_lane = data.lane_start[feature], data.lane_start[feature + 1]
        if wide is not None and wide_pays(wide, feature, node):
            codes, n_bins = wide.codes[wide.places[feature]], wide.n_bins[wide.places[feature]]
            n_items = sorted_wide_items(space, search, node, codes, n_bins, rows)
            stop_lane = first_lane  # so that no lane is searched below
            if n_items:
                varies = True
                gain, below, above, side = best_cut(search, node, limits, n_items, n_bins, best)
                if below >= 0:
                    index, best_below, best_above = cut_in_lane(below, above, n_bins)
                    best, best_feature = gain, feature
                    best_lane, best_side = first_lane + index, side
        for index in range(first_lane, stop_lane):
            n_items = sorted_items(data, lists, space, search, node, index, rows)
            if n_items:
                varies = True
                gain, below, above, side = best_cut(
                    search, node, limits, n_items, signed(MISSING), best
                )
                if below >= 0:
                    best, best_feature, best_lane = gain, feature, index
                    best_below, best_above, best_side = below, above, side
        if not varies:
            features[at], features[n_constant] = features[n_constant], feature
            n_constant += 1
        if best >= impurity * (1 - 1e-12):  # a perfect split, but for rounding
            break
        at += 1
    last_left = midway(best_below, best_above, seed & 1)
    return best, best_feature, best_lane, last_left, best_side, n_constant


@inlined
def partition(lane: Array, rows: Array, spare: Array, last_left: int, missing_left: int) -> int:
    """Reorder a node's rows so that its left child's come first. Returns how many those are.

    Args:
        lane: The bin of every row of the table.
        rows: The node's rows. Each side keeps its order.
        spare: Scratch for as many rows.
        last_left: The last bin that goes left.
        missing_left: 1 if missing values go left, or else 0.
    """
    n_right = 0
    for at in range(len(rows)):
        row = rows[at]
        right = goes_right(lane[row], last_left, missing_left)
        # Writing to both sides and advancing one spares a branch that cannot be predicted.
        rows[unsigned(at - n_right)] = spare[unsigned(n_right)] = row
        n_right += right
    n_left = len(rows) - n_right
    for at in range(n_right):
        rows[unsigned(n_left + at)] = spare[at]
    return n_left


@inlined
def _write_leaf(space: Workspace, search: Search, node: Node, first: int) -> int:
    """Write a leaf's mean, or its shares in class order, from entry `first` on.

    Returns the number of entries.
    """
    columns, values = space.leaf_columns, space.leaf_values
    if node.criterion >= SQUARED_ERROR:
        columns[first], values[first] = 0, node.centre + node.amount / node.weight
        return 1
    for channel in range(node.n_channels):
        at, label = first + channel, space.class_of[channel]
        while at > first and columns[at - 1] > label:
            columns[at], values[at] = columns[at - 1], values[at - 1]
            at -= 1
        columns[at], values[at] = label, np.float32(search.totals[channel] / node.weight)
    return node.n_channels


@inlined
def _mean_target(data: TrainingSet, sample: Array, rows: Array) -> float:
    """The mean target of `rows`, which for two classes is the share of the second."""
    weight, amount = 0, 0.0
    for row in rows:
        packed = sample[row]
        weight += packed & LOW_HALF
        amount += (packed & LOW_HALF) * (data.targets[row] if len(data.targets) else packed >> 32)
    return amount / weight


@inlined
def _clip_leaf(
    space: Workspace, search: Search, node: Node, bounds: Array, at: int, first: int
) -> None:
    """Move the leaf `at` within its `bounds`. Its entries, if it has any, start at `first`."""
    linked, columns, values = space.linked_nodes[at], space.leaf_columns, space.leaf_values
    if node.criterion >= SQUARED_ERROR:
        values[first] = clipped(bounds, at, values[first])
    else:
        share = search.totals[1] / node.weight  # with other than two classes, no bound is finite
        allowed = clipped(bounds, at, share)
        if allowed != share:
            linked[0], linked[1], linked[2] = 0, first, 2
            columns[first], values[first] = 0, np.float32(1 - allowed)
            columns[first + 1], values[first + 1] = 1, np.float32(allowed)


@inlined
def _breadth_first(space: Workspace, batch: Batch, tree: int, n_nodes: int) -> None:
    """Copy the linked nodes into `batch`, as its tree number `tree`."""
    starts, ends = batch.starts[tree], batch.starts[tree + 1]
    nodes = batch.nodes[starts[NODE] :]  # beyond `at`, it is the queue of linked nodes that wait
    nodes[0], queued, table_row, n_entries = 0, 1, starts[TABLE_ROW], starts[ENTRY]
    for at in range(n_nodes):
        index, leaf = unsigned(nodes[at]), unsigned(starts[LEAF] + at - queued // 2)
        linked = space.linked_nodes[index]
        # A split's entries are overwritten by the next leaf's, which spares a branch.
        batch.counts[leaf, 0] = space.node_counts[index, 0]
        batch.counts[leaf, 1] = space.node_counts[index, 1]
        batch.impurities[leaf] = space.node_impurities[index]
        nodes[at] = linked[0]
        if linked[0] > 0:
            nodes[queued], nodes[queued + 1] = linked[1], linked[1] + 1
            queued += 2
        elif linked[0] == 0:
            batch.leaf_sizes[table_row] = linked[2]
            table_row += 1
            for entry in range(linked[1], linked[1] + linked[2]):
                batch.leaf_columns[n_entries] = space.leaf_columns[entry]
                batch.leaf_values[n_entries] = space.leaf_values[entry]
                n_entries += 1
    ends[NODE], ends[LEAF] = starts[NODE] + n_nodes, starts[LEAF] + n_nodes // 2 + 1
    ends[TABLE_ROW], ends[ENTRY] = table_row, n_entries


@inlined
def _push(stack: Array, top: int, fields: tuple[int, int, int, int, int]) -> int:
    """Put a node's `fields` on the stack, and return the new top."""
    for field in range(5):
        stack[top, field] = fields[field]
    return top + 1


@inlined
def _make_best_split(
    space: Workspace,
    constraints: Constraints,
    rules: Rules,
    n_found: int,
    n_nodes: int,
    gains: Array,
) -> tuple[int, int]:
    """Push the children of the best of `n_found` splits on the empty stack, and add up its gain.

    In a tree that has all its leaves, the node itself is pushed again, as too deep to split.
    Returns the stack's top, and the tree's new number of nodes.
    """
    at = take_best(constraints.frontier, n_found)
    split, left = constraints.frontier.splits[at], signed(space.linked_nodes[at, 1])
    start, middle, stop = signed(split[1]), signed(split[2]), signed(split[3])
    depth = signed(split[4])
    if n_nodes // 2 + 1 >= constraints.max_leaves:
        return _push(space.stack, signed(0), (signed(at), start, stop, rules.max_depth, 0)), n_nodes
    gains[split[0]] += max(constraints.frontier.gains[at], 0.0)
    # Other branches have since reordered the features, so none is known to be constant.
    top = _push(space.stack, signed(0), (left + 1, middle, stop, depth + 1, 0))
    return _push(space.stack, top, (left, start, middle, depth + 1, 0)), n_nodes + 2


@inlined_early
def _grow_tree(
    data: TrainingSet,
    lists: SparseLanes | None,
    wide: WideCodes | None,
    rules: Rules,
    constraints: Constraints | None,
    seed: int,
    space: Workspace,
    search: Search,
    sample: Array,
    tree_rows: Array,
    gains: Array,
) -> int:
    """Grow one tree as linked nodes in `space`, and return their number."""
    n_rows = 0
    for row in range(len(sample)):
        tree_rows[unsigned(n_rows)] = row
        n_rows += sample[row] & LOW_HALF > 0
    for feature in range(len(gains)):
        space.features[feature], gains[feature] = data.feature_order[feature], 0.0
    stack, regression = space.stack, rules.criterion >= SQUARED_ERROR
    # Nodes are numbered when their parent's split is found, and counted when it is made.
    zero = signed(0)  # for a literal 0, numba would compile each function that takes it twice
    n_numbered, n_nodes, n_found, n_entries = zero + 1, zero + 1, zero, zero
    top = _push(stack, zero, (zero, zero, signed(n_rows), zero, zero))
    while top or n_found:
        if constraints is not None and not top:
            top, n_nodes = _make_best_split(space, constraints, rules, n_found, n_nodes, gains)
            n_found -= 1
        top -= 1
        at, start, stop = signed(stack[top, 0]), signed(stack[top, 1]), signed(stack[top, 2])
        depth, n_constant = signed(stack[top, 3]), signed(stack[top, 4])
        rows, linked = tree_rows[start:stop], space.linked_nodes[at]
        if constraints is not None and rules.criterion == POISSON:
            node, impurity = _sum_counts(data, space, rules, sample, rows)
        elif regression:
            node, impurity = _sum_targets(data, space, rules, sample, rows)
        else:
            node, impurity = _count_classes(space, search, rules, sample, rows)
        if impurity > 0 and depth < rules.max_depth and len(rows) >= rules.min_split:
            node_seed = random_below(seed, at, 2**53)
            gain, feature, lane, last_left, side, n_constant = _find_split(
                data,
                lists,
                wide,
                space,
                search,
                rules,
                constraints,
                at,
                node,
                impurity,
                rows,
                n_constant,
                node_seed,
            )
            if constraints is not None and gain < constraints.min_gain:
                lane = -1
            if lane >= 0:
                middle = start + partition(data.codes[lane], rows, space.spare, last_left, side)
                left, n_numbered = n_numbered, n_numbered + 2
                linked[0], linked[1] = split_code(lane, last_left, side), left
                if constraints is not None:
                    direction = constraints.directions[feature] * (last_left != LAST_BIN)
                    halfway = 0.0
                    if direction:
                        halfway += _mean_target(data, sample, tree_rows[start:middle]) / 2
                        halfway += _mean_target(data, sample, tree_rows[middle:stop]) / 2
                    bound_children(constraints.bounds, at, left, direction, halfway)
                    if constraints.max_leaves:
                        split = feature, start, middle, stop, depth
                        n_found = add_split(constraints.frontier, n_found, at, gain, split)
                        continue
                gains[feature] += max(gain, 0.0)
                top = _push(stack, top, (left + 1, middle, stop, depth + 1, n_constant))
                top = _push(stack, top, (left, start, middle, depth + 1, n_constant))
                n_nodes += 2
                continue
        space.node_counts[at, 0], space.node_counts[at, 1] = len(rows), node.weight
        space.node_impurities[at] = impurity
        if node.n_channels == 1 and not regression:
            linked[0], linked[2] = -1 - space.class_of[0], 0
        else:
            linked[0], linked[1] = 0, n_entries
            linked[2] = _write_leaf(space, search, node, n_entries)
        if constraints is not None:
            _clip_leaf(space, search, node, constraints.bounds, at, n_entries)
        n_entries += linked[2]
    return int(n_nodes)


@kernel
def grow_batch(
    data: TrainingSet,
    lists: SparseLanes | None,
    wide: WideCodes | None,
    rules: Rules,
    constraints: Constraints | None,
    seeds: Array,
    space: Workspace,
    search: Search,
    batch: Batch,
) -> None:
    """Grow a tree for each seed. On a small table, a call from Python costs as much as a tree.

    Args:
        data: The binned table.
        lists: Those of its sparse lanes, if it has any.
        wide: The wide codes of its features, if any have them.
        rules: When to stop, and how to score cuts.
        constraints: Any others. The Poisson criterion needs some, if only idle ones.
        seeds: By tree: of the features that each node draws.
        space: Memory from `new_workspace`.
        search: Memory from `new_search`.
        batch: Has each tree's sample, and takes the trees.
    """
    for tree in range(len(seeds)):
        sample, rows, gains = batch.samples[tree], batch.rows[tree], batch.gains[tree]
        n_nodes = _grow_tree(
            data, lists, wide, rules, constraints, seeds[tree], space, search, sample, rows, gains
        )
        _breadth_first(space, batch, tree, n_nodes)
