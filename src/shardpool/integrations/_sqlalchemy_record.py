"""SQLAlchemy's record of a connection, made safe to inherit through a fork.

SQLAlchemy resets a checked-out connection when it is closed or collected, in whichever process
that happens. In a child, that would roll back the parent's transaction.
"""

import weakref
from typing import Any

from sqlalchemy import exc
from sqlalchemy.pool import ConnectionPoolEntry, Pool
from sqlalchemy.pool.base import _ConnectionFairy, _ConnectionRecord

from shardpool import AsyncLease, Lease
from shardpool.adapters import process_mark


class Record(_ConnectionRecord):
    """Starts unconnected. Its fields are written only by the one thread that holds it."""

    lease: Lease[ConnectionPoolEntry] | AsyncLease[ConnectionPoolEntry] | None = None
    lender: object = None  # the `Records` that it is on loan from
    ping_error: Exception | None = None  # what `pool_pre_ping` owes the next borrower
    reusable = True  # whether it gets another connection once this one has closed
    collected = False  # whether its latest borrower left it to the collector
    _proxy: weakref.ref[_ConnectionFairy] | None = None

    def __init__(self, pool: Pool) -> None:
        self.mark = process_mark()
        # A record that held its pool strongly would keep a dropped engine's connections open.
        super().__init__(weakref.proxy(pool), connect=False)

    @property
    def inherited(self) -> bool:
        return not self.mark[0]

    @property
    def fairy_ref(self) -> weakref.ref[_ConnectionFairy] | None:
        """The borrower's proxy. SQLAlchemy neither cleans up nor checks in a record without one."""
        return self._proxy if self.mark[0] else None

    @fairy_ref.setter
    def fairy_ref(self, proxy: weakref.ref[_ConnectionFairy] | None) -> None:
        self.collected = proxy is None and self._proxy is not None and self._proxy() is None
        self._proxy = proxy

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        if not self.inherited:
            super().invalidate(e, soft)


class ForkGuard:
    """Stands in for the methods by which a borrower's proxy runs statements and ends transactions.

    They are set on the instance: SQLAlchemy chooses the proxy's class, and without the GIL a change
    of class stops every thread.
    """

    __slots__ = ("_mark", "_proxy", "_conn")

    def __init__(self, proxy: Any) -> None:
        self._mark = proxy._connection_record.mark
        self._proxy: weakref.ref[Any] = weakref.ref(proxy)  # so that dropping it still returns it
        self._conn: Any = proxy.dbapi_connection
        methods = vars(proxy)
        methods["cursor"] = self._cursor
        methods["commit"] = self._commit
        methods["rollback"] = self._rollback
        methods["_reset"] = self._reset

    def _require_this_process(self, refusal: str) -> None:
        if not self._mark[0]:
            raise exc.InvalidRequestError(
                f"{refusal}: this connection was checked out before the fork, and belongs to the "
                "parent process; close it or its session, and check out another"
            )

    def _cursor(self, *args: Any, **kwargs: Any) -> Any:
        self._require_this_process("no cursor")
        if (proxy := self._proxy()) is None:  # as in `engine.raw_connection().cursor()`
            return self._conn.cursor(*args, **kwargs)
        return type(proxy).cursor(proxy, *args, **kwargs)

    def _commit(self, *args: Any, **kwargs: Any) -> Any:
        self._require_this_process("not committed")
        if (proxy := self._proxy()) is not None:
            return proxy.dbapi_connection.commit(*args, **kwargs)
        return None

    def _rollback(self, *args: Any, **kwargs: Any) -> Any:
        if self._mark[0] and (proxy := self._proxy()) is not None:
            return proxy.dbapi_connection.rollback(*args, **kwargs)
        return None

    def _reset(self, *args: Any, **kwargs: Any) -> None:
        if self._mark[0] and (proxy := self._proxy()) is not None:
            _ConnectionFairy._reset(proxy, *args, **kwargs)
