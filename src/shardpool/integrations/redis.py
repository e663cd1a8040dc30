"""A redis-py pool: `Redis(connection_pool=ConnectionPool.from_url(url))`.

A connection is handed out connected and with nothing left to read. One whose command was cut short
is closed, so that a late reply cannot reach the next caller.
"""

import re
import sys
import threading
import time
from queue import LifoQueue
from typing import Any, Self

import redis
from redis import BlockingConnectionPool, Connection
from redis import ConnectionPool as PlainPool
from redis.event import AfterConnectionReleasedEvent, EventDispatcher
from redis.maint_notifications import MaintNotificationsConfig

from shardpool import Lease, Pool, PoolClosed, PoolTimeout, TooManyWaiters
from shardpool.adapters import (
    TUNING,
    Duration,
    PerProcess,
    acquire,
    all_from_text,
    clean_url,
    drain,
    from_text,
    ping_threshold,
    report_error,
)
from shardpool.integrations._redis_connections import Connections, is_reusable
from shardpool.integrations._redis_metrics import IDLE, USED, record_timeout, record_wait

__all__ = ["ConnectionPool"]

_DEFAULT_CAP = 50  # That of `BlockingConnectionPool`.
_NO_CAP = 2**31  # redis-py wants a number, and has used this one for no limit.
_POOL_OPTIONS = "min_idle", *TUNING
_CALLED_HERE = {
    "max_total": "max_connections",
    "max_size": "max_connections",
    "acquire_timeout": "timeout",
}
_CACHING = "cache", "cache_config", "cache_factory"
_SHOWN = "host", "port", "path", "db", "client_name"
_WHOLE_REPLY = redis.ResponseError, redis.WatchError  # Raised once every reply has been read.


class ConnectionPool(BlockingConnectionPool):
    """Takes the arguments of `redis.BlockingConnectionPool`, directly or through `from_url`.

    Args:
        max_connections: The cap for the process. None is 50, and the text "None" is no limit.
        timeout: How long a caller waits for a connection before `redis.ConnectionError`. With 0,
            a caller waits for a new connection to open, but not for a busy one.
        connection_class: What `make_connection` makes.
        queue_class: Ignored, since idle connections are kept by thread and not in one queue.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        kwargs: `min_idle`, `max_lifetime`, `idle_timeout`, `max_uses`, `reap_interval`,
            `max_waiters`, `max_connecting`, `retry_for`, `min_total`, `budget`, `leak_timeout` and
            `name` go to `shardpool.Pool`, and the rest to each connection.
    """

    _pool: Pool[Connection]  # Replaced whole, by `reset`.
    _event_dispatcher: EventDispatcher

    def __init__(
        self,
        max_connections: int | str | None = None,
        timeout: Duration | str | None = 20,
        connection_class: type[Any] = Connection,
        queue_class: type[Any] = LifoQueue,
        *,
        ping_after: Duration | str | None = 1.0,
        **kwargs: Any,
    ) -> None:
        self._ping_after = ping_threshold(from_text("ping_after", ping_after))
        for ours, theirs in _CALLED_HERE.items():
            if ours in kwargs:
                raise ValueError(f"in the Redis pool, {ours} is called {theirs}")
        for name in _CACHING:
            if kwargs.pop(name, None):
                raise ValueError(f"shardpool's Redis pool does not support {name}")
        _refuse_notifications(kwargs.pop("maint_notifications_config", None))
        options = {name: kwargs.pop(name) for name in _POOL_OPTIONS if name in kwargs}
        self._options = all_from_text(options)
        # Each lease, with the exception that its taker was already handling. Its holder adds an
        # entry, and whoever pops it ends the lease. The dict's own lock guards those single steps.
        self._loans = PerProcess(dict[Connection, tuple[Lease[Connection], BaseException | None]])
        self._this_thread = threading.local()
        # `recycle` does the work of redis-py's `ensure_connection`, so only an override is called.
        ensure, usual = (getattr(c, "ensure_connection", None) for c in (type(self), PlainPool))
        self._overrides_ensure = ensure is not usual
        super().__init__(  # type: ignore[no-untyped-call]
            max_connections=_cap(max_connections),
            timeout=from_text("timeout", timeout),
            connection_class=connection_class,
            queue_class=queue_class,
            maint_notifications_config=MaintNotificationsConfig(enabled=False),
            **kwargs,
        )

    @classmethod
    def from_url(cls, url: str, **kwargs: Any) -> Self:
        """As in redis-py. Quotes round the URL, or a password that is not encoded, do no harm."""
        url = clean_url("the Redis URL", url)
        # redis-py takes a database number that it cannot read for 0.
        url = re.sub(r"""^(rediss?://[^/?]*/\d+)["'`;,]+$""", r"\1", url)
        for name in "max_connections", "timeout":  # redis-py would insist on a number.
            url, found = re.subn(rf"(?<=[?&]){name}=(?i:none)(?=&|$)", "", url)
            if found:
                kwargs[name] = "None"
        return super().from_url(url, **kwargs)

    @property
    def shardpool(self) -> Pool[Connection]:
        """The pool underneath, for `metrics()` and `invalidate()`."""
        return self._pool

    def __repr__(self) -> str:
        # Some versions of redis-py list every connection argument, the password among them.
        shown = ",".join(f"{k}={v}" for k, v in self.connection_kwargs.items() if k in _SHOWN)
        name = f"{type(self).__module__}.{type(self).__name__} {self._pool.config.name!r}"
        return f"<{name} ({shown})>"

    def make_connection(self) -> Connection:
        """Make a connection without connecting it. The pool calls this on a helper thread."""
        connection: Connection = self.connection_class(**self.connection_kwargs)
        return connection

    def get_connection(self, command_name: Any = None, *keys: Any, **options: Any) -> Connection:
        started = time.monotonic()
        self._checkpid()
        lease = self._acquire()
        connection = lease.conn
        self._manager.count_as(connection, USED)
        self._loans()[connection] = lease, sys.exception()
        if self._overrides_ensure:
            try:
                self.ensure_connection(connection)
            except BaseException:
                self.release(connection)
                raise
        record_wait(self, started)
        return connection

    def _acquire(self) -> Lease[Connection]:
        while True:
            pool = self._pool
            try:
                return acquire(pool, self.timeout)
            except (PoolTimeout, TooManyWaiters) as error:
                record_timeout(self)
                raise redis.ConnectionError(f"No connection available. {error}") from error
            except PoolClosed:
                if pool is self._pool:  # Otherwise `reset` replaced it meanwhile.
                    raise

    def release(self, connection: Any) -> None:
        if (loan := self._loans().pop(connection, None)) is None:
            return
        lease, earlier_error = loan
        # redis-py releases from `finally` blocks, so what interrupted a command is visible here.
        error = sys.exception()
        finished = error is None or error is earlier_error or isinstance(error, _WHOLE_REPLY)
        keep = False
        try:
            if error is not earlier_error and isinstance(error, redis.RedisError):
                report_error(lease, error)
            if not finished:
                connection.disconnect()  # Before a listener can take the late reply for its own.
            if self.owns_connection(connection):
                self._announce_release(connection)
                keep = finished and is_reusable(connection)
        finally:
            if keep:
                self._manager.count_as(connection, IDLE)
                lease.release()
            else:
                lease.discard()

    def _announce_release(self, connection: Any) -> None:
        # The collector can release a pipeline in here, and redis-py 7.0 holds a plain lock.
        if getattr(self._this_thread, "announcing", False):
            return
        try:
            self._this_thread.announcing = True
            event = AfterConnectionReleasedEvent(connection)  # type: ignore[no-untyped-call]
            self._event_dispatcher.dispatch(event)
        finally:
            self._this_thread.announcing = False

    def reset(self) -> None:
        """Start afresh, with `max_connections` as it is now. Those in use are left to their users.

        redis-py also calls this to set a pool up, and on a forked child's first use of it.
        """
        cap = None if self.max_connections == _NO_CAP else self.max_connections
        if not hasattr(self, "_pool"):
            self._manager = Connections(self, self._ping_after)
            self._pool = self._make_pool(cap)
        else:
            drain(self._pool)
            loans = self._loans()
            for connection in loans.copy():
                if loan := loans.pop(connection, None):
                    loan[0].take()
            if self._pool.closed or cap != self._pool.config.max_total:
                old, self._pool = self._pool, self._make_pool(cap)
                old.close()
        PlainPool.reset(self)  # Sets `pid`. The blocking pool's version would also fill a queue.

    def _make_pool(self, cap: int | None) -> Pool[Connection]:
        options = {"max_total": cap, "acquire_timeout": self.timeout, **self._options}
        return Pool(self._manager, max_size=None, **options)

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Close the idle connections, and those in use now or on return. The pool stays usable."""
        self._checkpid()
        drain(self._pool)
        if inuse_connections:
            for connection in self._get_in_use_connections():
                connection.disconnect()

    def disconnect_free_connections(self, moving_address_src: str | None = None) -> None:
        """`disconnect(inuse_connections=False)`, unless an address is given and none is there."""
        peers = (connection.getpeername() for connection in self._get_free_connections())
        if not moving_address_src or moving_address_src in peers:
            self.disconnect(inuse_connections=False)

    def set_retry(self, retry: Any) -> None:
        self.connection_kwargs["retry"] = retry
        for connection in self._manager.open().copy():
            connection.retry = retry

    def re_auth_callback(self, token: Any) -> None:
        """Have each connection send the token when it is next returned or handed out."""
        for connection in self._manager.open().copy():
            connection.set_re_auth_token(token)

    def update_maint_notifications_config(
        self,
        maint_notifications_config: MaintNotificationsConfig,
        oss_cluster_maint_notifications_handler: object = None,
    ) -> None:
        _refuse_notifications(maint_notifications_config)

    # redis-py's `get_connection_count` and `update_*` methods read these two.

    def _get_free_connections(self) -> set[Any]:
        return self._manager.open().copy().keys() - self._get_in_use_connections()

    def _get_in_use_connections(self) -> set[Any]:
        return set(self._loans().copy())


def _cap(max_connections: object) -> Any:
    cap = from_text("max_connections", max_connections)
    return _NO_CAP if cap is None and max_connections is not None else cap or _DEFAULT_CAP


def _refuse_notifications(config: MaintNotificationsConfig | None) -> None:
    """They make redis-py reach into idle connections, which another thread may be taking."""
    if config and config.enabled:
        raise ValueError(
            "shardpool's Redis pool does not support maint_notifications_config, "
            "except with enabled=False"
        )
