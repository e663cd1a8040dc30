"""What `on_event` is told."""

from dataclasses import dataclass
from typing import Literal

EventKind = Literal[
    "opened",
    "closed",
    "dial_failed",
    "backend_down",
    "backend_up",
    "waited",
    "timed_out",
    "rejected",
]


@dataclass(frozen=True, slots=True, repr=False)
class Event:
    """Something rare that has happened in a pool. Later releases may add kinds and reasons."""

    kind: EventKind
    """What happened."""
    pool: str
    """The pool's name."""
    seconds: float = 0.0
    """How long the dial, the wait or the outage lasted; for `closed`, the connection's age."""
    reason: str | None = None
    """Why a connection was closed, or the backend counts as down."""
    error: BaseException | None = None
    """The exception, if there was one. Its text may hold a password, so `repr` shows its type."""

    def __repr__(self) -> str:
        details = [f"seconds={self.seconds:.3f}"]
        if self.reason is not None:
            details.append(f"reason={self.reason!r}")
        if self.error is not None:
            details.append(f"error={type(self.error).__name__}")
        return f"Event({self.kind!r}, pool={self.pool!r}, {', '.join(details)})"
