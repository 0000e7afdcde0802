"""`init`, `site` and their two apps, in one process."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from flower_runtime import write_site_files
from flwr.app import Context, RecordDict
from flwr.cli.build import build_fab_from_disk
from in_process_flower import LocalGrid

from drf_flower import Schema, load
from drf_flower.cli import main
from drf_flower.deployment import server_app, site_app
from drf_flower.flower import supernode


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "tracebacklimit", 1000, raising=False)  # a failed run sets it
    write_site_files(tmp_path, "abc")
    return tmp_path


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.out + printed.err

    return run


def stock_nodes(names="abc", **shared):
    grid = LocalGrid(site_app.app, len(names))
    for name, context in zip(names, grid.contexts.values(), strict=True):
        context.node_config.update(data=f"{name}.csv", name=name, target="y", **shared)
    return grid


@pytest.fixture
def train(command, folder):
    command("init app")
    defaults = tomllib.loads((folder / "app/pyproject.toml").read_text())["tool"]["flwr"]["app"]

    def run(grid, **changes):
        assert changes.keys() <= defaults["config"].keys()
        config = defaults["config"] | {"trees": 6, "out": "out"} | changes
        server_app.app(grid, Context(1, 0, {}, RecordDict(), config))
        return config["out"] and json.loads((folder / "out/results.json").read_text())

    return run


def test_init_changes_nothing_if_one_file_is_in_the_way(command, folder):
    (folder / "app").mkdir()
    (folder / "app/pyproject.toml").write_text("mine")
    assert "never overwrites" in command("init app", 1)
    assert {file.name: file.read_text() for file in (folder / "app").iterdir()} == {
        "pyproject.toml": "mine"
    }


@pytest.mark.parametrize("options", ["--port 8000", "--host https://example.org"])
def test_init_writes_nothing_for_bad_settings(command, folder, options):
    command(f"init app {options}", 1)
    assert not (folder / "app").exists()


def test_init_listens_beyond_loopback_only_for_a_public_host(command, folder):
    command("init near")
    assert "--superlink example.org:8443" in command("init far --host example.org")
    assert "listen 127.0.0.1:8443" in (folder / "near/nginx.conf").read_text()
    assert "listen 0.0.0.0:8443" in (folder / "far/nginx.conf").read_text()
    assert (folder / "far/server.key").stat().st_mode & 0o077 == 0


def test_the_bundle_holds_no_results_and_names_no_package(command, folder):
    command("init app")
    (folder / "app/results.json").write_text("{}")
    bundle = build_fab_from_disk(folder / "app")
    assert b"forest_app.py" in bundle and b"results.json" not in bundle
    assert (
        tomllib.loads((folder / "app/pyproject.toml").read_text())["project"]["dependencies"] == []
    )


def test_the_commands_import_nothing_heavy():
    code = "import sys, drf_flower.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"flwr", "numpy", "cryptography", "jinja2"} & set(loaded)


SITE = "site a.csv --target y --superlink localhost:1"


def test_a_site_first_says_what_leaves_and_makes_its_key(command, folder):
    printed = command(SITE)
    [public_key] = (folder / "site-state").glob("site-*.key.pub")
    assert f"Send {public_key}" in printed and "the classes: no, yes" in printed
    assert "Warning" not in printed


def test_a_site_warns_its_operator_who_opts_in(command):
    assert "rebuild the pooled rows" in command(f"{SITE} --allow joint --name one")
    assert "are this site's" in command(f"{SITE} --allow refit --plain-sums --name two")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--target nothing", "no column 'nothing'"),
        ("--target x0", "regression"),
        ("--allow everything", "allow"),
        ("--plain-sums", "--allow"),
        ("--epsilon 1", "--schema"),
        ("--leaf-floor 0", "from 1"),
        ("--out a.csv", "would replace"),
        ("--superlink https://localhost:1", "HOST:PORT"),
    ],
)
def test_a_site_refuses_bad_settings_before_it_makes_a_key(command, folder, options, cause):
    assert cause in command(f"{SITE} --key a.key {options}", 1)
    assert not (folder / "a.key").exists()


def test_a_pinned_site_keeps_the_rows_that_it_started_with(command, folder, monkeypatch, train):
    apps = []
    monkeypatch.setattr(supernode, "run_supernode", lambda app, *_, **__: apps.append(app))
    for _ in range(2):
        command(f"{SITE} --name a")
    (folder / "a.csv").unlink()
    assert list(train(LocalGrid(*apps, 1), sites=1)["sites"]) == ["a"]


def test_a_run_writes_its_results_and_names_each_site(train, folder, capsys):
    results = train(stock_nodes(), **{"keep-trees": 6})
    assert results["methods"]["rf_s_dts_wa"]["trees"] == 6
    assert results["methods"]["rf_s_dts_wa"]["accuracy"] > 0.75
    assert "Site b took part" in capsys.readouterr().out
    assert load("out/model.drf").federation_.sites == ("a", "b", "c")
    assert (folder / "out/report.html").exists()


def test_a_run_ranks_on_a_validation_file_and_picks_its_own_folder(train, folder):
    train(stock_nodes("ab"), method="rf_s_dts_a_all", validation="c.csv", target="y", out="")
    [model] = folder.glob("runs/*/model.drf")
    assert load(model).federation_.method == "rf_s_dts_a_all"


def test_a_run_can_be_a_regression(train):
    grid = stock_nodes()
    for context in grid.contexts.values():
        context.node_config["target"] = "x0"
    assert train(grid, task="regression")["methods"]["rf_s_dts_wa"]["r2"] > 0.3


def test_a_site_with_a_budget_answers_only_private_runs(train, command):
    rows = pd.read_csv("c.csv")
    Schema.infer(rows.drop(columns="y"), rows["y"]).save("schema.json")
    assert "up to ε = 2" in command(f"{SITE} --epsilon 2 --schema schema.json")
    budget = {"epsilon": 2, "schema": "schema.json"}
    with pytest.raises(RuntimeError, match="private"):
        train(stock_nodes("ab", **budget))
    results = train(stock_nodes("ab", **budget), method="private", epsilon=1, schema="schema.json")
    assert results["methods"]["private"]["epsilon"] == 1
    options = "--epsilon 2 --schema schema.json"
    assert "spent 0%" not in command(f"{SITE} {options} --name a")
    assert "spent 0%" in command(f"{SITE} {options} --name new")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": "joint"}, "Site a: its operator has not allowed"),
        ({"method": "best"}, "the method must be one of"),
        ({"trees": "many"}, "trees"),
        ({"method": "private"}, "needs epsilon"),
        ({"validation": "absent.csv", "target": "y"}, "the SuperLink's folder"),
        ({"sites": 5, "min-sites": 4, "timeout": 0.1}, "3 nodes connected"),
    ],
)
def test_a_failed_run_gives_one_error(train, folder, changes, cause):
    with pytest.raises(RuntimeError, match=f"The run failed: .*{cause}"):
        train(stock_nodes(), **changes)
    assert not list(folder.glob("out/*"))


@pytest.mark.parametrize("name", ["c", ""])
@pytest.mark.parametrize("content", [None, "x0,y\n1,no\n2,no\n3,no\nLovelace,no\n"])
def test_a_stock_node_keeps_a_bad_files_cells_and_path(train, folder, caplog, name, content):
    if content:
        (folder / "Lovelace.csv").write_text(content)
    grid = stock_nodes()
    list(grid.contexts.values())[2].node_config.update(data="Lovelace.csv", name=name)
    [(site, why)] = train(grid)["left_out"].items()
    assert (site, why) == ("c", site_app.UNUSABLE) if name else site.startswith("at node")
    sent = [reply.error if reply.has_error() else reply.content for reply in grid.inbox]
    assert "Lovelace" in caplog.text and "Lovelace" not in repr(sent)


def test_a_file_that_changes_cuts_a_joint_run_short(train):
    grid = stock_nodes(allow="joint")
    deliver = grid.send_and_receive

    def edit_then_deliver(messages, timeout):
        if len(grid.inbox) == 3 * 8:
            pd.read_csv("b.csv").assign(x1=np.pi).to_csv("b.csv", index=False)
        return deliver(messages)

    grid.send_and_receive = edit_then_deliver
    results = train(grid, method="joint")
    assert results["cut_short"] and results["left_out"] == {"b": "its data changed during the run"}
