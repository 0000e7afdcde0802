"""Spreading work over threads. Kernels release the GIL, so the threads share all data."""

import atexit
import functools
import itertools
import numbers
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from multiprocessing.pool import ThreadPool

Result = TypeVar("Result")

# The least work for one more thread: several times what it costs to wake one and hear back.
_WORTH_THREADS_NS = 5e5
# By process id, since threads do not survive a fork, and by number of threads.
_idle_pools: dict[tuple[int, int], list["ThreadPool"]] = {}
# One for each `in_order` that the running task is within. It is set when its caller gives up.
_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())
_WAKE_SECONDS = 0.2  # on Windows, Ctrl-C cannot break into a wait, and is seen only between two


class _Cancelled(BaseException):
    """Ends a task whose result nobody waits for. Like Ctrl-C, it passes `except Exception`."""


def stop_if_cancelled() -> None:
    """End this task if its caller was interrupted or has failed. Long loops call it each turn."""
    for cancellation in _cancellations.get():
        if cancellation.is_set():
            raise _Cancelled


@functools.cache
def _usable_cores() -> int:
    import joblib  # unlike the standard library, it honours a container's CPU quota

    return int(joblib.cpu_count())


def count_threads(n_jobs: int | None, most: int = sys.maxsize) -> int:
    """The threads for scikit-learn's `n_jobs`: None is 1, -1 is all cores, -2 all but one.

    It is 1 at least, and otherwise no more than `most`.
    """
    if n_jobs is not None and not isinstance(n_jobs, numbers.Integral):
        raise ValueError(f"n_jobs must be a whole number or None, not {n_jobs!r}")
    if n_jobs is None or n_jobs in (0, 1) or most <= 1:
        return 1
    wanted = n_jobs if n_jobs > 0 else max(1, _usable_cores() + 1 + n_jobs)
    return min(wanted, _usable_cores(), most)


@contextmanager
def _borrowed_pool(n_threads: int) -> Iterator["ThreadPool"]:
    """A pool for one caller alone, so that nested calls cannot wait on each other's threads.

    Pools are kept, because starting threads takes longer than a small prediction. It is not a
    ThreadPoolExecutor, which would hold up Ctrl-C until a long fit ends, and refuses work once
    the main thread has finished.
    """
    from multiprocessing.pool import ThreadPool

    idle = _idle_pools.setdefault((os.getpid(), n_threads), [])
    try:
        pool = idle.pop()
    except IndexError:
        pool = ThreadPool(n_threads)
        atexit.register(pool.terminate)
    try:
        yield pool
    except BaseException:
        pool.terminate()  # drops the tasks that have not started
        atexit.unregister(pool.terminate)
        raise
    idle.append(pool)


def in_order(
    tasks: Iterable[Callable[[], Result]], n_threads: int
) -> Generator[Result, None, None]:
    """Run `tasks` on `n_threads` and yield their results in order, holding few at a time.

    After an error or Ctrl-C, or once this is closed, tasks end at their next `stop_if_cancelled`.
    """
    if n_threads <= 1:
        yield from (task() for task in tasks)
        return
    cancellations = (*_cancellations.get(), threading.Event())

    def run(task: Callable[[], Result]) -> Result | None:
        _cancellations.set(cancellations)
        with suppress(_Cancelled):
            stop_if_cancelled()
            return task()
        return None

    def result_of(started: Any) -> Any:
        while not started.ready():
            started.wait(_WAKE_SECONDS)
        stop_if_cancelled()
        return started.get()

    with _borrowed_pool(n_threads) as pool:
        running: deque[Any] = deque()
        try:
            for task in tasks:
                running.append(pool.apply_async(run, (task,)))
                if len(running) > 2 * n_threads:
                    yield result_of(running.popleft())
            while running:
                yield result_of(running.popleft())
        finally:
            cancellations[-1].set()


def in_threads(
    work: Callable[[int, int], Result], n_items: int, n_jobs: int | None, nanoseconds: float
) -> list[Result]:
    """Split a range of items evenly over threads, and return each share's result, in order.

    Args:
        work: Called as work(start, stop) for each share.
        n_items: The length of the range.
        n_jobs: The most threads, as `count_threads` reads it.
        nanoseconds: A rough guess of the whole work's time on one core. Small jobs get fewer
            threads, so it affects only speed.
    """
    n_threads = count_threads(n_jobs, most=min(n_items, int(nanoseconds / _WORTH_THREADS_NS)))
    stops = [n_items * share // n_threads for share in range(n_threads + 1)]
    tasks = (functools.partial(work, *share) for share in itertools.pairwise(stops))
    return list(in_order(tasks, n_threads))


def in_turns(
    new_worker: Callable[[], Callable[[int], Result]],
    n_items: int,
    n_jobs: int | None,
    nanoseconds: float,
) -> list[Result]:
    """Each item's result, in order. A free thread takes the next item, so a slow core delays none.

    Args:
        new_worker: Called once on each thread. It returns the function that does an item there.
        n_items: How many there are.
        n_jobs: As for `in_threads`.
        nanoseconds: As for `in_threads`.
    """
    waiting, results = deque(range(n_items)), dict[int, Result]()

    def work(_start: int, _stop: int) -> None:
        worker = new_worker()
        try:
            while (item := _next_of(waiting)) is not None:
                stop_if_cancelled()
                results[item] = worker(item)
        finally:
            waiting.clear()  # after an error, the other threads need not finish the rest

    in_threads(work, n_items, n_jobs, nanoseconds)
    return [results[item] for item in range(n_items)]


def _next_of(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
