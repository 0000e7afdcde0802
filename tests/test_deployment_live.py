"""`coordinate` and `site` as real processes, on a network that fails in each way we know."""

import io
import json
import os
import pty
import re
import shutil
import signal
import ssl
import subprocess
import threading
from base64 import b64encode
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from flower_runtime import HOSPITALS, Runtime, free_port, stop, wait_until, write_site_files
from parties import HANGS_AT_STEP, Proxy, draft_study, parties
from tables import contents

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
FINISHED = "The study is finished"


@pytest.fixture
def live(tmp_path):
    write_site_files(tmp_path, "abc")
    draft_study(tmp_path, "abc", "--method", "refit", "--trees", 120)  # a reply of over 10 kB
    with parties(tmp_path) as running:
        yield running


def test_the_four_hospitals_follow_the_manual(tmp_path, real_data):
    for name in HOSPITALS:
        shutil.copyfile(real_data / "heart" / f"{name}.csv", tmp_path / f"{name}.csv")
    page = (ROOT / "docs/deployment.md").read_text().replace("8443", str(free_port()))
    blocks = re.findall(r"```sh\n(.*?)\n```", page, re.DOTALL)

    def terminal(words, name=""):
        return "bash", "-ec", f"NAME={name}\nexec {next(b for b in blocks if words in b)}"

    with ExitStack() as cleanup:
        manual = Runtime(tmp_path, cleanup)
        here = {"env": manual.env, "cwd": tmp_path, "text": True}
        for name in HOSPITALS:
            subprocess.run(terminal("drf-flower key", name), check=True, **here)
        subprocess.run(terminal("drf-flower study"), check=True, **here)
        sites = []
        for name in HOSPITALS:
            keyboard, typed = pty.openpty()
            os.write(keyboard, b"yes\n")
            log = cleanup.enter_context((tmp_path / f"{name}.log").open("w"))
            streams = {"stdin": typed, "stdout": log, "stderr": log, "start_new_session": True}
            sites.append(subprocess.Popen(terminal("drf-flower site", name), **streams, **here))
            cleanup.callback(os.close, keyboard), cleanup.callback(os.close, typed)
            cleanup.callback(stop, sites[-1])
        coordinator = manual.start("coordinator", *terminal("drf-flower coordinate"))
        manual.wait_for("Type yes", *HOSPITALS)
        assert coordinator.wait(240) == 0, manual.log("coordinator")
        manual.wait_for(FINISHED, *HOSPITALS)
        for site, stop_signal in zip(sites, [signal.SIGINT, signal.SIGTERM] * 2, strict=True):
            site.send_signal(stop_signal)
            assert site.wait(30) == 0
        predicted = subprocess.check_output(terminal("drf-flower predict"), **here)

    def results(folder):
        assert (tmp_path / folder / "report.html").exists()
        return json.loads((tmp_path / folder / "results.json").read_text())

    assert tuple(results("results")["sites"]) == HOSPITALS
    # Fresh keys draw the samples, which moves the AUC of 0.89 by about 0.003.
    pooled = results("results")["methods"]["joint"]
    exact = [results(f"{name}-results")["methods"]["joint"] for name in HOSPITALS]
    assert [own["test_rows"] for own in exact] == [303, 294, 123, 200]
    right = sum(own["accuracy"] * own["test_rows"] for own in exact)
    assert pooled["accuracy"] == pytest.approx(right / 920, abs=0.012)
    assert pooled["accuracy"] > 0.77 and pooled["auc"] > 0.86 and pooled["test_rows"] == 925
    assert tuple(results("results")["leave_site_out"]) == HOSPITALS
    model = (tmp_path / "results/model.drf").read_bytes()
    assert (tmp_path / "va-results/model.drf").read_bytes() == model
    risk = pd.read_csv(io.StringIO(predicted))["p_present"]
    ill = pd.read_csv(tmp_path / "va.csv")["num"] > 0
    assert risk[ill].mean() > risk[~ill].mean() + 0.2  # the gap is 0.32 ± 0.01
    assert not list(tmp_path.glob("home/.flwr/*"))


def test_a_run_resumes_to_the_same_model_whoever_is_killed(live):
    a, b = live.site("a"), live.site("b", fault=HANGS_AT_STEP.format(3))
    c = live.site("c", fault=HANGS_AT_STEP.format(-1))
    coordinator = live.coordinate()
    live.wait_for("HANGING", "b")
    listening = re.findall("WATCHED: (.*)", "".join(map(live.log, ["coordinator", *"abc"])))
    assert listening == [f"listens on ('127.0.0.1', {live.port})"]
    for process in (coordinator, a):
        children = Path(f"/proc/{process.pid}/task").glob("*/children")
        assert not "".join(file.read_text() for file in children)

    coordinator.kill(), coordinator.wait()
    live.wait_for("is not running", "a")
    coordinator = live.coordinate()
    b.kill(), b.wait()
    b = live.site("b", approve=False, fault=HANGS_AT_STEP.format(4))
    live.wait_for("HANGING", "b")
    b.kill(), b.wait()
    live.wait_for("Site b is gone. Waiting for b.", "coordinator")
    b = live.site("b")

    # The last site gets the model although the others have left.
    live.wait_for(FINISHED, "a", "b")
    live.wait_for("HANGING", "c")
    for name, site in {"a": a, "b": b}.items():
        site.terminate()
        live.expect_exit(name, site, 0)
    c.kill(), c.wait()
    shutil.rmtree(live.folder / "out-c")
    live.site("c", approve=False)
    live.expect_exit("coordinator", coordinator, 0)
    assert (
        contents(live.model())
        == contents(live.model("out-c"))
        == contents(live.undisturbed_forest())
    )
    assert len(list(live.folder.glob("home/site-state/approvals/*"))) == 3


def test_a_site_outlives_a_bad_network_and_holds_up_no_other(live):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(live.folder / "study.tls.key")

    def too_many_requests(client):
        with tls.wrap_socket(client, server_side=True) as secured:
            secured.recv(2**16), secured.recv(2**16)  # the headers, and the body
            secured.sendall(b"HTTP/1.1 429 Slow\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n")

    with Proxy(live.port) as proxy:
        proxy.behave = lambda client: client.recv(2**16) and client.sendall(b"no handshake")
        # The site gives up on a stalled handshake sooner than usual.
        hasty = "import drf_flower.flower.supernode as node; node._TIMEOUT.connect = 2"
        a = live.site("a", fault=hasty, HTTPS_PROXY=f"http://me:secret@{proxy.address}")
        live.site("b"), live.site("c")
        live.wait_for("cannot be reached: [SSL", "a")
        proxy.behave = lambda client: client.recv(2**16) and client.recv(1)
        live.wait_for("has stalled", "a")
        proxy.behave = too_many_requests
        live.wait_for("answers 429", "a")
        live.wait_for("is not running", "b", "c")

        broken = threading.Event()
        proxy.behave = partial(proxy.relay, stall_until=broken)
        coordinator = live.coordinate()
        assert proxy.stalled.wait(120)
        wait_until(lambda: live.steps_answered("b") == live.steps_answered("c") == [1, 2], "b, c")
        proxy.behave = proxy.relay
        broken.set()
        live.expect_exit("coordinator", coordinator, 0)
    assert live.steps_answered("b") == live.steps_answered("c") == [1, 2, 3, 4, 5]
    assert b64encode(b"me:secret") in proxy.requests[0] and "secret" not in live.log("a")
    assert a.poll() is None


FAST_CLOCK = """
import datetime, flwr.supernode.node_auth_http_interceptor as signing
now, seconds = signing.now, time.time
signing.now, time.time = lambda: now() + datetime.timedelta(seconds=8), lambda: seconds() + 8
"""


def test_a_fast_clock_and_a_proxys_password_are_named(tmp_path):
    write_site_files(tmp_path, "abc")
    draft_study(tmp_path, "abc", "--epsilon", 1)
    with parties(tmp_path) as live, Proxy(live.port) as proxy:
        proxy.greeting = b"407 Proxy Authentication Required"
        coordinator = live.coordinate()
        live.site("a", fault=FAST_CLOCK)
        b = live.site("b", HTTPS_PROXY=f"http://{proxy.address}", PYTHONIOENCODING="ascii")
        live.expect_exit("b", b, 1)
        assert "wants a user name and password" in live.log("b") and len(proxy.requests) == 1
        assert "ε = 1" in live.log("b")
        live.wait_for("clock is more than 5 seconds fast", "a")
        coordinator.send_signal(signal.SIGINT)
        live.expect_exit("coordinator", coordinator, 130)


def test_all_sites_approve_anew_once_one_has_changed_its_rows_in_mid_run(live):
    sites = [live.site("a", fault=HANGS_AT_STEP.format(4)), live.site("b"), live.site("c")]
    coordinator = live.coordinate()
    live.wait_for("HANGING", "a")
    stop(sites[0])
    pd.read_csv(live.folder / "a.csv")[20:].to_csv(live.folder / "a.csv", index=False)
    sites[0] = live.site("a")
    live.expect_exit("coordinator", coordinator, 1)
    assert "Every site must start again" in live.log("coordinator")
    live.wait_for("start it again and approve", *"abc")
    assert "This site refused a request" in live.log("b")
    for name, site in zip("abc", sites, strict=True):
        stop(site)
        live.site(name)
    live.expect_exit("coordinator", live.coordinate(), 0)
