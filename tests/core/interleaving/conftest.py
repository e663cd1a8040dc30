"""These run apart from the other tests: `SHARDPOOL_ENGINE=atomics pytest --suite=interleaving`.

`INTERLEAVING_DEEPER=1` allows every test one more preemption, and so on.
"""

import os

import pytest

import shardpool

from . import explorer, standins
from .races import Races


@pytest.fixture
def one_core():
    """Only one thread runs at a time, and passing the turn to another core is slow."""
    cores = sorted(os.sched_getaffinity(0))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    os.sched_setaffinity(0, [cores[worker % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def explore(monkeypatch, record_property, one_core):
    """`explore(scenario, preemptions=n)` runs every such schedule."""
    if shardpool.engine != "atomics":
        pytest.fail("only Python code can be interleaved: set SHARDPOOL_ENGINE=atomics")
    races = Races(monkeypatch)
    races.watch(standins.library_modules())
    standins.install(monkeypatch)

    def explore(scenario, *, preemptions):
        bound = preemptions + explorer.DEEPER
        count = explorer.explore(scenario, bound, races)
        assert count > 1, "the scenario has nothing to interleave"
        record_property("schedules", (bound, count))

    return explore


def pytest_terminal_summary(terminalreporter):
    rows = [
        (*value, report.nodeid.rpartition("/")[2])
        for report in terminalreporter.getreports("passed")
        for name, value in report.user_properties
        if name == "schedules"
    ]
    if rows:
        terminalreporter.section("preemptions, schedules")
        for bound, count, test in rows:
            terminalreporter.line(f"{bound:2} {count:9,}  {test}")
        terminalreporter.line(f"{sum(count for _, count, _ in rows):12,}  in all")
