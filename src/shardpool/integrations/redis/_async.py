"""The pool for `redis.asyncio`. Nothing in it belongs to one event loop."""

import asyncio
import inspect
import sys
import time
from contextlib import nullcontext, suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool, Connection, sentinel
from redis.asyncio import ConnectionPool as PlainPool
from redis.event import AsyncAfterConnectionReleasedEvent
from redis.maint_notifications import MaintNotificationsConfig

from shardpool import AsyncPool, PoolTimeout, TooManyWaiters
from shardpool.adapters import LoopLoans, acquire, drain, drop

from ._base import Loan, RedisPool, refuse_notifications
from ._connections import AsyncConnections
from ._metrics import is_recording, record_wait


def _ignore(pool: object, value: object) -> None:
    pass


class AsyncConnectionPool(RedisPool, BlockingConnectionPool):
    """Replaces `redis.asyncio.BlockingConnectionPool`, with the arguments of `ConnectionPool`.

    One pool serves any number of event loops under one cap. A connection stays on the loop that
    opened it, and closes when that loop ends or another needs its place.
    """

    _pool: AsyncPool[Connection]
    _loans: LoopLoans
    _lock: Any
    _plain = PlainPool
    _has_notifications = "maint_notifications_config" in inspect.signature(PlainPool).parameters

    def _start(self, ping_after: float, clean: bool | None, options: dict[str, Any]) -> None:
        # Two threads that meet at an `asyncio.Lock` can hang. These two only guard the reading of
        # lists, which are either copies or replaced whole.
        self._lock = nullcontext()
        if hasattr(self._event_dispatcher, "_async_lock"):
            self._event_dispatcher._async_lock = nullcontext()
        self._loans = LoopLoans(self._reclaim)
        self._manager = AsyncConnections(self, ping_after, clean)
        self._pool = AsyncPool(self._manager, **options)

    @property
    def shardpool(self) -> AsyncPool[Connection]:
        """The pool underneath, for `metrics()` and `invalidate()`."""
        return self._pool

    async def get_connection(self, command_name: Any = None, *keys: Any, **options: Any) -> Any:
        started, earlier_error = is_recording() and time.monotonic(), sys.exception()
        try:
            lease = await acquire(self._pool, self.timeout)
        except (PoolTimeout, TooManyWaiters) as error:
            raise self._exhausted(error) from error
        connection: Any = lease.conn
        connection._shardpool.is_idle = False
        self._loans()[connection] = Loan(lease, earlier_error, self._loans.running_loop())
        if started:
            record_wait(self, connection._shardpool.tally, started)
        if self._overrides_ensure:
            try:
                await self.ensure_connection(connection)
            except BaseException:
                await self.release(connection)
                raise
        return connection

    def get_available_connection(self) -> Any:
        """Not supported, as the pool lends only connections that it has opened and checked."""
        raise NotImplementedError(
            "shardpool's Redis pool does not support get_available_connection(): "
            "await get_connection()"
        )

    async def release(self, connection: Any) -> None:
        if (loan := self._loans().pop(connection, None)) is None:
            return
        if isinstance(sys.exception(), GeneratorExit):  # A task being collected cannot wait.
            drop(loan.lease)
            return
        keep = False
        try:
            if not (finished := loan.is_finished()):
                # Before a listener can take the late reply for its own.
                await self._manager.hang_up(connection)
            if self._must_announce(AsyncAfterConnectionReleasedEvent, connection):
                event = AsyncAfterConnectionReleasedEvent(connection)  # type: ignore[no-untyped-call]
                await self._event_dispatcher.dispatch_async(event)
            keep = finished and self._manager.take_back(connection)
        finally:
            await (loan.lease.release() if keep else loan.lease.discard())

    def _reclaim(self, loop: asyncio.AbstractEventLoop) -> None:
        """Free the places that a closed loop has left in use, and end their sessions."""
        for connection, loan in self._loans.take(loop):
            self._manager.disown(connection)
            drop(loan.lease, shut_down=self._manager.socket_of(connection))

    def reset(self) -> None:
        """Start afresh, with `max_connections` as it is now. Those in use stay with their users."""
        self._pool.invalidate()
        self._start_afresh()

    async def disconnect(self, inuse_connections: bool = True) -> None:
        """Close the idle connections, and those in use now or on return. The pool stays usable.

        Each loop closes its own. This does not wait for those in use on other loops.
        """
        loans = self._loans().copy() if inuse_connections else {}
        await drain(self._pool)
        for connection, loan in loans.items():
            if loan.loop is asyncio.get_running_loop():
                await self._manager.hang_up(connection)
            elif loan.loop is not None:
                with suppress(RuntimeError):  # It has closed.
                    loan.loop.call_soon_threadsafe(self._start_hang_up, connection)

    def _start_hang_up(self, connection: Any) -> None:
        # It waits only for turns of its loop, which therefore keeps the task.
        asyncio.create_task(self._manager.hang_up(connection))  # noqa: RUF006

    def set_retry(self, retry: Any) -> None:
        self.connection_kwargs["retry"] = retry
        PlainPool.set_retry(self, retry)  # It may replace a blocking `Retry` with an async one.
        super().set_retry(self.connection_kwargs["retry"])

    async def re_auth_callback(self, token: Any) -> None:
        super().re_auth_callback(token)

    async def update_maint_notifications_config(
        self,
        maint_notifications_config: MaintNotificationsConfig,
        oss_cluster_maint_notifications_handler: object = None,
    ) -> None:
        refuse_notifications(maint_notifications_config)

    # redis-py's other methods read these two, and its constructor assigns them.
    _available_connections: Any = property(lambda self: [*self._get_free_connections()], _ignore)
    _in_use_connections: Any = property(lambda self: self._get_in_use_connections(), _ignore)

    def __del__(self) -> None:
        """redis-py's would take the connections out of its figures, as their closing does too."""


class AsyncSentinelConnectionPool(sentinel.SentinelConnectionPool, AsyncConnectionPool):  # type: ignore[misc]
    """The `connection_pool_class` for a `redis.asyncio.Sentinel`, which itself serves one loop."""

    async def get_master_address(self) -> Any:
        """redis-py's would also retire the connection whose dial is asking."""
        address = await self.sentinel_manager.discover_master(self.service_name)
        if self.is_master:
            self.master_address = address
        return address
