"""The frontier of a tree that grows best first: the splits that are found, but not yet made.

It is a binary heap of node indices, with the split of the highest gain on top.
"""

from typing import NamedTuple

import numpy as np

from drf_flower.compiled import Array, inlined


class Frontier(NamedTuple):
    """One thread's memory for a frontier. The grower keeps its size."""

    heap: Array
    gains: Array  # by node
    splits: Array  # by node: its feature, its start, middle and stop in the rows, and its depth


def new_frontier(n_nodes: int) -> Frontier:
    """Memory for the frontier of any tree of up to `n_nodes`."""
    return Frontier(
        np.empty(n_nodes, np.int32), np.empty(n_nodes), np.empty((n_nodes, 5), np.int32)
    )


@inlined
def add_split(frontier: Frontier, size: int, node: int, gain: float, split: tuple[int, ...]) -> int:
    """Add the `split` of `node`, with its `gain`, to a `frontier` of `size`. Returns size + 1."""
    heap, gains, place = frontier.heap, frontier.gains, size
    gains[node] = gain
    for field in range(len(split)):
        frontier.splits[node, field] = split[field]
    while place and gains[heap[(place - 1) // 2]] < gain:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = node
    return size + 1


@inlined
def take_best(frontier: Frontier, size: int) -> int:
    """Remove the node of the highest gain from a `frontier` of `size`, and return it."""
    heap, gains = frontier.heap, frontier.gains
    best, last, place = heap[0], heap[size - 1], 0
    while 2 * place + 1 < size - 1:
        child = 2 * place + 1
        if child + 1 < size - 1 and gains[heap[child + 1]] > gains[heap[child]]:
            child += 1
        if gains[heap[child]] <= gains[last]:
            break
        heap[place], place = heap[child], child
    heap[place] = last
    return int(best)
