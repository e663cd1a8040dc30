"""The workloads in rotation in one process, whose use of resources must stay flat. Linux only."""

import gc
import os
import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

MIN_ROUNDS = 4
STEADY_SHARE = 100  # times the others' turn, for the sake of the count of checkouts
HELPERS_LINGER = 2.3


class Usage(NamedTuple):
    megabytes: float  # resident
    blocks: int  # that Python has allocated: a finer gauge, as the allocator keeps freed pages
    threads: int
    descriptors: int

    @classmethod
    def now(cls):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return cls(
            megabytes=pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
            blocks=sys.getallocatedblocks(),
            threads=threading.active_count(),
            descriptors=len(os.listdir("/proc/self/fd")),
        )

    def ceiling(self):
        """The most that counts as flat. A chance overlap of threads may start two more loops."""
        return Usage(
            self.megabytes * 1.1 + 8,
            self.blocks * 1.03 + 2000,
            self.threads + 2,
            self.descriptors + 6,
        )


def growth(samples):
    """What is not flat. The first quarter is warm-up; the second is compared with the last."""
    quarter = len(samples) // 4
    early, late = (
        Usage(*map(median, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    return [
        f"{name} grew from {before:,.0f} to {after:,.0f} after warm-up"
        for name, before, after, most in zip(
            Usage._fields, early, late, early.ceiling(), strict=True
        )
        if after > most
    ]


def rotate(cases, seconds, run, say):
    """Run rounds of `cases`, each with the next seed, and give what grew. Stops at a failure."""
    began, samples, checkouts = time.monotonic(), [], 0
    turn = round(min(1, max(0.01, seconds / 4000)), 2)
    say(
        f"{'round':>5} {'seconds':>8} {'checkouts':>14}"
        + "".join(f"{n:>13}" for n in Usage._fields)
    )
    while len(samples) < MIN_ROUNDS or time.monotonic() - began < seconds:
        for case in cases:
            duration = turn * (STEADY_SHARE if case[:2] == ("steady", "Pool") else 1)
            result = run(case._replace(seed=case.seed + len(samples), duration=duration))
            if result["failures"]:
                return []  # `run` has reported it
            checkouts += result["tally"]["checkouts"]
        time.sleep(HELPERS_LINGER)
        samples.append(Usage.now())
        usage = "".join(f"{figure:13,.0f}" for figure in samples[-1])
        say(f"{len(samples):5} {time.monotonic() - began:8.0f} {checkouts:14,}{usage}")
    say(f"{checkouts:,} checkouts in {time.monotonic() - began:.0f} s, with no violation")
    return growth(samples)
