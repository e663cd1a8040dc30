"""The judgements that need a quiet pool. `books` makes those that hold at every moment."""

import threading
from contextlib import suppress

from shardpool import PoolTimeout

from .trial import Violation, require

PROBED_SHARDS = 8


def final(rig):
    """After any faults the books agree, all the capacity is there, and a close leaves nothing."""
    rig.backend.heal()
    for judge in (at_rest, full_capacity, at_rest, closes, at_rest):
        if not rig.trial.failures:
            judge(rig)


def at_rest(rig):
    rig.trial.settle(lambda: _disagreement(rig))


def _disagreement(rig):
    metrics, expected = rig.pool.metrics(), rig.books.expected_metrics()
    held = metrics.live + metrics.parked
    if metrics.created != metrics.closed + held + metrics.taken:
        return "at rest, created != closed + live + parked + taken"
    if metrics.waiting or metrics.idle != metrics.live:
        return f"at rest, {metrics.waiting} wait and {metrics.live - metrics.idle} are leased"
    if rig.counts_every_checkout:
        expected["acquires"] = rig.books.checkouts
    for name, count in expected.items():
        if (reported := held if name == "held" else getattr(metrics, name)) != count:
            return f"at rest, the pool has {name}={reported} but the backend has {count}"
    return None


def closes(rig):
    require(rig.close(), "close() did not finish")
    left = rig.books.expected_metrics()["held"]
    require(not left, f"close() finished, but the backend still has {left} connections")


def full_capacity(rig):
    """New threads can hold all that the limits allow, and their returns fill the reservoir."""
    if rig.pool.closed:
        return
    config = rig.pool.config
    slots = config.reservoir.capacity if config.reservoir else 0
    total = config.max_total or config.max_size + 2 * slots
    shares = [min(config.max_size, total - held) for held in range(0, total, config.max_size)]
    surplus = sum(max(0, share - config.min_idle) for share in shares)

    def short_of_slots():  # tried again, as a connection may expire on its way back
        parked, expected = _fill_together(rig, shares), min(slots, surplus)
        return parked < expected and f"the reservoir took only {parked} of {expected}"

    rig.trial.settle(short_of_slots)


def _fill_together(rig, shares):
    """Hold each share on its own thread. Gives how many are parked once all are returned."""
    side, parked = rig.side, []
    together = rig.trial.barrier(len(shares))
    returned = rig.trial.barrier(len(shares), lambda: parked.append(rig.pool.metrics().parked))

    async def hold(share):
        leases = await _fill(rig, share)
        await side.wait(together.wait)
        if rig.pool.config.max_total or share == rig.pool.config.max_size:
            with suppress(PoolTimeout):
                leases.append(await rig.borrow(0.005))  # the books object if this succeeds
        await side.wait(together.wait)
        for lease in leases:
            await rig.give_back(lease)
        await side.wait(returned.wait)

    for thread in [rig.trial.spawn(side.run_alone, hold(share)) for share in shares]:
        thread.join()
    return sum(parked)


async def _fill(rig, count):
    leases = []
    try:
        while len(leases) < count:
            leases.append(await rig.borrow())
    except PoolTimeout as error:
        raise Violation(f"capacity is lost: got {len(leases)} of {count}, then: {error}") from None
    return leases


class ShardProbe:
    """Has the shards that bore the load fill themselves in turn, while the other threads sleep."""

    def __init__(self, rig, threads):
        self._rig = rig
        self._turn = threading.Lock()
        self._done = rig.trial.barrier(threads)

    async def take_turn(self, index):
        rig, config = self._rig, self._rig.pool.config
        if index < PROBED_SHARDS and not rig.pool.closed:
            await rig.side.wait(self._turn.acquire)
            try:
                if not rig.trial.failures:
                    most = min(config.max_size, config.max_total or config.max_size)
                    for lease in await _fill(rig, most):
                        await rig.give_back(lease)
            finally:
                self._turn.release()
        await rig.side.wait(self._done.wait)
