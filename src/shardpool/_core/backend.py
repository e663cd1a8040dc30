"""Is the backend well, and when may it next be dialled? Guarded by the pool's lock.

Its state follows from four calls: `dial_started`, `dial_succeeded`, `dial_failed`, and `review` for
the time that passes. While it is well, dials start at once. Otherwise they are *paced*.
"""

import random
from collections import deque
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from .._engine import now
from .._metrics import BackendState
from .connection import Connection
from .registry import Registry
from .shard import Shard
from .waiter import Dial, Purpose

KEEPS_FAILING = 5
"""Failed dials in a row from which dials are paced."""

PACE, FULL_PACE, JITTER = 0.1, 0.4, 1.4
"""Seconds between paced dials; the same while it is full and we have some to share; the spread."""

FIRST_BURST, MOST_DIALS = 100, 128
"""Dials in flight from which they are paced, and at which they stop."""

SLOW, STUCK, HUNG = 0.1, 0.3, 1.0
"""The least age at which a dial paces the next, gets a rival, and shows that dials hang."""

RAMP = 1.0
"""Seconds after trouble in which each dial that succeeds lets only two more start."""

FIRST_REST, LONGEST_REST = 0.5, 30.0
"""Seconds before what has not helped, and no caller waits for, is tried again."""

FULL_FOR = 10.0
"""Seconds for which a backend counts as full, after it has said so."""

QUIET_FOR = 10.0
"""Seconds after a recovery in which an odd failure is no outage, as a flaky host has many."""

SAME_EVENT = 2.0
"""Seconds within which two failures are taken to have one cause."""

entropy = random.SystemRandom()  # unaffected by the program's seeds, and by forks


class Failure(NamedTuple):
    """What a dial raised, and what the manager makes of it."""

    error: BaseException
    retryable: bool = False
    full: bool = False


class Report(NamedTuple):
    """What is to be logged, and the state that the backend has entered, if it has."""

    text: str
    error: BaseException | None
    state: BackendState | None = None
    since: float = inf  # when the state before it began


class Backend:
    def __init__(self, registry: Registry) -> None:
        self.state: BackendState = "healthy"
        self.has_answered = False
        self.paced = False  # as of the last `review`; read without the lock, as a hint
        self.failure: Failure | None = None  # the latest, until a dial succeeds
        self.first_failed_at = self.failed_at = -inf  # of the failures in a row
        self.failed_start = self.stuck_start = -inf  # of the newest dial to fail, and to be stuck
        self.failed_shard: Shard | None = None  # in a `Pool`, for probes after its thread has ended
        self.lost_at = -inf  # when a check last found a connection dead
        # Nothing logs under the lock. Whoever pops one of these, without it, logs it.
        self.reports: deque[Report] = deque()
        self._registry, self._dials = registry, registry.dials
        self._retry_for = inf if registry.config.retry_for is None else registry.config.retry_for
        self._failures = 0  # in a row
        self._failing_since = self._changed_at = self._refused_at = self._wanted_at = -inf
        self._succeeded_start = -inf  # of the newest dial to succeed
        self._answered_start = -inf  # dials that began by then no longer say anything
        self._usual = 0.0  # about how long a dial takes
        self._last_start = self._paced_until = -inf
        self._jitter = 1.0
        self._credit = 0  # dials that may start ahead of the pace
        self._lone_cancels = 0  # of a dial that had no rival, since the last success
        self._replaced_at, self._replacements = -inf, 0  # of all the connections, of late
        self._seems_cured = False  # they have been replaced once, with no error since

    # What it is told

    def dial_started(self, dial: Dial) -> None:
        self._registry.counts["retries"] += self.failure is not None
        self._last_start, self._jitter = dial.started, entropy.uniform(1, JITTER)
        self._credit = max(self._credit - 1, 0)
        if dial.purpose is Purpose.CALLER:
            self.wanted()
        self.review()

    def wanted(self) -> None:
        """A caller is waiting for a dial, so those that follow get little rest."""
        self._wanted_at = now()

    def dial_succeeded(self, dial: Dial) -> None:
        if dial.started >= self._succeeded_start:
            self._succeeded_start = dial.started
            self._usual = min(now() - dial.started, 2 * HUNG)  # in case it hung for a while
        if self._failures >= KEEPS_FAILING:
            self._paced_until = now() + RAMP
        if self.paced and not self.full:
            self._credit += 2
        self.has_answered, self.failure, self._failures = True, None, 0
        self._answered_start, self.stuck_start, self._lone_cancels = now(), -inf, 0
        if self.state == "failing":
            self._enter("healthy", "the backend is back")
        self.review()

    def dial_failed(self, dial: Dial, failure: Failure) -> Failure:
        """Gives the failure as it is to be understood."""
        moment, last = now(), self.failure
        self.failed_shard = None if dial.shard.loop else dial.shard
        self._registry.counts.update(connect_failures=1, refused_as_full=failure.full)
        if failure.full:  # of a burst that fills a backend, the refusals may be the first to begin
            self.has_answered, self._refused_at = True, moment
        elif dial.started < self._succeeded_start:
            self.review()
            return failure  # a later dial has succeeded, so this says nothing
        elif failure.retryable and moment - self._refused_at < SAME_EVENT:
            failure = failure._replace(full=True)  # Redis hangs up as it refuses
        wanted = min(dial.started, dial.waiter.since if dial.waiter else inf)
        ended_unseen = wanted - self.failed_at > max(self._retry_for, SAME_EVENT)
        if last is None or last.full or ended_unseen:
            self.first_failed_at, self._failing_since = moment, dial.started
        self.failure, self.failed_at, self.failed_start = failure, moment, dial.started
        self._answered_start = max(self._answered_start, dial.started)
        self._failures, self._credit = self._failures + 1, 0
        cause = type(failure.error).__name__  # its text may hold a password
        if failure.full:
            self._enter("full", f"the backend is full ({cause})")
        elif self._failures >= KEEPS_FAILING or (
            failure.retryable and self.has_answered and self.is_quiet()
        ):
            self._enter("failing", f"dials are failing ({cause})")
        self.review()
        return failure

    def review(self) -> None:
        """Take in the time that has passed."""
        if not (self.paced or self._dials or self.failure or self.state != "healthy"):
            return
        moment, oldest = now(), self._oldest_unanswered()
        if self.full and moment - self._refused_at >= FULL_FOR:  # it never says that it has room
            self.failure, self._failures = None, 0
            self._enter("healthy", "the backend has stopped refusing dials")
        if oldest and self._is_hung(oldest) and self.has_answered and self.is_quiet():
            self._enter("failing", "dials get no answer")
        if newest := next(self.stuck(), None):
            self.stuck_start = max(self.stuck_start, newest.started)
        self.paced = (
            self.full
            or self._failures >= KEEPS_FAILING
            or moment < self._paced_until
            or len(self._dials) >= FIRST_BURST
            or (oldest is not None and self.is_slow(oldest))
        )
        self._credit *= self.paced

    def connection_lost(self, *, silently: bool) -> None:
        """If its ping met silence, dials may hang too, and a burst would take every place."""
        self.lost_at = now()
        if silently:
            self._credit = self._credit if self.paced else 1
            self._paced_until, self.paced = now() + RAMP, True

    def connection_closed(self, *, for_others: bool) -> None:
        """A close makes room in a full backend: for us, unless it was meant for other processes."""
        if for_others:
            self.pause(2 * PACE)
        elif self.full:
            self._credit = 1

    def pause(self, seconds: float = PACE) -> None:
        """Let no dial start for a moment."""
        self._last_start, self._credit, self.paced = now() + seconds - PACE, 0, True
        self._paced_until = max(self._paced_until, now() + seconds)

    def forget_failure(self) -> None:
        """Its traceback holds a caller's frames."""
        self.failure = None

    def is_worth_replacing(self, connection: Connection, error: BaseException) -> bool:
        """Whether to replace all connections for an error. Not if that has just been no cure."""
        quiet = now() - self._replaced_at
        if quiet > 2 * LONGEST_REST:
            self._replacements = 0
        # If the first replacements did serve someone, this is a second event, and not the same.
        helped, self._seems_cured = self._seems_cured and connection.uses > 1, False
        rest = min(FIRST_REST * 2 ** min(self._replacements - 1, 10), LONGEST_REST)
        if quiet < rest and not helped:
            return False
        if not self._replacements:
            why = f"{type(error).__name__} shows that the connections are out of date"
            self.reports.append(Report(f"{why}; replacing them", error))
        self._replaced_at, self._seems_cured = now(), not self._replacements
        self._replacements += 1
        self._registry.counts["outdated"] += 1
        return True

    # What it is asked

    @property
    def full(self) -> bool:
        return self.state == "full"

    @property
    def in_trouble(self) -> bool:
        """Whether dials are paced, or stuck."""
        return self.paced or self.stuck_start > -inf

    def will_retry(self, failure: Failure) -> bool:
        """Whether callers should wait for a later dial to succeed."""
        in_time = self.failure is None or now() - self._failing_since < self._retry_for
        return failure.full or (failure.retryable and self.has_answered and in_time)

    def next_start(self, room: float) -> float:
        """When a paced dial may start. `room` is how many the pool's limits still allow."""
        room = min(room, MOST_DIALS - len(self._dials))
        if room <= 0 or (self.full and not all(map(self._is_hung, self._dials))):
            return inf
        if self._credit:
            return -inf
        pause = FULL_PACE if self.full and self.failure and self._registry.open else PACE
        if (oldest := self._oldest_unanswered()) is not None:
            # Hung dials keep their places, so the last few are spent ever more slowly.
            pause = max(pause, (self._last_start - oldest.started) / room)
        return self._last_start + pause * self._jitter

    def needs_rest(self) -> bool:
        """Whether to put off a dial that nobody waits for. The longer nobody has, the rarer."""
        unwanted = now() - max(self._wanted_at, self._changed_at, self._succeeded_start)
        rest = min(max(unwanted / 20, PACE), LONGEST_REST)
        return self.full or (self.failure is not None and now() < self.failed_at + rest)

    def is_quiet(self) -> bool:
        """Whether it is healthy, and has been for a while, so that a failure is worth a line."""
        return self.state == "healthy" and now() - self._changed_at >= QUIET_FOR

    def stuck(self) -> Iterator[Dial]:
        """The dials that are not worth waiting for, newest first. None, until one has hung."""
        if self._dials and self._is_hung(next(iter(self._dials))):
            yield from (dial for dial in reversed(self._dials) if self.older_than(dial, STUCK))

    def expendable(self) -> Iterator[Dial]:
        """The stuck dials that may be cancelled. In case they are only slow, few are.

        Those that a later one has overtaken; the newest; and a lone one, ever more patiently.
        """
        newest = next(reversed(self._dials), None)
        patience = HUNG * 2 ** min(self._lone_cancels + 2 - (self._succeeded_start > -inf), 10)
        for dial in self.stuck():
            has_had_its_chance = len(self._dials) > 1 or self.older_than(dial, patience)
            if dial.started < self._succeeded_start or (dial is newest and has_had_its_chance):
                yield dial

    def dial_cancelled(self) -> None:
        self._lone_cancels += len(self._dials) == 1

    def older_than(self, dial: Dial, least: float) -> bool:
        """Allowing for a backend that is always slow to connect."""
        return not dial.awaits_budget and now() - dial.started >= max(least, 3 * self._usual)

    def is_slow(self, dial: Dial) -> bool:
        return self.older_than(dial, SLOW)

    def _is_hung(self, dial: Dial) -> bool:
        return self.older_than(dial, HUNG if self._succeeded_start > -inf else 2 * HUNG)

    def _oldest_unanswered(self) -> Dial | None:
        return next((dial for dial in self._dials if dial.started > self._answered_start), None)

    def _enter(self, state: BackendState, why: str) -> None:
        if state == "healthy":
            text = f"{why}, after {now() - self._changed_at:.1f} s"
            self.reports.append(Report(text, None, state, self._changed_at))
        elif state != self.state:
            self._registry.counts["outages"] += state == "failing"
            self.reports.append(Report(why, self.failure and self.failure.error, state))
        else:
            return
        self.state, self._changed_at = state, now()
