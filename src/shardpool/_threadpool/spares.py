"""Spare threads, each of which runs one subtask at a time in the place of a thread that waits.

A worker takes no job from the shared queue until its spares have finished. So they let no
further unrelated job in.
"""

import itertools
from typing import TYPE_CHECKING

from .._runtime.lost_threads import safe_to_lose
from .threads import Order, Spare
from .waker import deadline_in

if TYPE_CHECKING:
    from .workers import Workers

LINGER = 5.0
"""Seconds for which a spare with nothing to do is kept."""


class Spares:
    """Guarded by the workers' lock."""

    def __init__(self, workers: "Workers") -> None:
        self._workers = workers
        self._numbers = itertools.count()
        self.living: set[Spare] = set()
        self.ending: list[Spare] = []  # for a shutdown to join; replaced whole
        self._idle: dict[Spare, None] = {}  # the last to fall asleep comes last

    def lend(self, order: Order) -> None:
        if self._idle:
            spare, _ = self._idle.popitem()
            spare.waker.ring()
        else:
            name = f"{self._workers.settings.name}_spare_{next(self._numbers)}"
            spare = Spare(self._workers, name, self._live)
            spare.start()
            self.living.add(spare)
        spare.order, spare.loop_queue = order, order.lender.loop_queue
        order.lender.spares[spare] = order

    @safe_to_lose()
    def _live(self, spare: Spare) -> None:
        self._workers.initialize(spare)
        while (order := self._wait_for_order(spare)) is not None:
            lender, job, _ = order
            spare.run_subtask(job, job.run_one)
            del order, job
            while spare.spares and self._workers.is_own():
                spare.waker.sleep()
            if not self._workers.is_own():  # the job forked, and this is the child
                return
            with self._workers.lock:
                spare.order = None
                del lender.spares[spare]
                self._idle[spare] = None
            lender.waker.ring()

    def _wait_for_order(self, spare: Spare) -> Order | None:
        deadline, rung = deadline_in(LINGER), True
        while True:
            with self._workers.lock:
                if spare.order is not None:
                    return spare.order
                if not rung or self._workers.settings.closed:
                    del self._idle[spare]
                    self.ending = [spare, *(s for s in self.ending if s.thread.is_alive())]
                    self.living.remove(spare)
                    self._workers.counts.inherit(spare.tally)
                    return None
            rung = spare.waker.sleep(deadline)
