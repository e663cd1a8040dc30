from contextlib import ExitStack

import pytest


@pytest.fixture
def db(mysql_db):
    return mysql_db


@pytest.fixture
def stack(db):
    with ExitStack() as stack:
        yield stack
