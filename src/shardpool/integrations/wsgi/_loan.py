"""A WSGI request's claim on one pool. One thread at a time uses it, so nothing is locked."""

from typing import Any

from shardpool import Lease, Pool
from shardpool.adapters import TaskLease, require_commit

from ._rules import EXHAUSTED, BaseLoan


class Loan(BaseLoan[Pool[Any]]):
    lease: Lease[Any] | None = None

    def connection(self) -> Any:
        if self.lease is not None:
            return self.lease.conn
        self.require_running()
        self.refusal = None
        try:
            self.lease = self.pool.acquire()
        except EXHAUSTED as error:
            self.refusal = error
            raise
        TaskLease(self.lease).begin()
        return self.lease.__enter__()

    def release(self) -> None:
        """Raises unless all that was done on the connection is now saved."""
        try:
            if self.lease is not None:
                require_commit(self.lease)
        except BaseException as error:
            self._give_back(error)
            raise
        self._give_back(None)

    def end(self, error: BaseException | None) -> None:
        self.refusal, self.over = None, True
        self._give_back(error)

    def _give_back(self, error: BaseException | None) -> None:
        lease, self.lease = self.lease, None
        if lease is not None:
            lease.__exit__(None if error is None else type(error), error, None)
