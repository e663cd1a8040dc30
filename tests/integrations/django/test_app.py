"""The pool as an installed app, under Django's own `ENGINE`s and those that are built on them."""

import pytest

from tests.support.mysql import MySQLDatabase
from tests.support.programs import python

pytestmark = pytest.mark.servers

APP = "shardpool.integrations.django"
WRAPPING = """
from django.contrib.contenttypes.models import ContentType  # as django-tenants does
from django.db.backends.{vendor} import base
class DatabaseWrapper(base.DatabaseWrapper):
    def create_cursor(self, name=None):
        return base.DatabaseWrapper.create_cursor(self, name)
"""
SCRIPT = """
import django
from django.conf import settings
settings.configure(DATABASES={databases!r}, INSTALLED_APPS={apps!r})
django.setup()
from django.core import checks
from django.db import connections
print([each.id for each in checks.run_checks() if each.id.startswith("shardpool")])
for wrapper in connections.all():
    wrapper.cursor().execute("select 1")
    pool = getattr(wrapper.pool, "shardpool", wrapper.pool)
    print(type(wrapper).__module__, pool and pool.metrics().idle)
"""


def database(db, engine, **options):
    login = {name.upper(): db.login()[name] for name in ("host", "port", "user", "password")}
    return {"ENGINE": engine, "NAME": db.name, "OPTIONS": options, **login}


def output(folder, databases, *apps):
    script = SCRIPT.format(databases=databases, apps=apps)
    return python("-c", script, env={}, cwd=folder).stdout.splitlines()


@pytest.mark.parametrize(("vendor", "ours"), [("postgresql", APP), ("mysql", f"{APP}.mysql")])
def test_the_app_pools_every_backend_and_leaves_its_name(request, tmp_path, vendor, ours):
    (tmp_path / "wrapping").mkdir()
    (tmp_path / "wrapping/base.py").write_text(WRAPPING.format(vendor=vendor))
    stock = f"django.db.backends.{vendor}"

    def check(db):
        databases = {"default": database(db, stock), "off": database(db, stock, pool=False)}
        databases |= {"wrapped": database(db, "wrapping"), "ours": database(db, ours)}
        assert output(tmp_path, databases, "django.contrib.contenttypes", APP) == [
            "[]",
            f"{stock}.base 1",
            f"{stock}.base None",
            "wrapping.base 1",
            f"{ours}.base 1",
        ]

    if vendor == "mysql":
        with MySQLDatabase(request.getfixturevalue("mariadb"), "installed") as db:
            check(db)
    else:
        check(request.getfixturevalue("db"))


def test_a_check_warns_of_a_tool_that_our_engine_would_mislead(db, tmp_path):
    (tmp_path / "dbbackup").mkdir()
    apps = "django.contrib.contenttypes", "django.contrib.auth", "dbbackup"
    found = output(tmp_path, {"default": database(db, APP)}, *apps)
    assert found[0] == "['shardpool.W001']"
