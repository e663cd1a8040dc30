"""The clock."""

from time import monotonic

skew = 0.0  # written only by tests


def now() -> float:
    """The one clock of every pool."""
    return monotonic() + skew


def advance_clock(seconds: float) -> None:
    """Move the clock forward, so that tests need not sleep."""
    global skew
    skew += seconds
