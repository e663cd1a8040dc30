"""What a checkout that hits does not do, and that no misuse crashes the engine."""

import gc
import inspect
import os
import sys
import sysconfig
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardpool
from shardpool import Lease, Pool, PoolError, Reservoir, _engine
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, Backend, make_manager
from tests.support.threads import eventually, on_new_thread, run_script

REFUSALS = (TypeError, ValueError, AttributeError, PoolError, NotImplementedError, OverflowError)


def modules_called(action):
    seen = set()
    sys.setprofile(
        lambda frame, event, _: event == "call" and seen.add(frame.f_globals["__name__"])
    )
    try:
        action()
    finally:
        sys.setprofile(None)
    return {name for name in seen if name.startswith("shardpool")}


@pytest.mark.parametrize("hooks", [(), CHECKS])
@pytest.mark.parametrize("options", [{}, {"max_total": 1}, {"acquire_timeout": 1}, "reservoir"])
def test_a_hit_never_enters_the_core(hooks, options):
    options = {"reservoir": Reservoir(1)} if options == "reservoir" else options

    def use():
        with pool.acquire():
            pass
        pool.acquire(timeout=5).release()

    with Pool(make_manager(Backend(), hooks=hooks), **options) as pool:
        called = on_new_thread(lambda: [modules_called(use) for _ in range(3)])
    assert any("_core" in name for name in called[0])
    assert not any(part in name for name in called[-1] for part in ("_core", "flows", "_manager"))
    assert bool(called[-1]) == (shardpool.engine == "atomics")


def test_one_thread_keeps_many_pools_apart():
    backends = [Backend() for _ in range(40)]
    pools = [Pool(make_manager(backend)) for backend in backends]
    for _ in range(3):
        for pool, backend in zip(pools, backends, strict=True):
            with pool.acquire() as conn:
                assert [conn] == backend.conns
    assert all(pool.close(5) for pool in pools)


def test_threads_that_all_use_and_end_one_lease_make_one_return():
    backend, barrier, current = Backend(), threading.Barrier(3), []

    def race(number):
        for _ in range(300):
            if number == 0:
                current[:] = [pool.acquire()]
            barrier.wait()
            try:
                with current[0]:
                    current[0].release()
            except PoolError:
                pass
            barrier.wait()

    with Pool(make_manager(backend, hooks=CHECKS)) as pool, ThreadPoolExecutor(3) as threads:
        list(threads.map(race, range(3)))
        assert backend.calls["reset"] == 300
        assert len(backend.conns) == 1
    assert not backend.violations


def test_a_subclass_that_skips_init_gets_errors():
    class Forgetful(Pool):
        def __init__(self):
            pass

    pool = Forgetful()
    for method in ("acquire", "warm", "close", "metrics", "invalidate", "local_size"):
        with pytest.raises(AttributeError):
            getattr(pool, method)()
    assert "not initialized" in repr(pool)


@pytest.mark.parametrize(
    ("args", "kwargs"), [((1, 2), {}), ((), {"wait": 1}), ((1,), {"timeout": 1})]
)
def test_acquire_refuses_wrong_arguments(args, kwargs):
    with pytest.raises(TypeError):
        Pool(make_manager(Backend())).acquire(*args, **kwargs)


@pytest.mark.parametrize(
    "name",
    [
        "ConnectionBase",
        "SharedFlags",
        "WaitQueue",
        "WaiterBase",
        "ThreadWaker",
        "Ring",
        "ShardBase",
        "LeaseBase",
        "BlockingLeaseBase",
        "BlockingPoolBase",
        "AcquiringBase",
    ],
)
def test_no_member_of_an_uninitialized_object_crashes(name):
    kind, refused = getattr(_engine, name), 0
    for member in ["__init__", "__enter__", "__exit__", *vars(kind)]:
        for args in [(), (None,), (-1,), (2**70, object()), (None,) * 3]:
            try:
                target = kind.__new__(kind)
                if inspect.iscoroutine(result := getattr(target, member)(*args)):
                    result.send(None)
            except REFUSALS:
                refused += 1
            for change in (lambda: setattr(target, member, args), lambda: delattr(target, member)):  # noqa: B023
                try:
                    change()
                except (*REFUSALS, NameError):
                    refused += 1
    assert refused


def test_a_lease_cannot_be_forged():
    with pytest.raises((TypeError, PoolError)), Lease(None):
        pass


def test_the_engine_is_the_one_asked_for_and_the_gil_is_off():
    assert shardpool.engine == (os.environ.get("SHARDPOOL_ENGINE") or "native")
    free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    script = """
        import sys, threading, shardpool
        shardpool.Reservoir(1)
        print(getattr(sys, "_is_gil_enabled", lambda: True)(), threading.active_count())
    """
    assert run_script(script) == f"{not free_threaded} 1"


def test_an_unknown_engine_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDPOOL_ENGINE", "turbo")
    with pytest.raises(AssertionError, match="must be 'native' or 'atomics', not 'turbo'"):
        run_script("import shardpool")


def test_a_new_thread_hits_in_the_shard_that_an_ended_thread_left():
    def use():
        with pool.acquire():
            pass

    def on_a_thread_that_ends(call):
        result = on_new_thread(call)
        eventually(lambda: sum(bool(shard.owner) for shard in pool._runner.shards()) == 1)
        return result

    backend = Backend()
    with Pool(make_manager(backend)) as pool:
        pool.acquire().take()  # this thread now has a shard, and so adopts none
        for _ in range(2):  # the first to end starts the timer that looks after such shards
            on_a_thread_that_ends(use)
        for _ in range(3):
            eventually(lambda: pool._runner.vacant)
            called = on_a_thread_that_ends(lambda: modules_called(use))
            assert "shardpool._pools.flows.checkout" not in called
        eventually(lambda: pool._runner.vacant)
        use()
        assert (pool.metrics().acquires, len(backend.conns)) == (7, 2)


def test_a_shard_that_nobody_adopts_is_reaped():
    backend = Backend()
    with Pool(make_manager(backend), reap_interval=0.01) as pool:
        for _ in range(3):
            on_new_thread(lambda: pool.acquire().release())
        advance_clock(601)
        eventually(lambda: not backend.open and not pool._runner.shards())


def test_a_busy_shared_pool_keeps_nothing_once_it_is_closed():
    """On 3.13t the native engine makes it immortal, so that hits write no count in common."""

    def use():
        for _ in range(2**16):
            pool.acquire().release()

    pool = Pool(manager := make_manager(Backend()), on_event=id)
    on_new_thread(use)
    shared_counts = sysconfig.get_config_var("Py_GIL_DISABLED") and sys.version_info < (3, 14)
    immortal = bool(shared_counts and shardpool.engine == "native")
    assert gc.is_tracked(pool) != immortal
    assert (sys.getrefcount(vars(pool)) > 2**30) == immortal
    assert pool.close(10)
    assert pool.config.on_event is (None if immortal else id)
    assert (pool.closed, pool.metrics().acquires) == (True, 2**16)
    with pytest.raises(shardpool.PoolClosed):
        pool.acquire()
    manager, pool = weakref.ref(manager), None
    eventually(lambda: (gc.collect(), manager() is None)[1])
