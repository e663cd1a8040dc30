"""The clock. It counts the time that the machine sleeps, in which connections age and die."""

import sys
import time
from collections.abc import Callable
from functools import partial

monotonic: Callable[[], float]
if sys.platform == "linux":
    monotonic = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    monotonic = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    monotonic = time.monotonic

skew = 0.0  # written only by tests


def now() -> float:
    """The one clock of every pool."""
    return monotonic() + skew


def advance_clock(seconds: float) -> None:
    """Move the clock forward, so that tests need not sleep."""
    global skew
    skew += seconds
