"""One rank at work: its threads, its progress lines, and what each phase costs it."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from drf_flower.scaling.ranks import Ranks

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


def _peak_memory_bytes() -> int:
    """That of this process so far, or 0 where Python cannot tell, as on Windows."""
    try:
        import resource
    except ImportError:
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT


class Phase(msgspec.Struct):
    """What one kind of work, such as "load" or "grow", has cost a rank."""

    seconds: float = 0.0
    bytes_sent: int = 0
    peak_memory_bytes: int = 0  # of the process, up to the end of this phase


class RankCosts(msgspec.Struct):
    """One item of `ranks` in results.json."""

    host: str
    threads: int
    phases: dict[str, Phase]


def cost_of(ranks: Sequence[RankCosts], *phases: str) -> Phase:
    """Some `phases` over all `ranks`: the largest time and memory of any, and the bytes of all."""
    by_rank = [[rank.phases.get(name, Phase()) for name in phases] for rank in ranks]
    return Phase(
        max(sum(cost.seconds for cost in costs) for costs in by_rank),
        sum(cost.bytes_sent for costs in by_rank for cost in costs),
        max(cost.peak_memory_bytes for costs in by_rank for cost in costs),
    )


class Worker:
    """This process among the `ranks`, with its `threads`. If `verbose`, rank 0 prints progress."""

    def __init__(self, ranks: Ranks, threads: int, verbose: bool = False) -> None:
        self.ranks, self.threads, self._verbose = ranks, threads, verbose
        self.phases: dict[str, Phase] = {}
        self._started = self._last_said = time.perf_counter()
        self._charged_seconds, self._charged_bytes = 0.0, 0  # to all phases so far

    def _uncharged(self) -> tuple[float, int]:
        seconds = time.perf_counter() - self._charged_seconds
        return seconds, self.ranks.bytes_sent - self._charged_bytes

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge a stretch of work to the phase `name`, less that of any phase inside it."""
        seconds_before, bytes_before = self._uncharged()
        yield
        seconds_after, bytes_after = self._uncharged()
        seconds, n_bytes = seconds_after - seconds_before, bytes_after - bytes_before
        self._charged_seconds += seconds
        self._charged_bytes += n_bytes
        phase = self.phases.setdefault(name, Phase())
        phase.seconds += seconds
        phase.bytes_sent += n_bytes
        phase.peak_memory_bytes = _peak_memory_bytes()

    def say(self, text: str, after_silence: float = 0.0) -> None:
        """Print `text` as progress, unless the last line is under `after_silence` seconds old."""
        now = time.perf_counter()
        if self._verbose and self.ranks.rank == 0 and now - self._last_said >= after_silence:
            self._last_said = now
            print(f"[{now - self._started:7.1f} s] {text}", file=sys.stderr, flush=True)
