"""The pool for blocking clients."""

import sys
import threading
import time
from typing import Any

from redis import BlockingConnectionPool, Connection, sentinel
from redis import ConnectionPool as PlainPool
from redis.event import AfterConnectionReleasedEvent
from redis.maint_notifications import MaintNotificationsConfig

from shardpool import Pool, PoolTimeout, TooManyWaiters
from shardpool.adapters import PerProcess, acquire, drain

from ._base import Loan, RedisPool, refuse_notifications
from ._connections import Connections
from ._metrics import is_recording, record_wait


class ConnectionPool(RedisPool, BlockingConnectionPool):
    """Takes the arguments of `redis.BlockingConnectionPool`, directly or through `from_url`.

    Args:
        max_connections: The cap for the process. None is 50, and the text "None" is no limit.
        timeout: How long a caller waits for a connection before `redis.ConnectionError`. With 0,
            a caller waits for a new connection to open, but not for a busy one.
        connection_class: What `make_connection` makes. None is redis-py's `Connection`.
        queue_class: Ignored, since idle connections are kept by thread and not in one queue.
        ping_after: A connection idle for this long is pinged at checkout. None never pings.
        clean_session: None cleans a connection after a command that changes its session, such as
            `SELECT`. True cleans at every return, and False never.
        kwargs: `min_idle`, `max_lifetime`, `idle_timeout`, `max_uses`, `reap_interval`,
            `max_waiters`, `max_connecting`, `retry_for`, `min_total`, `budget`, `leak_timeout`,
            `on_event` and `name` go to `shardpool.Pool`, and the rest to each connection.
    """

    _pool: Pool[Connection]
    _plain = PlainPool

    def _start(self, ping_after: float, clean: bool | None, options: dict[str, Any]) -> None:
        self._loans, self._this_thread = PerProcess(dict), threading.local()
        self._manager = Connections(self, ping_after, clean)
        self._pool = Pool(self._manager, **options)

    @property
    def shardpool(self) -> Pool[Connection]:
        """The pool underneath, for `metrics()` and `invalidate()`."""
        return self._pool

    def make_connection(self) -> Connection:
        """Make a connection without connecting it. The pool calls this on a helper thread."""
        connection: Connection = self.connection_class(**self.connection_kwargs)
        return connection

    def get_connection(self, command_name: Any = None, *keys: Any, **options: Any) -> Connection:
        started = is_recording() and time.monotonic()
        self._checkpid()
        try:
            lease = acquire(self._pool, self.timeout)
        except (PoolTimeout, TooManyWaiters) as error:
            raise self._exhausted(error) from error
        connection: Any = lease.conn
        connection._shardpool.is_idle = False
        self._loans()[connection] = Loan(lease, sys.exception())
        if started:
            record_wait(self, connection._shardpool.tally, started)
        if self._overrides_ensure or getattr(connection, "_re_auth_token", None):
            try:
                connection.re_auth()  # A hit may have skipped `recycle`.
                if self._overrides_ensure:
                    self.ensure_connection(connection)
            except BaseException:
                self.release(connection)
                raise
        return connection  # type: ignore[no-any-return]

    def release(self, connection: Any) -> None:
        if (loan := self._loans().pop(connection, None)) is None:
            return
        keep = False
        try:
            if not (finished := loan.is_finished()):
                connection.disconnect()  # Before a listener can take the late reply for its own.
            if self.owns_connection(connection):
                if self._must_announce(AfterConnectionReleasedEvent, connection):
                    self._announce_release(connection)
                keep = finished and self._manager.take_back(connection)
        finally:
            if keep:
                loan.lease.release()
            else:
                loan.lease.discard()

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
        if hasattr(self, "_pool"):
            drain(self._pool)
            self._start_afresh()
        PlainPool.reset(self)  # Sets `pid`. The blocking pool's version would also fill a queue.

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

    def update_maint_notifications_config(
        self,
        maint_notifications_config: MaintNotificationsConfig,
        oss_cluster_maint_notifications_handler: object = None,
    ) -> None:
        refuse_notifications(maint_notifications_config)


class SentinelConnectionPool(sentinel.SentinelConnectionPool, ConnectionPool):
    """The `connection_pool_class` for a `Sentinel`'s `master_for` and `slave_for`."""

    def make_connection(self) -> Connection:
        # A dial may begin before redis-py's constructor has added `connection_pool`. And with no
        # way back to the pool, a dial that finds a new master does not retire its own connection.
        self.proxy.connection_pool_ref = lambda: None  # type: ignore[assignment]
        kwargs = self.connection_kwargs | {"connection_pool": self.proxy}
        return self.connection_class(**kwargs)  # type: ignore[no-any-return]
