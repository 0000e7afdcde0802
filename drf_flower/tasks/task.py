"""The questions that the rest of the package asks of a task."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.table.columns import Label
from drf_flower.tasks.tally import Tally

# How a forest's leaves become its output. The first three take leaves of class shares.
Combiner = Literal["soft", "sv", "wv", "mean", "softmax", "curve"]
# What a node knows of its rows: how many are of each class, or their number and a sum.
Statistic = Literal["counts", "sums"]
# Blocks of rows, each with the node at which every tree puts them (trees × rows).
Reached = Iterable[tuple[slice, Array]]
# Times that rows were followed for, each with its number of people.
FollowUp = tuple[tuple[float, int], ...]

ALL = slice(None)
ONLY_SURVIVAL = "times and a horizon are for survival, with --time and --event"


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
        positive: The one that figures such as sensitivity are about, if it is named.
        times: For a task about time, the grid that its curves are known on.
        horizon: The time that its report is about, if it is named.
    """

    name: ClassVar[str]
    statistic: ClassVar[Statistic]
    criteria: ClassVar[tuple[str, ...]]  # for splits; the first is the default
    max_features: ClassVar[Literal["sqrt"] | float]  # the default
    min_samples_leaf: ClassVar[int] = 1  # the default
    combiners: ClassVar[tuple[Combiner, ...]]  # the first is the plain mean of leaves
    tally_type: ClassVar[type[Tally]]

    classes: tuple[Label, ...] = ()
    positive: Label | None = None
    times: tuple[float, ...] = ()
    horizon: float | None = None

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

    @classmethod
    def follow_up(cls, y: Any, floor: int = 1, rows: Array | slice = ALL) -> FollowUp:
        """What a site with this `floor` says of the times in these `rows` of `y`, if it has any."""
        return ()

    @classmethod
    def shared_times(cls, follow_ups: Iterable[FollowUp], guarded: bool) -> tuple[float, ...]:
        """The grid for sites with these `follow_ups`, which is coarser if any is `guarded`."""
        return ()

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

    def check_targets(self, targets: Array) -> None:
        """Raise ValueError if no forest can learn from `targets`, which are all that there are."""
        if self.n_cells:
            self.check_cells(np.bincount(self.cells(targets), minlength=self.n_cells), 1)

    def check_cells(self, sizes: Array, floor: int) -> None:
        """Raise ValueError unless trees under `floor` can learn from cells of these `sizes`."""
        raise NotImplementedError

    def merged_cells(self, sizes: Array, floor: int) -> Array:
        """The cell that takes each cell's people, given their `sizes`, so that it holds `floor`."""
        raise NotImplementedError

    def blurred(self, targets: Array, counted: Array, floor: int) -> Array:
        """`targets` as a guarded site's own trees may see them. `counted` masks one row a person.

        An extreme target would mark its leaves as a rare class does, so the `floor` most extreme
        ones at each end become the same.
        """
        ordered = np.sort(targets[counted])
        return np.asarray(targets.clip(ordered[floor - 1], ordered[-floor]))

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

    # Scores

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

    def empty_tally(self) -> Tally:
        """The tally of no rows."""
        raise NotImplementedError

    def tally(
        self,
        outputs: Array,
        targets: Array,
        floor: int = 1,
        rival: Array | None = None,
        people: Array | None = None,
    ) -> Tally:
        """Count how a forest's `outputs` did against `targets`.

        Args:
            outputs: The forest's.
            targets: The truth.
            floor: Above 1, each row must be a person, and figures are blurred as rounding.py says.
            rival: Another forest's outputs on the same rows. The tally then has the gain over it.
            people: Each row's person, numbered from 0, if some have several rows.
        """
        return self.empty_tally().counted(outputs, targets, floor, rival, people)

    def outcomes(self, targets: Array) -> tuple[list[str], Array]:
        """For a cohort table: the kinds of outcome, if any, and the kind of each of `targets`."""
        return [], targets

    def amounts(self, targets: Array) -> Array | None:
        """For a cohort table: the number in each of `targets`, if there is one."""
        return None
