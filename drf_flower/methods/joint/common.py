"""What every site knows alike, and how each request moves it on.

This is the state machine that holds a coordinator to the protocol. It follows from the requests and
the sealed totals alone, never from a site's own rows, so a refusal here tells nothing of those.
"""

from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import MOST_ROUND_BYTES, bytes_of
from drf_flower.forest.trees import Trees
from drf_flower.methods.joint import survey
from drf_flower.methods.joint.building import build_trees
from drf_flower.methods.joint.candidates import CUT_SHIFT, draw_candidates
from drf_flower.methods.joint.census import Census, Coding, first_cells
from drf_flower.methods.joint.messages import LEAF, CountRoots, Decisions, Plan
from drf_flower.methods.joint.outline import Outline, trees_at_once
from drf_flower.packet import Ints
from drf_flower.schema import Schema

OUT_OF_ORDER = "the request is out of order"

Stage = Literal["surveying", "growing", "summing leaves", "between trees"]


class Common(msgspec.Struct, frozen=True, eq=False, dict=True):
    """The state of a run at every site. A step that is not allowed raises ValueError.

    Args:
        plan: The run's.
        stage: What the last request had the sites do.
        census: From the second request until the first tree.
        coding: From then on.
        outline: Of the trees that are growing.
        cuts: The winning candidate of each of their splits, >> CUT_SHIFT.
        next_tree: No tree before it may be started, so none is grown twice.
        finished: The trees that are built and verified.
    """

    plan: Plan
    stage: Stage = "surveying"
    census: Census | None = None
    coding: Coding | None = None
    outline: Outline | None = None
    cuts: Ints | None = None
    next_tree: int = 0
    finished: tuple[Trees, ...] = ()

    def surveyed(self, schema: Schema, seed: int, total: list[Array] | None) -> "Common":
        """After the `total` of a round of the survey, in a run of this `schema` and `seed`."""
        require(self.stage == "surveying" and total, OUT_OF_ORDER)
        assert total
        if self.census:
            return replace(self, census=self.census.refined(total))
        cells = first_cells(self.plan, schema)
        return replace(self, census=Census.of(total, self.plan, schema, seed, cells))

    @property
    def survey_is_done(self) -> bool:
        """Whether the survey has had all its rounds."""
        return bool(self.census and self.census.cells.n_rounds == survey.ROUNDS)

    def settled(self, schema: Schema, seed: int, total: list[Array] | None) -> "Common":
        """After the sealed `total` that ends the survey or some trees; otherwise as `surveyed`."""
        if self.stage == "between trees":
            return self
        if self.stage == "surveying":
            census = (common := self.surveyed(schema, seed, total)).census
            require(common.survey_is_done, OUT_OF_ORDER)
            assert census
            return Common(self.plan, "between trees", coding=Coding.of(census, self.plan, schema))
        require(self.stage == "summing leaves" and total, OUT_OF_ORDER)
        assert self.outline and self.coding and self.cuts is not None and total
        trees = build_trees(self.outline, self.cuts, self.coding, schema, total)
        finished = (*self.finished, trees)
        return replace(self, stage="between trees", outline=None, cuts=None, finished=finished)

    def started(self, request: CountRoots, schema: Schema) -> "Common":
        """With the roots of the trees in `request`, for this `schema`."""
        trees = range(request.first_tree, request.first_tree + request.n_trees)
        require(
            self.next_tree <= trees.start and trees.stop <= len(self.plan.all_trees), OUT_OF_ORDER
        )
        require(
            len(trees) <= trees_at_once(self.plan, schema), "too many trees are started at once"
        )
        outline, cuts = Outline.of_roots(self.plan, schema, trees), np.empty(0, np.int32)
        return replace(self, stage="growing", outline=outline, cuts=cuts, next_tree=trees.stop)

    def decided(self, decisions: Decisions, last: bool, n_jobs: int | None) -> "Common":
        """After `decisions`, which must leave no node open if and only if they are the `last`."""
        require(self.stage == "growing", OUT_OF_ORDER)
        assert self.outline and self.cuts is not None
        outline = self.outline.descend(decisions)
        require(last == (not len(outline.queue.nodes)), OUT_OF_ORDER)
        split = np.flatnonzero(decisions.picks > LEAF)
        slots = self.outline.asked.slot_start[split] + decisions.picks[split]
        winners = (self.candidates(n_jobs)[slots] >> CUT_SHIFT).astype(np.int32)
        stage: Stage = "summing leaves" if last else "growing"
        return replace(self, stage=stage, outline=outline, cuts=np.append(self.cuts, winners))

    def candidates(self, n_jobs: int | None) -> Array:
        """Those of the nodes that are asked for, drawn on `n_jobs` threads the first time."""
        assert self.outline and self.coding and self.cuts is not None
        if "drawn" not in vars(self):
            require(bytes_of(self.outline.asked.layout) <= MOST_ROUND_BYTES, "the sum is too large")
            secrets = self.coding.key, self.coding.features
            vars(self)["drawn"] = draw_candidates(*secrets, self.outline, self.cuts, n_jobs)
        slots: Array = vars(self)["drawn"]
        return slots
