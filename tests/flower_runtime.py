"""Real Flower processes for tests, kept on this machine and stopped afterwards."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")


def write_site_files(folder, names):
    """NAME.csv for each name: columns x0 to x2, and a label y that follows from the first two."""
    for seed, name in enumerate(names):
        values = np.random.default_rng(seed).normal(size=(200, 3)).round(2)
        rows = pd.DataFrame(values, columns=["x0", "x1", "x2"])
        rows["y"] = np.where(2 * rows["x0"] + rows["x1"] > 0, "yes", "no")
        rows.to_csv(folder / f"{name}.csv", index=False)


def free_port():
    """A port that the system gives to nobody else for a minute, though a server may ask for it.

    The end of a connection that closes first holds its port for that long.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def flower_env(tmp_path):
    """An environment in which Flower and Ray call no outside host and leave HOME alone."""
    home = Path(tmp_path) / "home"
    (home / ".flwr").mkdir(parents=True, exist_ok=True)
    # Without this file, Ray asks cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Outside a study, this decides a guarded site's samples, and so its trees.
    (home / "site-state").mkdir(exist_ok=True)
    (home / "site-state" / "secret").write_bytes(b"s" * 32)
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

    def start(self, name, *command, **env):
        """Starts a background process, whose output is `self.log(name)`."""
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [str(part) for part in command],
                env=self.env | env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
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
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_for(self, text, *names):
        """Waits until each of these processes has printed `text`."""
        try:
            wait_until(lambda: all(text in self.log(name) for name in names), text, timeout=120)
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *map(self.log, names)])) from None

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
