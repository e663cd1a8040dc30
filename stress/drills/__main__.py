"""Run the drills, and print a table."""

import argparse
import logging
from functools import partial

from . import postgres, redis_
from .events import EVENTS
from .load import Load, fill

BACKENDS = {"PostgreSQL": postgres, "Redis": redis_}
LONG = "outage", "partition"  # they outlast the default `retry_for`
COLUMNS = "event", "pool", "failed", "in flight", "longest wait", "dials a second", "recovery"


def drill(backend, open_pool, event):
    with backend.Stage() as stage, open_pool(stage) as (borrow, serve):
        fill(borrow)
        return Load(serve).through(partial(event, stage), stage.relay)


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="nox -s drills --", description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, action="append")
    parser.add_argument("--event", choices=EVENTS, action="append")
    arguments = parser.parse_args()
    logging.disable()  # every pool has much to say
    for title in arguments.backend or BACKENDS:
        backend = BACKENDS[title]
        print(f"\n{title}\n")
        show(*COLUMNS)
        show(*["---"] * len(COLUMNS))
        for name in arguments.event or EVENTS:
            patient = {"shardpool, `retry_for=None`": backend.PATIENT} if name in LONG else {}
            for pool, open_pool in (backend.POOLS | patient).items():
                result = drill(backend, open_pool, EVENTS[name])
                show(
                    name,
                    pool,
                    f"{result.failed} of {result.requests}",
                    str(result.in_flight),
                    f"{result.longest_wait:.2f} s",
                    f"{result.dials_a_second:.1f}",
                    f"{result.recovery:.2f} s",
                )


main()
