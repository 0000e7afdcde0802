"""A site: it answers requests from its own rows, under its own policy."""

import os
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation import masks, refit, value_counts
from drf_flower.federation.frontier import Frontier, bin_for, sum_histograms
from drf_flower.federation.holding import Encoded, SiteTable, log
from drf_flower.federation.messages import (
    PROTOCOL,
    Answer,
    Ask,
    Calibrate,
    CountValues,
    Describe,
    Description,
    Evaluation,
    Finish,
    Greeting,
    Grow,
    Histograms,
    Name,
    Refusal,
    Refused,
    Release,
    Reply,
    SiteTrees,
    SumLeaves,
    Summed,
    Sums,
)
from drf_flower.federation.policy import LEAST_MASKED_SITES, SUMMING_METHODS, SitePolicy
from drf_flower.federation.private_site import OwnPrivacy, PrivateSite
from drf_flower.forest.binning import bin_rows
from drf_flower.forest.conversion import convert_trees
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.storage import save_forest
from drf_flower.forest.trees import Trees
from drf_flower.packet import Packet, pack, unpack
from drf_flower.privacy.budget import NOTHING, Cost
from drf_flower.privacy.releases import Misfit
from drf_flower.seeds import derive_seed
from drf_flower.table.reading import Reading


class RunState(msgspec.Struct):
    """All that a site remembers between the requests of one run. It never leaves the site."""

    run: str = ""
    private_key: bytes = b""
    peers: dict[str, bytes] | None = None
    last_summed_round: int = 0
    fingerprint: int | None = None
    frontier: Frontier | None = None
    evaluated: bool = False
    spent: Cost = NOTHING


class Site:
    """`estimator` is a scikit-learn forest to grow with; `out` is where to keep the final model."""

    def __init__(
        self,
        name: str | int,
        X: Any,
        y: Any,
        policy: SitePolicy,
        *,
        estimator: Any = None,
        reading: Reading | None = None,
        out: str | os.PathLike[str] | None = None,
        n_jobs: int | None = -1,
        own_privacy: OwnPrivacy | None = None,
    ) -> None:
        self.name: str = msgspec.convert(str(name), Name)
        self.policy, self.estimator, self.reading = policy, estimator, reading
        self.out, self.n_jobs = out, n_jobs
        self.state = RunState()
        self._table = X, y
        self._private = PrivateSite(self.name, X, y, policy, own_privacy)
        self._encoded: Encoded | None = None
        self._joint_rows: tuple[object, Array, Array] | None = None

    @cached_property
    def holding(self) -> SiteTable:
        return SiteTable(self.name, *self._table, self.policy)

    @cached_property
    def secret(self) -> bytes:
        return self.policy.load_secret()

    def reply(self, packet: Packet, local: Ask | None = None) -> Packet:
        """The answer to a packed Ask. Only a Refused error's text goes into it.

        Any other error is logged here. A caller in this process, who may see the rows, passes the
        unpacked ask as `local` and gets the error itself.
        """
        ask = local
        try:
            ask = local or self._read(packet)
            reply = self.answer(ask, packet)
        except Refused as refusal:
            reply = Refusal(str(refusal)[:1000])
        except Exception:
            if local:
                raise
            log.exception("Site %s could not answer.", self.name)
            reply = Refusal("it met an error, which its own log explains")
        answer = pack(Answer(PROTOCOL, self.name, reply))
        self._record(ask, reply, answer.nbytes)
        return answer

    def _read(self, packet: Packet) -> Ask:
        try:
            ask: Ask = unpack(packet, Ask)
            protocol = ask.protocol
        except ValueError:
            protocol = unpack(packet, Greeting).protocol
            if protocol == PROTOCOL:
                raise
        if protocol != PROTOCOL:
            raise Refused(f"it speaks protocol {PROTOCOL}, and the coordinator {protocol}")
        return ask

    def _record(self, ask: Ask | None, reply: Reply, size: int) -> None:
        entry = {
            "site": self.name,
            "run": ask and ask.run,
            "request": ask and type(ask.request).__name__,
            "reply": type(reply).__name__,
            "bytes": size,
        } | ({"reason": reply.reason} if isinstance(reply, Refusal) else {})
        log.info("Replied: %s", entry)
        if self.policy.folder is not None:
            with self.policy.file("replies.jsonl").open("ab") as file:
                file.write(msgspec.json.encode({"time": datetime.now(UTC)} | entry) + b"\n")

    def answer(self, ask: Ask, packet: Packet) -> Reply:
        request = ask.request
        if isinstance(request, Describe) and ask.run != self.state.run:
            self.state = RunState(ask.run, evaluated=self.state.evaluated)
        if isinstance(request, Finish):
            return self.finish(ask, request)
        if self._private.handles(ask) or isinstance(request, Release):
            return self._answer_privately(ask)
        if isinstance(request, Describe):
            return self.describe(request)
        if isinstance(request, Grow):
            return self.grow(ask, request)
        return self._sum(ask, request, packet)

    def _answer_privately(self, ask: Ask) -> Reply:
        spending = self._private.spending(ask, self.state.spent)
        try:
            return self._private.answer(ask, spending)
        except Misfit as misfit:
            raise Refused(str(misfit)) from None
        finally:
            self.state.spent = spending.spent

    def encoded(self, ask: Ask) -> Encoded:
        if ask.schema is None:
            raise Refused("the request has no schema")
        parts = () if self.secret else (ask.seed, self.name)
        seed = derive_seed("hold-out", *parts, secret=self.secret)
        if not self._encoded or (self._encoded.schema, self._encoded.seed) != (ask.schema, seed):
            self._encoded = self.holding.encode(ask.schema, seed)
        return self._encoded

    def _check_allowed(self, method: str) -> None:
        if method in SUMMING_METHODS and method not in self.policy.allow:
            raise Refused(f"its operator has not allowed the method {method!r}")

    def describe(self, request: Describe) -> Description:
        for method in request.methods:
            self._check_allowed(method)
        description = replace(self.holding.describe(request.task), reading=self.reading)
        if not set(request.methods) & set(SUMMING_METHODS):
            return description
        self.state.private_key = self.state.private_key or masks.new_private_key()
        key = masks.public_key(self.state.private_key)
        return replace(description, public_key=key, wants_masks=not self.policy.plain_sums)

    def _grow_trees(self, ask: Ask, request: Grow) -> Trees:
        rows, floor, growth = self.encoded(ask), self.policy.leaf_floor, request.growth
        training = rows.training_rows(ask.evaluating)
        if request.hold_out:
            training = training & ~rows.ranking_rows
        if np.count_nonzero(training) < 2 * floor:
            raise Refused("it has too few rows to grow a tree")
        own_seed = derive_seed("site", ask.seed, self.name, secret=self.secret)
        if self.estimator is not None:
            return self._grow_with_estimator(rows, training, request.n_trees, own_seed)
        targets = np.where(training, rows.targets, 0)
        one_class = len(rows.schema.classes) > 1 and not np.ptp(targets[training])
        if at_random := request.split_anyway and one_class:
            targets = np.random.default_rng(own_seed).integers(2, size=len(targets))
            growth = replace(growth, max_features=1, class_weight=None)
        codes = bin_rows(rows.bins, rows.values, self.n_jobs)
        trees = grow_trees(
            BinnedRows(rows.schema, rows.bins, codes, targets, training),
            growth,
            range(request.n_trees),
            ask.seed,
            site=self.name,
            secret=self.secret,
            leaf_floor=floor,
            n_jobs=self.n_jobs,
        )
        return replace(trees, importances=SparseRows.empty(len(trees))) if at_random else trees

    def _grow_with_estimator(
        self, rows: Encoded, training: Array, n_trees: int, seed: int
    ) -> Trees:
        from sklearn.base import clone

        forest = clone(self.estimator).set_params(n_estimators=n_trees, random_state=seed % 2**32)
        least = forest.min_samples_leaf
        least = least if isinstance(least, int) else int(np.ceil(least * training.sum()))
        forest.set_params(min_samples_leaf=max(least, self.policy.leaf_floor))
        forest.fit(rows.values[training], rows.targets[training])
        if min(tree.tree_.n_node_samples[0] for tree in forest) < self.policy.leaf_floor:
            raise Refused("it has too few rows to grow a tree")
        return convert_trees(forest, forest.classes_ if rows.schema.classes else None, self.name)

    def grow(self, ask: Ask, request: Grow) -> SiteTrees:
        trees, nothing = self._grow_trees(ask, request), np.empty(0)
        if not (request.score or request.weigh):
            return SiteTrees(trees, nothing, nothing)
        rows, floor = self.encoded(ask), self.policy.leaf_floor
        scored = rows.ranking_rows
        # A score on a group under the floor would tell of its few rows.
        if rows.schema.classes:
            counts = np.bincount(rows.targets[scored], minlength=rows.schema.width)
            scored &= counts[rows.targets] >= floor
        scored &= np.count_nonzero(scored) >= floor
        forest = Forest.averaging(rows.schema, trees)
        scores = forest.score_trees(rows.values[scored], rows.targets[scored], self.n_jobs)
        trees = trees.with_vote_weights(scores.vote_weights) if request.weigh else trees
        if request.score:
            return SiteTrees(trees, scores.accuracy, scores.weighted_accuracy)
        return SiteTrees(trees, nothing, nothing)

    def finish(self, ask: Ask, request: Finish) -> Evaluation:
        forest, floor = request.forest, self.policy.leaf_floor
        forest.check()
        if self.out is not None:
            save_forest(forest, self.out)
        if request.own is None or self._private.handles(ask):
            return Evaluation()
        if self.state.evaluated and self.policy.screens:
            raise Refused("it evaluates once a run")
        self.state.evaluated = True
        ask = replace(ask, schema=forest.schema, evaluating=True)
        rows = self.encoded(ask)
        values, truth = rows.values[rows.test_rows], rows.targets[rows.test_rows]
        if len(truth) < floor:
            return Evaluation()
        trees = self._grow_trees(ask, request.own)
        own = Forest.averaging(rows.schema, trees)
        tally: Any = rows.schema.task.tally
        together, alone = forest.outputs(values, self.n_jobs), own.outputs(values, self.n_jobs)
        return Evaluation(
            tally(together, truth, floor, rival=alone),
            tally(alone, truth, floor),
        )

    def _check_sum(self, ask: Ask, request: Summed, rows: Encoded) -> None:
        self._check_allowed(request.method)
        state = self.state
        if not state.private_key or state.run != ask.run:
            raise Refused("it restarted during the run")
        if len(set(ask.peers.values())) < LEAST_MASKED_SITES and not self.policy.plain_sums:
            raise Refused(f"it needs secure sums over at least {LEAST_MASKED_SITES} sites")
        if state.peers is None:
            state.peers, state.fingerprint = ask.peers, rows.fingerprint
        if state.peers != ask.peers:
            raise Refused("the set of sites changed during the run")
        if state.fingerprint != rows.fingerprint:
            raise Refused("its data changed during the run")
        if ask.round <= state.last_summed_round:
            raise Refused("it has answered this round already")
        state.last_summed_round = ask.round

    def _sum(self, ask: Ask, request: Summed, packet: Packet) -> Sums:
        rows = self.encoded(ask)
        self._check_sum(ask, request, rows)
        training = rows.training_rows(ask.evaluating)
        if isinstance(request, Histograms):
            vectors = self._sum_histograms(ask, request, rows, training)
        elif isinstance(request, CountValues):
            vectors = value_counts.count(request, rows.values, rows.targets, training)
        elif isinstance(request, SumLeaves):
            vectors = refit.sum_leaves(request, rows, training, self.n_jobs)
        else:
            assert isinstance(request, Calibrate)
            vectors = refit.sum_calibration(request, rows, self.n_jobs)
        if ask.peers:
            masks.apply(vectors, self.name, self.state.private_key, ask, packet)
        return Sums(tuple(vectors))

    def _sum_histograms(
        self, ask: Ask, request: Histograms, rows: Encoded, training: Array
    ) -> list[Array]:
        if request.plant:
            seed = derive_seed("joint", ask.seed, self.name, secret=self.secret)
            self.state.frontier = Frontier.planted(request.plant, np.flatnonzero(training), seed)
        if (frontier := self.state.frontier) is None:
            raise Refused("it has no trees to continue")
        key = (rows, frontier.plant)
        if self._joint_rows is None or self._joint_rows[0] != key:
            self._joint_rows = key, *bin_for(frontier.plant, rows.schema, rows.values, rows.targets)
        return sum_histograms(frontier, request, *self._joint_rows[1:], rows.schema)
