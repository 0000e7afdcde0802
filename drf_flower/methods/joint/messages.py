"""The requests of `joint`, in the order in which they come, and the reply to the last."""

from typing import Annotated

import msgspec

from drf_flower.federation.protocol import Count, Name, Sealed, Summed, Sums, TreeCount
from drf_flower.federation.secure_sums import hash_of
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.packet import Ints, pack

_MOST_WITHOUT = 100  # trees that leave one site out
LEAF, DRAW_AGAIN = 0, -1  # the picks that are no candidate's index
INSIDE, OUTSIDE = 1, 2  # a split's two children: the rows that its candidate counted, and the rest


class Plan(msgspec.Struct, frozen=True):
    """The terms of a run. With the schema, they fix the size of every open sum.

    Args:
        n_trees: The size of the forest.
        tree: The settings of each tree.
        leaf_floor: The highest of the sites' floors.
        total_rows: The rows of all sites as they described them, which they check.
        weighted: Whether any site has sample weights.
        left_out: The sites, if further trees are to leave each of them out in turn.
        few_or_uneven: Those trees grow even where the rest are two sites, or one has most people.
        residuals: Whether the sites sum their residuals out of bag, for prediction intervals.
    """

    n_trees: TreeCount
    tree: TreeSettings
    leaf_floor: Annotated[int, msgspec.Meta(ge=1)]
    total_rows: Count
    weighted: bool = False
    left_out: tuple[Name, ...] = ()
    few_or_uneven: bool = False
    residuals: bool = False

    def trees_without(self, place: int) -> range:
        """The trees, after the model's, that lack the site at this `place` in `left_out`."""
        # Twice the model's in all, but no fewer each than score a row out of bag.
        n_trees = min(-(-self.n_trees // min(max(len(self.left_out) // 2, 2), 5)), _MOST_WITHOUT)
        return range(self.n_trees + place * n_trees, self.n_trees + (place + 1) * n_trees)

    @property
    def all_trees(self) -> range:
        """The model's trees, and those that leave a site out."""
        return range(self.trees_without(len(self.left_out)).start)


class Start(Sealed, frozen=True):
    """Asks for the census: the group secret, the classes' sizes and a first survey of the values.

    Args:
        plan: The terms.
        first_rows: Under the open policy, where each site's rows start among all rows.
    """

    plan: Plan
    first_rows: dict[str, Count] = msgspec.field(default_factory=dict)


class Survey(Sealed, frozen=True):
    """Asks for finer counts where the last survey found many values."""


class Decisions(msgspec.Struct, frozen=True, eq=False):
    """What the coordinator made of the last open sum.

    Args:
        picks: For each node in that sum, a candidate's index, LEAF or DRAW_AGAIN.
        sizes: For each split, the rows of its inside child and of its outside child.
        sides: For each class of each split node, the sum of INSIDE and OUTSIDE where it has rows.
    """

    picks: Ints
    sizes: Ints
    sides: Ints


class CountRoots(Summed, frozen=True):
    """Starts `n_trees` trees, numbered from `first_tree`, and asks for their roots' counts."""

    first_tree: Count
    n_trees: TreeCount


class CountNodes(Summed, frozen=True):
    """Brings the `decisions`, and asks for the counts of the nodes that are next."""

    decisions: Decisions


class SealLeaves(Sealed, frozen=True):
    """Brings the `decisions` that close the last open nodes, and asks for the leaves' sums."""

    decisions: Decisions


class Build(Summed, frozen=True):
    """Asks the site named `sender` for the trees, and all for their hash and any residuals."""

    sender: Name


class Built(Sums, frozen=True):
    """The residuals' counts, the `digest` of the model's trees, and from the sender the `trees`."""

    digest: Annotated[bytes, msgspec.Meta(max_length=32)]
    trees: Trees | None = None


def digest_of(trees: Trees) -> bytes:
    """The hash by which a site vouches for `trees`."""
    return hash_of(pack(trees))
