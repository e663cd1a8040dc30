"""The object that a borrower gets: an instance of the connection's class, for one lease.

asyncpg's methods run on it unchanged. Its fields are those of the driver's own connection, reached
through a tracker. Statements, cursors and transactions reach the server only through the object
that made them, so taking its tracker away stops them all, even in mid-call.
"""

from functools import cache
from operator import attrgetter
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NoReturn

import asyncpg
from asyncpg.transaction import Transaction, TransactionState

from shardpool.adapters.sql import CHANGES_SESSION
from shardpool.adapters.sql.postgresql import PostgreSQL

from ._tracker import InterfaceError, ProtocolTracker


class _Returned:
    def __getattr__(self, name: str) -> NoReturn:
        raise InterfaceError("this connection has been returned to the pool: acquire another")


_RETURNED = _Returned()

# The transaction that a tracker's `begins` opens, as `Transaction` needs to see it to nest.
_OUTERMOST = SimpleNamespace(_isolation=None, _managed=True)


def track(raw: asyncpg.Connection, catalog: PostgreSQL) -> Any:
    """Give the object to use in place of a new connection. Its `tracker` knows what it has done."""
    return lend(ProtocolTracker(raw, catalog))


def lend(tracker: ProtocolTracker) -> Any:
    """Give another object for the tracker's connection. Listeners are called with the latest."""
    raw = tracker.raw
    conn: Any = object.__new__(_tracked_class(type(raw)))  # type: ignore[arg-type]
    conn.tracker, conn._raw = tracker, raw
    if type(raw).__dictoffset__:
        conn.__dict__ = raw.__dict__
    raw._proxy = conn
    return conn


def renew(conn: Any) -> Any:
    """Make `conn` raise from now on, and give the next borrower's. Any thread may call it."""
    tracker: ProtocolTracker = conn.tracker
    conn.tracker = _RETURNED
    return lend(tracker)


class _OwnTransaction(Transaction):  # type: ignore[misc]
    """One with options, which a savepoint cannot have: it nests only if a transaction is open.

    If it has written, it stays open after its block, as the transaction of the whole lease.
    """

    __slots__ = ()

    async def start(self) -> None:
        tracker = self._connection.tracker
        begins = tracker.begins
        tracker.begins = begins and tracker.is_in_transaction()
        try:
            await super().start()
        finally:
            tracker.begins = begins

    async def _Transaction__commit(self) -> None:
        tracker = self._connection.tracker
        if tracker.raw._top_xact is self and tracker.session.unsaved and not tracker.session.lost:
            tracker.raw._top_xact, self._state = None, TransactionState.COMMITTED
        else:
            await super()._Transaction__commit()


def _forwarded(name: str) -> property:
    return property(
        attrgetter(f"tracker.raw.{name}"),
        lambda self, value: setattr(self.tracker.raw, name, value),
    )


@cache
def _tracked_class(base: type) -> type:
    class Tracked(base):  # type: ignore[misc]
        __slots__ = ("tracker", "_raw")

        _protocol = property(attrgetter("tracker"))
        _proxy = None
        _holder = SimpleNamespace(_release_on_close=lambda: None)  # An older `close` calls it.

        @property
        def _top_xact(self) -> object:
            return self.tracker.raw._top_xact or (_OUTERMOST if self.tracker.begins else None)

        @_top_xact.setter
        def _top_xact(self, transaction: object) -> None:
            self.tracker.raw._top_xact = transaction

        def transaction(self, *args: Any, **options: Any) -> Any:
            made = super().transaction(*args, **options)
            wanted = made._isolation, made._readonly, made._deferrable
            return _OwnTransaction(self, *wanted) if self.tracker.begins and any(wanted) else made

        def is_closed(self) -> bool:
            return self.tracker is _RETURNED or bool(self._raw.is_closed())

        async def close(self, **options: Any) -> None:
            if self.tracker is not _RETURNED:
                await self._raw.close(**options)

        def terminate(self) -> None:
            if self.tracker is not _RETURNED:
                self._raw.terminate()

        def __del__(self) -> None:
            """The driver's own connection has the finalizer."""

        def _check_open(self) -> None:
            self.tracker.raw._check_open()

        def _maybe_gc_stmt(self, statement: object) -> None:
            self._raw._maybe_gc_stmt(statement)  # A statement may be dropped after the return.

        async def _introspect_type(self, typename: str, schema: str) -> Any:
            """Each method that changes a codec calls it."""
            found = await super()._introspect_type(typename, schema)
            self.tracker.recoded.add((found["oid"], typename, schema))
            self.tracker.session.effects |= CHANGES_SESSION
            return found

        async def _introspect_types(self, *args: Any, **options: Any) -> Any:
            """asyncpg turns `jit` off while it looks up a new type, and then puts it back."""
            session = self.tracker.session
            before = session.effects, session.unsaved
            found = await super()._introspect_types(*args, **options)
            session.effects, session.unsaved = before
            return found

    for ancestor in base.__mro__:
        for name, member in vars(ancestor).items():
            if isinstance(member, MemberDescriptorType) and name not in vars(Tracked):
                setattr(Tracked, name, _forwarded(name))
    Tracked.__name__ = Tracked.__qualname__ = base.__name__
    return Tracked
