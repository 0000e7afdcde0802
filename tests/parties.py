"""A study's coordinator and sites as real processes on loopback, and a proxy to put between."""

import io
import json
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

from flower_runtime import Runtime, as_flower_config, free_port

from drf_flower import SitePolicy, Study, load
from drf_flower.certificates import tls_key_path
from drf_flower.cli import build_app
from drf_flower.client import ForestClient
from drf_flower.federation.coordinator import Coordinator
from drf_flower.keys import write_node_keys
from drf_flower.methods import METHODS
from drf_flower.site_data import read_for_study

# `drf-flower`, with a fault put in. It notes what it listens on and starts, and notes and blocks
# any look-up or connection beyond loopback.
WATCHED = """
import sys, time

def watch(event, arguments):
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        print("WATCHED: calls", host, flush=True)
        raise OSError("blocked")
    if event == "socket.bind" and arguments[1][1]:  # urllib3 tests for IPv6 on port 0
        print("WATCHED: listens on", arguments[1], flush=True)

sys.addaudithook(watch)
{fault}
from drf_flower.cli import main
main()
"""

# Stops for ever at a step, once the site has stored it and before it replies.
HANGS_AT_STEP = """
from drf_flower.federation.site import Site
reply = Site.reply
def hanging(site, *request):
    answer = reply(site, *request)
    if site.approval and (site.state.round == {0} or (site.state.finished and {0} == -1)):
        print("HANGING", flush=True)
        time.sleep(3600)
    return answer
Site.reply = hanging
"""


def draft_study(folder, names, *options, sample=None, target="y"):
    """Keys for the sites, and study.toml on a free port. Returns the study."""
    sites = [f"--site={name}={write_node_keys(folder / f'{name}.key')}" for name in names]
    sample, out = sample or folder / f"{names[0]}.csv", folder / "study.toml"
    arguments = [sample, "--target", target, *sites, *options, "--out", out]
    arguments += ["--address", f"localhost:{free_port()}"]
    with redirect_stdout(io.StringIO()):  # a benchmark's output is its table alone
        build_app()(["study", *map(str, arguments)], standalone_mode=False)
    return Study.load(out)


class Parties(Runtime):
    """Runs the folder's study.toml. Site NAME has NAME.csv, NAME.key and the folder out-NAME."""

    def __init__(self, folder, cleanup):
        super().__init__(folder, cleanup)
        self.study = Study.load(self.folder / "study.toml")
        self.names = list(self.study.consortium.sites)
        self.port = int(self.study.consortium.address.rpartition(":")[2])
        self.env = {key: value for key, value in self.env.items() if "proxy" not in key.lower()}

    def command(self, name, *arguments, fault="", **env):
        """Our commands must keep Flower quiet by themselves."""
        program = sys.executable, "-c", WATCHED.format(fault=fault)
        return self.start(name, *program, *arguments, FLWR_TELEMETRY_ENABLED="1", **env)

    def site(self, name, *options, approve=True, file=None, **how):
        options += ("--approve", self.study.fingerprint) if approve else ()
        files = "--study", "study.toml", "--key", f"{name}.key", "--out", f"out-{name}"
        return self.command(name, "site", file or f"{name}.csv", *files, *options, **how)

    def coordinate(self, *options, out="out"):
        return self.command("coordinator", "coordinate", "study.toml", "--out", out, *options)

    def expect_exit(self, name, process, status, seconds=180):
        assert process.wait(seconds) == status, self.log(name)
        assert "Traceback" not in self.log(name) and "WATCHED: calls" not in self.log(name)

    def steps_answered(self, name):
        log = Path(self.env["DRF_FLOWER_STATE"], "replies.jsonl")
        entries = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [entry["round"] for entry in entries if entry["site"] == name]

    def model(self, out="out"):
        return load(self.folder / out / "model.drf")

    def undisturbed_forest(self):
        """What the study gives in this process, under approvals of its own."""
        sites, policy = {}, SitePolicy(folder=self.folder / "undisturbed")
        for name in self.names:
            X, y, _ = read_for_study(self.folder / f"{name}.csv", self.study)
            key = self.folder / f"{name}.key"
            sites[name] = ForestClient(X, y, study=self.study, key=key, policy=policy).make_site(
                name
            )
        coordinator = Coordinator(self.study, METHODS)
        while request := coordinator.request:
            coordinator.receive((name, site.reply(request)) for name, site in sites.items())
        return coordinator.forests[self.study.methods[0]]

    def start_stock_superlink(self):
        """At the study's address and under its certificate, with the study's keys registered."""
        (certificate := self.folder / "study.crt").write_text(self.study.consortium.certificate)
        (Path(self.env["FLWR_HOME"]) / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{self.port}"\n'
            f"root-certificates = {json.dumps(str(certificate))}\n"
        )
        self.start_superlink(
            self.port,
            *("--ssl-ca-certfile", certificate, "--ssl-certfile", certificate),
            *("--ssl-keyfile", tls_key_path(self.folder / "study.toml")),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        )
        for name in self.names:
            registered = self.flwr("supernode", "register", f"{name}.key.pub")
            assert registered.returncode == 0, registered.stdout

    def stock_node(self, site, **node_config):
        return self.start(
            site,
            *("flower-supernode", "--superlink", self.study.consortium.address),
            *("--root-certificates", "study.crt", "--auth-supernode-private-key", f"{site}.key"),
            *("--host", "127.0.0.1", "--port", free_port()),
            *("--node-config", as_flower_config(node_config)),
        )


@contextmanager
def parties(folder):
    with ExitStack() as cleanup:
        yield Parties(folder, cleanup)


class Proxy:
    """An HTTPS proxy that connects to one loopback port, whatever it is asked for.

    `behave(client)` serves each tunnel, and may be replaced at any time.
    """

    def __init__(self, port):
        self.port, self.behave, self.greeting = port, self.relay, b"200 OK"
        self.requests, self.stalled = [], threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._tunnel, args=[client], daemon=True).start()

    def _tunnel(self, client):
        with client, suppress(OSError):
            self.requests.append(client.recv(4096))
            client.sendall(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % self.greeting)
            self.behave(client)

    def relay(self, client, stall_until=None):
        """With an event as `stall_until`, an upload stalls until it is set, and then breaks."""

        def pump(source, sink, stall_until=None):
            with suppress(OSError):
                while data := source.recv(2**16):
                    if stall_until and len(data) > 8000:  # only a reply is so large
                        sink.sendall(data[:4000])
                        self.stalled.set()
                        stall_until.wait()
                        break
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=pump, args=[server, client], daemon=True).start()
            pump(client, server, stall_until)
