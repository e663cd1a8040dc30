"""Kill, stop and fork the busy workers of one budget, and judge by their server's count."""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter

from tests.support.fleet import Fleet

LIMIT = 6
FEWEST, MOST = 3, 10  # workers


def shake(fleet, events, pick):
    stopped, tally = [], Counter()

    def set_to_work(worker):
        worker.load(pick.choice((1, 2, 8)), pick.choice((0.001, 0.01)))

    while tally.total() < events:
        running = [worker for worker in fleet.workers if worker not in stopped]
        if len(running) < FEWEST:
            set_to_work(fleet.start(pick.choice(("threads", "tasks"))))
            continue
        event = pick.choice(("kill", "stop", "fork"))
        if event == "kill":
            (victim := pick.choice(fleet.workers)).kill()
            stopped = [worker for worker in stopped if worker is not victim]
        elif event == "stop":
            stopped.append(victim := pick.choice(running))
            victim.send_signal(signal.SIGSTOP)
            if len(stopped) > 2:
                stopped.pop(0).send_signal(signal.SIGCONT)
        elif len(fleet.workers) < MOST:
            set_to_work(pick.choice(running).fork())
        else:
            continue
        tally[event] += 1
        time.sleep(pick.uniform(0, 0.1))
    for worker in stopped:
        worker.send_signal(signal.SIGCONT)
    return tally


def main():
    parser = argparse.ArgumentParser(prog="python -m stress.budget", description=__doc__)
    parser.add_argument("--events", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"budget of {LIMIT}, seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Fleet(f"{folder}/db", LIMIT) as fleet:
        tally = shake(fleet, options.events, random.Random(options.seed))
        for worker in fleet.workers:
            worker.rest()
        took, server = fleet.start().hold(LIMIT), fleet.server
    print(*(f"{count} {event}s," for event, count in sorted(tally.items())), end=" ")
    print(f"{server.dials:,} dials, and a peak of {server.peak} sessions")
    if server.peak > LIMIT:
        sys.exit("FAILED: the server's count passed the limit")
    if isinstance(took, str):
        sys.exit(f"FAILED: places have been lost: {took}")
    print(f"one process then took all {LIMIT} in {took:.2f} s")


main()
