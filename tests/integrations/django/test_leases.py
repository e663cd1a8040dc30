"""How long a Django request holds a connection, and that it cannot tell, on both databases."""

import asyncio
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib import import_module
from zoneinfo import ZoneInfo

import django.db
import psycopg
import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, OperationalError, transaction
from django.db.backends.signals import connection_created
from psycopg.types import TypeInfo
from psycopg.types.string import ByteaLoader, TextLoader

from shardpool import ThreadPool
from tests.support.clients import django_connections
from tests.support.mysql import MySQLDatabase, column, value
from tests.support.servers import HOST, wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers

ENGINE = "shardpool.integrations.django"
ALIAS = "site"
SLEEPING = "select 1 from pg_stat_activity where wait_event = 'PgSleep'"
on_postgresql = pytest.mark.parametrize("site", ["postgres"], indirect=True)
on_mysql = pytest.mark.parametrize("site", ["mariadb", "mysql8"], indirect=True)


class Site:
    """A database, and wrappers that share a pool of one connection."""

    def __init__(self, db, stack):
        self.db, self._stack = db, stack
        self.is_mysql = isinstance(db, MySQLDatabase)
        self.engine = f"{ENGINE}.mysql" if self.is_mysql else ENGINE
        self.set_tenant = "set @tenant = 'a'" if self.is_mysql else "set app.tenant = 'a'"
        setting = (
            "cast(@tenant as char)" if self.is_mysql else "current_setting('app.tenant', true)"
        )
        self.tenant = f"select coalesce({setting}, '')"

    def connect(self, pool=(), kind=None, **settings):
        """The latest wrapper is the one that `atomic` acts on."""
        pool = None if pool is None else {"max_total": 1, "timeout": 5} | dict(pool)
        handler = django_connections(self.db.url(), pool, ENGINE=self.engine, **settings)
        if pool is None:
            del handler.settings["default"]["OPTIONS"]["pool"]
        wrapper = kind(handler.settings["default"]) if kind else handler["default"]
        self._stack.callback(wrapper.close_pool)
        self._stack.callback(wrapper.close)
        django.db.connections[ALIAS] = self._wrapper = wrapper
        return wrapper

    @property
    def pool(self):
        return self._wrapper.pool if self.is_mysql else self._wrapper.pool.shardpool

    @property
    def held(self):
        return len(self.pool.holders())

    def add_table(self):
        key = "int auto_increment" if self.is_mysql else "serial"
        run(self._wrapper, f"create table orders (id {key} primary key, n int unique)")
        self._wrapper.close()


@pytest.fixture(params=["postgres", "mariadb"])
def site(request):
    with ExitStack() as stack:
        server = request.getfixturevalue(request.param)
        if request.param == "postgres":
            yield Site(request.getfixturevalue("db"), stack)
        else:
            yield Site(stack.enter_context(MySQLDatabase(server, "site")), stack)


def run(wrapper, *statements):
    with wrapper.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


def atomic(**options):
    return transaction.atomic(ALIAS, **options)


@contextmanager
def caught_as_by_the_orm():
    with suppress(IntegrityError), transaction.mark_for_rollback_on_error(ALIAS):
        yield


def test_a_statement_holds_a_connection_only_while_it_runs(site):
    wrapper = site.connect()
    cursor = wrapper.cursor()
    assert (site.held, cursor.description, cursor.rowcount) == (0, None, -1)
    cursor.executemany("insert into items values (%s)", [[1], [2], [3]])
    assert (site.held, cursor.rowcount) == (0, 3)
    cursor.execute("select n from items order by n")
    assert value(wrapper.copy(), "select 7") == 7
    assert (cursor.description[0][0], cursor.fetchone(), list(cursor)) == ("n", (1,), [(2,), (3,)])
    with pytest.raises(django.db.DatabaseError):
        cursor.execute("select * from missing")
    assert cursor.mogrify("select %s", [1]) == "select 1"
    assert (site.held, site.pool.metrics().pins) == (0, 0)


def test_threads_that_take_turns_share_one_connection(site):
    wrapper = site.connect({"max_total": 2})
    wrapper.inc_thread_sharing()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in [first, second] * 60:
            thread.submit(run, wrapper, "select 1").result()
        metrics = site.pool.metrics()
    assert (metrics.created, metrics.stolen, metrics.parked) == (1, 1, 1)
    assert site.pool.diagnose() == []


def test_a_request_leaves_no_cycle_for_the_collector(site):
    wrapper = site.connect()
    run(wrapper, "select 1")
    borrower = weakref.ref(wrapper._borrower)
    wrapper.close()
    assert borrower() is None


def test_a_transaction_keeps_it_until_it_ends(site):
    wrapper, held = site.connect(), []
    with atomic():
        run(wrapper, "insert into items values (1)")
        transaction.on_commit(lambda: held.append(site.held), ALIAS)
        held.append(site.held)
    for statement in "begin", "insert into items values (2)", "rollback":
        run(wrapper, statement)
        held.append(site.held)
    wrapper.set_autocommit(False)
    run(wrapper, "insert into items values (3)")
    wrapper.rollback()
    held.append(site.held)
    wrapper.set_autocommit(True)
    assert ([*held, site.held], site.db.items()) == ([1, 0, 1, 1, 0, 1, 0], [1])


@pytest.mark.parametrize("route", ["cursor", "listener", "raw", "session mode"])
def test_a_changed_session_is_pinned_until_the_request_ends_and_then_cleaned(site, route):
    def listener(connection, **_):
        connection_created.disconnect(listener)
        run(connection, site.set_tenant)

    wrapper = site.connect({"pool_mode": "Session"} if route == "session mode" else {})
    if route == "listener":
        connection_created.connect(listener)
    wrapper.ensure_connection()
    assert site.held == (route in ("listener", "session mode"))
    if route != "listener":
        run(wrapper.connection if route == "raw" else wrapper, site.set_tenant)
    assert (value(wrapper, site.tenant), site.held) == ("a", 1)
    assert site.pool.metrics().pins == (route != "session mode")
    wrapper.close_if_unusable_or_obsolete()
    assert (site.held, value(wrapper, site.tenant), site.pool.metrics().created) == (0, "", 1)


def test_clean_session_false_leaves_the_session(site):
    wrapper = site.connect({"clean_session": "False"})
    run(wrapper, site.set_tenant)
    wrapper.close()
    assert value(wrapper, site.tenant) == "a"


def test_a_persistent_connection_keeps_no_lease_between_requests(site):
    wrapper = site.connect(None, CONN_MAX_AGE=600)
    run(wrapper, site.set_tenant)
    wrapper.close_if_unusable_or_obsolete()
    assert (site.held, value(wrapper, site.tenant)) == (0, "")


def test_what_is_kept_past_the_request_cannot_reach_anothers_transaction(site):
    wrapper = site.connect()
    cursor, raw = wrapper.cursor(), wrapper.connection
    raw_cursor = raw.cursor()
    wrapper.close()
    with atomic():
        run(wrapper, "insert into items values (1)")
        for kept in cursor, raw_cursor:
            with pytest.raises((django.db.InterfaceError, wrapper.Database.InterfaceError)):
                kept.execute("insert into items values (2)")
            kept.close()
        with pytest.raises(wrapper.Database.InterfaceError):
            raw.rollback()
        raw.close()
    assert site.db.items() == [1]


def test_a_block_whose_writes_are_rolled_back_after_a_caught_error_raises(site):
    wrapper, insert = site.connect(), "insert into orders (n) values ({})".format
    site.add_table()

    def lose_a_write(n):
        with pytest.raises(django.db.DatabaseError, match=r"not committed.*IntegrityError|Unique"):
            with atomic():
                with atomic(savepoint=False):
                    run(wrapper, insert(n))
                with caught_as_by_the_orm():
                    run(wrapper, insert(n))

    lose_a_write(1)
    with atomic():
        run(wrapper, insert(2))
        lose_a_write(3)
        with atomic(), caught_as_by_the_orm():  # This one loses nothing.
            run(wrapper, insert(2))
    with pytest.raises(django.db.ProgrammingError, match=r"not committed.*KeyError"), atomic():
        run(wrapper, insert(5))
        with suppress(KeyError), atomic(savepoint=False):
            raise KeyError
    with atomic():  # This one asks for its rollback.
        run(wrapper, insert(4))
        with caught_as_by_the_orm():
            run(wrapper, insert(4))
        transaction.set_rollback(True, ALIAS)
    assert column(wrapper, "select n from orders") == [2]


@pytest.mark.parametrize("route", ["cursor", "raw"])
@pytest.mark.parametrize("loss", ["caught error", "close"])
def test_a_block_raises_however_it_wrote_and_lost_the_write(site, route, loss):
    wrapper = site.connect()
    with pytest.raises(django.db.ProgrammingError, match="not committed"), atomic():
        run(wrapper.connection if route == "raw" else wrapper, "insert into items values (1)")
        if loss == "close":
            with atomic():  # This one loses nothing.
                wrapper.close_if_unusable_or_obsolete()
        else:
            with caught_as_by_the_orm():
                raise IntegrityError
    with atomic():
        run(wrapper, "select 1")
        wrapper.close()
    assert (site.held, column(wrapper, "select n from items")) == (0, [])


@on_postgresql
@pytest.mark.parametrize("route", ["cursor", "raw"])
def test_a_cancel_reaches_a_connection_that_an_earlier_job_pinned(site, route):
    wrapper = site.connect()
    wrapper.inc_thread_sharing()
    with ThreadPool(1) as workers, workers.group() as group:
        workers.submit(run, wrapper, site.set_tenant).result()
        target = wrapper.connection if route == "raw" else wrapper
        job = group.submit(run, target, "select pg_sleep(60)")
        wait_until(lambda: site.db.admin(SLEEPING), "the query")
        group.cancel()
        assert not wait([job], 30).not_done


@on_postgresql
@pytest.mark.parametrize("method", ["cancel", "cancel_safe"])
def test_another_thread_can_cancel_a_statement(site, method):
    wrapper = site.connect()
    wrapper.inc_thread_sharing()
    wrapper.ensure_connection()
    with ThreadPool(1) as workers:
        job = workers.submit(run, wrapper, "select pg_sleep(60)")
        wait_until(lambda: site.db.admin(SLEEPING), "the query")
        getattr(wrapper.connection, method)()
        assert "user request" in str(job.exception())
    getattr(wrapper.connection, method)()
    assert (site.held, value(wrapper, "select 1")) == (0, 1)


def test_a_cancelled_jobs_query_and_wait_end_and_its_block_is_rolled_back(site):
    sleep = f"select {'' if site.is_mysql else 'pg_'}sleep(60) from items"
    wrapper, started = site.connect({"timeout": 60}), threading.Event()

    def write():
        django.db.connections[ALIAS] = own = wrapper.copy()
        with atomic():
            run(own, "insert into items values (1)")
            started.set()
            transaction.on_commit(pytest.fail, ALIAS)
            with suppress(OperationalError), atomic():
                run(own, sleep)

    with ThreadPool(2) as workers, workers.group() as group:
        jobs = [group.submit(write)]
        assert started.wait(30)
        jobs.append(group.submit(lambda: run(wrapper.copy(), "insert into items values (2)")))
        wait_until(lambda: site.pool.metrics().pending, "the second job to wait")
        group.cancel()
        assert not wait(jobs, 30).not_done
    assert (site.held, column(wrapper, "select n from items")) == (0, [])


@on_postgresql
def test_a_failed_transaction_is_not_usable(site):
    """`TestCase` asks, before it checks constraints."""
    wrapper = site.connect()
    with atomic():
        with suppress(django.db.DataError):
            run(wrapper, "select 1 / 0")
        assert not wrapper.is_usable()
        transaction.set_rollback(True, ALIAS)
    assert (wrapper.is_usable(), site.held) == (True, 0)


@on_postgresql
def test_a_block_that_the_server_has_failed_raises_and_runs_no_hook(site):
    wrapper = site.connect()
    with pytest.raises(django.db.DatabaseError, match="division by zero"), atomic():
        transaction.on_commit(pytest.fail, ALIAS)
        run(wrapper, "insert into items values (1)")
        with suppress(django.db.DataError):
            run(wrapper, "select 1 / 0")
    assert (site.held, site.db.items()) == (0, [])


def test_nothing_is_committed_alone_once_a_transactions_session_is_lost(site):
    wrapper = site.connect()
    run(wrapper, "begin", "insert into items values (1)")
    site.db.kill_sessions() if site.is_mysql else site.db.terminate_sessions()
    for _ in range(2):
        with pytest.raises(django.db.Error):
            run(wrapper, "insert into items values (2)")
    wrapper.close()
    assert column(wrapper, "select n from items") == []


def test_a_timeout_is_an_operational_error_that_names_the_pool_and_the_holder(site):
    wrapper = site.connect({"timeout": 0})
    run(wrapper, site.set_tenant)
    with pytest.raises(OperationalError, match=r"(?s)django-default.*MainThread"):
        on_threads(1, lambda _: run(wrapper.copy(), "select 1"))


@pytest.mark.parametrize("shared", [False, True])
def test_a_thread_that_ends_returns_what_it_alone_has_pinned(site, shared):
    wrapper = site.connect()
    wrapper.inc_thread_sharing()
    thread = threading.Thread(
        target=lambda: run(wrapper if shared else wrapper.copy(), site.set_tenant)
    )
    thread.start()
    thread.join()
    assert value(wrapper, site.tenant) == ("a" if shared else "")
    assert site.pool.metrics().leaked == 0


@on_postgresql
def test_a_call_on_the_loops_shared_threads_keeps_nothing(site):
    wrapper = site.connect({"pool_mode": "session"})

    async def error_page():
        await sync_to_async(lambda: run(wrapper.copy(), "select 1"), thread_sensitive=False)()
        return site.held

    assert asyncio.run(error_page()) == 0


@on_postgresql
@pytest.mark.parametrize("thread", ["one that ends", "the loop's"])
def test_an_open_server_side_cursor_outlasts_the_thread_that_opened_it(site, thread):
    wrapper = site.connect()

    def start(_=None):
        run(own := wrapper.copy(), site.set_tenant)
        cursor = own.chunked_cursor()
        cursor.execute("select generate_series(1, 2)")
        return cursor

    if thread == "one that ends":
        (cursor,) = on_threads(1, start)
    else:
        cursor = asyncio.run(sync_to_async(start, thread_sensitive=False)())
    assert (cursor.fetchall(), site.held) == ([(1,), (2,)], 1)
    cursor.close()
    assert (site.held, value(wrapper, site.tenant)) == (0, "")


@on_postgresql
def test_a_server_side_cursor_a_copy_and_a_stream_keep_it_while_they_are_open(site):
    wrapper, held = site.connect(), []
    with wrapper.cursor() as cursor, cursor.copy("copy items from stdin") as copy:
        held.append(site.held)
        for n in range(3):
            copy.write_row([n])
    with wrapper.chunked_cursor() as cursor:
        held.append(site.held)
        cursor.execute("select n from items")
        with atomic():
            assert cursor.fetchone() == (0,)
        held.append(site.held)
        assert list(cursor) == [(1,), (2,)]
    held.append(site.held)
    held += [site.held for _ in wrapper.cursor().stream("select 1")]
    assert ([*held, site.held], site.pool.metrics().pins) == ([1, 0, 1, 0, 1, 0], 0)


@on_postgresql
def test_results_need_nothing_more_of_their_connection(site):
    wrapper = site.connect(TIME_ZONE="Asia/Tokyo")
    cursor = wrapper.cursor()
    cursor.execute("select array['2020-01-01'::timestamptz] as é; select row('a'), array['b']")
    wrapper.close_pool()
    assert cursor.description[0].name == "é"
    assert cursor.fetchall() == [([datetime(2020, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))],)]
    assert (cursor.nextset(), cursor.fetchall()) == (True, [(("a",), ["b"])])


@on_postgresql
def test_registering_types_and_reading_the_address_pin_nothing(site):
    wrapper = site.connect()
    wrapper.ensure_connection()
    raw = wrapper.connection
    raw.adapters.register_loader("int4", TextLoader)
    raw.cursor_factory = counting = type("Counting", (raw.cursor_factory,), {})
    assert isinstance(raw, psycopg.Connection)
    used = [each.cursor().execute("select 1") for each in (wrapper, wrapper.copy())]
    assert [isinstance(cursor, counting) for cursor in used] == [True, False]
    assert (raw.info.dbname, hasattr(raw, "get_dsn_parameters")) == (site.db.name, False)
    assert [value(each, "select 1") for each in (wrapper, wrapper.copy(), wrapper)] == ["1", 1, "1"]
    assert site.held == 0


@on_postgresql
def test_a_backend_that_looks_a_type_up_as_postgis_does_is_pinned_only_for_that(site):
    found = []

    class Spatial(import_module(f"{ENGINE}.base").DatabaseWrapper):
        def get_new_connection(self, params):
            conn = super().get_new_connection(params)
            found[:] = found or [TypeInfo.fetch(conn, "point")]
            found[0].register(conn)
            conn.adapters.register_loader(found[0].oid, ByteaLoader)
            return conn

    wrapper = site.connect(kind=Spatial)
    for held in 1, 0:
        assert (value(wrapper, "select array[point(1, 2)]"), site.held) == ([b"(1,2)"], held)
        wrapper.close()


@on_postgresql
def test_lastval_is_this_requests_or_an_error(site):
    wrapper, insert = site.connect(), "insert into orders (n) values (null)"
    site.add_table()
    run(wrapper, insert)
    with pytest.raises(django.db.DatabaseError, match="not yet defined"), atomic():
        run(wrapper, "update orders set n = 1", "select lastval()")
    run(wrapper, insert)
    with pytest.raises(django.db.DatabaseError, match="one atomic"):
        run(wrapper, "select currval('orders_id_seq')")
    with atomic():
        run(wrapper, insert)
        assert value(wrapper, "select lastval()") == 3


@on_mysql
def test_mysqls_functions_give_this_requests_value_or_an_error(site):
    wrapper, insert = site.connect(), "insert into orders (n) values (null)"
    site.add_table()
    other, last = wrapper.copy(), "select last_insert_id()"
    run(wrapper, insert)
    assert value(other, last) == 0
    run(other, insert + (" returning id" if other.mysql_is_mariadb else ""))
    assert [value(each, last) for each in (wrapper, other, wrapper)] == [1, 2, 1]
    for statement in "select found_rows()", "select row_count()", "show warnings":
        with pytest.raises(django.db.ProgrammingError, match="one atomic"):
            run(wrapper, statement)
    with atomic():
        run(wrapper, "update orders set n = id")
        assert value(wrapper, "select row_count()") == 2
    assert site.held == 0
    run(wrapper, "select sql_calc_found_rows * from orders limit 1")
    assert value(wrapper, "select found_rows()") == 2


@on_postgresql
def test_settings_that_are_changed_for_a_tenant_reach_only_its_sessions(site):
    wrapper, seen = site.connect({"max_uses": 1}), []
    for tenant in "aba":
        wrapper.settings_dict["OPTIONS"]["options"] = f"-c app.tenant={tenant}"
        seen += [value(wrapper, site.tenant), wrapper.pool]
        wrapper.close()
    assert (seen[::2], seen[1] is seen[5], seen[1] is seen[3]) == (["a", "b", "a"], True, False)


def test_a_subclass_is_asked_for_the_login_at_each_dial(site):
    server, tried = site.db.server, []

    class Rotating(import_module(f"{site.engine}.base").DatabaseWrapper):
        def get_connection_params(self):
            return super().get_connection_params() | {"user": server.user}

        def get_new_connection(self, params):
            try:
                return super().get_new_connection(params | {"password": "expired"})
            except self.Database.OperationalError:
                tried.append(None)
                return super().get_new_connection(params | {"password": server.password})

    wrapper = site.connect({"max_uses": 2}, Rotating, USER="nobody", PASSWORD="")
    assert [value(wrapper, "select 1") for _ in range(5)] == [1] * 5
    assert len(tried) == site.pool.metrics().created == 3


@on_postgresql
def test_a_request_waits_for_a_server_that_has_yet_to_answer_and_a_command_does_not(
    site, monkeypatch
):
    monkeypatch.setattr(f"{ENGINE}._pool._serving", False)
    unused = site._stack.enter_context(socket.socket())
    unused.bind((HOST, 0))  # It does not listen, so dials are refused.
    port = unused.getsockname()[1]
    wrapper = site.connect({"timeout": 0.5}, PORT=port)
    with pytest.raises(OperationalError, match=r"^connection failed"):
        wrapper.ensure_connection()
    monkeypatch.setattr(f"{ENGINE}._pool._serving", True)
    with pytest.raises(OperationalError, match="has no connection: connection failed"):
        wrapper.ensure_connection()
    assert site.pool.config.retry_for is None
