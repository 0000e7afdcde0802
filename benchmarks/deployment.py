"""The four hospitals' study over TLS, and a round between sites that have nothing to compute.

The sites are waiting when `drf-flower coordinate` starts, and the clock runs until it has ended.
"""

import argparse
import json
import logging
import socket
import ssl
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.datasets import DATA
from benchmarks.timing import print_table
from drf_flower.flower.superlink import SuperLink
from drf_flower.keys import parse_public_key
from drf_flower.packet import Packet

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from flower_runtime import HOSPITALS, stop
from parties import draft_study, parties

READING = "--label 0=absent --label 1,2,3,4=present --missing chol=0"
IDLE_ROUNDS = 50


def start_sites(live):
    sites = [live.site(name, file=DATA / "heart" / f"{name}.csv") for name in HOSPITALS]
    live.wait_for("is not running", *HOSPITALS)
    return sites


def time_study(live):
    """Seconds, with sites that have just started and approved the study."""
    sites = start_sites(live)
    start = time.perf_counter()
    live.expect_exit("coordinator", live.coordinate(), 0, seconds=600)
    seconds = time.perf_counter() - start
    for site in sites:
        stop(site)
    return seconds


def time_idle_round(live):
    """The median seconds in which all sites refuse, and log, a request that is none of theirs."""
    start_sites(live)
    logging.getLogger("flwr").disabled = True  # as in `coordinate`
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(live.folder / "study.tls.key")
    keys = {name: parse_public_key(key) for name, key in live.study.consortium.sites.items()}
    seconds = []
    with SuperLink(keys, socket.create_server(("127.0.0.1", live.port)), tls) as link:
        for _ in range(IDLE_ROUNDS):
            start = time.perf_counter()
            for name in keys:
                link.send(name, Packet(b"{}", []))
            assert all(link.receive(60) for _ in keys)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="joint")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder, sample = Path(scratch), DATA / "heart/cleveland.csv"
        settings = *READING.split(), "--method", options.method
        draft_study(folder, HOSPITALS, *settings, sample=sample, target="num")
        with parties(folder) as live:
            first, *later = (time_study(live) for _ in range(1 + options.repeats))
            idle = time_idle_round(live)
        results = json.loads((folder / "out/results.json").read_text())
    rounds = results["methods"][options.method]["rounds"] + 1  # and the model's delivery
    headings = ["Method", "Rounds", "First run (s)", f"Median of the next {options.repeats} (s)"]
    row = options.method, rounds, first, statistics.median(later), idle
    print_table([*headings, "An idle round (s)"], [row])


if __name__ == "__main__":
    main()
