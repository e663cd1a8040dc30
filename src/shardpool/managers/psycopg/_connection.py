"""The object that a borrower gets: psycopg's own, but watched, and good for one lease only.

All that psycopg sends passes through the connection's `wait`, under its `lock`. The one way round
that is `pgconn`.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any
from weakref import ref

from psycopg import BaseConnection, InterfaceError

from shardpool import PoolError
from shardpool.adapters.sql import UNKNOWN, Session
from shardpool.managers.psycopg._tracking import Tracker

_Driver: Any = BaseConnection
# Not a set, which on 3.13t is locked for each test of membership.
_DRIVER_MODULES = dict.fromkeys(name for name in sys.modules.copy() if name.startswith("psycopg."))
_ENDED = "this connection went back to its pool when its lease ended: acquire another"

if sys.version_info >= (3, 12):
    _module_at = sys._getframemodulename
else:

    def _module_at(depth: int) -> object:
        return sys._getframe(depth + 1).f_globals.get("__name__")


class LeaseEnded(PoolError, InterfaceError, AttributeError):
    """It is an `AttributeError` so that `hasattr` can still be asked."""

    def __init__(self, text: str = _ENDED) -> None:
        super().__init__(text)
        self.name = ""  # Or a traceback would suggest another attribute.


class _Gone:
    """Stands behind each field of a connection, and is reached once that has passed to another."""

    def __get__(self, conn: object, owner: object) -> Any:
        raise LeaseEnded


class Pooled:
    """What a subclass of the driver's class adds to it.

    At each return its `__dict__` passes to a new object. What is left can only decode rows.
    """

    __slots__ = ()

    _tracker: Tracker
    _usual: Any  # the driver's class

    lock: Any = nullcontext()  # A stale cursor takes it, before it learns that the lease is over.

    @property
    def pgconn(self) -> Any:
        """Whoever asks for it, but for the driver, may send what we cannot see."""
        if _module_at(1) not in _DRIVER_MODULES:
            self._tracker.session.effects |= UNKNOWN
        return self.__dict__["pgconn"]

    @pgconn.setter
    def pgconn(self, value: Any) -> None:
        self.__dict__["pgconn"] = value

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return self._usual.wait(self, self._tracker.watch(self, gen), *args, **kwargs)

    @property
    def closed(self) -> bool:
        return "_tracker" not in self.__dict__ or bool(self.__dict__["pgconn"].status)

    @property
    def info(self) -> Any:
        _ = self._tracker
        return self._usual.info.fget(self)

    def fileno(self) -> int:
        _ = self._tracker
        return self._usual.fileno(self)  # type: ignore[no-any-return]

    def _check_connection_ok(self) -> None:
        _ = self._tracker
        if self.__dict__["pgconn"].status:
            self._usual._check_connection_ok(self)

    def __repr__(self) -> str:
        ended = "_tracker" not in self.__dict__
        return f"<{type(self).__name__}, returned>" if ended else self._usual.__repr__(self)

    # One of these is dropped at each return, while the session lives on. This does nothing, fast.
    __del__ = tuple


@cache
def _pooled_class(usual: Any, fields: frozenset[str]) -> type:
    """With `Pooled` as a second base, a dialled connection could not be given this class."""
    members = {"__slots__": (), "_usual": usual, "__module__": usual.__module__}
    own = {name: value for name, value in vars(Pooled).items() if name not in members}
    gone = {name: _Gone() for name in fields if not hasattr(usual, name)}
    return type(usual.__name__, (usual,), gone | own | members)


def track(conn: Any, tracker: Tracker) -> None:
    """Make a new connection a pooled one. `conn` may be a tracer's proxy."""
    real = conn.connection
    pgconn, real._tracker, tracker.current = real.pgconn, tracker, ref(real)
    tracker.pgconn = pgconn
    real._pool = tracker  # With one, psycopg's `with conn:` does not close it.
    real.__class__ = _pooled_class(real.__class__, frozenset(vars(real)))
    # libpq's callbacks know only the object that was dialled.
    current: Callable[[], object] = lambda: tracker.current()  # noqa: E731
    pgconn.notice_handler = partial(_Driver._notice_handler, current)
    pgconn.notify_handler = partial(_Driver._notify_handler, current)


def renew(conn: Any) -> Any:
    """Behind a proxy, which we cannot make again, the one object serves every lease."""
    if not issubclass(kind := type(conn), BaseConnection):
        return conn
    fresh = object.__new__(kind)
    fresh.__dict__ = fields = conn.__dict__
    conn.__dict__ = {"pgconn": fields["pgconn"], "_pipeline": fields["_pipeline"]}
    fields["_tracker"].current = ref(fresh)
    return fresh


def disown(conn: Any) -> None:
    """Make it an ordinary connection again."""
    real = conn.connection
    vars(real).pop("_pool", None)
    if "_tracker" in vars(real):
        real.__class__ = real._usual
        del real._tracker


def pgconn_of(conn: Any) -> Any:
    """Its `pgconn`, for code of ours that leaves the session as it is."""
    return conn.connection.__dict__["pgconn"]


def session_of(conn: Any) -> Session:
    """What the borrower of one of these managers' connections has done so far."""
    return conn._tracker.session  # type: ignore[no-any-return]
