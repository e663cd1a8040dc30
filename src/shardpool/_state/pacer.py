"""When may the next dial start? At once, unless the backend is in trouble.

Guarded by the pool's lock.
"""

import random
from collections.abc import Iterator
from math import inf

from .._engine import now
from .health import KEEPS_FAILING, Health
from .shard import Dial

PACE = 0.1
"""The least seconds between paced dials. Each pause is up to `JITTER` times as long."""

JITTER = 1.4

FULL_PACE = 0.4
"""The same for a pool that a full backend has refused, if it has connections to share meanwhile."""

FIRST_BURST, MOST_DIALS = 100, 128
"""Dials in flight from which they are paced, and at which they stop."""

RAMP = 1.0
"""Seconds after trouble in which each dial that succeeds lets only two more start."""

SLOW, REDIAL, HUNG = 0.1, 0.3, 1.0
"""The least age at which a dial paces the next, gets a rival, and shows that dials hang."""

entropy = random.SystemRandom()  # unaffected by the program's seeds, and by forks


class Pacer:
    def __init__(self, health: Health) -> None:
        self.dials: dict[Dial, None] = {}  # in flight, oldest first
        self.active = False  # as of the last `review`
        self._health = health
        # The numbers of the newest dial to start, to be answered for, and to succeed.
        self._started = self._answered = self._succeeded = 0
        self._usual = 0.0  # about how long a dial takes
        self._last_start = self._ramp_until = self._cancelled_start = -inf
        self._jitter = 1.0
        self._lone_cancels = 0  # of a dial that had no rival, since the last success
        self._credit = 0  # dials that may start ahead of the pace

    def started(self, dial: Dial) -> None:
        dial.number = self._started = self._started + 1
        dial.started = self._last_start = now()
        self.dials[dial] = None
        self._jitter = entropy.uniform(1, JITTER)
        self._credit = max(self._credit - 1, 0)
        self.review()

    def succeeded(self, dial: Dial) -> None:
        """Call it before `Health` hears."""
        if not self.overtaken(dial):
            self._usual = min(now() - dial.started, 2 * HUNG)  # in case it hung for a while
        self._lone_cancels = 0
        self._answered = self._started  # those still in flight now say nothing of the backend
        self._succeeded = max(self._succeeded, dial.number)
        self._cancelled_start = -inf
        if self._health.failures >= KEEPS_FAILING:
            self._ramp_until = now() + RAMP
        if self.active and not self._health.full:
            self._credit += 2

    def failed(self, dial: Dial) -> None:
        self._answered = max(self._answered, dial.number)
        self._credit = 0

    def allow_one(self) -> None:
        self._credit = 1

    def skip_a_turn(self) -> None:
        self._last_start, self._credit = now() + PACE, 0

    def expect_silence(self) -> None:
        """Dials may be about to hang, and a burst of them would take every place."""
        if not self.active:
            self._credit = 1
        self._ramp_until, self.active = now() + RAMP, True

    def review(self) -> None:
        health, moment, oldest = self._health, now(), self._oldest_unanswered()
        if oldest is not None and self._is_hung(oldest):
            health.dials_hang()
        self.active = (
            health.full
            or health.failures >= KEEPS_FAILING
            or moment < self._ramp_until
            or len(self.dials) >= FIRST_BURST
            or (oldest is not None and self._older_than(oldest, SLOW))
        )
        if not self.active:
            self._credit = 0

    def next_start(self, *, room: float, sharing: bool) -> float:
        """When a dial may start. `room` is how many the limits still allow."""
        if not self.active:
            return -inf
        room = min(room, MOST_DIALS - len(self.dials))
        if room <= 0 or (self._health.full and not all(map(self._is_hung, self.dials))):
            return inf
        if self._credit:
            return -inf
        refused = self._health.full and self._health.failure is not None
        pause = FULL_PACE if refused and sharing else PACE
        if (oldest := self._oldest_unanswered()) is not None:
            # Hung dials keep their places, so the last few are spent ever more slowly.
            pause = max(pause, (self._last_start - oldest.started) / room)
        return self._last_start + pause * self._jitter

    def overtaken(self, dial: Dial) -> bool:
        """Whether a later dial has succeeded, so that this one's failure is old news."""
        return dial.number < self._succeeded

    def is_young(self, dial: Dial) -> bool:
        return not self._older_than(dial, SLOW)

    def stuck(self) -> Iterator[Dial]:
        """The dials that are not worth waiting for, newest first. None, until one has hung."""
        if self.dials and self._is_hung(next(iter(self.dials))):
            yield from (dial for dial in reversed(self.dials) if self._older_than(dial, REDIAL))

    def last_stuck_start(self) -> float:
        """Callers who came before this have seen a dial get nowhere."""
        newest = next(self.stuck(), None)
        return max(self._cancelled_start, -inf if newest is None else newest.started)

    def cancelled(self, dial: Dial) -> None:
        self._lone_cancels += len(self.dials) == 1
        self._cancelled_start = max(self._cancelled_start, dial.started)

    def expendable(self) -> Iterator[Dial]:
        """The stuck dials that may be cancelled. In case they are only slow, few are.

        Those that a later one has overtaken; the newest; and a lone one, ever more patiently.
        """
        newest = next(reversed(self.dials), None)
        patience = HUNG * 2 ** min(self._lone_cancels + (1 if self._succeeded else 2), 10)
        for dial in self.stuck():
            has_had_its_chance = len(self.dials) > 1 or self._older_than(dial, patience)
            if self.overtaken(dial) or (dial is newest and has_had_its_chance):
                yield dial

    def _oldest_unanswered(self) -> Dial | None:
        return next((dial for dial in self.dials if dial.number > self._answered), None)

    def _is_hung(self, dial: Dial) -> bool:
        return self._older_than(dial, HUNG if self._succeeded else 2 * HUNG)

    def _older_than(self, dial: Dial, least: float) -> bool:
        return now() - dial.started >= max(least, 3 * self._usual)
