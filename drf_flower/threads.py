"""Spreading work over threads. Kernels release the GIL, so the threads share all data."""

import atexit
import functools
import itertools
import numbers
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")

_WORTH_THREADS_NS = 5e5  # the least work that pays for one more thread
_idle_pools: dict[tuple[int, int], list[Any]] = {}


@functools.cache
def _usable_cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def count_threads(n_jobs: int | None) -> int:
    if n_jobs is not None and not isinstance(n_jobs, numbers.Integral):
        raise ValueError(f"n_jobs must be a whole number or None, not {n_jobs!r}")
    if n_jobs is None or n_jobs in (0, 1):
        return 1
    return min(n_jobs, _usable_cores()) if n_jobs > 0 else max(1, _usable_cores() + 1 + n_jobs)


@contextmanager
def _borrowed_pool(n_threads: int) -> Iterator[Any]:
    """joblib's threads without joblib.Parallel, which starts them anew and polls every 10 ms."""
    from joblib.parallel import ThreadingBackend

    idle = _idle_pools.setdefault((os.getpid(), n_threads), [])  # threads do not survive a fork
    try:
        pool = idle.pop()
    except IndexError:
        pool = ThreadingBackend()
        pool.configure(n_threads)
        atexit.register(pool.terminate)
    try:
        yield pool
    except BaseException:
        pool.terminate()
        raise
    idle.append(pool)


def in_order(tasks: Iterable[Callable[[], Result]], n_threads: int) -> Iterator[Result]:
    """Run tasks on threads and yield their results, holding only a few at a time."""
    if n_threads <= 1:
        yield from (task() for task in tasks)
        return
    with _borrowed_pool(n_threads) as pool:
        running: deque[Any] = deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > 2 * n_threads:
                yield running.popleft().get()
        while running:
            yield running.popleft().get()


def in_threads(
    work: Callable[[int, int], Result], n_items: int, n_jobs: int | None, nanoseconds: float
) -> list[Result]:
    """Call work(start, stop) on even shares of the items; `nanoseconds` guesses the total time."""
    n_threads = max(1, min(count_threads(n_jobs), n_items, int(nanoseconds / _WORTH_THREADS_NS)))
    stops = [n_items * share // n_threads for share in range(n_threads + 1)]
    tasks = (functools.partial(work, *share) for share in itertools.pairwise(stops))
    return list(in_order(tasks, n_threads))
