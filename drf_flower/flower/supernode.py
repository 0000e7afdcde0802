"""A SuperNode that carries our packets and nothing else.

It speaks Flower's Fleet API, to `drf-flower coordinate` or to a stock SuperLink. It never
downloads a submitted app, starts no process and listens on no port. It outlasts every fault of
the network, and says what each one is.
"""

import itertools
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import httpx
from flwr.app import Message

from drf_flower.checks import refuse_past
from drf_flower.flower import internals
from drf_flower.flower.faults import (
    explain,
    is_passing,
    seconds_asked_for,
    stop_if_proxy_wants_password,
)
from drf_flower.flower.internals import ObjectTree
from drf_flower.flower.records import reply_to, request_in
from drf_flower.flower.wire import (
    HEARTBEAT_SECONDS,
    MAX_CALL_BYTES,
    MAX_TRANSFER_BYTES,
    fits_inline,
)
from drf_flower.keys import SiteKey
from drf_flower.packet import Packet

_TIMEOUT = httpx.Timeout(30, connect=10)  # seconds without a byte; a poll is held for less
# Waits start short, so that a round is quick, and double while nothing changes.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 2.0
_REPORTED_SECONDS = 0.0  # Flower asks how long an answer took, which would tell of the rows


def _wait(attempt: int) -> float:
    return float(min(_SHORTEST_WAIT * 2 ** min(attempt, 10), _LONGEST_WAIT))


def _check_response(response: httpx.Response) -> None:
    """Runs before the body is read, which it then is only if it is of a known, bounded size."""
    response.raise_for_status()
    length = response.headers.get("content-length", "")
    encoded = "content-encoding" in response.headers or "transfer-encoding" in response.headers
    if encoded or not length.isdecimal() or int(length) > MAX_CALL_BYTES:
        raise ValueError(f"a response must state its size, of at most {MAX_CALL_BYTES:,} bytes")


class SuperNode:
    """One site's connection. Use it in a `with` block, and call `serve`.

    Args:
        address: The SuperLink's HOST:PORT.
        certificate: The only one to trust, in PEM form.
        key: The site's, which the SuperLink has registered.
        tell: Gets a sentence whenever the connection is made, or fails in a new way.
    """

    def __init__(
        self, address: str, certificate: str, key: SiteKey, tell: Callable[[str], None]
    ) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            tls.load_verify_locations(cadata=certificate)
        except (ssl.SSLError, TypeError, ValueError):
            raise ValueError("the coordinator's certificate in the study cannot be read") from None
        self._address, self._public_key = address, internals.public_key_to_bytes(key.public_key())
        self._http, self._call_once = internals.fleet_client(address, tls, key)
        self._http.follow_redirects = False  # or a coordinator could aim at the site's network
        self._http.timeout = _TIMEOUT
        self._http.headers["accept-encoding"] = "identity"
        self._http.event_hooks["response"].append(_check_response)
        self._node_id: int | None = None
        self._closed = threading.Event()
        self._tell_operator, self._last_told = tell, ""

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._node_id is not None:
            self._http.timeout = httpx.Timeout(_LONGEST_WAIT)
            with suppress(httpx.HTTPError, ValueError):
                self._call_once("DeactivateNode", node_id=self._node_id)
        self._http.close()

    def serve(self, answer: Callable[[Packet], Packet], after_reply: Callable[[], None]) -> None:
        """Reply to each request with its `answer`, until the process is interrupted.

        `after_reply` is called once the SuperLink has each reply.
        Raises ConnectionError if a proxy wants a password, since trying on could lock an account.
        """
        while True:
            try:
                if self._node_id is None:
                    self._activate()
                self._exchange(answer)
                after_reply()
            except (httpx.HTTPStatusError, ValueError) as error:
                status = (
                    error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 0
                )
                if status == httpx.codes.UNAUTHORIZED and self._node_id is not None:
                    self._node_id = None  # a SuperLink that restarted has new ids
                    continue
                if status != httpx.codes.CONFLICT:  # it has this reply, or wants it no more
                    self._tell(explain(error, self._address))
                    time.sleep(_LONGEST_WAIT)

    def _tell(self, text: str) -> None:
        if text != self._last_told:
            self._last_told = text
            self._tell_operator(text)

    def _call(self, name: str, **fields: Any) -> Any:
        """Make a call, again and again while its fault is one that passes."""
        for attempt in itertools.count():
            try:
                response = self._call_once(name, **fields)
                break
            except httpx.HTTPError as error:
                stop_if_proxy_wants_password(error)
                if not is_passing(error):
                    raise
                if attempt:  # one failure is often only a kept connection that had been closed
                    self._tell(explain(error, self._address))
                time.sleep(max(_wait(attempt), seconds_asked_for(error)))
        if attempt > 1 or name == "ActivateNode":
            self._tell(f"Connected to the coordinator at {self._address}.")
        return response

    def _activate(self) -> None:
        interval = internals.HEARTBEAT_MIN_INTERVAL
        response = self._call(
            "ActivateNode", public_key=self._public_key, heartbeat_interval=interval
        )
        self._node_id = response.node_id

    def _beat(self) -> None:
        interval = internals.HEARTBEAT_MIN_INTERVAL
        while not self._closed.wait(HEARTBEAT_SECONDS):
            # `serve` meets the same faults, and tells them. A closed client raises RuntimeError.
            with suppress(httpx.HTTPError, RuntimeError, ValueError):
                if node_id := self._node_id:
                    node = {"node_id": node_id}
                    self._call_once("SendNodeHeartbeat", node=node, heartbeat_interval=interval)

    def _exchange(self, answer: Callable[[Packet], Packet]) -> None:
        envelope, tree = self._next_envelope()
        inline = not tree.children
        message = envelope if inline else self._download(envelope.metadata.run_id, tree)
        packet = answer(request_in(message))
        self._upload(reply_to(message, packet), inline and fits_inline(packet))

    def _next_envelope(self) -> tuple[Message, ObjectTree]:
        for attempt in itertools.count():
            due = time.monotonic() + _wait(attempt)
            pulled = self._call("PullMessages", node={"node_id": self._node_id})
            if pulled.messages_list and pulled.message_object_trees:
                break
            # Our SuperLink holds a poll until it has a message. A stock one answers at once.
            time.sleep(max(due - time.monotonic(), 0))
        return internals.message_from_proto(pulled.messages_list[0]), pulled.message_object_trees[0]

    def _download(self, run_id: int, tree: ObjectTree) -> Message:
        place = {"node": {"node_id": self._node_id}, "run_id": run_id}
        parts, size = {}, 0
        for part_id in {part.object_id for part in internals.iterate_object_tree(tree)}:
            for attempt in itertools.count():
                pulled = self._call("PullObject", **place, object_id=part_id)
                if not pulled.object_found:
                    raise ValueError("a request was withdrawn")
                if pulled.object_available:
                    break
                time.sleep(_wait(attempt))
            parts[part_id] = pulled.object_content
            size += len(parts[part_id])
            refuse_past(MAX_TRANSFER_BYTES, size, "bytes in a request")
        self._call("ConfirmMessageReceived", **place, message_object_id=tree.object_id)
        return internals.put_together(tree, parts)

    def _upload(self, reply: Message, inline: bool) -> None:
        envelope, tree, parts = internals.take_apart(reply, inline)
        node = {"node_id": self._node_id}
        accepted = self._call(
            "PushMessages",
            node=node,
            messages_list=[internals.message_to_proto(envelope)],
            message_object_trees=[tree],
            clientapp_runtime_list=[_REPORTED_SECONDS],
        )
        place = {"node": node, "run_id": reply.metadata.run_id, "session_id": accepted.session_id}
        for part_id in parts.keys() & set(accepted.objects_to_push):
            content = parts[part_id].deflate()
            self._call("PushObject", **place, object_id=part_id, object_content=content)
