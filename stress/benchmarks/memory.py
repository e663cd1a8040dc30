"""The memory row, and an idle pool's wake-ups. It reads Linux's /proc."""

import asyncio
import gc
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardpool import Manager, Pool, set_max_loops

SHARDS = 6  # in each round
REAP_INTERVAL = 0.1


class Weightless(Manager):
    """Its connections cost nothing, so whatever is allocated is the pool's."""

    def connect(self):
        return 0


def proc_field(path, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(path).read_text(), re.MULTILINE)[1])


def resident_kib():
    gc.collect()
    return proc_field("/proc/self/smaps_rollup", "Rss")


def use(pool, connections=1):
    for lease in [pool.acquire() for _ in range(connections)]:
        lease.release()


def new_threads(count):
    """Threads that are already running, and have not met a pool."""
    threads = [ThreadPoolExecutor(1) for _ in range(count)]
    for thread in threads:
        thread.submit(int).result()
    return threads


def start_bare_loop():
    """The least that a shard with a loop of its own could cost."""
    threading.Thread(target=asyncio.SelectorEventLoop().run_forever, daemon=True).start()


def kib_for_each(threads, *call):
    """The resident memory that a call adds, when each of the threads makes it once."""
    before = resident_kib()
    for thread in threads:
        thread.submit(*call).result()
    time.sleep(0.02)  # The last loop is still starting.
    return (resident_kib() - before) / len(threads)


def wake_ups(seconds):
    """How often the other threads wake in that time. A helper that wakes to end is not counted."""

    def sleeps():
        counts = {}
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            status = f"/proc/self/task/{thread.native_id}/status"
            try:
                counts[thread] = proc_field(status, "voluntary_ctxt_switches")
            except (FileNotFoundError, ProcessLookupError):
                pass  # It has just ended.
        return counts

    time.sleep(0.2)  # For every thread to finish what it was doing.
    before = sleeps()
    time.sleep(seconds)
    return sum(count - before.get(thread, 0) for thread, count in sleeps().items())


def memory(sheet):
    rounds, pace = sheet.plan.rounds, sheet.plan.pace
    shards = 1 + rounds * SHARDS
    set_max_loops(shards)  # No shard gets a loop for nothing by sharing one.

    # First, while the process has no freed memory to use again. One shard pays the one-off costs.
    with Pool(Weightless(), max_total=shards) as pool:
        first, *threads = new_threads(shards)
        kib_for_each([first], use, pool)
        others, ours, bare = new_threads(len(threads)), [], []
        for start in range(rounds):
            ours.append(kib_for_each(threads[start::rounds], use, pool))
            bare.append(kib_for_each(others[start::rounds], start_bare_loop))
        sheet.check("resident for a shard with its loop", ours, "KiB", at_most=128)
        sheet.check("resident for a bare thread running a loop", bare, "KiB")
        sheet.check("wake-ups of an idle pool between reaps", [wake_ups(3 * pace)], "", at_most=0)

    with Pool(Weightless(), reap_interval=REAP_INTERVAL) as pool:
        first.submit(use, pool).result()
        reaps = max(3, 10 * pace)
        if not (count := wake_ups(reaps * REAP_INTERVAL)):
            raise RuntimeError("no wake-up was seen while reaping: this kernel does not count them")
        sheet.check("wake-ups of an idle shard for each reap", [count / reaps], "")
