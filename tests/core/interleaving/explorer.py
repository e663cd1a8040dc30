"""Runs a scenario under every schedule that has at most so many preemptions."""

import gc
import os
from random import Random

from .scheduler import Scheduler
from .standins import Stand

COLLECT_EVERY = 200
SCOUTS = 30
DEEPER = int(os.environ.get("INTERLEAVING_DEEPER") or 0)  # preemptions to add to every bound


def explore(scenario, bound, races):
    """Give the number of schedules, or raise the first failure, trying fewer preemptions first.

    `scenario(scheduler)` builds a fresh world and spawns its threads.
    """
    gc.disable()  # a finalizer of one run must not strike in another
    try:
        for allowed in range(bound):
            _exhaust(scenario, allowed, races)
        try:
            _scout(scenario, races)
        except AssertionError:
            _exhaust(scenario, bound, races)  # which may fail with a shorter schedule
            raise
        return _exhaust(scenario, bound, races)
    finally:
        gc.enable()


def _scout(scenario, races):
    """Find most races with a few seeded random runs, so that the last pass is seldom repeated."""
    dice = Random(0)
    for _ in range(SCOUTS):
        _run(scenario, Scheduler([], dice), races)
        races.adopt()


def _exhaust(scenario, bound, races):
    """A new race adds steps to the schedules, so the search is repeated until it finds none."""
    while True:
        races.adopt()
        count = _search(scenario, bound, races)
        if not races.adopt():
            return count


def _search(scenario, bound, races):
    """One depth-first pass."""
    plan, count = [], 0
    while plan is not None:
        plan = _next_plan(_run(scenario, Scheduler(plan), races), bound)
        count += 1
        if count % COLLECT_EVERY == 0:
            gc.collect(0)
    return count


def _run(scenario, scheduler, races):
    Stand.begin(scheduler)
    races.begin(scheduler)
    scenario(scheduler)
    try:
        scheduler.run()
    except BaseException as error:
        heading = f"The schedule, with {_preemptions(scheduler.choices)} preemption(s):"
        error.add_note("\n  ".join([heading, *scheduler.switches]))
        raise
    return scheduler.choices


def _preemptions(choices):
    return sum(choice.preempts for choice in choices)


def _next_plan(choices, bound):
    """Change the last choice that has another option within the bound."""
    spent = _preemptions(choices)
    while choices:
        last = choices.pop()
        spent -= last.preempts
        other = last._replace(taken=last.taken + 1)
        if other.taken < other.among and spent + other.preempts <= bound:
            return [*choices, other]
    return None
