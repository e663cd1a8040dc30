"""The checks that need a quiet pool. `Monitor` makes those that hold at every moment."""

import threading
from contextlib import suppress

from shardpool import PoolTimeout

from .run import Violation, require

PROBED_SHARDS = 8


def final(harness):
    """After any faults the counts agree, all the capacity is there, and a close leaves nothing."""
    harness.backend.heal()
    for check in (at_rest, full_capacity, at_rest, closes, at_rest):
        if not harness.run.failures:
            check(harness)


def at_rest(harness):
    harness.run.settle(lambda: _disagreement(harness))


def _disagreement(harness):
    metrics, expected = harness.pool.metrics(), harness.monitor.expected_metrics()
    held = metrics.live + metrics.parked
    if metrics.created != metrics.closed + held + metrics.taken:
        return "at rest, created != closed + live + parked + taken"
    if metrics.waiting or metrics.idle != metrics.live:
        return f"at rest, {metrics.waiting} wait and {metrics.live - metrics.idle} are leased"
    if harness.counts_every_checkout:
        expected["acquires"] = harness.monitor.checkouts
    for name, count in expected.items():
        if (reported := held if name == "held" else getattr(metrics, name)) != count:
            return f"at rest, the pool has {name}={reported} but the backend has {count}"
    return None


def closes(harness):
    require(harness.close(), "close() did not finish")
    left = harness.monitor.expected_metrics()["held"]
    require(not left, f"close() finished, but the backend still has {left} connections")


def full_capacity(harness):
    """New threads can hold all that the limits allow, and their returns fill the reservoir."""
    if harness.pool.closed:
        return
    config = harness.pool.config
    slots = config.reservoir.capacity if config.reservoir else 0
    total = config.max_total or config.max_size + 2 * slots
    shares = [min(config.max_size, total - held) for held in range(0, total, config.max_size)]
    kept = max(config.min_idle, int(bool(slots) and config.reservoir._lazy))  # by each thread
    surplus = sum(max(0, share - kept) for share in shares)

    def short_of_slots():  # tried again, as a connection may expire on its way back
        parked, expected = _fill_together(harness, shares), min(slots, surplus)
        return parked < expected and f"the reservoir took only {parked} of {expected}"

    harness.run.settle(short_of_slots)


def _fill_together(harness, shares):
    """Hold each share on its own thread. Gives how many are parked once all are returned."""
    mode, parked = harness.mode, []
    together = harness.run.barrier(len(shares))
    returned = harness.run.barrier(
        len(shares), lambda: parked.append(harness.pool.metrics().parked)
    )

    async def hold(share):
        leases = await _fill(harness, share)
        await mode.wait(together.wait)
        if harness.pool.config.max_total or share == harness.pool.config.max_size:
            with suppress(PoolTimeout):
                leases.append(await harness.borrow(0.005))  # the monitor objects if this succeeds
        await mode.wait(together.wait)
        for lease in leases:
            await harness.give_back(lease)
        await mode.wait(returned.wait)

    for thread in [harness.run.spawn(mode.run_alone, hold(share)) for share in shares]:
        thread.join()
    return sum(parked)


async def _fill(harness, count):
    leases = []
    try:
        while len(leases) < count:
            leases.append(await harness.borrow())
    except PoolTimeout as error:
        raise Violation(f"capacity is lost: got {len(leases)} of {count}, then: {error}") from None
    return leases


class ShardProbe:
    """Has the shards that bore the load fill themselves in turn, while the other threads sleep."""

    def __init__(self, harness, threads):
        self._harness = harness
        self._turn = threading.Lock()
        self._done = harness.run.barrier(threads)

    async def take_turn(self, index):
        harness, config = self._harness, self._harness.pool.config
        if index < PROBED_SHARDS and not harness.pool.closed:
            await harness.mode.wait(self._turn.acquire)
            try:
                if not harness.run.failures:
                    most = min(config.max_size, config.max_total or config.max_size)
                    for lease in await _fill(harness, most):
                        await harness.give_back(lease)
            finally:
                self._turn.release()
        await harness.mode.wait(self._done.wait)
