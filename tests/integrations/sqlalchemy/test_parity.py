"""Each case runs on `QueuePool` and on `ShardPool`, and must give the same result."""

import gc
import logging
import os
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import QueuePool, event, exc

from shardpool.adapters import recover_from_tls
from shardpool.integrations.sqlalchemy import ShardPool
from tests.support.clients import PID
from tests.support.servers import wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

EVENTS = "first_connect connect checkout reset checkin invalidate soft_invalidate detach close"


@pytest.fixture
def same(db):
    """Run `case(make)` on both pools, where `make` creates engines, and return the one result."""

    def run(case, poolclass):
        with ExitStack() as stack:

            def make(url=None, driver="psycopg", **options):
                server = sqlalchemy.make_url(db.url()).set(drivername=f"postgresql+{driver}")
                if "pool" not in options:
                    options.setdefault("poolclass", poolclass)
                engine = sqlalchemy.create_engine(url or server.set(query={}), **options)
                stack.callback(engine.dispose)
                return engine

            make.poolclass = poolclass
            result = case(make)
        wait_until(lambda: not db.sessions(), "the sessions to end")
        return result

    def same(case):
        theirs = run(case, QueuePool)
        assert run(case, ShardPool) == theirs
        return theirs

    return same


def listen(engine, names=EVENTS, note=lambda name: name):
    seen = []
    for name in names.split():
        event.listen(engine, name, lambda *_, name=name: seen.append(note(name)))
    return seen


def hold(engine, count):
    return [engine.raw_connection() for _ in range(count)]


def close(connections):
    for conn in connections:
        conn.close()


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error)


def outlive_pool_recycle(conn, db):
    time.sleep(0.6)


def outlive_pool_recycle_idle(conn, db):
    conn.close()
    time.sleep(0.6)


def die_idle(conn, db):
    conn.close()
    db.terminate_sessions()


def die_in_use(conn, db):
    db.terminate_sessions()
    with pytest.raises(exc.DBAPIError):
        conn.exec_driver_sql(PID)


def be_refused_by_a_listener(conn, db):
    def refuse(*_):
        raise exc.DisconnectionError

    event.listen(conn.engine, "checkout", refuse, once=True)


ENDINGS = {
    "hard": (lambda conn, db: conn.invalidate(), {}),
    "soft": (lambda conn, db: conn.connection.invalidate(soft=True), {}),
    "detach": (lambda conn, db: conn.detach(), {}),
    "old in use": (outlive_pool_recycle, {"pool_recycle": 0.5}),
    "old when idle": (outlive_pool_recycle_idle, {"pool_recycle": 0.5}),
    "always old": (lambda conn, db: None, {"pool_recycle": 0}),
    "dead when idle": (die_idle, {"pool_pre_ping": True}),
    "dead in use": (die_in_use, {}),
    "refused": (be_refused_by_a_listener, {}),
}


@pytest.mark.parametrize("max_overflow", [0, 10])
@pytest.mark.parametrize(("end", "options"), ENDINGS.values(), ids=ENDINGS)
def test_record_info_is_the_users_and_outlives_a_reconnect(same, db, end, options, max_overflow):
    def case(make):
        engine = make(pool_size=1, max_overflow=max_overflow, **options)
        with engine.connect() as conn:
            conn.connection.record_info["kept"] = conn.info["lost"] = 1
            events, at_connect = listen(engine), []
            event.listen(engine, "connect", lambda _, rec: at_connect.append({**rec.record_info}))
            end(conn, db)
        with engine.connect() as conn:
            notes = conn.connection.record_info
            return {**notes}, "lost" in conn.info, at_connect, [*events], engine.pool.status()

    assert same(case)[:3] == ({"kept": 1}, False, [{"kept": 1}])


def test_record_info_outlives_a_failed_reconnect(same, db):
    def case(make):
        def fail(*_):
            raise KeyError

        engine = make(pool_size=1)
        conn = engine.raw_connection()
        conn.record_info["kept"] = 1
        conn.invalidate()
        event.listen(engine, "do_connect", fail, once=True)
        failure, status = outcome(engine.connect), engine.pool.status()
        with closing(engine.raw_connection()) as conn:
            return failure, conn.record_info, status

    assert same(case)[:2] == (KeyError, {"kept": 1})


@pytest.mark.parametrize("url", [None, "sqlite://"])
@pytest.mark.parametrize("limits", [(2, 0), (2, 3), (1, -1), (0, -5), (10**9, 1)], ids=str)
def test_the_counts_agree_at_every_step(same, url, limits):
    def case(make):
        engine = make(url, pool_size=limits[0], max_overflow=limits[1], pool_timeout=0)
        held, seen = [], []
        steps = {
            "+": lambda: held.append(engine.raw_connection()),
            "-": lambda: held.pop().close(),
            "x": lambda: held.pop().invalidate(),
            "d": lambda: engine.pool.dispose(),
        }
        for step in "++x+++x---++xx+-d+-":
            seen.append((step, outcome(steps[step]), engine.pool.status()))
        return seen

    same(case)


def test_a_burst_leaves_pool_size_connections(same, db):
    def case(make):
        engine, left = make(pool_size=2, max_overflow=6), set()
        for _ in range(5):
            held = hold(engine, 8)
            on_threads(8, lambda index, held=held: held[index].close())
            left.add(engine.pool.checkedin())
        return left

    assert same(case) == {2}


@pytest.mark.parametrize("driver", ["psycopg", "pg8000"])
@pytest.mark.parametrize("pre_ping", [True, False])
def test_a_dead_connection_fires_the_events_of_pre_ping(same, db, driver, pre_ping):
    def case(make):
        engine = make(driver=driver, pool_pre_ping=pre_ping or make.poolclass is QueuePool)
        dead, older = hold(engine, 2)
        cursor, file = dead.cursor(), getattr(dead, "_sock", None)
        cursor.execute(PID)
        (session,) = cursor.fetchone()
        older.info["older"] = True
        close([dead])
        db.admin("select pg_terminate_backend(%s, 10000)", session)
        events = listen(engine, f"{EVENTS} handle_error", lambda n: (n, threading.get_ident()))
        replacement = outcome(engine.raw_connection)
        if isinstance(replacement, type):  # Early 2.0 does not know all of pg8000's errors.
            replacement = engine.raw_connection()
        seen = [each for each in events if each[0] in ("handle_error", "invalidate", "close")]
        if file and make.poolclass is QueuePool:  # It leaves pg8000's to the collector.
            try:
                file.close()
            except OSError as error:
                recover_from_tls(error)
        close([older])
        with closing(replacement), closing(engine.raw_connection()) as conn:
            return seen, "older" in conn.info

    assert ("invalidate", threading.get_ident()) in same(case)[0]


@pytest.mark.parametrize("url", [None, "sqlite://"])
@pytest.mark.parametrize("error", [None, KeyError])
def test_pre_ping_pings_once_and_passes_on_other_errors(same, url, error):
    def case(make):
        options = {"ping_after": 0} if make.poolclass is ShardPool else {}
        engine = make(url, pool_pre_ping=True, **options)
        events = listen(engine)

        def ping(conn):
            events.append("ping")
            if error:
                raise error
            return True

        engine.dialect.do_ping = ping
        results = [outcome(lambda: engine.connect().close()) for _ in range(3)]
        return results, [*events], engine.pool.status()

    results, events, _ = same(case)
    assert (results, events.count("ping")) == ([None, error, None], 1 if error else 2)


@pytest.mark.parametrize("url", [None, "sqlite://"])
def test_overflow_and_dispose_close_on_the_calling_thread(same, url):
    def case(make):
        engine = make(url, pool_size=2)
        closes = listen(engine, "close", lambda _: threading.get_ident())
        close(hold(engine, 3))
        engine.dispose()
        return closes

    assert same(case) == [threading.get_ident()] * 3


@pytest.mark.parametrize("disposed_before", [False, True])
def test_dispose_without_close_closes_nothing(same, disposed_before):
    def case(make):
        engine = make()
        if disposed_before:
            engine.pool.dispose()
        dialled = []
        event.listen(engine, "connect", lambda driver, _: dialled.append(driver))
        (conn,) = on_threads(1, lambda _: engine.connect())
        with conn:
            record = weakref.ref(conn.connection._connection_record)
        del conn
        engine.dispose(close=False)
        wait_until(lambda: (gc.collect(), record() is None)[1], "the old pool to let go")
        with closing(dialled.pop()) as driver:
            return driver.closed

    assert same(case) is False


def test_a_disposed_pool_has_a_new_cap(same):
    def case(make):
        pool = make(pool_size=1, max_overflow=0, pool_timeout=0).pool
        with closing(pool.connect()):
            before = outcome(pool.connect)
            pool.dispose()
            return before, outcome(lambda: pool.connect().close())

    assert same(case) == (exc.TimeoutError, None)


def wait_for_waiters(pool, count):
    def waiting():
        if isinstance(pool, ShardPool):
            return pool.shardpool.metrics().waiting
        return len(pool._pool.not_empty._waiters)

    wait_until(lambda: waiting() == count, "the callers to queue")


def test_waiters_stay_under_the_old_cap_across_dispose(same, db):
    def case(make):
        engine = make(pool_size=2, max_overflow=0)
        old, held, live, peak = engine.pool, hold(engine, 2), [1, 1], []
        event.listen(engine, "connect", lambda *_: (live.append(1), peak.append(len(live))))
        event.listen(engine, "close", lambda *_: live.pop())
        with ThreadPoolExecutor(4) as executor:
            waiters = [executor.submit(lambda: old.connect().close()) for _ in range(4)]
            wait_for_waiters(old, 4)
            engine.dispose()
            newcomers = hold(engine, 2)
            served_early = any(waiter.done() for waiter in waiters)
            close(held)
        close(newcomers)
        if make.poolclass is QueuePool:  # Ours has left nothing to close.
            old.dispose()
        return served_early, max(peak), [waiter.result() for waiter in waiters]

    assert same(case) == (False, 4, [None] * 4)


def test_a_waiter_whose_time_is_up_after_dispose_still_connects(same):
    def case(make):
        engine = make(pool_size=1, max_overflow=0, pool_timeout=1)
        old = engine.pool
        with engine.connect(), ThreadPoolExecutor(1) as executor:
            waiter = executor.submit(lambda: old.connect().close())
            wait_for_waiters(old, 1)
            engine.dispose()
            result = outcome(waiter.result)
        if make.poolclass is QueuePool:
            old.dispose()
        return result

    assert same(case) is None


@pytest.mark.parametrize("options", [{}, {"pool_recycle": 0.2}, {"pool_pre_ping": True}], ids=str)
@pytest.mark.parametrize("given", ["url", "creator", "pool"])
def test_sqlite_is_opened_and_closed_on_the_callers_thread(same, caplog, given, options):
    def case(make):
        creator = partial(sqlite3.connect, ":memory:")
        if given == "pool":
            plain = {name.removeprefix("pool_"): value for name, value in options.items()}
            engine = make("sqlite://", pool=make.poolclass(creator, **plain))
        else:
            engine = make(
                "sqlite://", **options, **({"creator": creator} if given != "url" else {})
            )
        events = listen(engine, note=lambda name: (name, threading.get_ident()))
        for end in (
            lambda conn: time.sleep(options.get("pool_recycle", 0)),
            lambda conn: conn.connection.invalidate(soft=True),
            lambda conn: conn.invalidate(),
            lambda conn: None,
        ):
            with engine.connect() as conn:
                assert conn.exec_driver_sql("select 1").scalar() == 1
                end(conn)
        engine.dispose()
        return events

    same(case)
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_a_ping_from_another_thread_does_not_empty_a_sqlite_database(same):
    def case(make):
        engine = make("sqlite://", **({"ping_after": 0} if make.poolclass is ShardPool else {}))
        with engine.begin() as conn:
            conn.exec_driver_sql("create table kept (n)")
        (conn,) = on_threads(1, lambda _: engine.raw_connection())
        with closing(conn):
            return conn.execute("select name from sqlite_master").fetchall()

    assert same(case) == [("kept",)]


@pytest.mark.parametrize("kind", ["file", "text", "unsupported"])
def test_a_fileno_need_not_be_a_sockets(same, db, kind):
    class Connection:
        def __init__(self):
            self.driver = psycopg.connect(db.url())

        def __getattr__(self, name):
            return getattr(self.driver, name)

        def fileno(self):
            if kind == "unsupported":
                raise NotImplementedError
            return file.fileno() if kind == "file" else "none"

    def case(make):
        engine = make(driver="pg8000", creator=Connection, pool_pre_ping=True, _initialize=False)
        sessions = set()
        for _ in range(3):
            with closing(engine.raw_connection()) as conn:
                sessions.add(conn.execute(PID).fetchone())
        return len(sessions)

    with open(os.devnull) as file:
        assert same(case) == 1


@pytest.mark.parametrize(("reset", "saved"), [("rollback", []), ("commit", [1]), (None, [1, 2])])
def test_reset_on_return(same, db, reset, saved):
    def case(make):
        engine = make(pool_reset_on_return=reset)
        with closing(engine.raw_connection()) as conn:
            conn.execute("insert into items values (1)")
        with closing(engine.raw_connection()) as conn:
            if reset is None:
                conn.execute("insert into items values (2)")
                conn.commit()
        items = db.items()
        db.query("delete from items")
        return items

    assert same(case) == saved


def test_a_subclass_keeps_its_options_and_listeners_when_recreated(same):
    def case(make):
        class Custom(make.poolclass):
            def __init__(self, creator, **options):
                super().__init__(creator, **options)

        seen = []
        listeners = [(lambda *_: seen.append("checkout"), "checkout")]
        options = {"pool_timeout": None, "pool_logging_name": "mine", "echo_pool": False}
        engine = make(poolclass=Custom, pool_size=3, pool_events=listeners, **options)
        engine.dispose()
        engine.connect().close()
        pool = engine.pool
        return type(pool) is Custom, pool.size(), pool.timeout(), pool.logging_name, pool.echo, seen

    assert same(case) == (True, 3, None, "mine", False, ["checkout"])


def test_every_public_name_is_there():
    theirs, ours = (dir(poolclass(object)) for poolclass in (QueuePool, ShardPool))
    assert {name for name in theirs if not name.startswith("_")} <= set(ours)
