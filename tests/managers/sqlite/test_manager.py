import os
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from shardpool import Pool, PoolError, Reservoir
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
            assert getattr(conn, name) == default
            assert not conn.in_transaction
        assert (outside(path), pool.metrics().created) == (3, 1)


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


def test_nothing_works_after_the_return_and_closing_does_no_harm(path):
    with pooled(SQLite(path)) as pool:
        with pool.acquire() as stale:
            stale.execute("create table b as select x'00' as data")
            cursor, execute = stale.execute("insert into t values (4)"), stale.execute
            rows, dump = stale.execute("select n from t"), stale.iterdump()
            blob = stale.blobopen("b", "data", 1)
            assert isinstance(stale, sqlite3.Connection)
            assert isinstance(cursor, sqlite3.Cursor)
            assert cursor.connection is stale
            assert next(dump)
        with pool.acquire() as conn:
            conn.execute("insert into t values (5)")
            for use in [
                stale.rollback,
                lambda: execute("delete from t"),
                lambda: cursor.execute("delete from t"),
                lambda: cursor.connection,
                lambda: list(rows),
                lambda: next(dump),
                lambda: blob.write(b"1"),
                lambda: setattr(stale, "isolation_level", None),
            ]:
                with pytest.raises(PoolError, match="gone back to the pool"):
                    use()
            for each in stale, cursor, dump, blob:
                each.close()
        assert (cursor.lastrowid, outside(path), pool.metrics().created) == (4, 5, 1)


def test_a_connection_is_not_closed_or_committed_under_a_working_thread(path):
    working, may_end = threading.Event(), threading.Event()

    def configure(conn):
        conn.create_function("pause", 0, lambda: working.set() or may_end.wait(10))

    with pooled(SQLite(path, configure=configure)) as pool, ThreadPoolExecutor(1) as thread:
        with pytest.raises(PoolError, match="still using"), pool.acquire() as conn:
            conn.execute("insert into t values (4)")
            work = thread.submit(conn.execute, f"{ENDLESS} where pause()")
            assert working.wait(10)
        assert pool.metrics().closed == 0
        may_end.set()
        assert "interrupted" in str(work.exception(10))
    assert outside(path) == 3


ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def test_cancel_stops_only_the_statement_of_its_own_lease(path):
    working = threading.Event()
    manager = SQLite(path, configure=lambda conn: conn.create_function("begun", 0, working.set))
    with pooled(manager) as pool, ThreadPoolExecutor(1) as thread:
        with pool.acquire() as stale:
            pass
        with pool.acquire() as conn:
            rows = conn.execute("select n from t")
            manager.cancel(conn)
            manager.cancel(stale)
            assert len(rows.fetchall()) == 3
            work = thread.submit(conn.execute, f"{ENDLESS} where begun()")
            assert working.wait(10)
            manager.cancel(conn)
            assert "interrupted" in str(work.exception(10))


def conflict(conn):
    with suppress(sqlite3.IntegrityError):
        conn.execute("insert or rollback into t values (1)")


@pytest.mark.parametrize(("options", "begin"), MODES)
def test_nothing_is_saved_after_sqlite_has_rolled_back(path, options, begin):
    def commit_by_block(conn):
        with conn:
            pass

    def try_in_a_savepoint(conn):
        conn.execute("savepoint later")
        conn.execute("rollback to later")
        conn.execute("insert into t values (5)")

    with pooled(SQLite(path, **options)) as pool:
        for go_on in [
            lambda conn: None,
            lambda conn: conn.execute("insert into t values (5)"),
            lambda conn: conn.executescript("insert into t values (5)"),
            lambda conn: conn.commit(),
            commit_by_block,
            try_in_a_savepoint,
        ]:
            with pytest.raises(PoolError, match="UNIQUE"), pool.acquire() as conn:
                conn.execute(begin)
                conn.execute("insert into t values (4)")
                conflict(conn)
                go_on(conn)
        assert (outside(path), pool.metrics().created) == (3, 1)


def test_a_full_disk_is_no_silent_loss(path):
    manager = SQLite(path, configure=lambda conn: conn.execute("pragma max_page_count = 9"))
    with pooled(manager) as pool, pytest.raises(PoolError, match="full"), pool.acquire() as conn:
        conn.execute("insert into t values (4)")
        with suppress(sqlite3.OperationalError):
            conn.execute("insert into t values (zeroblob(1000000))")


@pytest.mark.parametrize(("options", "begin"), MODES)
def test_a_block_that_lost_nothing_or_rolled_back_ends_quietly(path, options, begin):
    with pooled(SQLite(path, **options)) as pool:
        with pool.acquire() as conn:
            conn.execute(begin)
            conflict(conn)
        with pool.acquire() as conn:
            conn.execute(begin or "select 1")
            conn.execute("insert into t values (4)")
            conflict(conn)
            conn.execute("rollback")
            conn.execute("insert into t values (5)")
            with suppress(sqlite3.IntegrityError):
                conn.execute("insert into t values (1)")
        assert outside(path, "select group_concat(n) from t") == "1,2,3,5"


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ("select 'pragma x = 1'; -- attach", True),
        ("pragma main.table_info(t)", True),
        ("pragma foreign_keys", True),
        ("create table u (temp)", True),
        ("/* ; */ PRAGMA main.'cache_size'(5)", False),
        ("explain pragma foreign_keys = on", False),
        ("create table 'temp'.u (n)", False),
        ("CREATE\nTEMP view u as select 1", False),
        ("attach '' as other", False),
        ("insert into [Scratch] values (1)", False),
        (lambda conn: conn.executescript("select 1; pragma query_only = 1"), False),
        (lambda conn: conn.create_function("f", 0, int), False),
        (lambda conn: conn.set_trace_callback(print), False),
        (lambda conn: conn.driver_connection, False),
    ],
)
def test_a_connection_is_replaced_if_its_borrower_changed_it(path, caplog, change, is_kept):
    manager = SQLite(path, configure=lambda conn: conn.execute("create temp table scratch (n)"))
    with pooled(manager) as pool:
        with pool.acquire() as conn:
            change(conn) if callable(change) else conn.execute(change)
        pool.acquire().release()
        assert pool.metrics().created == (1 if is_kept else 2)
    assert caplog.records == []


@pytest.mark.parametrize(("clean", "sql", "created"), [(False, "attach '' as b", 1), (True, "", 2)])
def test_clean_session_may_be_never_or_always(path, clean, sql, created):
    with pooled(SQLite(path, clean_session=clean)) as pool:
        with pool.acquire() as conn:
            conn.execute(sql)
        pool.acquire().release()
        assert pool.metrics().created == created


def test_what_an_override_of_connect_sets_up_lasts(path):
    class Mine(SQLite):
        def connect(self):
            conn = super().connect()
            conn.execute("pragma foreign_keys = on")
            conn.row_factory = sqlite3.Row
            return conn

    with pooled(Mine(path)) as pool:
        for _ in range(2):
            with pool.acquire() as conn:
                assert conn.execute("pragma foreign_keys").fetchone()["foreign_keys"] == 1
        assert pool.metrics().created == 1


def test_one_pooled_connection_can_be_backed_up_to_another(path, tmp_path):
    with pooled(SQLite(path)) as pool, pooled(SQLite(tmp_path / "copy.db")) as copies:
        with pool.acquire() as source, copies.acquire() as target:
            source.backup(target=target)
    assert outside(tmp_path / "copy.db") == 3


@pytest.mark.parametrize(("options", "begin"), MODES)
def test_after_the_begin_hook_only_a_commit_saves(path, options, begin):
    manager = SQLite(path, **options)
    with pooled(manager) as pool:
        for is_failure, count in (True, 3), (False, 5):
            with suppress(KeyError), pool.acquire() as conn:
                manager.begin(conn)
                conn.execute("insert into t values (4)")
                conn.execute(begin)
                conn.execute("insert into t values (5)")
                if is_failure:
                    raise KeyError
            assert outside(path) == count
        assert pool.metrics().created == 1
