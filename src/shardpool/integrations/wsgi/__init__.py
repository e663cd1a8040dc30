"""WSGI middleware that lends each request one connection, from first use to the response's end.

- Only a request that succeeded is committed, and the server gets the piece that completes the
  response only after the commit. Where there can be no commit, it gets an error instead.
- The connection goes back at `release`, or after the application's `close()`: when the body ends,
  fails, is closed or is dropped, on whichever thread that happens.
- A pool that is exhausted before the response starts gives a 503 with `Retry-After`.

One thread at a time drives a request, as WSGI has it, so nothing here is locked.
"""

import logging
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar, overload
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from shardpool import Pool
from shardpool.adapters import run_steps
from shardpool.integrations._http import KEY, UNAVAILABLE, Policy, RequestLoan, exhaustion

from ._response import WSGIResponse

__all__ = ["PoolMiddleware", "connection", "release"]

_C = TypeVar("_C")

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
        self._app = app
        self._pool = pool
        self._policy = Policy(commit_below, retry_after)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        loan = environ[KEY] = RequestLoan(self._pool, environ.get(KEY))
        head = environ.get("REQUEST_METHOD") == "HEAD"
        response = WSGIResponse(loan, start_response, head, self._policy)
        try:
            return response.deliver(self._app, environ)
        except BaseException as error:
            response.fail(error)
            if response.started or (cause := exhaustion(error)) is None:
                raise
            _log.warning("Answering 503: %s", cause)
        start_response("503 Service Unavailable", self._policy.unavailable_headers)
        return [] if head else [UNAVAILABLE]


@overload
def connection(environ: WSGIEnvironment) -> Any: ...
@overload
def connection(environ: WSGIEnvironment, pool: Pool[_C]) -> _C: ...
def connection(environ: WSGIEnvironment, pool: Pool[Any] | None = None) -> Any:
    """Return this request's connection, acquiring one if it holds none.

    Under several `PoolMiddleware`s, `pool` says which is meant. The default is the innermost.
    """
    return run_steps(_loan(environ, pool).lend())


def release(environ: WSGIEnvironment, pool: Pool[Any] | None = None) -> None:
    """Commit this request's work so far and return its connection, as before slow work.

    A later `connection()` takes another. If the commit fails, the connection goes back all the
    same, and the error is raised. `pool` is as for `connection`.
    """
    run_steps(_loan(environ, pool).release())


def _loan(environ: WSGIEnvironment, pool: object) -> RequestLoan:
    if not isinstance(environ, dict):
        raise TypeError("pass the WSGI environ, such as request.environ")
    return RequestLoan.find(environ, pool)
