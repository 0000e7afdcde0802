"""Jobs of several ranks, under the real mpirun."""

import functools
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mpi_runtime import (
    ENVIRONMENT,
    OPEN_MPI_LIBRARY,
    TWO_HOSTS,
    needs_mpi,
    needs_open_mpi,
    on_both_clusters,
    python,
    results,
    run,
    scaling,
)

from drf_flower import load
from drf_flower.synthetic import Synthetic

pytestmark = [pytest.mark.slow, needs_mpi]
HERE = Path(__file__).parent
ALONE = functools.partial(python, 0)
SMALL = "--samples 1200 --features 30"


def model(folder):
    return (folder / "model.drf").read_bytes()


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("--trees 3", (0, 1, 2, 3, 4)),
        ("--trees 5 --task regression", (0, 3)),
        ("--trees 3 --data joint", (0, 2)),
        ("--trees 2 --data joint --task regression", (0, 3)),
        ("--trees 7 --data partitioned --sites 3", (0, 2)),
    ],
)
def test_ranks_threads_and_inference_change_nothing(tmp_path, options, counts):
    found = set()
    for at, n_ranks in enumerate(counts):
        out, mode = tmp_path / str(n_ranks), ("voting", "model")[at % 2]
        varied = f"--inference {mode} --threads {2 - at % 2}"
        result = results(n_ranks, f"strong {SMALL} {options} {varied}", out)
        assert len(result["ranks"]) == max(n_ranks, 1)
        assert result.get("accuracy", result.get("r2")) > 0.3
        found.add((model(out), str(result["scores"])))
    assert len(found) == 1


@on_both_clusters
def test_the_library_on_three_ranks(cluster):
    done = run(cluster.python("-m", "mpi4py", HERE / "mpi_script.py", cluster.ranks_by_host[0]))
    assert "8 checks passed" in done.stdout, done.stderr


def test_ranks_read_their_own_row_groups(tmp_path):
    done = run(TWO_HOSTS.python("-m", "mpi4py", HERE / "mpi_parquet.py", tmp_path))
    assert done.returncode == 0 and "All files were read alike." in done.stdout, done.stderr


@pytest.fixture(scope="module")
def forests_of(tmp_path_factory):
    """Runs several commands in one job, since starting a job takes longer than they do."""
    folder = tmp_path_factory.mktemp("forests")
    X, y = Synthetic(12, 3).rows(range(900))
    table = pd.DataFrame(X, dtype=float).add_prefix("x")
    table.iloc[600:] += 1e-9  # so that only some blocks are stored in single precision
    table = table.assign(town=np.repeat(["Ulm", "Bonn", "Kiel"], 300), y=y)
    table.to_parquet(folder / "t.parquet", row_group_size=200)
    lines = [
        f"{SMALL} --inference model",
        f"{SMALL} --data partitioned --sites 4",
        f"{SMALL} --data joint --task regression",
        f"--file {folder}/t.parquet --target y",
        f"--file {folder}/t.parquet --target y --data joint",
    ]
    script = (
        "import sys, mpi4py.MPI, drf_flower.report.page, drf_flower.scaling.commands as commands\n"
        "drf_flower.report.page.render = lambda *given: ''\n"
        "for line in sys.argv[1:]: commands.run_command(line.split(), mpi4py.MPI.COMM_WORLD)"
    )

    @functools.cache
    def forests(cluster_python):
        outs = [tmp_path_factory.mktemp("run") for _ in lines]
        commands = [f"strong --trees 4 {lines[at]} --out {out}" for at, out in enumerate(outs)]
        done = run(cluster_python("-m", "mpi4py", "-c", script, *commands))
        assert done.returncode == 0, done.stderr
        saved = [json.loads((out / "results.json").read_text()) for out in outs]
        found = [(model(out), result["scores"]) for out, result in zip(outs, saved, strict=True)]
        return found, saved[0]["versions"]["mpi"], done.stderr

    return forests


@on_both_clusters
def test_hosts_and_the_mpi_library_change_nothing(forests_of, cluster):
    found, library, progress = forests_of(cluster.python)
    assert library.startswith(cluster.library)
    assert f"ranks: 3, hosts: {len(cluster.ranks_by_host)}," in progress
    assert "reading 5 row groups on 3 ranks" in progress and "on rank 0 alone" not in progress
    assert found == forests_of(ALONE)[0]


@needs_open_mpi
def test_ranks_that_another_librarys_mpirun_started_are_refused(tmp_path):
    mismatched = ENVIRONMENT | {"MPI4PY_LIBMPI": OPEN_MPI_LIBRARY, "OMPI_MCA_btl": "self"}
    done = run(scaling(2, f"strong {SMALL}", tmp_path), env=mismatched)
    assert done.returncode and "2 processes were started, but MPI has not" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("data", ["shared", "partitioned"])
def test_a_killed_job_resumes_on_other_ranks_to_the_same_forest(tmp_path, data):
    options, out = f"weak {SMALL} --trees 300 --data {data}", tmp_path / "killed"
    slowed = (  # so that the job cannot end before the signal comes
        "import runpy, time; from drf_flower.scaling.checkpoints import StoredTrees\n"
        "put = StoredTrees.put\n"
        "StoredTrees.put = lambda *given: (put(*given), time.sleep(0.1))\n"
        "runpy.run_module('drf_flower.scaling', run_name='__main__')"
    )
    command = python(2, "-c", slowed, *options.split(), "--checkpoint-seconds", 0, "--out", out)
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and len(list(out.glob("checkpoint/*.drf"))) < 10:
            time.sleep(0.01)
        job.terminate()
    assert not (out / "model.drf").exists()
    resumed = results(3, options, out)
    assert 10 <= resumed["resumed_trees"] < resumed["trees"] == 600
    results(0, f"{options} --sites 2", tmp_path / "whole")
    assert model(out) == model(tmp_path / "whole")
    assert not (out / "checkpoint").exists()


@pytest.mark.parametrize(("data", "same_trees"), [("shared", 6), ("partitioned", 6), ("joint", 3)])
def test_a_stored_checkpoint_resumes_and_keeps_its_trees(tmp_path, data, same_trees):
    """The release grew joint trees from other bins and samples, so only the saved ones match."""
    out = shutil.copytree(HERE / "stored" / "checkpoints" / data, tmp_path / data)
    options = "strong --samples 400 --features 20 --classes 3 --trees 6 --max-depth 4"
    resumed = results(2, f"{options} --data {data} --threads 1 --checkpoint-seconds 0", out)
    assert (resumed["resumed_trees"], resumed["trees"]) == (3, 6)
    trees, expected = (
        load(out / name).forest_.trees.take(range(same_trees))
        for name in ("model.drf", "finished.drf")
    )
    for part in ("nodes", "cut_features", "cut_thresholds"):
        np.testing.assert_equal(getattr(trees, part), getattr(expected, part))
    np.testing.assert_equal(trees.leaves.values, expected.leaves.values)


@on_both_clusters
def test_an_error_on_one_rank_ends_the_job(tmp_path, cluster):
    script = (
        "import drf_flower.scaling.training as training, runpy\n"
        "grow = training.grow_trees\n"
        "def failing(table, growth, indices, *rest, **named):\n"
        "    if indices[0] == 2: raise MemoryError\n"
        "    return grow(table, growth, indices, *rest, **named)\n"
        "training.grow_trees = failing\n"
        "runpy.run_module('drf_flower.scaling', run_name='__main__')"
    )
    done = run(cluster.python("-c", script, *f"strong {SMALL} --trees 3 --out {tmp_path}".split()))
    assert done.returncode
    assert re.findall("^error.*", done.stderr, re.M) == ["error on rank 2 of 3: out of memory"]


def test_an_error_on_every_rank_is_told_once(tmp_path):
    done = run(scaling(3, "strong --data pooled", tmp_path))
    assert done.returncode and done.stderr.count("is not one of") == 1


def test_a_missing_library_says_what_to_install(tmp_path):
    absent = ENVIRONMENT | {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    done = run(scaling(0, f"strong {SMALL}", tmp_path), env=absent)
    assert done.returncode and "pip install mpich" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_commands_in_the_docs(tmp_path):
    page = (HERE.parent / "docs" / "mpi.md").read_text()
    commands = re.search(r"```sh\n(mpirun.*?)```", page, re.S)[1]
    script = re.search(r"```python\n(.*?)```", page, re.S)[1]
    (tmp_path / "train.py").write_text(script)
    commands += "mpirun -n 2 python -m mpi4py train.py"
    done = run(["sh", "-ec", commands], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = (tmp_path / "runs" / "report" / "report.html").read_text()
    assert all(title in report for title in ("Speed-up", "Scaling laws", "Class imbalance"))
    assert (tmp_path / "model.drf").exists()
