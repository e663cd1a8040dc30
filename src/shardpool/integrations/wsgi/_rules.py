"""The rules that the WSGI and the ASGI middleware share. There is no I/O here."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar

from shardpool import PoolError, PoolTimeout, TooManyWaiters
from shardpool.adapters import count, seconds

P = TypeVar("P")

KEY = "shardpool.loan"
EXHAUSTED = (PoolTimeout, TooManyWaiters)
UNAVAILABLE = b"The service is busy. Please try again shortly.\n"


class RequestFailed(Exception):
    """Stands in, before the manager's `survives`, for an error that we never saw."""


class Options:
    """The middleware's arguments, checked."""

    def __init__(self, commit_below: int, retry_after: float | timedelta) -> None:
        self.commit_below = count("commit_below", commit_below, least=201, most=500)
        pause = seconds("retry_after", retry_after, zero=True)
        self.retry_after = ("Retry-After", str(math.ceil(pause)))

    @property
    def unavailable_headers(self) -> list[tuple[str, str]]:
        length = str(len(UNAVAILABLE))
        return [("Content-Type", "text/plain"), ("Content-Length", length), self.retry_after]


class BaseLoan(Generic[P]):
    """A request's claim on one pool: a `with pool.acquire()` block that is entered on first use."""

    def __init__(self, pool: P, outer: Self | None) -> None:
        self.pool = pool
        self.outer = outer  # That of the middleware around this one.
        self.refusal: PoolError | None = None  # Why the last acquire failed, if by exhaustion.
        self.over = False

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

    def require_running(self) -> None:
        if self.over:
            raise PoolError("this request has ended: use pool.acquire() for work that outlives it")


def body_length(code: int, content_length: str | bytes | None) -> float:
    """After how many bytes of its body a client takes a response for whole."""
    declared = -1 if content_length is None else int(content_length)
    return 0 if code in (204, 304) else math.inf if declared < 0 else declared


def exhaustion(error: BaseException) -> BaseException | None:
    """The pool's refusal, if that is what `error` is, was raised from, or holds alone."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return next((each for each in (error, error.__cause__) if isinstance(each, EXHAUSTED)), None)
