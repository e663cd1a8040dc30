"""The process that runs one engine's cases. Each line of its output is a JSON event.

A case is one workload on one kind of pool.
"""

import faulthandler
import json
import math
import resource
import sys
import sysconfig
import time
from collections import Counter
from typing import NamedTuple

import shardpool

from ..workloads import WORKLOADS, scaling
from . import soak, watchdog
from .modes import Async, Sync
from .run import STALL, Run, require

MODES = {"Pool": Sync, "AsyncPool": Async}
SHAPE_SECONDS = 0.5
MAX_SHAPES = 8


class Case(NamedTuple):
    workload: str
    pool: str
    seed: int
    threads: int
    duration: float


def check_interpreter(engine):
    """Call this after all imports, since any of them could turn the GIL on."""
    shardpool.Reservoir(1)  # the atomics engine imports its package here
    require(shardpool.engine == engine, f"asked for {engine}, but the engine is {shardpool.engine}")
    require(sysconfig.get_config_var("Py_GIL_DISABLED"), "this Python is not free-threaded")
    require(not sys._is_gil_enabled(), "the GIL is on")


def run_case(case, engine):
    """Split the case's time between several seeded shapes of pool, and give what happened."""
    began, tally = time.monotonic(), Counter()
    shapes = min(math.ceil(case.duration / SHAPE_SECONDS), MAX_SHAPES)
    for shape in range(shapes):
        seed = f"{case.seed} {case.workload} {case.pool} {shape}"
        run = Run(seed, case.threads, case.duration / shapes)
        with watchdog.deadline(run.duration + 3 * STALL, run), watchdog.overhearing(run):
            run.attempt(WORKLOADS[case.workload], run, MODES[case.pool])
            run.attempt(check_interpreter, engine)
        tally += run.tally
        if run.failures:
            break
    return {"failures": run.failures, "tally": tally, "seconds": time.monotonic() - began}


def _send(**event):
    print(json.dumps(event), flush=True)


def _say(line):
    _send(line=line)


def main(engine, mode, plan):
    def report(case):
        _send(begins=case)
        result = run_case(case, engine)
        _send(**result)
        return result

    faulthandler.enable()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))  # three for each loop
    check_interpreter(engine)
    _say(f"engine {engine}, GIL off")
    todo = [Case(*case) for case in plan.get("cases", ())]
    if mode == "scaling":
        _send(failures=scaling.measure(_say))
    elif mode == "soak":
        _send(failures=soak.rotate(todo, plan["seconds"], report, _say))
    else:
        for case in todo:
            if report(case)["failures"]:
                break


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
