"""A Grid on which one node's stalled upload holds up no other node's reply."""

import queue
import threading
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 3.0  # seconds between pulls; Flower's own is always 3


class PatientGrid:
    """`grid`, except that `send_and_receive` pulls each reply by itself, and keeps its timeout.

    Flower's pulls all replies in one call, which blocks on a half-uploaded one past any timeout.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        """The replies to `messages` that are whole within `timeout` seconds."""
        ids = list(filter(None, self._grid.push_messages(list(messages))))
        deadline = time.monotonic() + timeout
        outcomes: queue.SimpleQueue[list[Message] | BaseException] = queue.SimpleQueue()

        def pull(message_id: str) -> None:
            wait = _SHORTEST_WAIT
            try:
                while not (pulled := list(self._grid.pull_messages([message_id]))):
                    if (left := deadline - time.monotonic()) <= 0:
                        break
                    time.sleep(min(wait, left))
                    wait = min(1.5 * wait, _LONGEST_WAIT)
                outcomes.put(pulled)
            except BaseException as error:  # such as Flower's own, when the run is stopped
                outcomes.put(error)

        for message_id in ids:
            threading.Thread(target=pull, args=[message_id], daemon=True).start()
        replies: list[Message] = []
        for _ in ids:
            try:  # the pull at the deadline gets a moment too
                outcome = outcomes.get(timeout=max(deadline + _LONGEST_WAIT - time.monotonic(), 0))
            except queue.Empty:
                break
            if isinstance(outcome, BaseException):
                raise outcome
            replies += outcome
        return replies
