"""psycopg_pool's classes, so that `except` and `isinstance` match ours. Without it, stand-ins."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from psycopg import OperationalError

if not TYPE_CHECKING and find_spec("psycopg_pool"):
    from psycopg_pool import (
        AsyncConnectionPool,
        AsyncNullConnectionPool,
        ConnectionPool,
        NullConnectionPool,
        PoolClosed,
        PoolTimeout,
        TooManyRequests,
    )
else:

    class ConnectionPool: ...

    class NullConnectionPool: ...

    class AsyncConnectionPool: ...

    class AsyncNullConnectionPool: ...

    class PoolClosed(OperationalError):
        """The pool has been closed."""

    class PoolTimeout(OperationalError):
        """No connection came in time."""

    class TooManyRequests(OperationalError):
        """Too many callers are already waiting."""
