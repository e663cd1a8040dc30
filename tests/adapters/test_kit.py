"""The parts of `shardpool.adapters` that act on a pool, or read a driver's socket."""

import io
import os
import socket

import pytest

from shardpool import Meta, PoolError, PoolTimeout, adapters
from shardpool._engine import advance_clock
from tests.support.threads import PATIENCE

threads = pytest.mark.kinds("threads")


@pytest.mark.kinds("threads", "loops")
def test_a_timeout_of_0_waits_for_a_dial_but_not_for_a_return(rig):
    a, b = rig.start(2, max_total=1)
    dial = rig.backend.hang("connect")
    acquiring = a.start(adapters.acquire, rig.pool, 0)
    rig.expect(pending=1)
    with pytest.raises(PoolTimeout, match="max_total"):
        b.do(adapters.acquire, rig.pool, 0)
    dial.open()
    a.release(acquiring.result(PATIENCE))


@threads
@pytest.mark.parametrize("who_closes", ["the caller", "another"])
def test_a_timeout_of_0_waits_for_the_place_of_a_connection_that_is_closing(rig, who_closes):
    a, b = rig.start(2, max_total=1)
    close = rig.backend.hang("disconnect")
    if who_closes == "another":
        b.start_end(b.acquire(), "discard")
        close.reached()
    else:
        a.use()
        advance_clock(601)
    acquiring = a.start(adapters.acquire, rig.pool, 0)
    rig.expect(waiting=1)
    close.open()
    a.release(acquiring.result(PATIENCE))


@threads
@pytest.mark.parametrize("limit", ["max_total", "max_size"])
def test_a_timeout_of_0_does_not_wait_for_ever_on_a_close(rig, limit):
    a, b = rig.start(2, **{limit: 1})
    lease = a.acquire() if limit == "max_size" else None
    close = rig.backend.hang("disconnect")
    b.exit(b.acquire(), KeyboardInterrupt())
    close.reached()
    with pytest.raises(PoolTimeout, match=limit):
        a.do(adapters.acquire, rig.pool, 0)
    if lease:
        a.release(lease)


@pytest.mark.kinds("threads", "loops")
def test_a_drain_closes_idle_connections_now_and_leased_ones_on_return(rig):
    a, b = rig.start(2)
    lease = a.acquire()
    b.use(2)
    b.do(adapters.drain, rig.pool)  # Only its own loop closes an async connection at once.
    assert rig.backend.open == [lease.conn]
    a.release(lease)
    assert not rig.backend.open
    a.use()


@pytest.mark.kinds("bound-threads")
def test_a_commit_that_would_not_happen_here_and_now_is_refused(rig):
    a = rig.start()
    lease = a.acquire()
    with pytest.raises(PoolError, match="thread_bound"):
        adapters.require_commit(lease)
    with lease.begin_op(), pytest.raises(PoolError, match="begin_op"):
        a.do(adapters.require_commit, lease)
    a.do(adapters.require_commit, lease)
    a.release(lease)


def raising(error):
    def fileno():
        raise error

    return fileno


def pings(fileno, idle_for):
    conn, pinged = type("Driver", (), {"fileno": staticmethod(fileno)})(), []
    adapters.check_connection(conn, Meta(9, idle_for, 1, 0, None), pinged.append, 1)
    return len(pinged)


def test_a_connection_is_pinged_early_only_if_its_socket_has_news():
    near, far = socket.socketpair()
    with near, far, open(os.devnull) as file:
        no_socket = [
            file.fileno,
            object,
            raising(io.UnsupportedOperation),
            raising(NotImplementedError),
        ]
        for fileno in (near.fileno, *no_socket):
            assert (pings(fileno, 0), pings(fileno, 2)) == (0, 1)
        far.send(b"?")
        for fileno in (near.fileno, lambda: -1, raising(ConnectionError)):
            assert pings(fileno, 0) == 1
