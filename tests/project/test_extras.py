"""Each stack's first example, on shardpool as installed outside the checkout with that extra."""

import sys
from contextlib import contextmanager
from itertools import chain

import pytest

from tests.support.installing import commit_sources, empty_environment, run
from tests.support.mysql import MySQLDatabase
from tests.support.pages import ROOT, promised_output, snippets
from tests.support.postgresql import Database

pytestmark = [pytest.mark.py314t, pytest.mark.timeout(600)]

# By the extras that they need: pages, and which example on each.
EXAMPLES = {
    "psycopg": [("../README", 0)],
    "django": [("../README", 1), ("django", 0)],
    "flask,psycopg": [("../README", 2), ("wsgi", 0)],
    "fastapi,psycopg": [("../README", 3), ("fastapi", 0)],
    "django-mysql": [("mysql", 0)],
    "mysql": [("mysql", 1)],
    "sqlalchemy,psycopg": [("sqlalchemy", 0)],
    "sqlalchemy-async,psycopg": [("sqlalchemy", 1)],
    "redis": [("redis", 0)],
    "psycopg-pool": [("psycopg_pool", 0)],
}
# What calls the README's applications, by their place on the page.
CALLS = {
    2: 'print(app.test_client().get("/").json)  # [42]\npool.close()',
    3: """
from fastapi.testclient import TestClient
with TestClient(app) as client:
    print(client.get("/").json())  # [42]
""",
}
USE_SETTINGS = """
import django
from django.conf import settings
from django.db import connection
DATABASES["default"] |= {login!r}
settings.configure(DATABASES=DATABASES, INSTALLED_APPS=INSTALLED_APPS)
django.setup()
with connection.cursor() as cursor:
    cursor.execute("select count(*) from items")
    print(cursor.fetchone()[0])  # 0
print(type(connection.pool).__module__.partition(".")[0])  # shardpool
"""


@pytest.fixture
def check(postgres, mariadb, redis_server, tmp_path):
    @contextmanager
    def database(page):
        with MySQLDatabase(mariadb, "app") if page == "mysql" else Database(postgres, "app") as db:
            yield db

    def check(python, page, index):
        script = snippets(ROOT / "docs" / f"{page}.md")[index]
        script += CALLS.get(index, "") if page == "../README" else ""
        with database(page) as db:
            if script.startswith("DATABASES"):
                login = {
                    key.upper(): db.login()[key] for key in ("host", "port", "user", "password")
                }
                script += USE_SETTINGS.format(login=login)
            urls = {"DATABASE_URL": db.url(), "REDIS_URL": redis_server.url()}
            printed = run(python, "-Werror", "-c", script, cwd=tmp_path, **urls)
        assert printed.splitlines() == promised_output(script) != []

    return check


def installed(requirement, directory):
    directory.mkdir()
    python, pip = empty_environment(directory)
    test_client = ["httpx2"] if "fastapi" in requirement else []
    run(*pip, "install", "--prefer-binary", requirement, *test_client, cwd=directory)
    return python


@pytest.fixture
def repository(tmp_path_factory):
    return commit_sources(tmp_path_factory.mktemp("repository"))


def test_from_a_wheel_each_example_needs_only_its_own_extra(repository, check, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", repository, cwd=tmp_path)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    for extras, examples in EXAMPLES.items():
        python = installed(f"shardpool[{extras}] @ {wheel.as_uri()}", tmp_path / extras)
        for example in examples:
            check(python, *example)


def test_from_a_git_url_the_extras_work_together(repository, check, tmp_path):
    requirement = f"shardpool[{','.join(EXAMPLES)}] @ git+{repository.as_uri()}"
    python = installed(requirement, tmp_path / "all")
    for example in chain(*EXAMPLES.values()):
        check(python, *example)
