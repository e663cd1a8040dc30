"""`Manager.fast_path`: hooks are skipped only by the native engine, and only when it allows."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import shardpool
from shardpool import AsyncManager, AsyncPool, FastPath, Manager, Pool
from shardpool._engine import advance_clock

ALL = ["recycle", "commit", "reset"]


def unless_skipped(*hooks):
    return list(hooks) if shardpool.engine == "native" else ALL


class Conn:
    def __init__(self):
        self.near, self.far = socket.socketpair()
        self.clean = True

    def is_clean(self):
        if isinstance(self.clean, Exception):
            raise self.clean
        return self.clean

    def close(self):
        self.near.close()
        self.far.close()


class Noting(Manager):
    def __init__(self):
        self.calls = []

    def connect(self):
        return Conn()

    def recycle(self, conn, meta):
        self.calls.append("recycle")

    def commit(self, conn):
        self.calls.append("commit")

    def reset(self, conn):
        self.calls.append("reset")

    def fast_path(self, conn):
        return FastPath(conn.near.fileno(), 60, Conn.is_clean)


def calls_after(change, manager=None):
    """The hooks that a hit calls, once `change` has been made to its idle connection."""
    manager = manager or Noting()
    with Pool(manager) as pool:
        with pool.acquire() as conn:
            pass
        change(conn)
        manager.calls.clear()
        with pool.acquire():
            pass
    return manager.calls


def test_a_quiet_and_clean_connection_needs_no_hook():
    assert calls_after(id) == unless_skipped()


@pytest.mark.parametrize(
    "change",
    [
        lambda conn: conn.far.send(b"?"),
        lambda conn: conn.far.close(),
        lambda conn: conn.near.close(),
        lambda conn: advance_clock(61),
    ],
    ids=["input", "hang-up", "closed", "long idle"],
)
def test_one_with_news_or_long_idle_is_checked(change):
    assert calls_after(change) == unless_skipped("recycle")


def test_one_that_is_not_clean_is_committed_and_reset():
    called = calls_after(lambda conn: setattr(conn, "clean", False))
    assert called == unless_skipped("commit", "reset")


@pytest.mark.parametrize("answer", [None, FastPath(-1, 60), FastPath(2**40, 60), "nonsense"])
def test_with_no_usable_answer_every_hook_is_called(answer):
    manager = type("Unsure", (Noting,), {"fast_path": lambda self, conn: answer})()
    assert calls_after(id, manager) == ALL


def test_an_async_is_clean_is_refused_as_its_coroutine_would_pass_for_true(caplog):
    class Mistaken(Noting):
        async def is_clean(self, conn):
            return False

        def fast_path(self, conn):
            return FastPath(conn.near.fileno(), 60, self.is_clean)

    assert calls_after(id, Mistaken()) == ALL
    assert "is_clean must be a plain function" in caplog.text


def test_what_was_said_of_one_connection_does_not_hold_for_what_attach_makes_of_it():
    class Rebuilding(Noting):
        def detach(self, conn):
            return conn

        def attach(self, parked):
            conn = Conn()
            conn.far.send(b"?")
            return conn

    def use():
        with pool.acquire():
            pass

    with Pool(manager := Rebuilding(), max_total=1) as pool:
        with pool.acquire() as first:
            pass
        with ThreadPoolExecutor(1) as other:
            other.submit(use).result()
            manager.calls.clear()
            other.submit(use).result()
    first.close()
    assert manager.calls == ALL


@pytest.mark.parametrize("hook", ALL)
def test_a_hook_that_is_overridden_or_patched_is_never_skipped(hook, monkeypatch):
    def wrapper(*args):
        return original(*args)

    original = getattr(Noting, hook)
    assert calls_after(id, type("Sub", (Noting,), {hook: wrapper})()) == ALL
    setattr(manager := Noting(), hook, partial(wrapper, manager))
    assert calls_after(id, manager) == ALL
    monkeypatch.setattr(Noting, hook, wrapper)
    assert calls_after(id) == ALL


def test_if_is_clean_raises_the_work_is_committed_or_the_caller_hears():
    with Pool(manager := Noting()) as pool:
        try:
            with pool.acquire() as conn:
                conn.clean = LookupError()
        except LookupError:
            assert (manager.calls, pool.metrics().live) == ([], 0)
        else:
            assert (manager.calls, shardpool.engine) == (["commit", "reset"], "atomics")


def test_an_async_pool_skips_alike():
    class Awaited(AsyncManager):
        async def connect(self):
            return Conn()

        async def recycle(self, conn, meta):
            calls.append("recycle")

        async def commit(self, conn):
            calls.append("commit")

        async def reset(self, conn):
            calls.append("reset")

        fast_path = Noting.fast_path

    async def main():
        async with AsyncPool(Awaited()) as pool:
            for clean in True, True, False:
                calls.clear()
                async with pool.acquire() as conn:
                    conn.clean = clean
                yield calls.copy()

    async def collect():
        return [each async for each in main()]

    calls = []
    assert asyncio.run(collect())[1:] == [unless_skipped(), unless_skipped("commit", "reset")]
