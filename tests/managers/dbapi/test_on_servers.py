"""`DBAPI` on a driver other than sqlite3."""

from contextlib import suppress

import pg8000.dbapi
import psycopg
import pymysql
import pytest

from shardpool import Pool, PoolError
from shardpool.managers.dbapi import DBAPI
from tests.support.mysql import column
from tests.support.threads import on_threads, wait_for_input

pytestmark = pytest.mark.servers

DRIVERS = [psycopg, pg8000.dbapi]


def connect(driver, db):
    return driver.connect(**{"dbname" if driver is psycopg else "database": db.name}, **db.login())


@pytest.fixture
def pool(db):
    pool = Pool(DBAPI(lambda: connect(pg8000.dbapi, db)), max_total=4)
    yield pool
    assert pool.close(wait=10)


def insert(pool, n):
    with pool.acquire() as conn:
        conn.cursor().execute("insert into items values (%s)", [n])


def test_32_threads_commit_on_4_connections(db, pool):
    on_threads(32, lambda index: [insert(pool, index * 5 + n) for n in range(5)])
    assert pool.metrics().created <= 4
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

    insert(pool, 3)
    assert (db.items(), pool.metrics().created) == ([3], 1)


def test_a_notification_that_came_while_idle_is_delivered(db):
    manager = DBAPI(lambda: connect(pg8000.dbapi, db), clean_session=False)
    with Pool(manager) as pool:
        with pool.acquire() as conn:
            conn.cursor().execute("listen news")
            sock = conn._usock
        db.query("notify news, 'hello'")
        wait_for_input(sock)
        with pool.acquire() as conn:
            assert [payload for _, _, payload in conn.notifications] == ["hello"]


def test_a_close_frees_the_descriptor_without_waiting_for_a_collection(pool):
    lease = pool.acquire()
    sock, _file_not_yet_collected = lease.conn._usock, lease.conn._sock
    lease.discard()
    assert pool.close(wait=10)
    assert sock.fileno() == -1


def attempt(conn, sql):
    with suppress(Exception):
        conn.cursor().execute(sql)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_block_that_lost_writes_raises_and_any_other_ends_quietly(db, driver):
    with Pool(DBAPI(lambda: connect(driver, db))) as pool:
        for fault in "select 1 / 0", "select pg_terminate_backend(pg_backend_pid())":
            with pytest.raises(PoolError, match="lost at an error"), pool.acquire() as conn:
                conn.cursor().execute("insert into items values (1)")
                attempt(conn, fault)
        with pool.acquire() as conn:
            attempt(conn, "insert into items values (1 / 0)")
        with pool.acquire() as conn:
            for sql in "insert into items values (2)", "savepoint a", "oops", "rollback to a":
                attempt(conn, sql)
    assert db.items() == [2]


def test_the_blocks_of_psycopg_are_understood(db):
    with Pool(DBAPI(lambda: connect(psycopg, db))) as pool:
        with pool.acquire() as conn:
            conn.execute(psycopg.sql.SQL("insert into items values ({})").format(1))
            with suppress(psycopg.Error), conn.transaction():
                conn.execute("select 1 / 0")
        with pytest.raises(PoolError, match="division by zero"), pool.acquire() as conn:
            with conn.cursor().copy("copy items from stdin") as copy:
                copy.write_row([2])
            attempt(conn, "select 1 / 0")
        assert (db.items(), pool.metrics().created) == ([1], 1)
        with pool.acquire() as conn, pytest.warns(ResourceWarning):
            conn.cursor("held", withhold=True).execute("select 1")
        with pool.acquire() as conn:
            assert column(conn, "select name from pg_cursors") == []


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_session_is_replaced_only_if_it_was_changed(db, driver):
    db.query("create function enter() returns text as $$ select set_config('a.b', 'c', false) $$ "
             "language sql")  # fmt: skip
    with Pool(DBAPI(lambda: connect(driver, db))) as pool:
        for sql, created in ("select count(*), now() from items", 1), ("select enter()", 2):
            with pool.acquire() as conn:
                conn.cursor().execute(sql)
            with pool.acquire() as conn:
                assert column(conn, "select current_setting('a.b', true)") == [None]
            assert pool.metrics().created == created


def test_mysql_loses_nothing_silently_and_passes_no_variable_on(mysql_db):
    with Pool(DBAPI(lambda: pymysql.connect(**mysql_db.login()))) as pool:
        with pool.acquire() as conn:
            column(conn, "insert into items values (1), (2)")
            attempt(conn, "insert into items values (1)")
        for sql in "select @tenant := 5", "select get_lock('a', 0)", "/*!50000 set @tenant = 5 */":
            with pool.acquire() as conn:
                column(conn, sql)
            with pool.acquire() as conn:
                assert column(conn, "select @tenant") == [None]
                assert column(conn, "select is_used_lock('a') <=> connection_id()") == [0]
        assert pool.metrics().created == 4
        with pytest.raises(PoolError, match="not committed"), pool.acquire() as conn:
            column(conn, "insert into items values (3)")
            mysql_db.kill_sessions()
            attempt(conn, "select 1")
    assert mysql_db.items() == [1, 2]


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_begin_hook_overrides_autocommit_for_one_lease(db, driver):
    def autocommitting():
        conn = connect(driver, db)
        conn.autocommit = True
        return conn

    manager = DBAPI(autocommitting)
    with Pool(manager) as pool:
        for n, begins, fails in (1, True, True), (2, True, False), (3, False, True):
            with suppress(KeyError), pool.acquire() as conn:
                if begins:
                    manager.begin(conn)
                conn.cursor().execute(f"insert into items values ({n})")
                if fails:
                    raise KeyError
    assert db.items() == [2, 3]


def test_a_ping_starts_no_thread_and_opens_no_descriptor(db, monkeypatch):
    def refuse(*args):
        raise OSError("at the limit")

    with Pool(DBAPI(lambda: connect(psycopg, db), ping_after=0)) as pool:
        insert(pool, 1)
        with monkeypatch.context() as patch:
            for name in "threading.Thread.start", "os.dup", "socket.dup":
                patch.setattr(name, refuse)
            insert(pool, 2)
        assert pool.metrics().closed == 0
