"""The questions that the rest of the package asks of a task."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from drf_flower.compiled import Array
from drf_flower.table.columns import Label
from drf_flower.tasks.tally import Tally

# How a forest's leaves become its output. The first three take leaves of class shares.
Combiner = Literal["soft", "sv", "wv", "mean", "softmax", "curve"]
# What a node knows of its rows: how many are of each class, or their number and a sum.
Statistic = Literal["counts", "sums"]
# Blocks of rows, each with the node at which every tree puts them (trees × rows).
Reached = Iterable[tuple[slice, Array]]


class NodeTargets(NamedTuple):
    """What each row adds to the statistics of the nodes that it is in."""

    channels: Array  # the counter that the row adds to: its class, or 0
    amounts: Array  # the number that it adds to the sum; empty where nodes only count


class TreeScores(NamedTuple):
    """How each tree did on held-out rows. Higher is better."""

    accuracy: Array
    weighted_accuracy: Array
    vote_weights: Array  # trees × classes


class Task(msgspec.Struct, frozen=True):
    """One kind of target, as a schema binds it.

    In the methods below, `y` is the target as a user gives it, and `targets` is what `encode`
    makes of it. `outputs` has a forest's combined leaves, one item for each row.

    Args:
        classes: The labels that the forest can predict. A task without labels has none.
    """

    name: ClassVar[str]
    statistic: ClassVar[Statistic]
    criteria: ClassVar[tuple[str, ...]]  # for splits; the first is the default
    max_features: ClassVar[Literal["sqrt"] | float]  # the default
    combiners: ClassVar[tuple[Combiner, ...]]  # the first is the plain mean of leaves
    tally_type: ClassVar[type[Tally]]

    classes: tuple[Label, ...] = ()

    # Targets

    @classmethod
    def of(cls, y: Any) -> Self:
        """The task as `y` shows it.

        Raises WrongTask if `y` is a target of another kind.
        """
        raise NotImplementedError

    @classmethod
    def count_labels(cls, y: Any) -> dict[Label, int]:
        """The rows of each label in `y`, in order. A task without labels counts none."""
        return {}

    def check(self) -> None:
        """Raise ValueError unless a forest can be trained for this task as it stands."""
        raise NotImplementedError

    def encode(self, y: Any) -> Array:
        """`y` as an array with one item for each row."""
        raise NotImplementedError

    def usable(self, targets: Array) -> Array:
        """A mask of the `targets` that the task knows."""
        raise NotImplementedError

    @classmethod
    def strata(cls, y: Any) -> Array:
        """What hold-outs keep in proportion: integer groups, or floats that only order `y`."""
        raise NotImplementedError

    # Node statistics

    def node_targets(self, targets: Array) -> NodeTargets:
        """What the split search needs of `targets`. Rows that are not usable get any value."""
        raise NotImplementedError

    # Cells. A task may sort its targets into cells, whose scores depend on all rows. Nodes then sum
    # the scores, and a leaf holds its mean score and then each cell's share of its rows.

    @property
    def n_cells(self) -> int:
        """How many cells there are; 0 for a task without any."""
        return 0

    def cells(self, targets: Array) -> Array:
        """The cell of each of `targets`."""
        raise NotImplementedError

    def cell_scores(self, sizes: Array) -> Array:
        """The score of each cell, if the rows in the cells weigh `sizes`."""
        raise NotImplementedError

    # Leaves

    @property
    def width(self) -> int:
        """How many numbers a leaf holds."""
        raise NotImplementedError

    @property
    def explained_width(self) -> int:
        """How many of a leaf's numbers, counted from the first, get SHAP values."""
        return self.width

    def predictions(self, outputs: Array) -> Array:
        """What `predict` returns for these `outputs`."""
        raise NotImplementedError

    def details(self, outputs: Array) -> dict[str, Array]:
        """The named columns that stand beside the predictions for `outputs` in a table."""
        return {}

    def outputs_from(self, other: "Task", outputs: Array) -> Array:
        """The `outputs` of a forest that was trained for `other`, as if trained for this."""
        return outputs

    # TreeScores

    def score_trees(
        self, n_trees: int, reached: Reached, leaf_predictions: Array, targets: Array
    ) -> TreeScores:
        """Score each tree alone.

        Args:
            n_trees: The size of the forest.
            reached: The leaves that the held-out rows reach.
            leaf_predictions: By node, what a leaf would predict by itself.
            targets: Those of the held-out rows.
        """
        raise NotImplementedError

    def tally(
        self, outputs: Array, targets: Array, floor: int = 1, rival: Array | None = None
    ) -> Tally:
        """Count how a forest's `outputs` did against `targets`.

        Groups of under `floor` rows are withheld or merged. With the outputs of a `rival` forest
        on the same rows, the tally also holds the gain over it.
        """
        return self.tally_type.of(outputs, targets, floor, rival)
