"""A site: it decides whether a request is answered, has its method answer it, and logs that."""

import os
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Generic, TypeVar, Union

import msgspec
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation import secure_sums
from drf_flower.federation.allowance import Allowance
from drf_flower.federation.approval import Approval
from drf_flower.federation.commons import Commons
from drf_flower.federation.guarded_trees import GuardedGrower
from drf_flower.federation.method import Method, Registry
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.private_side import ONLY_PRIVATE, PrivateSide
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
    Restart,
    SumKey,
    Summed,
    Sums,
)
from drf_flower.federation.renaming import Renaming
from drf_flower.federation.run import log
from drf_flower.federation.scoring import Scores, score_held_out, score_out_of_bag
from drf_flower.federation.site_rows import Sampled, SiteRows
from drf_flower.federation.site_table import SiteTable, people_by_any_sign
from drf_flower.federation.spending import OwnPrivacy
from drf_flower.federation.summing import Summing, require_enough_sites
from drf_flower.forest.model import Forest
from drf_flower.forest.sampling import checked_weights
from drf_flower.forest.storage import save_forest
from drf_flower.packet import Packet, pack, unpack
from drf_flower.privacy.budget import NOTHING, Cost
from drf_flower.privacy.releases import Misfit
from drf_flower.schema import Schema
from drf_flower.study import OUT_OF_BAG
from drf_flower.table.reading import Reading
from drf_flower.tasks import find_task

Progress = TypeVar("Progress")


class RunState(msgspec.Struct, Generic[Progress]):
    """All that a site remembers between the requests of one run. It never leaves the site.

    Args:
        run: The run's name.
        round: That of the last request that it answered.
        transcript: A hash of all those requests, if the run has sums or a study.
        summing: Set if the run has sums.
        fingerprint: Of the rows, at the first sum.
        finished: It has been given the model.
        built: A hash of the model, if the sites built it themselves.
        spent: On differential privacy.
        method: The one whose `progress` this is.
        progress: What that method keeps between requests.
    """

    run: str = ""
    round: int = 0
    transcript: bytes = b""
    summing: Summing | None = None
    fingerprint: int | None = None
    finished: bool = False
    built: bytes = b""
    spent: Cost = NOTHING
    method: str | None = None
    progress: Progress | None = None


class _Noised(msgspec.Struct):
    """A study's noised answer as it is stored, with what the run had `spent` by then."""

    header: bytes
    spent: Cost


class _StateOwner(msgspec.Struct):
    method: str | None


class _SentReply(msgspec.Struct):
    type: str
    reason: str = ""


class _SentAnswer(msgspec.Struct):
    reply: _SentReply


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


def _hash_of_model(forest: Forest) -> bytes:
    """Of all that shapes a prediction. The coordinator adds the records of the run."""
    return secure_sums.hash_of(pack(forest.without_records()))


def _checked_name(name: str) -> str:
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise ValueError(
            f"a site's name has 1 to 100 characters and no control character, unlike {name!r}"
        ) from None
    return name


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
        sample_weight: Each row's weight, for a method that takes them.
        group: The column of X that names each row's person.
        approval: Of a study. The site then answers that study's steps, and nothing else.
        in_process: All sites and the coordinator are in one process, where nobody can swap keys.
        commons: Shared with the other sites of that process.
        estimator: A scikit-learn forest to grow its own trees with.
        reading: How its file was read.
        out: A file in which to keep the final model.
        n_jobs: Threads.
        own_privacy: A guarantee that it keeps in every run.

    Attributes:
        scores: Those of the last model, if the last request had the site evaluate one.
    """

    def __init__(
        self,
        name: str | int,
        X: Any,
        y: Any,
        policy: SitePolicy,
        registry: Registry,
        *,
        sample_weight: Any = None,
        group: str | None = None,
        approval: Approval | None = None,
        in_process: bool = False,
        commons: Commons | None = None,
        estimator: Any = None,
        reading: Reading | None = None,
        out: str | os.PathLike[str] | None = None,
        n_jobs: int | None = -1,
        own_privacy: OwnPrivacy | None = None,
    ) -> None:
        policy.check_methods(registry)
        if approval and approval.study.privacy:
            own_privacy = OwnPrivacy(approval.study.privacy)
        self.name = _checked_name(str(name))
        self.policy, self.registry, self.approval = policy, registry, approval
        self.group, self.in_process = group, in_process
        self.estimator, self.reading, self.out, self.n_jobs = estimator, reading, out, n_jobs
        self.state: RunState[Any] = RunState()
        self.scores: Scores | None = None
        self._X, self._y = X, y
        self._weights = None if sample_weight is None else checked_weights(sample_weight, len(X))
        self._commons = commons or Commons(n_jobs)
        self._private = PrivateSide(
            self.name,
            X,
            y,
            policy,
            group=group,
            own_privacy=own_privacy,
            approval=approval,
            in_process=in_process,
        )
        self._rows: SiteRows | None = None
        self._last_step: tuple[bytes, Packet] | None = None  # in a study: an ask's hash, the answer

    @cached_property
    def table(self) -> SiteTable:
        """The table. Private answers never use it, since it refuses for the sake of its rows."""
        return SiteTable(self.name, self._X, self._y, self.policy, self.group)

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
        ask, self.scores = local, None
        try:
            ask = local or read_ask(packet, self.registry)
            if self.approval:
                answer = self._answer_step(ask, packet, self.approval)
            else:
                answer = self._packed(self._answer(ask, packet))
        except (Refused, Misfit) as refusal:
            answer = self._packed(Refusal(str(refusal)[:MAX_REASON], isinstance(refusal, Restart)))
        except Exception:
            if local:
                raise
            log.exception("Site %s could not answer.", self.name)
            answer = self._packed(Refusal("it met an error, which its own log explains"))
        self._log_reply(ask, answer)
        return answer

    def _packed(self, reply: Message) -> Packet:
        return pack(Answer(PROTOCOL, self.name, reply))

    def _log_reply(self, ask: Ask[Any] | None, answer: Packet) -> None:
        if self.policy.folder is None:
            return
        sent = unpack(answer, _SentAnswer).reply
        entry = {
            "time": datetime.now(UTC),
            "site": self.name,
            "run": ask and ask.run,
            "round": ask and ask.round,
            "request": ask and type(ask.request).__name__,
            "reply": sent.type,
            "masked": bool(ask and ask.peers and not sent.reason),
            "bytes": answer.nbytes,
            "sha256": secure_sums.hash_of(answer).hex(),
        } | ({"reason": sent.reason} if sent.reason else {})
        with self.policy.file("replies.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def _answer_step(self, ask: Ask[Any], packet: Packet, approval: Approval) -> Packet:
        """Answer `ask` if it is the next step of the approved study, or starts it again."""
        approval.check(ask, self.registry[approval.study.methods[0]])
        ask_hash = secure_sums.hash_of(packet)
        if self._last_step and self._last_step[0] == ask_hash and ask.round > 1:
            return self._last_step[1]
        if ask.round == 1:
            self.state = RunState(ask.run)
        elif self.state.finished:
            raise Refused("it has answered every step of the study")
        elif ask.round != self.state.round + 1:
            raise Restart("it restarted during the run")
        approval.admit(ask.round, secure_sums.extended(self.state.transcript, packet))
        try:
            if ask.method and self._private.handles(ask):
                answer = self._answer_noised_step(ask, packet, approval)
            else:
                answer = self._packed(self._answer(ask, packet))
        except BaseException:
            self.state, self._last_step = RunState(), None  # no step may follow a failed one
            raise
        if self.state.finished:
            approval.end()
        self._last_step = ask_hash, answer
        return answer

    def _answer_noised_step(self, ask: Ask[Any], packet: Packet, approval: Approval) -> Packet:
        """Noise is drawn once for a step, since two draws would average towards the truth."""
        with approval.drawing_noise():
            if kept := approval.kept(ask.round):
                self._advance(ask, packet)
            else:
                fresh = self._packed(self._answer(ask, packet))
                header = msgspec.json.encode(_Noised(fresh.header, self.state.spent))
                kept = Packet(header, fresh.arrays)
                approval.keep(ask.round, kept)
        noised = msgspec.json.decode(kept.header, type=_Noised)
        self.state.spent = noised.spent
        return Packet(noised.header, kept.arrays)

    def _advance(self, ask: Ask[Any], packet: Packet) -> None:
        state = self.state
        if isinstance(ask.request, Summed):
            if not state.summing or state.run != ask.run:
                raise Refused("it restarted during the run")
            if ask.round <= state.round:
                raise Refused("it has answered this round already")
            state.summing.join(ask, self._check_keys)
        state.round = max(state.round, ask.round)
        if state.summing or self.approval:
            state.transcript = secure_sums.extended(state.transcript, packet)

    def _check_keys(self, keys: dict[str, SumKey]) -> None:
        if self.approval:
            self.approval.check_keys(keys)
        elif not self.policy.plain_sums:
            require_enough_sites(keys)

    def _answer(self, ask: Ask[Any], packet: Packet) -> Message:
        if isinstance(ask.request, Describe):
            return self._describe(ask, packet)
        if isinstance(ask.request, Finish):
            self._advance(ask, packet)
            return self._finish(ask)
        method = self._allowed(ask.method or "")
        private = self._private.handles(ask) or type(ask.request) not in method.answers
        if private and type(ask.request) not in method.private_answers:
            raise Refused(ONLY_PRIVATE)
        self._advance(ask, packet)
        reply = (self._answer_privately if private else self._answer_exactly)(ask, method)
        if not isinstance(ask.request, Summed):
            assert isinstance(reply, Message), "only a Summed request is answered with vectors"
            return reply
        sums = Sums(tuple(reply)) if isinstance(reply, list) else reply
        assert self.state.summing and isinstance(sums, Sums), "a sum would leave unmasked"
        return self.state.summing.send(ask, sums, self.state.transcript)

    def _allowed(self, name: str) -> Method:
        method = _find(name, self.registry)
        if not (self.policy.answers(name) or (self.in_process and method.needs_only_true_keys)):
            raise Refused(f"its operator has not allowed the method {name!r}")
        if self._weights is not None and not method.takes_weights:
            raise Refused(f"it has sample weights, which {name} does not take: use joint")
        return method

    def _describe(self, ask: Ask[Describe], packet: Packet) -> Description:
        if ask.run != self.state.run:  # a new name for the run earns no second evaluation
            self.state = RunState(ask.run, finished=self.state.finished)
        methods, state = [self._allowed(name) for name in ask.request.methods], self.state
        if self._private.handles(ask):
            described = self._private.describe(ask, methods, state.spent)
        elif self.approval:  # the study has the columns and classes
            described = Description((), (), True, self.table.told_rows, self.policy.leaf_floor)
        else:
            task = find_task(ask.request.task)
            described = replace(self.table.describe(task), reading=self.reading)
            described = replace(described, weighted=self._weights is not None)
        if self.approval:
            state.summing = Summing(self.name, self.approval.private_key)
            described = replace(described, sum_key=self.approval.sum_key, wants_masks=True)
        elif ask.honest_sites > 1 or any(method.sums for method in methods):
            state.summing = state.summing or Summing(self.name, secure_sums.new_private_key())
            key = SumKey(secure_sums.public_key(state.summing.private_key))
            described = replace(described, sum_key=key, wants_masks=not self.policy.plain_sums)
        self._advance(ask, packet)
        return described

    def _finish(self, ask: Ask[Finish]) -> Evaluation[Any] | Delivered:
        forest, repeated = ask.request.forest, self.state.finished
        forest.check()
        if self.state.built and self.state.built != _hash_of_model(forest):
            raise Refused("the model is not the one that the sites built")
        if self.out is not None:
            save_forest(forest, self.out)
        if ask.request.alone is None or self._private.handles(ask):
            self.state.finished |= bool(self.approval)
            return Delivered()
        if repeated and self.policy.screens:
            raise Refused("it evaluates once a run")
        self.state.finished = True
        rows = self._rows_for(replace(ask, schema=forest.schema, evaluating=ask.evaluating or True))
        if ask.evaluating == OUT_OF_BAG:
            self.scores = score_out_of_bag(rows, ask.request, self._sampled(rows))
        else:
            self.scores = score_held_out(rows, ask.request, built_here=bool(self.state.built))
        return self.scores.sent or Delivered(self.scores.reason)

    def _sampled(self, rows: SiteRows) -> Sampled:
        state = self.state
        tell = state.method and self.registry[state.method].out_of_bag
        if not (tell and state.built):
            raise Refused("it scores out of bag only a model that it built in a study")
        if state.fingerprint != rows.fingerprint:
            raise Refused("its data changed during the run")
        rows.progress = state.progress
        return tell(rows)

    @cached_property
    def _secret(self) -> bytes:
        return self.approval.secret if self.approval else self.policy.load_secret()

    def _renaming(self, schema: Schema) -> Renaming | None:
        """From the site's own columns to `schema`, if it is guarded. A study's are its own."""
        if not self.policy.screens:
            return None
        if self.approval:
            return Renaming(schema, schema)
        return Renaming(self.table.described, schema, self.table.silent)

    def _guard(
        self, renaming: Renaming, schema: Schema, values: Array, targets: Array
    ) -> GuardedGrower:
        table = self.table
        return GuardedGrower(
            site=self.name,
            floor=self.policy.leaf_floor,
            secret=self._secret,
            features=schema if self.approval else table.described,
            values=values if self.approval else table.described_values,
            people=table.people,
            renaming=renaming,
            schema=schema,
            targets=targets,
            allowance=Allowance(self.policy, self.name, table.described.names),
            in_study=bool(self.approval),
            estimator=self.estimator,
            n_jobs=self.n_jobs,
        )

    def _rows_for(self, ask: Ask[Any]) -> SiteRows:
        if ask.schema is None:
            raise Refused("the request has no schema")
        rows, terms = self._rows, (ask.schema, ask.seed, ask.evaluating)
        if not rows or (rows.schema, rows.seed, rows.evaluating) != terms:
            renaming = self._renaming(ask.schema)  # first, since it refuses without reading a row
            values, targets = self.table.encode(ask.schema)
            study = self.approval and self.approval.study
            accepts_uneven = study.few_or_uneven_sites if study else self.policy.plain_sums
            rows = self._rows = SiteRows(
                name=self.name,
                policy=self.policy,
                secret=self._secret,
                schema=ask.schema,
                values=values,
                targets=targets,
                y=self._y,
                weights=self._weights,
                commons=self._commons,
                people=people_by_any_sign(self.table) if ask.evaluating else self.table.people,
                guard=self._guard(renaming, ask.schema, values, targets) if renaming else None,
                seed=ask.seed,
                evaluating=ask.evaluating,
                may_dominate=accepts_uneven or self.in_process,
                estimator=self.estimator,
                n_jobs=self.n_jobs,
            )
        return rows

    def _answer_exactly(self, ask: Ask[Any], method: Method) -> Message | list[Array]:
        rows, state = self._rows_for(ask), self.state
        if isinstance(ask.request, Summed):
            if state.fingerprint not in (None, rows.fingerprint):
                raise Refused("its data changed during the run")
            state.fingerprint = rows.fingerprint
        rows.sealed_total = state.summing.receive(ask) if state.summing else None
        rows.progress = state.progress if state.method == method.name else None
        reply = method.answers[type(ask.request)](rows, ask.request)
        state.method, state.progress = method.name, rows.progress
        # Without a study, a guarded site scores no model exactly, since others chose its terms.
        out_of_bag = ask.evaluating == OUT_OF_BAG and (self.in_process or not rows.guard)
        if rows.built and method.built_by_sites and (self.approval or out_of_bag):
            state.built = _hash_of_model(rows.built)
        rows.built = None
        return reply

    def _answer_privately(self, ask: Ask[Any], method: Method) -> Message | list[Array]:
        rows = self._private.rows_for(ask, self.state.spent)
        try:
            with self._private.in_whole_ticks():
                return method.private_answers[type(ask.request)](rows, ask.request)
        finally:
            self.state.spent = rows.spending.spent
