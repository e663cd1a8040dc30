"""The pool that all threads' wrappers of one database borrow from, for any driver."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar

from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started

from shardpool import Lease, Manager, Meta, Pool, PoolClosed, PoolError, PoolTimeout, Reservoir
from shardpool.adapters import acquire, callback
from shardpool.adapters.sql import Session
from shardpool.integrations.django._options import frozen

_PAUSE = 0.1  # between attempts to get a connection
_MOST_SHARED = 256  # Idle connections beyond it stay with their threads.
_params: ContextVar[dict[str, Any]] = ContextVar("params")  # of the dial that is under way
_serving = False  # Set by the first request, on any thread.


def _note_request(**_: object) -> None:
    global _serving
    _serving = True
    request_started.disconnect(_note_request)


request_started.connect(_note_request)


def shared_pool(manager: Manager[Any], **options: Any) -> Pool[Any]:
    """Where threads outnumber connections, each statement would otherwise have to steal one."""
    return Pool(manager, reservoir=Reservoir(_MOST_SHARED, lazy=True), **options)


class _Dialed(BaseException):
    """Carries a new connection past the rest of a subclass's `get_new_connection`.

    What that does to a connection is for one request, and must not reach the others.
    """


class DialsThroughDjango:
    """Goes before a manager among the bases, so that each dial asks the backend for its login."""

    new_wrapper: Callable[[], Any]
    attributes: frozenset[str] = frozenset()
    """Those that its connections have. Each dial replaces it whole."""

    def connect(self) -> Any:
        wrapper = self.new_wrapper()
        wrapper._dial = self._dial_with
        try:
            wrapper.get_new_connection(wrapper.get_connection_params()).close()
        except _Dialed as dialed:
            self.attributes = frozenset(dir(conn := dialed.args[0]))
            return conn
        raise ImproperlyConfigured("get_new_connection() must call super() to have a pool")

    def params(self) -> dict[str, Any]:
        return _params.get(None) or self.new_wrapper().get_connection_params()

    def _dial_with(self, params: dict[str, Any]) -> None:
        token = _params.set(params)
        try:
            raise _Dialed(super().connect())  # type: ignore[misc]
        finally:
            _params.reset(token)


class DatabasePool(ABC):
    """Safe from any thread. A subclass's constructor sets the first four fields."""

    pool: Pool[Any]
    manager: Any
    connection_class: type[Any]
    public: Any
    """What `django.db.connection.pool` is."""

    waits_for_a_late_server: ClassVar[bool] = False
    """Whether a request waits for a server that has never answered. A command never does."""

    def __init__(self, wrapper: Any, options: dict[str, Any]) -> None:
        """Take from `options` those that are not the pool's or the manager's."""
        self.per_session = options.pop("pool_mode") == "session"
        check = options.pop("check")
        self.check = self.ping if check is True else callback("check", check or None)
        self.reached_at = -math.inf
        """When a connection was last lent just to show that the server is up. Any thread writes."""
        self.create_cursor = wrapper._django.create_cursor.__wrapped__
        """Django's own, without the check for a running loop, which `cursor()` has made."""
        kind, alias, settings = type(wrapper), wrapper.alias, frozen(wrapper.settings_dict)
        self.new_wrapper: Callable[[], Any] = lambda: kind(settings(), alias)

    @property
    def timeout(self) -> float | None:
        return self.pool.config.acquire_timeout

    def borrow(self, checked: set[Session]) -> Lease[Any]:
        """Get a connection that passes `check`, unless it is among those already `checked`."""
        left, started, cause = self.timeout, time.monotonic(), None
        while True:
            lease = None
            try:
                lease = self.pool.acquire(left) if left else acquire(self.pool, left)
                if self.check is not None and (session := self.session(lease.conn)) not in checked:
                    self.check(lease.conn)
                    checked.add(session)
                return lease
            except BaseException as error:
                self.reached_at = -math.inf
                if lease is not None:
                    lease.discard()
                if not isinstance(error, Exception) or isinstance(error, PoolClosed):
                    raise
                if lease is not None or not isinstance(error, PoolError):
                    if lease is None and not self._waits_after(error):
                        raise
                    cause = "none passed `check`" if lease else str(error)
                elif not (cause and isinstance(error, PoolTimeout) and error.__cause__):
                    raise self.refusal(error) from error  # else time ran out during another dial
                if (timeout := self.timeout) is not None and (
                    left := started + timeout - time.monotonic() - _PAUSE
                ) <= 0:
                    late = PoolTimeout(f"pool {self.pool.config.name!r} has no connection: {cause}")
                    raise self.refusal(late) from error
            time.sleep(_PAUSE)

    def ping(self, conn: Any) -> None:
        self.manager.recycle(conn, Meta(0, math.inf, 0, 0, self.timeout))

    def _waits_after(self, error: Exception) -> bool:
        by_default = self.waits_for_a_late_server and self.pool.config.retry_for is None
        return _serving and by_default and self.manager.retryable(error)

    @staticmethod
    @abstractmethod
    def session(conn: Any) -> Session:
        """What the borrower of this connection has done."""

    @abstractmethod
    def refusal(self, error: PoolError) -> Exception:
        """The driver's `OperationalError` for it, which Django turns into its own."""
