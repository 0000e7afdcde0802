"""`flwr run simulations/exp3` against a Flower app that does nothing for as many rounds."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.flower_runtime import simulation

EXP3 = Path(__file__).parents[1] / "simulations" / "exp3"
TARGET = 1.5

IDLE_PROJECT = """
[project]
name = "idle"
version = "0.1.0"
description = "Empty rounds"
license = "Apache-2.0"
dependencies = []

[tool.flwr.app]
publisher = "drf-flower"
components = { serverapp = "idle:server", clientapp = "idle:client" }
config = { rounds = 0, nodes = 0 }
"""

IDLE_APP = """
import time

from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)


@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["nodes"]:
        time.sleep(0.1)
    for _ in range(context.run_config["rounds"]):
        replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in nodes])
        assert sum(reply.has_content() for reply in replies) == len(nodes)
    print("all rounds done", flush=True)
"""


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
    print(f"| exp3, {options.nodes} nodes | Rounds | exp3 | Idle app | Ratio | Target |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, simulation(folder) as flower:
        idle, out = Path(folder, "idle"), Path(folder, "out")
        idle.mkdir()
        (idle / "pyproject.toml").write_text(IDLE_PROJECT)
        (idle / "idle.py").write_text(IDLE_APP)
        seconds(flower, EXP3, 2, {"out": out, "n-estimators": 2}, "model.drf")  # compiles kernels
        for name, changes in {"default": {}, "the policies alone": {"methods": ""}}.items():
            config = {"out": out, "n-estimators": options.trees, **changes}
            ours, theirs = [], []
            for _ in range(options.repeats):
                ours.append(seconds(flower, EXP3, options.nodes, config, "model.drf"))
                rounds = json.loads((out / "results.json").read_text())["flower_rounds"]
                empty = {"rounds": rounds, "nodes": options.nodes}
                theirs.append(seconds(flower, idle, options.nodes, empty, "all rounds done"))
            own, peer = statistics.median(ours), statistics.median(theirs)
            ratio = f"{own / peer:.2f}x | at most {TARGET}x"
            print(f"| {name} | {rounds} | {own:.1f} s | {peer:.1f} s | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
