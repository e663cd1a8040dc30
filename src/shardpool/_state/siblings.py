"""Retires the connections that share what is wrong with one. Guarded by the pool's lock."""

from dataclasses import dataclass
from math import inf

from .._engine import SharedFlags, now
from .connection import Connection
from .dialer import Dialer
from .health import News
from .idle import IdleSet
from .registry import Registry
from .stats import Stats

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
"""Seconds for which an out-of-date error is ignored, once new connections have not cured it."""


@dataclass(eq=False)
class Siblings:
    _flags: SharedFlags
    _dialer: Dialer
    _idle: IdleSet
    _registry: Registry
    _stats: Stats
    _retired_at: float = -inf
    _retirements: int = 0  # since the last quiet spell
    _seems_cured: bool = False  # there has been one, and no error since

    def of_silent(self, silent: Connection, since: float) -> None:
        """A ping that began at `since` got no answer. What was idle then shared its network."""
        for connection in self._registry.connections():
            was_idle = connection.is_idle and connection.idle_since <= since
            if was_idle and connection is not silent:
                connection.retire()
        self._idle.reap_all()
        self._dialer.pacer.expect_silence()

    def of_outdated(self, connection: Connection, error: BaseException) -> None:
        """Retire them all, unless that is done already, or was tried just now and did not help."""
        if connection.generation != self._flags.generation:
            return
        quiet = now() - self._retired_at
        if quiet > 2 * LONGEST_PAUSE:
            self._retirements = 0
        # If the first replacements did serve someone, this is a second event, and not the same.
        helped, self._seems_cured = self._seems_cured and connection.uses > 1, False
        pause = min(FIRST_PAUSE * 2 ** min(self._retirements - 1, 10), LONGEST_PAUSE)
        if quiet < pause and not helped:
            return
        if not self._retirements:
            why = f"{type(error).__name__} shows that the connections are out of date"
            self._dialer.health.news.append(News(f"{why}; replacing them", error))
        self._retired_at = now()
        self._retirements += 1
        self._seems_cured = self._retirements == 1
        self._stats.count("outdated")
        self._flags.generation += 1
