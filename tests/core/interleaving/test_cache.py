"""A shard's cache: its owner pushes and pops, while a thief empties it."""

from contextlib import suppress

import pytest

from shardpool._engine.python.cache import Cache

from .scheduler import Stage

pytestmark = [pytest.mark.interleaving, pytest.mark.timeout(0)]


@pytest.mark.parametrize("script", ["pop pop", "push pop pop", "pop push push pop"])
def test_each_item_goes_to_one_taker_and_a_thief_gets_them_oldest_first(explore, script):
    def scenario(scheduler):
        cache, pushed, popped, stolen = Cache(), [], [], []

        def push():
            pushed.append(len(pushed))
            cache.push(pushed[-1])

        def pop():
            with suppress(IndexError):
                popped.append(next(cache.newest))

        def owner():
            push()
            push()
            scheduler.until(Stage.RACE)
            for step in script.split():
                push() if step == "push" else pop()

        def thief():
            scheduler.until(Stage.RACE)
            cache.drain_into(stolen)

        def judge():
            scheduler.until(Stage.JUDGE)
            cache.drain_into(stolen)
            assert stolen == sorted(stolen)
            assert sorted(popped + stolen) == pushed

        for body in owner, thief, judge:
            scheduler.spawn(body.__name__, body)

    explore(scenario, preemptions=3)
