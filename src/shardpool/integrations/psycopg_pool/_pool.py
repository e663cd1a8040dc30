"""`ConnectionPool`: it runs the shared steps by blocking."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from psycopg import Connection
from psycopg.rows import TupleRow

from shardpool import Pool
from shardpool.adapters import drain, run_steps

from . import _theirs
from ._base import StandIn, lease_of, ping
from ._managers import StandInManager

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    C = typing_extensions.TypeVar("C", bound=Connection[Any], default=Connection[TupleRow])
else:
    C = TypeVar("C")


class ConnectionPool(StandIn[C], _theirs.ConnectionPool):
    """A `Pool` with the interface of `psycopg_pool.ConnectionPool`. Safe from any thread."""

    _pool: Pool[C]
    _pool_type, _manager_type, _usual_connection_class = Pool, StandInManager, Connection
    _run, _sleep = staticmethod(run_steps), staticmethod(time.sleep)

    @property
    def shardpool(self) -> Pool[C]:
        """The pool underneath, for `metrics()`, `diagnose()` and the exporters."""
        return self._pool

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Start opening `min_size` connections, and optionally `wait`. Raises once closed."""
        run_steps(self._open(wait, timeout))

    def wait(self, timeout: float = 30.0) -> None:
        """Wait until `min_size` connections are open. At the timeout, close the pool and raise."""
        run_steps(self._wait(timeout))

    def close(self, timeout: float = 5.0) -> None:
        """Close the idle connections now, and the others as they return."""
        run_steps(self._close(timeout))

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextmanager
    def connection(self, timeout: float | None = None) -> Iterator[C]:
        """Lend a connection for a block, which commits on a clean exit and else rolls back."""
        conn = self.getconn(timeout=timeout)
        lease, started = lease_of(conn), time.monotonic()
        try:
            yield conn
        except BaseException as error:
            run_steps(self._end_block(conn, lease, started, error))
            raise
        run_steps(self._end_block(conn, lease, started, None))

    def getconn(self, timeout: float | None = None) -> C:
        """Lend a connection until `putconn`, or its own `close()`."""
        return run_steps(self._getconn(timeout))  # type: ignore[no-any-return]

    def putconn(self, conn: C) -> None:
        """Take back a connection from `getconn`, rolling back any transaction."""
        run_steps(self._putconn(conn))

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        """Change the sizes. The cap is `min_size` unless `max_size` is given."""
        run_steps(self._resize(min_size, max_size))

    def check(self) -> None:
        """Ping up to `min_size` idle connections, and replace those that do not answer."""
        run_steps(self._check_idle())

    @staticmethod
    def check_connection(conn: Connection[Any]) -> None:
        """Raise unless an idle connection answers an empty query."""
        run_steps(ping(conn))

    def drain(self) -> None:
        """Replace the idle connections now, and the others as they return."""
        drain(self._pool)

    def reconnect_failed(self) -> None:
        """Called each time that dials have failed for `reconnect_timeout`."""
        run_steps(self._call_reconnect_failed())

    def _start_filling(self) -> None:
        run_steps(self._fill())

    def _report_outage(self) -> None:
        name = f"shardpool-{self.name}-reconnect_failed"
        threading.Thread(target=self.reconnect_failed, name=name, daemon=True).start()
