"""Sorting a node's rows by their bins in one lane, into the splitter's items.

Nearly all of a fit's time goes here, and most nodes of a full tree are tiny, so there are several
ways. Many rows are summed into a histogram, a few are ranked by comparing all pairs, and the rest
take a counting sort. A sparse table's histograms come from lists: see sparse_lanes.py.
"""

from drf_flower.compiled import (
    KEYS_AT_ONCE,
    Array,
    count_below,
    inlined,
    inlined_early,
    signed,
    unsigned,
)
from drf_flower.compiled.bits import lowest_bit, nonzero_bits
from drf_flower.forest.sparse_lanes import SparseLanes, list_pays
from drf_flower.forest.splitter import (
    BIN_SHIFT,
    GINI,
    LANE_SIZE,
    LOW_HALF,
    MISSING,
    SQUARED_ERROR,
    Node,
    Search,
)
from drf_flower.forest.workspace import COPIES, COPY_GAP, RANKED_ROWS, TrainingSet, Workspace

# These constants affect speed. Where two cuts tie, the way of sorting can also decide the winner.
_CELLS_PER_ROW = 3  # a histogram pays once it has no more cells than this for each row
_FEWEST_HISTOGRAM_ROWS = 9  # fewer rows are ranked faster than even a tiny histogram is read
_FEW_CELLS = 3 * LANE_SIZE  # these are read faster than a counting sort adds up its own counts
_FEWEST_FOR_COPIES = 100  # rows, beside one for each _MERGED_CELLS that the copies have
_MERGED_CELLS = 4

_FRACTION_BITS = 40  # of a reciprocal that divides every place in a histogram exactly


@inlined
def _items_of_cells(space: Workspace, search: Search, node: Node, n_bins: int) -> int:
    """Make an item of each occupied cell of the histogram, and clear it. Returns their number."""
    histogram, amount_histogram, width = space.histogram, space.amount_histogram, node.n_channels
    per_width = signed(2**_FRACTION_BITS / width) + 1
    n_items, n_rows, weight, start = signed(0), 0, 0, signed(0)
    while weight < node.weight:  # most cells are empty, so 64 are tested at once
        occupied = nonzero_bits(histogram, start)
        while occupied:
            place = start + lowest_bit(occupied)
            occupied &= occupied - unsigned(1)
            cell, code = histogram[unsigned(place)], place * per_width >> _FRACTION_BITS
            histogram[unsigned(place)] = 0
            n_rows += cell & LOW_HALF
            weight += cell >> 32
            if node.criterion >= SQUARED_ERROR:
                even, odd = unsigned(2 * place), unsigned(2 * place + 1)
                search.amounts[unsigned(n_items)] = amount_histogram[even] + amount_histogram[odd]
                amount_histogram[even] = amount_histogram[odd] = 0.0
            channel = place - code * width
            search.items[unsigned(n_items)] = code << BIN_SHIFT | channel << 32 | cell >> 32
            search.rows_through[unsigned(n_items)] = n_rows
            n_items += 1
        start += 64
        if start >= n_bins * width:  # only missing values are left
            start = max(start, MISSING * width)
    return int(n_items)


@inlined
def _items_by_list(
    space: Workspace,
    search: Search,
    node: Node,
    lanes: SparseLanes,
    lane: int,
    n_bins: int,
    rows: Array,
) -> int:
    """The items of a sparse lane, whose usual bin gets what the listed rows leave over.

    Returns 0 if no listed row is in the node.
    """
    histogram, amount_histogram, width = space.histogram, space.amount_histogram, node.n_channels
    regression, usual = node.criterion >= SQUARED_ERROR, signed(lanes.usual[lane]) * width
    n_usual, usual_amount = len(rows), node.amount
    for entry in range(lanes.starts[lane], lanes.starts[lane + 1]):
        row = lanes.rows[unsigned(entry)]
        at = lanes.places[row]
        if at < len(rows) and rows[at] == row:
            packed = space.node_sample[at]
            place = unsigned(lanes.codes[unsigned(entry)] * width + (packed >> 32))
            histogram[place] += packed << 32 | 1
            histogram[unsigned(usual + (packed >> 32))] -= packed << 32
            n_usual -= 1
            if regression:
                amount_histogram[unsigned(2 * signed(place))] += space.amounts[at]
                usual_amount -= space.amounts[at]
    if n_usual == len(rows):
        return 0
    if regression and n_usual:
        amount_histogram[2 * usual] = usual_amount
    for channel in range(width):
        histogram[usual + channel] += (node.weight if regression else search.totals[channel]) << 32
        if histogram[usual + channel]:  # any one of a bin's items can count all its rows
            histogram[usual + channel] += n_usual
            n_usual = 0
    return _items_of_cells(space, search, node, n_bins)


@inlined
def prepare_histograms(space: Workspace, node: Node) -> None:
    """Work out once what a large node's rows add to the histogram of every lane, and where."""
    if node.criterion < SQUARED_ERROR and node.n_rows >= _FEWEST_FOR_COPIES:
        stride = LANE_SIZE * node.n_channels + COPY_GAP
        for at in range(node.n_rows):
            packed = space.node_sample[at]
            space.row_cells[at] = packed << 32 | 1
            space.row_offsets[at] = (packed >> 32) + (at & COPIES - 1) * stride


@inlined
def _fill_histogram(space: Workspace, node: Node, lane: Array, n_bins: int, rows: Array) -> None:
    """Add up the rows that share a bin and a channel."""
    histogram, width = space.histogram, node.n_channels
    if node.criterion >= SQUARED_ERROR:
        for at in range(len(rows)):
            code = lane[rows[at]]
            histogram[code] += space.node_sample[at] << 32 | 1
            space.amount_histogram[unsigned(2 * code + (at & 1))] += space.amounts[at]
    elif n_bins > MISSING or len(rows) < _FEWEST_FOR_COPIES + n_bins * width // _MERGED_CELLS:
        for at in range(len(rows)):
            packed = space.node_sample[at]
            histogram[unsigned(lane[rows[at]] * width + (packed >> 32))] += packed << 32 | 1
    else:
        # Rows take turns among the copies, or each addition in a run of equal values would wait
        # for the one before.
        for at in range(len(rows)):
            place = unsigned(lane[rows[at]] * width + space.row_offsets[at])
            histogram[place] += space.row_cells[at]
        stride = LANE_SIZE * width + COPY_GAP
        for start, stop in ((0, n_bins * width), (MISSING * width, LANE_SIZE * width)):
            for copy in range(1, COPIES):
                for cell in range(start, stop):
                    histogram[unsigned(cell)] += histogram[unsigned(copy * stride + cell)]
                    histogram[unsigned(copy * stride + cell)] = 0


@inlined
def _put_row(space: Workspace, search: Search, node: Node, at: int, code: int, rank: int) -> None:
    """Make the node's row number `at`, whose bin is `code`, the item number `rank`."""
    search.items[unsigned(rank)] = code << BIN_SHIFT | space.node_sample[at]
    search.rows_through[at] = at + 1
    if node.criterion >= SQUARED_ERROR:
        search.amounts[unsigned(rank)] = space.amounts[at]


@inlined
def _items_by_rank(space: Workspace, search: Search, node: Node, lane: Array, rows: Array) -> int:
    """Sort a few rows without a branch: a row's place is the number of smaller keys.

    A key is the row's bin and then its position, so no two are equal. Returns the number of
    items, or 0 if all rows share a bin.
    """
    keys, n_rows = space.keys, len(rows)
    first, differences = lane[rows[0]], 0
    for at in range(KEYS_AT_ONCE):
        keys[unsigned(n_rows + at)] = 2**15 - 1  # padding, which is below no key
    for at in range(n_rows):
        code = lane[rows[at]]
        keys[at] = code * RANKED_ROWS + at
        differences |= code ^ first
    if not differences:
        return 0
    for at in range(n_rows):
        rank = count_below(keys, 0, keys[at])
        if n_rows > KEYS_AT_ONCE:
            rank += count_below(keys, KEYS_AT_ONCE, keys[at])
        _put_row(space, search, node, at, signed(unsigned(keys[at]) // unsigned(RANKED_ROWS)), rank)
    return n_rows


@inlined
def _items_by_counting(
    space: Workspace, search: Search, node: Node, lane: Array, n_bins: int, rows: Array
) -> int:
    """Make one item of each row, by a counting sort. Returns the number of items."""
    places, codes = space.histogram, space.spare
    for at in range(len(rows)):  # on its own, so that many loads can be under way
        codes[at] = lane[rows[at]]
    for at in range(len(rows)):
        places[codes[at]] += 1
    place = 0
    for code in range(n_bins):
        places[code], place = place, place + places[code]
    places[MISSING] = place
    for at in range(len(rows)):
        _put_row(space, search, node, at, signed(codes[at]), places[codes[at]])
        places[codes[at]] += 1
    for code in range(LANE_SIZE):
        places[code] = 0
    return len(rows)


@inlined
def _histogram_pays(node: Node, n_cells: int) -> bool:
    """Whether a histogram of `n_cells` is the fastest way to sort the node's rows."""
    # Only Gini's sums are whole numbers, so that its trees are the same by every way of sorting.
    if node.criterion == GINI and node.n_rows > RANKED_ROWS and n_cells <= _FEW_CELLS:
        return True
    return n_cells <= _CELLS_PER_ROW * node.n_rows and node.n_rows >= _FEWEST_HISTOGRAM_ROWS


@inlined
def _unless_constant(search: Search, n_items: int) -> int:
    return n_items if (search.items[0] ^ search.items[n_items - 1]) >> BIN_SHIFT else 0


@inlined_early
def sorted_items(
    data: TrainingSet,
    lists: SparseLanes | None,
    space: Workspace,
    search: Search,
    node: Node,
    index: int,
    rows: Array,
) -> int:
    """Fill the search with the node's items in the lane `index`. Returns 0 if that is constant."""
    lane, n_bins = data.codes[index], data.lane_bins[index]
    if lists is not None and list_pays(lists, index, n_bins * node.n_channels, len(rows)):
        n_items = _items_by_list(space, search, node, lists, index, n_bins, rows)
        if not n_items:
            return 0
    elif _histogram_pays(node, n_bins * node.n_channels):
        _fill_histogram(space, node, lane, n_bins, rows)
        n_items = _items_of_cells(space, search, node, n_bins)
    elif len(rows) <= RANKED_ROWS:
        return _items_by_rank(space, search, node, lane, rows)
    else:
        n_items = _items_by_counting(space, search, node, lane, n_bins, rows)
    return _unless_constant(search, n_items)


@inlined
def sorted_wide_items(
    space: Workspace, search: Search, node: Node, codes: Array, n_bins: int, rows: Array
) -> int:
    """`sorted_items` for a feature's wide `codes`."""
    _fill_histogram(space, node, codes, n_bins, rows)
    return _unless_constant(search, _items_of_cells(space, search, node, n_bins))
