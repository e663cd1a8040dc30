"""The lease of a connection from `getconn()`, kept on the connection itself.

So each connection has its own, and any thread can return it.
"""

from typing import TYPE_CHECKING, Any

from shardpool import AsyncLease, Lease
from shardpool.adapters import PerProcess, Steps, report_error
from shardpool.managers.psycopg import session_of

if TYPE_CHECKING:
    from shardpool.integrations.psycopg_pool._lender import Lender

_this_process = PerProcess(object)  # Another object in each forked child.
_ATTRIBUTE = "_shardpool_loan"


class Loan:
    """Ends once, by the first of its methods to be called. In a forked child they do nothing.

    What `release` and `discard` return is a step, which the `async` pool awaits.
    """

    __slots__ = ("conn", "lender", "returned", "unsaved", "_process", "_open", "_managers_mark")

    def __init__(self, lease: Lease[Any] | AsyncLease[Any], lender: "Lender") -> None:
        self.conn = conn = lease.conn
        self.lender = lender
        self.returned = False  # Set by whoever ends the loan with `release`.
        self.unsaved = False  # Set if the borrower closes it with writes that it has not committed.
        self._process = _this_process()
        self._open = [lease]  # Whoever pops it ends it. The list's own lock guards that step.
        # Subclasses of `Connection` expect their pool in `_pool`, where the manager has its record.
        self._managers_mark, conn._pool = conn._pool, lender
        # psycopg tells nobody of a `close()`, so ours stands in front of it while the loan lasts.
        conn.close = self._close
        setattr(conn, _ATTRIBUTE, self)

    @staticmethod
    def of(conn: object) -> "Loan | None":
        return getattr(conn, _ATTRIBUTE, None)

    @property
    def active(self) -> bool:
        """Whether the borrower may still use the connection."""
        return self._process is _this_process() and bool(self._open)

    def report(self, error: BaseException) -> None:
        """Show the pool an error that the borrower met. This does not end the loan."""
        for lease in self._open.copy():
            report_error(lease, error)

    def release(self, *, keep: bool = True) -> object:
        """Return the connection to the pool, which is to `keep` it or to close it."""
        if (lease := self._end()) is None:
            return None
        self.returned = True
        return lease.release() if keep else lease.discard()

    def discard(self, counter: str) -> object:
        """Have the pool close the connection, and count that in its statistics."""
        if (lease := self._end()) is None:
            return None
        self.lender._stats().add(counter)
        return lease.discard()

    def take(self) -> None:
        """Free the place, and leave the connection to whoever may still be using it."""
        if lease := self._end():
            lease.take()

    def _close(self) -> object:
        return self.lender._run(self._closing())

    def _closing(self) -> Steps[None]:
        if not self.active:
            return
        if self.lender.close_returns:
            yield self.lender.putconn(self.conn)
            return
        self.unsaved = session_of(self.conn).unsaved
        try:
            yield type(self.conn).close(self.conn)  # A subclass may call `putconn` instead.
        finally:
            yield self.discard("returns_bad")
            self.conn._was_closed = True  # So a `putconn` that follows is no mistake.

    def _end(self) -> Lease[Any] | AsyncLease[Any] | None:
        if self._process is not _this_process():
            return None
        try:
            lease = self._open.pop()
        except IndexError:
            return None
        conn = self.conn
        conn._pool = self._managers_mark
        delattr(conn, _ATTRIBUTE)
        vars(conn).pop("close", None)
        return lease
