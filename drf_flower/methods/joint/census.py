"""What the sites agree before any tree grows, from sealed sums that the coordinator never reads.

The first sum is the census: the group secret, how many people there are in all and of each class
and category, and which columns have missing values. It and the next ones survey the values.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import count_type
from drf_flower.federation.policy import LEAST_MASKED_SITES
from drf_flower.forest.binning import EDGES_PER_LANE, Bins, empty_bins
from drf_flower.forest.growth import feature_order
from drf_flower.forest.rare import rare_classes
from drf_flower.forest.sparse import starts_of
from drf_flower.methods.joint.binning import place_round_edges
from drf_flower.methods.joint.candidates import Features
from drf_flower.methods.joint.carrier import JointRows
from drf_flower.methods.joint.draws import KEY_BYTES, derive_key
from drf_flower.methods.joint.messages import Plan
from drf_flower.methods.joint.sampling import People
from drf_flower.methods.joint.survey import ValueCells
from drf_flower.methods.joint.targets import MOST_WEIGHT, CellCoding, TargetCoding
from drf_flower.packet import Floats, Ints
from drf_flower.schema import Schema
from drf_flower.tasks.rounding import in_steps

_NO_SHARE = bytes(KEY_BYTES)
_RARE_CHANNELS = 4  # more rare classes than this share channels, to keep the survey small


def first_cells(plan: Plan, schema: Schema) -> ValueCells:
    """The start of the survey of `plan`. The target and the weight follow `schema`'s columns."""
    surveyed = [column.kind != "category" for column in schema.columns]
    surveyed += [schema.task.statistic == "sums" and not schema.task.n_cells, plan.weighted]
    n_bins = plan.tree.max_bins or max(EDGES_PER_LANE, 2 * len(schema.classes))
    columns = np.flatnonzero(surveyed).astype(np.int32)
    return ValueCells.unknown(columns, plan.total_rows, plan.leaf_floor, n_bins)


def _category_start(schema: Schema) -> Array:
    return starts_of(np.array([len(column.categories) for column in schema.columns]))


def _blocks(rows: JointRows, mask: Array) -> Iterator[tuple[Array, slice, Array]]:
    """Each block of `rows`, its place, and the numbers within it of the rows in `mask`."""
    done = 0
    for values in rows.blocks():
        place = slice(done, done := done + len(values))
        yield values, place, np.flatnonzero(mask[place])


def _other_pieces(rows: JointRows, people: People) -> Iterator[tuple[Array, int, Array, Array]]:
    """The targets and the weights, as the survey takes them."""
    n_columns, no_channels = len(rows.schema.columns), np.zeros(len(rows.targets), np.int64)
    if len(amounts := rows.schema.task.node_targets(rows.targets).amounts):
        yield amounts[:, None], n_columns, np.flatnonzero(people.surveyed), no_channels
    weights = np.ones(len(rows.targets)) if rows.weights is None else rows.weights
    yield weights[:, None], n_columns + 1, np.flatnonzero(people.surveyed), no_channels


def count_census(rows: JointRows, people: People, plan: Plan, cells: ValueCells) -> list[Array]:
    """The part of `rows`, with these `people`, in the first sum of `plan`, which counts `cells`."""
    schema, category_start = rows.schema, _category_start(rows.schema)
    missing, categories = np.zeros(len(schema.columns), int), np.zeros(category_start[-1], int)

    def pieces() -> Iterator[tuple[Array, int, Array, Array]]:
        for values, place, surveyed in _blocks(rows, people.surveyed):
            blanks = np.isnan(values)
            if blanks.any():
                missing[:] += np.count_nonzero(blanks[people.training[place]], axis=0)
            for at in np.flatnonzero(np.diff(category_start)):
                codes, counts = values[surveyed, at], categories[slice(*category_start[at:][:2])]
                counts += np.bincount(codes[codes >= 0].astype(np.intp), minlength=len(counts))
            yield values, 0, surveyed, np.zeros(len(values), np.int64)
        yield from _other_pieces(rows, people)

    survey = cells.count(pieces())
    # An open site adds nothing, so the secret of open sites follows from the seed alone.
    share = derive_key(rows.secret, "group", rows.seed, rows.name) if rows.secret else _NO_SHARE
    # A guarded site describes its size rounded up, by no more than this.
    n_rows, slack = len(rows.targets), (len(rows.targets) // 10 + 10) * rows.policy.screens
    sizes = [n_rows, n_rows + slack, np.count_nonzero(people.training), people.count]
    by_site = [in_steps(people.count, plan.leaf_floor) * (at == rows.name) for at in plan.left_out]
    by_cell, task = np.zeros(0, int), schema.task
    if task.n_cells:
        by_cell = np.bincount(task.cells(rows.targets[people.surveyed]), minlength=task.n_cells)
    tallies = np.concatenate([people.by_class(rows), missing, by_cell, categories])
    return [
        np.frombuffer(share, np.uint8).copy(),
        np.array(sizes + by_site, np.uint64),
        tallies.astype(count_type(plan.total_rows)),
        *survey,
    ]


def _may_sum(people: Array, plan: Plan) -> bool:
    """Whether sites with so many `people` each could run `plan` by themselves."""
    if plan.few_or_uneven:
        return bool(np.count_nonzero(people) >= 2)
    return bool(np.count_nonzero(people) >= LEAST_MASKED_SITES and 2 * people.max() <= people.sum())


class Census(msgspec.Struct, frozen=True, eq=False):
    """The pooled counts so far.

    Args:
        key: The group's, from which candidates are drawn.
        n_people: In all.
        class_sizes: The people of each class, or 0 where they are under the floor.
        has_missing: By column: whether some values are missing and some are not.
        category_sizes: The people of each category of each column.
        cells: The survey.
        cell_sizes: The people in each of the task's cells, if it has any.
        can_leave: For each site in the plan's `left_out`, whether the rest may grow by themselves.
    """

    key: bytes
    n_people: int
    class_sizes: Ints
    has_missing: Ints
    category_sizes: Ints
    cells: ValueCells
    cell_sizes: Ints
    can_leave: tuple[bool, ...]

    @classmethod
    def of(
        cls, total: list[Array], plan: Plan, schema: Schema, seed: int, cells: ValueCells
    ) -> Self:
        """From the `total` of `count_census`, which counted `cells` for `plan` and `schema`.

        `seed` is the run's. A run that cannot go on is a ValueError.
        """
        secret, (n_rows, most_rows, n_training, n_people, *by_site), tallies, *survey = total
        require(n_rows <= plan.total_rows <= most_rows, "the coordinator misstated the sites' size")
        require(n_people >= plan.leaf_floor, "the sites have too few people to grow a tree")
        ends = np.cumsum([max(len(schema.classes), 1), len(schema.columns), schema.task.n_cells])
        class_sizes, missing, cell_sizes, category_sizes = np.split(tallies.astype(np.int32), ends)
        if schema.task.n_cells:
            schema.task.check_cells(cell_sizes, plan.leaf_floor)
        class_sizes[class_sizes < plan.leaf_floor] = 0
        if plan.leaf_floor > 1 and np.count_nonzero(class_sizes) < min(len(schema.classes), 2):
            raise ValueError(
                f"fewer than two classes have {plan.leaf_floor} people over all sites, so a model "
                "could tell none apart"
            )
        has_missing = ((missing > 0) & (missing < n_training)).astype(np.int32)
        n_channels = 1 + min(len(rare_classes(class_sizes)), _RARE_CHANNELS)
        cells = msgspec.structs.replace(cells.refined(survey), n_channels=n_channels)
        key = derive_key(secret.tobytes(), "cuts", seed, plan.tree, plan.leaf_floor)
        people = np.array(by_site, np.int64)
        can_leave = tuple(_may_sum(np.delete(people, at), plan) for at in range(len(people)))
        counts = class_sizes, has_missing, category_sizes
        return cls(key, int(n_people), *counts, cells, cell_sizes, can_leave)

    def count_survey(self, rows: JointRows, people: People) -> list[Array]:
        """The part of `rows`, with these `people`, in the survey's next sum."""
        rare, channel_of = rare_classes(self.class_sizes), np.zeros(len(self.class_sizes), np.int64)
        channel_of[rare] = 1 + np.arange(len(rare)) * (self.cells.n_channels - 1) // (
            len(rare) or 1
        )
        channels = channel_of[rows.schema.task.node_targets(rows.targets).channels]

        def pieces() -> Iterator[tuple[Array, int, Array, Array]]:
            if len(self.cells.parts.columns):  # or else nothing is left to find, and no row is read
                for values, place, surveyed in _blocks(rows, people.surveyed):
                    yield values, 0, surveyed, channels[place]
                yield from _other_pieces(rows, people)

        return self.cells.count(pieces())

    def refined(self, total: list[Array]) -> Self:
        """The census after one more `total` of the survey."""
        return msgspec.structs.replace(self, cells=self.cells.refined(total))


class Coding(msgspec.Struct, frozen=True, eq=False, dict=True):
    """How every site turns its rows into what is counted.

    Args:
        key: The group's, from which candidates are drawn.
        class_sizes: The people of each class. One with none does not train.
        edges: Bins.edges, flattened.
        features: What can be cut.
        targets: Set for a numeric target.
        weight_step: Weights are summed as whole numbers of it.
        task_cells: Set for a task with cells.
        can_leave: As in the census.
    """

    key: bytes
    class_sizes: Ints
    edges: Floats
    features: Features
    targets: TargetCoding | None
    weight_step: float
    task_cells: CellCoding | None
    can_leave: tuple[bool, ...]

    @classmethod
    def of(cls, census: Census, plan: Plan, schema: Schema) -> Self:
        """From the finished `census` of `plan` and `schema`."""
        bins, cells = empty_bins(schema, plan.tree.max_bins), census.cells
        category_start, n_columns = _category_start(schema), len(schema.columns)
        for at, column in enumerate(schema.columns):
            if column.kind == "category":
                sizes = census.category_sizes[category_start[at] : category_start[at + 1]]
                lows = highs = np.flatnonzero(sizes).astype(np.float64)
                counts = sizes[sizes > 0, None]
            else:
                lows, highs, counts = cells.of_column(at)
            lanes = bins.edges[bins.lane_start[at] : bins.lane_start[at + 1]]
            place_round_edges(lows, highs, counts, plan.leaf_floor, plan.tree.max_bins, lanes)
        n_edges, order = bins.n_edges, feature_order(schema)
        varying = order[(n_edges + census.has_missing)[order] > 0]
        by_feature = varying, bins.lane_start, n_edges, census.has_missing, bins.lane_features
        features = Features(*(array.astype(np.int32) for array in by_feature))
        targets = task_cells = None
        if schema.task.n_cells:
            task_cells = CellCoding.of(schema.task, census.cell_sizes, plan.leaf_floor)
            targets = task_cells.of_scores(plan.leaf_floor, plan.weighted)
        elif schema.task.statistic == "sums":
            lows, highs, counts = cells.of_column(n_columns)
            targets = TargetCoding.of(lows, highs, counts[:, 0], plan.leaf_floor, plan.weighted)
        heaviest = cells.of_column(n_columns + 1)[1].max(initial=1e-300)
        weight_step = math.ldexp(1 / MOST_WEIGHT, math.frexp(heaviest)[1])
        edges = bins.edges.ravel()
        of_targets = targets, weight_step, task_cells
        return cls(census.key, census.class_sizes, edges, features, *of_targets, census.can_leave)

    @cached_property
    def bins(self) -> Bins:
        """The agreed bins."""
        lane_start = self.features.lane_start.astype(np.int64)
        return Bins(self.edges.reshape(lane_start[-1], -1), lane_start)

    @cached_property
    def lane_bins(self) -> Array:
        """Those of `bins`, worked out once."""
        return self.bins.lane_bins

    @property
    def leaf_targets(self) -> TargetCoding | None:
        """`targets`, if leaves sum their digits. With cells, they count those instead."""
        return None if self.task_cells else self.targets

    def whole_weights(self, rows: JointRows) -> Array:
        """The weights of `rows` in steps. None above zero is rounded down to it."""
        weights = np.ones(len(rows.targets)) if rows.weights is None else rows.weights
        return np.asarray(np.rint(weights / self.weight_step).clip(1, MOST_WEIGHT), np.uint32)
