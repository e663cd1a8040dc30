"""WSGI middleware that lends each request one connection, from first use to the response's end.

- Only a request that succeeded is committed, and the server gets the piece that completes the
  response only after the commit. Where there can be no commit, it gets an error instead.
- The connection goes back exactly once, after the application's `close()`: when the body ends,
  fails, is closed or is dropped, on whichever thread that happens.
- A pool that is exhausted before the response starts gives a 503 with `Retry-After`.

One thread at a time drives a request, as WSGI has it, so nothing here is locked.
"""

import logging
import math
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar, overload
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from shardpool import Pool, PoolError
from shardpool.integrations._wsgi_loan import EXHAUSTED, Loan
from shardpool.integrations._wsgi_response import Response

__all__ = ["PoolMiddleware", "connection"]

_C = TypeVar("_C")

_KEY = "shardpool.loan"
_UNAVAILABLE = b"The service is busy. Please try again shortly.\n"

_log = logging.getLogger("shardpool.wsgi")


class PoolMiddleware:
    """Wraps `app`, so that `connection(environ)` works inside it.

    Args:
        app: Any WSGI application.
        pool: Where the connections come from.
        commit_below: A response with this status or a higher one is a failure, and not committed.
        retry_after: What a 503 tells the client to wait, rounded up to whole seconds.
    """

    def __init__(
        self,
        app: WSGIApplication,
        pool: Pool[Any],
        *,
        commit_below: int = 400,
        retry_after: float | timedelta = 1,
    ) -> None:
        if not callable(app):
            raise TypeError(f"app must be a WSGI application, not {type(app).__name__}")
        if not isinstance(pool, Pool):
            raise TypeError(f"pool must be a shardpool.Pool, not {type(pool).__name__}")
        if not isinstance(commit_below, int):
            raise TypeError(f"commit_below must be an int, not {type(commit_below).__name__}")
        if not 200 < commit_below <= 500:
            raise ValueError(f"commit_below must be a status from 201 to 500, not {commit_below!r}")
        if isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        if not isinstance(retry_after, int | float):
            raise TypeError(f"retry_after must be seconds, not {type(retry_after).__name__}")
        if not 0 <= retry_after < math.inf:
            raise ValueError(f"retry_after must be seconds, at least 0, not {retry_after!r}")
        self._app = app
        self._pool = pool
        self._commit_below = commit_below
        self._retry_after = ("Retry-After", str(math.ceil(retry_after)))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        loan = environ[_KEY] = Loan(self._pool, environ.get(_KEY))
        head = environ.get("REQUEST_METHOD") == "HEAD"
        response = Response(loan, start_response, head, self._commit_below, self._retry_after)
        try:
            return response.deliver(self._app, environ)
        except BaseException as error:
            response.fail(error)
            cause = error if isinstance(error, EXHAUSTED) else error.__cause__
            if response.started or not isinstance(cause, EXHAUSTED):
                raise
            _log.warning("Answering 503: %s", cause)
        headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(_UNAVAILABLE)))]
        start_response("503 Service Unavailable", [*headers, self._retry_after])
        return [] if head else [_UNAVAILABLE]


@overload
def connection(environ: WSGIEnvironment) -> Any: ...
@overload
def connection(environ: WSGIEnvironment, pool: Pool[_C]) -> _C: ...
def connection(environ: WSGIEnvironment, pool: Pool[Any] | None = None) -> Any:
    """Return this request's connection, acquiring it if this is the first call.

    Under several `PoolMiddleware`s, `pool` says which is meant. The default is the innermost.
    """
    if not isinstance(environ, dict):
        raise TypeError("connection() takes the WSGI environ, such as request.environ")
    loan: Loan | None = environ.get(_KEY)
    while loan is not None and pool is not None and loan.pool is not pool:
        loan = loan.outer
    if loan is None:
        which = "" if pool is None else " for that pool"
        raise PoolError(f"this request has not passed through a PoolMiddleware{which}")
    return loan.connection()
