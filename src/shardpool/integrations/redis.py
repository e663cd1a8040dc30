"""A redis-py pool: `Redis(connection_pool=ConnectionPool.from_url(url))`.

A connection is handed out connected and with nothing left to read. One whose command was cut short
is closed, so that a late reply cannot reach the next caller.
"""

import sys
from typing import Any

import redis
from redis.maint_notifications import MaintNotificationsConfig

from shardpool import Lease, Manager, Meta, Pool, PoolTimeout, TooManyWaiters
from shardpool.adapters import TUNING, Duration, PerProcess, all_from_text, from_text
from shardpool.integrations._renewable import Renewable

__all__ = ["ConnectionPool"]

_Connection = Any  # Whatever `connection_class` makes. redis-py leaves its methods untyped.

_DEFAULT_CAP = 50  # That of `BlockingConnectionPool`.
_POOL_OPTIONS = "min_idle", *TUNING
_CALLED_HERE = {
    "max_total": "max_connections",
    "max_size": "max_connections",
    "acquire_timeout": "timeout",
}
_UNSUPPORTED = "cache", "cache_config", "cache_factory", "maint_notifications_config"
_WHOLE_REPLY = redis.ResponseError, redis.WatchError  # Raised once every reply has been read.


class ConnectionPool(redis.ConnectionPool):
    """Takes the arguments of `redis.BlockingConnectionPool`, directly or through `from_url`.

    Args:
        max_connections: The cap for the process.
        timeout: How long a caller waits for a connection before `redis.ConnectionError`.
        kwargs: `min_idle`, `max_lifetime`, `idle_timeout`, `max_uses`, `reap_interval`,
            `max_waiters`, `max_connecting`, `leak_timeout` and `name` go to `shardpool.Pool`, and
            the rest to each connection.
    """

    def __init__(
        self, max_connections: int | None = None, timeout: Duration | None = 20, **kwargs: Any
    ) -> None:
        for ours, theirs in _CALLED_HERE.items():
            if ours in kwargs:
                raise ValueError(f"in the Redis pool, {ours} is called {theirs}")
        for name in _UNSUPPORTED:
            if kwargs.pop(name, None):
                raise ValueError(f"shardpool's Redis pool does not support {name}")
        options = all_from_text({key: kwargs.pop(key) for key in _POOL_OPTIONS if key in kwargs})
        options["acquire_timeout"] = from_text("timeout", timeout)
        cap = from_text("max_connections", max_connections) or _DEFAULT_CAP
        # Those notifications make redis-py reach into idle connections, which here are not its own.
        no_notifications = MaintNotificationsConfig(enabled=False)
        super().__init__(max_connections=cap, maint_notifications_config=no_notifications, **kwargs)

        manager = _Connections(self.connection_class, self.connection_kwargs)
        self._pools = Renewable(lambda: Pool(manager, max_total=cap, max_size=None, **options))
        # Each lease, with the exception that its taker was already handling. An entry is added and
        # removed by its holder, and the dict's own lock guards those single steps.
        self._loans = PerProcess(dict[_Connection, tuple[Lease[Any], BaseException | None]])

    @property
    def shardpool(self) -> Pool[_Connection]:
        """The pool underneath, for `metrics()` and `invalidate()`. `disconnect()` replaces it."""
        return self._pools.current

    def __repr__(self) -> str:
        # Some versions of redis-py list every connection argument, the password among them.
        return f"<{__name__}.{type(self).__name__} {self.shardpool.config.name!r}>"

    def get_connection(self, command_name: Any = None, *keys: Any, **options: Any) -> Any:
        try:
            lease = self._pools.acquire()
        except (PoolTimeout, TooManyWaiters) as error:
            raise redis.ConnectionError(f"No connection available: {error}") from error
        connection = lease.conn
        self._loans()[connection] = lease, sys.exception()
        return connection

    def release(self, connection: _Connection) -> None:
        if (loan := self._loans().pop(connection, None)) is None:
            return
        lease, earlier_error = loan
        # redis-py releases from `finally` blocks, so what interrupted a command is visible here.
        error = sys.exception()
        finished = error is None or error is earlier_error or isinstance(error, _WHOLE_REPLY)
        if finished and connection._sock is not None and not connection.should_reconnect():
            lease.release()
        else:
            lease.discard()

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Close the idle connections, and optionally those in use. The pool stays usable."""
        self._pools.renew()
        if inuse_connections:
            for connection in self._loans().copy():
                connection.disconnect()

    def set_retry(self, retry: Any) -> None:
        super().set_retry(retry)
        self.shardpool.invalidate()

    def re_auth_callback(self, token: Any) -> None:
        self.shardpool.invalidate()  # New connections ask the credential provider afresh.


class _Connections(Manager[_Connection]):
    def __init__(self, connection_class: type[Any], connection_kwargs: dict[str, Any]) -> None:
        self._connection_class = connection_class
        self._connection_kwargs = connection_kwargs

    def connect(self) -> _Connection:
        connection = self._connection_class(**self._connection_kwargs)
        connection.connect()
        return connection

    def recycle(self, conn: _Connection, meta: Meta) -> None:
        # `can_read` raises if the server has closed, and would dial if we had.
        if conn._sock is None or conn.can_read():
            raise redis.ConnectionError("the connection is closed, or has an unread reply")

    def disconnect(self, conn: _Connection) -> None:
        conn.disconnect()
