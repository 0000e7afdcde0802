"""`flwr run simulations/exp3` against a Flower app that does nothing for as many rounds."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.timing import print_table
from tests.flower_runtime import simulation

EXP3 = Path(__file__).parents[1] / "simulations" / "exp3"
IDLE = Path(__file__).with_name("idle")
TARGET = 1.5


def seconds(flower, app, nodes, config, last_words):
    start = time.perf_counter()
    output = flower.run(app, nodes=nodes, config=config)
    assert last_words in output, output  # Flower exits 0 when an app fails
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder, simulation(folder) as flower:
        out = Path(folder, "out")
        seconds(flower, EXP3, 2, {"out": out, "n-estimators": 2}, "model.drf")  # compiles kernels
        for name, changes in {"default": {}, "the policies alone": {"methods": ""}}.items():
            config = {"out": out, "n-estimators": options.trees, **changes}
            ours, theirs = [], []
            for _ in range(options.repeats):
                ours.append(seconds(flower, EXP3, options.nodes, config, "model.drf"))
                rounds = json.loads((out / "results.json").read_text())["flower_rounds"]
                empty = {"rounds": rounds, "nodes": options.nodes}
                theirs.append(seconds(flower, IDLE, options.nodes, empty, "all rounds done"))
            own, peer = statistics.median(ours), statistics.median(theirs)
            rows.append([name, rounds, own, peer, own / peer, f"at most {TARGET}"])
    heading = [f"exp3, {options.nodes} nodes", "Rounds", "exp3 (s)", "Idle app (s)", "Ratio"]
    print_table([*heading, "Target"], rows)


if __name__ == "__main__":
    main()
