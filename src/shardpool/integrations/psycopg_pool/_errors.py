"""psycopg_pool's errors, so that existing `except` clauses match. Without it, errors like them."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from psycopg import OperationalError

__all__ = ["PoolClosed", "PoolTimeout", "TooManyRequests"]

if not TYPE_CHECKING and find_spec("psycopg_pool"):
    from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests
else:

    class PoolClosed(OperationalError):
        """The pool has been closed."""

    class PoolTimeout(OperationalError):
        """No connection came in time."""

    class TooManyRequests(OperationalError):
        """Too many callers are already waiting."""
