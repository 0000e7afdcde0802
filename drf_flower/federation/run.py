"""The coordinator's side of a run: who takes part, and the exchanges that methods are made of."""

import secrets
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import refuse_past
from drf_flower.compiled import Array
from drf_flower.federation.agreement import agree
from drf_flower.federation.holding import log
from drf_flower.federation.masks import KEY_BYTES
from drf_flower.federation.messages import (
    PROTOCOL,
    Answer,
    Ask,
    Describe,
    Description,
    Greeting,
    Refusal,
    Request,
    Sums,
)
from drf_flower.federation.plan import Plan
from drf_flower.federation.policy import SUMMING_METHODS
from drf_flower.limits import MAX_MESSAGE_BYTES, MAX_ROWS
from drf_flower.packet import Packet, pack, unpack
from drf_flower.schema import Schema
from drf_flower.table.columns import sorted_categories
from drf_flower.table.encoding import encode, match_names

Result = TypeVar("Result")
# A carrier names each node as it likes, and gives its packet or says why there is none.
Replies = Iterable[tuple[Hashable, Packet | str]]
Conversation = Generator[Packet, Replies, Result]
Layout = Sequence[tuple[Any, int]]  # the type and length of each summed vector


class CutShort(ValueError):
    """A sum cannot be had, because a site failed. The set of summed sites never changes."""


def _open(packet: Packet | str, reply_type: type) -> tuple[str | None, Any]:
    """The site's name if it is legible, and its reply or else a reason as text."""
    if isinstance(packet, str):
        return None, packet
    name = None
    try:
        refuse_past(MAX_MESSAGE_BYTES, packet.nbytes, "bytes")
        greeting = unpack(packet, Greeting)
        name = greeting.site
        if greeting.protocol != PROTOCOL:
            return name, f"it speaks protocol {greeting.protocol}, and the coordinator {PROTOCOL}"
        reply = unpack(packet, Answer).reply
    except ValueError as error:
        return name, f"its reply is malformed: {error}"
    if isinstance(reply, Refusal):
        return name, reply.reason
    return name, reply if isinstance(reply, reply_type) else "its reply is of the wrong kind"


def _shared(described: dict[str, Description]) -> Schema | None:
    """The public schema that all sites hold, if they do. Agreeing anew would reorder it."""
    first, *others = described.values()
    fields = attrgetter("public", "columns", "classes", "named")
    if first.public and all(fields(own) == fields(first) for own in others):
        return Schema(first.columns, first.classes, named=first.named)
    return None


def _with_bounds(schema: Schema, described: list[Description]) -> Schema:
    """Where the schema has no bounds, the widest in the sites' public schemas."""
    if not (public := [own for own in described if own.public]):
        return schema
    ends: list[list[float]] = [[] for _ in schema.columns]
    for own in public:
        names = [column.name for column in own.columns]
        places = match_names(schema.names, names) if own.named and schema.named else None
        for found, at in zip(ends, places or range(len(names)), strict=False):
            found += () if at is None else own.columns[at].bounds or ()
    columns = (
        replace(column, bounds=(min(found), max(found))) if found and not column.bounds else column
        for column, found in zip(schema.columns, ends, strict=True)
    )
    return replace(schema, columns=tuple(columns))


class Run:
    """With `strict`, a site whose columns do not fit is an error instead of being left out."""

    schema: Schema

    def __init__(self, plan: Plan, strict: bool = False) -> None:
        self.plan, self.strict = plan, strict
        self.nodes: dict[str, Hashable] = {}  # the sites still taking part, in order
        self.descriptions: dict[str, Description] = {}
        self.left_out: dict[str, str] = {}
        self.notes: list[str] = []
        self.validation: tuple[Array, Array] | None = None
        self.rounds, self.upload_bytes = 0, Counter[str]()
        self._id, self._exchanges = secrets.token_hex(8), 0
        self._peers: dict[str, bytes] | None = None
        self._broken: CutShort | None = None

    @property
    def total_rows(self) -> int:
        return min(sum(self.descriptions[site].rows for site in self.nodes), MAX_ROWS)

    @property
    def leaf_floor(self) -> int:
        return max(1, *(self.descriptions[site].leaf_floor for site in self.nodes))

    def note(self, text: str) -> None:
        if text not in self.notes:
            log.warning("%s", text)
            self.notes.append(text)

    def _leave_out(self, reasons: dict[str, str]) -> None:
        for site in sorted_categories(reasons):
            reason = "".join(letter if letter.isprintable() else " " for letter in reasons[site])
            log.warning("Site %s is left out: %s", site, reason[:1000])
            self.left_out[site] = reason[:1000]
            self.nodes.pop(site, None)

    def _require_sites(self, least: int) -> None:
        if len(self.nodes) < least:
            reasons = "".join(f" Site {site}: {why}." for site, why in self.left_out.items())
            raise ValueError(f"{len(self.nodes)} sites can train, and {least} must.{reasons}")

    def _pack(self, request: Request, peers: dict[str, bytes] | None = None) -> Packet:
        self._exchanges += 1
        self.rounds += 1
        plan = self.plan
        public = plan.schema if plan.privacy else None
        schema = public if isinstance(request, Describe) else self.schema
        settings = plan.seed, plan.evaluate, peers or {}, plan.privacy
        return pack(Ask(PROTOCOL, self._id, self._exchanges, request, schema, *settings))

    def begin(self) -> Conversation[None]:
        """Ask every node to describe its table, and agree the schema."""
        plan = self.plan
        replies = yield self._pack(Describe(plan.task, plan.methods))
        found: dict[str, tuple[Hashable, Description]] = {}
        failed: dict[str, str] = {}
        for node, packet in replies:
            name, reply = _open(packet, Description)
            name = name or f"at node {node}"
            if name in found or name in failed:
                failed[name] = "more than one node has this name"
            elif isinstance(reply, str):
                failed[name] = reply
            else:
                found[name] = node, reply
                self.upload_bytes[name] += packet.nbytes  # type: ignore[union-attr]
        for name in sorted_categories(found.keys() - failed.keys()):
            self.nodes[name], self.descriptions[name] = found[name]
            keyless = len(self.descriptions[name].public_key) != KEY_BYTES
            if keyless and set(plan.methods) & set(SUMMING_METHODS):
                failed[name] = "its reply is malformed: it has no key for secure sums"
        self._leave_out(failed)
        self._require_sites(plan.min_sites)
        described = {site: self.descriptions[site] for site in self.nodes}
        schema, misfits, notes = agree(described, plan.task, plan.schema or _shared(described))
        if misfits and self.strict:
            raise ValueError(" ".join(f"Site {site}: {why}." for site, why in misfits.items()))
        self._leave_out(misfits)
        self._require_sites(plan.min_sites)
        self.schema = _with_bounds(schema, [described[site] for site in self.nodes])
        for note in notes:
            self.note(note)
        if plan.validation is not None:
            self.validation = self._encode_validation(*plan.validation)

    def _encode_validation(self, X: Any, y: Any) -> tuple[Array, Array]:
        try:
            values, targets = encode(self.schema, X), self.schema.task.encode(y)
            if len(values) != len(targets) or not len(values):
                raise ValueError("X and y must have as many rows, and at least one")
            if self.schema.classes and (targets < 0).all():
                raise ValueError("no label is among the sites' classes")
        except ValueError as error:
            raise ValueError(f"the validation rows do not fit: {error}") from None
        return values, targets

    def exchange(
        self,
        request: Request,
        reply_type: type,
        accept: Callable[[str, Any], None],
        peers: dict[str, bytes] | None = None,
    ) -> Conversation[dict[str, str]]:
        """One round. Returns the sites that failed, or whose reply `accept` refused, with why."""
        sites = {node: site for site, node in self.nodes.items()}
        failed = dict.fromkeys(self.nodes, "it did not reply")
        for node, packet in (yield self._pack(request, peers)):
            if (site := sites.pop(node, None)) is None:
                continue
            _, reply = _open(packet, reply_type)
            if isinstance(reply, str):
                failed[site] = reply
                continue
            self.upload_bytes[site] += packet.nbytes  # type: ignore[union-attr]
            try:
                accept(site, reply)
                del failed[site]
            except ValueError as error:
                failed[site] = f"its reply is malformed: {error}"
        return failed

    def ask(
        self, request: Request, reply_type: type[Result], check: Callable[[Result], None]
    ) -> Conversation[dict[str, Result]]:
        """Each site's checked reply, in site order. Sites that fail are left out."""
        replies = {}

        def accept(site: str, reply: Result) -> None:
            check(reply)
            replies[site] = reply

        self._leave_out((yield from self.exchange(request, reply_type, accept)))
        self._require_sites(self.plan.min_sites)
        return {site: replies[site] for site in self.nodes}

    def total(self, request: Request, layout: Layout) -> Conversation[list[Array]]:
        """The sum of the sites' vectors, modulo their width. Raises CutShort if any site fails."""
        if self._broken:
            raise self._broken
        if self._peers is None:
            described = {site: self.descriptions[site] for site in self.nodes}
            wanted = self.plan.secure_sums or any(own.wants_masks for own in described.values())
            self._peers = {site: own.public_key for site, own in described.items() if wanted}
        totals: list[Array] = [np.zeros(size, dtype) for dtype, size in layout]

        def accept(_: str, reply: Sums) -> None:
            if [(v.dtype, len(v)) for v in reply.vectors] != [(v.dtype, len(v)) for v in totals]:
                raise ValueError("its sums have the wrong size or type")
            for total, vector in zip(totals, reply.vectors, strict=True):
                total += vector

        if failed := (yield from self.exchange(request, Sums, accept, self._peers)):
            self._leave_out(failed)
            reasons = " ".join(f"Site {site}: {self.left_out[site]}." for site in failed)
            self._broken = CutShort(f"A sum over all sites failed. {reasons}")
            raise self._broken
        return totals
