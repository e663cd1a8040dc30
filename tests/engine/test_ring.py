"""The ring of the engine in use, against a plain queue."""

import gc
import random
import sys
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardpool import Pool, Reservoir
from shardpool._engine import Ring, python
from tests.support.backend import Backend, make_manager
from tests.support.threads import Thing, collected, eventually


@pytest.mark.parametrize("capacity", [1, 2, 3, 8])
def test_it_behaves_as_a_bounded_queue_over_many_laps(capacity):
    ring, model, reserved, chance = Ring(capacity), deque(), [], random.Random(capacity)
    for item in range(2000):
        action = chance.choice(["reserve", "reserve", "publish", "publish", "cancel", "pop"])
        if action == "reserve":
            slot = ring.reserve()
            assert (slot is None) == (len(model) + len(reserved) == capacity)
            reserved += [] if slot is None else [slot]
        elif action == "pop":
            assert ring.pop() == (model.popleft() if model else None)
        elif reserved:
            slot = reserved.pop(chance.randrange(len(reserved)))
            if action == "cancel":
                ring.cancel(slot)
            else:
                ring.publish(slot, item)
                model.append(item)
        assert ring.count() == len(model)


def test_threads_lose_and_duplicate_nothing():
    ring = Ring(3)

    def churn(thread):
        pushed, popped = [], []
        for number in range(500):
            if (slot := ring.reserve()) is not None:
                ring.publish(slot, (thread, number))
                pushed.append((thread, number))
            popped += filter(None, [ring.pop()])
        return pushed, popped

    with ThreadPoolExecutor(4) as threads:
        pushed, popped = zip(*threads.map(churn, range(4)), strict=True)
    left = list(iter(ring.pop, None))
    assert sorted(item for items in [*popped, left] for item in items) == sorted(
        item for items in pushed for item in items
    )


def test_it_lets_go_of_what_is_popped_and_of_what_it_dies_with():
    ring, things = Ring(2), [Thing(), Thing()]
    popped, left = map(weakref.ref, things)
    while things:
        ring.publish(ring.reserve(), things.pop(0))
    ring.pop()
    assert collected(popped)
    assert not collected(left)
    del ring
    assert collected(left)


def test_a_pool_collected_in_a_cycle_can_still_empty_its_ring():
    backend = Backend()
    manager = make_manager(backend)
    manager.pool = Pool(manager, reservoir=Reservoir(2))
    manager.pool.acquire().release()
    del manager
    eventually(lambda: (gc.collect(), not backend.open)[1])


def test_the_python_engines_ring_needs_no_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "atomics", None)
    ring = python.Ring(2)
    for item in "ab":
        ring.publish(ring.reserve(), item)
    assert (ring.reserve(), ring.count()) == (None, 2)
    assert [ring.pop() for _ in range(3)] == ["a", "b", None]
