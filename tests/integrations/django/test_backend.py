import django.db
import psycopg
import pytest
from django.core.exceptions import ImproperlyConfigured

from tests.support.clients import PID, django_connections
from tests.support.programs import python
from tests.support.servers import wait_until

pytestmark = pytest.mark.servers


@pytest.fixture
def configure(db):
    """Gives a `connections` for these settings, and closes its pool afterwards."""
    made = []

    def configure(pool=True, **settings):
        made.append(django_connections(db.url(), pool, **settings))
        return made[-1]

    yield configure
    for connections in made:
        connections["default"].close()
        connections["default"].close_pool()


def value(connections, statement):
    with connections["default"].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0]


def test_a_project_migrates_and_serves_32_threads_on_4_connections(db):
    environment = db.environment() | {"DJANGO_SETTINGS_MODULE": "shop.settings"}
    python("manage.py", "migrate", env=environment)
    wait_until(lambda: not db.sessions(), "the migration's session to end")
    with db.peak_sessions() as peaks:
        done = python("-m", "shop.load", env=environment)
    assert (done.stdout, done.stderr) == ("4\n", "")
    assert peaks == {"": 4}
    assert db.query("select number from shop_order order by 1") == list(range(0, 640, 2))


@pytest.mark.parametrize("options", [[], ["--parallel", "2"]], ids=["serial", "parallel"])
def test_the_test_runner_uses_the_test_database_and_drops_it(db, options):
    done = python("manage.py", "test", "shop", "--noinput", *options, env=db.environment())
    assert "Ran 5 tests" in done.stderr
    assert done.stderr.count("Cloning test database") == (2 if options else 0)
    assert db.admin("select datname from pg_database where datname like 'test%'") == []
    assert db.query("select to_regclass('shop_order')") == [None]


def test_a_child_forked_while_connected_gets_a_session_of_its_own(db):
    script = f"""
import os
from shop.tests import value
parents = value({PID!r})
if os.fork() == 0:
    print(value({PID!r}) == parents)
else:
    os.wait()
    print(value({PID!r}) == parents)
"""
    done = python("manage.py", "shell", "-v0", "-c", script, env=db.environment())
    assert done.stdout == "False\nTrue\n"


def test_closing_in_a_transaction_rolls_it_back(db, configure):
    connections = configure()
    connections["default"].set_autocommit(False)
    session = value(connections, "insert into items values (1) returning pg_backend_pid()")
    connections["default"].close()

    assert value(connections, "insert into items values (2) returning pg_backend_pid()") == session
    assert db.items() == [2]


def test_role_isolation_level_and_time_zone_are_applied(db, configure):
    options = {"assume_role": "pg_monitor", "isolation_level": psycopg.IsolationLevel.SERIALIZABLE}
    connections = configure({"max_total": 1}, options=options, TIME_ZONE="Europe/Oslo")
    for _ in range(2):
        connections["default"].set_autocommit(False)
        assert value(connections, "select current_user") == "pg_monitor"
        assert value(connections, "show transaction_isolation") == "serializable"
        assert value(connections, "show timezone") == "Europe/Oslo"
        connections["default"].close()


def test_a_changed_password_is_used_for_the_next_dial(db, configure):
    connections = configure(PASSWORD="expired")
    with pytest.raises(django.db.OperationalError, match="password"):
        value(connections, "select 1")
    connections["default"].settings_dict["PASSWORD"] = db.server.password
    assert value(connections, "select 1") == 1


@pytest.mark.parametrize(
    ("given", "settled"),
    [
        (True, {"max_total": 4}),
        ({}, {"max_total": 4}),
        ({"max_total": 7}, {"max_total": 7}),
        ({"min_size": 2}, {"max_total": 2}),
        (
            {"max_size": " 7\n", "timeout": "2.5", "max_waiting": "0", "max_lifetime": "None"},
            {"max_total": 7, "acquire_timeout": 2.5, "max_waiters": None, "max_lifetime": None},
        ),
        ({"name": "007", "ping_after": "0"}, {"name": "007"}),
        (
            {"min_size": 2, "max_size": 30, "timeout": 10, "max_idle": 60, "max_waiting": 0},
            {"max_total": 30, "acquire_timeout": 10, "idle_timeout": 60, "max_waiters": None},
        ),
    ],
)
def test_options_may_be_text_or_written_for_psycopg_pool(configure, given, settled):
    config = configure(given)["default"].pool.shardpool.config
    assert {name: getattr(config, name) for name in settled} == settled


def test_the_pool_can_be_switched_off(configure):
    connections = configure(False)
    first = value(connections, PID)
    connections["default"].close()
    assert value(connections, PID) != first


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"CONN_MAX_AGE": 60}, "CONN_MAX_AGE"),
        ({"pool": "yes"}, "True, False or a dict"),
        ({"pool": {"max_totl": 3}}, "no option 'max_totl'"),
        ({"pool": {"max_total": -1}}, "max_total"),
        ({"pool": {"max_total": "many"}}, "max_total"),
        ({"pool": {"max_size": ""}}, "max_size .* not an empty string"),
        ({"pool": {"ping_after": "soon"}}, "ping_after"),
        ({"pool": {"pool_mode": "statement"}}, "pool_mode must be 'transaction' or 'session'"),
    ],
)
def test_a_bad_setting_is_named(configure, settings, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        value(configure(**settings), "select 1")
