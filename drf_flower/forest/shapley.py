"""The kernel for exact interventional SHAP values.

Take a row to explain and a background row, and mix them feature by feature. A row *fails* a feature
on the path to a leaf if a split on that feature sends it another way. Some mix reaches the leaf
unless both rows fail the same feature. If the background row fails a features and the explained
row b others, then each of the a gains the leaf's value × (a - 1)! b! / (a + b)!, and each of the b
loses it × a! (b - 1)! / (a + b)!. These are the Shapley values of the leaf, and leaves add up.

Each tree is walked once, depth first, by a tile of explained rows and a batch of background rows:

- The path's distinct features are numbered as *slots*. Background rows are bits, and each slot
  knows those that fail it.
- Explained rows that have failed the same slots form a *group*. Its *partners* are the background
  rows that have failed none of these. A group without partners goes no further.
- A leaf works out the Shapley weights once for each group, and adds them to the group's rows.

A row's sums run in the order of trees and leaves, so tiles and threads change no result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined, kernel, signed, unsigned
from drf_flower.compiled.bits import LANES, add_where, add_where_shared, bits_above, lowest_bit

BATCH_ROWS = 128  # of the background: two words of bits
_TABLED = 64  # weights are looked up while both rows fail fewer features, as nearly all do


class LinkedTrees(NamedTuple):
    """A forest as the walk reads it. Nodes are numbered across all trees."""

    roots: Array
    codes: Array  # by node, as in Trees
    first: Array  # by node: a split's left child, or a leaf's first entry in `columns`
    n_entries: Array  # by node: a leaf's entries, and 1 for a split
    cut_features: Array
    cut_thresholds: Array
    columns: Array  # by entry: the output that it adds to
    amounts: Array
    depth: int  # of the deepest leaf


class Rows(NamedTuple):
    """A tile of explained rows and a batch of background rows."""

    explained: Array  # features × rows
    background: Array  # features × BATCH_ROWS
    missing: Array  # features × 2 words: the background rows that have no value
    present: Array  # 2 words: the background rows that exist, as a batch may be short


class Walk(NamedTuple):
    """The state of a walk. The first axis is the level of the path, unless a comment says so."""

    path: Array  # of _LEVEL
    rows: Array  # the explained rows that got this far
    groups: Array  # for each of `rows`, 2 × its group + whether the level's split sends it right
    occupied: Array  # by that number: whether any row has it
    partners: Array  # 2 words for each group
    n_failed: Array  # by group
    failed: Array  # by word and group: the slots that the group has failed
    n_outside: Array  # by background row: how many slots it fails
    outside: Array  # 2 words × slots: the background rows that fail a slot
    slot_features: Array  # by slot
    feature_slots: Array  # by feature: its slot, if `slot_features` agrees
    successors: Array  # by number in `groups`: the group in the child, or -1
    origins: Array  # by group in the child: 2 × its parent's group + whether it fails the split
    shares: Array  # at a leaf: each group's weight for each slot
    weights: Array  # b × a: what a slot gains, and what one loses
    log_factorials: Array


_LEVEL = np.dtype(
    [(name, "i8") for name in ("node", "side", "slot", "n_slots", "n_rows", "n_groups")]
    # Words of background rows: those that the split sends right, and its slot's `outside` above it.
    + [(name, "u8") for name in ("right_low", "right_high", "outside_low", "outside_high")]
)


def _tabled_weights() -> Array:
    weights = np.zeros((_TABLED, _TABLED, 2))
    for a, b in np.ndindex(_TABLED - 1, _TABLED):
        weights[b, a + 1, 0] = weights[a + 1, b, 1] = 1 / ((a + b + 1) * math.comb(a + b, a))
    return weights


_WEIGHTS = _tabled_weights()


def bytes_per_row(depth: int, n_features: int) -> int:
    """About how much of a Walk each row of a tile takes, for this `depth` and `n_features`."""
    n_slots = min(depth, n_features)
    return (depth + 1) * (38 + n_slots // 8) + 8 * (n_slots + LANES)


def new_walk(depth: int, n_features: int, n_rows: int) -> Walk:
    """Room to walk trees of `depth` over `n_features` with a tile of `n_rows`."""
    n_levels, n_slots, room = depth + 1, min(depth, n_features) + LANES, n_rows + 1
    return Walk(
        np.zeros(n_levels, _LEVEL),
        np.zeros((n_levels, room), np.uint32),
        np.zeros((n_levels, room), np.uint32),
        np.zeros((n_levels, 2 * room), np.uint8),
        np.zeros((n_levels, 2 * room), np.uint64),
        np.zeros((n_levels, room), np.uint32),
        np.zeros((n_levels, n_slots // 64 + 1, room), np.uint64),
        np.zeros((n_levels, BATCH_ROWS), np.uint32),
        np.zeros((2, n_slots), np.uint64),
        np.zeros(n_slots, np.uint32),
        np.zeros(n_features, np.uint32),
        np.zeros(2 * room, np.int32),
        np.zeros(room, np.uint32),
        np.zeros(room * n_slots),
        _WEIGHTS,
        np.array([math.lgamma(n + 1) for n in range(n_slots)]),
    )


@inlined
def _open_split(trees: LinkedTrees, rows: Rows, walk: Walk, level: Any) -> None:
    """Give the split at `level` its slot, and see which way it sends each row."""
    here = walk.path[level]
    code = trees.codes[unsigned(here.node)] - 1
    cut, missing_right = unsigned(code >> 1), (code & 1) == 0
    feature, threshold = unsigned(trees.cut_features[cut]), trees.cut_thresholds[cut]
    slot = signed(walk.feature_slots[feature])
    if slot >= here.n_slots or walk.slot_features[slot] != feature:
        slot = here.n_slots
        walk.feature_slots[feature], walk.slot_features[slot] = slot, feature
        walk.outside[0, slot], walk.outside[1, slot] = 0, 0
    here.slot, here.side = slot, 0
    here.outside_low, here.outside_high = walk.outside[0, slot], walk.outside[1, slot]
    background, if_right = rows.background[feature], unsigned(0) - unsigned(missing_right)
    here.right_low = bits_above(background, 0, threshold) | rows.missing[feature, 0] & if_right
    here.right_high = bits_above(background, 64, threshold) | rows.missing[feature, 1] & if_right
    values, members = rows.explained[feature], walk.rows[level]
    groups, occupied = walk.groups[level], walk.occupied[level]
    for at in range(2 * here.n_groups):
        occupied[at] = 0
    for at in range(here.n_rows):
        value = values[members[at]]
        group = groups[at] + unsigned((value > threshold) | (missing_right & (value != value)))
        groups[at], occupied[group] = group, 1


@inlined
def _descend(walk: Walk, level: Any, side: int) -> bool:
    """Set up the level below `level` for its child on `side`. Returns whether any row arrives."""
    one, lower = unsigned(1), level + unsigned(1)
    here, below = walk.path[level], walk.path[lower]
    slot, flip = unsigned(here.slot), unsigned(0) - unsigned(side)
    low = here.outside_low | (here.right_low ^ flip)
    high = here.outside_high | (here.right_high ^ flip)
    word, shift = slot >> unsigned(6), slot & unsigned(63)
    failed, occupied = walk.failed[level, word], walk.occupied[level]
    partners, new_partners = walk.partners[level], walk.partners[lower]
    successors, origins = walk.successors, walk.origins
    # Each group may leave two behind. Both are written, and kept by counting them: no branch.
    n_groups = unsigned(0)
    for at in range(here.n_groups):
        even = unsigned(2 * at)
        following, straying = even + unsigned(side), even + unsigned(1 - side)
        had_failed = (failed[at] >> shift) & one
        old_low, old_high = partners[even], partners[even + one]
        follows, strays = unsigned(occupied[following]), unsigned(occupied[straying])
        passes = follows & (had_failed ^ one)
        passing = n_groups
        to = n_groups + n_groups
        new_partners[to], new_partners[to + one], origins[n_groups] = old_low, old_high, even
        n_groups += passes
        new_low, new_high, to = old_low & ~low, old_high & ~high, n_groups + n_groups
        fails = (strays | had_failed) & unsigned((new_low | new_high) != 0)
        new_partners[to], new_partners[to + one] = new_low, new_high
        origins[n_groups] = even + (had_failed ^ one)
        failing = signed(n_groups) | (signed(fails) - 1)
        successors[straying] = failing
        successors[following] = signed(passing) | (failing & -signed(had_failed))
        n_groups += fails
    if not n_groups:
        return False
    below.n_groups, below.n_slots = n_groups, max(here.n_slots, here.slot + 1)
    walk.outside[0, slot], walk.outside[1, slot] = low, high
    for at in range(walk.failed.shape[1]):
        old, new, is_word = walk.failed[level, at], walk.failed[lower, at], at == signed(word)
        bit = unsigned(is_word) << shift
        for group in range(signed(n_groups)):
            origin = unsigned(origins[group])
            new[group] = old[origin >> one] | (origin & one) * bit
    for group in range(signed(n_groups)):
        origin = unsigned(origins[group])
        walk.n_failed[lower, group] = unsigned(walk.n_failed[level, origin >> one]) + (origin & one)
    fresh_low, fresh_high = low ^ here.outside_low, high ^ here.outside_high
    old, new = walk.n_outside[level], walk.n_outside[lower]
    for at in range(64):
        new[at] = unsigned(old[at]) + ((fresh_low >> unsigned(at)) & one)
    for at in range(64):
        new[64 + at] = unsigned(old[64 + at]) + ((fresh_high >> unsigned(at)) & one)
    members, groups = walk.rows[level], walk.groups[level]
    new_members, new_groups, n_rows = walk.rows[lower], walk.groups[lower], unsigned(0)
    for at in range(here.n_rows):
        successor = successors[groups[at]]
        new_members[n_rows], new_groups[n_rows] = members[at], 2 * successor
        n_rows += unsigned(successor >= 0)
    below.n_rows = n_rows
    return True


@inlined
def _weights(walk: Walk, a: Any, b: Any) -> tuple[float, float]:
    """What each of the background row's `a` slots gains, and each of the other row's `b` loses."""
    if (a | b) < _TABLED:
        return walk.weights[b, a, 0], walk.weights[b, a, 1]
    logs = walk.log_factorials
    both = math.exp(logs[a] + logs[b] - logs[a + b])
    return both / max(a, 1), both / max(b, 1)


@inlined
def _add_leaf(trees: LinkedTrees, walk: Walk, level: Any, sums: Array) -> None:
    """Add the leaf at `level` to the `sums` of the rows that got there."""
    here, shares, one = walk.path[level], walk.shares, unsigned(1)
    n_slots, n_outside = here.n_slots, walk.n_outside[level]
    stride = (n_slots + LANES - 1) & -LANES
    for at in range(here.n_groups * stride):
        shares[at] = 0
    for group in range(here.n_groups):
        b, start, loss = walk.n_failed[level, group], group * stride, 0.0
        for word in range(2):
            partners, outside = walk.partners[level, unsigned(2 * group + word)], walk.outside[word]
            while partners:
                rest = partners & (partners - one)
                gain, lost = _weights(
                    walk, n_outside[unsigned(64 * word + lowest_bit(partners))], b
                )
                for slot in range(0, n_slots, LANES):
                    add_where_shared(shares, start + slot, outside, slot, partners ^ rest, gain)
                partners, loss = rest, loss + lost
        for slot in range(0, n_slots, LANES):
            failed = walk.failed[level, unsigned(slot >> 6), group] >> unsigned(slot & 63)
            add_where(shares, start + slot, failed, -loss)
    members, groups, features = walk.rows[level], walk.groups[level], walk.slot_features
    first = signed(trees.first[here.node])
    for entry in range(first, first + trees.n_entries[here.node]):
        output, amount = sums[unsigned(trees.columns[entry])], trees.amounts[entry]
        for at in range(here.n_rows):
            row, share = output[members[at]], shares[(groups[at] >> 1) * stride :]
            for slot in range(n_slots):
                row[features[slot]] += amount * share[slot]


@kernel
def add_shapley_values(trees: LinkedTrees, rows: Rows, walk: Walk, sums: Array) -> None:
    """Add the values of `trees` for each pair of `rows` to `sums`: outputs × rows × features.

    `walk` is from `new_walk`.
    """
    top, one = walk.path[0], unsigned(1)
    top.n_rows, top.n_groups = rows.explained.shape[1], 1
    walk.partners[0, 0], walk.partners[0, 1] = rows.present[0], rows.present[1]
    for root in trees.roots:
        if trees.codes[root] <= 0:
            continue
        for at in range(top.n_rows):
            walk.rows[0, at], walk.groups[0, at] = at, 0
        top.node, depth = root, 0
        _open_split(trees, rows, walk, unsigned(0))
        while depth >= 0:
            level = unsigned(depth)
            here = walk.path[level]
            if here.side == 2:
                walk.outside[0, here.slot] = here.outside_low
                walk.outside[1, here.slot] = here.outside_high
                depth -= 1
                continue
            side = here.side
            child, here.side = trees.first[here.node] + side, side + 1
            if not trees.n_entries[child] or not _descend(walk, level, side):
                continue
            walk.path[level + one].node = child
            if trees.codes[child] > 0:
                _open_split(trees, rows, walk, level + one)
                depth += 1
            else:
                _add_leaf(trees, walk, level + one, sums)
