"""`KeyedPool` and `AsyncKeyedPool`."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardpool import (
    AsyncKeyedPool,
    AsyncPool,
    Budget,
    KeyedPool,
    Pool,
    PoolClosed,
    PoolTimeout,
    run,
)
from shardpool._engine import advance_clock
from tests.core.faults.checks import OFTEN
from tests.support.backend import Backend, Fault, make_manager
from tests.support.scripts import block, done, run_here
from tests.support.threads import PATIENCE, eventually, run_script


class Tenants:
    def __init__(self, awaiting):
        self.awaiting, self.backend, self.options = awaiting, Backend(), {}
        self.made, self.before_making = [], lambda key: None
        self.pools = (AsyncKeyedPool if awaiting else KeyedPool)(self.make)

    def make(self, key):
        self.before_making(key)
        manager = make_manager(self.backend, awaiting=self.awaiting)
        self.made.append(
            (key, pool := (AsyncPool if self.awaiting else Pool)(manager, **self.options))
        )
        return pool

    def do(self, call, *args):
        async def script():
            return await done(call(*args))

        return (run if self.awaiting else run_here)(script())

    def visit(self, key, *timeout):
        async def script():
            async with block(self.pools.acquire(key, *timeout)) as conn:
                return conn

        return self.do(script)


@pytest.fixture(params=[False, True], ids=["threads", "loops"])
def tenants(request):
    yield (tenants := Tenants(request.param))
    assert tenants.do(tenants.pools.close, PATIENCE)
    assert all(pool.closed for _, pool in tenants.made)
    eventually(lambda: not tenants.backend.open)
    with pytest.raises(PoolClosed):
        tenants.visit("late")


def test_each_key_has_its_own_pool(tenants):
    assert tenants.visit("a") is tenants.visit("a") is not tenants.visit("b")
    assert tenants.pools.pools == dict(tenants.made)


def test_the_timeout_is_passed_on(tenants):
    tenants.options = {"max_total": 1}
    lease = tenants.do(tenants.pools.acquire, "a")
    with pytest.raises(PoolTimeout):
        tenants.visit("a", 0.01)
    tenants.do(lease.release)


def test_a_pool_is_made_once_and_a_slow_key_holds_up_no_other(tenants):
    began, go_on = threading.Event(), threading.Event()
    tenants.before_making = lambda key: key == "slow" and (began.set(), go_on.wait(PATIENCE))
    with ThreadPoolExecutor(4) as threads:
        visits = [threads.submit(tenants.visit, "slow") for _ in range(4)]
        assert began.wait(PATIENCE)
        tenants.visit("quick")
        go_on.set()
    assert all(visit.result() for visit in visits)
    assert [key for key, _ in tenants.made] == ["quick", "slow"]


def test_a_failure_to_make_one_is_not_remembered(tenants):
    def refuse(key):
        tenants.before_making = id
        raise Fault

    tenants.before_making = refuse
    with pytest.raises(Fault):
        tenants.visit("a")
    tenants.visit("a")


def test_a_caller_whose_pool_is_dropped_under_it_gets_another(tenants):
    tenants.options = {"max_total": 1}
    lease = tenants.do(tenants.pools.acquire, "a")
    [(_, first)] = tenants.made
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(tenants.visit, "a")
        eventually(lambda: first.metrics().waiting)
        tenants.do(first.close)
        assert waiting.result(PATIENCE) is not lease.conn
    tenants.do(lease.release)


def test_a_managers_own_pool_closed_is_not_taken_for_that(tenants):
    tenants.backend.fail("connect", error=PoolClosed("an inner pool"))
    with pytest.raises(PoolClosed, match="inner"):
        tenants.visit("a")
    assert not tenants.pools.closed


def test_the_timer_goes_with_the_last_pool(tenants):
    tenants.options = {"reap_interval": OFTEN}
    tenants.visit("a")
    eventually(lambda: (advance_clock(601), not tenants.pools._table().ticker)[1])
    assert tenants.pools.pools == {}


def test_a_pool_that_is_made_during_the_close_is_closed(tenants):
    tenants.before_making = lambda key: tenants.pools._shut()
    with pytest.raises(PoolClosed):
        tenants.visit("a")


def test_only_an_unused_pool_is_dropped(tenants):
    tenants.options = {"reap_interval": OFTEN}
    lease = tenants.do(tenants.pools.acquire, "held")
    tenants.visit("unused")
    eventually(lambda: (advance_clock(601), list(tenants.pools.pools) == ["held"])[1])
    eventually(lambda: tenants.made[1][1].closed)
    tenants.do(lease.release)
    tenants.visit("unused")
    assert Counter(key for key, _ in tenants.made) == {"held": 1, "unused": 2}


@pytest.mark.long
def test_200_tenants_share_20_connections_and_a_few_threads(tenants):
    tenants.options = {"budget": Budget(20)}
    before, most = threading.active_count(), 0
    with ThreadPoolExecutor(4) as threads:
        for _ in threads.map(tenants.visit, [*range(200)] * 2):
            most = max(most, threading.active_count())
    assert (len(tenants.made), tenants.backend.peak_open) == (200, 20)
    assert most - before < 50


def test_an_async_acquire_can_be_a_task():
    async def main():
        async with (tenants := Tenants(awaiting=True)).pools as pools:
            await (await asyncio.create_task(pools.acquire("a"))).release()
        assert [pool.closed for _, pool in tenants.made] == [True]

    asyncio.run(main())


def test_a_wrong_make_pool_is_named():
    async def make(key):
        pass

    with pytest.raises(TypeError, match="plain function"):
        AsyncKeyedPool(make)
    (closed := Pool(make_manager(Backend()))).close()
    with KeyedPool(lambda key: closed) as pools, pytest.raises(PoolClosed, match="make_pool"):
        pools.acquire("a")
    with KeyedPool(str) as pools, pytest.raises(TypeError, match="must return a new Pool, not str"):
        pools.acquire("a")


def test_a_forked_child_drops_its_unused_pools_too():
    script = """
        import os, warnings
        from shardpool import KeyedPool, Pool
        from shardpool._engine import advance_clock
        from tests.support.backend import Backend, make_manager
        from tests.support.threads import eventually

        warnings.simplefilter("ignore")
        pools = KeyedPool(lambda key: Pool(make_manager(Backend()), reap_interval=0.01))
        pools.acquire("a").release()
        if os.fork() == 0:
            try:
                pools.acquire("a").release()
                eventually(lambda: (advance_clock(601), not pools.pools)[1])
                print("dropped", flush=True)
            finally:
                os._exit(0)
        os.wait()
    """
    assert run_script(script) == "dropped"
