"""Times the sides of a comparison, in turns, and works out the ratios.

In each round every side takes one turn, on the same worker threads, and the order rotates. A ratio
is taken within each round, so that a machine whose speed drifts treats both sides alike.

A turn has two passes. The first counts operations, and gives the rate. The second times them one by
one, and gives the percentiles, which therefore include a call and a reading of the clock. Nothing
is subtracted from any side, and the collector stays on.
"""

import math
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter_ns as clock
from types import FunctionType

PERCENTILES = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999, "max": 1}
BATCHES_PER_TURN = 40


@dataclass(frozen=True)
class Plan:
    threads: Sequence[int] = (2,)
    rounds: int = 9
    pace: float = 1  # multiplies the length of every turn
    url: str | None = None  # of PostgreSQL


@dataclass
class Side:
    """One contestant. Only the main thread writes to it."""

    name: str
    work: Callable | None  # work(n) does n operations. If None, `sample` gives the rate as well
    threads: int = 1
    sample: Callable | None = None  # sample(n) does n, and lists their times; default: of work(1)
    batch: int | None = None  # a fixed n, where it is part of the workload; then no percentiles
    rounds: list[dict] = field(default_factory=list)  # "ns" per operation, and the percentiles

    def figures(self, key):
        return [each[key] for each in self.rounds]


def holding(function, **names):
    """Copy `function` into a module of its own, where `names` are globals, as an app's pool is.

    The code is copied too, so that the interpreter specializes it for one side alone.
    """
    return FunctionType(function.__code__.replace(), function.__globals__ | names)


def best(sides, key="ns"):
    return min(sides, key=lambda side: statistics.median(side.figures(key)))


def spread(values):
    """The median, between the first and third quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {"low": low, "median": median, "high": high}


@cache
def crew(threads):
    return ThreadPoolExecutor(threads, "benchmark")


def together(threads, task):
    """Call `task` on that many worker threads at once: always the same ones."""
    barrier = threading.Barrier(threads)

    def start():
        barrier.wait()
        return task()

    return [future.result() for future in [crew(threads).submit(start) for _ in range(threads)]]


def _pass(work, threads, batch, seconds):
    """Repeat `work(batch)`. Returns the wall time for each operation, and the times it listed."""
    deadlines = {}  # set by the first thread to start, in one atomic call

    def repeat_work():
        count, times, start = 0, [], clock()
        deadline = deadlines.setdefault("all", start + seconds * 1e9)
        while True:
            if isinstance(listed := work(batch), list):
                times += listed
            count += batch
            if (end := clock()) >= deadline:
                return start, end, count, times

    starts, ends, counts, times = zip(*together(threads, repeat_work), strict=True)
    return (max(ends) - min(starts)) / sum(counts), [time for each in times for time in each]


def one_by_one(work):
    def sample(count):
        times = []
        for _ in range(count):
            start = clock()
            work(1)
            times.append(clock() - start)
        return times

    return sample


def _warm_up(side, seconds):
    """Open the side's connections and warm its code. Returns the size of its batches."""
    work, batch = side.work or side.sample, side.batch or 1
    together(side.threads, lambda: work(1))
    for _ in range(3):
        ns, _ = _pass(work, side.threads, batch, seconds / 4)
        batch = side.batch or math.ceil(seconds * 1e9 / BATCHES_PER_TURN / (ns * side.threads))
    return batch


def _turn(side, batch, seconds):
    ns, times = _pass(side.work or side.sample, side.threads, batch, seconds)
    if side.work and not side.batch:
        _, times = _pass(side.sample or one_by_one(side.work), side.threads, batch, seconds / 4)
    times.sort()
    return {"ns": ns, "samples": len(times)} | {
        name: times[math.ceil(share * len(times)) - 1]
        for name, share in PERCENTILES.items()
        if times
    }


class Sheet:
    """What one row has measured."""

    def __init__(self, plan):
        self.plan = plan
        self.sides = []
        self.checks = []

    def race(self, sides, seconds=0.05):
        """Run the rounds, giving each side `seconds` in each."""
        seconds *= self.plan.pace
        turns = [(side, _warm_up(side, seconds)) for side in sides]
        for _ in range(self.plan.rounds):
            for side, batch in turns:
                side.rounds.append(_turn(side, batch, seconds))
            turns.append(turns.pop(0))
        for side in sides:
            figures = {key: spread(side.figures(key)) for key in side.rounds[0]}
            self.sides.append({"name": side.name, "threads": side.threads} | figures)

    def ratio(self, what, above, below, key="ns", *, against=None, **target):
        """Record one side's time over another's. `against` is the peer, if it had to be picked."""
        ratios = [a / b for a, b in zip(above.figures(key), below.figures(key), strict=True)]
        self.check(what, ratios, "x", against=against and against.name, **target)

    def check(self, what, values, unit, *, at_least=None, at_most=None, against=None):
        """Record a figure beside its target, if it has one."""
        if sys._is_gil_enabled():
            raise RuntimeError("the GIL is on: an import has enabled it")
        figure, target, met = spread(values), None, None
        if at_least is not None:
            target, met = f">= {at_least:g}", figure["median"] >= at_least
        if at_most is not None:
            target, met = f"<= {at_most:g}", figure["median"] <= at_most
        self.checks.append(
            {"what": what, "against": against, "unit": unit, "target": target, "met": met} | figure
        )


def on_two(threads, target):
    """Targets are set for two threads. Other counts are reported without one."""
    return target if threads == 2 else None
