"""Full disks, kills, Ctrl-C, shared installations, and systems unlike Linux."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from drf_flower import RandomForestRegressor, federate, load, runner
from drf_flower.atomic import replacing_files
from drf_flower.forest.grower import grow_batch
from drf_flower.report.results import Results
from drf_flower.study import Study
from drf_flower.threads import in_order, stop_if_cancelled

NAMES = ("model.drf", "report.html", "results.json")
X = np.random.default_rng(0).normal(size=(3000, 4))


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def write_run(folder, title, n_trees=0):
    forests = {"all": RandomForestRegressor(n_trees).fit(X, X[:, 0]).forest_} if n_trees else {}
    trained = runner.Trained(results=Results(title=title), forests=forests)
    return runner.run(Study.of("all"), lambda study: trained, folder)


@pytest.fixture
def folder(tmp_path):
    """An earlier run's, with more in it."""
    write_run(tmp_path / "out", "earlier", 1)
    (tmp_path / "out/checkpoint").mkdir()
    (tmp_path / "out/checkpoint/job.json").write_bytes(b"{}")
    (tmp_path / "out/notes.txt").write_bytes(b"mine")
    return tmp_path / "out"


@pytest.mark.parametrize("fault", [OSError("the disk is full"), KeyboardInterrupt()])
def test_a_failure_at_any_step_leaves_the_earlier_run_whole(folder, monkeypatch, fault):
    before, rename = files_in(folder), Path.replace
    for failing in itertools.count():
        steps = itertools.count()

        def replace(source, target, steps=steps, failing=failing):
            if next(steps) == failing:
                raise fault
            return rename(source, target)

        monkeypatch.setattr(Path, "replace", replace)
        with contextlib.suppress(type(fault)):
            write_run(folder, "later", 2)
            break
        assert files_in(folder) == before
    after = files_in(folder)
    assert failing >= 6 and after.keys() == before.keys()
    assert {name for name in after if after[name] != before[name]} == set(NAMES)


@pytest.mark.parametrize("step", range(7))
def test_a_kill_mixes_no_runs_and_the_next_write_mends_the_folder(tmp_path, step):
    script = f"""
import itertools, os, pathlib, drf_flower.atomic
steps, rename = itertools.count(1), pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (rename(*paths), next(steps) == {step} and os._exit(9))
with drf_flower.atomic.replacing_files(pathlib.Path("out")) as draft:
    for name in {NAMES}:
        (draft / name).write_bytes(b"new")
        {step} or os._exit(9)
"""
    (out := tmp_path / "out").mkdir()
    for name in NAMES:
        (out / name).write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    left = {name: data for name, data in files_in(out).items() if name in NAMES}
    assert len(set(left.values())) <= 1 and ("results.json" in left) == (len(left) == 3)
    with pytest.raises(OSError, match="full"), replacing_files(out):
        raise OSError("the disk is full")
    assert files_in(out) == dict.fromkeys(NAMES, b"new" if step else b"old")


def test_an_earlier_model_beside_new_results_is_announced(folder):
    model = (folder / "model.drf").read_bytes()
    assert "earlier run" in write_run(folder, "later")
    assert "earlier run" in json.loads((folder / "results.json").read_bytes())["notes"][-1]
    assert (folder / "model.drf").read_bytes() == model


def test_a_fault_in_the_report_does_not_lose_the_model(folder, monkeypatch):
    before = files_in(folder)
    monkeypatch.setattr("drf_flower.report.page.render", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_run(folder, "later", 2)
    assert load(folder / "unreported-model.drf").n_estimators == 2
    assert before.items() < files_in(folder).items()


@pytest.fixture
def interruptible():
    """A shell starts background jobs deaf to Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("job", ["fit", "predict", "federate"])
def test_ctrl_c_stops_the_workers(job, monkeypatch, interruptible):
    model = RandomForestRegressor(50, n_jobs=2).fit(X, X[:, 0])
    long_jobs = {
        "fit": lambda: model.set_params(n_estimators=1000).fit(X, X[:, 0]),
        "predict": lambda: model.predict(np.tile(X, (700, 1))),
        "federate": lambda: federate(
            [(X, X[:, 0])] * 2, "all", task="regression", n_estimators=1000, n_jobs=2
        ),
    }
    turns, interrupted, main = itertools.count(), threading.Event(), threading.get_ident()

    def take_turn():
        if threading.get_ident() != main and (turn := next(turns)) >= 4:
            if turn == 4:  # one worker only, since a second Ctrl-C would end pytest
                signal.raise_signal(signal.SIGINT)
            interrupted.wait(30)
        stop_if_cancelled()

    monkeypatch.setattr("drf_flower.threads._usable_cores", lambda: 2)
    monkeypatch.setattr("drf_flower.local._THREADED_CELLS", 0)
    monkeypatch.setattr("drf_flower.forest.predictor.stop_if_cancelled", take_turn)
    monkeypatch.setattr(
        "drf_flower.forest.growth.grow_batch", lambda *a: (take_turn(), grow_batch(*a))
    )
    with pytest.raises(KeyboardInterrupt):
        long_jobs[job]()
    interrupted.set()
    time.sleep(0.3)
    assert next(turns) < 10


def test_an_error_stops_the_other_tasks_and_theirs():
    started, ended = threading.Barrier(3, timeout=30), threading.Barrier(3, timeout=30)

    def endless():
        started.wait()
        try:
            while True:
                stop_if_cancelled()
                time.sleep(0.001)
        finally:
            ended.wait()

    with pytest.raises(ZeroDivisionError):
        list(in_order([lambda: started.wait() / 0, partial(list, in_order([endless] * 2, 2))], 2))
    ended.wait()


def test_users_of_one_installation_share_no_lock_or_cached_kernel(tmp_path):
    (tmp_path / "toy.py").write_bytes(
        b"from drf_flower.compiled import kernel\n@kernel\ndef one(): return 1"
    )

    def files_after_use_by(user):
        script = f"import os, toy; os.getuid = lambda: {user}; assert toy.one()"
        variables = os.environ | {"NUMBA_CACHE_DIR": "cache"}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
        return {path for path in (tmp_path / "cache").rglob("*") if path.is_file()}

    first = files_after_use_by(1001)
    for path in first:  # nobody can open a folder as a file, not even root
        path.unlink()
        path.mkdir()
    assert len(files_after_use_by(1002)) == len(first) > 0


# What Windows lacks. The standard library has chosen its POSIX code by then, so it comes first.
LIKE_WINDOWS = """
import asyncio, getpass, multiprocessing.pool, os, runpy, signal, subprocess, sys, tempfile
for name in "resource", "fcntl", "pwd", "grp", "termios":
    sys.modules[name] = None
for name in "SIGKILL", "SIGHUP", "SIGALRM", "SIGQUIT", "SIGUSR1", "SIGPIPE":
    delattr(signal, name)
for name in "killpg", "setsid", "sched_getaffinity":
    delattr(os, name)
if sys.argv[1] == "mpi":
    del sys.argv[1]
    runpy.run_module("drf_flower.scaling", run_name="__main__")
else:
    from drf_flower.cli import main
    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_commands_need_neither_utf8_nor_posix(tmp_path, encoding):
    labels = np.where(X[:600, 0] > 0, "高", "低")
    pd.DataFrame({"größe ε": X[:600, 0], "y": labels}).to_csv(tmp_path / "a.csv", index=False)
    variables = os.environ | {
        "PYTHONIOENCODING": encoding,
        "PYTHONWARNDEFAULTENCODING": "1",
        "PYTHONWARNINGS": "always::EncodingWarning",
    }

    def output_of(line):
        command = [sys.executable, "-c", LIKE_WINDOWS, *line.split()]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr
        warned = [line for line in done.stderr.splitlines() if b"EncodingWarning" in line]
        assert not any(b"drf_flower" in line for line in warned)
        return done.stdout.decode("utf-8")

    assert "ε" in output_of("simulate --help")
    assert "größe ε" in output_of("check a.csv --target y")
    assert "größe ε" in str(json.loads(output_of("check a.csv --target y --json")))
    assert "model.drf" in output_of("simulate a.csv --target y --trees 3 --out out")
    assert "高" in output_of("predict out/model.drf a.csv")
    assert "model.drf" in output_of("mpi strong --file a.csv --target y --trees 2 --out mpi")
