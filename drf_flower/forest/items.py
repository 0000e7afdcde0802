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
    signed,
    unsigned,
)
from drf_flower.forest.sparse_lanes import SparseLanes, list_pays
from drf_flower.forest.splitter import (
    BIN_SHIFT,
    LANE_SIZE,
    LOW_HALF,
    MISSING,
    SQUARED_ERROR,
    Node,
    Search,
    add_cell,
)
from drf_flower.forest.workspace import RANKED_ROWS, TrainingSet, Workspace

# These constants affect speed. Where two cuts tie, the way of sorting can also decide the winner.
_CELLS_PER_ROW = 3  # a histogram pays once it has no more cells than this for each row
_FEWEST_HISTOGRAM_ROWS = 9  # fewer rows are ranked faster than even a tiny histogram is read


@inlined
def _items_of_cells(space: Workspace, search: Search, node: Node, n_bins: int) -> int:
    """Make an item of each cell of the histogram, and clear it. Returns the number of items."""
    histogram, amount_histogram, width = space.histogram, space.amount_histogram, node.n_channels
    n_items, n_rows, code = signed(0), 0, signed(0)
    while n_rows < node.n_rows:
        for channel in range(width):
            even = unsigned(2 * (code * width + channel))
            odd = even + unsigned(1)
            cell = histogram[even] + histogram[odd]
            histogram[even] = histogram[odd] = 0
            n_rows += cell & LOW_HALF
            if node.criterion >= SQUARED_ERROR:
                search.amounts[unsigned(n_items)] = amount_histogram[even] + amount_histogram[odd]
                amount_histogram[even] = amount_histogram[odd] = 0.0
            n_items = add_cell(search, n_items, n_rows, code, channel, cell)
        code = code + 1 if code + 1 < n_bins else MISSING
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
    """_items_by_histogram for a sparse lane, whose usual bin gets what the listed rows leave over.

    Returns 0 if no listed row is in the node.
    """
    histogram, amount_histogram, width = space.histogram, space.amount_histogram, node.n_channels
    regression, usual = node.criterion >= SQUARED_ERROR, 2 * signed(lanes.usual[lane]) * width
    n_usual, usual_amount = len(rows), node.amount
    for entry in range(lanes.starts[lane], lanes.starts[lane + 1]):
        row = lanes.rows[unsigned(entry)]
        at = lanes.places[row]
        if at < len(rows) and rows[at] == row:
            packed = space.node_sample[at]
            place = unsigned(2 * (lanes.codes[unsigned(entry)] * width + (packed >> 32)))
            histogram[place] += packed << 32 | 1
            histogram[unsigned(usual + 2 * (packed >> 32))] -= packed << 32
            n_usual -= 1
            if regression:
                amount_histogram[place] += space.amounts[at]
                usual_amount -= space.amounts[at]
    if n_usual == len(rows):
        return 0
    if regression and n_usual:
        amount_histogram[usual] = usual_amount
    for channel in range(width):
        histogram[usual + 2 * channel] += (
            node.weight if regression else search.totals[channel]
        ) << 32
        if histogram[usual + 2 * channel]:  # any one of a bin's items can count all its rows
            histogram[usual + 2 * channel] += n_usual
            n_usual = 0
    return _items_of_cells(space, search, node, n_bins)


@inlined
def _items_by_histogram(
    space: Workspace, search: Search, node: Node, lane: Array, n_bins: int, rows: Array
) -> int:
    """Make one item of all rows that share a bin and a channel. Returns the number of items."""
    histogram, amount_histogram, width = space.histogram, space.amount_histogram, node.n_channels
    regression = node.criterion >= SQUARED_ERROR
    # Rows take turns between two cells, or each addition in a run of equal values would wait for
    # the one before.
    if regression:
        for at in range(len(rows)):
            place = unsigned(2 * lane[rows[at]] + (at & 1))
            histogram[place] += space.node_sample[at] << 32 | 1
            amount_histogram[place] += space.amounts[at]
    else:
        for at in range(len(rows)):
            packed = space.node_sample[at]
            place = unsigned(2 * (lane[rows[at]] * width + (packed >> 32)) + (at & 1))
            histogram[place] += packed << 32 | 1
    return _items_of_cells(space, search, node, n_bins)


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
    for at in range(len(rows)):
        codes[at] = code = lane[rows[at]]
        places[code] += 1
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
    elif (
        n_bins * node.n_channels <= _CELLS_PER_ROW * len(rows)
        and len(rows) >= _FEWEST_HISTOGRAM_ROWS
    ):
        n_items = _items_by_histogram(space, search, node, lane, n_bins, rows)
    elif len(rows) <= RANKED_ROWS:
        return _items_by_rank(space, search, node, lane, rows)
    else:
        n_items = _items_by_counting(space, search, node, lane, n_bins, rows)
    return n_items if (search.items[0] ^ search.items[n_items - 1]) >> BIN_SHIFT else 0
