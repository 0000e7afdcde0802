"""The requests of `joint`."""

from typing import Annotated

import msgspec

from drf_flower.federation.fixed_point import Scale
from drf_flower.federation.protocol import Count, Summed, TreeCount
from drf_flower.packet import Floats, Ints, Words


class CountValues(Summed, frozen=True):
    """Split cell i of a column, 2**shifts[i] keys from lows[i] on, into 2**bits[i] equal parts."""

    columns: Ints  # ascending; the number of features stands for the target
    lows: Words
    shifts: Ints
    bits: Ints
    total_rows: Count


class NewTrees(msgspec.Struct, frozen=True, eq=False):
    """Start these trees, each with one open node that holds its sample of rows."""

    first_tree: Count
    n_trees: TreeCount
    share: Annotated[float, msgspec.Meta(gt=0, le=1)]
    edge_counts: Ints  # by lane
    edges: Floats
    scale: Scale


class Advance(msgspec.Struct, frozen=True, eq=False):
    """For each open node, its split code or 0, and which sides stay open (1 left, 2 right)."""

    splits: Ints
    keep: Ints


class Candidates(msgspec.Struct, frozen=True, eq=False):
    """The histograms wanted for the open nodes from `first_node` on.

    A code falls in slot (code - origin) // stride; a missing one in the candidate's last slot.
    """

    first_node: Count
    widths: Ints  # by node: 0, 1 or 2 for counts of 8, 16 or 32 bits
    n_classes: Ints
    n_candidates: Ints
    classes: Ints
    lanes: Ints  # by candidate
    origins: Ints
    strides: Ints
    slots: Ints


class Histograms(Summed, frozen=True):
    candidates: Candidates
    new_trees: NewTrees | None = None
    advance: Advance | None = None
