"""What the WSGI and the ASGI middleware share."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from shardpool import PoolError, PoolTimeout, TooManyWaiters
from shardpool.adapters import Steps, begin, count, require_commit, seconds

KEY = "shardpool.loan"
EXHAUSTED = (PoolTimeout, TooManyWaiters)
UNAVAILABLE = b"The service is busy. Please try again shortly.\n"


class RequestFailed(Exception):
    """Stands in, before the manager's `survives`, for an error that we never saw."""


class Policy:
    """The middleware's options, checked."""

    def __init__(self, commit_below: int, retry_after: float | timedelta) -> None:
        self.commit_below = count("commit_below", commit_below, least=201, most=500)
        pause = seconds("retry_after", retry_after, zero=True)
        self.retry_after = ("Retry-After", str(math.ceil(pause)))

    @property
    def unavailable_headers(self) -> list[tuple[str, str]]:
        length = str(len(UNAVAILABLE))
        return [("Content-Type", "text/plain"), ("Content-Length", length), self.retry_after]


class RequestLoan:
    """A request's claim on one pool: a `with pool.acquire()` block that is entered on first use.

    Its work is written as steps, which WSGI runs and ASGI awaits. One thread at a time uses it.
    """

    def __init__(self, pool: Any, outer: Self | None) -> None:
        self.pool = pool
        self.outer = outer  # That of the middleware around this one.
        self.lease: Any = None
        self.refusal: PoolError | None = None  # Why the last acquire failed, if by exhaustion.
        self._over = False

    @classmethod
    def find(cls, request: Mapping[str, Any], pool: object) -> Self:
        """The innermost loan of a request, or the one on `pool`."""
        loan: Self | None = request.get(KEY)
        while loan is not None and pool is not None and loan.pool is not pool:
            loan = loan.outer
        if loan is None:
            which = "" if pool is None else " for that pool"
            raise PoolError(f"this request has not passed through a PoolMiddleware{which}")
        return loan

    def lend(self) -> Steps[Any]:
        """Give the request's connection, acquiring one if it holds none."""
        self._require_wanted()
        if self.lease is None:
            self.refusal = None
            try:
                self.lease = yield self._acquire()
                self._require_wanted()  # The request may have ended during the wait.
                begin(self.lease)
            except BaseException as error:
                self.refusal = error if isinstance(error, EXHAUSTED) else None
                yield self._give_back(None)
                raise
        return self.lease.conn

    def require_commit(self) -> None:
        """Raise rather than let a false success through."""
        if self.lease is not None:
            require_commit(self.lease)

    def release(self) -> Steps[None]:
        """Return the connection. Raises unless all that was done on it is now saved."""
        try:
            self.require_commit()
            yield self._commit()
        except BaseException as error:
            yield self._give_back(error)
            raise
        yield self._give_back(None)

    def end(self, error: BaseException | None) -> Any:
        """End the request, with a commit unless there is an `error`."""
        self.refusal, self._over = None, True
        return self._give_back(error)

    def _require_wanted(self) -> None:
        if self._over:
            raise PoolError("this request has ended: use pool.acquire() for work that outlives it")

    def _acquire(self) -> Any:
        (lease := self.pool.acquire()).__enter__()
        return lease

    def _commit(self) -> Any:
        """Here a clean return is the commit."""

    def _give_back(self, error: BaseException | None) -> Any:
        lease, self.lease = self.lease, None
        if lease is not None:
            lease.__exit__(None if error is None else type(error), error, None)


def body_length(code: int, content_length: str | bytes | None) -> float:
    """After how many bytes of its body a client takes a response for whole."""
    declared = -1 if content_length is None else int(content_length)
    return 0 if code in (204, 304) else math.inf if declared < 0 else declared


def exhaustion(error: BaseException) -> BaseException | None:
    """The pool's refusal, if that is what `error` is, was raised from, or holds alone."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return next((each for each in (error, error.__cause__) if isinstance(each, EXHAUSTED)), None)
