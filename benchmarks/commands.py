"""How soon --help answers, and `predict` on a large CSV against pandas with scikit-learn.

python -m benchmarks.commands [--megabytes 1000] [--trees 100]     (Linux only)
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier as PeerForest

from benchmarks.datasets import paper
from benchmarks.timing import fastest, print_table
from drf_flower import RandomForestClassifier

COMMAND = str(Path(sys.executable).with_name("drf-flower"))
TRAINING_ROWS = 20_000
PEER = """
import pickle, sys
import pandas as pd
model = pickle.load(open(sys.argv[1], "rb"))
X = pd.read_csv(sys.argv[2])
X["town"] = pd.Categorical(X["town"], [f"town {at}" for at in range(9)]).codes
shares = model.predict_proba(X)
found = pd.DataFrame(shares, columns=[f"p_{label}" for label in model.classes_])
found.insert(0, "prediction", model.classes_[shares.argmax(axis=1)])
found.to_csv(sys.stdout, index=False)
"""
# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(*command):
    """Seconds and peak megabytes."""
    start = time.perf_counter()
    kibibytes = subprocess.check_output([sys.executable, "-c", LAUNCHER, *map(str, command)])
    return time.perf_counter() - start, round(int(kibibytes) * 1024 / 1e6)


def prepare(folder, megabytes, trees):
    """Both models, and a file of 30 number columns and a text one. Returns its rows."""
    values, y = paper(TRAINING_ROWS + 100_000, 30, 4)
    X = pd.DataFrame(values.astype(float).round(4)).add_prefix("f")
    codes = np.random.default_rng(0).integers(0, 9, len(X))
    X["town"] = [f"town {at}" for at in codes]
    train = slice(TRAINING_ROWS)
    ours = RandomForestClassifier(trees, n_jobs=-1, random_state=0).fit(X[train], y[train])
    ours.save(folder / "model.drf")
    peer = PeerForest(trees, n_jobs=-1, random_state=0).fit(X.assign(town=codes)[train], y[train])
    (folder / "peer.pickle").write_bytes(pickle.dumps(peer))
    X[:100].to_csv(folder / "small.csv", index=False)
    header, _, body = X[TRAINING_ROWS:].to_csv(index=False).partition("\n")
    copies = max(1, round(megabytes * 1e6 / len(body)))
    with open(folder / "large.csv", "w") as file:
        file.writelines([header, "\n", *[body] * copies])
    return copies * (len(X) - TRAINING_ROWS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--trees", type=int, default=100)
    options = parser.parse_args()

    def help_seconds(*words):
        return fastest(lambda: subprocess.check_output([COMMAND, *words, "--help"]), 5)[0]

    rows = [["--help", help_seconds()], ["simulate --help", help_seconds("simulate")]]
    print_table(["Command", "Seconds"], rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        n_rows, large = prepare(folder, options.megabytes, options.trees), folder / "large.csv"
        measure(COMMAND, "predict", folder / "model.drf", folder / "small.csv")  # compiles
        ours = measure(COMMAND, "predict", folder / "model.drf", large)
        peer = measure(sys.executable, "-c", PEER, folder / "peer.pickle", large)
        print_table(
            [
                f"{os.path.getsize(large) / 1e6:,.0f} MB, {n_rows:,} rows",
                "Seconds",
                "Peak MB",
                "Speed",
            ],
            [
                ["drf-flower predict", *ours, f"{peer[0] / ours[0]:.1f}×"],
                ["pandas and scikit-learn", *peer, "1×"],
            ],
        )


if __name__ == "__main__":
    main()
