"""Put the busy workers of one budget through bad deploys, and judge by their server's count.

Workers are killed, stopped and forked throughout, and the budget's folder is removed. At first some
are of the first release; then the link in the path is switched; and last a crowd waits at once.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from shardpool._budget.survey import survey
from tests.support.fleet import Fleet, switch

LIMIT = 6
FEWEST, MOST = 3, 10  # workers
EVENTS = ("kill", "stop", "fork") * 2 + ("removal",)


def check(fleet, when):
    if fleet.server.peak > LIMIT:
        living, now = [worker.pid for worker in fleet.workers], fleet.server.held()
        sessions = f"by pid, {fleet.server.at_peak} then and {now} now, with {living} alive"
        sys.exit(f"FAILED: the server's count passed the limit {when}: {sessions}")


def shake(fleet, link, events, pick, *, with_old):
    """The first release would follow a switched link to a second budget, so none starts after."""
    stopped, tally = [], Counter()

    def set_to_work(worker):
        worker.load(pick.choice((1, 2, 8)), pick.choice((0.001, 0.01)))

    def start(*, old):
        set_to_work(fleet.start(pick.choice(("threads", "tasks")), old=old))

    first = ["old worker" if with_old else "link", "removal"]  # so that every run has them
    while tally.total() < events:
        running = [worker for worker in fleet.workers if worker not in stopped]
        if len(running) < FEWEST:
            start(old=with_old and pick.random() < 0.5)
            continue
        event = first.pop(0) if first else pick.choice(EVENTS + ("link",) * (not with_old))
        if event == "kill":
            (victim := pick.choice(fleet.workers)).kill()
            stopped = [worker for worker in stopped if worker is not victim]
        elif event == "stop":
            stopped.append(victim := pick.choice(running))
            victim.send_signal(signal.SIGSTOP)
            if len(stopped) > 2:
                stopped.pop(0).send_signal(signal.SIGCONT)
        elif event == "removal":
            shutil.rmtree(link / "run", ignore_errors=True)
        elif event == "link":
            switch(link, f"release-{tally[event] + 1}")
            start(old=False)
        elif event == "old worker":
            start(old=True)
        elif len(fleet.workers) < MOST:
            set_to_work(pick.choice(running).fork())
        else:
            continue
        tally[event] += 1
        check(fleet, f"after a {event}")
        time.sleep(pick.uniform(0, 0.1))
    for worker in stopped:
        worker.send_signal(signal.SIGCONT)
    return tally


def take_all(fleet):
    """Show that no place has been lost, and end the workers that were there."""
    workers = fleet.workers.copy()
    for worker in workers:
        worker.rest()
    if isinstance(took := (holder := fleet.start()).hold(LIMIT), str):
        sys.exit(f"FAILED: places have been lost: {took}")
    check(fleet, "as one process took all")
    print(f"one process then took all {LIMIT} in {took:.2f} s", flush=True)
    for worker in workers:
        worker.kill()
    return holder


def crowd(fleet, holder, size):
    """Gives the seconds in which each of that many waiting processes had a turn."""

    def until_each_has(what, those_that_have):
        left, began = set(workers), time.monotonic()
        while left := left - those_that_have(left):
            if time.monotonic() > began + 30:
                sys.exit(f"FAILED: {len(left)} of {size} processes never {what}")
            time.sleep(0.2)
        return time.monotonic() - began

    def waiting(among):
        pids = {record.pid for record in survey(fleet.path) if record.waiting}
        return {worker for worker in among if worker.pid in pids}

    workers = [holder.fork() for _ in range(size)]
    for worker in workers:
        worker.load(1)
    until_each_has("waited", waiting)
    holder.release()
    return until_each_has("had a turn", lambda among: {each for each in among if each.waits()[0]})


def main():
    parser = argparse.ArgumentParser(prog="python -m stress.budget", description=__doc__)
    parser.add_argument("--events", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--crowd", type=int, help="default: a fifth of the events")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    pick, size = random.Random(options.seed), options.crowd or options.events // 5
    print(f"budget of {LIMIT}, seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Fleet(f"{folder}/current/run/db", LIMIT) as fleet:
        switch(link := Path(folder, "current"), "release-0")
        for with_old in True, False:
            tally = shake(fleet, link, options.events // 2, pick, with_old=with_old)
            print(", ".join(f"{event}: {count}" for event, count in sorted(tally.items())))
            switch(link, f"release-after-{'old' if with_old else 'new'}")
            holder = take_all(fleet)
            if with_old:
                holder.release()
        took, server = crowd(fleet, holder, size), fleet.server
        print(f"{size} waiting processes were all served in {took:.1f} s")
        check(fleet, "in the crowd")
    print(f"{server.dials:,} dials, and a peak of {server.peak} sessions")
