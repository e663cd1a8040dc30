"""Is the backend well? The results of dials say. Guarded by the pool's lock."""

from collections import deque
from math import inf
from typing import NamedTuple

from .._config import Config
from .._engine import now
from .._metrics import BackendState
from .stats import Stats

KEEPS_FAILING = 5
"""Failed dials in a row from which dials are paced."""

FULL_FOR = 10.0
"""Seconds for which a backend counts as full, after it has said so."""

HANGS_UP_FOR = 2.0
"""Seconds after such a refusal in which a broken dial is another: Redis hangs up as it refuses."""

QUIET_FOR = 10.0
"""Seconds after a recovery in which an odd failure is no outage, as a flaky host has many."""

SHORTEST_GAP = 2.0
"""Seconds without a dial, if `retry_for` is less, in which an outage may have ended unseen."""


class Failure(NamedTuple):
    """What a dial raised, and what the manager makes of it."""

    error: BaseException
    retryable: bool = False
    full: bool = False


class News(NamedTuple):
    """What is to be logged, and the state that the backend has entered, if it has."""

    text: str
    error: BaseException | None
    state: BackendState | None = None
    since: float = inf  # when the state before it began


class Health:
    def __init__(self, config: Config, stats: Stats) -> None:
        self.state: BackendState = "healthy"
        self.has_answered = False
        self.failure: Failure | None = None  # the latest, until a dial succeeds
        self.failures = 0  # in a row
        self.failed_at = self.changed_at = -inf
        # Nothing logs under the lock. Whoever pops one of these, without it, logs it.
        self.news: deque[News] = deque()
        self._retry_for = inf if config.retry_for is None else config.retry_for
        self._stats = stats
        self._failing_since = self._refused_at = self._recovered_at = -inf

    @property
    def full(self) -> bool:
        return self.state == "full"

    def will_retry(self, failure: Failure) -> bool:
        """Whether callers should wait for a later dial to succeed."""
        in_time = self.failure is None or now() - self._failing_since < self._retry_for
        return failure.full or (failure.retryable and self.has_answered and in_time)

    def succeeded(self) -> None:
        self.has_answered, self.failure, self.failures = True, None, 0
        if self.state == "failing":
            self._recover("the backend is back")

    def failed(self, failure: Failure, *, wanted: float, started: float) -> Failure:
        """Gives the failure as it is to be understood. The times are those of its dial."""
        moment, last = now(), self.failure
        if failure.full:
            self.has_answered, self._refused_at = True, moment
            self._stats.count("refused_as_full")
        elif failure.retryable and moment - self._refused_at < HANGS_UP_FOR:
            failure = failure._replace(full=True)
        if (
            last is None
            or last.full
            or wanted - self.failed_at > max(self._retry_for, SHORTEST_GAP)
        ):
            self._failing_since = started
        self.failure, self.failed_at = failure, moment
        self.failures += 1
        cause = type(failure.error).__name__  # its text may hold a password
        if failure.full:
            self._decline("full", f"the backend is full ({cause})", failure.error)
        elif self.failures >= KEEPS_FAILING or (failure.retryable and self._is_news()):
            self._decline("failing", f"dials are failing ({cause})", failure.error)
        return failure

    def dials_hang(self) -> None:
        if self.state == "healthy" and self._is_news():
            self._decline("failing", "dials get no answer", None)

    def review(self) -> None:
        """A backend never says that it has room again, so its refusal lapses."""
        if self.full and now() - self._refused_at >= FULL_FOR:
            self.failure, self.failures = None, 0
            self._recover("the backend has stopped refusing dials")

    def is_unremarked(self) -> bool:
        """Whether a failure just now is one that the log would otherwise have no word of."""
        return self.state == "healthy" and now() - self._recovered_at >= QUIET_FOR

    def _is_news(self) -> bool:
        return self.has_answered and now() - self._recovered_at >= QUIET_FOR

    def _decline(self, state: BackendState, why: str, error: BaseException | None) -> None:
        if state != self.state:
            self.state, self.changed_at = state, now()
            self._stats.count("outages", state == "failing")
            self.news.append(News(why, error, state))

    def _recover(self, what: str) -> None:
        self.state, self._recovered_at = "healthy", now()
        text = f"{what}, after {now() - self.changed_at:.1f} s"
        self.news.append(News(text, None, "healthy", self.changed_at))
