import gc
import time
from contextlib import ExitStack

import pytest
import sqlalchemy
from sqlalchemy import event, exc, orm, text

from shardpool.integrations.sqlalchemy import ShardPool
from tests.support.clients import PID, make_engine
from tests.support.forks import FORKS
from tests.support.pages import ROOT
from tests.support.programs import python
from tests.support.servers import wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers


class Base(orm.DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    n: orm.Mapped[int] = orm.mapped_column(primary_key=True, autoincrement=False)


@pytest.fixture
def engine_with(db):
    with ExitStack() as stack:

        def engine_with(*arguments, **options):
            engine = make_engine(db.url(), *arguments, **options)
            stack.callback(engine.dispose)
            return engine

        yield engine_with


def session_of(engine):
    with engine.connect() as conn:
        return conn.scalar(text(PID))


@pytest.mark.parametrize("driver", ["psycopg", "pg8000"])
def test_an_orm_app_runs_32_threads_on_4_connections(db, engine_with, driver):
    engine = engine_with(driver, pool_size=4, max_overflow=0)

    def work(index):
        for n in range(index * 10, index * 10 + 10):
            with orm.Session(engine) as session:
                session.add(Item(n=n))
                session.flush()
                if n % 2 == 0:
                    session.commit()

    with db.peak_sessions() as peaks:
        on_threads(32, work)
    assert peaks == {"": 4}
    assert engine.pool.shardpool.metrics().created == 4
    assert db.items() == list(range(0, 320, 2))


def test_size_plus_overflow_is_the_cap_and_overflow_closes_on_return(db, engine_with):
    engine = engine_with(pool_size=2, max_overflow=1, pool_timeout=0)
    pool = engine.pool
    with engine.connect(), engine.connect(), engine.connect():
        assert (pool.size(), pool.checkedout(), pool.checkedin(), pool.overflow()) == (2, 3, 0, 1)
        with pytest.raises(exc.TimeoutError, match="max_total"):
            on_threads(1, lambda _: engine.connect())
    wait_until(lambda: len(db.sessions()) == 2, "the overflow connection to close")
    assert "Connections in pool: 2 " in pool.status()


def test_threads_that_take_turns_share_one_connection(engine_with):
    engine = engine_with()
    assert session_of(engine) == on_threads(1, lambda _: session_of(engine))[0]


@pytest.mark.parametrize("options", [{"pool_size": 0}, {"pool_size": "1", "max_overflow": -1}])
def test_there_need_be_no_cap(db, engine_with, options):
    engine = engine_with(**options)
    with ExitStack() as stack:
        for _ in range(18):
            stack.enter_context(engine.connect())
        assert len(db.sessions()) == 18


def test_pool_recycle_limits_the_age(engine_with):
    engine = engine_with(pool_recycle=1.5)
    first = session_of(engine)
    assert session_of(engine) == first
    time.sleep(1.5)
    assert session_of(engine) != first


@pytest.mark.parametrize("pre_ping", [False, True])
def test_only_pool_pre_ping_sends_anything_at_checkout(db, proxy, pre_ping):
    engine = make_engine(db.url(port=proxy.port), pool_pre_ping=pre_ping, ping_after=None)
    session_of(engine)
    sent = proxy.sent
    engine.connect().close()
    assert (proxy.sent > sent) == pre_ping
    engine.dispose()


def test_events_fire_as_with_queuepool(db):
    def events_under(poolclass):
        url = db.url().replace("postgresql", "postgresql+psycopg", 1)
        engine, seen = sqlalchemy.create_engine(url, poolclass=poolclass), []
        names = "first_connect connect checkout reset checkin invalidate detach close"
        for name in names.split():
            event.listen(engine, name, lambda *_, name=name: seen.append(name))
        session_of(engine)
        with engine.connect() as conn:
            conn.invalidate()
        with engine.connect() as conn:
            conn.detach()
        session_of(engine)
        engine.dispose()
        session_of(engine)
        engine.dispose()
        return seen

    assert events_under(ShardPool) == events_under(sqlalchemy.QueuePool)


@pytest.mark.parametrize(
    "invalidate",
    [
        pytest.param(lambda conn: conn.invalidate(), id="hard"),
        pytest.param(lambda conn: conn.connection.invalidate(soft=True), id="soft"),
        pytest.param(lambda conn: conn.detach(), id="detach"),
        pytest.param(lambda conn: conn.engine.pool.shardpool.invalidate(), id="underneath"),
    ],
)
def test_an_invalidated_connection_is_replaced_and_costs_no_place(engine_with, invalidate):
    engine, sessions = engine_with(pool_size=1, max_overflow=0, pool_timeout=5), set()
    for _ in range(3):
        with engine.connect() as conn:
            sessions.add(conn.scalar(text(PID)))
            invalidate(conn)
    assert len(sessions) == 3


def test_a_tls_connection_that_dies_in_use_is_freed_and_spares_the_threads_others(db):
    engine = make_engine(db.url(tls=True), "pg8000")
    with engine.connect() as sound, engine.connect() as doomed:
        sound.connection.dbapi_connection._usock.settimeout(10)  # As pg8000's `timeout` does.
        driver = doomed.connection.dbapi_connection
        sock, _file_not_yet_collected = driver._usock, driver._sock
        db.admin("select pg_terminate_backend(%s, 10000)", doomed.scalar(text(PID)))
        with pytest.raises(exc.DBAPIError):
            doomed.scalar(text(PID))
        assert sock.fileno() == -1
        assert sound.scalar(text("select 1 from pg_sleep(0.01)")) == 1
    engine.dispose()


def test_a_collected_connection_is_rolled_back_and_returned(db, engine_with):
    engine = engine_with(pool_size=1, max_overflow=0, pool_timeout=5)
    first = engine.connect().scalar(text("insert into items values (1) returning pg_backend_pid()"))
    gc.collect()
    with engine.begin() as conn:
        assert conn.scalar(text(PID)) == first
    assert db.items() == []


def test_dispose_closes_idle_connections_now_and_leased_ones_on_return(db, engine_with):
    engine = engine_with()
    with engine.connect() as held:
        session_of(engine)
        engine.dispose()
        wait_until(lambda: len(db.sessions()) == 1, "the idle connection to close")
        assert {held.scalar(text(PID))} == db.sessions()
    wait_until(lambda: not db.sessions(), "the returned connection to close")


def test_dispose_under_load_fails_nobody_and_keeps_the_options(engine_with):
    engine = engine_with(pool_size=2, max_overflow=0, pool_timeout=20, leak_timeout=99)
    session_of(engine)

    def dispose():
        for _ in range(3):
            session_of(engine)
            engine.dispose()

    on_threads(8, lambda _: [session_of(engine) for _ in range(10)], meanwhile=dispose)
    config = engine.pool.shardpool.config
    assert (config.max_total, config.acquire_timeout, config.leak_timeout) == (2, 20, 99)


def test_what_a_late_caller_opens_in_a_replaced_pool_closes_with_that_pool(db, engine_with):
    engine = engine_with()

    def dispose(pool=engine.pool):
        type(pool).dispose(pool)
        pool.connect().close()

    engine.pool.dispose = dispose
    del dispose
    engine.dispose()
    wait_until(lambda: (gc.collect(), not db.sessions())[1], "the connection to close", timeout=5)


def test_a_dropped_engine_closes_its_connections(db):
    session_of(make_engine(db.url()))
    wait_until(lambda: (gc.collect(), not db.sessions())[1], "the connection to close", timeout=5)


def test_a_forked_child_may_inherit_the_set_of_returned_records_locked(db):
    script = """
import os, signal, sys
from tests.support.clients import make_engine
from tests.support.inherited import jam
engine = make_engine(sys.argv[1])
returned = engine.pool._records.returned()
if not os.fork():
    signal.alarm(10)
    jam(returned)
    with engine.connect() as conn:
        print(conn.exec_driver_sql("select 1").scalar(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", script, db.url(), env={}, cwd=ROOT).stdout == "1\n"


@pytest.mark.parametrize("fork", FORKS)
@pytest.mark.parametrize("ending", ["conn.close()", "conn.invalidate()", "del conn", "pass"])
def test_a_forked_child_leaves_a_checked_out_connection_alone(db, fork, ending):
    script = f"""
import gc, os, signal, sys
from sqlalchemy import event, exc
from tests.support.clients import PID, make_engine
from tests.support.forks import FORKS
engine = make_engine(sys.argv[1])
event.listen(engine, "reset", lambda driver, *_: driver.rollback())
conn, raw = engine.connect(), engine.raw_connection()
session = conn.exec_driver_sql("insert into items values (1) returning pg_backend_pid()").scalar()
raw.execute("insert into items values (2)")
if not FORKS[{fork!r}]():
    signal.alarm(10)
    {ending}
    gc.collect()
    try:
        raw.commit()
    except exc.InvalidRequestError:
        print("refused")
    with engine.connect() as own:
        print(own.exec_driver_sql(PID).scalar() != session, engine.pool.checkedout(), flush=True)
    os._exit(0)
os.wait()
conn.commit()
conn.close()
raw.close()
engine.dispose()
"""
    done = python("-c", script, db.url(), env={}, cwd=ROOT)
    assert (done.stdout, done.stderr, db.items()) == ("refused\nTrue 1\n", "", [1])


@pytest.mark.parametrize("fork", FORKS)
def test_a_session_from_before_a_fork_refuses_statements_until_it_is_closed(db, fork):
    script = f"""
import os, signal, sys
from sqlalchemy import exc, orm, text
from tests.support.clients import PID, make_engine
from tests.support.forks import FORKS
session = orm.Session(engine := make_engine(sys.argv[1]))
parents = session.scalar(text(PID))
if not FORKS[{fork!r}]():
    signal.alarm(10)
    try:
        session.execute(text("insert into items values (1)"))
    except exc.SQLAlchemyError as error:
        print("before the fork" in str(error))
    session.close()
    print(session.scalar(text(PID)) != parents, flush=True)
    os._exit(0)
os.wait()
session.commit()
engine.dispose()
"""
    done = python("-c", script, db.url(), env={}, cwd=ROOT)
    assert (done.stdout, db.items()) == ("True\nTrue\n", [])


def test_a_cursor_can_be_had_from_a_proxy_that_is_not_kept(engine_with):
    cursor = engine_with().raw_connection().cursor()
    assert cursor.execute("select 1").fetchone() == (1,)


def test_a_returned_proxy_cannot_end_the_next_borrowers_transaction(engine_with):
    returned = engine_with().raw_connection()
    returned.close()
    for end in "commit", "rollback":
        with pytest.raises(AttributeError):
            getattr(returned, end)()


def test_options_may_come_from_a_settings_file(db):
    settings = {
        "sqlalchemy.url": db.url().replace("postgresql", "postgresql+psycopg", 1),
        "sqlalchemy.pool_size": "3",
        "sqlalchemy.pool_recycle": "90",
        "sqlalchemy.ping_after": "None",
        "sqlalchemy.idle_timeout": "1.5",
        "sqlalchemy.max_waiters": " 7 ",
        "sqlalchemy.pool_logging_name": "007",
    }
    config = sqlalchemy.engine_from_config(settings, poolclass=ShardPool).pool.shardpool.config
    assert (config.max_total, config.max_lifetime, config.idle_timeout) == (13, 90, 1.5)
    assert (config.max_waiters, config.name) == (7, "007")


def test_the_defaults_need_neither_a_compiler_nor_atomics():
    script = """
import sys
sys.modules["atomics"] = None
from sqlalchemy import create_engine
from shardpool.integrations.sqlalchemy import ShardPool
engine = create_engine("sqlite://", poolclass=ShardPool)
for _ in range(2):
    engine.connect().close()
print(engine.pool.shardpool.metrics().created)
engine.dispose()
"""
    assert python("-c", script, env={"SHARDPOOL_ENGINE": "atomics"}).stdout == "1\n"


def test_a_driver_with_no_socket_works(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", poolclass=ShardPool, ping_after=0)
    for _ in range(2):
        with engine.connect() as conn:
            assert conn.scalar(text("select 1")) == 1
    assert engine.pool.shardpool.metrics().created == 1
    engine.dispose()


@pytest.mark.parametrize(
    "option",
    [
        {"pool_size": -1},
        {"pool_size": 2.5},
        {"max_overflow": "many"},
        {"max_overflow": -2},
        {"pool_recycle": -2},
        {"pool_timeout": -1},
        {"idle_timeout": "5m"},
    ],
)
def test_a_bad_option_is_named(engine_with, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        engine_with(**option)


def test_a_sqlite_connection_that_is_made_ahead_does_not_count_as_dropped(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", poolclass=ShardPool, min_total=1)
    engine.pool.shardpool.wait()
    with engine.connect() as conn:
        assert conn.scalar(text("select 1")) == 1
    assert engine.pool.shardpool.metrics().recycle_failures == 0
    engine.dispose()
