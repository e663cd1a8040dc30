"""A budget's promises, with real processes, by the server's own count.

A busy machine can make any one attempt late, so where a time is promised, attempts go on until one
keeps it.
"""

import json
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardpool._budget.survey import ask_pools, survey
from shardpool._ops.cli import main
from shardpool._ops.status import status
from tests.support.threads import eventually

pytestmark = pytest.mark.long
each_kind = pytest.mark.parametrize("kind", ["threads", "tasks"])


def served(*workers):
    """Wait until each has made a checkout."""
    for worker in workers:
        worker.waits()
    for worker in workers:
        eventually(lambda worker=worker: worker.waits()[0])


def takes(worker, count):
    seconds = worker.hold(count)
    worker.release()
    return seconds


@each_kind
def test_one_busy_process_takes_over_what_the_others_hold_idle(fleet_of, kind):
    fleet = fleet_of(6)
    *idle, busy = fleet.start(), fleet.start("tasks"), fleet.start(kind)

    def attempt():
        for worker in idle:
            worker.hold(3)
        for worker in idle:
            worker.release()
        return takes(busy, 6) < 0.5

    eventually(attempt)
    assert fleet.shares(busy) == [6]


@each_kind
def test_a_newcomer_is_served_while_the_others_are_saturated(fleet_of, kind):
    fleet = fleet_of(4)
    *busy, newcomer = fleet.start(), fleet.start("tasks"), fleet.start(kind)
    for worker in busy:
        worker.load(8)

    def attempt():
        eventually(lambda: fleet.shares(*busy) == [2, 2])
        return takes(newcomer, 1) < 0.5

    eventually(attempt)


def test_a_newcomer_does_not_wait_for_the_richest_if_its_leases_are_long(fleet_of):
    fleet = fleet_of(5)
    rich, busy, newcomer = (fleet.start() for _ in range(3))
    rich.hold(3)
    busy.load(4)
    eventually(lambda: fleet.shares(busy) == [2])
    eventually(lambda: takes(newcomer, 1) < 0.5)


def test_a_newcomer_gets_the_next_to_come_back_from_slow_queries(fleet_of):
    fleet = fleet_of(2)
    slow, newcomer = fleet.start(), fleet.start()
    slow.load(6, 0.6)
    eventually(lambda: fleet.shares(slow) == [2])
    eventually(lambda: takes(newcomer, 1) < 1)


def test_busy_processes_settle_on_even_shares_and_then_stop_dialling(fleet_of):
    fleet = fleet_of(9)
    workers = [fleet.start(kind) for kind in ("threads", "tasks", "threads")]
    for worker in workers:
        worker.load(9)
        served(worker)
    eventually(lambda: fleet.shares(*workers) == [3, 3, 3])

    served(*workers)
    dials, checkouts = fleet.server.dials, 0
    while checkouts < 3000:
        checkouts += sum(worker.waits()[0] for worker in workers)
        time.sleep(0.05)
    assert fleet.server.dials - dials < 0.01 * checkouts


def test_one_that_needs_little_leaves_the_rest_to_the_others(fleet_of):
    fleet = fleet_of(8)
    modest, greedy = fleet.start(), fleet.start()
    greedy.load(12)
    modest.load(1)
    eventually(lambda: fleet.shares(modest, greedy) == [1, 7])


def test_more_processes_than_places_take_turns(fleet_of):
    fleet = fleet_of(2)
    workers = [fleet.start()]
    workers += [workers[0].fork() for _ in range(7)]
    for worker in workers:
        worker.load(2)

    def attempt():
        served(*workers)
        for worker in workers:
            worker.waits()
        dials = fleet.server.dials
        eventually(lambda: fleet.server.dials >= dials + 2 * len(workers))
        return all(count and longest < 2 for count, longest in (w.waits() for w in workers))

    eventually(attempt)


def test_nothing_runs_while_nobody_waits_however_many_hits_there_are(fleet_of):
    fleet = fleet_of(2)
    first, second = fleet.start(), fleet.start()
    takes(first, 2)
    takes(second, 1)
    second.load(1, 0)

    def attempt():
        before, checkouts = [first.wake_ups(), second.wake_ups()], second.waits()
        time.sleep(0.3)
        checkouts, _ = second.waits()
        return checkouts and before == [first.wake_ups(), second.wake_ups()]

    eventually(attempt)


@each_kind
def test_a_killed_processs_places_are_soon_in_use_elsewhere(fleet_of, kind):
    fleet = fleet_of(3)
    heir = fleet.start(kind)

    def attempt():
        victim = fleet.start(kind)
        victim.hold(3)
        victim.kill()
        return takes(heir, 3) < 1

    eventually(attempt)


@pytest.mark.parametrize("stopped_while", ["holding", "waiting"])
def test_a_stopped_process_keeps_only_its_own_places(fleet_of, stopped_while):
    fleet = fleet_of(4)
    stopped, other = fleet.start(), fleet.start()
    other.hold(3)
    if stopped_while == "holding":
        takes(stopped, 1)
    else:
        stopped.load(8)
        eventually(lambda: (now := stopped.metrics())["acquires"] and now["waiting"])
    stopped.send_signal(signal.SIGSTOP)
    other.release()

    newcomer = fleet.start()
    assert isinstance(newcomer.hold(3), float)
    assert "budget=Budget(4, path=" in newcomer.hold(1, 0.3)
    stopped.send_signal(signal.SIGCONT)
    stopped.rest()
    assert isinstance(newcomer.hold(1), float)


@pytest.mark.parametrize("how", ["python", "libc"])
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_child_shares_the_limit_and_starts_with_no_places(fleet_of, how, made):
    fleet = fleet_of(3)
    parent = fleet.start()
    if made == "before":
        parent.hold(2)
    child = parent.fork(how)
    if made == "after":
        parent.hold(2)

    assert isinstance(child.hold(1), float)
    assert "budget" in child.hold(1, 0.2)
    assert fleet.shares(parent, child) == [2, 1]

    parent.kill()  # and the child keeps neither its locks nor its sessions alive
    assert isinstance(child.hold(2), float)


def test_the_lowest_limit_applies_while_its_process_runs(fleet_of):
    fleet = fleet_of(6)
    old, new = fleet.start(), fleet.start(limit=2)
    old.load(8)
    eventually(lambda: fleet.shares(old) == [6])
    new.load(8)
    eventually(lambda: fleet.shares(old, new) == [1, 1])
    new.kill()
    eventually(lambda: fleet.shares(old) == [6])


def test_status_shows_who_holds_and_who_waits(fleet_of, capsys):
    def shown(*options):
        main(["status", fleet.path, *options])
        return capsys.readouterr().out

    fleet = fleet_of(3)
    holder, waiter, dead = (fleet.start() for _ in range(3))
    takes(dead, 1)
    holder.hold(3)
    dead.kill()
    waiter.load(2)
    expected = [
        {"pid": holder.pid, "limit": 3, "held": 3, "waiting": 0, "idle": 0, "leased": 3},
        {"pid": waiter.pid, "limit": 3, "held": 0, "waiting": 2, "idle": 0, "leased": 0},
    ]
    expected.sort(key=lambda process: process["pid"])
    eventually(lambda: json.loads(shown("--json"))["processes"] == expected)
    eventually(lambda: shown().startswith(f"{fleet.path}: 3 of 3 held, 2 waiting\n"))
    holder.kill()
    waiter.kill()
    assert shown() == f"{fleet.path}: no process is using it\n"


def test_status_names_holders_only_if_asked_and_shows_who_does_not_answer(fleet_of, monkeypatch):
    fleet = fleet_of(3)
    (worker := fleet.start()).hold(3)
    worker.release()
    worker.hold(2)
    [process] = (plain := status(fleet.path)).processes
    assert (process.idle, process.leased, plain.holders) == (1, 2, {})

    found = status(fleet.path, holders=True)
    older, newer = found.holders[worker.pid]
    assert older.seconds >= newer.seconds
    assert f"process {worker.pid}:\n  pool {older.pool!r}: thread {older.thread!r}" in str(found)
    found.holders[worker.pid] = [replace(older, where="\x1b[2J\n")]
    assert r"now in \x1b[2J\n" in str(found)

    monkeypatch.setattr("shardpool._runtime.peers.PATIENCE", 0.05)
    worker.send_signal(signal.SIGSTOP)
    eventually(lambda: str(status(fleet.path)).split()[-5:] == ["3", "?", "?", "0", "3"])


def test_status_watches_until_it_is_interrupted(fleet_of, monkeypatch, capsys):
    def sleep(_):
        worker.hold(1)
        if status(fleet.path).processes[0].leased == 3:
            raise KeyboardInterrupt

    fleet = fleet_of(3)
    (worker := fleet.start()).hold(1)
    monkeypatch.setattr("shardpool._ops.cli.time", SimpleNamespace(sleep=sleep))
    main(["status", fleet.path, "--watch", "--holders", "--json"])
    readings = map(json.loads, capsys.readouterr().out.splitlines())
    assert [len(each["holders"][str(worker.pid)]) for each in readings] == [1, 2]


def test_a_floor_is_kept_from_a_process_that_leaks(fleet_of):
    fleet = fleet_of(3)
    healthy, leaker = fleet.start(), fleet.start()
    healthy.keep(1)
    leaker.hold(2)
    leaker.load(1)
    eventually(lambda: leaker.metrics()["waiting"])
    for _ in range(3):
        healthy.discard()
    assert leaker.waits()[0] == 0


def test_of_many_that_wait_only_one_reads_all_the_records(fleet_of):
    fleet = fleet_of(1)
    holder, first = fleet.start(), fleet.start()
    waiters = [first, *(first.fork() for _ in range(9))]
    holder.hold(1)
    for worker in waiters:
        worker.load(1)
    eventually(lambda: sum(each.waiting for each in survey(fleet.path)) == len(waiters))

    def attempt():
        before = [worker.readings() for worker in fleet.workers]
        time.sleep(0.3)
        return (
            sum(w.readings() > count for w, count in zip(fleet.workers, before, strict=True)) == 1
        )

    eventually(attempt)
    holder.kill()
    served(*waiters)


def test_each_process_says_what_its_pools_hold(fleet_of):
    fleet = fleet_of(3)
    (worker := fleet.start()).hold(2)
    [pool] = ask_pools(fleet.path, holders=True)[worker.pid]
    assert len(pool["holders"]) == 2
