"""A case is one workload on one kind of pool. This runs one, in the current process."""

import math
import sys
import sysconfig
import time
from collections import Counter
from typing import NamedTuple

import shardpool

from . import watchdog
from .sides import Async, Sync
from .trial import STALL, Trial, require
from .workloads import WORKLOADS

SIDES = {"Pool": Sync, "AsyncPool": Async}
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


def run(case, engine):
    """Split the case's time between several seeded shapes of pool, and give what happened."""
    began, tally = time.monotonic(), Counter()
    shapes = min(math.ceil(case.duration / SHAPE_SECONDS), MAX_SHAPES)
    for shape in range(shapes):
        seed = f"{case.seed} {case.workload} {case.pool} {shape}"
        trial = Trial(seed, case.threads, case.duration / shapes)
        with watchdog.deadline(trial.duration + 3 * STALL, trial), watchdog.overhearing(trial):
            trial.attempt(WORKLOADS[case.workload], trial, SIDES[case.pool])
            trial.attempt(check_interpreter, engine)
        tally += trial.tally
        if trial.failures:
            break
    return {"failures": trial.failures, "tally": tally, "seconds": time.monotonic() - began}
