"""The strategies on a SuperLink that a team already has, with stock nodes and with our own."""

import json
from pathlib import Path

import pandas as pd
import pytest
from flower_runtime import stop, write_site_files
from parties import HANGS_AT_STEP, draft_study, parties
from tables import contents

from drf_flower import load

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]

PROJECT = """
[project]
name = "team"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "tests"
[tool.flwr.app.components]
serverapp = "team_server:app"
clientapp = "team_client:app"
[tool.flwr.app.config]
timeout = 200
"""
SERVER = """
import json, pathlib
from flwr.serverapp import ServerApp
from drf_flower import Study
from drf_flower.strategies.message import ForestStrategy

app = ServerApp()

@app.main()
def main(grid, context):
    study, timeout = Study.load("study.toml"), context.run_config["timeout"]
    strategy = ForestStrategy(study=study, out="model.drf", timeout=timeout)
    strategy.start(grid)
    pathlib.Path("evaluated.json").write_text(json.dumps(list(strategy.evaluations)))
"""
CLIENT = """
import os, pathlib
pathlib.Path("ran-" + os.environ["SITE"]).touch()
from drf_flower.deployment import site_app
app = site_app.app
"""
# Sends the list of its last reply's parts, and then none of them until the file `go` exists.
STALLS_AT_THE_END = """
import os
from drf_flower.flower.supernode import SuperNode
call = SuperNode._call
def stalling(self, name, **fields):
    while name == "PushObject" and os.path.exists("out-b/model.drf") and not os.path.exists("go"):
        time.sleep(0.1)
    return call(self, name, **fields)
SuperNode._call = stalling
"""


@pytest.fixture
def live(tmp_path):
    folder = tmp_path
    write_site_files(folder, "abc")
    draft_study(folder, "abc", "--method", "all", "--trees", 5)
    (folder / "app").mkdir()
    for name, text in {
        "pyproject.toml": PROJECT,
        "team_server.py": SERVER,
        "team_client.py": CLIENT,
    }.items():
        (folder / "app" / name).write_text(text)
    with parties(folder) as running:
        running.start_stock_superlink()
        yield running


def test_a_study_resumes_and_outlasts_a_stalled_upload_and_the_runs_end(live):
    def start_site(name, **how):
        return live.site(name, SITE=name, **how)

    live.env["SITE"] = "c"
    live.stock_node("c", data="c.csv", study="study.toml", key="c.key")
    a, b = start_site("a", fault=HANGS_AT_STEP.format(2)), start_site("b", fault=STALLS_AT_THE_END)
    live.wait_for("Connected", "a", "b")
    run = live.start("run", "flwr", "run", "app", "--stream", "--run-config", "timeout=40")
    live.wait_for("HANGING", "a")
    stop(a)
    start_site("a")
    assert run.wait(240) == 0
    assert "The study starts again" in live.log("run"), live.log("run")
    assert contents(load(live.folder / "model.drf")) == contents(live.undisturbed_forest())
    assert json.loads((live.folder / "evaluated.json").read_text()) == ["a", "c"]
    assert [mark.name for mark in live.folder.glob("ran-*")] == ["ran-c"]

    (live.folder / "go").touch()
    live.wait_for("run has ended", "b")
    assert b.poll() is None


def test_stock_nodes_run_both_examples(live):
    for name in "ab":
        live.stock_node(name, data=f"{name}.csv", target="y", name=name)
    for example in ("classic", "message_api"):
        [code] = (ROOT / "examples" / example).glob("*.py")
        assert len(code.read_text().splitlines()) < 30
        output = live.run(code.parent, config={"out": f"{example}.drf"})
        assert (live.folder / f"{example}.drf").exists(), output
        model, rows = load(live.folder / f"{example}.drf"), pd.read_csv(live.folder / "a.csv")
        assert model.federation_.sites == ("a", "b")
        assert model.score(rows.drop(columns="y"), rows["y"]) > 0.8
