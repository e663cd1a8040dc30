"""What `django.db.connection.pool` is."""

from typing import Any

import psycopg

from shardpool.integrations.psycopg_pool import ConnectionPool

Connection = psycopg.Connection[Any]


class DatabasePool(ConnectionPool[Connection]):
    """Starts out open and empty, and keeps `min_size` connections only once asked to `wait`."""

    _waits_for_a_late_server = False  # A management command should say at once what is wrong.

    def __init__(self, conninfo: Any, **options: Any) -> None:
        super().__init__(conninfo, open=False, **options)
        self._opened = True
