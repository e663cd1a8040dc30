"""`AsyncConnectionPool`: it runs the shared steps by awaiting."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from psycopg import AsyncConnection
from psycopg.rows import TupleRow

from shardpool import AsyncPool
from shardpool.adapters import await_steps, drain

from . import _theirs
from ._base import StandIn, lease_of, ping
from ._managers import AsyncStandInManager

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13.
    import typing_extensions

    C = typing_extensions.TypeVar(
        "C", bound=AsyncConnection[Any], default=AsyncConnection[TupleRow]
    )
else:
    C = TypeVar("C")

_tasks: set[asyncio.Task[None]] = set()  # Loops hold theirs weakly. Its own lock guards each step.


class AsyncConnectionPool(StandIn[C], _theirs.AsyncConnectionPool):
    """An `AsyncPool` with the interface of `psycopg_pool.AsyncConnectionPool`.

    One pool serves any number of event loops. Its callbacks may be plain or `async` functions.
    """

    _pool: AsyncPool[C]
    _pool_type, _manager_type = AsyncPool, AsyncStandInManager
    _usual_connection_class = AsyncConnection
    _run, _sleep = staticmethod(await_steps), staticmethod(asyncio.sleep)

    @property
    def shardpool(self) -> AsyncPool[C]:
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
    async def connection(self, timeout: float | None = None) -> AsyncIterator[C]:
        """Lend a connection for a block, which commits on a clean exit and else rolls back."""
        conn = await self.getconn(timeout=timeout)
        lease, started = lease_of(conn), time.monotonic()
        try:
            yield conn
        except BaseException as error:
            await await_steps(self._end_block(conn, lease, started, error))
            raise
        await await_steps(self._end_block(conn, lease, started, None))

    async def getconn(self, timeout: float | None = None) -> C:
        """Lend a connection until `putconn`, or its own `close()`."""
        return await await_steps(self._getconn(timeout))  # type: ignore[no-any-return]

    async def putconn(self, conn: C) -> None:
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
