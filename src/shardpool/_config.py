"""A pool's options, checked once and then fixed."""

import math
import operator
import threading
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core.reservoir import Reservoir

Duration = float | timedelta


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """The settled options of a pool. Durations are in seconds, and None means no limit."""

    max_size: int | None
    """Connections per thread (per loop, in an `AsyncPool`), idle, leased or being opened."""
    min_idle: int
    """Idle connections per thread that `warm()` and the reaper keep up, and that stay local."""
    acquire_timeout: float | None
    """One deadline over waiting, checking and dialling."""
    max_lifetime: float | None
    """The age limit. Each connection draws its own, up to 5% earlier."""
    idle_timeout: float | None
    """The limit on time spent idle."""
    max_uses: int | None
    """Checkouts after which a connection is retired."""
    reap_interval: float
    """How often each shard closes what has expired, and refills."""
    reservoir: "Reservoir | None"
    """The queue through which threads share surplus connections."""
    max_total: int | None
    """The cap for the whole process, counting dials and closes in flight."""
    max_waiters: int | None
    """Callers that may queue before the next gets `TooManyWaiters`."""
    max_connecting: int | None
    """Dials in flight, pool-wide."""
    leak_timeout: float | None
    """How long a lease may be held before it is logged."""
    name: str
    """The pool's name in errors, logs, thread names and metrics."""


def seconds(option: str, value: object, *, zero: bool = False) -> float | None:
    """Check a duration. One too long to wait for, such as infinity, is the same as None."""
    if value is None:
        return None
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be seconds or a timedelta, not {type(value).__name__}")
    number: Any = value
    if number >= threading.TIMEOUT_MAX:
        return None
    if number < 0 or math.isnan(number) or (number == 0 and not zero):
        least = "0 or more" if zero else "above 0"
        raise ValueError(f"{option} must be {least} seconds, not {value!r}")
    return float(number)


def count(option: str, value: Any, *, least: int) -> int:
    """Check a whole number."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} must be a whole number, not {type(value).__name__}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{option} must be at least {least}, not {number}")
    return number


def limit(option: str, value: object, *, least: int = 1) -> int | None:
    """Check a whole number that None switches off."""
    return None if value is None else count(option, value, least=least)
