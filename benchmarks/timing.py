"""Measuring, and printing results as Markdown."""

import ctypes
import re
import time
from contextlib import contextmanager
from pathlib import Path


def fastest(function, repeats=3, patience=2.0, least=0.2):
    """The shortest time of a few calls, and the last result. Slow functions are called once."""
    times = []
    while (len(times) < repeats and sum(times) < patience) or sum(times) < least:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


@contextmanager
def peak_megabytes():
    """Yields a list that gets the rise in peak resident memory. Linux only."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, rise = peak(), []
    yield rise
    rise.append(peak() - before)


def print_table(heading, rows):
    for row in (heading, ["---"] * len(heading), *rows):
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
    print()
