"""One run of a workload: its seed, its clock, its threads, and what went wrong."""

import random
import threading
import time
import traceback
from collections import Counter

STALL = 20.0
"""Seconds after which something that should happen at once is taken never to happen."""


class Violation(AssertionError):
    """The pool broke its contract."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Run:
    """The seed fixes the options, the faults and each caller's choices, but not the schedule."""

    def __init__(self, seed, threads=8, duration=0.0, stall=STALL):
        self.random = random.Random(seed)  # used only by the thread that runs the workload
        self.threads = threads
        self.duration = duration
        self.stall = stall
        self.failures = []  # anyone appends
        self._barriers = []  # anyone appends
        self._lock = threading.Lock()
        self.tally = Counter()  # guarded by `_lock`
        self.start_clock()

    def start_clock(self):
        self._ends = time.monotonic() + self.duration  # written while no caller runs

    def going(self):
        return not self.failures and time.monotonic() < self._ends

    def laps(self):
        """Iterate until the time is up or something has failed, and at least once."""
        yield
        while self.going():
            yield

    def new_random(self):
        return random.Random(self.random.random())

    def count(self, event, times=1):
        with self._lock:
            self.tally[event] += times

    def fail(self, message):
        """Record a failure and stop the callers. Raising would not do: a pool may swallow that."""
        self.failures.append(message)
        for barrier in self._barriers.copy():
            barrier.abort()

    def blame(self, error):
        if isinstance(error, Violation):
            self.fail(str(error))
        elif not (self.failures and isinstance(error, threading.BrokenBarrierError)):
            self.fail("".join(traceback.format_exception(error)).rstrip())

    def attempt(self, function, *args):
        """Call `function`, and count whatever it raises as a failure."""
        try:
            function(*args)
        except BaseException as error:
            self.blame(error)

    def spawn(self, function, *args):
        thread = threading.Thread(target=self.attempt, args=(function, *args), daemon=True)
        thread.start()
        return thread

    def barrier(self, parties, action=None):
        """A barrier that breaks when the run fails, so that a failure does not become a hang."""
        barrier = threading.Barrier(parties, action)
        self._barriers.append(barrier)
        if self.failures:
            barrier.abort()
        return barrier

    def settle(self, complaint):
        """Wait until `complaint()` has nothing to say. What it still says at the end is raised."""
        deadline = time.monotonic() + self.stall
        while (message := complaint()) and not self.failures:
            require(time.monotonic() < deadline, message)
            time.sleep(0.002)
