"""Pools of one process under one budget."""

import asyncio
import gc
import socket
import threading

import pytest

from shardpool import AsyncPool, Budget, Pool, PoolTimeout, adapters
from shardpool._budget.ledger import Ledger
from shardpool.managers import streams
from shardpool.managers.sockets import TCP
from tests.core.faults.checks import cappable, results
from tests.support.backend import Backend, make_manager
from tests.support.rig import Rig
from tests.support.scripts import play, visit
from tests.support.threads import PATIENCE, eventually, run_script


@pytest.fixture(params=["in memory", "in a file"])
def budget_of(request, tmp_path):
    return lambda limit: Budget(limit, tmp_path / "db" if request.param == "in a file" else None)


@pytest.fixture
def other(rig):
    """A second pool, for threads, on the same backend."""
    other = Rig("threads")
    other.backend = rig.backend
    yield other
    if other.pool:
        assert other.pool.close(PATIENCE)
        for actor in other._actors:
            actor.end()
        rig.at_rest = lambda: not rig.backend.open


@cappable
def test_a_pool_takes_over_anothers_idle_connections(rig, other, budget_of):
    budget = budget_of(3)
    a, b = rig.start(budget=budget), other.start(budget=budget)
    for actor in a, b, a:
        assert len(set(actor.use(3))) == 3
    rig.expect(yielded=3, live=3)


@cappable
def test_a_refusal_that_lapses_at_once_still_has_places_sought(rig, other, budget_of, monkeypatch):
    monkeypatch.setattr("shardpool._budget.ledger.REFUSAL_STANDS", 0)
    budget = budget_of(1)
    a, b = rig.start(budget=budget), other.start(budget=budget)
    for actor in a, b, a:
        actor.use()
    rig.expect(yielded=1, live=1)


@cappable
def test_a_caller_gets_the_place_of_the_next_connection_to_come_back(rig, other, budget_of):
    budget = budget_of(3)
    a, b = rig.start(budget=budget), other.start(budget=budget)
    leases = [a.acquire() for _ in range(3)]
    waiting = other.queue(b)
    eventually(lambda: all(lease._connection.retired_as for lease in leases))

    a.release(leases.pop(1))

    leases.append(waiting.result(PATIENCE))
    for lease in leases:
        a.release(lease)
    rig.expect(yielded=1, idle=2)


@cappable
def test_nothing_is_given_up_for_a_caller_who_has_gone(rig, other, budget_of):
    budget = budget_of(2)
    a, b = rig.start(budget=budget), other.start(budget=budget)
    leases = [a.acquire(), a.acquire()]
    while not other.pool.metrics().waits:
        with pytest.raises(PoolTimeout, match=r"budget=Budget\(2"):
            b.acquire(0.1)
    eventually(lambda: not budget._ledger().watching and not leases[0]._connection.retired_as)
    for lease in leases:
        a.release(lease)
    rig.expect(idle=2, closed=0)
    other.expect(waits_at_budget=1, waits=1)
    [finding] = other.pool.diagnose()
    assert (finding.code, finding.setting) == ("oversubscribed", "budget")


@cappable
def test_busy_pools_share_evenly(rig, other, budget_of):
    async def work(pool):
        while not done.is_set():
            await visit(pool, rig.backend, 0.001)

    done, budget = threading.Event(), budget_of(4)
    actors = [*rig.start(4, budget=budget), *other.start(4, budget=budget)]
    working = [play(actor, work, actor.pool) for actor in actors]
    try:
        eventually(lambda: rig.pool.metrics().live == other.pool.metrics().live == 2)
        eventually(lambda: "budget-too-small" in [each.code for each in other.pool.diagnose()])
    finally:
        done.set()
    results(working)
    assert other.pool.metrics().waits_at_max_total == 0


@cappable
def test_it_works_beside_max_total(rig, other, budget_of):
    budget = budget_of(3)
    a, b = rig.start(budget=budget, max_total=1), other.start(budget=budget)
    lease = a.acquire()
    with pytest.raises(PoolTimeout, match="max_total=1"):
        a.acquire(0.01)
    b.use(2)
    a.release(lease)
    rig.backend.peak_open = 1  # the rig takes the whole backend for this pool's


@cappable
def test_a_failed_dial_and_a_taken_connection_give_their_places_back(rig, budget_of):
    a = rig.start(budget=budget_of(1))
    rig.backend.fail("connect")
    assert a.start_acquire().exception(PATIENCE)
    a.start_end(a.acquire(), "take").result(PATIENCE)
    a.use()


@cappable
def test_a_close_that_hangs_keeps_its_place_and_others_give_theirs(rig, other, budget_of):
    budget = budget_of(3)
    a, b = rig.start(budget=budget), other.start(budget=budget)
    a.use(3)
    gate = rig.backend.hang("disconnect")
    b.use(2)
    gate.reached()
    assert len(rig.backend.open) == 3
    gate.open()


@cappable
def test_min_total_is_a_floor_even_while_its_connection_is_closed(rig, other, budget_of):
    budget = budget_of(3)
    a, b = rig.start(budget=budget, min_total=1), other.start(budget=budget)
    a.do(rig.pool.wait)
    leases = [b.acquire(), b.acquire()]
    waiting = other.queue(b)
    for _ in range(3):
        a.discard(a.acquire())
    assert not waiting.done()
    a.do(lambda: rig.pool.resize(min_total=0))
    for lease in *leases, waiting.result(PATIENCE):
        b.release(lease)


@cappable
def test_floors_that_do_not_fit_give_way_to_callers(rig, other, budget_of):
    budget = budget_of(2)
    a, b = rig.start(budget=budget, min_total=2), other.start(budget=budget, min_total=1)
    a.do(rig.pool.wait)
    leases = [b.acquire(), b.acquire()]
    with pytest.raises(PoolTimeout, match=r"0 of min_total=2 open: budget="):
        a.do(rig.pool.wait, 0.1)
    for lease in leases:
        b.release(lease)


@cappable
def test_dials_that_hang_leave_half_of_the_places_to_others(rig, other, budget_of):
    budget = budget_of(6)
    gates = [rig.backend.hang("connect") for _ in range(3)]
    waiting = [actor.start_acquire() for actor in rig.start(6, budget=budget)]
    for gate in gates:
        gate.reached()
    eventually(lambda: rig.pool.metrics().waits_at_backend >= 3)
    other.backend = Backend()
    other.start(budget=budget).use(3)
    assert other.pool.close(PATIENCE)
    assert rig.backend.peak_dials == 3
    rig.pool._runner.shut(None, None, None)
    assert all(each.exception(PATIENCE) for each in waiting)


@pytest.mark.kinds("threads")
def test_callers_who_have_been_served_take_no_more_places(rig, other, budget_of, monkeypatch):
    monkeypatch.setattr("shardpool._core.shrinker.UNNEEDED_AFTER", 100)
    budget = budget_of(1)
    a, b = rig.start(budget=budget), other.start(budget=budget)
    for actor in a, b, a:
        actor.use()
    assert other.pool._runner.demand().need == 0


def test_the_work_grows_as_the_tenants_do(monkeypatch):
    async def crowd(tenants):
        budget = Budget(4)

        async def query(pool):
            async with pool, pool.acquire():
                pass

        manager = make_manager(Backend(), awaiting=True)
        await asyncio.gather(*(query(AsyncPool(manager, budget=budget)) for _ in range(tenants)))

    asked, involved = [], Ledger.involved
    monkeypatch.setattr(
        Ledger, "involved", lambda *args: asked.append(involved(*args)) or asked[-1]
    )
    asyncio.run(crowd(100))
    assert 4 < max(map(len, filter(None, asked))) <= 20


@pytest.mark.parametrize("limit", [{"max_total": 2}, {"budget": Budget(2)}])
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_a_loop_that_is_closed_abruptly_frees_its_places_by_ending_its_sessions(limit):
    async def job():
        async with pool.acquire() as conn:
            kept.append(conn)

    kept = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        pool = AsyncPool(streams.TCP(*server.getsockname()), **limit)
        (loop := asyncio.new_event_loop()).run_until_complete(job())
        loop.close()
        eventually(lambda: pool.metrics().closed == 1)
        with server.accept()[0] as session:
            assert session.recv(1, socket.MSG_DONTWAIT) == b""
    kept.clear()
    loop = pool = None
    gc.collect()


@pytest.mark.kinds("threads")
def test_a_caller_who_will_not_queue_gets_anothers_idle_place(rig, other, budget_of):
    budget = budget_of(1)
    rig.start(budget=budget).use()
    other.start(budget=budget)
    adapters.acquire(other.pool, 0).release()


@cappable
@pytest.mark.parametrize("option", [{"acquire_timeout": 0}, {"max_waiters": 0}])
def test_callers_who_are_turned_away_get_places_for_the_next(rig, other, budget_of, option):
    budget = budget_of(3)
    a, b = rig.start(budget=budget, **option), other.start(budget=budget)
    leases = [a.acquire(PATIENCE)]
    b.use(2)

    def attempt():
        if not (acquiring := a.start_acquire()).exception(PATIENCE):
            leases.append(acquiring.result())
        return len(leases) == 3

    eventually(attempt)
    for lease in leases:
        a.release(lease)


@pytest.mark.kinds("threads")
def test_a_need_that_lingers_keeps_nobody_from_free_places(rig, other, budget_of, monkeypatch):
    monkeypatch.setattr("shardpool._core.shrinker.UNNEEDED_AFTER", 100)
    budget = budget_of(4)
    a, b = rig.start(budget=budget, max_waiters=0), other.start(budget=budget)
    leases = [a.acquire() for _ in range(4)]
    with pytest.raises(PoolTimeout):
        b.acquire(0.01)
    for lease in leases:
        a.discard(lease)
    eventually(lambda: budget._ledger().ceiling is None and rig.pool._runner._share.target > 4)
    a.use(2)


@pytest.mark.kinds("bound-loops")
def test_a_loop_that_is_not_running_gives_up_its_idle_places(rig, other, budget_of):
    budget = budget_of(1)
    rig.start(0, budget=budget)
    with asyncio.Runner() as stopped:
        stopped.run(visit(rig.pool, rig.backend)).home = None
        other.start(budget=budget).use()


def test_the_thread_ends_with_the_last_pool(budget_of):
    def threads():
        return {each for each in threading.enumerate() if each.name == "shardpool-budget"}

    before, budget = threads(), budget_of(1)
    for _ in range(2):
        with Pool(make_manager(Backend()), budget=budget) as pool:
            assert threads() <= before
            pool.acquire().release()
            assert len(threads() - before) == 1
        eventually(lambda: threads() <= before)


def test_a_place_is_kept_until_the_server_has_hung_up(monkeypatch):
    monkeypatch.setattr("shardpool._pools.flows.jobs.HANG_UP_WAIT", 100)

    class Polite(TCP):
        def disconnect(self, conn):
            conn.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        pool = Pool(Polite(*server.getsockname()), budget=Budget(1))
        pool.acquire().release()
        with server.accept()[0] as session:
            assert not pool.close(wait=0)
            assert session.recv(1) == b""
            assert pool.metrics().closed == 0
        assert pool.close(wait=PATIENCE)


def test_a_fork_waits_for_a_dial_whose_socket_its_child_could_not_let_go_of(tmp_path):
    printed = run_script(f"""
        import os, threading
        from shardpool import Budget, Pool
        from shardpool._runtime import sockets
        from tests.support.backend import Backend, make_manager
        from tests.support.threads import eventually

        sockets.FORK_WAIT = 30
        gate = (backend := Backend()).hang("connect")
        pool = Pool(make_manager(backend), budget=Budget(1, path={str(tmp_path)!r}))
        threading.Thread(target=lambda: pool.acquire().release()).start()
        gate.reached()
        threading.Thread(target=lambda: (eventually(sockets._forks), gate.open())).start()
        if not os.fork():
            os.write(1, b"%d" % len(backend.conns))
            os._exit(0)
        os.wait()
    """)
    assert printed == "1"


@cappable
def test_a_dial_waits_for_a_fork_that_has_begun(rig, tmp_path, monkeypatch):
    class Forking(list):
        def __bool__(self):
            looks.append(rig.backend.calls["connect"])
            return len(looks) < 3

    looks = []
    monkeypatch.setattr("shardpool._runtime.sockets._forks", Forking)
    rig.start(budget=Budget(1, path=tmp_path)).use()
    assert looks == [0, 0, 0]


def test_options():
    assert (
        AsyncPool(make_manager(Backend(), awaiting=True), budget=Budget(90)).config.max_size == 90
    )
    with pytest.raises(TypeError, match="budget must be a Budget"):
        Pool(make_manager(Backend()), budget=90)
    with pytest.raises(ValueError, match="above the budget's limit"):
        Pool(make_manager(Backend()), budget=Budget(2), min_total=3)
    with pytest.raises(ValueError, match="budget cannot be used with a thread_bound"):
        Pool(make_manager(Backend(), thread_bound=True), budget=Budget(2))
