"""The pinned SuperNode, the proxy in front of the SuperLink, and their keys."""

import http.client
import json
import signal
import sqlite3
import ssl
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError
from flower_runtime import deployment, stop, wait_until

from drf_flower.certificates import write_certificates
from drf_flower.deployment.proxy import write_proxy_config
from drf_flower.flower.supernode import FAILURE_REASON, run_supernode
from drf_flower.keys import write_node_keys

INSTALLED_CLIENT = """
import os
import numpy as np
from flwr.app import ConfigRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

class Client(NumPyClient):
    def __init__(self, context):
        self.context = context

    def fit(self, parameters, config):
        if config["round"] == 2:
            raise KeyError("patient Ada")
        state = self.context.state.setdefault("fits", ConfigRecord({"count": 0}))
        state["count"] += 1
        facts = {"fits": state["count"], "pid": os.getpid(), **self.context.node_config}
        return [np.arange(config["megabytes"] * 2**17)], 1, facts

app = ClientApp(client_fn=lambda context: Client(context).to_client())
"""

SUBMITTED_SERVER = """
import json, pathlib
from flwr.common import Parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

def server_fn(context):
    rounds = []

    class Record(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            rounds.append([repr(failure) for failure in failures] + [
                {**res.metrics, "last": int(parameters_to_ndarrays(res.parameters)[0][-1])}
                for _, res in results
            ])
            pathlib.Path("rounds.json").write_text(json.dumps(rounds))
            return None, {}

    strategy = Record(
        min_fit_clients=1, min_available_clients=1, fraction_evaluate=0,
        initial_parameters=Parameters([], ""),
        on_fit_config_fn=lambda number: {"round": number, **context.run_config},
    )
    config = ServerConfig(num_rounds=context.run_config["rounds"])
    return ServerAppComponents(strategy=strategy, config=config)

app = ServerApp(server_fn=server_fn)
"""

SUBMITTED_PROJECT = """
[project]
name = "other"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "tests"
[tool.flwr.app.components]
serverapp = "submitted_server:app"
clientapp = "site_client:app"
[tool.flwr.app.config]
rounds = 1
megabytes = 1
"""


def write_apps(folder):
    """The submitted client has the installed one's module name, and leaves a mark on import."""
    (folder / "site_client.py").write_text(INSTALLED_CLIENT)
    app = folder / "other"
    app.mkdir()
    (app / "pyproject.toml").write_text(SUBMITTED_PROJECT)
    (app / "submitted_server.py").write_text(SUBMITTED_SERVER)
    mark = f"open({str(folder / 'imported')!r}, 'w').close()"
    (app / "site_client.py").write_text(mark + INSTALLED_CLIENT)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with deployment(tmp_path_factory.mktemp("deployment"), "--database", "state.db") as runtime:
        write_apps(runtime.folder)
        yield runtime


def run_other_app(live, **config):
    record = live.folder / "rounds.json"
    record.unlink(missing_ok=True)
    output = live.run("other", config=config, timeout=120)
    assert record.exists(), output
    return json.loads(record.read_text()), output


def listed(live, *command):
    return json.loads(live.flwr(*command, "--format", "json").stdout)


@pytest.mark.slow
def test_a_pinned_node_runs_only_its_own_client_where_a_stock_node_runs_any(live):
    mark = live.folder / "imported"
    node = live.start_pinned_node("pinned", "site_client:app", {"site": "Zürich"})
    (first, failed, third), output = run_other_app(live, rounds=3, megabytes=12)
    answer = {"pid": node.pid, "site": "Zürich", "last": 12 * 2**17 - 1}
    assert (first, third) == ([answer | {"fits": 1}], [answer | {"fits": 2}])

    assert FAILURE_REASON in failed[0]
    assert "patient Ada" in live.log("pinned")
    for seen_by_server in (failed[0], output, live.log("superlink")):
        assert "patient Ada" not in seen_by_server and "KeyError" not in seen_by_server

    [[next_run]], _ = run_other_app(live)
    assert (next_run["fits"], next_run["pid"]) == (1, node.pid)
    assert not mark.exists()
    stop(node)

    stock = live.start_stock_node("stock", {"site": "trusting"})
    [[reply]], _ = run_other_app(live)
    stop(stock)
    assert reply["site"] == "trusting"
    assert mark.exists()


@pytest.mark.slow
def test_a_node_signs_off_when_stopped_and_can_start_again(live):
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        node = live.start_pinned_node("restarted", "site_client:app")
        wait_until(lambda: "Connected" in live.log("restarted"), "the node", timeout=30)
        node.send_signal(stop_signal)
        assert node.wait(15) == 0
        assert "Traceback" not in live.log("restarted")
    assert "online" not in {node["status"] for node in listed(live, "supernode", "list")["nodes"]}


@pytest.mark.slow
def test_a_node_outlasts_a_locked_database(live):
    node = live.start_pinned_node("patient", "site_client:app")
    live.wait_for_sites("patient")
    with closing(sqlite3.connect(live.folder / "state.db", timeout=30)) as database:
        database.execute("BEGIN IMMEDIATE")
        wait_until(lambda: "retrying" in live.log("patient"), "a failed poll", timeout=60)
    [[reply]], _ = run_other_app(live)
    assert reply["pid"] == node.pid
    stop(node)


@pytest.mark.slow
def test_a_node_with_an_unregistered_key_fails_and_says_so(live):
    write_node_keys(live.folder / "stranger.key")
    assert live.start_pinned_node("stranger", "site_client:app").wait(30) != 0
    assert "has registered the key" in live.log("stranger")


@pytest.mark.slow
def test_a_node_follows_no_redirect(live, monkeypatch):
    asked = []

    class Redirect(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", "0")
            self.end_headers()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(live.certificates.server, live.certificates.server_key)
    with HTTPServer(("127.0.0.1", 0), Redirect) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(live, "address", f"127.0.0.1:{server.server_port}")
        exit_code = live.start_pinned_node("redirected", "site_client:app").wait(30)
        server.shutdown()
    assert exit_code != 0
    assert asked == ["/v1/fleet/activate-node"]


@pytest.mark.slow
def test_the_proxy_lets_nobody_submit_a_run_or_register_a_node(live):
    def runs_and_nodes():
        return len(listed(live, "ls")["runs"]), len(listed(live, "supernode", "list")["nodes"])

    before = runs_and_nodes()
    public_key = write_node_keys(live.folder / "outsider.key")
    for command in (["run", "other"], ["supernode", "register", public_key]):
        result = live.flwr(*command, "proxy")
        assert result.returncode != 0, result.stdout
    assert runs_and_nodes() == before


def post(live, port, path):
    trust = ssl.create_default_context(cafile=live.certificates.authority)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=trust, timeout=10)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    with connection.getresponse() as response:
        return response.status, response.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    ["control/start-run", "control/register-node", "fleet/register-node", "runtime/acquire-task"],
)
def test_no_spelling_of_a_closed_path_passes_the_proxy(live, target):
    assert post(live, live.superlink_port, f"/v1/{target}")[0] != 404
    for prefix in (
        "/v1/",
        "//v1//",
        "/v1/fleet/../",
        "/v1/fleet/%2e%2e/",
        "/v1/fleet/..%2f",
        "/v1/fleet/%252e%252e/",
        "/v1/fleet/..;/",
        "/v1/fleet/..\\",
        "/v1/fleet/pull-messages/../../",
        "/v1/fleet/pull-messages%3f/../../",
        f"https://127.0.0.1:{live.superlink_port}/v1/",
    ):
        status, body = post(live, live.proxy_port, prefix + target)
        assert status == 404 and b"nginx" in body, prefix

    open_path = "/v1/fleet/pull-messages"
    disguised = post(live, live.proxy_port, f"/v1/{target}/../../..{open_path}")
    assert disguised == post(live, live.superlink_port, open_path)


def test_the_server_certificate_is_valid_for_its_host_alone(tmp_path):
    files = write_certificates(tmp_path, "forest.example.org")
    authority, server = (
        x509.load_pem_x509_certificate(path.read_bytes())
        for path in (files.authority, files.server)
    )
    policy = PolicyBuilder().store(Store([authority]))
    policy.build_server_verifier(x509.DNSName("forest.example.org")).verify(server, [])
    with pytest.raises(VerificationError):
        policy.build_server_verifier(x509.DNSName("other.example.org")).verify(server, [])


def test_private_keys_are_for_their_owner_and_never_overwritten(tmp_path):
    server_key, node_key = write_certificates(tmp_path, "10.0.0.7").server_key, tmp_path / "node"
    write_node_keys(node_key)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="never overwritten"):
        write_certificates(tmp_path, "10.0.0.7")
    with pytest.raises(ValueError, match="never overwritten"):
        write_node_keys(node_key)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert {key.stat().st_mode & 0o777 for key in (server_key, node_key)} == {0o600}


@pytest.mark.parametrize("host", ["", "example.org:443", "https://example.org", "a b"])
def test_a_bad_host_is_refused_before_anything_is_written(tmp_path, host):
    with pytest.raises(ValueError, match="not a host name"):
        write_certificates(tmp_path, host)
    assert not list(tmp_path.iterdir())


def test_the_proxy_refuses_settings_that_nginx_would_misread(tmp_path):
    files = write_certificates(tmp_path / "$odd", "localhost")
    with pytest.raises(ValueError, match="misread"):
        write_proxy_config(tmp_path, files, listen_host="::1", port=1, superlink_port=2)
    with pytest.raises(ValueError, match="different ports"):
        write_proxy_config(tmp_path, files, listen_host="::1", port=2, superlink_port=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"superlink": "https://localhost:1"}, "HOST:PORT"),
        ({"private_key": Path("node.pub")}, "cannot read the private key"),
        ({"root_certificates": Path("node")}, "cannot read the certificates"),
        ({}, "not a ClientApp"),
    ],
)
def test_a_node_names_a_bad_setting_before_it_connects(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    write_node_keys(Path("node"))
    settings = {"superlink": "localhost:1", "private_key": Path("node")} | change
    with pytest.raises(ValueError, match=message):
        run_supernode("json:loads", **settings)
