"""What `DBAPI` adds for drivers other than sqlite3, whose transactions test_sqlite.py covers."""

import sqlite3
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from shardpool import Pool
from shardpool.managers.dbapi import DBAPI


def memory():
    return sqlite3.connect(":memory:", check_same_thread=False)


@pytest.fixture
def pool_of():
    pools = []
    yield lambda manager: pools.append(Pool(manager)) or pools[-1]
    assert all(pool.close(wait=10) for pool in pools)


def test_what_connect_set_up_outlasts_the_first_rollback(pool_of):
    def connect():
        conn = memory()
        conn.execute("create table t (n)")
        conn.execute("insert into t values (1)")
        return conn

    pool = pool_of(DBAPI(connect))
    lease = pool.acquire()
    lease.conn.execute("insert into t values (2)")
    lease.release()
    with pool.acquire() as conn:
        assert isinstance(conn, sqlite3.Connection)
        assert conn.execute("select n from t").fetchall() == [(1,)]


@pytest.mark.parametrize(("ping_after", "created"), [(0, 2), (3600, 1), (None, 1)])
def test_a_ping_finds_a_connection_that_died_while_idle(pool_of, ping_after, created):
    opened = []
    pool = pool_of(DBAPI(lambda: opened.append(memory()) or opened[-1], ping_after=ping_after))
    for _ in range(2):
        pool.acquire().release()
    opened[0].close()
    pool.acquire().release()
    assert pool.metrics().created == created


@pytest.mark.parametrize(
    ("error", "poisoned"),
    [
        (KeyError, 0),
        (sqlite3.IntegrityError, 0),
        (sqlite3.OperationalError, 1),
        (sqlite3.InterfaceError, 1),
    ],
)
def test_only_a_fault_in_the_connection_costs_it(pool_of, error, poisoned):
    pool = pool_of(DBAPI(memory))
    with pytest.raises(error), pool.acquire():
        raise error
    assert pool.metrics().poisoned == poisoned


def test_an_error_that_interrupts_the_drivers_own_code_costs_the_connection(pool_of):
    class Interrupted:
        commit = rollback = close = cursor = lambda self: None

        def query(self):
            raise TimeoutError  # As a signal handler would, in the middle of a read.

    pool = pool_of(DBAPI(Interrupted))
    with pytest.raises(TimeoutError), pool.acquire() as conn:
        conn.query()
    assert pool.metrics().poisoned == 1


def test_autocommit_is_put_back_where_it_is_a_method(pool_of):
    class LikeMySQL:
        commit = rollback = close = cursor = lambda self: None
        mode = False

        def autocommit(self, mode):
            self.mode = mode

        def get_autocommit(self):
            return self.mode

    pool = pool_of(DBAPI(LikeMySQL))
    with pool.acquire() as first:
        first.autocommit(True)
    with pool.acquire() as conn:
        assert conn.get_autocommit() is False
    assert pool.metrics().created == 1


def test_default_sqlite3_connections_work_when_thread_bound(pool_of):
    pool = pool_of(DBAPI(lambda: sqlite3.connect(":memory:"), thread_bound=True))
    for _ in range(2):
        with suppress(KeyError), pool.acquire() as conn:
            conn.execute("select 1")
            raise KeyError
    assert pool.metrics().created == 1


def test_a_connection_or_a_url_in_place_of_a_function_is_explained():
    with closing(memory()) as conn:
        for wrong in conn, "mysql://user:hunter2@localhost":
            with pytest.raises(TypeError, match="connect must be a function") as caught:
                DBAPI(wrong)
            assert "hunter2" not in str(caught.value)
    with pytest.raises(TypeError, match="ping must be a statement"):
        DBAPI(memory, ping=True)


class NotSupportedError(Exception):
    pass


def unsupported(self):
    raise NotSupportedError


class Minimal:
    """Has only what PEP 249 requires."""

    commit = close = lambda self: None

    def cursor(self):
        return SimpleNamespace(execute=len, description=None, close=lambda: None)


@pytest.mark.parametrize(
    "members",
    [
        {},
        {"rollback": unsupported},
        {"rollback": property(unsupported)},
        {"autocommit": property(unsupported)},
        {"errorhandler": property(unsupported)},
    ],
)
def test_a_driver_may_leave_out_what_is_optional(pool_of, members):
    pool = pool_of(DBAPI(type("Connection", (Minimal,), members), ping_after=0))
    for _ in range(3):
        with pool.acquire():
            pass
    assert pool.metrics().created == 1


def test_an_open_transaction_that_cannot_be_rolled_back_costs_the_connection(pool_of):
    members = {"rollback": unsupported, "in_transaction": True}
    pool = pool_of(DBAPI(type("Connection", (Minimal,), members)))
    pool.acquire().release()
    assert pool.metrics().reset_failures == 1


class Handled(Minimal):
    commit_fails = False

    def __init__(self):
        self.errorhandler = self.own_handler

    def own_handler(self, connection, cursor, errorclass, errorvalue):
        raise errorclass(errorvalue)

    def commit(self):
        if self.commit_fails:
            self.errorhandler(self, None, KeyError, "not committed")


def test_each_connection_gets_its_own_errorhandler_back(pool_of):
    opened = []
    pool = pool_of(DBAPI(lambda: opened.append(Handled()) or opened[-1]))
    for lease in [pool.acquire(), pool.acquire()]:
        lease.conn.errorhandler = print
        lease.release()
    assert [conn.errorhandler for conn in opened] == [conn.own_handler for conn in opened]


def test_a_borrowers_errorhandler_cannot_hide_a_failed_commit(pool_of):
    with pytest.raises(KeyError), pool_of(DBAPI(Handled)).acquire() as conn:
        conn.errorhandler, conn.commit_fails = lambda *ignored: None, True
