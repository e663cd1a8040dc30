"""The MySQL `ENGINE` on a real MariaDB, beside Django's own with `CONN_MAX_AGE`."""

import os
import shutil
import warnings
from contextlib import ExitStack, closing
from importlib import import_module

import django.db
import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db.utils import ConnectionHandler

from shardpool import Budget, adapters
from tests.support.mysql import ID, MySQLDatabase, column, value
from tests.support.programs import APPS, python
from tests.support.proxy import Proxy
from tests.support.servers import HOST, wait_until
from tests.support.threads import on_threads
from tests.support.tracing import Traced

pytestmark = pytest.mark.servers

THEIRS, OURS = "django.db.backends.mysql", "shardpool.integrations.django.mysql"


@pytest.fixture
def db(mariadb):
    with MySQLDatabase(mariadb, "django") as database:
        yield database


def database(db, **changes):
    server = db.server
    login = {"USER": server.user, "PASSWORD": server.password, "HOST": HOST, "PORT": server.port}
    options = {"ssl_disabled": True} | changes.pop("OPTIONS", {})
    return {"ENGINE": OURS, "NAME": db.name, **login, "OPTIONS": options} | changes


@pytest.fixture
def stack(db):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(db, stack):
    """Gives a wrapper with these settings, and closes it and its pool afterwards."""
    import_module(f"{OURS}.base")  # It gives Django's own backend a driver too.
    if not settings.configured:
        settings.configure()
        django.setup()

    def connect(pool=None, **changes):
        changes["OPTIONS"] = changes.get("OPTIONS", {}) | ({} if pool is None else {"pool": pool})
        wrapper = ConnectionHandler({"default": database(db, **changes)})["default"]
        if wrapper.settings_dict["ENGINE"] == OURS:
            stack.callback(wrapper.close_pool)
        stack.callback(wrapper.close)
        return wrapper

    return connect


@pytest.fixture
def both(connect):
    def both(pool=None, **changes):
        theirs = connect(ENGINE=THEIRS, CONN_MAX_AGE=600, **changes)
        return {"ours": connect(pool, **changes), "theirs": theirs}

    return both


def request(wrapper, *statements):
    """Do what Django does round a view. Gives the last statement's value, if it has one."""
    wrapper.close_if_unusable_or_obsolete()
    try:
        rows = [column(wrapper, statement) for statement in statements or [ID]][-1]
        return rows[0] if rows else None
    except django.db.Error:
        return "error"
    finally:
        wrapper.close_if_unusable_or_obsolete()


def each(wrappers, *statements):
    return {name: request(wrapper, *statements) for name, wrapper in wrappers.items()}


@pytest.mark.parametrize("event", ["restart", "kill", "wait_timeout"])
def test_no_request_sees_a_session_that_the_server_has_ended(db, both, event):
    wrappers = both({"ping_after": None, "clean_session": False})
    each(wrappers, f"set wait_timeout = {1 if event == 'wait_timeout' else 600}")
    ends = {"restart": db.server.restart, "kill": db.kill_sessions}
    ends.get(event, db.wait_for_no_sessions)()
    assert each(wrappers, "select 1") == {"ours": 1, "theirs": "error"}
    assert each(wrappers, "select 1") == {"ours": 1, "theirs": 1}


def test_a_transaction_left_open_does_not_reach_the_next_request(both):
    wrappers = both()
    each(wrappers, "begin")
    assert each(wrappers, "select @@in_transaction") == {"ours": 0, "theirs": 1}


def test_writes_left_uncommitted_with_autocommit_off_are_rolled_back(db, both):
    for wrapper in both().values():
        wrapper.set_autocommit(False)
        column(wrapper, "insert into items values (1)")
        assert request(wrapper, "select count(*) from items") == 0


@pytest.mark.parametrize("in_a_request", [False, True])
def test_a_forked_child_has_sessions_of_its_own(both, in_a_request):
    wrappers = both()
    parents = each(wrappers)
    if in_a_request:
        wrappers["ours"].ensure_connection()
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of threads
        child = os.fork()
    if child == 0:
        try:
            found = each(wrappers)
            wrappers["ours"].close_pool()
            os.write(writing, repr([found["ours"] > parents["ours"], found["theirs"]]).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as report:
        assert report.read() == repr([True, parents["theirs"]])
    os.waitpid(child, 0)
    assert each(wrappers) == parents


def test_many_threads_need_few_sessions(both):
    def sessions(wrapper):
        def serve(_):
            with closing(wrapper.copy()) as mine:
                return {request(mine) for _ in range(5)}

        return set().union(*on_threads(12, serve))

    found = {name: sessions(wrapper) for name, wrapper in both({"max_total": 3}).items()}
    assert "error" not in found["ours"]
    assert len(found["ours"]) <= 3
    assert len(found["theirs"]) == 12


def test_a_request_sends_no_more_than_on_a_persistent_connection(db, both, stack):
    proxy = stack.enter_context(Proxy(db.server.port))

    def cost(wrapper):
        request(wrapper)
        before = proxy.sent
        request(wrapper)
        return proxy.sent - before

    ours, theirs = map(cost, both({"ping_after": None}, PORT=proxy.port).values())
    assert ours == theirs


@pytest.mark.parametrize("pool", [True, False, {"clean_session": True}], ids=repr)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"AUTOCOMMIT": False},
        {"OPTIONS": {"isolation_level": None}},
        {"OPTIONS": {"isolation_level": "Serializable", "init_command": "set sql_mode = 'ANSI'"}},
    ],
    ids=["defaults", "no-autocommit", "server-isolation", "options"],
)
def test_a_session_is_set_up_as_djangos_own(both, pool, changes):
    state = "select concat(@@autocommit, @@tx_isolation, @@sql_mode, @@character_set_client)"
    wrappers = both(pool, **changes)
    expected = request(wrappers["theirs"], state)
    assert expected != "error"
    assert [request(wrappers["ours"], state) for _ in range(2)] == [expected] * 2


def test_sql_auto_is_null_is_off_whatever_the_server_has(db, connect):
    with db.server_setting("sql_auto_is_null", 1):
        assert request(connect(), "select @@sql_auto_is_null") == 0


def test_a_demoted_server_retires_the_connection(db, both):
    with db.account() as login:
        wrappers = both(USER=login["user"], PASSWORD=login["password"])
        before = each(wrappers)
        with db.server_setting("read_only", 1):
            assert set(each(wrappers, "insert into items values (1)").values()) == {"error"}
        assert [name for name, id in each(wrappers).items() if id == before[name]] == ["theirs"]


def test_settings_written_for_mysqlclient_work(db, connect, monkeypatch):
    options = {"init_command": "set @a = 1; set @b = 2", "compress": True, "read_timeout": 0}
    options |= {"auth_plugin": "mysql_native_password", "ssl_mode": "DISABLED"}
    monkeypatch.setenv("MYSQL_UNIX_PORT", str(db.server.unix_socket))
    host = "select host from information_schema.processlist where id = connection_id()"
    for pool in True, False:
        wrapper = connect(pool, HOST="localhost", OPTIONS=options)
        assert request(wrapper, "do 1; do 2", "select @a + @b") == 3
        assert request(wrapper, host) == "localhost"


def test_later_results_keep_the_connection_until_they_are_read(connect):
    wrapper = connect()
    cursor = wrapper.cursor()
    cursor.execute("select 1; select 2")
    assert wrapper.pool.metrics().idle == 0
    assert cursor.nextset()
    assert (wrapper.pool.metrics().idle, cursor.fetchall(), cursor.nextset()) == (1, ((2,),), None)


def test_get_new_connection_gives_one_outside_the_pool(connect):
    wrapper = connect({"max_total": 1})
    session = value(wrapper)
    with wrapper.get_new_connection(wrapper.get_connection_params()) as conn:
        assert value(conn) != session
    assert [request(wrapper), request(wrapper)] == [session] * 2


def test_a_connection_behind_a_tracers_proxy_returns_to_the_pool(connect):
    wrapper = connect()
    session = value(wrapper)
    wrapper.connection = Traced(wrapper.connection)
    wrapper.close()
    assert request(wrapper) == session


@pytest.mark.parametrize("pool", [True, False])
def test_a_password_is_sent_in_utf_8_as_by_mysqlclient(db, connect, pool):
    with db.account("pä€") as login:
        assert request(connect(pool, USER=login["user"], PASSWORD="pä€"), "select 1") == 1


@pytest.mark.parametrize(
    ("pool", "sizes"),
    [
        ({"min_size": "2", "max_size": 10}, (2, 10)),
        ({"min_size": 2, "max_size": None}, (2, 2)),
        ({"min_size": 3, "max_total": 2}, (2, 2)),
        ({"min_size": 3, "budget": Budget(2)}, (2, None)),
        ({"max_total": None}, (0, None)),
    ],
)
def test_sizes_are_read_as_for_postgresql(connect, pool, sizes):
    config = connect(pool).pool.config
    assert (config.min_total, config.max_total) == sizes


def test_close_pool_ends_the_sessions_and_a_query_starts_again(db, connect):
    wrapper = connect()
    first = request(wrapper)
    wrapper.close_pool()
    db.wait_for_no_sessions()
    assert request(wrapper) > first


def test_every_tuning_option_reaches_the_pool(connect):
    events = []
    options = dict.fromkeys(adapters.TUNING, 50) | {"min_total": 0, "name": "mine"}
    options |= {"budget": Budget(2), "on_event": events.append}
    wrapper = connect(options)
    assert request(wrapper, "select 1") == 1
    config = wrapper.pool.config
    assert {name: getattr(config, name) for name in options} == options
    assert config.max_total is None
    assert wait_until(lambda: events, "an event")[0].kind == "opened"


def test_the_hooks_run_and_health_checks_ping(db, connect):
    calls = []
    wrapper = connect({"check": lambda _: calls.append("c"), "reset": lambda _: calls.append("r")})
    request(wrapper)
    calls.clear()
    request(wrapper, "select 1", "select 2")
    assert calls[:3] == ["c", "r", "r"]
    assert calls.count("c") == 1
    wrapper.close_pool()
    wrapper = connect(CONN_HEALTH_CHECKS=True, CONN_MAX_AGE="0")
    pings = """select variable_value + 0 from information_schema.session_status
        where variable_name = 'com_admin_commands'"""
    assert [request(wrapper, "select 1", pings) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("pool", "changes", "cause"),
    [
        (True, {"CONN_MAX_AGE": 60}, "CONN_MAX_AGE.* must be 0"),
        (True, {"CONN_MAX_AGE": None}, "CONN_MAX_AGE.* must be 0"),
        ({"size": 3}, {}, "no option 'size'"),
        ({"max_total": "many"}, {}, "max_total must be a plain number"),
        ({"check": "app.check"}, {}, "check must be a function"),
        (False, {"CONN_MAX_AGE": "long"}, "CONN_MAX_AGE must be a plain number"),
        ({"connection_class": object}, {}, "no option 'connection_class'"),
        (5, {}, "True, False or a dict"),
    ],
)
def test_a_bad_setting_is_refused_by_name(connect, pool, changes, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        connect(pool, **changes).ensure_connection()


def test_loading_the_engine_leaves_pymysqls_exceptions_as_they_were():
    script = f"import pymysql, {OURS}.base; print(pymysql.err.Error is pymysql.Error)"
    assert python("-c", script, env={}).stdout == "True\n"


def test_the_engine_is_refused_once_django_has_another_driver():
    script = f"""
import sys, types, pymysql
sys.modules["MySQLdb"] = other = types.ModuleType("MySQLdb")
vars(other).update(version_info=(9,), __path__=pymysql.__path__)
import {THEIRS}.base, {OURS}.base
"""
    assert "already loaded mysqlclient" in python("-c", script, env={}, status=1).stderr


def test_a_project_migrates_and_runs_its_tests_without_psycopg(db, tmp_path):
    shutil.copytree(APPS / "shop", tmp_path / "shop")
    (tmp_path / "shop/tests.py").write_text(PROJECT_TESTS)
    with (tmp_path / "shop/settings.py").open("a") as file:
        file.write(f"DATABASES = {{'default': {database(db)!r}}}\n")
    script = """
import sys
sys.modules["psycopg"] = None
from django.core.management import execute_from_command_line
execute_from_command_line(["manage.py", "migrate"])
execute_from_command_line(["manage.py", "test", "--noinput"])
"""
    env = {"DJANGO_SETTINGS_MODULE": "shop.settings", "PGDATABASE": "unused"}
    assert "Ran 4 tests" in python("-c", script, env=env, cwd=tmp_path).stderr
    assert db.admin(f"select count(*) from {db.name}.shop_order") == [0]
    assert db.admin(f"show databases like 'test_{db.name}'") == []


PROJECT_TESTS = """
from concurrent.futures import ThreadPoolExecutor

from django.db import DatabaseError, IntegrityError, connection, transaction
from django.test import TestCase, TransactionTestCase

from shop.models import Order


class InsideATransaction(TestCase):
    def test_a_view_commits_and_rolls_back(self):
        assert self.client.post("/place/2").content == b"1"
        assert self.client.post("/place/3").content == b"0"


class Committing(TransactionTestCase):
    def test_threads_use_the_test_database(self):
        with ThreadPoolExecutor(3) as executor:
            list(executor.map(lambda number: Order.objects.create(number=number), range(9)))
        assert Order.objects.count() == 9

    def test_a_savepoint_survives_an_error(self):
        with transaction.atomic():
            order = Order.objects.create(number=1)
            with self.assertRaises(IntegrityError), transaction.atomic():
                Order.objects.create(pk=order.pk, number=2)
        connection.close()
        assert Order.objects.count() == 1

    def test_closing_inside_atomic_saves_nothing(self):
        with self.assertRaisesMessage(DatabaseError, "not committed"), transaction.atomic():
            Order.objects.create(number=1)
            connection.close()
            with self.assertRaises(DatabaseError):
                Order.objects.create(number=2)
        assert Order.objects.count() == 0
"""
