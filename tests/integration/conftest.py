import itertools

import pytest

from tests.integration.helpers import Database
from tests.integration.proxy import Proxy
from tests.integration.servers import Postgres, Redis

_numbers = itertools.count()


def pytest_configure(config):
    # pg8000 closes its socket but only drops the file over it. Without the GIL, a file dropped by
    # another thread than its maker waits for a collection. That may finalize the socket first, and
    # if the server has gone, the file still holds a goodbye that it cannot send.
    for rule in (
        r"ignore:unclosed <(socket.socket|ssl.SSLSocket) \[closed\]:ResourceWarning",
        "ignore:Exception ignored.*BufferedWriter name=-1:pytest.PytestUnraisableExceptionWarning",
    ):
        config.addinivalue_line("filterwarnings", rule)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def db(postgres):
    """A new database, with an empty table `items (n int)`."""
    with Database(postgres, f"db{next(_numbers)}") as database:
        yield database


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as proxy:
        yield proxy
