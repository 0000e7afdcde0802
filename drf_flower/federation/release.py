"""What is taken off guarded sites' trees before anyone but the coordinator sees them."""

import hashlib

import numpy as np
from msgspec.structs import replace

from drf_flower.forest.sparse import starts_of
from drf_flower.forest.trees import Trees


def unmarked(trees: Trees) -> Trees:
    """`trees` without their sites' names, in an order that follows from their shapes alone.

    One site's trees, set against the others', show who is at that site far better than all do.
    """
    if not any(trees.sites):
        return trees
    shapes = np.split(trees.nodes, starts_of(trees.sizes)[1:-1])
    hashes = [hashlib.blake2b(nodes.data, digest_size=8).digest() for nodes in shapes]
    order = sorted(range(len(trees)), key=hashes.__getitem__)
    return replace(trees.take(order), sites=("",) * len(trees))
