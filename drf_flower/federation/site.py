"""A site: it decides whether a request is answered, has its method answer it, and logs that."""

import os
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Generic, TypeVar, Union

import msgspec
from msgspec.structs import replace

from drf_flower.federation import secure_sums
from drf_flower.federation.method import Method, Registry
from drf_flower.federation.policy import LEAST_MASKED_SITES, SitePolicy
from drf_flower.federation.protocol import (
    MAX_REASON,
    PROTOCOL,
    Answer,
    Ask,
    Delivered,
    Describe,
    Description,
    Envelope,
    Evaluation,
    Finish,
    Message,
    Name,
    Refusal,
    Refused,
    Summed,
    Sums,
)
from drf_flower.federation.run import log
from drf_flower.federation.site_rows import SiteRows
from drf_flower.federation.site_table import SiteTable, remarks
from drf_flower.federation.spending import OwnPrivacy, PrivateRows, Spending
from drf_flower.forest.storage import save_forest
from drf_flower.packet import Packet, pack, unpack
from drf_flower.privacy.budget import NOTHING, Cost, Privacy
from drf_flower.privacy.releases import Misfit, PublicRows
from drf_flower.privacy.sample import public_sample
from drf_flower.schema import Schema
from drf_flower.table.reading import Reading
from drf_flower.tasks import find_task

Progress = TypeVar("Progress")

_ONLY_PRIVATE = "it answers only private requests"


class RunState(msgspec.Struct, Generic[Progress]):
    """All that a site remembers between the requests of one run. It never leaves the site."""

    run: str = ""
    private_key: bytes = b""
    peers: dict[str, bytes] | None = None
    last_summed_round: int = 0
    fingerprint: int | None = None
    evaluated: bool = False
    spent: Cost = NOTHING
    method: str | None = None  # whose `progress` it is
    progress: Progress | None = None


class _StateOwner(msgspec.Struct):
    method: str | None


def read_ask(packet: Packet, registry: Registry) -> Ask[Any]:
    """The Ask in `packet`, if its request is one of the method in `registry` that it names."""
    envelope = unpack(packet, Envelope)
    if envelope.protocol != PROTOCOL:
        raise Refused(f"it speaks protocol {PROTOCOL}, and the coordinator {envelope.protocol}")
    request_type: Any = Describe | Finish
    if envelope.method is not None:
        method = _find(envelope.method, registry)
        request_type = Union[*method.answers, *method.private_answers]
    ask: Ask[Any] = unpack(packet, Ask[request_type])
    return ask


def _find(name: str, registry: Registry) -> Method:
    if name not in registry:
        raise Refused(f"it does not know the method {name[:100]!r}")
    return registry[name]


class Site:
    """Answers requests from its own rows, under its own policy.

    Args:
        name: What the coordinator calls it.
        X: Its rows.
        y: Their targets.
        policy: What may leave.
        registry: The methods that it knows. It answers only those that the policy names.
        estimator: A scikit-learn forest to grow its own trees with.
        reading: How its file was read.
        out: A file in which to keep the final model.
        n_jobs: Threads.
        own_privacy: A guarantee that it keeps in every run.
    """

    def __init__(
        self,
        name: str | int,
        X: Any,
        y: Any,
        policy: SitePolicy,
        registry: Registry,
        *,
        estimator: Any = None,
        reading: Reading | None = None,
        out: str | os.PathLike[str] | None = None,
        n_jobs: int | None = -1,
        own_privacy: OwnPrivacy | None = None,
    ) -> None:
        policy.check_methods(registry)
        self.name: str = msgspec.convert(str(name), Name)
        self.policy, self.registry, self.own_privacy = policy, registry, own_privacy
        self.estimator, self.reading, self.out, self.n_jobs = estimator, reading, out, n_jobs
        self.state: RunState[Any] = RunState()
        self._X, self._y = X, y
        self._rows: SiteRows | None = None
        self._public_rows: PublicRows | None = None

    @cached_property
    def table(self) -> SiteTable:
        """The table. Private answers never use it, since it refuses for the sake of its rows."""
        return SiteTable(self.name, self._X, self._y, self.policy)

    def save_state(self) -> Packet:
        """The run's state, for a carrier that may bring the next request to a new process."""
        return pack(self.state)

    def load_state(self, saved: Packet | None) -> None:
        """Go on from what `save_state` returned, or with None from nothing."""
        self.state = RunState()
        if saved:
            method = unpack(saved, _StateOwner).method
            progress_type: Any = method and self.registry[method].progress_type
            self.state = unpack(saved, RunState[progress_type])

    def reply(self, packet: Packet, local: Ask[Any] | None = None) -> Packet:
        """The packed Answer to the Ask in `packet`. Only a Refused error's text goes into it.

        Any other error is logged here. A caller in this process, who may see the rows, passes the
        unpacked ask as `local` and gets the error itself.
        """
        return self.respond(packet, local)[1]

    def respond(self, packet: Packet, local: Ask[Any] | None = None) -> tuple[Message, Packet]:
        """As `reply` to `packet` and `local`, but first the reply that the packed Answer holds."""
        ask = local
        try:
            ask = local or read_ask(packet, self.registry)
            reply = self._answer(ask, packet)
        except (Refused, Misfit) as refusal:
            reply = Refusal(str(refusal)[:MAX_REASON])
        except Exception:
            if local:
                raise
            log.exception("Site %s could not answer.", self.name)
            reply = Refusal("it met an error, which its own log explains")
        answer = pack(Answer(PROTOCOL, self.name, reply))
        self._log_reply(ask, reply, answer.nbytes)
        return reply, answer

    def _log_reply(self, ask: Ask[Any] | None, reply: Message, size: int) -> None:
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

    def _answer(self, ask: Ask[Any], packet: Packet) -> Message:
        if isinstance(ask.request, Finish):
            return self._finish(ask)
        if isinstance(ask.request, Describe):
            return self._describe(ask)
        method = self._allowed(ask.method or "")
        if self._is_private(ask) or type(ask.request) not in method.answers:
            return self._answer_privately(ask, method)
        return self._answer_exactly(ask, method, packet)

    def _allowed(self, name: str) -> Method:
        if not self.policy.answers(name):
            raise Refused(f"its operator has not allowed the method {name[:100]!r}")
        return _find(name, self.registry)

    def _is_private(self, ask: Ask[Any]) -> bool:
        return bool(ask.privacy or self.own_privacy or self.policy.budget)

    def _describe(self, ask: Ask[Describe]) -> Description:
        if ask.run != self.state.run:
            self.state = RunState(ask.run, evaluated=self.state.evaluated)
        methods = [self._allowed(name) for name in ask.request.methods]
        if self._is_private(ask):
            return self._describe_publicly(ask, methods)
        described = replace(self.table.describe(find_task(ask.request.task)), reading=self.reading)
        if not any(method.sums for method in methods):
            return described
        self.state.private_key = self.state.private_key or secure_sums.new_private_key()
        key = secure_sums.public_key(self.state.private_key)
        return replace(described, public_key=key, wants_masks=not self.policy.plain_sums)

    def _finish(self, ask: Ask[Finish]) -> Evaluation[Any] | Delivered:
        forest, floor = ask.request.forest, self.policy.leaf_floor
        forest.check()
        if self.out is not None:
            save_forest(forest, self.out)
        if ask.request.alone is None or self._is_private(ask):
            return Delivered()
        if self.state.evaluated and self.policy.screens:
            raise Refused("it evaluates once a run")
        self.state.evaluated = True
        rows = self._rows_for(replace(ask, schema=forest.schema, evaluating=True))
        values, truth = rows.values[rows.test_rows], rows.targets[rows.test_rows]
        if len(truth) < floor:
            return Delivered()
        alone = rows.grow(*ask.request.alone, rows.training_rows).outputs(values, self.n_jobs)
        tally, together = forest.schema.task.tally, forest.outputs(values, self.n_jobs)
        return Evaluation(tally(together, truth, floor, rival=alone), tally(alone, truth, floor))

    # Exact answers

    @cached_property
    def _secret(self) -> bytes:
        return self.policy.load_secret()

    def _rows_for(self, ask: Ask[Any]) -> SiteRows:
        if ask.schema is None:
            raise Refused("the request has no schema")
        rows = self._rows
        if not rows or (rows.schema, rows.seed) != (ask.schema, ask.seed):
            values, targets = self.table.encode(ask.schema)
            rows = self._rows = SiteRows(
                name=self.name,
                policy=self.policy,
                secret=self._secret,
                schema=ask.schema,
                values=values,
                targets=targets,
                y=self._y,
                seed=ask.seed,
                evaluating=ask.evaluating,
                estimator=self.estimator,
                n_jobs=self.n_jobs,
            )
        rows.evaluating = ask.evaluating
        return rows

    def _answer_exactly(self, ask: Ask[Any], method: Method, packet: Packet) -> Message:
        rows, state = self._rows_for(ask), self.state
        if summed := isinstance(ask.request, Summed):
            self._check_sum(ask, rows)
        rows.progress = state.progress if state.method == method.name else None
        reply = method.answers[type(ask.request)](rows, ask.request)
        state.method, state.progress = method.name, rows.progress
        if isinstance(reply, Message):
            assert not summed, "a sum would leave unmasked"
            return reply
        assert summed, "only a Summed request is answered with vectors"
        if ask.peers:
            secure_sums.mask(reply, self.name, state.private_key, ask, packet)
        return Sums(tuple(reply))

    def _check_sum(self, ask: Ask[Any], rows: SiteRows) -> None:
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

    # Private answers. Each, and each refusal, is noised or does not depend on the rows.

    def _spending(self, ask: Ask[Any]) -> Spending:
        return Spending(self.name, ask.run, self.state.spent, self.policy, self.own_privacy)

    def _guarantee(self, ask: Ask[Any]) -> Privacy | None:
        wanted = list(filter(None, (ask.privacy, self.own_privacy and self.own_privacy.privacy)))
        if not wanted:
            return None
        return Privacy(min(each.epsilon for each in wanted), min(each.delta for each in wanted))

    def _under(self, schema: Schema | None) -> PublicRows:
        if schema is None:
            raise Refused("a private run needs a public schema")
        if self._public_rows is None or self._public_rows.schema != schema:
            self._public_rows, found = public_sample(self._X, self._y, schema, self.policy.schema)
            for warning in found:
                remarks.warning("Site %s: %s", self.name, warning)
        return self._public_rows

    def _describe_publicly(self, ask: Ask[Describe], methods: list[Method]) -> Description:
        if not self._guarantee(ask) or not all(method.private_answers for method in methods):
            raise Refused(_ONLY_PRIVATE)
        schema, spending = self._under(self.policy.schema or ask.schema).schema, self._spending(ask)
        if schema.task_name != ask.request.task:
            raise Refused(_ONLY_PRIVATE)
        names = spending.ledger.sites() if spending.ledger and self.policy.budget else []
        if names and self.name not in names:
            log.warning("Site %s starts a new budget, beside those of %s.", self.name, names)
        for cost in [each.private_cost(ask.privacy) for each in methods if ask.privacy]:
            if cost != NOTHING and not spending.affords(cost):
                raise spending.refusal(cost)
        return Description(
            schema.columns, schema.classes, schema.named, 0, reading=schema.reading, public=True
        )

    def _answer_privately(self, ask: Ask[Any], method: Method) -> Message:
        if type(ask.request) not in method.private_answers:
            raise Refused(_ONLY_PRIVATE)
        engine = self.own_privacy.engine if self.own_privacy else "drf-flower"
        public, spending = self._under(ask.schema), self._spending(ask)
        rows = PrivateRows(self.name, public, spending, self._guarantee(ask), engine, ask.seed)
        try:
            return method.private_answers[type(ask.request)](rows, ask.request)
        finally:
            self.state.spent = spending.spent
