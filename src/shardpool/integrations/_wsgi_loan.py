"""A WSGI request's claim on one pool. One thread at a time uses it, so nothing is locked."""

from typing import Any

from shardpool import Lease, Pool
from shardpool.integrations._middleware import EXHAUSTED, BaseLoan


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
        return self.lease.__enter__()

    def end(self, error: BaseException | None) -> None:
        lease, self.lease, self.refusal, self.over = self.lease, None, None, True
        if lease is None:
            return
        if error is None:
            lease.__exit__(None, None, None)
        else:
            lease.__exit__(type(error), error, error.__traceback__)
