"""The coordinator's side of a run: who takes part, and the exchanges that methods are made of."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import refuse_past
from drf_flower.compiled import Array
from drf_flower.console import printable
from drf_flower.federation.agreement import agree
from drf_flower.federation.fixed_point import Layout, bytes_of
from drf_flower.federation.identity import is_signed
from drf_flower.federation.protocol import (
    MAX_REASON,
    PROTOCOL,
    Answer,
    Ask,
    Describe,
    Description,
    Envelope,
    Message,
    Refusal,
    Sealed,
    SealedPart,
    SumKey,
    Summed,
    Sums,
)
from drf_flower.federation.secure_sums import TAG_BYTES
from drf_flower.limits import MAX_MESSAGE_BYTES, MAX_ROWS
from drf_flower.packet import Packet, pack, unpack
from drf_flower.schema import Schema
from drf_flower.study import Study
from drf_flower.table.columns import sorted_categories
from drf_flower.table.encoding import encode, match_names

Result = TypeVar("Result")
# A carrier names each node as it likes, and gives its packet or says why there is none.
Replies = Iterable[tuple[Hashable, Packet | str]]
# Yields each request, is sent the sites' replies to it, and in the end returns its result.
Conversation = Generator[Packet, Replies, Result]

log = logging.getLogger("drf_flower")


class Interrupted(ValueError):
    """A site of a study is away or has restarted. Run again, the study goes on from its record."""


class _Absence(str):
    """A reason for a site's failure that time or a restart of the run can mend."""


def _open(packet: Packet | str, reply_type: Any) -> tuple[str | None, Any]:
    """The site's name if it is legible, and its reply or else a reason as text."""
    if isinstance(packet, str):
        return None, _Absence(packet)
    name = None
    try:
        refuse_past(MAX_MESSAGE_BYTES, packet.nbytes, "bytes")
        envelope = unpack(packet, Envelope)
        name = envelope.site
        if envelope.protocol != PROTOCOL:
            return name, f"it speaks protocol {envelope.protocol}, and the coordinator {PROTOCOL}"
        reply = unpack(packet, Answer[reply_type | Refusal]).reply
    except ValueError as error:
        return name, f"its reply is malformed: {error}"
    if isinstance(reply, Refusal):
        return name, _Absence(reply.reason) if reply.restart else reply.reason
    return name, reply


def _by_site(reasons: Mapping[str, str]) -> str:
    """A sentence for each site in `reasons`, in site order."""
    return " ".join(f"Site {site}: {reasons[site]}." for site in sorted_categories(reasons))


def _add_to(totals: list[Array], reply: Sums) -> None:
    if [(v.dtype, len(v)) for v in reply.vectors] != [(v.dtype, len(v)) for v in totals]:
        raise ValueError("its sums have the wrong size or type")
    for total, vector in zip(totals, reply.vectors, strict=True):
        total += vector


def _shared(described: dict[str, Description]) -> Schema | None:
    """The public schema that all sites hold, if they do. Agreeing anew would reorder it."""
    first, *others = described.values()
    fields = attrgetter("public", "columns", "classes", "named")
    if first.public and all(fields(told) == fields(first) for told in others):
        return Schema(first.columns, first.classes, named=first.named)
    return None


def _with_bounds(schema: Schema, described: list[Description]) -> Schema:
    """Where the schema has no bounds, the widest in the sites' public schemas."""
    if not (public := [told for told in described if told.public]):
        return schema
    ends: list[list[float]] = [[] for _ in schema.columns]
    for told in public:
        names = [column.name for column in told.columns]
        places = match_names(schema.names, names) if told.named and schema.named else None
        for found, at in zip(ends, places or range(len(names)), strict=False):
            found += () if at is None else told.columns[at].bounds or ()
    columns = (
        replace(column, bounds=(min(found), max(found))) if found and not column.bounds else column
        for column, found in zip(schema.columns, ends, strict=True)
    )
    return replace(schema, columns=tuple(columns))


class Run:
    """What the coordinator's half of a method works with.

    Args:
        study: What to train.
        strict: A site whose columns do not fit is an error, and is not just left out.

    Attributes:
        schema: The agreed one.
        nodes: The sites still taking part, in order, each with its carrier's node.
        descriptions: What each site said of its table.
        validation: The study's validation rows, encoded.
        method: The method that is training, whose name goes with each request.
    """

    schema: Schema

    def __init__(self, study: Study, strict: bool = False) -> None:
        self.study, self.strict = study, strict
        self.nodes: dict[str, Hashable] = {}
        self.method: str | None = None
        self.descriptions: dict[str, Description] = {}
        self.left_out: dict[str, str] = {}
        self.notes: list[str] = []
        self.validation: tuple[Array, Array] | None = None
        self.rounds, self.upload_bytes = 0, Counter[str]()
        self._id = study.fingerprint if study.consortium else secrets.token_hex(8)
        self._exchanges = 0
        self._peers: dict[str, SumKey] | None = None
        self._relayed: dict[str, Any] = {}  # the fields of the next Ask that hold a sealed sum

    @property
    def total_rows(self) -> int:
        """The rows of all sites that take part."""
        return min(sum(self.descriptions[site].rows for site in self.nodes), MAX_ROWS)

    @property
    def leaf_floor(self) -> int:
        """The highest of their floors."""
        return max(1, *(self.descriptions[site].leaf_floor for site in self.nodes))

    @property
    def guarded(self) -> bool:
        """Whether any of them has a floor."""
        return self.leaf_floor > 1

    def note(self, text: str) -> None:
        """Tell the user `text` once, now and in the model's record."""
        if text not in self.notes:
            log.warning("%s", text)
            self.notes.append(text)

    def _leave_out(self, reasons: dict[str, str]) -> None:
        for site in sorted_categories(reasons):
            reason = printable(reasons[site])
            if not self.study.consortium:
                log.warning("Site %s is left out: %s", site, reason[:MAX_REASON])
            self.left_out[site] = reason[:MAX_REASON]
            self.nodes.pop(site, None)
        if reasons and self.study.consortium:
            mendable = all(isinstance(reason, _Absence) for reason in reasons.values())
            told = _by_site({site: self.left_out[site] for site in reasons})
            raise (Interrupted if mendable else ValueError)(f"A study needs every site. {told}")

    def _require_sites(self, least: int) -> None:
        if len(self.nodes) < least:
            told = _by_site(self.left_out)
            raise ValueError(f"{len(self.nodes)} sites can train, and {least} must. {told}".strip())

    def _pack(self, request: Message, peers: dict[str, SumKey] | None = None) -> Packet:
        self._exchanges += 1
        self.rounds += 1
        study = self.study
        public = study.schema if study.privacy else None
        schema = public if isinstance(request, Describe) else self.schema
        ask = Ask(
            PROTOCOL,
            self._id,
            self._exchanges,
            request,
            schema,
            method=self.method,
            seed=study.seed,
            evaluating=study.evaluate,
            peers=peers or {},
            privacy=study.privacy,
            honest_sites=study.honest_sites,
            **self._relayed,
        )
        self._relayed = {}
        return pack(ask)

    def begin(self, need_keys: bool) -> Conversation[None]:
        """Ask every node to describe its table, and agree the schema. Sums `need_keys`."""
        study = self.study
        replies = yield self._pack(Describe(study.task.name, study.methods))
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
            if need_keys and not self.descriptions[name].sum_key:
                failed[name] = "its reply is malformed: it has no key for secure sums"
        if study.consortium:
            self._admit_listed(study.consortium.sites, failed)
        else:
            self._leave_out(failed)
            self._agree()
        if study.validation is not None:
            self.validation = self._encode_validation(*study.validation)

    def _admit_listed(self, listed: Mapping[str, str], failed: dict[str, str]) -> None:
        """Keep the sites whose keys the study has `listed`, all of which must be there."""
        assert self.study.schema
        self.schema = self.study.schema
        for name in self.nodes.keys() - listed.keys():
            del self.nodes[name], self.descriptions[name]
        faults = {site: failed[site] for site in listed if site in failed}
        for site in listed.keys() - faults.keys():
            if site not in self.nodes:
                faults[site] = _Absence("it did not reply")
            elif not (signed := self.descriptions[site].sum_key) or not is_signed(
                listed[site], self.study.digest, site, signed.key, signed.signature
            ):
                faults[site] = "it has not signed this study with its listed key"
        self._leave_out(faults)

    def _agree(self) -> None:
        study = self.study
        self._require_sites(study.min_sites)
        described = {site: self.descriptions[site] for site in self.nodes}
        public = study.schema or _shared(described)
        schema, misfits, notes = agree(described, study.task, public, study.classes)
        if misfits and self.strict:
            raise ValueError(_by_site(misfits))
        self._leave_out(misfits)
        self._require_sites(study.min_sites)
        if len(schema.classes) == 1:
            raise ValueError(
                f"the sites name only the class {schema.classes[0]!r}, so a model would predict "
                "nothing else. If another is too rare for any one site to name, declare all with "
                "classes= (--class), and train with joint"
            )
        self.schema = study.aimed(_with_bounds(schema, [described[site] for site in self.nodes]))
        for note in notes:
            self.note(note)

    def _encode_validation(self, X: Any, y: Any) -> tuple[Array, Array]:
        try:
            values, targets = encode(self.schema, X), self.schema.task.encode(y)
            if len(values) != len(targets) or not len(values):
                raise ValueError("X and y must have as many rows, and at least one")
            if not self.schema.task.usable(targets).any():
                raise ValueError("no label is among the sites' classes")
        except ValueError as error:
            raise ValueError(f"the validation rows do not fit: {error}") from None
        return values, targets

    def exchange(
        self,
        request: Message,
        reply_type: Any,
        accept: Callable[[str, Any], None],
        peers: dict[str, SumKey] | None = None,
    ) -> Conversation[dict[str, str]]:
        """One round, in which no site is left out. Returns those that failed, with the reason.

        Args:
            request: What all sites are asked.
            reply_type: What they must reply with.
            accept: Gets each site's name and reply as they come. It refuses one by ValueError.
            peers: The sites' public keys, if the replies are to be masked.
        """
        sites = {node: site for site, node in self.nodes.items()}
        failed: dict[str, str] = dict.fromkeys(self.nodes, _Absence("it did not reply"))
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
        self, request: Message, reply_type: type[Result], check: Callable[[Result], None]
    ) -> Conversation[dict[str, Result]]:
        """Each site's reply to `request`, in site order.

        A site is left out if it sends no `reply_type`, or if `check` raises ValueError on it.
        """
        replies = {}

        def accept(site: str, reply: Result) -> None:
            check(reply)
            replies[site] = reply

        self._leave_out((yield from self.exchange(request, reply_type, accept)))
        self._require_sites(self.study.min_sites)
        return {site: replies[site] for site in self.nodes}

    def total(
        self,
        request: Summed,
        layout: Layout,
        reply_type: type[Sums] = Sums,
        keep: Callable[[str, Any], None] = lambda site, reply: None,
    ) -> Conversation[list[Array]]:
        """The sum of the vectors, of this `layout`, with which the sites answer `request`.

        Vectors add up modulo their width. Raises ValueError if any site fails. If replies are of a
        `reply_type` that holds more, `keep` gets each one with its site's name.
        """
        totals: list[Array] = [np.zeros(size, dtype) for dtype, size in layout]

        def accept(site: str, reply: Sums) -> None:
            _add_to(totals, reply)
            keep(site, reply)

        yield from self._from_all(request, reply_type, accept)
        return totals

    def seal(self, request: Sealed, most_bytes: int) -> Conversation[None]:
        """A sum for the sites alone: they get its total with the next request.

        Args:
            request: What they sum. They know the vectors' layout, which may itself be secret.
            most_bytes: The most that a site's vectors can take.
        """
        parts: dict[str, SealedPart] = {}
        totals: list[Array] = []

        def keep(site: str, part: SealedPart) -> None:
            refuse_past(most_bytes + TAG_BYTES, part.sealed.nbytes, "sealed bytes")
            parts[site] = part

        def add(_: str, reply: Sums) -> None:
            layout = [(vector.dtype, len(vector)) for vector in reply.vectors]
            refuse_past(most_bytes, bytes_of(layout), "summed bytes")
            totals[:] = totals or [np.zeros(size, dtype) for dtype, size in layout]
            _add_to(totals, reply)

        if self._sum_keys():
            yield from self._from_all(request, SealedPart, keep)
            self._relayed = {"sealed_parts": {site: parts[site] for site in self.nodes}}
        else:
            yield from self._from_all(request, Sums, add)
            self._relayed = {"plain_total": Sums(tuple(totals))}

    def _sum_keys(self) -> dict[str, SumKey]:
        """The keys of the sites that sum, as they were at the first sum. Empty for plain sums."""
        if self._peers is None:
            described = {site: self.descriptions[site] for site in self.nodes}
            wanted = self.study.secure_sums or self.study.honest_sites > 1
            wanted |= any(told.wants_masks for told in described.values())
            keys = {site: told.sum_key for site, told in described.items() if told.sum_key}
            self._peers = keys if wanted else {}
        return self._peers

    def _from_all(
        self, request: Summed, reply_type: type, accept: Callable[[str, Any], None]
    ) -> Conversation[None]:
        if failed := (yield from self.exchange(request, reply_type, accept, self._sum_keys())):
            self._leave_out(failed)
            told = _by_site({site: self.left_out[site] for site in failed})
            raise ValueError(f"A sum over all sites failed. {told}")
