"""A site's own rows in the growing trees: moving them down the splits, and counting them.

All trees' samples lie in one array, in which each node has a stretch. A split reorders its node's
stretch, so that each child has a part of it. A node is counted in one of three ways. With very
few rows, each is tested against every candidate. With more, a candidate tests a block of them at
once. With many, each lane gets a histogram first, and the candidates are read off that.
"""

from typing import NamedTuple, Self

import msgspec
import numpy as np

from drf_flower.compiled import Array, inlined, kernel, prefetch, signed, unsigned
from drf_flower.compiled.bits import SUMMED, sum_within
from drf_flower.federation.fixed_point import count_type
from drf_flower.forest.grower import partition
from drf_flower.forest.sparse import stretches
from drf_flower.forest.splitter import LANE_SIZE
from drf_flower.methods.joint.candidates import CUT_SHIFT, LANE_SHIFT
from drf_flower.methods.joint.outline import MOST_SLOTS, Cells, Outline
from drf_flower.methods.joint.targets import MOST_WEIGHT
from drf_flower.packet import Ints
from drf_flower.threads import in_threads

_FEW_ROWS = 3  # up to here, nothing beats a test of each row
_NODES_AHEAD = 16  # open nodes lie far apart in the rows, so these are fetched early
_BY_ROW, _BY_BLOCK, _BY_HISTOGRAM = range(3)


class Table(NamedTuple):
    """A site's rows, as they are counted."""

    codes: Array  # lanes × rows
    lane_bins: Array
    channels: Array  # each row's class, or 0
    addends: Array  # planes × (trees, or 1 if all trees add the same) × rows


class _Nodes(NamedTuple):
    class_start: Array
    classes: Array
    trees: Array  # beside Cells.nodes
    rows: Array
    spans: Array


class _Scratch(NamedTuple):
    entry_of: Array  # by class: its place among the node's classes, or -1
    kept: Array  # the node's rows whose class it declares
    entries: Array  # their places
    addends: Array
    lanes: Array  # those that the node's candidates use
    last_slot: Array  # by lane: the last slot that uses it, or -1
    slot_before: Array  # by slot: the one before it in the same lane, or -1
    histogram: Array
    block_codes: Array  # by lane, those of a block of rows
    block_addends: Array
    totals: Array  # one plane of the node, as classes × slots; all zero between uses


@kernel
def _split_rows(
    codes: Array,
    parents: Array,
    cuts: Array,
    first_child: int,
    rows: Array,
    spare: Array,
    spans: Array,
) -> None:
    for split in range(len(parents)):
        prefetch(rows, spans[unsigned(parents[min(split + _NODES_AHEAD, len(parents) - 1)]), 0])
        start, stop = signed(spans[parents[split], 0]), signed(spans[parents[split], 1])
        cut, middle = signed(cuts[split]), start
        if stop > start:
            lane, last_left, missing_left = codes[cut >> 10], (cut >> 2) & 255, (cut >> 1) & 1
            middle += partition(lane, rows[start:stop], spare, last_left, missing_left)
        left = first_child + 2 * split + (cut & 1)
        right = first_child + 2 * split + 1 - (cut & 1)
        spans[left, 0], spans[left, 1] = start, middle
        spans[right, 0], spans[right, 1] = middle, stop


@inlined
def _link_lanes(slots: Array, scratch: _Scratch) -> int:
    """Chain the `slots` of each lane together. Returns the number of lanes."""
    n_lanes = 0
    for slot in range(len(slots)):
        lane = unsigned(slots[slot] >> LANE_SHIFT)
        scratch.lanes[unsigned(n_lanes)] = lane
        n_lanes += scratch.last_slot[lane] < 0
        scratch.slot_before[slot], scratch.last_slot[lane] = scratch.last_slot[lane], slot
    return n_lanes


@inlined
def _add_by_row(table: Table, slots: Array, n_rows: int, scratch: _Scratch, out: Array) -> None:
    for at in range(n_rows):
        row, addend = unsigned(scratch.kept[at]), scratch.addends[at]
        first = unsigned(scratch.entries[at] * len(slots))
        for slot in range(len(slots)):
            candidate = slots[slot]
            code = table.codes[unsigned(candidate >> LANE_SHIFT), row]
            # A shift, since a comparison becomes a branch that cannot be predicted.
            is_counted = (256 + (candidate & 255) - ((code - (candidate >> 8)) & 255)) >> 8
            out[first + unsigned(slot)] += addend * is_counted


@inlined
def _add_by_block(
    table: Table,
    slots: Array,
    n_rows: int,
    n_classes: int,
    n_lanes: int,
    scratch: _Scratch,
    out: Array,
) -> None:
    for first in range(0, n_rows, SUMMED):
        kept = scratch.kept[first : min(first + SUMMED, n_rows)]
        for lane in scratch.lanes[:n_lanes]:
            for at in range(len(kept)):
                code = table.codes[unsigned(lane), kept[at]]
                scratch.block_codes[unsigned(lane * SUMMED + at)] = code
        for entry in range(n_classes):
            for at in range(SUMMED):
                is_counted = (at < len(kept)) & (scratch.entries[unsigned(first + at)] == entry)
                scratch.block_addends[at] = scratch.addends[unsigned(first + at)] * is_counted
            for slot in range(len(slots)):
                candidate = slots[slot]
                start = (candidate >> LANE_SHIFT) * SUMMED
                out[unsigned(entry * len(slots) + slot)] += sum_within(
                    scratch.block_codes, start, candidate >> 8, candidate, scratch.block_addends
                )


@inlined
def _add_by_histogram(
    table: Table,
    slots: Array,
    n_rows: int,
    n_classes: int,
    n_lanes: int,
    scratch: _Scratch,
    out: Array,
) -> None:
    histogram = scratch.histogram
    for lane in scratch.lanes[:n_lanes]:
        codes, n_bins = table.codes[lane], table.lane_bins[lane]
        for cell in range((n_bins + 1) * n_classes):
            histogram[cell] = 0
        for at in range(n_rows):
            code = min(signed(codes[scratch.kept[at]]), n_bins)  # missing values come last
            histogram[unsigned(code * n_classes + scratch.entries[at])] += scratch.addends[at]
        for entry in range(n_classes):
            present = 0
            for code in range(n_bins):
                present += histogram[unsigned(code * n_classes + entry)]
                histogram[unsigned(code * n_classes + entry)] = present
        slot = scratch.last_slot[lane]
        while slot >= 0:
            cut = slots[slot] >> CUT_SHIFT
            last_left = min((cut >> 2) & 255, n_bins - 1)
            for entry in range(n_classes):
                missing = histogram[unsigned(n_bins * n_classes + entry)]
                whole = histogram[unsigned((n_bins - 1) * n_classes + entry)] + missing
                left = histogram[unsigned(last_left * n_classes + entry)] + (cut >> 1 & 1) * missing
                out[unsigned(entry * len(slots) + slot)] = left + (cut & 1) * (whole - 2 * left)
            slot = scratch.slot_before[slot]


@inlined
def _move(totals: Array, vector: Array, first: int) -> None:
    for cell in range(len(totals)):
        vector[unsigned(first + cell)], totals[cell] = totals[cell], 0


@inlined
def _store(totals: Array, sums: tuple[Array, ...], kind: int, first: int) -> None:
    """Move the `totals` to the vector of this `kind`, from cell `first` on, and leave zeros."""
    if kind == 0:
        _move(totals, sums[0], first)
    elif kind == 1:
        _move(totals, sums[1], first)
    elif kind == 2:
        _move(totals, sums[2], first)
    else:
        _move(totals, sums[3], first)


@inlined
def _quickest_way(
    table: Table, lanes: Array, n_slots: int, n_rows: int, n_classes: int, fits_block: bool
) -> int:
    """By rough counts of steps. A block's sums have 32 bits, which is not enough for every node."""
    by_row, by_histogram = n_rows * n_slots, n_slots * n_classes
    for lane in lanes:
        by_histogram += n_rows + table.lane_bins[lane] * n_classes // 2
    by_block = len(lanes) * n_rows // 2 + n_slots * n_classes * (n_rows // SUMMED + 1)
    if fits_block and by_block < min(by_row, by_histogram):
        return _BY_BLOCK
    return _BY_HISTOGRAM if by_histogram < by_row else _BY_ROW


@kernel
def _count(
    table: Table,
    nodes: _Nodes,
    cells: Cells,
    all_slots: Array,
    start: int,
    stop: int,
    scratch: _Scratch,
    sums: tuple[Array, ...],
) -> None:
    """Fill the zeroed `sums` of the nodes from `start` to `stop`."""
    for at in range(start, stop):
        node, coming = unsigned(cells.nodes[at]), cells.nodes[min(at + _NODES_AHEAD, stop - 1)]
        prefetch(nodes.rows, nodes.spans[unsigned(coming), 0])
        rows = nodes.rows[nodes.spans[node, 0] : nodes.spans[node, 1]]
        if not len(rows):
            continue
        slots = all_slots[cells.slot_start[at] : cells.slot_start[at + 1]]
        classes = nodes.classes[nodes.class_start[node] : nodes.class_start[node + unsigned(1)]]
        for entry in range(len(classes)):
            scratch.entry_of[unsigned(classes[entry])] = entry
        # A row of a class that was not declared is left out. To refuse now would point at it.
        n_rows = 0
        for row in rows:
            entry = scratch.entry_of[unsigned(table.channels[row])]
            scratch.kept[unsigned(n_rows)], scratch.entries[unsigned(n_rows)] = row, entry
            n_rows += entry >= 0
        for channel in classes:
            scratch.entry_of[unsigned(channel)] = -1
        way, n_lanes = _BY_ROW, 0
        if n_rows > _FEW_ROWS:
            n_lanes = _link_lanes(slots, scratch)
            fits_block = cells.types[at, len(table.addends) - 1] < 3  # the last plane is the widest
            lanes = scratch.lanes[:n_lanes]
            way = _quickest_way(table, lanes, len(slots), n_rows, len(classes), fits_block)
        totals = scratch.totals[: len(classes) * len(slots)]
        for plane in range(len(table.addends)):
            addends = table.addends[plane, nodes.trees[at] if table.addends.shape[1] > 1 else 0]
            for kept in range(n_rows):
                scratch.addends[kept] = addends[scratch.kept[kept]] >> cells.shifts[at, plane]
            if way == _BY_HISTOGRAM:
                _add_by_histogram(table, slots, n_rows, len(classes), n_lanes, scratch, totals)
            elif way == _BY_BLOCK:
                _add_by_block(table, slots, n_rows, len(classes), n_lanes, scratch, totals)
            else:
                _add_by_row(table, slots, n_rows, scratch, totals)
            _store(totals, sums, cells.types[at, plane], cells.firsts[at, plane])
        for lane in scratch.lanes[:n_lanes]:
            scratch.last_slot[lane] = -1


class Frontier(msgspec.Struct, eq=False):
    """Where a site's sampled rows are.

    Args:
        rows: All trees' samples.
        spans: Two numbers for each node: where its rows start and stop. It has room for more.
    """

    rows: Ints
    spans: Ints

    @classmethod
    def of_samples(cls, samples: list[Array]) -> Self:
        """Roots that hold these `samples` of rows."""
        ends = np.cumsum([0, *map(len, samples)], dtype=np.int32)
        return cls(np.concatenate(samples, dtype=np.int32), np.repeat(ends, 2)[1:-1])

    def split(self, codes: Array, outline: Outline, cuts: Array) -> None:
        """Move the rows, with these `codes`, down the `outline`'s last splits: the `cuts`."""
        if len(self.spans) < 2 * len(outline.sizes):
            before, self.spans = self.spans, np.zeros(8 * len(outline.sizes), np.int32)
            self.spans[: len(before)] = before
        parents = outline.parents[len(outline.parents) - len(cuts) :]
        first_child, spare = len(outline.sizes) - 2 * len(cuts), np.empty(codes.shape[1], np.uint32)
        rows, spans = self.rows.view(np.uint32), self.spans.reshape(-1, 2)
        _split_rows(codes, parents, cuts, first_child, rows, spare, spans)

    def count(
        self, table: Table, outline: Outline, cells: Cells, slots: Array, n_jobs: int | None
    ) -> list[Array]:
        """The site's part of a sum.

        Args:
            table: Its rows. Addends may differ by tree only for the nodes that `outline` asks for.
            outline: The trees.
            cells: The nodes to count.
            slots: Their candidates.
            n_jobs: Threads.
        """
        sums = [np.zeros(length, dtype) for dtype, length in cells.layout]
        rows, spans = self.rows.view(np.uint32), self.spans.reshape(-1, 2)
        nodes = _Nodes(outline.class_start, outline.classes, outline.queue.trees, rows, spans)
        (n_lanes, n_rows), width = table.codes.shape, outline.class_start[1]

        def work(start: int, stop: int) -> None:
            scratch = _Scratch(
                np.full(width, -1),
                np.empty(n_rows, np.uint32),
                np.zeros(n_rows + SUMMED, np.int32),
                np.zeros(n_rows + SUMMED, np.uint32),
                np.empty(n_lanes + 1, np.int64),
                np.full(n_lanes, -1),
                np.empty(min(len(slots), MOST_SLOTS + 1), np.int32),
                np.empty(LANE_SIZE * width, np.int64),
                np.zeros(n_lanes * SUMMED, np.uint8),
                np.empty(SUMMED, np.uint32),
                np.zeros(cells.most_cells[0], np.int64),
            )
            _count(table, nodes, cells, slots, start, stop, scratch, tuple(sums))

        in_threads(work, len(cells.nodes), n_jobs, 10 * len(rows))
        return sums

    def class_totals(self, channels: Array, outline: Outline) -> Array:
        """How many sampled rows each class has in all trees, from the rows' `channels`."""
        times_sampled = np.bincount(self.rows, minlength=len(channels))
        return np.bincount(channels, times_sampled, outline.class_start[1]).astype(np.uint64)

    def cell_totals(
        self, outline: Outline, places: Array, width: int, weights: Array | None
    ) -> Array:
        """The rows of each leaf of `outline` in each of `width` cells, flattened.

        `places` has each row's cell, and `weights` its whole weight if rows have any.
        """
        starts, stops = self.spans.reshape(-1, 2)[outline.leaves].T
        rows = self.rows[stretches(starts, stops - starts)]
        most = int(outline.sizes[outline.leaves].max()) * (1 if weights is None else MOST_WEIGHT)
        totals = np.zeros(len(starts) * width, count_type(most))
        amounts = 1 if weights is None else weights[rows]
        cells = np.repeat(np.arange(len(starts)) * width, stops - starts) + places[rows]
        np.add.at(totals, cells, np.asarray(amounts, totals.dtype))
        return totals
