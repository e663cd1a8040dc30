"""A WSGI request's claim on one pool. One thread at a time uses it, so nothing is locked."""

from typing import Any

from shardpool import Lease, Pool, PoolError, PoolTimeout, TooManyWaiters

EXHAUSTED = (PoolTimeout, TooManyWaiters)


class Loan:
    """A `with pool.acquire()` block that is entered on first use."""

    __slots__ = ("pool", "outer", "lease", "refusal", "_over")

    def __init__(self, pool: Pool[Any], outer: "Loan | None") -> None:
        self.pool = pool
        self.outer = outer
        self.lease: Lease[Any] | None = None
        self.refusal: PoolError | None = None  # Why the last acquire failed, if by exhaustion.
        self._over = False

    def connection(self) -> Any:
        if self.lease is not None:
            return self.lease.conn
        if self._over:
            raise PoolError("this request has ended: use pool.acquire() for work that outlives it")
        self.refusal = None
        try:
            self.lease = self.pool.acquire()
        except EXHAUSTED as error:
            self.refusal = error
            raise
        return self.lease.__enter__()

    def end(self, error: BaseException | None) -> None:
        lease, self.lease, self.refusal, self._over = self.lease, None, None, True
        if lease is None:
            return
        if error is None:
            lease.__exit__(None, None, None)
        else:
            lease.__exit__(type(error), error, error.__traceback__)
