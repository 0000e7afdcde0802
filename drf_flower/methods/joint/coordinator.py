"""The coordinator's half of `joint`: it asks for histograms, and chooses the splits."""

import math
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import ROUND_BYTES, Layout, Scale
from drf_flower.federation.run import Conversation, CutShort, Run
from drf_flower.forest.binning import Bins
from drf_flower.forest.growth import feature_order
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.splitter import LANE_SIZE, new_search
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.methods.joint import binning
from drf_flower.methods.joint.carrier import SummingRun
from drf_flower.methods.joint.messages import Advance, Candidates, Histograms, NewTrees
from drf_flower.methods.joint.site import arrays_of, by_width, layout_of
from drf_flower.methods.joint.splitter import (
    HIGH,
    MAY_MISS,
    Decisions,
    Level,
    choose_candidates,
    decide,
)
from drf_flower.methods.joint.tree_batch import TreeBatch
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.study import Study

DEFAULT_DEPTH = 32
_SPARE_ROUNDS = 2  # for nodes that find no cut at first
_BATCH_BYTES = 2**30  # what the trees that grow together may take, at a site or the coordinator
_MOST_CANDIDATES = 2**24

Sent = TypeVar("Sent")
Received = TypeVar("Received")
Total = Callable[[Histograms, Layout], Generator[Sent, Received, list[Array]]]


def rounds(study: Study) -> int:
    return binning.ROUNDS + (study.tree.max_depth or DEFAULT_DEPTH) + _SPARE_ROUNDS


def tree_settings(given: TreeSettings) -> TreeSettings:
    """The `given` settings with a depth, since each level takes a round."""
    return replace(given, max_depth=given.max_depth or DEFAULT_DEPTH)


def _sample_share(growth: TreeSettings, total_rows: int) -> float:
    """The share of distinct rows that a bootstrap sample of this size would hold."""
    size = growth.max_samples or 1.0
    draws = size / total_rows if isinstance(size, int) else size
    return -math.expm1(-draws) if growth.bootstrap else 1.0


class JointGrower:
    """Grows trees through `total`, which sums a request over all sites or MPI ranks."""

    def __init__(
        self,
        schema: Schema,
        bins: Bins,
        scale: Scale,
        growth: TreeSettings,
        total_rows: int,
        seed: int,
        leaf_floor: int = 1,
    ) -> None:
        growth = tree_settings(growth)
        self.settings = growth.with_floor(leaf_floor, total_rows)
        self._schema, self._bins, self._scale, self._seed = schema, bins, scale, seed
        self._total_rows, self._share = total_rows, _sample_share(growth, total_rows)
        self._rules = self.settings.rules(total_rows, len(schema.columns))
        self._features = feature_order(schema)
        self._search = new_search((LANE_SIZE + 1) * schema.width, schema.width)
        self.batches: list[Trees] = []

    def grow(self, indices: range, total: Total[Sent, Received]) -> Generator[Sent, Received, None]:
        """Append the trees to `batches`. If CutShort passes through, it has those grown so far."""
        per_tree = self._total_rows * (4 + len(self._bins.edges) / 4)
        at_once = max(1, int(_BATCH_BYTES / per_tree))
        for first in range(0, len(indices), at_once):
            batch = TreeBatch(
                self._roots(indices[first : first + at_once]), self._schema, self._rules
            )
            try:
                yield from self._grow_batch(batch, indices[first], total)
            except CutShort:
                if batch.n_levels:
                    self.batches.append(batch.trees(self._bins, self._scale))
                raise
            self.batches.append(batch.trees(self._bins, self._scale))

    def _roots(self, indices: range) -> Level:
        n_trees, width = len(indices), self._schema.width
        reach = np.zeros((n_trees, len(self._bins.edges), 3), np.uint8)
        reach[:, :, HIGH], reach[:, :, MAY_MISS] = self._bins.lane_bins - 1, 1
        return Level(
            ids=np.arange(n_trees),
            keys=np.array([derive_seed("joint", self._seed, index) for index in indices]),
            depths=np.zeros(n_trees, np.int64),
            attempts=np.zeros(n_trees, np.int64),
            n_rows=np.full(n_trees, self._total_rows),
            amounts=np.zeros(n_trees, np.int64),
            class_start=np.arange(n_trees + 1) * width,
            classes=np.tile(np.arange(width, dtype=np.int32), n_trees),
            counts=np.zeros(n_trees * width, np.int64),
            reach=reach,
        )

    def _grow_batch(
        self, batch: TreeBatch, first_tree: int, total: Total[Sent, Received]
    ) -> Generator[Sent, Received, None]:
        level, rules, edges = batch.roots, self._rules, self._bins.edges
        edge_counts = (self._bins.lane_bins - 1).astype(np.int32)
        new_trees = NewTrees(
            first_tree, len(level.ids), self._share, edge_counts, edges[edges < np.inf], self._scale
        )
        step: dict[str, Any] = {"new_trees": new_trees}
        while len(level.ids) and batch.n_levels < rules.max_depth + _SPARE_ROUNDS:
            made, first_node = Decisions.blank(level), 0
            while first_node < len(level.ids):
                wanted = self._candidates(level, first_node, made)
                layout = layout_of(wanted, regression=self._schema.task.statistic == "sums")
                sums = by_width((yield from total(Histograms(wanted, **step), layout)))
                asked, cells = arrays_of(wanted), np.zeros(3, np.int64)
                if not decide(level, first_node, rules, asked, *sums, self._search, cells, made):
                    raise CutShort("The sites' sums contradict each other.")
                step, first_node = {}, first_node + len(wanted.widths)
            level, keep = batch.descend(level, made)
            step = {"advance": Advance(made.splits, keep)}

    def _candidates(self, level: Level, first: int, made: Decisions) -> Candidates:
        n_nodes, lane_start = len(level.ids) - first, self._bins.lane_start
        room = min(n_nodes * lane_start[-1], _MOST_CANDIDATES) + lane_start[-1]
        widths, n_candidates = (np.empty(n_nodes, np.int32) for _ in range(2))
        per_candidate = [np.empty(room, np.int32) for _ in range(4)]
        n_nodes, n_wanted = choose_candidates(
            level,
            first,
            self._rules,
            lane_start,
            self._features,
            np.empty_like(self._features),
            ROUND_BYTES,
            (widths, n_candidates, *per_candidate),
            made.retry,
        )
        starts = level.class_start[first : first + n_nodes + 1]
        return Candidates(
            first,
            widths[:n_nodes],
            np.diff(starts).astype(np.int32),
            n_candidates[:n_nodes],
            level.classes[starts[0] : starts[-1]],
            *(array[:n_wanted] for array in per_candidate),
        )


def prepare(run: SummingRun) -> Conversation[JointGrower]:
    """Agree the bins of `run`, and return the grower of its trees."""
    bins, scale = yield from binning.agree_bins(run)
    study = run.study
    return JointGrower(
        run.schema, bins, scale, study.tree, run.total_rows, study.seed, run.leaf_floor
    )


def train(run: Run) -> Conversation[dict[str, Forest]]:
    study, schema = run.study, run.schema
    grower = yield from prepare(run)
    record = Federation("joint")
    try:
        yield from grower.grow(range(study.n_trees), run.total)
    except CutShort as cause:
        if not grower.batches:
            raise
        run.note(f"The forest is cut short. {cause}")
        record = Federation("joint", cut_short=True)
    return {"joint": Forest.averaging(schema, Trees.join(grower.batches), record, grower.settings)}
