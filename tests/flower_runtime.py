"""Real Flower processes for tests, kept on this machine and stopped afterwards."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from drf_flower.certificates import write_certificates
from drf_flower.deployment.project import write_project
from drf_flower.deployment.proxy import write_proxy_config
from drf_flower.keys import write_node_keys

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
PINNED_NODE = """
import json, pathlib, sys
from drf_flower.flower.supernode import run_supernode
app, address, key, authority, config = sys.argv[1:]
run_supernode(app, address, private_key=pathlib.Path(key),
              root_certificates=pathlib.Path(authority), node_config=json.loads(config))
"""


def write_site_files(folder, names):
    """NAME.csv for each name: columns x0 to x2, and a label y that follows from the first two."""
    for seed, name in enumerate(names):
        values = np.random.default_rng(seed).normal(size=(200, 3)).round(2)
        rows = pd.DataFrame(values, columns=["x0", "x1", "x2"])
        rows["y"] = np.where(2 * rows["x0"] + rows["x1"] > 0, "yes", "no")
        rows.to_csv(folder / f"{name}.csv", index=False)


def find_nginx():
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    return nginx or pytest.skip("nginx is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def flower_env(tmp_path):
    """An environment in which Flower and Ray call no outside host and leave HOME alone."""
    home = Path(tmp_path) / "home"
    (home / ".flwr").mkdir(parents=True, exist_ok=True)
    # Without this file, Ray asks cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(home),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "DRF_FLOWER_STATE": str(home / "site-state"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def wait_until(condition, what, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def stop(process):
    """Ends a process from `Runtime.start`, and whatever it left in its process group."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Runtime:
    """Processes that share a folder, an environment and a SuperLink."""

    def __init__(self, folder, cleanup):
        self.folder = Path(folder)
        self.env = flower_env(folder)
        self._cleanup = cleanup

    def start(self, name, *command):
        """Starts a background process, whose output is `self.log(name)`."""
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [str(part) for part in command],
                env=self.env,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._cleanup.callback(stop, process)
        return process

    def start_server(self, name, port, *command):
        process = self.start(name, *command)

        def listening():
            assert process.poll() is None, self.log(name)
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listening, name)
        return process

    def start_superlink(self, port, *options):
        address = ["--host", "127.0.0.1", "--port", port]
        return self.start_server("superlink", port, "flower-superlink", *address, *options)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for_sites(self, *names):
        def connected():
            logs = [self.log(name) for name in names]
            assert not any("Error" in log for log in logs), logs
            return all("Connected to" in log for log in logs)

        wait_until(connected, "the sites", timeout=240)

    def flwr(self, *arguments, timeout=300):
        """Runs the `flwr` command; the result's `stdout` holds all of its output."""
        return subprocess.run(
            ["flwr", *map(str, arguments)],
            env=self.env,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )

    def run(self, app, *options, config=None, timeout=300):
        """Runs an app to its end and returns its output. Flower exits 0 if the app raises."""
        if config:
            options = (*options, "--run-config", as_flower_config(config))
        result = self.flwr("run", app, "--stream", *options, timeout=timeout)
        assert result.returncode == 0, result.stdout
        return result.stdout


class Simulation(Runtime):
    def run(self, app, *options, nodes=2, **settings):
        federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
        return super().run(app, *options, "--federation-config", federation, **settings)


class Deployment(Runtime):
    """`flwr` reaches the SuperLink directly, or nginx by the connection name "proxy"."""

    def __init__(self, folder, cleanup):
        super().__init__(folder, cleanup)
        self.certificates = write_certificates(self.folder, "localhost")
        self.superlink_port, self.proxy_port = free_port(), free_port()
        self.address = f"localhost:{self.proxy_port}"
        trust = f"root-certificates = {json.dumps(str(self.certificates.authority))}"
        (Path(self.env["FLWR_HOME"]) / "config.toml").write_text(
            '[superlink]\ndefault = "direct"\n'
            f'[superlink.direct]\naddress = "127.0.0.1:{self.superlink_port}"\n{trust}\n'
            f'[superlink.proxy]\naddress = "{self.address}"\n{trust}\n'
        )

    def register(self, name):
        """Makes and registers a node's keys, and returns the private one."""
        key = self.folder / f"{name}.key"
        if not key.exists():
            result = self.flwr("supernode", "register", write_node_keys(key))
            assert result.returncode == 0, result.stdout
        return key

    def start_pinned_node(self, name, client_app_ref, node_config=None):
        """The app's module must be installed, or lie in `self.folder`."""
        return self.start(
            name,
            *(sys.executable, "-c", PINNED_NODE, client_app_ref, self.address),
            *(self.register(name), self.certificates.authority, json.dumps(node_config or {})),
        )

    def write_app(self):
        """The app of `drf-flower init`, to run on this deployment."""
        write_project(self.folder / "app", "localhost", self.proxy_port, self.superlink_port, 2)
        return self.folder / "app"

    def start_site(self, name, *arguments, program=("drf-flower",)):
        trust = "--ca", self.certificates.authority, "--key", self.register(name)
        return self.start(name, *program, "site", *arguments, "--superlink", self.address, *trust)

    def start_stock_node(self, name, node_config=None):
        return self.start(
            name,
            *("flower-supernode", "--superlink", self.address),
            *("--root-certificates", self.certificates.authority),
            *("--auth-supernode-private-key", self.register(name)),
            *("--host", "127.0.0.1", "--port", free_port()),
            *(("--node-config", as_flower_config(node_config)) if node_config else ()),
        )


def as_flower_config(values):
    return " ".join(f"{key}={json.dumps(value, default=str)}" for key, value in values.items())


@contextmanager
def simulation(tmp_path):
    """Yields a `Simulation`. Apps run with `tmp_path` as their working directory."""
    with ExitStack() as cleanup:
        runtime = Simulation(tmp_path, cleanup)
        # `flwr run` would detach this daemon itself; starting it here gives us its process id.
        port = int(runtime.env["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"])
        runtime.start_superlink(port, "--insecure", "--simulation")
        yield runtime


@contextmanager
def deployment(tmp_path, *superlink_options):
    """Yields a `Deployment`: a SuperLink with TLS and node authentication, behind nginx."""
    nginx = find_nginx()
    with ExitStack() as cleanup:
        runtime = Deployment(tmp_path, cleanup)
        certificates = runtime.certificates
        runtime.start_superlink(
            runtime.superlink_port,
            *("--ssl-ca-certfile", certificates.authority),
            *("--ssl-certfile", certificates.server, "--ssl-keyfile", certificates.server_key),
            *("--enable-supernode-auth", *superlink_options),
            "--disable-runtime-dependency-installation",
        )
        config = write_proxy_config(
            runtime.folder,
            certificates,
            listen_host="127.0.0.1",
            port=runtime.proxy_port,
            superlink_port=runtime.superlink_port,
        )
        command = [nginx, "-p", runtime.folder, "-c", config.name]
        runtime.start_server("nginx", runtime.proxy_port, *command)
        yield runtime
