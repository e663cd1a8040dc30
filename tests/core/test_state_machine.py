"""Seeded random steps by several threads, with the invariants checked after each."""

import random

import pytest

from shardpool import PoolClosed, Reservoir
from shardpool._engine import advance_clock, now
from tests.support.backend import CHECKS, MOVES, Fault
from tests.support.rig import CAPPABLE, MOVABLE
from tests.support.threads import PATIENCE, eventually

STEPS = 120
LIFETIME = 1000


class Machine:
    """The model is only who holds and who waits; all else is read from the backend."""

    def __init__(self, rig, seed):
        self.rig, self.backend, self.random = rig, rig.backend, random.Random(seed)
        pick = self.random.choice
        self.max_size = pick([1, 2, 3])
        self.max_total = pick([None, 1, 2, 4])
        self.max_uses = pick([None, 3])
        self.capacity = pick([0, 1, 3]) if rig.kind in MOVABLE else 0
        self.actors = rig.start(
            4,
            hooks=pick([(), CHECKS]),
            max_size=self.max_size,
            max_total=self.max_total,
            max_uses=self.max_uses,
            max_lifetime=LIFETIME,
            max_connecting=pick([None, 1]),
            min_idle=pick([0, 0, 1]),
            reservoir=Reservoir(self.capacity) if self.capacity else None,
            acquire_timeout=None,
        )
        self.pool = rig.pool
        self.leases = {}  # to the actor that acquired it
        self.waiters = {}  # actor to its acquire
        self.retired = set()
        self.uses = {}
        self.first_seen = {}
        self.acquires = 0
        self.metrics = self.pool.metrics()

    def step(self):
        steps = [self.acquire] * 8 + [self.end_lease] * 7
        steps += [self.warm, self.plan_fault, self.invalidate, self.age, self.replace_thread]
        free = [actor for actor in self.actors if actor not in self.waiters]
        self.random.choice(steps)(self.random.choice(free))
        self.check()

    def acquire(self, actor):
        if len(self.waiters) < len(self.actors) - 1:
            self.waiters[actor] = actor.start_acquire()

    def end_lease(self, actor):
        if not self.leases:
            return
        lease = self.random.choice(list(self.leases))
        owner = self.leases.pop(lease)
        if owner not in self.waiters and owner in self.actors and self.random.random() < 0.7:
            actor = owner
        how = self.random.choice(["release"] * 3 + ["exit"] * 3 + ["discard", "take", "raise"])
        if how in ("discard", "take", "raise"):
            self.retired.add(lease.conn)
        if how == "raise":
            ending = actor.start_exit(lease, LookupError())
        else:
            ending = actor.start_exit(lease) if how == "exit" else actor.start_end(lease, how)
        assert isinstance(ending.exception(PATIENCE), Fault | None)

    def warm(self, actor):
        assert isinstance(actor.start(self.pool.warm).exception(PATIENCE), Fault | None)

    def plan_fault(self, _):
        self.backend.fail(self.random.choice(["connect", "disconnect", *CHECKS, *MOVES]))

    def invalidate(self, _):
        self.pool.invalidate()
        self.retired.update(self.backend.conns)

    def age(self, _):
        advance_clock(self.random.choice([1, LIFETIME / 3]))

    def replace_thread(self, actor):
        if not self.rig.awaiting or actor not in self.leases.values():
            actor.end()
            self.actors[self.actors.index(actor)] = self.rig.actor()

    def collect(self):
        """Note the acquires that have ended, and say whether the rest are rightly waiting."""
        for actor, acquire in list(self.waiters.items()):
            if acquire.done():
                del self.waiters[actor]
                if not isinstance(acquire.exception(), Fault):
                    self.admit(actor, acquire.result())
        return not any(self.could_serve(actor) for actor in self.waiters)

    def admit(self, actor, lease):
        conn = lease.conn
        self.leases[lease] = actor
        self.acquires += 1
        self.uses[conn] = self.uses.get(conn, 0) + 1
        assert conn not in self.retired
        assert self.uses[conn] <= (self.max_uses or STEPS)
        assert now() - self.first_seen.setdefault(conn, now()) < LIFETIME

    def could_serve(self, actor):
        has_room = list(self.leases.values()).count(actor) < self.max_size
        return has_room and len(self.leases) < (self.max_total or STEPS)

    def settled(self):
        if not self.collect() or not self.rig.at_rest():
            return False
        metrics = self.pool.metrics()
        expected = len(self.waiters), len(self.leases), self.acquires
        return (metrics.waiting, metrics.live - metrics.idle, metrics.acquires) == expected

    def check(self):
        eventually(self.settled)
        self.rig.check()
        earlier, self.metrics = self.metrics, self.pool.metrics()
        assert (self.metrics - earlier).acquires >= 0  # raises if any counter went down
        assert self.metrics.parked <= self.capacity
        for actor in self.actors:
            size = 0 if actor in self.waiters else actor.local()[0]
            assert max(size, list(self.leases.values()).count(actor)) <= self.max_size

    def drain(self):
        self.backend.heal()
        while self.leases:
            self.rig.actor().release(self.leases.popitem()[0])
            self.check()

    def fill(self):
        for actor in self.actors:
            while self.could_serve(actor):
                self.admit(actor, actor.acquire())
        assert len(self.leases) == min(self.max_total or STEPS, 4 * self.max_size)


@pytest.mark.long
@pytest.mark.kinds(*CAPPABLE)
@pytest.mark.parametrize("seed", range(12))
def test_the_invariants_hold_after_every_step(rig, seed, monkeypatch):
    # In the model nobody waits beside a free place, as one whose dial has failed would.
    monkeypatch.setattr("shardpool._core.refusal.RETURNS_EXPECTED_FOR", 0)
    machine = Machine(rig, seed)
    for _ in range(STEPS):
        machine.step()
    machine.drain()
    machine.fill()
    waiter = rig.queue(machine.actors[0])
    rig.actor().do(rig.pool.close)
    assert isinstance(waiter.exception(PATIENCE), PoolClosed)
    machine.drain()
