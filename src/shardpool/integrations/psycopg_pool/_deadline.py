"""The timing of a call that makes several attempts."""

import math
import time
from collections.abc import Iterator
from datetime import timedelta

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def pauses() -> Iterator[float]:
    """The waits between attempts, without end. The first retry is at once."""
    pause = 0.0
    while True:
        yield pause
        pause = min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)


class Deadline:
    """A timeout that several attempts share. One that has already run out counts as 0."""

    __slots__ = ("limit", "_started")

    def __init__(self, timeout: float | timedelta | None) -> None:
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        self.limit = math.inf if timeout is None else max(timeout, 0)
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def passed(self) -> bool:
        return self.elapsed >= self.limit

    @property
    def left(self) -> float:
        """Never quite 0 unless the caller said so, as that waits for a dial without limit."""
        return max(self.limit - self.elapsed, min(self.limit, 0.001))
