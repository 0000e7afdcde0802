"""A forest: trees, the schema of their input, how their leaves combine, and where it came from."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal, Self, get_args

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest.predictor import LeafVotes, PackedTrees, find_leaves, pack_trees, sum_votes
from drf_flower.forest.residuals import Residuals
from drf_flower.forest.sparse import SparseRows, starts_of
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.forest.votes import VoteScale, banded_scale, bands_of, exponents_of, mean_of
from drf_flower.schema import Schema
from drf_flower.table.columns import Label
from drf_flower.tasks.task import Combiner, TreeScores

Voting = Literal["soft", "sv", "wv"]

# What a share of 1 counts. It is divisible by 1 to 16, so the shares of small leaves tie exactly.
_WHOLE_VOTE = 4 * 720_720
_LEAVES_AT_ONCE = 2**23  # 32 MiB in each block that `reached` yields


def parse_voting(voting: object) -> Voting:
    """The name of the `voting` rule in lower case, or a ValueError."""
    known: tuple[Voting, ...] = ("soft", "sv", "wv")
    for name in known:
        if name == str(voting).lower():
            return name
    raise ValueError(f"voting must be one of {list(known)}, not {voting!r}")


class Federation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a forest was trained across sites. Tuples have one item for each of `sites`."""

    method: str
    sites: tuple[str, ...] = ()
    rounds: int = 0
    upload_bytes: tuple[int, ...] = ()
    trees_per_site: tuple[int, ...] = ()
    site_classes: dict[str, tuple[Label, ...]] = {}
    left_out: dict[str, str] = {}  # site name: reason
    notes: tuple[str, ...] = ()
    epsilon: float | None = None
    delta: float | None = None
    honest_sites: int = 1  # how many sites' noise ε and δ rest on
    cut_short: bool = False


class Forest(msgspec.Struct, frozen=True, eq=False, dict=True, forbid_unknown_fields=True):
    """A trained forest. Methods that take `values` want rows from table.encoding.encode.

    Args:
        schema: The columns that it reads, and its task.
        trees: Its trees.
        combiner: How their leaves become an output.
        bias: For "softmax", each class's score before any tree.
        temperature: For "softmax", probabilities follow bias + sum of leaves / temperature.
        federation: How it was trained across sites, if it was.
        grown_with: The settings of its trees, if known. They are a record, and shape no prediction.
        residuals: How far off its predictions of a number were out of bag, if that is known.
    """

    schema: Schema
    trees: Trees
    combiner: Combiner = "soft"
    bias: tuple[float, ...] = ()
    temperature: float = 1.0
    federation: Federation | None = None
    grown_with: TreeSettings | None = None
    residuals: Residuals | None = None

    @classmethod
    def averaging(
        cls,
        schema: Schema,
        trees: Trees,
        federation: Federation | None = None,
        grown_with: TreeSettings | None = None,
    ) -> Self:
        """The forest that takes the plain mean of the leaves of `trees`, for `schema`'s task.

        `federation` and `grown_with` are its records, as in the class.
        """
        combiner = schema.task.combiners[0]
        return cls(schema, trees, combiner, federation=federation, grown_with=grown_with)

    def without_records(self) -> Self:
        """Only what shapes a prediction, without the records of how it was trained and did."""
        return replace(self, federation=None, grown_with=None, residuals=None)

    @property
    def has_shares(self) -> bool:
        """Whether leaves hold class shares, and not values or log scores."""
        return self.combiner in get_args(Voting)

    def check(self) -> None:
        """Raise ValueError unless this forest is whole. Call it on any that comes from outside."""
        schema, scores = self.schema, self.combiner == "softmax"
        require(self.combiner in schema.task.combiners, "the task is inconsistent")
        require(len(self.bias) == scores * schema.width, "the bias has the wrong size")
        usable = all(abs(value) < 1e100 for value in self.bias) and self.temperature > 1e-100
        require(usable and self.temperature < 1e100, "the bias or temperature is out of range")
        self.trees.check(len(schema.columns), schema.width, self.has_shares)
        if self.residuals:
            self.residuals.check()

    @property
    def leaf_exponents(self) -> list[int]:
        """All that `scale_for` needs to know of these trees' leaves."""
        return [] if self.has_shares else exponents_of(self.trees.leaves.values)

    def scale_for(self, exponents: Iterable[int], n_trees: int) -> VoteScale:
        """The scale of votes for a forest like this, of `n_trees` with these leaf `exponents`."""
        if self.has_shares:
            return (_WHOLE_VOTE,)
        scale = banded_scale(exponents, n_trees)
        # Tiny log scores or shares change nothing.
        return scale if self.combiner == "mean" else scale[:1]

    @cached_property
    def vote_scale(self) -> VoteScale:
        """What a leaf value of 1 counts. Totals are integers, so their order cannot matter."""
        return self.scale_for(self.leaf_exponents, len(self.trees))

    @cached_property
    def _leaf_classes(self) -> Array:
        """The largest column of each row of the leaf table; the first on a tie."""
        leaves = self.trees.leaves
        if not len(leaves.values):
            return np.zeros(len(leaves.sizes), np.int32)
        firsts = starts_of(leaves.sizes)[:-1]
        is_largest = leaves.values == np.repeat(
            np.maximum.reduceat(leaves.values, firsts), leaves.sizes
        )
        return np.minimum.reduceat(np.where(is_largest, leaves.columns, self.schema.width), firsts)

    def leaf_predictions(self) -> Array:
        """By node, the class that a leaf of shares votes for, or else the leaf's first value."""
        nodes = self.trees.nodes
        predictions: Array
        if self.has_shares:
            predictions = -1 - nodes
            predictions[nodes == 0] = self._leaf_classes
        else:
            predictions = np.zeros(len(nodes))
            predictions[nodes == 0] = self.trees.leaves.first_column().dense(1)[:, 0]
        return predictions

    def leaf_votes(self, scale: VoteScale, n_trees: int) -> LeafVotes:
        """What each leaf adds to the totals at `scale`, in a whole forest of `n_trees`.

        The rows of the leaf table come first. Leaves of one class follow: by class, and under
        weighted voting by tree and class.
        """
        trees, width = self.trees, self.schema.width
        leaves, pure = trees.leaves, np.ones((1, width))
        if self.combiner in ("sv", "wv"):
            votes, weights = self._leaf_classes, np.ones(len(leaves.sizes))
            if self.combiner == "wv":
                pure = trees.vote_weights.dense(width)
                tree_of_leaf = np.repeat(np.arange(len(trees)), trees.sizes)[trees.nodes == 0]
                weights = pure[tree_of_leaf, votes]
            leaves = SparseRows(np.ones(len(votes), np.int32), votes, weights)
        units: Array | float = scale[0]
        if not self.has_shares:
            pure = np.ones((0, width))
        if len(scale) > 1:  # leaves of one number, whose totals have a column for each band
            leaves = replace(leaves, columns=bands_of(leaves.values, scale, n_trees))
            units = np.take(scale, leaves.columns)
        sizes = np.append(leaves.sizes, np.ones(pure.size, np.int32))
        return LeafVotes(
            starts_of(sizes),
            np.append(leaves.columns, np.tile(np.arange(width), len(pure))).astype(np.int32),
            np.rint(np.append(leaves.values, pure) * units).astype(np.int64),
            bool((sizes == 1).all()),
        )

    def vote_numbers(self) -> Array:
        """By node, which of `leaf_votes` a leaf casts. A split's item means nothing."""
        trees, n_rows = self.trees, len(self.trees.leaves.sizes)
        numbers = n_rows - 1 - trees.nodes
        if self.combiner == "wv":
            numbers += np.repeat(self.schema.width * np.arange(len(trees)), trees.sizes)
        numbers[trees.nodes == 0] = np.arange(n_rows)
        return numbers

    @cached_property
    def _votes(self) -> LeafVotes:
        return self.leaf_votes(self.vote_scale, len(self.trees))

    @cached_property
    def _risk_votes(self) -> LeafVotes:
        trees = replace(self.trees, leaves=self.trees.leaves.first_column())
        return replace(self, trees=trees).leaf_votes(self.vote_scale, len(trees))

    @cached_property
    def _packed_by_vote(self) -> PackedTrees:
        return pack_trees(self.trees, self.vote_numbers())

    @cached_property
    def _packed_by_node(self) -> PackedTrees:
        return pack_trees(self.trees, np.arange(len(self.trees.nodes), dtype=np.int32))

    def _checked(self, values: Array) -> Array:
        fits = values.ndim == 2 and values.shape[1] == len(self.schema.columns)
        require(fits and values.dtype in (np.float32, np.float64), "the rows are not encoded")
        return values

    def totals(
        self, values: Array, n_jobs: int | None = 1, whole: tuple[VoteScale, int] | None = None
    ) -> Array:
        """The summed votes for `values`, on `n_jobs` threads: integers, by row and class or band.

        If this is a part of a forest, `whole` has that one's scale and number of trees. The totals
        of all parts then add up to its own.
        """
        scale, n_trees = whole or (self.vote_scale, len(self.trees))
        if self.has_shares or (scale, n_trees) == (self.vote_scale, len(self.trees)):
            votes = self._votes
        else:
            votes = self.leaf_votes(scale, n_trees)
        width = self.schema.width * len(scale)
        return sum_votes(self._packed_by_vote, votes, self._checked(values), width, n_jobs)

    def combine(self, totals: Array, n_trees: int | Array, scale: VoteScale) -> Array:
        """The outputs from the `totals`, at `scale`, of `n_trees`: one count, or one a row."""
        if self.combiner == "curve":
            return np.asarray(totals / (scale[0] * np.reshape(n_trees, (-1, 1))))
        if self.combiner == "mean":
            return mean_of(totals, scale, n_trees)
        if self.combiner == "softmax":
            scores = totals / scale[0] / self.temperature + self.bias
            totals = np.exp(scores - scores.max(axis=1, keepdims=True))
        elif self.combiner == "wv":
            totals = totals + ~totals.any(axis=1, keepdims=True)  # no vote had weight: a tie
        return np.asarray(totals / np.einsum("rc->r", totals)[:, None])

    def outputs(self, values: Array, n_jobs: int | None = 1) -> Array:
        """Class probabilities for `values`, or one number a row, on `n_jobs` threads."""
        return self.combine(self.totals(values, n_jobs), len(self.trees), self.vote_scale)

    def risks(self, values: Array, n_jobs: int | None = 1) -> Array:
        """The first column of a survival forest's `outputs`, without the work of adding curves.

        It is for `values`, on `n_jobs` threads.
        """
        totals = sum_votes(self._packed_by_vote, self._risk_votes, self._checked(values), 1, n_jobs)
        return self.combine(totals, len(self.trees), self.vote_scale)[:, 0]

    def out_of_bag(
        self, values: Array, in_bag: Array, n_jobs: int | None = 1
    ) -> tuple[Array, Array]:
        """A mask of the `values` that any tree did not grow on, and those trees' outputs for them.

        `in_bag` masks, as trees × rows, which rows each tree grew on.
        """
        require(in_bag.shape == (len(self.trees), len(values)), "the samples do not match the rows")
        in_bag, scale = np.ascontiguousarray(in_bag, bool), self.vote_scale
        values, width = self._checked(values), self.schema.width * len(scale)
        totals = sum_votes(self._packed_by_vote, self._votes, values, width, n_jobs, in_bag)
        n_trees = len(self.trees) - in_bag.sum(axis=0)
        scored = n_trees > 0
        return scored, self.combine(totals[scored], n_trees[scored], scale)

    def interval(self, predictions: Array, coverage: float) -> tuple[Array, Array]:
        """Bounds around `predictions` that hold this share, the `coverage`, of their targets."""
        if self.residuals is None:
            raise ValueError(
                "this model has no residuals, from which intervals follow: a fit on enough rows "
                'with bootstrap=True gives them, and so does federate by "joint"'
            )
        return self.residuals.interval(predictions, coverage)

    def reached(self, values: Array, n_jobs: int | None = 1) -> Iterator[tuple[slice, Array]]:
        """Blocks of `values`, each with the node at which every tree puts them: trees × rows.

        Nodes are indices into `trees.nodes`. The walk uses `n_jobs` threads.
        """
        step = max(128, _LEAVES_AT_ONCE // len(self.trees))
        for first in range(0, len(values), step):
            rows = slice(first, first + step)
            yield rows, find_leaves(self._packed_by_node, self._checked(values)[rows], n_jobs)

    def score_trees(self, values: Array, targets: Array, n_jobs: int | None = 1) -> TreeScores:
        """How each tree does alone on the held-out `values` and their encoded `targets`.

        The walk uses `n_jobs` threads.
        """
        require(len(values) == len(targets), "the rows and their targets do not match")
        reached, task = self.reached(values, n_jobs), self.schema.task
        return task.score_trees(len(self.trees), reached, self.leaf_predictions(), targets)

    def feature_importances(self) -> Array:
        """Each feature's share of the decrease in impurity, averaged over trees."""
        shares = self.trees.importances
        totals = np.bincount(shares.columns, shares.values, len(self.schema.columns))
        return np.asarray(totals / (totals.sum() or 1.0))
