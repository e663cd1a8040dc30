"""What docs/mysql.md shows, run against real servers."""

import pytest

from tests.support.mysql import MySQLDatabase
from tests.support.pages import ROOT, promised_output, snippets
from tests.support.programs import python

pytestmark = pytest.mark.servers

SETTINGS, SCRIPT = snippets(ROOT / "docs" / "mysql.md")


def test_the_django_settings_work(mariadb):
    with MySQLDatabase(mariadb, "app") as db:
        login = {name.upper(): db.login()[name] for name in ("host", "port", "user", "password")}
        script = f"""{SETTINGS}
DATABASES["default"] |= {login!r}
import django
from django.conf import settings
from django.db import connection
settings.configure(DATABASES=DATABASES, INSTALLED_APPS=INSTALLED_APPS)
django.setup()
with connection.cursor() as cursor:
    cursor.execute("select database()")
    print(cursor.fetchone()[0], connection.pool.metrics().live)
"""
        done = python("-c", script, env={})
    assert (done.stdout, done.stderr) == ("app 1\n", "")


def test_the_script_prints_what_its_comments_say(mysql_db):
    done = python("-c", SCRIPT, env={"DATABASE_URL": mysql_db.url()})
    assert (done.stdout.splitlines(), done.stderr) == (promised_output(SCRIPT), "")
