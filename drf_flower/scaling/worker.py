"""One rank at work: its threads, its progress lines, and what each phase costs it."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from drf_flower.scaling.ranks import Ranks

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Phase(msgspec.Struct):
    seconds: float = 0.0
    bytes_sent: int = 0
    peak_memory_bytes: int = 0  # of the process, up to the end of this phase


class Worker:
    def __init__(self, ranks: Ranks, threads: int, verbose: bool = False) -> None:
        self.ranks, self.threads, self._verbose = ranks, threads, verbose
        self.phases: dict[str, Phase] = {}
        self._started = self._last_said = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add a stretch of work to a phase. Stretches must not nest."""
        started, sent = time.perf_counter(), self.ranks.bytes_sent
        yield
        phase = self.phases.setdefault(name, Phase())
        phase.seconds += time.perf_counter() - started
        phase.bytes_sent += self.ranks.bytes_sent - sent
        phase.peak_memory_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT

    def say(self, text: str, after_silence: float = 0.0) -> None:
        now = time.perf_counter()
        if self._verbose and self.ranks.rank == 0 and now - self._last_said >= after_silence:
            self._last_said = now
            print(f"[{now - self._started:7.1f} s] {text}", file=sys.stderr, flush=True)
