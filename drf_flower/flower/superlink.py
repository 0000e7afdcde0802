"""Flower's SuperLink inside this process, with only the calls that the listed sites' nodes make.

It has no control or runtime API, keeps nothing on disk and starts no process. Each site has one
open request at most. A node polls only while it has nothing to answer, so a poll gets the open
request even if it was delivered before: that mends a lost response, a broken upload and a restart.
"""

import asyncio
import queue
import socket
import ssl
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Self

import uvicorn
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import HTTPException, Request
from flwr.app import Message, MessageType, Metadata

from drf_flower.flower import internals
from drf_flower.flower.gate import Gate
from drf_flower.flower.internals import ObjectTree
from drf_flower.flower.records import answer_in, request_content
from drf_flower.flower.wire import HEARTBEAT_SECONDS, MAX_TRANSFER_BYTES, fits_inline
from drf_flower.packet import Packet

_HELD_POLL_SECONDS = 10  # well under the time after which nodes and proxies give up on a call
_SILENT_SECONDS = 3 * HEARTBEAT_SECONDS  # then a site no longer counts as connected
_MESSAGE_TTL = 365 * 86400.0  # the caller has the timeout
_CLOSING_SECONDS = 1  # for the responses that are on their way


@dataclass
class _Mailbox:
    """One site's exchange. Once the server runs, only its event loop changes this."""

    site: str
    node_id: int
    heard_at: float = -float("inf")
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    request: tuple[Message, ObjectTree, dict[str, Any]] | None = None  # open, and taken apart
    reply: ObjectTree | None = None  # of the upload that is under way
    uploaded_bytes: int = 0


class SuperLink:
    """Serves the sites' nodes on a thread, for as long as its `with` block lasts.

    Args:
        keys: Each site's public key, by its name.
        listener: A listening socket, which this closes.
        tls: Has the server's certificate and key.
    """

    def __init__(
        self,
        keys: Mapping[str, ec.EllipticCurvePublicKey],
        listener: socket.socket,
        tls: ssl.SSLContext,
    ) -> None:
        app, self._state, self._run_id = internals.fleet_app(self._attend)
        self._store = self._state.object_store
        spelt = {site: internals.public_key_to_bytes(key) for site, key in keys.items()}
        owner = internals.NOOP_FLWR_AID, internals.NOOP_ACCOUNT_NAME
        self._mailboxes = {
            site: _Mailbox(site, self._state.create_node(*owner, key, 0))
            for site, key in spelt.items()
        }
        self._by_node = {mailbox.node_id: mailbox for mailbox in self._mailboxes.values()}
        self._replies: queue.SimpleQueue[tuple[str, Message | tuple[ObjectTree, dict[str, bytes]]]]
        self._replies = queue.SimpleQueue()
        # Without this, each response waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            Gate(app, spelt.values()),
            http="h11",  # which bounds the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        config.load()
        config.ssl = tls
        self._server, self._listener = uvicorn.Server(config), listener
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        for mailbox in self._mailboxes.values():
            self._loop.call_soon_threadsafe(mailbox.filled.set)  # lets go of its poll
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([self._listener]))

    def connected(self) -> list[str]:
        """The sites that were heard from in the last few seconds."""
        since = time.monotonic() - _SILENT_SECONDS
        return [site for site, mailbox in self._mailboxes.items() if mailbox.heard_at > since]

    def send(self, site: str, request: Packet) -> None:
        """Give `site` this `request`, now or once it connects. Its last one must be answered."""
        mailbox = self._mailboxes[site]
        metadata = Metadata(
            run_id=self._run_id,
            message_id="",
            src_node_id=internals.SUPERLINK_NODE_ID,
            dst_node_id=mailbox.node_id,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=_MESSAGE_TTL,
            message_type=MessageType.TRAIN,
        )
        message = internals.make_message(metadata, request_content(request))
        taken_apart = internals.take_apart(message, fits_inline(request))

        def fill() -> None:
            mailbox.request = taken_apart
            mailbox.filled.set()

        self._loop.call_soon_threadsafe(fill)

    def receive(self, seconds: float) -> tuple[str, Packet | str] | None:
        """The next whole reply within `seconds`: the site, and its packet or why there is none."""
        try:
            site, reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            return None
        try:
            message = reply if isinstance(reply, Message) else internals.put_together(*reply)
            return site, answer_in(internals.recorddict_to_fitres(message.content, False))
        except (KeyError, TypeError, ValueError):
            return site, "its reply is malformed"

    async def _attend(self, request: Request) -> AsyncIterator[None]:
        """Runs around Flower's own handler of each call, once the node has proved who it is."""
        name, call = request.scope["path"].rpartition("/")[2], internals.fleet_request(request)
        if name == "activate-node":
            node_id = self._state.get_node_id_by_public_key(call.public_key)
            assert node_id, "the gate lets only listed keys in"
            self._state.deactivate_node(node_id)  # a killed node would keep its key taken
        else:
            node_id = call.node_id if name == "deactivate-node" else call.node.node_id
        mailbox = self._by_node[node_id]
        mailbox.heard_at = -float("inf") if name == "deactivate-node" else time.monotonic()
        if name == "pull-messages":
            with suppress(TimeoutError):
                await asyncio.wait_for(mailbox.filled.wait(), _HELD_POLL_SECONDS)
            self._post(mailbox)
        elif name == "push-messages":
            self._begin_upload(mailbox, call)
        elif name == "push-object":
            self._count_part(mailbox, call)
        yield
        if name.startswith("push-"):
            self._collect(mailbox, call)

    def _post(self, mailbox: _Mailbox) -> None:
        """Put the open request where Flower's handler finds it, as if for the first time."""
        if mailbox.request:
            envelope, tree, parts = mailbox.request
            self._drop_upload(mailbox)
            self._state.delete_messages({tree.object_id})
            for part_id in parts.keys() & set(self._store.preregister(self._run_id, tree)):
                self._store.put(part_id, parts[part_id].deflate())
            envelope.metadata.delivered_at = ""
            self._state.store_message_ins(envelope)

    def _drop_upload(self, mailbox: _Mailbox) -> None:
        if mailbox.reply:
            self._store.delete(mailbox.reply.object_id)
        mailbox.reply, mailbox.uploaded_bytes = None, 0

    def _begin_upload(self, mailbox: _Mailbox, call: Any) -> None:
        # Flower would also store a request that a node wrote to another in the SuperLink's name.
        answered = [message.metadata.reply_to_message_id for message in call.messages_list]
        is_reply = mailbox.request and answered == [mailbox.request[1].object_id]
        if not is_reply or len(call.message_object_trees) != 1:
            raise HTTPException(HTTPStatus.CONFLICT)
        self._drop_upload(mailbox)
        mailbox.reply = call.message_object_trees[0]

    def _count_part(self, mailbox: _Mailbox, call: Any) -> None:
        if not mailbox.reply:
            raise HTTPException(HTTPStatus.CONFLICT)
        mailbox.uploaded_bytes += call.ByteSize()
        if mailbox.uploaded_bytes > MAX_TRANSFER_BYTES:
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    def _collect(self, mailbox: _Mailbox, call: Any) -> None:
        """Hand over the site's reply if it is whole after this `call`, and close its request."""
        if not (mailbox.request and (tree := mailbox.reply)):
            return
        reply: Message | tuple[ObjectTree, dict[str, bytes]]
        if tree.children:
            parts = {}
            for part in internals.iterate_object_tree(tree):
                if not (content := self._store.get(part.object_id)):
                    return
                parts[part.object_id] = content
            reply = tree, parts
        else:
            reply = internals.message_from_proto(call.messages_list[0])
        request_id = mailbox.request[1].object_id
        self._state.delete_messages({request_id})
        self._store.delete(request_id)
        self._drop_upload(mailbox)
        mailbox.request = None
        mailbox.filled.clear()
        self._replies.put((mailbox.site, reply))
