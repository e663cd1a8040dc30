"""How a lease ends, and what becomes of its connection."""

import asyncio
import gc
from concurrent.futures import wait
from contextlib import nullcontext

import pytest

from shardpool import AsyncManager, AsyncPool, Manager, Pool, PoolError
from shardpool._engine import advance_clock
from tests.support.backend import CHECKS, Fault
from tests.support.rig import CAPPABLE
from tests.support.threads import PATIENCE, eventually, on_new_thread


def holding(actor):
    lease = actor.acquire()
    return lease, lease.conn


def test_a_clean_exit_commits_and_then_resets(rig):
    a = rig.start(hooks=CHECKS)
    lease, conn = holding(a)
    assert not a.exit(lease)
    assert conn.calls == ["commit", "reset"]
    rig.expect(idle=1)


def test_release_never_commits_and_a_lease_ends_once(rig):
    a = rig.start(hooks=CHECKS)
    lease, conn = holding(a)
    a.release(lease)
    again = a.acquire()
    a.do(lease.release)
    a.do(lease.discard)
    a.do(getattr(lease, a.exit_method), None, None, None)
    for call in (lambda: lease.conn, lease.take, lease.begin_op):
        with pytest.raises(PoolError, match="ended"):
            call()
    assert conn.calls == ["reset", "recycle"]
    rig.expect(idle=0, live=1)
    a.release(again)


@pytest.mark.parametrize("vouches", [False, True, Fault()], ids=repr)
def test_an_exception_poisons_unless_the_manager_vouches(rig, vouches):
    a = rig.start(hooks=CHECKS)
    rig.backend.vouches = vouches
    lease, conn = holding(a)
    assert not a.exit(lease, LookupError())
    kept = vouches is True
    assert conn.calls == ["reset" if kept else "disconnect"]
    rig.expect(poisoned=not kept, idle=kept)


@pytest.mark.parametrize("error", [KeyboardInterrupt, asyncio.CancelledError, GeneratorExit])
def test_an_interruption_always_poisons(rig, error):
    a = rig.start(hooks=CHECKS)
    rig.backend.vouches = True
    lease, conn = holding(a)
    a.exit(lease, error())
    assert a.use() != [conn]
    rig.expect(poisoned=1, closed=1)
    assert conn.calls == ["disconnect"]


@pytest.mark.parametrize("vouches", [False, True])
def test_a_failed_commit_reaches_the_caller_and_is_judged_like_the_block(rig, vouches):
    a = rig.start(hooks=CHECKS)
    rig.backend.vouches = vouches
    rig.backend.fail("commit", error=(error := Fault()))
    lease, conn = holding(a)
    assert a.start_exit(lease).exception(PATIENCE) is error
    assert conn.calls == ["commit", "reset" if vouches else "disconnect"]


def test_a_failed_reset_closes_the_connection_quietly(rig, caplog):
    a = rig.start(hooks=CHECKS)
    rig.backend.fail("reset")
    rig.backend.fail("disconnect")
    [conn] = a.use()
    rig.expect(closed=1, live=0)
    assert conn.closed
    assert "reset raised Fault" in caplog.text
    assert "disconnect raised Fault" in caplog.text


@pytest.mark.kinds("threads", "bound-threads")
@pytest.mark.parametrize("hook", CHECKS)
@pytest.mark.parametrize("leak_timeout", [None, 99], ids=["hit path", "slow path"])
def test_an_interruption_inside_a_hook_propagates_and_closes(rig, hook, leak_timeout):
    a = rig.start(hooks=CHECKS, max_size=1, leak_timeout=leak_timeout)
    [conn] = a.use()
    rig.backend.fail(hook, error=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        a.exit(a.acquire())
    assert a.use() != [conn]


@pytest.mark.parametrize("hooks", [(), CHECKS])
def test_an_open_operation_poisons_and_is_not_committed(rig, hooks):
    a = rig.start(hooks=hooks)
    rig.backend.vouches = True
    lease, conn = holding(a)
    finished, _unfinished = lease.begin_op(), lease.begin_op()
    finished.complete_op()
    finished.complete_op()
    with pytest.raises(PoolError, match="not committed") if hooks else nullcontext():
        a.exit(lease)
    assert conn.calls == ["disconnect"]
    rig.expect(poisoned=1)


def test_an_operation_completes_only_on_a_clean_exit(rig):
    a = rig.start()
    lease = a.acquire()
    with lease.begin_op():
        pass
    a.release(lease)
    rig.expect(poisoned=0, idle=1)
    lease = a.acquire()
    with pytest.raises(TimeoutError), lease.begin_op():
        raise TimeoutError
    a.release(lease)
    rig.expect(poisoned=1, idle=0)


def test_discard_has_closed_the_connection_when_it_returns(rig):
    a = rig.start(hooks=CHECKS)
    lease, conn = holding(a)
    a.discard(lease)
    assert conn.calls == ["disconnect"]
    rig.expect(closed=1, poisoned=0)


def test_a_taken_connection_is_forgotten_and_left_open(rig):
    a = rig.start(max_size=1)
    conn = a.acquire().take()
    assert a.use() != [conn]
    rig.finish()
    assert not conn.closed
    rig.expect(taken=1, leaked=0)


def test_a_dropped_lease_is_reported_and_its_connection_left_open(rig, caplog):
    a = rig.start(max_size=1)
    conn = a.acquire().conn
    eventually(lambda: (gc.collect(), rig.pool.metrics().leaked)[1])
    assert a.use() != [conn]
    rig.expect(taken=1, leaked=1)
    assert not conn.closed
    eventually(lambda: "leaked" in caplog.text)


def test_a_leak_is_seen_at_once_after_a_rejected_connection():
    class Picky(Manager):
        def connect(self):
            return object()

        def recycle(self, conn, meta):
            raise Fault

    def leak():
        pool.acquire().release()
        pool.acquire()
        return pool.metrics().leaked

    with Pool(Picky()) as pool:
        assert on_new_thread(leak) == 1


def test_a_lease_held_too_long_is_logged_once_with_its_stack(rig, caplog):
    a = rig.start(leak_timeout=100, reap_interval=0.005)
    a.use(2)
    lease = a.acquire()
    advance_clock(101)
    eventually(lambda: "leak_timeout" in caplog.text)
    a.release(lease)
    rig.finish()
    assert caplog.text.count("leak_timeout") == 1
    assert "actors.py" in caplog.text


def test_a_lease_released_elsewhere_stays_with_its_shard(rig):
    a, b = rig.start(2, hooks=CHECKS)
    lease, conn = holding(a)
    b.exit(lease)
    assert a.use() == [conn]
    assert conn.calls[:2] == ["commit", "reset"]
    assert b.local() == (0, 0)


def test_a_lease_discarded_elsewhere_frees_its_shard(rig):
    a, b = rig.start(2, max_size=1)
    lease, conn = holding(a)
    b.discard(lease)
    assert a.use() != [conn]


@pytest.mark.kinds(*CAPPABLE)
def test_a_commit_that_fails_elsewhere_reaches_the_releaser(rig):
    a, b = rig.start(2, hooks=CHECKS)
    rig.backend.fail("commit")
    with pytest.raises(Fault):
        b.exit(a.acquire())


@pytest.mark.kinds("bound-threads")
def test_a_bound_commit_that_fails_later_is_logged(rig, caplog):
    a, b = rig.start(2, hooks=CHECKS)
    rig.backend.fail("commit")
    b.exit(a.acquire())
    a.use()
    assert "released elsewhere raised Fault" in caplog.text


def test_two_racing_releases_make_one_return(rig):
    a, b = rig.start(2, hooks=CHECKS, max_size=1)
    for _ in range(50):
        lease, conn = holding(a)
        wait([a.start_end(lease), b.start(lease.release)], PATIENCE)
    a.use()
    assert conn.calls.count("reset") == 51
    assert a.local() == (1, 1)


def test_a_lease_serves_one_block(rig):
    a = rig.start(hooks=CHECKS)
    lease = a.acquire()
    enter = lease.__aenter__ if rig.awaiting else lease.__enter__
    assert a.do(enter) is lease.conn
    with pytest.raises(PoolError, match="already in a `with` block"):
        a.do(enter)
    rig.expect(live=1, idle=0)
    a.exit(lease)
    assert rig.backend.calls["commit"] == 1


class Renewing:
    """Each borrower gets a list that holds the session, and that `renew` empties."""

    fails = False

    def renew(self, conn):
        if self.fails:
            raise Fault
        return [conn.pop()]

    def survives(self, conn, error):
        return True


class BlockingRenewing(Renewing, Manager):
    def connect(self):
        return [object()]


class AsyncRenewing(Renewing, AsyncManager):
    async def connect(self):
        return [object()]


@pytest.mark.parametrize("end", ["exit", "error", "release", "elsewhere", "discard"])
def test_however_a_lease_ends_its_object_is_renewed(end):
    with Pool(BlockingRenewing(), max_total=1) as pool:
        lease = pool.acquire()
        kept, session = lease.conn, lease.conn[0]
        {
            "exit": lambda: lease.__exit__(None, None, None),
            "error": lambda: lease.__exit__(Fault, Fault(), None),
            "elsewhere": lambda: on_new_thread(lease.release),
        }.get(end, getattr(lease, end, None))()
        assert kept == []
        with pool.acquire() as conn:
            assert (conn == [session]) == (end != "discard")


def test_what_is_taken_is_not_renewed():
    with Pool(BlockingRenewing()) as pool:
        assert pool.acquire().take()


def test_a_connection_that_cannot_be_renewed_is_closed_and_the_block_raises():
    async def main():
        async with AsyncPool(manager := AsyncRenewing()) as pool:
            async with pool.acquire() as first:
                pass
            manager.fails = True
            with pytest.raises(Fault):
                async with pool.acquire() as second:
                    assert second
            return first, pool.metrics().poisoned

    assert asyncio.run(main()) == ([], 1)


@pytest.mark.kinds("threads", "loops")
@pytest.mark.parametrize("how", ["discard", "raise"])
def test_a_renew_that_raises_closes_the_connection_however_the_lease_ends(rig, how):
    def renew(conn):
        raise Fault

    a = rig.start()
    rig.pool._runner.hooks.renew, rig.backend.vouches = renew, True
    conn = (lease := a.acquire()).conn
    ending = a.start_exit(lease, LookupError()) if how == "raise" else a.start_end(lease, how)
    assert type(ending.exception(PATIENCE)) is Fault
    eventually(lambda: conn.closed)
