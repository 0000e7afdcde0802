"""What the grower reads, the memory that it works in, and where it leaves its trees.

Two numbers often share an int64, as high << 32 | low, so that one load or addition serves both:

    the sample          class << 32 | weight
    a node's sample     channel << 32 | weight
    a histogram's cell  weight << 32 | distinct rows

A histogram has its cells in the order of their bins, and within a bin by channel.
"""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import KEYS_AT_ONCE, Array
from drf_flower.forest.splitter import LANE_SIZE

RANKED_ROWS = 2 * KEYS_AT_ONCE  # up to here, two vector compares a row beat a counting sort
COPIES = 4  # of the histogram, among which a large node's rows take turns
COPY_GAP = 72  # empty cells after each copy: 64 are read at once, and 4 KiB apart would collide
NODE, LEAF, TABLE_ROW, ENTRY = range(4)  # the columns of Batch.starts


class Rules(NamedTuple):
    """TreeSettings as whole numbers. `min_split` and `min_leaf` count distinct rows."""

    criterion: int  # a value of splitter.CRITERIA
    max_depth: int
    max_features: int
    min_split: int
    min_leaf: int


class TrainingSet(NamedTuple):
    """What all trees and threads share, and only read."""

    codes: Array  # lanes × rows, from bin_rows
    lane_start: Array  # as in Bins
    lane_bins: Array
    targets: Array  # empty for classification, whose classes are in the sample
    feature_order: Array  # from which each tree starts its draws


class Workspace(NamedTuple):
    """One thread's memory for the tree that is growing."""

    features: Array  # a permutation, with those known to be constant in the node first
    spare: Array  # scratch for a node's rows, or for their codes
    node_sample: Array  # by position in the node: channel << 32 | weight
    amounts: Array  # by position in the node: weight × centred target
    row_cells: Array  # by position in a large node: what the row adds to a histogram's cell
    row_offsets: Array  # likewise: how far that cell is from the first one of its bin
    channel_of: Array  # by class; all -1 between uses
    class_of: Array  # by channel
    histogram: Array  # copies of a cell for each bin and channel; all zero between uses
    amount_histogram: Array  # two cells for each bin, which rows take in turns; likewise
    keys: Array  # what _items_by_rank compares
    stack: Array  # a waiting node's index, start and stop in the rows, depth, and constant features
    # By node: its code, then a split's left child, or a leaf's first entry and number of entries.
    linked_nodes: Array
    node_counts: Array  # by node, for leaves only: distinct rows and weight
    node_impurities: Array  # likewise: weight × impurity, for regression
    leaf_columns: Array  # the leaves' entries, in the order in which they were made
    leaf_values: Array


class Batch(NamedTuple):
    """Room for trees that grow one after another. The caller fills `samples`.

    The arrays from `nodes` on have the layout of Trees, with the trees end to end.
    """

    samples: Array  # trees × rows: class << 32 | weight, from sampling.draw_samples
    rows: Array  # by tree: those of its sample, each node's together and ascending
    gains: Array  # trees × features
    starts: Array  # by tree, and then the end: its first node, leaf, table row and entry
    nodes: Array
    leaf_sizes: Array
    leaf_columns: Array
    leaf_values: Array
    counts: Array  # for each leaf, with or without a row in the table, as in Workspace
    impurities: Array


def new_batch(n_trees: int, n_rows: int, n_features: int) -> Batch:
    """Room for any `n_trees` trees on `n_rows` × `n_features`."""
    n_leaves = n_trees * n_rows
    return Batch(
        samples=np.empty((n_trees, n_rows), np.int64),
        rows=np.empty((n_trees, n_rows + 1), np.uint32),
        gains=np.empty((n_trees, n_features)),
        starts=np.zeros((n_trees + 1, 4), np.int64),
        nodes=np.empty(2 * n_leaves, np.int32),
        leaf_sizes=np.empty(n_leaves, np.int32),
        leaf_columns=np.empty(2 * n_leaves, np.int32),
        leaf_values=np.empty(2 * n_leaves),
        counts=np.empty((n_leaves, 2), np.int32),
        impurities=np.empty(n_leaves),
    )


def new_workspace(n_rows: int, n_features: int, width: int, n_codes: int) -> Workspace:
    """Memory for any tree on `n_rows` × `n_features`, whose leaves hold `width` numbers.

    `n_codes` is how many a lane has, or the most that any wide codes have.
    """
    return Workspace(
        features=np.empty(n_features, np.int64),
        spare=np.empty(n_rows + 1, np.uint32),
        node_sample=np.empty(n_rows, np.int64),
        amounts=np.empty(n_rows),
        row_cells=np.empty(n_rows, np.int64),
        row_offsets=np.empty(n_rows, np.uint32),
        channel_of=np.full(width, -1, np.int64),
        class_of=np.empty(width + 1, np.int64),
        histogram=np.zeros(max(COPIES * LANE_SIZE, n_codes) * width + COPIES * COPY_GAP, np.int64),
        amount_histogram=np.zeros(2 * n_codes),
        keys=np.zeros(RANKED_ROWS + KEYS_AT_ONCE, np.int16),
        stack=np.empty((n_rows + 1, 5), np.int32),
        linked_nodes=np.empty((2 * n_rows, 3), np.int32),
        node_counts=np.empty((2 * n_rows, 2), np.int32),
        node_impurities=np.empty(2 * n_rows),
        leaf_columns=np.empty(2 * n_rows, np.int32),  # a clipped leaf of one row has two entries
        leaf_values=np.empty(2 * n_rows),
    )
