"""`DBAPI` on a driver other than sqlite3."""

import pg8000.dbapi
import psycopg
import pytest

from shardpool import Pool, PoolError
from shardpool.adapters import require_commit
from shardpool.managers.dbapi import DBAPI
from tests.integration.helpers import on_threads, wait_for_input


@pytest.fixture
def pool(db):
    def connect():
        return pg8000.dbapi.connect(database=db.name, **db.login())

    pool = Pool(DBAPI(connect), max_total=4)
    yield pool
    assert pool.close(wait=10)


def insert(pool, n):
    with pool.acquire() as conn:
        conn.cursor().execute("insert into items values (%s)", [n])
    return conn


def test_32_threads_commit_on_4_connections(db, pool):
    used = on_threads(32, lambda index: {insert(pool, index * 5 + n) for n in range(5)})
    assert len(set().union(*used)) <= 4
    assert db.items() == list(range(160))


def test_the_next_borrower_starts_clean(db, pool):
    with pytest.raises(pg8000.dbapi.DatabaseError), pool.acquire() as first:
        first.cursor().execute("insert into items values (1)")
        first.cursor().execute("select 1 / 0")
    with pool.acquire() as conn:
        conn.autocommit = True
    lease = pool.acquire()
    lease.conn.cursor().execute("insert into items values (2)")
    lease.release()

    assert insert(pool, 3) is first
    assert db.items() == [3]


def test_a_notification_that_came_while_idle_is_delivered(db, pool):
    with pool.acquire() as first:
        first.cursor().execute("listen news")
    db.query("notify news, 'hello'")
    wait_for_input(first._usock)
    with pool.acquire() as conn:
        assert conn is first
        assert [payload for _, _, payload in conn.notifications] == ["hello"]


def test_a_close_frees_the_descriptor_without_waiting_for_a_collection(pool):
    lease = pool.acquire()
    sock, _file_not_yet_collected = lease.conn._usock, lease.conn._sock
    lease.discard()
    assert pool.close(wait=10)
    assert sock.fileno() == -1


@pytest.mark.parametrize("driver", [psycopg, pg8000.dbapi])
def test_a_failed_transaction_cannot_pass_for_a_commit(db, driver):
    name = {"dbname" if driver is psycopg else "database": db.name}
    with Pool(DBAPI(lambda: driver.connect(**name, **db.login()))) as pool:
        lease = pool.acquire()
        with pytest.raises((PoolError, driver.InterfaceError), match="fail"), lease as conn:
            conn.cursor().execute("insert into items values (1)")
            with pytest.raises(driver.DatabaseError):
                conn.cursor().execute("select 1 / 0")
            require_commit(lease)
    assert db.items() == []
