"""The lease of a connection from `getconn()`, kept on the connection itself.

So each connection has its own, and any thread can return it.
"""

from typing import Any

from psycopg import Connection

from shardpool import Lease
from shardpool.adapters import PerProcess, report_error

this_process = PerProcess(object)
"""Gives an object that stands for this process, and another in each forked child."""

_ATTRIBUTE = "_shardpool_loan"


class Loan:
    """Ends once, by the first of its methods to be called. In a forked child they do nothing."""

    def __init__(self, lease: Lease[Connection[Any]], lender: object) -> None:
        self.conn, self.lender = lease.conn, lender
        self._process = this_process()
        self._open = [lease]  # Whoever pops it ends it. The list's own lock guards that step.
        # psycopg tells nobody of a `close()`, so ours stands in front of it while the loan lasts.
        vars(self.conn).update({_ATTRIBUTE: self, "close": self.close})

    @staticmethod
    def of(conn: object) -> "Loan | None":
        return getattr(conn, _ATTRIBUTE, None)

    @property
    def active(self) -> bool:
        """Whether the borrower may still use the connection."""
        return self._process is this_process() and bool(self._open)

    def report(self, error: BaseException) -> None:
        """Show the pool an error that the borrower met. This does not end the loan."""
        for lease in self._open.copy():
            report_error(lease, error)

    def release(self) -> None:
        """Return the connection to the pool."""
        if lease := self._end():
            lease.release()

    def close(self) -> None:
        """Close the connection, and free its place."""
        if lease := self._end():
            try:
                self.conn.close()
            finally:
                lease.discard()

    def give_away(self) -> None:
        """Free the place, and leave the connection to whoever may still be using it."""
        if lease := self._end():
            lease.take()

    def _end(self) -> Lease[Connection[Any]] | None:
        if self._process is not this_process():
            return None
        try:
            lease = self._open.pop()
        except IndexError:
            return None
        delattr(self.conn, _ATTRIBUTE)
        vars(self.conn).pop("close", None)
        return lease
