"""A TLS connection that breaks must not break the others that its thread uses.

Python 3.13 and 3.14 keep the error with the thread, and raise it for every read that must wait.
"""

import select
import ssl
from contextlib import suppress

import pytest

from shardpool import Pool
from shardpool.managers.sockets import TCP
from tests.support.tag_server import TagServer, tls_contexts
from tests.support.threads import PATIENCE, on_new_thread

SERVER_TLS, CLIENT_TLS = tls_contexts()


def ask(conn):
    conn.sendall(b"tag\n")
    assert conn.recv(100) == b"tag\n"


class Breakable(TCP):
    def __init__(self, server):
        super().__init__("127.0.0.1", server.port, ssl=CLIENT_TLS, timeout=PATIENCE)
        self.server, self.broken = server, 0

    def connect(self):
        ask(conn := super().connect())  # Reading a session ticket later would hide the fault.
        return conn

    def fail_a_write(self, conn):
        self.server.hang_up(reset=True)
        assert select.select([conn], [], [], PATIENCE)[0]
        self.broken += 1
        conn.sendall(b"tag\n")


@pytest.fixture
def server():
    with TagServer(tls=SERVER_TLS) as server:
        yield server


@pytest.fixture
def bystander():
    """A sound connection to another server, with nothing to read."""
    with TagServer(tls=SERVER_TLS) as server, Breakable(server).connect() as conn:
        conn.setblocking(False)
        yield conn


def assert_sound(conn):
    with pytest.raises(ssl.SSLWantReadError):
        conn.recv(1)


@pytest.mark.parametrize("survives", [False, True])
def test_after_an_error_that_leaves_the_block(server, bystander, survives):
    manager = Breakable(server)
    manager.survives = lambda conn, error: survives
    with Pool(manager) as pool:
        with pytest.raises((ConnectionError, ssl.SSLError)), pool.acquire() as conn:
            manager.fail_a_write(conn)
        assert_sound(bystander)


def test_after_a_discard(server, bystander):
    with Pool(manager := Breakable(server)) as pool:
        lease = pool.acquire()
        try:
            manager.fail_a_write(lease.conn)
        except OSError:
            lease.discard()
        assert pool.metrics().closed == 1
        assert_sound(bystander)


def test_after_an_error_that_a_driver_has_wrapped(server, bystander):
    with Pool(manager := Breakable(server)) as pool:
        with pytest.raises(RuntimeError), pool.acquire() as conn:
            try:
                manager.fail_a_write(conn)
            except OSError:
                raise RuntimeError from None
        assert_sound(bystander)


def test_after_a_block_that_fails_away_from_the_owners_thread(server, bystander):
    def fail():
        with pytest.raises((ConnectionError, ssl.SSLError)), lease as conn:
            manager.fail_a_write(conn)
        assert_sound(bystander)
        return "sound"

    manager = Breakable(server)
    manager.thread_bound = True
    with Pool(manager) as pool:
        lease = pool.acquire()
        assert on_new_thread(fail) == "sound"


def test_after_a_login_that_fails_on_the_owners_thread(server, bystander):
    class Refused(Breakable):
        thread_bound = True

        def connect(self):
            with super().connect() as conn:
                self.fail_a_write(conn)

    with Pool(Refused(server)) as pool:
        with pytest.raises((ConnectionError, ssl.SSLError)):
            pool.acquire()
        assert_sound(bystander)


def test_the_next_checkout_cures_an_error_that_was_caught_in_the_block(server, bystander):
    with Pool(manager := Breakable(server)) as pool:
        with pool.acquire() as conn, suppress(OSError):
            manager.fail_a_write(conn)
        with pool.acquire():
            assert_sound(bystander)


@pytest.mark.parametrize("hook", ["recycle", "commit", "reset"])
def test_after_a_hook_that_fails(server, bystander, hook):
    failing = type("Failing", (Breakable,), {hook: lambda self, conn, *_: self.fail_a_write(conn)})
    with Pool(manager := failing(server)) as pool:
        for _ in range(2):
            with suppress(OSError), pool.acquire():
                pass
        assert manager.broken
        assert_sound(bystander)


def test_after_a_goodbye_that_fails_on_the_owners_thread(server, bystander):
    class Polite(Breakable):
        thread_bound = True

        def disconnect(self, conn):
            with conn:
                self.fail_a_write(conn)

    with Pool(manager := Polite(server)) as pool:
        pool.acquire().release()
    assert manager.broken == 1
    assert_sound(bystander)


def test_an_error_that_the_pool_never_saw_costs_one_sound_connection(server):
    with TagServer(tls=SERVER_TLS) as other, Pool(Breakable(server)) as pool:
        with pool.acquire(), pool.acquire(), pool.acquire():
            pass
        with (outsider := Breakable(other)).connect() as conn, suppress(OSError):
            outsider.fail_a_write(conn)
        with pool.acquire() as conn:
            ask(conn)
        assert pool.metrics().recycle_failures <= 1
        assert server.accepted == 3


def test_other_errors_never_reach_openssl(server, monkeypatch):
    error = ConnectionResetError()
    error.__cause__ = error
    with Pool(TCP("127.0.0.1", server.port)) as pool:
        monkeypatch.delattr(ssl, "SSLContext")
        with pytest.raises(ConnectionResetError), pool.acquire():
            raise error
