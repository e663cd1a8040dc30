"""What the Redis pools share: their options, their loans, and when a connection is kept."""

import re
import sys
from asyncio import AbstractEventLoop
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import redis
from redis.event import EventDispatcher
from redis.maint_notifications import MaintNotificationsConfig

from shardpool import PoolError, adapters
from shardpool.adapters import Duration, PerProcess, from_text

from ._metrics import pool_name, record_timeout

_DEFAULT_CAP = 50  # That of `BlockingConnectionPool`.
_NO_CAP = 2**31  # redis-py wants a number, and has used this one for no limit.
_POOL_OPTIONS = "min_idle", *adapters.TUNING
_CALLED_HERE = {
    "max_total": "max_connections",
    "max_size": "max_connections",
    "acquire_timeout": "timeout",
}
_CACHING = "cache", "cache_config", "cache_factory"
_SHOWN = "host", "port", "path", "db", "client_name"
_WHOLE_REPLY = redis.ResponseError, redis.WatchError  # Raised once every reply has been read.
_NO_CLUSTER = "shardpool's Redis pool does not support Redis Cluster: use redis-py's own pool"


class Loan(NamedTuple):
    lease: Any
    earlier_error: BaseException | None
    """The exception that the borrower was already handling."""
    loop: AbstractEventLoop | None = None

    def is_finished(self) -> bool:
        """Say whether every reply has been read.

        redis-py releases from `finally` blocks, so the exception in hand interrupted a command.
        """
        if (error := sys.exception()) is None or error is self.earlier_error:
            return True
        if isinstance(error, redis.RedisError):
            adapters.report_error(self.lease, error)
        return isinstance(error, _WHOLE_REPLY)


class RedisPool:
    """Goes before redis-py's own class among the bases of a pool."""

    _plain: ClassVar[type]  # redis-py's plain pool
    _has_notifications: ClassVar[bool] = True
    _start: Callable[[float, bool | None, dict[str, Any]], None]  # sets the last three
    max_connections: int
    connection_kwargs: dict[str, Any]
    timeout: Any
    _event_dispatcher: Any
    _manager: Any
    _pool: Any
    # A connection's holder adds its entry, and whoever pops that ends the lease. The dict's own
    # lock guards those single steps.
    _loans: PerProcess[dict[Any, Loan]]

    def __init__(
        self,
        max_connections: int | str | None = None,
        timeout: Duration | str | None = 20,
        connection_class: type[Any] | None = None,
        queue_class: type[Any] | None = None,
        *,
        ping_after: Duration | str | None = 1.0,
        clean_session: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(getattr(kwargs.get("redis_connect_func"), "__self__", 0), redis.RedisCluster):
            raise ValueError(_NO_CLUSTER)
        ping_after = adapters.ping_threshold(from_text("ping_after", ping_after))
        if not isinstance(clean := from_text("clean_session", clean_session), bool | None):
            raise ValueError("clean_session must be True, False or None")
        for ours, theirs in _CALLED_HERE.items():
            if ours in kwargs:
                raise ValueError(f"in the Redis pool, {ours} is called {theirs}")
        for name in _CACHING:
            if kwargs.pop(name, None):
                raise ValueError(f"shardpool's Redis pool does not support {name}")
        refuse_notifications(kwargs.pop("maint_notifications_config", None))
        if self._has_notifications:
            kwargs["maint_notifications_config"] = MaintNotificationsConfig(enabled=False)
        classes = {"connection_class": connection_class, "queue_class": queue_class}
        kwargs |= {name: given for name, given in classes.items() if given is not None}
        options = adapters.all_from_text({n: kwargs.pop(n) for n in _POOL_OPTIONS if n in kwargs})
        cap = from_text("max_connections", max_connections)
        cap = _NO_CAP if cap is None and max_connections is not None else cap or _DEFAULT_CAP
        super().__init__(max_connections=cap, timeout=from_text("timeout", timeout), **kwargs)  # type: ignore[call-arg]
        # `recycle` does the work of redis-py's `ensure_connection`, so only an override is called.
        ensure, usual = (getattr(c, "ensure_connection", None) for c in (type(self), self._plain))
        self._overrides_ensure = ensure is not usual
        options |= {"max_size": None, "max_total": self._cap(), "acquire_timeout": self.timeout}
        self._start(ping_after, clean, options)

    @classmethod
    def from_url(cls, url: str, **kwargs: Any) -> Self:
        """As in redis-py. Quotes round the URL, or a password that is not encoded, do no harm."""
        url = adapters.clean_url("the Redis URL", url)
        if "cluster" in url.partition(":")[0].lower():
            raise ValueError(_NO_CLUSTER)
        # redis-py takes a database number that it cannot read for 0.
        url = re.sub(r"""^(rediss?://[^/?]*/\d+)["'`;,]+$""", r"\1", url)
        for name in "max_connections", "timeout":  # redis-py would insist on a number.
            url, found = re.subn(rf"(?<=[?&]){name}=(?i:none)(?=&|$)", "", url)
            if found:
                kwargs[name] = "None"
        pool: Self = super().from_url(url, **kwargs)  # type: ignore[misc]
        return pool

    def __repr__(self) -> str:
        # Some versions of redis-py list every connection argument, the password among them.
        shown = ",".join(f"{k}={v}" for k, v in self.connection_kwargs.items() if k in _SHOWN)
        name = f"{type(self).__module__}.{type(self).__name__} {self._pool.config.name!r}"
        return f"<{name} ({shown})>"

    def set_retry(self, retry: Any) -> None:
        self.connection_kwargs["retry"] = retry
        for connection in self._manager.all():
            connection.retry = retry

    def re_auth_callback(self, token: Any) -> Any:
        """Have each connection send the token when it is next returned or handed out."""
        for connection in self._manager.all():
            connection.set_re_auth_token(token)

    def _must_announce(self, event: type, connection: Any) -> bool:
        """Not if redis-py's own listener is the only one, and has no token to send."""
        dispatcher = self._event_dispatcher
        return (
            getattr(connection, "_re_auth_token", True) is not None
            or type(dispatcher) is not EventDispatcher
            or len(listeners := dispatcher._event_listeners_mapping[event]) != 1
            or type(listeners[0]).__module__ != "redis.event"
        )

    def _exhausted(self, error: PoolError) -> redis.ConnectionError:
        record_timeout(pool_name=pool_name(self))
        return redis.ConnectionError(f"No connection available. {error}")

    def _start_afresh(self) -> None:
        """Forget the loans, and apply `max_connections`."""
        loans = self._loans()
        for connection in loans.copy():
            if loan := loans.pop(connection, None):
                loan.lease.take()
        self._pool.resize(max_total=self._cap())

    def _cap(self) -> int | None:
        return None if self.max_connections == _NO_CAP else self.max_connections

    # redis-py's `get_connection_count` and `update_*` methods read these two.

    def _get_free_connections(self) -> Any:
        return self._manager.all() - self._get_in_use_connections()

    def _get_in_use_connections(self) -> set[Any]:
        return set(self._loans().copy())


def refuse_notifications(config: MaintNotificationsConfig | None) -> None:
    """They make redis-py reach into idle connections, which another thread may be taking."""
    if config and config.enabled:
        raise ValueError(
            "shardpool's Redis pool does not support maint_notifications_config, "
            "except with enabled=False"
        )
