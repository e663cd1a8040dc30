"""What the documentation shows, run against real servers."""

import socket

import pytest

from tests.support.pages import NEED_SERVERS, ROOT, promised_output, snippets
from tests.support.postgresql import Database
from tests.support.programs import python
from tests.support.servers import HOST

pytestmark = pytest.mark.servers

DEMO = ROOT / "docs" / "examples" / "demo.py"
SNIPPETS = [snippet for page in NEED_SERVERS for snippet in snippets(page)]
SETTINGS = [snippet for snippet in SNIPPETS if snippet.startswith("DATABASES")]
SCRIPTS = [snippet for snippet in SNIPPETS if snippet not in SETTINGS]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: f"script{SCRIPTS.index(script)}")
def test_a_snippet_prints_what_its_comments_say(db, redis_server, script):
    expected = promised_output(script)
    assert expected
    done = python("-c", script, env=db.environment() | {"REDIS_URL": redis_server.url()})
    assert (done.stdout.splitlines(), done.stderr) == (expected, "")


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: SETTINGS.index(settings))
def test_the_django_settings_work(postgres, settings):
    script = f"""{settings}
import django
from django.conf import settings
from django.db import connection
settings.configure(DATABASES=DATABASES, INSTALLED_APPS=INSTALLED_APPS)
django.setup()
print(connection.cursor().execute("select current_database()").fetchone()[0])
print(connection.pool.shardpool.metrics().live)
"""
    with Database(postgres, "app") as db:
        assert python("-c", script, env=db.environment()).stdout == "app\n1\n"


def test_the_demo_runs_on_a_users_database_and_removes_its_table(db):
    done = python(DEMO, db.url(), "--writes=200", env={})
    assert "200 acknowledged, 0 lost" in done.stdout
    assert db.server.password not in done.stdout + done.stderr
    assert db.query("select tablename from pg_tables where schemaname = 'public'") == ["items"]


@pytest.mark.parametrize(
    ("password", "server_is_up", "cause"),
    [
        ("hunter2", True, "the password is wrong"),
        ("hunter2%zz", True, "percent-encode"),
        ("hunter2", False, "nothing is listening"),
    ],
)
def test_the_demo_explains_a_bad_url_without_its_password(postgres, password, server_is_up, cause):
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        url = postgres.url(port=None if server_is_up else not_listening.getsockname()[1])
        done = python(DEMO, url.replace(postgres.password, password), env={}, status=1)
    assert cause in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_the_gil_is_off_after_importing_every_driver_and_adapter():
    script = """
import sys
import flask, granian, gunicorn, pg8000, waitress
import shardpool.integrations.django.base
import shardpool.integrations.redis
import shardpool.integrations.sqlalchemy
import shardpool.managers.asyncpg
import shardpool.managers.psycopg
import sqlalchemy.orm
print(sys.flags.gil, sys._is_gil_enabled())
"""
    assert python("-c", script, env={"PYTHON_GIL": ""}).stdout == "None False\n"
