"""Deployments with real processes: a SuperLink with TLS behind nginx, and sites."""

import io
import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flower_runtime import (
    HOSPITALS,
    Runtime,
    deployment,
    find_nginx,
    free_port,
    stop,
    wait_until,
    write_site_files,
)

from drf_flower import SitePolicy, federate, load
from drf_flower.deployment.site_app import UNUSABLE
from drf_flower.table.files import read_table

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]


def results_in(folder, output):
    assert (folder / "results.json").exists(), output
    return json.loads((folder / "results.json").read_text())


class Manual(Runtime):
    """Runs the shell blocks of docs/deployment.md as they are, but on free ports."""

    def __init__(self, folder, cleanup):
        super().__init__(folder, cleanup)
        self.env["PATH"] += f":{Path(find_nginx()).parent}"
        self.env["DRF_FLOWER_STATE"] = str(folder / "state")
        (folder / "state").mkdir()
        (folder / "state/secret").write_bytes(bytes(32))  # the same hold-outs every time
        self.ports = {port: free_port() for port in ("8443", "8000", "9094")}
        page = (ROOT / "docs/deployment.md").read_text()
        page = re.sub("|".join(self.ports), lambda port: str(self.ports[port[0]]), page)
        self.blocks = re.findall(r"```sh\n(.*?)\n```", page, re.DOTALL)

    def terminal(self, words, name="", extra=""):
        [block] = [block for block in self.blocks if words in block]
        return "bash", "-ec", f"NAME={name}\n{block} {extra}"

    def type(self, *block):
        done = subprocess.run(
            self.terminal(*block), env=self.env, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start_sites(self, extra=""):
        sites = [self.start(n, *self.terminal("drf-flower site", n, extra)) for n in HOSPITALS]
        self.wait_for_sites(*HOSPITALS)
        return sites


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory, real_data):
    folder = tmp_path_factory.mktemp("hospitals")
    shutil.copytree(real_data / "heart", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    with ExitStack() as cleanup:
        manual = Manual(folder, cleanup)
        manual.type("drf-flower init")
        manual.start_server("superlink", manual.ports["8000"], *manual.terminal("flower-superlink"))
        manual.start_server("nginx", manual.ports["8443"], *manual.terminal("nginx"))
        for name in HOSPITALS:
            assert f"Send {name}.key.pub" in manual.type("drf-flower site", name)
            manual.type("supernode register", name)
        yield manual


def test_the_four_hospitals_follow_the_manual(hospitals):
    sites = hospitals.start_sites()
    output, first = hospitals.type("flwr run"), hospitals.folder / "coordinator/first"
    for site in sites:
        stop(site)
    results = results_in(first, output)
    assert tuple(results["sites"]) == HOSPITALS and not results["left_out"]
    assert results["methods"]["rf_s_dts_wa"]["accuracy"] > 0.62  # the larger class is 0.55
    assert "Site va took part" in output
    assert "switzerland" in (first / "report.html").read_text()
    assert (hospitals.folder / "va.drf").read_bytes() == (first / "model.drf").read_bytes()

    predicted = pd.read_csv(io.StringIO(hospitals.type("drf-flower predict")))
    ill = pd.read_csv(hospitals.folder / "va.csv")["num"] > 0
    assert list(predicted) == ["prediction", "p_absent", "p_present"]
    assert predicted["p_present"][ill].mean() > predicted["p_present"][~ill].mean() + 0.1


def test_joint_under_secure_sums_equals_federate(hospitals):
    sites = hospitals.start_sites("--allow joint")
    settings = """--run-config 'method="joint" trees=20 max-depth=4 seed=3 out="joint"'"""
    output = hospitals.type("flwr run", "", settings)
    for site in sites:
        stop(site)
    results = results_in(hospitals.folder / "coordinator/joint", output)
    assert tuple(results["sites"]) == HOSPITALS and not results["cut_short"]

    deployed = load(hospitals.folder / "coordinator/joint/model.drf")
    reading = deployed.forest_.schema.reading
    tables = {name: read_table(hospitals.folder / f"{name}.csv", reading) for name in HOSPITALS}
    local = federate(
        {name: (table.X, table.y) for name, table in tables.items()},
        "joint",
        policy=SitePolicy.guarded(allow=["joint"], folder=hospitals.folder / "state"),
        n_estimators=20,
        max_depth=4,
        random_state=3,
        evaluate=True,
    )
    rows = pd.concat([table.X for table in tables.values()])
    np.testing.assert_array_equal(deployed.predict_proba(rows), local.predict_proba(rows))


def test_the_manuals_stock_node_trains(hospitals):
    node = hospitals.start("stock", *hospitals.terminal("flower-supernode"))
    output = hospitals.type("flwr run", "", """--run-config 'sites=1 out="stock"'""")
    stop(node)
    results = results_in(hospitals.folder / "coordinator/stock", output)
    assert results["sites"]["va"]["classes"] == ["absent", "present"]


# Each is `drf-flower site` with one thing broken.
FAULTY_SITE = """
import os, signal, time
from drf_flower.cli import main
from drf_flower.federation import site
{}
main()
"""
FAULTS = {
    "killed": "site.Site.grow = lambda *_: os.kill(os.getpid(), signal.SIGKILL)",
    "mute": "site.Site.grow = lambda *_: time.sleep(3600)",
    "newer": "site.PROTOCOL += 1",
}


def test_a_run_outlasts_six_faults_and_names_each(tmp_path):
    write_site_files(tmp_path, ["a", "b", "late", "twin", *FAULTS])
    pd.read_csv(tmp_path / "a.csv").drop(columns="x1").to_csv(tmp_path / "wrong.csv", index=False)
    with deployment(tmp_path) as live:
        app = live.write_app()

        def start(node, name=None, **how):
            name = name or node
            return live.start_site(node, f"{name}.csv", "--name", name, "--target", "y", **how)

        for name in ("a", "b", "wrong", "twin"):
            start(name)
        start("other-twin", "twin")
        faulty = {
            name: start(name, program=(sys.executable, "-c", FAULTY_SITE.format(fault)))
            for name, fault in FAULTS.items()
        }
        live.register("late")
        live.wait_for_sites("a", "b", "wrong", "twin", "other-twin", *FAULTS)
        config = 'sites=8 trees=10 timeout=40 out="faults"'
        run = live.start("run", "flwr", "run", app, "--stream", "--run-config", config)
        wait_until(lambda: "Replied" in live.log("a"), "the first round")
        start("late")
        run.wait(180)
        faulty["mute"].kill()

        output = live.log("run")
        results = results_in(tmp_path / "faults", output)
        assert load(tmp_path / "faults/model.drf").federation_.sites == ("a", "b")
        late = re.search(r"as node (\d+)", live.log("late"))[1]
        reasons = {
            "killed": "did not reply",
            "mute": "did not reply",
            "newer": "it speaks protocol",
            "twin": "more than one node has this name",
            "wrong": "lacks the column 'x1'",
            f"at node {late}": "after the run began",
        }
        assert results["left_out"].keys() == reasons.keys()
        for site, reason in reasons.items():
            assert re.search(f"Site {site} was left out: .*{reason}", output)
        assert faulty["killed"].poll() == -9 and "Traceback" not in output


def test_stock_nodes_run_both_examples_and_keep_their_errors(tmp_path):
    write_site_files(tmp_path, "ab")
    with deployment(tmp_path) as live:
        for name in "ab":
            live.start_stock_node(name, {"data": f"{name}.csv", "target": "y", "name": name})
        for example in ("classic", "message_api"):
            [code] = (ROOT / "examples" / example).glob("*.py")
            assert len(code.read_text().splitlines()) < 30
            output = live.run(code.parent, config={"out": f"{example}.drf"})
            assert (tmp_path / f"{example}.drf").exists(), output
            model, rows = load(tmp_path / f"{example}.drf"), pd.read_csv(tmp_path / "a.csv")
            assert model.federation_.sites == ("a", "b")
            assert model.score(rows.drop(columns="y"), rows["y"]) > 0.8

        (tmp_path / "b.csv").write_text("x0,y\n1,no\n2,no\n3,no\nLovelace,no\n")
        output = live.run(live.write_app())
        assert re.search(f"The run failed: .*Site b: {UNUSABLE}", output), output
        assert "Lovelace" in live.log("b")
        status = live.flwr("ls", "--format", "json").stdout
        assert "finished:failed" in status
        for secret in ("Lovelace", "b.csv", "Traceback"):
            assert secret not in output + status + live.log("superlink")
