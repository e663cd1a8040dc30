"""A pool's options, and the checks of arguments. Errors name the option, and quote no text."""

import inspect
import math
import operator
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from numbers import Real
from typing import Any, Protocol, TypeVar

from ._events import Event

_F = TypeVar("_F")

Duration = float | timedelta

MAX_CAPACITY = 65_536  # the ring is allocated whole, at the start


class Reservoir:
    """A bounded, lock-free queue through which a pool's threads share idle connections.

    A shard that already holds `min_idle` connections parks its returns here, and a shard with none
    takes the oldest before it dials. A reservoir belongs to one pool.

    With `lazy`, each shard also keeps one connection, which in a `Pool` another steals rather than
    dial. After a steal none is kept, for a while or until one more is opened. So threads have their
    own while there are enough for all, and share them while there are not.
    """

    def __init__(self, capacity: int, *, lazy: bool = False) -> None:
        self._lazy = flag("lazy", lazy)
        self._capacity = count("capacity", capacity, least=1, most=MAX_CAPACITY)
        self._unclaimed = [None]  # popping it is the claim

    @property
    def capacity(self) -> int:
        """How many connections it can hold."""
        return self._capacity

    def _claim(self) -> None:
        try:
            self._unclaimed.pop()
        except IndexError:
            raise ValueError("this reservoir belongs to another pool: make one for each") from None

    def __repr__(self) -> str:
        return f"Reservoir({self._capacity}{', lazy=True' * self._lazy})"


class SharedLimit(Protocol):
    """A `Budget`."""

    @property
    def limit(self) -> int: ...

    @property
    def path(self) -> str | None: ...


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
    reservoir: Reservoir | None
    """The queue through which threads share surplus connections."""
    max_total: int | None
    """The cap for the whole process, counting dials and closes in flight."""
    min_total: int = 0
    """Connections that the whole pool keeps open, once it has been used."""
    budget: SharedLimit | None = None
    """The limit that the pool shares with other pools and processes."""
    max_waiters: int | None
    """Callers that may queue before the next gets `TooManyWaiters`."""
    max_connecting: int | None
    """Dials in flight, pool-wide."""
    retry_for: float | None = 5.0
    """How long callers wait, while dials are retried, for a backend that has gone away."""
    leak_timeout: float | None
    """How long a lease may be held before it is logged."""
    on_event: Callable[[Event], object] | None = None
    """Called with each `Event`: a connection opened or closed, a wait, a timeout, an outage."""
    name: str
    """The pool's name in errors, logs, thread names and metrics."""


def time_limit(option: str, value: object, *, zero: bool = False) -> float | None:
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


def seconds(option: str, value: Duration, *, zero: bool = False) -> float:
    """Check a duration that must be finite."""
    if (number := time_limit(option, value, zero=zero)) is None:
        raise ValueError(f"{option} must be a finite time, not {value}")
    return number


def count(option: str, value: Any, *, least: float = 0, most: float = math.inf) -> int:
    """Check a whole number."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{option} must be a whole number, not {type(value).__name__}")
    if not least <= (number := operator.index(value)) <= most:
        bound = f"least {least}" if number < least else f"most {most:,}"
        raise ValueError(f"{option} must be at {bound}, not {number}")
    return number


def limit(option: str, value: object, *, least: int = 1) -> int | None:
    """Check a whole number that None switches off."""
    return None if value is None else count(option, value, least=least)


def flag(option: str, value: bool) -> bool:
    """Refuse a string, since "false" would count as true."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{option} must be True or False, not {type(value).__name__}")
    return bool(value)


def callback(option: str, value: _F, *, awaited: bool = False) -> _F:
    """Check an optional function, which may be `async` only if it will be `awaited`."""
    if value is not None and not callable(value):
        raise TypeError(f"{option} must be a function, not {type(value).__name__}")
    if inspect.iscoroutinefunction(value) and not awaited:
        raise TypeError(f"{option} must be a plain function: nothing here can await it")
    return value


def optional(kind: type, option: str, value: _F) -> _F:
    """Check what must be None or an instance of a class."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{option} must be a {kind.__name__}, not {type(value).__name__}")
    return value


OPTIONS: dict[str, Callable[[str, Any], Any]] = {
    "max_size": lambda option, value: value if value is ... else limit(option, value),
    "min_idle": count,
    "acquire_timeout": partial(time_limit, zero=True),
    "max_lifetime": time_limit,
    "idle_timeout": time_limit,
    "max_uses": limit,
    "reap_interval": seconds,
    "reservoir": partial(optional, Reservoir),
    "max_total": limit,
    "min_total": count,
    "budget": lambda _, value: value,  # The pool checks it, as `Budget` imports this module.
    "max_waiters": partial(limit, least=0),
    "max_connecting": limit,
    "retry_for": partial(time_limit, zero=True),
    "leak_timeout": time_limit,
    "on_event": callback,
    "name": partial(optional, str),
}
"""Each option of a pool, and its check."""


def checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out those that are a pool's options, and check each by itself."""
    return {name: OPTIONS[name](name, each) for name, each in arguments.items() if name in OPTIONS}
