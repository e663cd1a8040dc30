"""Which tests a run takes, and the fixtures that any of them may use.

The servers and drivers are imported by their fixtures, as most environments lack them.
"""

import itertools
from collections import Counter
from pathlib import Path

import pytest

from tests.support.rig import KINDS, Rig
from tests.support.suites import SUITES, suite_of

SERVERS = {"postgres", "redis_server", "mariadb", "mysql8", "mysql_server"}
_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption(
        "--suite",
        choices=SUITES,
        default="main",
        help="collect the modules with this mark; a module that is named is always collected",
    )
    parser.addoption(
        "--brief",
        action="store_true",
        help="leave out the long tests, and take one kind of each pool and one MySQL server",
    )


def pytest_ignore_collect(collection_path, config):
    if collection_path.match("test_*.py") and suite_of(collection_path) != config.option.suite:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    def is_dispensable(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        on_mysql = any(isinstance(each, str) and each == "mysql8" for each in parameters)
        return on_mysql or item.get_closest_marker("long")

    if config.option.brief:
        config.hook.pytest_deselected(items=list(filter(is_dispensable, items)))
        items[:] = itertools.filterfalse(is_dispensable, items)


def pytest_terminal_summary(terminalreporter, config):
    modules = [module for folder in config.args for module in Path(folder).rglob("test_*.py")]
    for suite, count in Counter(map(suite_of, modules)).items():
        if suite in SUITES and suite != config.option.suite:
            terminalreporter.line(f"modules left to --suite={suite}: {count}")


def pytest_generate_tests(metafunc):
    if SERVERS.intersection(metafunc.fixturenames) and suite_of(metafunc.module.__file__) == "main":
        pytest.fail(f"{metafunc.definition.nodeid} needs a server: mark its module `servers`")
    if "rig" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("kinds")
        kinds = marker.args if marker else list(KINDS)
        if metafunc.config.option.brief:  # the first kind of `Pool`, and the first of `AsyncPool`
            kinds = {kind.endswith("loops"): kind for kind in reversed(kinds)}.values()
        metafunc.parametrize("rig", list(kinds), indirect=True)


@pytest.fixture
def rig(request):
    """A pool of each kind, or of those that the `kinds` mark names."""
    rig = Rig(request.param)
    yield rig
    rig.finish()


def _serve(name):
    from tests.support import servers

    with getattr(servers, name)() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    yield from _serve("Postgres")


@pytest.fixture(scope="session")
def redis_server():
    yield from _serve("Redis")


@pytest.fixture(scope="session")
def mariadb():
    yield from _serve("MariaDB")


@pytest.fixture(scope="session")
def mysql8():
    yield from _serve("MySQL")


@pytest.fixture(params=["mariadb", "mysql8"])
def mysql_server(request):
    """Each of the two servers in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def mysql_db(mysql_server):
    """A new database on each of the two servers, with an empty table `items (n int)`."""
    from tests.support.mysql import MySQLDatabase

    with MySQLDatabase(mysql_server, f"db{next(_numbers)}") as database:
        yield database


@pytest.fixture
def db(postgres):
    """A new database, with an empty table `items (n int)`."""
    from tests.support.postgresql import Database

    with Database(postgres, f"db{next(_numbers)}") as database:
        yield database


@pytest.fixture
def proxy(postgres):
    from tests.support.proxy import Proxy

    with Proxy(postgres.port) as proxy:
        yield proxy
