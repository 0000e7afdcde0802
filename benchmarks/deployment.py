"""The four hospitals' run beside a Flower app that does nothing for as many rounds.

Both use one SuperLink with TLS behind nginx, and four pinned nodes that are already connected.
"""

import argparse
import json
import shutil
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.datasets import DATA
from benchmarks.timing import print_table
from tests.flower_runtime import HOSPITALS, deployment, stop

IDLE = Path(__file__).with_name("idle")
READING = "--target num --label 0=absent --label 1,2,3,4=present --missing chol=0"


def time_runs(live, nodes, app, config, last_words, repeats):
    """The seconds of each `flwr run --stream`. The nodes are stopped afterwards."""
    live.wait_for_sites(*HOSPITALS)
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        output = live.run(app, config=config)
        seconds.append(time.perf_counter() - start)
        assert last_words in output and "left out" not in output, output
    for node in nodes:
        stop(node)
    return seconds[0], statistics.median(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="rf_s_dts_wa")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, deployment(Path(scratch)) as live:
        app = live.write_app()
        arguments = f"{READING} --allow joint --allow refit".split()
        sites = [
            live.start_site(name, DATA / "heart" / f"{name}.csv", "--name", name, *arguments)
            for name in HOSPITALS
        ]
        config = {"method": options.method, "trees": options.trees, "sites": 4, "out": "out"}
        ours = time_runs(live, sites, app, config, "Wrote model.drf", options.repeats)
        results = json.loads((live.folder / "out/results.json").read_text())
        rounds = results["methods"][options.method]["rounds"] + 1  # and the evaluation

        shutil.copy(IDLE / "idle.py", live.folder)
        nodes = [live.start_pinned_node(name, "idle:client") for name in HOSPITALS]
        config = {"rounds": rounds, "nodes": len(nodes)}
        idle = time_runs(live, nodes, IDLE, config, "all rounds done", options.repeats)
    runs = ("First run", f"Median of the next {options.repeats}")
    print_table(
        [options.method, "Rounds", "drf-flower (s)", "Idle app (s)", "Ratio"],
        [(run, rounds, a, b, a / b) for run, a, b in zip(runs, ours, idle, strict=True)],
    )


if __name__ == "__main__":
    main()
