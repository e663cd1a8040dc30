import itertools

import pytest

from tests.integration.helpers import Database
from tests.integration.proxy import Proxy
from tests.integration.servers import MariaDB, MySQL, Postgres, Redis

_numbers = itertools.count()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def mysql8():
    with MySQL() as server:
        yield server


@pytest.fixture(params=["mariadb", "mysql8"])
def mysql_server(request):
    """Each of the two servers in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def mysql_db(mysql_server):
    """A new database on each of the two servers, with an empty table `items (n int)`."""
    from tests.integration.mysql import MySQLDatabase  # Not every user of this file has PyMySQL.

    with MySQLDatabase(mysql_server, f"db{next(_numbers)}") as database:
        yield database


@pytest.fixture
def db(postgres):
    """A new database, with an empty table `items (n int)`."""
    with Database(postgres, f"db{next(_numbers)}") as database:
        yield database


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as proxy:
        yield proxy
