"""A site's side of joint growth: which of its rows are in each open node, and their histograms."""

from typing import Self

import msgspec
import numpy as np

from drf_flower.checks import require, within
from drf_flower.compiled import Array, inlined, kernel, random_below, signed, unsigned
from drf_flower.federation.fixed_point import (
    MOST_ROUND_BYTES,
    TARGET_BITS,
    Layout,
    bytes_of,
    in_steps,
)
from drf_flower.federation.protocol import Refused
from drf_flower.forest.binning import EDGES_PER_LANE, Bins, empty_bins
from drf_flower.forest.grower import partition
from drf_flower.forest.splitter import LANE_SIZE, MISSING
from drf_flower.methods.joint.carrier import JointRows
from drf_flower.methods.joint.messages import Advance, Candidates, Histograms, NewTrees
from drf_flower.packet import Ints
from drf_flower.schema import Schema

_COUNT_TYPES = (np.uint8, np.uint16, np.uint32)
_SUM_TYPES = (np.uint32, np.uint64, np.uint64)
_MOST_STARTED = 2**31


@kernel
def _draw_rows(
    usable: Array, first_tree: int, share: float, seed: int, rows: Array, sizes: Array
) -> int:
    n_drawn = 0
    for tree in range(len(sizes)):
        tree_seed, before = random_below(seed, first_tree + tree, 2**53), n_drawn
        for row in usable:
            rows[n_drawn] = row
            n_drawn += random_below(tree_seed, row, 2**30) < share * 2**30
        sizes[tree] = n_drawn - before
    return n_drawn


@kernel
def _advance(
    codes: Array, splits: Array, keep: Array, sizes: Array, rows: Array, spare: Array, after: Array
) -> tuple[int, int]:
    start, n_kept, n_open = 0, 0, 0
    for node in range(len(sizes)):
        n_left = n_rows = signed(sizes[node])
        if n_rows and splits[node] and keep[node]:
            cut, missing_left = (splits[node] - 1) >> 1, (splits[node] - 1) & 1
            own = rows[start : start + n_rows]
            n_left = partition(codes[cut // LANE_SIZE], own, spare, cut % LANE_SIZE, missing_left)
        after[n_open] = n_left
        n_open += keep[node] & 1
        after[n_open] = n_rows - n_left
        n_open += keep[node] >> 1
        first, stop = (0 if keep[node] & 1 else n_left), (n_rows if keep[node] & 2 else n_left)
        for at in range(start + first, start + stop):
            rows[unsigned(n_kept)] = rows[unsigned(at)]
            n_kept += 1
        start += n_rows
    return n_kept, n_open


class Frontier(msgspec.Struct):
    new_trees: NewTrees
    rows: Ints  # grouped by open node
    sizes: Ints

    @classmethod
    def started(cls, new_trees: NewTrees, usable: Array, first_row: int, seed: int) -> Self:
        """Each row joins each tree by its own draw, so counts are of distinct rows."""
        require(
            new_trees.n_trees * len(usable) < _MOST_STARTED, "too many trees are started at once"
        )
        rows = np.empty(new_trees.n_trees * len(usable) + 1, np.int32)
        sizes = np.empty(new_trees.n_trees, np.int32)
        # A draw follows the row's place in its site, however many processes share the site.
        places = usable + first_row
        n_drawn = _draw_rows(places, new_trees.first_tree, new_trees.share, seed, rows, sizes)
        rows[:n_drawn] -= first_row
        return cls(new_trees, rows[:n_drawn], sizes)

    def advance(self, step: Advance, codes: Array) -> None:
        valid = len(step.splits) == len(step.keep) == len(self.sizes) and within(step.keep, 0, 3)
        require(valid and within(step.splits, 0, 2 * len(codes) * LANE_SIZE), "bad splits")
        after = np.empty(2 * len(self.sizes) + 1, np.int32)
        spare, rows = np.empty(codes.shape[1] + 1, np.uint32), self.rows.view(np.uint32)
        n_kept, n_open = _advance(codes, step.splits, step.keep, self.sizes, rows, spare, after)
        self.rows, self.sizes = self.rows[:n_kept], after[:n_open]


def _bins_of(new_trees: NewTrees, schema: Schema) -> Bins:
    bins, counts = empty_bins(schema), new_trees.edge_counts
    valid = len(counts) == len(bins.edges) and within(counts, 0, EDGES_PER_LANE)
    require(valid and counts.sum() == len(new_trees.edges), "the bins are malformed")
    bins.edges[np.arange(LANE_SIZE) < counts[:, None]] = new_trees.edges
    require((bins.edges[:, :-1] <= bins.edges[:, 1:]).all(), "the bins are out of order")
    return bins


def integer_targets(new_trees: NewTrees, schema: Schema, targets: Array) -> Array:
    """Each row's class, or its amount in steps of the agreed scale."""
    channels, amounts = schema.task.node_targets(targets)
    return in_steps(amounts, new_trees.scale, TARGET_BITS) if len(amounts) else channels


def arrays_of(wanted: Candidates) -> tuple[Array, ...]:
    return msgspec.structs.astuple(wanted)[1:]


@kernel
def _count_cells(wanted: tuple[Array, ...], cells: Array) -> None:
    widths, n_classes, n_candidates, _, _, _, _, slots = wanted
    candidate = 0
    for node in range(len(widths)):
        for _ in range(n_candidates[node]):
            cells[widths[node]] += signed(slots[unsigned(candidate)]) * n_classes[node]
            candidate += 1


def layout_of(wanted: Candidates, regression: bool) -> Layout:
    """Counts by width; for regression, then sums. Cells go by node, candidate, slot and class."""
    cells = np.zeros(3, np.int64)
    _count_cells(arrays_of(wanted), cells)
    types = _COUNT_TYPES + _SUM_TYPES if regression else _COUNT_TYPES
    return [(np.dtype(dtype), int(cells[at % 3])) for at, dtype in enumerate(types)]


def by_width(vectors: list[Array]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The counts and the sums, which are empty for classification."""
    return tuple(vectors[:3]), tuple(vectors[3:] or (np.empty(0, dtype) for dtype in _SUM_TYPES))


@inlined
def _add(
    lane: Array,
    rows: Array,
    origin: int,
    stride: int,
    last_slot: int,
    first: int,
    n_classes: int,
    by_row: Array,
    counts: Array,
    sums: Array,
) -> None:
    reciprocal = (2**16 + stride - 1) // stride
    for at in range(len(rows)):
        code = lane[rows[at]]
        slot = min(max(((code - origin) * reciprocal) >> 16, 0), last_slot)
        slot = last_slot if code == MISSING else slot
        if len(sums):
            counts[unsigned(first + slot)] += 1
            sums[unsigned(first + slot)] += unsigned(by_row[at])
        else:
            counts[unsigned(first + slot * n_classes + by_row[at])] += 1


@kernel
def _fill(
    wanted: tuple[Array, ...],
    codes: Array,
    targets: Array,
    rows: Array,
    sizes: Array,
    channel_of: Array,
    by_row: Array,
    counts: tuple[Array, ...],
    sums: tuple[Array, ...],
    next_cell: Array,
) -> None:
    widths, n_classes, n_candidates, classes, lanes, origins, strides, slots = wanted
    start, first_class, candidate = 0, 0, 0
    for node in range(len(widths)):
        own, width, size = rows[start : start + sizes[node]], widths[node], signed(n_classes[node])
        if len(own):
            for channel in range(size if len(channel_of) else 0):
                channel_of[classes[first_class + channel]] = channel
            for at in range(len(own)):
                target = targets[own[at]]
                by_row[at] = min(channel_of[target], size - 1) if len(channel_of) else target
        cell = next_cell[width]
        for at in range(candidate, candidate + n_candidates[node]):
            if len(own):
                place = codes[lanes[at]], own, origins[at], strides[at], slots[at] - 1, cell, size
                if width == 0:
                    _add(*place, by_row, counts[0], sums[0])
                elif width == 1:
                    _add(*place, by_row, counts[1], sums[1])
                else:
                    _add(*place, by_row, counts[2], sums[2])
            cell += slots[unsigned(at)] * size
        next_cell[width] = cell
        start += sizes[node]
        first_class += size
        candidate += n_candidates[node]


def _check(wanted: Candidates, n_open: int, n_lanes: int, width: int) -> None:
    per_node = wanted.widths, wanted.n_classes, wanted.n_candidates
    per_candidate = wanted.lanes, wanted.origins, wanted.strides, wanted.slots
    require(
        len(set(map(len, per_node))) == 1
        and wanted.first_node + len(wanted.widths) <= n_open
        and set(map(len, per_candidate)) == {wanted.n_candidates.sum(dtype=np.int64)}
        and len(wanted.classes) == wanted.n_classes.sum(dtype=np.int64)
        and within(wanted.widths, 0, 2)
        and within(wanted.n_classes, 1, width)
        and within(wanted.n_candidates, 0, n_lanes)
        and within(wanted.classes, 0, width - 1)
        and within(wanted.lanes, 0, n_lanes - 1)
        and within(wanted.strides, 1, LANE_SIZE)
        and within(wanted.slots, 1, LANE_SIZE + 1),
        "the candidates are malformed",
    )


def sum_histograms(
    frontier: Frontier, request: Histograms, codes: Array, targets: Array, schema: Schema
) -> list[Array]:
    """Move the rows down as the request says, then count them. `targets` are integer_targets."""
    if request.advance:
        frontier.advance(request.advance, codes)
    wanted = request.candidates
    _check(wanted, len(frontier.sizes), len(codes), schema.width)
    layout = layout_of(wanted, regression=schema.task.statistic == "sums")
    require(bytes_of(layout) <= MOST_ROUND_BYTES, "too many cells")
    vectors = [np.zeros(size, dtype) for dtype, size in layout]
    rows = frontier.rows[frontier.sizes[: wanted.first_node].sum(dtype=np.int64) :].view(np.uint32)
    scratch = np.zeros(len(schema.classes), np.int64), np.empty(len(targets), np.int64)
    sizes, next_cell = frontier.sizes[wanted.first_node :], np.zeros(3, np.int64)
    _fill(arrays_of(wanted), codes, targets, rows, sizes, *scratch, *by_width(vectors), next_cell)
    return vectors


def answer_histograms(rows: JointRows, request: Histograms) -> list[Array]:
    """The histograms of the training `rows` that the `request` asks for."""
    if request.new_trees:
        training, seed = np.flatnonzero(rows.training_rows), rows.secret_seed("joint")
        rows.progress = Frontier.started(request.new_trees, training, rows.first_row, seed)
    if (frontier := rows.progress) is None:
        raise Refused("it has no trees to continue")
    codes = rows.binned(_bins_of(frontier.new_trees, rows.schema))
    targets = integer_targets(frontier.new_trees, rows.schema, rows.targets)
    return sum_histograms(frontier, request, codes, targets, rows.schema)
