import os
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from shardpool import Pool, Reservoir
from shardpool.managers.sqlite import SQLite

# Each is a way to open connections, and a statement that begins a transaction if one is needed.
MODES = [({}, ""), ({"isolation_level": None}, "begin")]
if sys.version_info >= (3, 12):
    MODES += [({"autocommit": True}, "begin"), ({"autocommit": False}, "")]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "app.db"
    with closing(sqlite3.connect(path)) as conn:
        conn.executescript("create table t (n unique); insert into t values (1), (2), (3)")
    return path


@contextmanager
def pooled(manager, **options):
    pool = Pool(manager, **options)
    try:
        yield pool
    finally:
        assert pool.close(wait=10)


def outside(path, sql="select count(*) from t"):
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as conn:
        return conn.execute(sql).fetchall()[0][0]


@pytest.mark.parametrize(("options", "begin"), MODES)
def test_only_a_clean_exit_commits_and_the_connection_is_kept(path, options, begin):
    def insert(conn, n):
        conn.execute(begin)
        conn.execute("insert into t values (?)", (n,))

    with pooled(SQLite(path, **options)) as pool:
        lease = pool.acquire()
        insert(lease.conn, 4)
        lease.release()
        with pytest.raises(KeyError), pool.acquire() as conn:
            insert(conn, 5)
            raise KeyError
        with pytest.raises(sqlite3.IntegrityError), pool.acquire() as conn:
            insert(conn, 6)
            conn.execute("insert into t values (1)")
        with pool.acquire() as conn:
            insert(conn, 7)
        assert outside(path, "select group_concat(n) from t") == "1,2,3,7"
        assert outside(path, "pragma journal_mode") == "wal"
        assert pool.metrics().created == 1


CHANGES = [("isolation_level", None), ("isolation_level", "EXCLUSIVE")]
CHANGES += [("row_factory", sqlite3.Row), ("text_factory", bytes)]
if sys.version_info >= (3, 12):
    CHANGES += [("autocommit", True), ("autocommit", False)]


@pytest.mark.parametrize(("name", "value"), CHANGES)
def test_a_changed_setting_is_put_back_without_committing(path, name, value):
    with pooled(SQLite(path)) as pool:
        lease = pool.acquire()
        first = lease.conn
        default = getattr(first, name)
        setattr(first, name, value)
        if not first.in_transaction:
            first.execute("begin")
        first.execute("insert into t values (4)")
        lease.release()
        with pool.acquire() as conn:
            assert conn is first
            assert getattr(conn, name) == default
            assert not conn.in_transaction
        assert outside(path) == 3


@pytest.mark.parametrize(
    "leave_open",
    [
        lambda conn: conn.execute("select n from t"),
        lambda conn: conn.cursor().execute("select n from t"),
        lambda conn: conn.executescript("").execute("select n from t"),
        lambda conn: conn.blobopen("b", "data", 1, readonly=True),
    ],
)
def test_an_unfinished_read_does_not_hold_the_next_borrower_in_the_past(path, leave_open):
    with pooled(SQLite(path)) as pool:
        with pool.acquire() as conn:
            conn.executescript("create table b (data); insert into b values (x'00')")
        lease = pool.acquire()
        _still_referenced = leave_open(lease.conn)
        lease.release()
        outside(path, "insert into t values (4) returning n")
        with pool.acquire() as conn:
            assert conn.execute("select count(*) from t").fetchone() == (4,)
            conn.execute("insert into t values (5)")
        assert pool.metrics().created == 1


def test_a_half_read_insert_is_committed(path):
    with pooled(SQLite(path)) as pool:
        with pool.acquire() as conn:
            cursor = conn.execute("insert into t values (4), (5), (6) returning n")
            cursor.fetchone()
        assert outside(path) == 6
        with pytest.raises(sqlite3.ProgrammingError, match="closed cursor"):
            cursor.fetchone()


def test_a_discarded_connection_gives_up_its_locks_despite_an_open_cursor(path):
    with pooled(SQLite(path)) as pool:
        lease = pool.acquire()
        _still_referenced = lease.conn.execute("insert into t values (4), (5) returning n")
        lease.discard()
    assert outside(path, "insert into t values (4) returning n") == 4


def test_a_failed_commit_reaches_the_caller_and_is_rolled_back(path):
    def configure(conn):
        conn.execute("pragma foreign_keys = on")
        conn.execute("create table child (n references t (n) deferrable initially deferred)")

    with pooled(SQLite(path, configure=configure)) as pool:
        with pytest.raises(sqlite3.IntegrityError), pool.acquire() as conn:
            conn.execute("insert into child values (99)")
        with pool.acquire() as conn:
            assert conn.execute("select * from child").fetchall() == []


def test_a_connection_closed_by_its_borrower_is_replaced(path):
    with pooled(SQLite(path)) as pool:
        lease = pool.acquire()
        _still_referenced = lease.conn.cursor()
        lease.conn.close()
        lease.release()
        with pool.acquire() as conn:
            assert conn.execute("select 1").fetchone() == (1,)


def test_what_configure_and_the_options_ask_for_lasts(path):
    class Mine(sqlite3.Connection):
        pass

    def configure(conn):
        conn.row_factory = sqlite3.Row

    with pooled(SQLite(path, configure=configure, factory=Mine, timeout=2, wal=False)) as pool:
        for _ in range(2):
            with pool.acquire() as conn:
                assert isinstance(conn, Mine)
                assert conn.execute("pragma busy_timeout").fetchone()["timeout"] == 2000
    assert outside(path, "pragma journal_mode") == "delete"


def test_first_dials_may_all_switch_to_wal_at_once(tmp_path):
    barrier = threading.Barrier(8)

    def dial(manager):
        barrier.wait()
        with closing(manager.connect()) as conn:
            return conn.execute("pragma journal_mode").fetchone()[0]

    with ThreadPoolExecutor(8) as threads:
        for n in range(3):
            assert set(threads.map(dial, [SQLite(tmp_path / f"{n}.db")] * 8)) == {"wal"}


def test_the_switch_to_wal_waits_for_a_writer_but_only_until_the_timeout(path, monkeypatch):
    with closing(sqlite3.connect(path)) as writer:
        writer.execute("begin immediate")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            SQLite(path, timeout=0.02).connect()
        with monkeypatch.context() as patch:
            patch.setattr("shardpool.managers.sqlite.time", Clock(on_sleep=writer.rollback))
            SQLite(path).connect().close()
    assert outside(path, "pragma journal_mode") == "wal"


class Clock:
    def __init__(self, on_sleep):
        self.sleep = lambda seconds: on_sleep()
        self.monotonic = lambda: 0


def test_a_read_only_database_opens_in_the_mode_it_has(path):
    with pooled(SQLite(f"{path.as_uri()}?mode=ro")) as pool, pool.acquire() as conn:
        assert conn.execute("select count(*) from t").fetchone() == (3,)


@pytest.mark.parametrize(
    "name",
    [
        ":memory:",
        b":memory:",
        Path(":memory:"),
        "",
        "file:",
        "file::memory:",
        "file:app?mode=memory",
        "file:app?mode=memory&cache=private",
        "file:?cache=shared",
        "file:app?vfs=memdb",
    ],
)
def test_a_private_database_is_refused_with_the_reason(name):
    with pytest.raises(ValueError, match="empty one of its own"):
        SQLite(name)


@pytest.mark.parametrize("uri", ["file:shared?mode=memory&cache=shared", "file:/shared?vfs=memdb"])
def test_a_shared_memory_database_is_one_database(uri):
    with pooled(SQLite(uri)) as pool, pool.acquire() as first, pool.acquire() as second:
        first.execute("create table t (n)")
        assert second.execute("select count(*) from t").fetchone() == (0,)


@pytest.mark.parametrize("spell", [str, Path, os.fsencode, "~/{}".format])
def test_a_path_means_the_file_it_named_at_first(path, monkeypatch, spell):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    manager = SQLite(spell(path.name))
    (path.parent / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with closing(manager.connect()) as conn:
        assert conn.execute("select count(*) from t").fetchone() == (3,)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("path", "sqlite:///a.db"),
        ("path", None),
        ("timeout", -1),
        ("configure", "x"),
        ("factory", int),
    ],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises((TypeError, ValueError), match=f"^{option} "):
        SQLite(**{"path": "app.db", option: value})


def test_a_connection_moves_between_threads(path):
    def count():
        with pool.acquire() as conn:
            return conn.execute("select count(*) from t").fetchone()[0]

    with pooled(SQLite(path), reservoir=Reservoir(1)) as pool, ThreadPoolExecutor(1) as thread:
        assert count() == thread.submit(count).result() == 3
        assert pool.metrics().created == 1


def test_bound_connections_are_only_ever_touched_by_their_own_thread(path, caplog):
    closes = []

    class Watched(sqlite3.Connection):
        def close(self):
            super().close()  # Raises on a foreign thread.
            closes.append(self)

    def use():
        with pool.acquire() as conn:
            conn.execute("select 1")

    manager = SQLite(path, check_same_thread=True, factory=Watched)
    pool = Pool(manager, max_uses=2, idle_timeout=0.005, reap_interval=0.002)
    with ThreadPoolExecutor(1) as thread:
        for _ in range(5):
            use()
            thread.submit(use).result()
        thread.submit(pool.acquire).result().release()
        thread.submit(use).result()
        threading.Event().wait(0.03)  # Gives the reapers their chance to do wrong.
        pool.close()
    assert pool.close(wait=10)
    assert len(closes) == pool.metrics().created >= 6
    assert caplog.records == []


def test_bound_connections_cannot_have_a_reservoir(path):
    with pytest.raises(ValueError):
        Pool(SQLite(path, check_same_thread=True), reservoir=Reservoir(1))


@pytest.mark.parametrize("option", ["wal", "check_same_thread"])
def test_a_switch_given_as_text_is_refused(tmp_path, option):
    with pytest.raises(TypeError, match=f"{option} must be True or False"):
        SQLite(tmp_path / "app.db", **{option: "false"})


def test_a_database_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(sqlite3.OperationalError, match="missing"):
        SQLite(tmp_path / "missing" / "app.db").connect()
