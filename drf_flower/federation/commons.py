"""Work that every site does alike, which sites in one process need do only once."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Commons:
    """Shared by sites that get the same request objects. Their common work may use `n_jobs`."""

    def __init__(self, n_jobs: int | None = 1) -> None:
        self.n_jobs = n_jobs
        self._lock = threading.Lock()
        self._last: tuple[object, Any] = None, None

    def once(self, request: object, work: Callable[[], Result]) -> Result:
        """The result of `work`, which must follow from the transcript up to `request` alone."""
        with self._lock:
            if self._last[0] is not request:
                self._last = request, work()
            result: Result = self._last[1]
            return result
