"""What `site` and `coordinate` decide before they meet, and the app for stock nodes."""

import io
import logging
import signal
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from flower_runtime import write_site_files
from in_process_flower import LocalGrid, run_classic
from parties import draft_study
from tables import contents

from drf_flower import Schema, Study, strategies
from drf_flower.certificates import new_certificate
from drf_flower.cli import main
from drf_flower.deployment import site_app
from drf_flower.deployment.coordinating import listening_address
from drf_flower.federation.run import Interrupted
from drf_flower.flower.supernode import SuperNode
from drf_flower.strategies.message import ForestStrategy

SITE = "site a.csv --study study.toml --key a.key --out out"
STOPPED = 130


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging.getLogger("flwr"), "disabled", False)  # restored afterwards
    write_site_files(tmp_path, "abc")
    return tmp_path


@pytest.fixture
def study(folder):
    return draft_study(folder, "abc", "--method", "all", "--trees", 3)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command. A site is stopped when it is about to connect."""

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SuperNode, "serve", interrupt)

    def run(line, status, typed=None):
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", keyboard)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.out + printed.err

    return run


def approvals(folder):
    return sorted(folder.glob("site-state/approvals/*"))


def test_the_commands_import_nothing_heavy():
    code = "import sys, drf_flower.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"flwr", "numpy", "cryptography", "jinja2"} & set(loaded)


def test_nothing_is_approved_without_a_yes_or_the_fingerprint(command, folder, study):
    assert f"Fingerprint: {study.fingerprint}" in command(SITE, 1)
    for typed in ("no\n", "\n", "", "repeat\n"):
        assert "not approved" in command(SITE, 1, typed)
    for wrong in ("yes", "-", study.fingerprint[:-1]):
        assert "not this study's fingerprint" in command(f"{SITE} --approve={wrong}", 1, "yes\n")
    assert not approvals(folder)
    printed = command(f"{SITE} --approve {study.fingerprint.lower().replace('-', '')}", STOPPED)
    assert "replies.jsonl" in printed and len(approvals(folder)) == 1


def test_an_approval_is_resumed_until_it_ends_and_then_renewed_only_on_request(
    command, folder, study
):
    flagged = f"{SITE} --approve {study.fingerprint}"
    command(SITE, STOPPED, "Yes\n")
    for line, typed in ((SITE, None), (SITE, ""), (flagged, None)):
        assert "approved before" in command(line, STOPPED, typed)
    (approvals(folder)[-1] / "ended").touch()
    assert "only repeats" in command(SITE, STOPPED)
    command(SITE, STOPPED, "repeat\n")
    command(SITE, 1, "no\n")
    assert len(approvals(folder)) == 1
    for count, (line, typed) in enumerate([(SITE, "y\n"), (flagged, None)], 2):
        (approvals(folder)[-1] / "ended").touch()
        command(line, STOPPED, typed)
        assert len(approvals(folder)) == count


def test_a_study_with_epsilon_is_approved_once_for_the_same_rows(command, folder):
    flagged = f"{SITE} --approve {draft_study(folder, 'abc', '--epsilon', 1).fingerprint}"
    command(flagged, STOPPED)
    (approvals(folder)[-1] / "ended").touch()
    assert "only repeats" in command(flagged, STOPPED, "yes\n")
    assert len(approvals(folder)) == 1


def stock_nodes(names="abc", **shared):
    grid = LocalGrid(site_app.app, len(names))
    for name, context in zip(names, grid.contexts.values(), strict=True):
        place = {"key": f"{name}.key"} if "study" in shared else {"name": name, "target": "y"}
        context.node_config.update(data=f"{name}.csv", **place, **shared)
    return grid


def train(grid, *method, **settings):
    (strategy := ForestStrategy(*method, **settings)).start(grid)
    return strategy.model


def test_changed_rows_need_a_new_approval_and_a_few_are_refused_before_asking(
    command, folder, study
):
    train(stock_nodes(study="study.toml"), study=study)
    rows = pd.read_csv("a.csv")
    rows[2:].to_csv("a.csv", index=False)
    printed = command(SITE, 1, "yes\n")
    assert "2 people differ" in printed and "Type yes" not in printed
    rows[20:].to_csv("a.csv", index=False)
    assert "rows have changed" in command(SITE, 1)
    assert len(approvals(folder)) == 3
    assert "20 people have" in command(SITE, STOPPED, "yes\n")
    assert len(approvals(folder)) == 4


def test_a_site_checks_its_file_and_its_floor_first(command, folder, study):
    flagged = f"{SITE} --approve {study.fingerprint}"
    assert "wants 10 people" in command(f"{flagged} --leaf-floor 10", 1)
    pd.read_csv("a.csv").rename(columns={"x1": "größe"}).to_csv("a.csv", encoding="cp1252")
    assert "'x1'" in command(f"{flagged} --encoding cp1252", 1) and not approvals(folder)
    (folder / "a.toml").write_text('rename."größe" = "x1"', encoding="utf-8")
    command(f"{flagged} --encoding cp1252 --mapping a.toml", STOPPED)


def test_a_site_runs_once_on_a_machine(command, study, monkeypatch):
    second = []

    def start_another(*_):
        second.append(command(SITE, 1))
        raise KeyboardInterrupt

    monkeypatch.setattr(SuperNode, "serve", start_another)
    command(SITE, STOPPED, "yes\n")
    assert "already runs this study" in second[0]


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("localhost:1", "127.0.0.1"),
        ("127.0.0.2:1", "127.0.0.2"),
        ("[::1]:1", "::1"),
        ("localhost.example.org:1", "0.0.0.0"),
        ("192.0.2.7:1", "0.0.0.0"),
        ("[2001:db8::7]:1", "::"),
    ],
)
def test_the_coordinator_listens_beyond_loopback_only_for_an_outside_address(address, host):
    assert listening_address(address) == (host, 1)


def test_the_coordinator_names_what_keeps_it_from_its_work(command, folder, study):
    line = "coordinate study.toml --out out --timeout 0.1"
    assert "Site c: it did not connect in 0.1 s" in command(line, 1)
    assert "above 0" in command(f"{line} --timeout 0", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in command(f"{line} --listen 127.0.0.1:{taken.getsockname()[1]}", 1)
    (folder / "study.tls.key").write_bytes(new_certificate("localhost")[1])
    assert "key of another study" in command(line, 1)
    (folder / "study.tls.key").unlink()
    assert "cannot read the coordinator's key" in command(line, 1)
    command("study a.csv --target y --method all --out local.toml", 0)
    assert "--address" in command("coordinate local.toml --out out", 1)
    assert not list(folder.glob("out/*"))


@pytest.mark.parametrize("content", [None, "x0,y\n1,no\n2,no\n3,no\nLovelace,no\n"])
@pytest.mark.parametrize("name", ["c", ""])
def test_a_stock_node_keeps_a_bad_files_cells_and_path(folder, caplog, name, content):
    if content:
        (folder / "Lovelace.csv").write_text(content)
    grid = stock_nodes()
    list(grid.contexts.values())[2].node_config.update(data="Lovelace.csv", name=name)
    [(site, why)] = train(grid, "all", n_estimators=3).federation_.left_out.items()
    assert (site, why) == ("c", site_app.UNUSABLE) if name else site.startswith("at node")
    sent = [reply.error if reply.has_error() else reply.content for reply in grid.inbox]
    assert "Lovelace" in caplog.text and "Lovelace" not in repr(sent)


def test_a_stock_node_with_a_budget_answers_only_private_runs():
    rows = pd.read_csv("c.csv")
    (schema := Schema.infer(rows.drop(columns="y"), rows["y"])).save("schema.json")
    grid = stock_nodes("ab", epsilon=2, schema="schema.json")
    with pytest.raises(ValueError, match="private"):
        train(grid, "all")
    assert train(grid, "private", epsilon=1, schema=schema).federation_.epsilon == 1


def test_a_stock_node_refuses_a_file_that_changes_during_sums():
    grid = stock_nodes(allow="joint")
    deliver = grid.send_and_receive

    def edit_then_deliver(messages, timeout):
        if len(grid.inbox) == 3 * 3:
            pd.read_csv("b.csv").assign(x1=np.pi).to_csv("b.csv", index=False)
        return deliver(messages)

    grid.send_and_receive = edit_then_deliver
    with pytest.raises(ValueError, match="its data changed during the run"):
        train(grid, "joint", n_estimators=3, accept_failures=False)


@pytest.mark.parametrize("api", ["classic", "message"])
def test_a_strategy_resumes_a_study_but_not_for_ever(folder, api):
    draft_study(folder, "abc", "--method", "refit", "--trees", 3)

    def run(disturb):
        grid, study = stock_nodes(study="study.toml"), Study.load("study.toml")
        deliver, [node, *_] = grid.send_and_receive, grid.contexts.values()

        def disturbed(messages, timeout=None):
            disturb(node, sum(reply.metadata.src_node_id == node.node_id for reply in grid.inbox))
            return deliver(messages)

        grid.send_and_receive = disturbed
        if api == "classic":
            return run_classic(strategies.ForestStrategy(study=study), grid).model
        return train(grid, study=study)

    resumed = run(lambda node, n_replies: n_replies == 2 and node.state.clear())
    assert contents(resumed) == contents(run(lambda *_: None))
    with pytest.raises(Interrupted, match="Site a: it restarted"):
        run(lambda node, _: node.state.clear())
