"""What `coordinate` and `site` tell the people who run them."""

import time

from drf_flower.report.wording import cell

_SECONDS_BETWEEN_STEPS = 2  # a method may take many steps a second


def say(text: str) -> None:
    """Print one line now. A peer's words in `text` cannot act on the terminal."""
    print(cell(text), flush=True)


class Progress:
    """Tells of steps, but no faster than a person reads."""

    def __init__(self) -> None:
        self._told_at = -float("inf")

    def tell(self, text: str) -> None:
        """Print `text`, unless another step was told a moment ago."""
        if time.monotonic() - self._told_at >= _SECONDS_BETWEEN_STEPS:
            self._told_at = time.monotonic()
            say(text)
