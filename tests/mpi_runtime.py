"""Real MPI jobs, for tests."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
ENVIRONMENT = os.environ | {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    # Open MPI needs these for more ranks than cores, and in containers.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
MPIRUN = shutil.which("mpirun", path=ENVIRONMENT["PATH"])
needs_mpi = pytest.mark.skipif(not MPIRUN, reason="mpirun is not installed")


def python(n_ranks, *arguments):
    """With 0 ranks, there is no mpirun."""
    launcher = [MPIRUN, "-n", str(n_ranks)] if n_ranks else []
    return [*launcher, sys.executable, *map(str, arguments)]


def scaling(n_ranks, options, out):
    return python(n_ranks, "-m", "drf_flower.scaling", *options.split(), "--out", out)


def run(command, **settings):
    settings = {"env": ENVIRONMENT, "timeout": 600} | settings
    return subprocess.run(command, capture_output=True, text=True, **settings)


def results(n_ranks, options, out):
    done = run(scaling(n_ranks, options, out))
    assert done.returncode == 0, done.stderr
    return json.loads((out / "results.json").read_text())
