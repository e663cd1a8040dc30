"""Each case runs on Django's own pool and on ours, and must give the same."""

import itertools
import queue
from contextlib import ExitStack, closing
from unittest import mock

import django.db
import psycopg
import psycopg_pool
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.utils.connection import ConnectionProxy

from shardpool.integrations.psycopg_pool import ConnectionPool
from tests.support.cases import Cases
from tests.support.clients import PID, django_connections
from tests.support.forks import FORKS
from tests.support.pages import ROOT
from tests.support.programs import python
from tests.support.servers import wait_until
from tests.support.threads import on_threads
from tests.support.tracing import Traced

pytestmark = pytest.mark.servers

THEIRS, OURS = "django.db.backends.postgresql", "shardpool.integrations.django"
ONE = {"min_size": 1, "max_size": 1, "timeout": 5}
TWO = ONE | {"max_size": 2}
CASES = Cases()
gives = CASES.gives


@pytest.fixture
def engine():
    return OURS


@pytest.fixture
def connect(db, engine):
    """Gives a wrapper with these settings, and closes it and its pool afterwards."""

    def connect(pool, **settings):
        wrapper = django_connections(db.url(), pool, ENGINE=engine, **settings)["default"]
        stack.callback(wrapper.close_pool)
        stack.callback(wrapper.close)
        return wrapper

    with ExitStack() as stack:
        yield connect


def value(wrapper, statement):
    with wrapper.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0]


def request(wrapper, statement=PID):
    try:
        return value(wrapper, statement)
    finally:
        wrapper.close()


def opened(wrapper):
    wrapper.pool.open(wait=True)
    return wrapper.pool


def with_check(connect, check):
    wrapper = connect(ONE | {"check": check})
    if wrapper.settings_dict["ENGINE"] == THEIRS and django.VERSION < (6, 1):
        del wrapper.settings_dict["OPTIONS"]["pool"]["check"]  # Django could not yet pass it on.
        wrapper.pool._check = check
    return wrapper


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error)


@gives([None] * 3)
def a_false_setting_is_off(connect, db):
    return [connect(off).pool for off in (None, False, 0)]


@gives((True, True, False))
def there_is_one_pool_until_it_is_closed(connect, db):
    wrapper = connect(ONE)
    pool = opened(wrapper)
    shared = wrapper.copy().pool is pool
    wrapper.close_pool()
    return shared, pool.closed, wrapper.pool is pool


@gives(("mine", 2, 3, 7, 5, 60, 90, 2, False))
def the_options_are_attributes(connect, db):
    options = {"name": "mine", "min_size": 2, "max_size": 3, "timeout": 7, "max_waiting": 5}
    options |= {"max_idle": 60, "max_lifetime": 90, "num_workers": 2}
    pool = opened(connect(options))
    return tuple(getattr(pool, name) for name in [*options, "closed"])


@gives(3)
def wait_opens_min_size_connections(connect, db):
    opened(connect({"min_size": 3}))
    return len(db.sessions())


@gives((psycopg_pool.PoolTimeout, True))
def wait_gives_up_and_closes_the_pool(connect, db):
    pool = connect(ONE, PASSWORD="wrong").pool
    return raised(pool.open, True, 0.3), pool.closed


@gives(3)
def check_runs_at_every_checkout(connect, db):
    checked = []
    wrapper = with_check(connect, checked.append)
    for _ in range(3):
        request(wrapper)
    return len(checked)


@gives(True)
def a_connection_that_fails_its_check_is_not_lent(connect, db):
    sessions = []

    def check(conn):
        sessions.append(conn.info.backend_pid)
        if len(sessions) == 1:
            conn.close()
            raise LookupError

    return request(with_check(connect, check)) == sessions[1] != sessions[0]


@gives(psycopg_pool.PoolTimeout)
def a_check_that_always_fails_ends_in_a_timeout(connect, db):
    return raised(opened(with_check(connect, lambda conn: 1 / 0)).getconn, 0.3)


@gives({2})
def reset_runs_after_the_rollback(connect, db):
    done = queue.Queue()

    def reset(conn):
        conn.execute("insert into items values (2)")
        conn.commit()
        done.put(None)

    wrapper = connect(ONE | {"reset": reset})
    wrapper.set_autocommit(False)
    request(wrapper, "insert into items values (1) returning n")
    done.get(timeout=5)
    return set(db.items())


@gives("Mine")
def the_connection_class_is_used(connect, db):
    wrapper = connect(ONE | {"connection_class": type("Mine", (psycopg.Connection,), {})})
    wrapper.ensure_connection()
    return wrapper.connection.__class__.__name__


@gives(([1], False))
def a_second_connection_is_its_takers_alone(connect, db):
    wrapper = connect(TWO)
    wrapper.ensure_connection()
    second = wrapper.get_new_connection(wrapper.get_connection_params())
    second.autocommit = False
    second.execute("insert into items values (1)")
    wrapper.close()
    shared = request(wrapper) == second.info.backend_pid
    second.commit()
    wrapper.pool.putconn(second)
    return db.items(), shared


@gives((True, ValueError, ValueError))
def putconn_works_once_from_any_thread(connect, db):
    pool = opened(connect(ONE))
    conn = pool.getconn()
    session = conn.info.backend_pid
    on_threads(1, lambda _: pool.putconn(conn))
    with pool.connection() as again, psycopg.connect(db.url()) as foreign:
        refusal, reused = raised(pool.putconn, foreign), again.info.backend_pid == session
    return reused, raised(pool.putconn, conn), refusal


@gives(1)
def a_connection_closed_under_django_is_replaced(connect, db):
    wrapper = connect(ONE)
    wrapper.ensure_connection()
    wrapper.connection.close()
    wrapper.close()
    return request(wrapper, "select 1")


@gives([1])
def a_block_commits_or_rolls_back(connect, db):
    pool = opened(connect(ONE))

    def insert(n):
        with pool.connection() as conn:
            conn.autocommit = False
            conn.execute("insert into items values (%s)", [n])
            return 1 / n

    raised(insert, 0)
    insert(1)
    return db.items()


@gives((psycopg_pool.PoolTimeout, psycopg_pool.PoolTimeout, django.db.OperationalError))
def exhaustion_is_a_timeout(connect, db):
    wrapper = connect(ONE | {"timeout": 600})
    pool = opened(wrapper)
    with pool.connection():
        given = raised(pool.getconn, 0.05)
        pool.timeout = 0.05
        return given, raised(pool.getconn), raised(wrapper.ensure_connection)


@gives(psycopg_pool.TooManyRequests)
def a_full_queue_refuses(connect, db):
    pool, refusals = opened(connect(ONE | {"max_waiting": 1})), []
    conn = pool.getconn()

    def overflow():
        wait_until(lambda: pool.get_stats()["requests_waiting"], "a caller to queue")
        refusals.append(raised(pool.getconn))
        pool.putconn(conn)

    on_threads(1, lambda _: pool.putconn(pool.getconn()), meanwhile=overflow)
    return refusals[0]


@gives((psycopg_pool.PoolClosed, psycopg_pool.PoolClosed, True))
def a_closed_pool_lends_nothing_and_closes_what_returns(connect, db):
    with connect(ONE).pool as pool:
        conn = pool.getconn()
    pool.putconn(conn)
    return raised(pool.getconn), raised(pool.open), conn.closed


@gives(False)
def drain_replaces_the_connections(connect, db):
    wrapper = connect(ONE)
    session = request(wrapper)
    wrapper.pool.drain()
    return request(wrapper) == session


@gives(1)
def check_finds_a_dead_connection(connect, db):
    pool = opened(connect(ONE))
    db.terminate_sessions()
    pool.check()
    return pool.get_stats()["connections_lost"]


@gives((None, False, psycopg.errors.AdminShutdown))
def check_connection_pings(connect, db):
    with opened(connect(ONE)).connection() as conn:
        conn.autocommit = False
        check = connect(ONE).pool.check_connection
        healthy = check(conn), conn.autocommit
        db.terminate_sessions()
        return *healthy, raised(check, conn)


@gives(([1, 2, 1, 1, 0, 2], [1, 2, 1, 1, 0, None]))
def the_statistics_count_and_start_again(connect, db):
    wrapper = connect(TWO)
    opened(wrapper).pop_stats()
    for _ in range(2):
        request(wrapper)
    names = [
        "pool_min",
        "pool_max",
        "pool_size",
        "pool_available",
        "requests_waiting",
        "requests_num",
    ]
    readings = wrapper.pool.pop_stats(), wrapper.pool.get_stats()
    return tuple([reading.get(name) for name in names] for reading in readings)


@gives(True)
def the_connection_attribute_can_be_patched(connect, db):
    wrapper = connect(ONE)
    session = value(wrapper, PID)
    for target in wrapper, ConnectionProxy({"default": wrapper}, "default"):
        with mock.patch.object(target, "connection"):
            pass
    return value(wrapper, PID) == session


@pytest.mark.parametrize("engine", [THEIRS, OURS], ids=["theirs", "ours"])
@pytest.mark.parametrize("name", CASES)
def test_both_pools_agree(connect, db, name):
    case, expected = CASES[name]
    assert case(connect, db) == expected


def test_closing_a_borrowed_connection_frees_its_place_for_a_waiter(connect):
    pool = connect(ONE).pool
    conn = pool.getconn()

    def close():
        wait_until(lambda: pool.get_stats()["requests_waiting"], "a caller to queue")
        conn.close()

    on_threads(1, lambda _: pool.putconn(pool.getconn()), meanwhile=close)
    assert conn.closed
    pool.putconn(conn)


def test_connecting_again_frees_the_place_and_spares_the_first_connection(connect):
    wrapper = connect(ONE)
    wrapper.connect()
    with closing(wrapper.connection) as first:
        first.execute(PID)
        wrapper.connect()
        assert first.execute(PID).fetchone()[0] != request(wrapper)


def test_a_connection_behind_a_tracers_proxy_returns_to_the_pool(connect):
    wrapper = connect(ONE)
    session = value(wrapper, PID)
    wrapper.connection = Traced(wrapper.connection)
    wrapper.close()
    assert request(wrapper) == session


def test_django_does_not_return_what_another_has_borrowed_since(connect):
    wrapper = connect(ONE)
    wrapper.ensure_connection()
    wrapper.pool.putconn(wrapper.connection)
    with wrapper.pool.connection():
        wrapper.close()
        assert wrapper.pool.get_stats()["pool_available"] == 0


@pytest.mark.parametrize("clean", [None, "true"])
def test_a_clean_session_keeps_only_what_django_set_up(connect, clean):
    options = {"assume_role": "pg_monitor"}
    wrapper = connect(ONE | {"clean_session": clean}, options=options, TIME_ZONE="Europe/Oslo")
    state = """select row(pg_backend_pid(), current_user, current_setting('timezone'),
        to_regclass('scratch'), (select count(*) from pg_locks where locktype = 'advisory'))"""
    before = value(wrapper, state)
    wrapper.connection.execute(
        "reset role; set timezone = 'Asia/Tokyo'; create temp table scratch (); "
        "select pg_advisory_lock(1)"
    )
    wrapper.close()
    assert value(wrapper, state) == before


@pytest.mark.parametrize(
    ("pool", "settings", "cap"),
    [
        ("False", {"CONN_MAX_AGE": "60"}, "off"),
        (" none\n", {}, "off"),
        ("True", {"CONN_MAX_AGE": "0"}, 4),
        ({"max_size": None, "min_size": 2}, {}, 2),
        ({"max_size": "None", "min_size": 2}, {}, None),
        ({"max_total": "None"}, {}, None),
        ({"min_size": 6 / 3, "max_size": 3}, {}, 3),
        ({"max_size": None, "min_size": "2"}, {}, 2),
        ({"check": "False", "reset": None, "close_returns": False, "reconnect_timeout": 9}, {}, 4),
    ],
)
def test_settings_may_be_text_or_empty(connect, pool, settings, cap):
    wrapper = connect(pool, **settings)
    assert request(wrapper, "select 1") == 1
    assert (wrapper.pool.max_size if wrapper.pool else "off") == cap


@pytest.mark.parametrize(
    "name",
    [
        "conninfo",
        "kwargs",
        "configure",
        "open",
        "close_returns",
        "reconnect_failed",
        "reset",
        "clean_session",
        "connection_class",
    ],
)
def test_what_cannot_work_is_refused_by_name(connect, name):
    with pytest.raises(ImproperlyConfigured, match=name) as caught:
        request(connect({name: "hunter2"}))
    assert "hunter2" not in str(caught.value)


def test_the_pool_is_the_stand_in_and_takes_on_event(connect):
    events = []
    wrapper = connect({"on_event": events.append})
    assert isinstance(wrapper.pool, ConnectionPool)
    request(wrapper)
    assert [event.kind for event in events] == ["opened"]


def test_resize_changes_the_cap(connect):
    pool = connect(ONE).pool
    pool.resize(2)
    with pool.connection(), pool.connection():
        assert (pool.min_size, pool.max_size) == (2, 2)
    with pytest.raises(ValueError, match="max_size"):
        pool.resize(3, 2)


def test_without_psycopg_pool_a_timeout_is_still_an_operational_error(db):
    script = """
import sys
sys.modules["psycopg_pool"] = None
import django, psycopg
django.setup()
from django.db import connection
try:
    held = [connection.pool.getconn(0) for _ in range(5)]
except psycopg.OperationalError as error:
    print(type(error).__name__)
"""
    environment = db.environment() | {"DJANGO_SETTINGS_MODULE": "shop.settings"}
    assert python("-c", script, env=environment).stdout == "PoolTimeout\n"


@pytest.mark.parametrize("fork", FORKS)
@pytest.mark.parametrize("ending", ["pass", "raise KeyError"])
def test_a_child_that_leaves_a_connection_block_sends_nothing(db, fork, ending):
    script = f"""
import contextlib, os, signal, sys
from tests.support.clients import django_connections
from tests.support.forks import FORKS
pool = django_connections(sys.argv[1], True)["default"].pool
with contextlib.suppress(KeyError), pool.connection() as conn:
    before = conn.execute("begin").execute("select txid_current()").fetchone()
    if child := FORKS[{fork!r}]():
        os.wait()
        print(conn.execute("select txid_current()").fetchone() == before)
    else:
        signal.alarm(10)
        {ending}
if not child:
    os._exit(0)
"""
    assert python("-c", script, db.url(), env={}, cwd=ROOT).stdout == "True\n"


@pytest.mark.parametrize(("fork", "pool"), list(itertools.product(FORKS, [True, False])))
def test_a_child_leaves_its_parents_connections_and_transaction_alone(db, fork, pool):
    script = f"""
import gc, os, signal, django
from django.conf import settings
from django.db import connection, transaction
from tests.support.forks import FORKS
database = {{"ENGINE": {OURS!r}, "NAME": {db.name!r}, "OPTIONS": {{"pool": {pool}}}}}
settings.configure(DATABASES={{"default": database}})
django.setup()
def session():
    return connection.cursor().execute({PID!r}).fetchone()[0]
borrowed, parents = connection.pool and connection.pool.getconn(), session()
with transaction.atomic():
    with transaction.atomic():
        connection.cursor().execute("insert into items values (1)")
        transaction.on_commit(lambda: print("committed", flush=True))
        if child := FORKS[{fork!r}]():
            os.wait()
        else:
            signal.alarm(10)
print(session() == parents, flush=True)
if borrowed:
    if child:
        borrowed.execute("select 1")
    borrowed.close()
connection.close()
if not child:
    gc.collect()
    os._exit(0)
"""
    done = python("-c", script, env=db.environment(), cwd=ROOT)
    assert (done.stdout, db.items()) == ("False\ncommitted\nTrue\n", [1])
