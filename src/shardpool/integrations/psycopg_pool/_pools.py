"""The two pools. Each runs the shared steps, by blocking or by awaiting."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from psycopg import AsyncConnection, Connection
from psycopg.rows import TupleRow

from shardpool import AsyncPool, Pool
from shardpool.adapters import await_steps, drain, run_steps

from . import _theirs
from ._base import StandIn, lease_of, ping
from ._managers import AsyncStandInManager, StandInManager

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions as typing

    C = typing.TypeVar("C", bound=Connection[Any], default=Connection[TupleRow])
    A = typing.TypeVar("A", bound=AsyncConnection[Any], default=AsyncConnection[TupleRow])
else:
    C, A = TypeVar("C"), TypeVar("A")

_tasks: set[asyncio.Task[None]] = set()  # Loops hold theirs weakly. Its own lock guards each step.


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


class AsyncConnectionPool(StandIn[A], _theirs.AsyncConnectionPool):
    """An `AsyncPool` with the interface of `psycopg_pool.AsyncConnectionPool`.

    One pool serves any number of event loops. Its callbacks may be plain or `async` functions.
    """

    _pool: AsyncPool[A]
    _pool_type, _manager_type = AsyncPool, AsyncStandInManager
    _usual_connection_class = AsyncConnection
    _run, _sleep = staticmethod(await_steps), staticmethod(asyncio.sleep)

    @property
    def shardpool(self) -> AsyncPool[A]:
        """The pool underneath, for `metrics()`, `diagnose()` and the exporters."""
        return self._pool

    async def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Start opening `min_size` connections, and optionally `wait`. Raises once closed."""
        await await_steps(self._open(wait, timeout))

    async def wait(self, timeout: float = 30.0) -> None:
        """Wait until `min_size` connections are open. At the timeout, close the pool and raise."""
        await await_steps(self._wait(timeout))

    async def close(self, timeout: float = 5.0) -> None:
        """Close the idle connections now, and the others as they return."""
        await await_steps(self._close(timeout))

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @asynccontextmanager
    async def connection(self, timeout: float | None = None) -> AsyncIterator[A]:
        """Lend a connection for a block, which commits on a clean exit and else rolls back."""
        conn = await self.getconn(timeout=timeout)
        lease, started = lease_of(conn), time.monotonic()
        try:
            yield conn
        except BaseException as error:
            await await_steps(self._end_block(conn, lease, started, error))
            raise
        await await_steps(self._end_block(conn, lease, started, None))

    async def getconn(self, timeout: float | None = None) -> A:
        """Lend a connection until `putconn`, or its own `close()`."""
        return await await_steps(self._getconn(timeout))  # type: ignore[no-any-return]

    async def putconn(self, conn: A) -> None:
        """Take back a connection from `getconn`, rolling back any transaction."""
        await await_steps(self._putconn(conn))

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        """Change the sizes. The cap is `min_size` unless `max_size` is given."""
        await await_steps(self._resize(min_size, max_size))

    async def check(self) -> None:
        """Ping up to `min_size` idle connections, and replace those that do not answer."""
        await await_steps(self._check_idle())

    @staticmethod
    async def check_connection(conn: AsyncConnection[Any]) -> None:
        """Raise unless an idle connection answers an empty query."""
        await await_steps(ping(conn))

    async def drain(self) -> None:
        """Replace the idle connections now, and the others as they return."""
        await drain(self._pool)

    async def reconnect_failed(self) -> None:
        """Called each time that dials have failed for `reconnect_timeout`."""
        await await_steps(self._call_reconnect_failed())

    def _start_filling(self) -> None:
        with suppress(RuntimeError):  # No loop is running, so the first caller's will fill it.
            _spawn(lambda: await_steps(self._fill()))

    def _report_outage(self) -> None:
        _spawn(self.reconnect_failed)


def _spawn(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    task = asyncio.get_running_loop().create_task(work())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
