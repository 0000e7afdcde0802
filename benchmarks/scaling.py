"""The timed MPI targets, and a projection to 64 nodes. docs/mpi.md describes the projection.

python -m benchmarks.scaling [--samples N] [--features M] [--trees T] [--repeats R]
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.timing import print_table
from drf_flower.synthetic import Synthetic

MPIRUN = shutil.which("mpirun", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
LATENCY = 2e-6
SECONDS_PER_BYTE = 1 / 25e9  # the paper's InfiniBand, 200 Gbit/s
STRONG_TREES, WEAK_TREES = 448, 76  # the paper's counts


def scikit_learn_rank(given):
    """The paper's method: each rank fits a subforest on all rows."""
    from mpi4py import MPI
    from sklearn.ensemble import RandomForestClassifier

    comm = MPI.COMM_WORLD
    X, y = Synthetic(given.features).rows(range(given.samples * 3 // 4))
    comm.Barrier()
    started = time.perf_counter()
    RandomForestClassifier(given.trees // comm.size, random_state=comm.rank).fit(X, y)
    comm.Barrier()
    if comm.rank == 0:
        print(time.perf_counter() - started)


def run_jobs(given, n_jobs, n_ranks, trees):
    """Start unconnected jobs together, and return the slowest one's results."""
    options = f"strong --samples {given.samples} --features {given.features} --trees {trees}"
    options += " --threads 1 --inference model --no-model --out"
    command = [MPIRUN, "-n", str(n_ranks), sys.executable, "-m", "drf_flower.scaling"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(at)) for at in range(n_jobs)]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        jobs = [subprocess.Popen([*command, *options.split(), out], **pipes) for out in folders]
        for job, (_, messages) in [(job, job.communicate()) for job in jobs]:
            if job.returncode:
                sys.exit(messages)
        results = [json.loads((out / "results.json").read_text()) for out in folders]
    return max(results, key=lambda result: result["train_seconds"])


def seconds(runs, phase):
    return median(max(rank["phases"][phase]["seconds"] for rank in run["ranks"]) for run in runs)


def projection(given, one, two):
    per_tree = {name: seconds(one, name) / given.trees for name in ("grow", "gather", "predict")}
    tree_bytes = one[0]["gathered_bytes"] / given.trees
    binning, n_train = seconds(one, "bin"), given.samples * 3 // 4
    unshared = min(binning, max(0.0, 2 * seconds(two, "bin") - binning))
    table_bytes = (2 * n_train + 2048) * given.features  # an all-reduce moves its bytes twice
    vote_bytes = 2 * 80 * (given.samples - n_train)

    def message(p, n_bytes):
        return LATENCY * math.log2(p) + SECONDS_PER_BYTE * n_bytes * (p > 1)

    def training(p, trees):
        shared = (binning - unshared) / p + message(p, table_bytes)
        return unshared + shared + math.ceil(trees / p) * per_tree["grow"]

    print(f"Binning takes {binning:.3f} s, of which {unshared:.3f} s does not shrink with p.\n")
    for p in (1, 2, 4, 8, 16, 32, 64):
        trees, baseline = WEAK_TREES * p, training(1, STRONG_TREES)
        yield [
            p,
            training(p, STRONG_TREES),
            baseline / training(p, STRONG_TREES),
            baseline / (binning + math.ceil(STRONG_TREES / p) * per_tree["grow"]),
            training(1, WEAK_TREES) / training(p, trees),
            message(p, trees * tree_bytes) + trees * per_tree["gather"],
            message(p, vote_bytes) + WEAK_TREES * per_tree["predict"],
        ]


def main(given):
    half = given.trees // 2
    shapes = [(1, 1, given.trees), (1, 2, given.trees), (1, 1, half), (2, 1, half)]
    rounds = [[run_jobs(given, *shape) for shape in shapes] for _ in range(given.repeats)]
    runs = list(zip(*rounds, strict=True))
    one, two, alone, pair = (median(run["train_seconds"] for run in same) for same in runs)
    command = [MPIRUN, "-n", "2", sys.executable, "-m", "benchmarks.scaling", "--peer"]
    peer = float(subprocess.check_output([*command, *sys.argv[1:]]))
    print(
        f"{given.samples:,} × {given.features:,}, {given.trees} trees, one thread a rank, binning "
        f"included: {one:.2f} s on 1 rank, {two:.2f} s on 2, scikit-learn {peer:.2f} s on 2.\n"
    )
    print_table(
        ["On 2 ranks", "Measured", "Two unconnected jobs", "Target"],
        [
            ["Times faster than scikit-learn subforests", peer / two, "", "10"],
            ["Strong speed-up", one / two, one / pair, "1.9, or 95% of the unconnected jobs"],
            ["Weak efficiency", alone / two, alone / pair, "0.96, or 98% of the unconnected jobs"],
        ],
    )
    print("A projection, not a measurement: one thread on each node.")
    columns = ["Nodes", f"Strong, {STRONG_TREES} trees (s)", "Speed-up", "If every rank binned all"]
    columns += [f"Weak efficiency, {WEAK_TREES} trees a node", "Gather (s)", "Voting (s)"]
    print_table(columns, list(projection(given, *runs[:2])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, value in {"samples": 100_000, "features": 1000, "trees": 48, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trees % 2:
        parser.error("--trees must be even")
    (scikit_learn_rank if arguments.peer else main)(arguments)
