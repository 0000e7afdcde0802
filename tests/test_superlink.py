"""Our SuperLink and our node, over real TLS on loopback, in one process."""

import http.client
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from drf_flower.certificates import new_certificate
from drf_flower.flower import internals, superlink, supernode, wire
from drf_flower.flower.records import reply_to, request_in
from drf_flower.flower.superlink import SuperLink
from drf_flower.flower.supernode import SuperNode
from drf_flower.keys import new_key
from drf_flower.packet import Packet

SMALL = Packet(b'"small"', [np.arange(3)])
LARGE = Packet(b'"large"', [np.arange(1_500_000), np.zeros(2), np.zeros(2)])


@pytest.fixture
def secured(tmp_path):
    certificate, secret = new_certificate("localhost")
    (tmp_path / "tls.key").write_bytes(secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "tls.key")
    trust = ssl.create_default_context(cadata=certificate)
    return SimpleNamespace(certificate=certificate, tls=tls, trust=trust)


@pytest.fixture
def live(secured):
    listener, keys = socket.create_server(("127.0.0.1", 0)), {"a": new_key(), "b": new_key()}
    port = listener.getsockname()[1]
    public = {name: key.public_key() for name, key in keys.items()}
    with SuperLink(public, listener, secured.tls) as link:
        yield SimpleNamespace(link=link, keys=keys, port=port, **vars(secured))


class Done(Exception):
    pass


def done(*told):
    raise Done(*told)


def answer_once(live, name, answer):
    node = SuperNode(f"127.0.0.1:{live.port}", live.certificate, live.keys[name], print)
    with node, suppress(Done):
        node.serve(answer, done)


def first_words(port, certificate, key):
    """What a node tells its operator first."""
    with (
        SuperNode(f"127.0.0.1:{port}", certificate, key, done) as node,
        pytest.raises(Done) as told,
    ):
        node.serve(None, None)
    return str(told.value)


@contextmanager
def by_hand(live, name):
    """The calls of a node that has connected, and its place in their arguments."""
    key = live.keys[name]
    client, call = internals.fleet_client(f"127.0.0.1:{live.port}", live.trust, key)
    with closing(client):
        spelt = internals.public_key_to_bytes(key.public_key())
        node_id = call("ActivateNode", public_key=spelt, heartbeat_interval=10).node_id
        yield call, {"node_id": node_id}


def push(call, node, message, inline=True):
    envelope, tree, parts = internals.take_apart(message, inline)
    listed = {
        "messages_list": [internals.message_to_proto(envelope)],
        "message_object_trees": [tree],
    }
    return call("PushMessages", node=node, **listed), parts


def pull(call, node):
    return internals.message_from_proto(call("PullMessages", node=node).messages_list[0])


def same(one, other):
    return one.header == other.header and all(map(np.array_equal, one.arrays, other.arrays))


@pytest.mark.parametrize("asked", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("answered", [SMALL, LARGE], ids=["small", "large"])
def test_packets_arrive_whole_and_nothing_of_them_is_kept(live, asked, answered):
    seen = []
    for name in "ab":
        live.link.send(name, asked)
    for name in "ab":
        answer_once(live, name, lambda request: seen.append(request) or answered)
        site, reply = live.link.receive(5)
        assert site == name and same(reply, answered) and same(seen.pop(), asked)
    assert len(live.link._store) == live.link._state.num_message_ins() == 0


def test_the_reported_time_is_a_constant(live):
    live.link.send("a", SMALL)
    answer_once(live, "a", lambda request: request)
    assert live.link._state.get_run_info()[0].clientapp_runtime == 0


def test_a_key_is_never_taken_and_a_lost_request_comes_again(live, monkeypatch):
    live.link.send("a", SMALL)
    with by_hand(live, "a") as (call, node):
        assert same(request_in(pull(call, node)), SMALL)
    assert live.link.connected() == ["a"]
    monkeypatch.setattr(superlink, "_SILENT_SECONDS", 0)
    assert live.link.connected() == []
    answer_once(live, "a", lambda request: request)
    assert same(live.link.receive(5)[1], SMALL)


def test_half_an_upload_holds_up_nobody_and_is_dropped(live):
    for name in "ab":
        live.link.send(name, SMALL)
    with by_hand(live, "a") as (call, node):
        push(call, node, reply_to(pull(call, node), LARGE), inline=False)
    answer_once(live, "b", lambda _: LARGE)
    assert live.link.receive(5)[0] == "b" and live.link.receive(0) is None
    answer_once(live, "a", lambda _: SMALL)
    assert same(live.link.receive(5)[1], SMALL) and len(live.link._store) == 0


def test_a_site_can_only_answer_its_own_request(live):
    for name in "ab":
        live.link.send(name, SMALL)
    with by_hand(live, "a") as (call, node), by_hand(live, "b") as (call_of_b, node_of_b):
        request_to_b = pull(call_of_b, node_of_b)
        for forged in (reply_to(request_to_b, SMALL), request_to_b):
            with pytest.raises(httpx.HTTPStatusError, match="409"):
                push(call, node, forged)
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            pull(call, node_of_b)
    assert live.link.receive(0) is None


def test_an_upload_is_bounded_in_all(live, monkeypatch):
    monkeypatch.setattr(superlink, "MAX_TRANSFER_BYTES", 2**20)
    live.link.send("a", SMALL)
    with by_hand(live, "a") as (call, node):
        reply = reply_to(pull(call, node), LARGE)
        accepted, parts = push(call, node, reply, inline=False)
        place = {"node": node, "run_id": reply.metadata.run_id, "session_id": accepted.session_id}
        with pytest.raises(httpx.HTTPStatusError, match="413"):
            for name, part in parts.items():
                call("PushObject", **place, object_id=name, object_content=part.deflate())


def status_of(live, path, method="POST", listed=True, **headers):
    key = (live.keys["a"] if listed else new_key()).public_key()
    headers = {
        "content-type": "application/protobuf",
        internals.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(internals.public_key_to_bytes(key)),
    } | {name.replace("_", "-"): value for name, value in headers.items()}
    connection = http.client.HTTPSConnection("127.0.0.1", live.port, context=live.trust, timeout=9)
    with closing(connection):
        connection.request(method, path, None, headers)
        return connection.getresponse().status


def test_no_spelling_of_another_path_is_served(live):
    closed = "control/start-run control/register-node runtime/acquire-task runtime/push-object"
    for target in [*closed.split(), "fleet/register-node", "fleet/get-fab", "../health", "../docs"]:
        for prefix in (
            *("/v1/", "//v1//", "/V1/", "/v1/fleet/../", "/v1/fleet/%2e%2e/", "/v1/fleet/..%2f"),
            *("/v1/fleet/%252e%252e/", "/v1/fleet/..;/", "/v1/fleet/..\\"),
            *("/v1/fleet/pull-messages/../../", "/v1/fleet/pull-messages%3f/../../"),
            f"https://127.0.0.1:{live.port}/v1/",
        ):
            assert status_of(live, prefix + target) == 404, prefix + target
    assert status_of(live, "/v1/fleet/pull-messages", "GET") == 404
    # A listed public key is no proof, however the host is spelt.
    for host in ("localhost", "localhost/v1/runtime/push-object?"):
        assert status_of(live, "/v1/fleet/push-object", host=host) == 401


def test_a_body_is_refused_before_it_is_read(live):
    push_object, heartbeat = "/v1/fleet/push-object", "/v1/fleet/send-node-heartbeat"
    assert status_of(live, push_object, content_length=wire.MAX_CALL_BYTES + 1) == 413
    assert status_of(live, heartbeat, content_length=10_000) == 413
    assert status_of(live, push_object, transfer_encoding="chunked", content_length=1) == 411
    assert status_of(live, push_object, listed=False, content_length=1000) == 401


def test_a_node_says_when_its_key_or_the_certificate_is_another(live):
    assert "does not know this key" in first_words(live.port, live.certificate, new_key())
    other = new_certificate("localhost")[0]
    assert "is not the study's" in first_words(live.port, other, live.keys["a"])
    assert live.link.connected() == []


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (307, {"Location": "/elsewhere", "Content-Length": 0}, "answers 307"),
        (200, {"Content-Length": 2**40}, "must state its size"),
        (200, {"Content-Length": 9, "Content-Encoding": "gzip"}, "must state its size"),
        (200, {}, "must state its size"),
        (401, {"Date": "Mon, 01 Jan 2024 00:00:00 GMT"}, "more than 5 seconds fast"),
        (401, {"Date": "Fri, 01 Jan 2100 00:00:00 GMT"}, "more than 5 minutes slow"),
    ],
)
def test_a_node_takes_no_odd_response(secured, status, headers, words):
    asked = []

    class Odd(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Odd) as server:
        server.socket = secured.tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert words in first_words(server.server_port, secured.certificate, new_key())
    assert asked == ["/v1/fleet/activate-node"]


def test_a_download_is_bounded_in_all(live, monkeypatch):
    monkeypatch.setattr(supernode, "MAX_TRANSFER_BYTES", 2**20)
    live.link.send("a", LARGE)

    def tell(text):
        assert "Connected" in text or done(text)

    node = SuperNode(f"127.0.0.1:{live.port}", live.certificate, live.keys["a"], tell)
    with node, pytest.raises(Done, match="past the limit"):
        node.serve(None, None)
