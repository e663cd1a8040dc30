"""Runs real threads one at a time, and changes between them only where a plan says.

A run has stages. The next begins when no thread can go on, and only `RACE` offers choices.
"""

import _thread
import sys
from enum import IntEnum
from math import inf
from pathlib import Path
from typing import NamedTuple

MAX_STEPS = 5_000
"""A run that takes more has a thread spinning."""

HORIZON = 60.0
"""A longer wait never times out, so that its timeout cannot hide a lost wake-up."""

STRAY_ODDS = 0.25
"""How often a run with dice makes a choice at random."""

WATCHDOG = 60.0
"""Real seconds after which a run must be blocked on something that has no stand-in."""


class Stage(IntEnum):
    SETUP = 0
    RACE = 1
    JUDGE = 2
    EXIT = 3


class Choice(NamedTuple):
    taken: int  # 0 is to go on with the same thread, if it can
    among: int
    free: (
        int  # the options from this one on stop a thread that could go on, or fire a timeout early
    )

    @property
    def preempts(self):
        return self.taken >= self.free


class Task:
    """A thread under the scheduler."""

    def __init__(self, name, body, clock):
        self.name = name
        self.body = body
        self.clock = {**clock, self: 1}  # a vector clock: how much of each task it has heard of
        self.ident = None
        self.ready = None  # tells whether it can go on; None if it always can
        self.alarm = inf  # when it may go on regardless
        self.awaits_stage = False
        self.baton = _thread.allocate_lock()
        self.baton.acquire()

    def signal(self, clock):
        """Leave what this task has done so far in `clock`, for others to `observe`."""
        _merge(clock, self.clock)
        self.clock[self] += 1

    def observe(self, clock):
        _merge(self.clock, clock)


def _merge(clock, other):
    for task, time in other.items():
        if clock.get(task, 0) < time:
            clock[task] = time


class Scheduler:
    """One run. Only the `current` thread runs, so only it touches any field.

    After a failure the threads stay where they are for good: unwinding them would run more of the
    code that has just gone wrong.
    """

    def __init__(self, plan, dice=None):
        self.current = None
        self.racer = None  # `current`, but only during the race
        self.now = 0.0  # moves only when a wait times out
        self.stage = Stage.SETUP
        self.freezes = False  # if set, the first thread to be preempted sits out the race
        self.frozen = None
        self.choices = []
        self.switches = []  # for the report
        self._plan = plan  # the first choices; the rest are 0, or up to the dice
        self._dice = dice
        self._tasks = []
        self._steps = 0
        self._failure = None
        self._over = _thread.allocate_lock()

    def spawn(self, name, body):
        clock = {}
        if self.current is not None:
            self.current.signal(clock)
        self._tasks.append(Task(name, body, clock))

    def run(self):
        """Run every thread to its end, and raise the first thing that goes wrong."""
        self._over.acquire()
        self._resume(self._pick(None))
        if not self._over.acquire(timeout=WATCHDOG):
            raise AssertionError(f"{self.current.name} is blocked outside the scheduler")
        if self._failure is not None:
            raise self._failure

    def step(self, ready=None, timeout=inf):
        """Let any other thread go first. Returns once `ready()`, or the timeout has been chosen."""
        me = self.current
        assert me.ident == _thread.get_ident(), "a thread runs outside the scheduler"
        me.ready, me.alarm = ready, self.now + timeout if timeout <= HORIZON else inf
        self._steps += 1
        if self._steps > MAX_STEPS:
            self._fail(AssertionError(f"{me.name} spins at {_position()}"))
            me.baton.acquire()
        chosen = self._pick(me)
        if self.racer and chosen is not me and not me.awaits_stage:
            self.switches.append(f"{me.name} stops at {_position()}")
        if chosen is not me or me.awaits_stage:
            self._resume(chosen)
            me.baton.acquire()

    def until(self, stage):
        me = self.current
        me.awaits_stage = True
        self.step(lambda: self.stage >= stage)
        me.awaits_stage = False

    def _pick(self, me):
        """The task to run next, or None if the run is over."""
        while True:
            able = [task for task in self._tasks if task.ready is None or task.ready()]
            sleepers = [task for task in self._tasks if task.alarm < inf and task not in able]
            if able or (sleepers and self.stage is not Stage.SETUP):
                break
            if not self._next_stage():
                return None
        if running := me in able and not me.awaits_stage:
            able.remove(me)
            able.insert(0, me)
        options = able + sleepers
        chosen = options[self._choose(len(options), 1 if running else len(able or sleepers))]
        if chosen in sleepers:
            self.now = max(self.now, chosen.alarm)
        if self.freezes and running and chosen is not me and self.frozen is None:
            self.frozen, ready = me, me.ready or (lambda: True)
            me.ready = lambda: self.stage > Stage.RACE and ready()
        return chosen

    def _choose(self, among, free):
        if among == 1 or self.stage is not Stage.RACE:
            return 0
        position = len(self.choices)
        if position < len(self._plan):
            choice = self._plan[position]
        else:
            strays = self._dice and self._dice.random() < STRAY_ODDS
            choice = Choice(self._dice.randrange(among) if strays else 0, among, free)
        if (choice.among, choice.free) != (among, free):
            raise RuntimeError("the same choices gave a different run: something has no stand-in")
        self.choices.append(choice)
        return choice.taken

    def _next_stage(self):
        stuck = [t.name for t in self._tasks if not t.awaits_stage and t is not self.frozen]
        if stuck and self.stage is not Stage.SETUP:
            self._fail(AssertionError(f"waiting for ever: {', '.join(stuck)}"))
            return False
        if not self._tasks:
            self.current = self.racer = None
            self._over.release()
            return False
        self.stage, self.racer = Stage(self.stage + 1), None
        return True

    def _resume(self, task):
        if task is None:
            return
        self.current = task
        self.racer = task if self.stage is Stage.RACE else None
        if self.racer:
            self.switches.append(f"{task.name} runs")
        if task.ident is None:
            _thread.start_new_thread(self._main, (task,))
        else:
            task.baton.release()

    def _main(self, task):
        task.ident = _thread.get_ident()
        try:
            task.body()
            self._tasks.remove(task)
            self._resume(self._pick(None))
        except BaseException as error:
            self._fail(error)
            task.baton.acquire()

    def _fail(self, error):
        self.current, self.racer, self._failure = None, None, error
        self._over.release()


def _position():
    """The innermost line of the library that the calling thread is on."""
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("shardpool."):
        frame = frame.f_back
    if frame is None:
        return "a line of the test"
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} ({frame.f_code.co_name})"
