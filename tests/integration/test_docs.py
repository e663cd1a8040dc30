"""What the documentation shows, run against real servers."""

import re
from pathlib import Path

import pytest

from tests.integration.helpers import Database, python

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "integrations.md").read_text()
SNIPPETS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
SETTINGS = [snippet for snippet in SNIPPETS if snippet.startswith("DATABASES")]
SCRIPTS = [snippet for snippet in SNIPPETS if snippet not in SETTINGS]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: f"script{SCRIPTS.index(script)}")
def test_a_snippet_prints_what_its_comments_say(db, redis_server, script):
    expected = re.findall(r"print\(.*\)  # (.*)", script)
    assert expected
    done = python("-c", script, env=db.environment() | {"REDIS_URL": redis_server.url()})
    assert (done.stdout.splitlines(), done.stderr) == (expected, "")


def test_the_django_settings_work(postgres):
    (settings,) = SETTINGS
    script = f"""{settings}
import django
from django.conf import settings
from django.db import connection
settings.configure(DATABASES=DATABASES)
django.setup()
print(connection.cursor().execute("select current_database()").fetchone()[0])
print(connection.pool.shardpool.metrics().live)
"""
    with Database(postgres, "app") as db:
        assert python("-c", script, env=db.environment()).stdout == "app\n1\n"


def test_the_demo_runs_on_a_users_database_and_removes_its_table(db):
    done = python(ROOT / "docs" / "examples" / "demo.py", db.url(), env={})
    assert db.server.password not in done.stdout + done.stderr
    assert db.admin("select tup_inserted from pg_stat_database where datname = %s", db.name) > [100]
    assert db.query("select tablename from pg_tables where schemaname = 'public'") == ["items"]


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
