"""WSGI middleware that lends each request one connection, from first use to the response's end.

- Only a request that succeeded is committed, and the server gets the piece that completes the
  response only after the commit.
- The connection goes back exactly once, after the application's `close()`: when the body ends,
  fails, is closed or is dropped, on whichever thread that happens.
- A pool that is exhausted before the response starts gives a 503 with `Retry-After`.

One thread at a time drives a request, as WSGI has it, so nothing here is locked.
"""

import logging
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from itertools import chain, islice
from typing import Any, Self, TypeVar, overload
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from shardpool import Lease, Pool, PoolError, PoolTimeout, TooManyWaiters

__all__ = ["PoolMiddleware", "connection"]

_C = TypeVar("_C")

_KEY = "shardpool.loan"
_EXHAUSTED = (PoolTimeout, TooManyWaiters)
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
        loan = environ[_KEY] = _Loan(self._pool, environ.get(_KEY))
        head = environ.get("REQUEST_METHOD") == "HEAD"
        response = _Response(loan, start_response, head, self._commit_below, self._retry_after)
        try:
            body = self._app(environ, response.start_response)
            return response.deliver(body, environ.get("wsgi.file_wrapper"))
        except BaseException as error:
            response.end(error)
            cause = error if isinstance(error, _EXHAUSTED) else error.__cause__
            if response.started or not isinstance(cause, _EXHAUSTED):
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
    loan: _Loan | None = environ.get(_KEY)
    while loan is not None and pool is not None and loan.pool is not pool:
        loan = loan.outer
    if loan is None:
        which = "" if pool is None else " for that pool"
        raise PoolError(f"this request has not passed through a PoolMiddleware{which}")
    return loan.connection()


class _RequestFailed(Exception):
    """Stands in, before the manager's `survives`, for an error that we never saw."""


class _Loan:
    """A request's claim on one pool: a `with pool.acquire()` block that is entered on first use."""

    __slots__ = ("pool", "outer", "lease", "refusal", "_over")

    def __init__(self, pool: Pool[Any], outer: "_Loan | None") -> None:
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
        except _EXHAUSTED as error:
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


class _Response:
    """Stands between application and server, and decides when and how the loan ends."""

    def __init__(
        self,
        loan: _Loan,
        start_response: StartResponse,
        head: bool,
        commit_below: int,
        retry_after: tuple[str, str],
    ) -> None:
        self._loan = loan
        self._server_start = start_response
        self._head = head
        self._commit_below = commit_below
        self._retry_after = retry_after
        self._status = ""
        self._headers: list[tuple[str, str]] = []
        self._failed = False
        self._remaining = math.inf  # Bytes that the client still needs for a complete response.
        self._last: bytes | None = None  # The piece that completes it, held for the commit.
        self._body: Iterable[bytes] = ()  # The application's, while it is ours to close.
        self.started = False  # The server has the status, so it is too late for another.

    def start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.started:
            self._failed = True
            raise exc_info[1] if exc_info else RuntimeError("start_response was called twice")
        code = int(status[:3])
        self._status, self._headers, self._last = status, headers, None
        self._failed = code >= self._commit_below or exc_info is not None
        self._remaining = 0 if self._head or code in (204, 304) else _content_length(headers)
        return self._write

    def deliver(self, body: Iterable[bytes], file_wrapper: object) -> Iterable[bytes]:
        """Return what the server should iterate, having given it the status."""
        self._body = body
        if isinstance(body, list | tuple):
            pieces = [self._last] if self._last is not None else list(body)
            self._start()
            self.end(None)
            return pieces
        if self._last is None and _is_wrapped_file(body, file_wrapper):
            # It needs no connection, and the server must get its own wrapper to use sendfile.
            self._start()
            self._loan.end(self._verdict())
            return body
        # Run up to the first piece here: until then, the answer can still become a 503 or a 500.
        stream = self._stream()
        return _Body(chain(list(islice(stream, 1)), stream), self)

    def close(self) -> None:
        """The server wants no more. Short of the end, that means that the client has gone."""
        self.end(None if self._remaining <= 0 else _RequestFailed("the response was cut short"))

    def end(self, error: BaseException | None) -> None:
        """Close the body, which may still use the connection, and then end the loan. Idempotent."""
        body, self._body = self._body, ()
        try:
            if close := getattr(body, "close", None):
                close()
        except BaseException as failure:
            self._loan.end(failure)
            raise
        self._loan.end(self._verdict() if error is None else error)

    def _verdict(self) -> Exception | None:
        # A framework may have swallowed an error mid-command, so a plain release would not do.
        return _RequestFailed(self._status) if self._failed else None

    def _stream(self) -> Iterator[bytes]:
        for piece in self._body:
            if (piece or self._status) and self._admit(piece):
                yield piece
        self._start()
        self._remaining = 0
        if self._loan.lease is not None:
            self.end(None)
        if self._last:
            yield self._last

    def _write(self, piece: bytes) -> None:
        if self._admit(piece):
            self._server_write(piece)

    def _admit(self, piece: bytes) -> bool:
        """Say whether `piece` may go to the server now."""
        if self._last is not None:
            return False  # Beyond the declared length.
        self._remaining -= len(piece)
        if self._remaining <= 0 and self._loan.lease is not None:
            self._last = piece
            return False
        self._start()
        return True

    def _start(self) -> None:
        """Give the server the status. It sends nothing yet, but may refuse the headers."""
        if self.started:
            return
        if not self._status:
            raise RuntimeError("the application did not call start_response")
        headers = self._headers
        if (refusal := self._loan.refusal) is not None:
            if self._status.startswith("500"):
                raise refusal  # The framework took it for a bug.
            if self._status.startswith("503") and _header(headers, "retry-after") is None:
                headers = [*headers, self._retry_after]
        self.started = True
        self._server_write = self._server_start(self._status, headers)


class _Body:
    """What the server iterates. The application cannot reach it, so dropping it finalizes it."""

    __slots__ = ("_pieces", "_response")

    def __init__(self, pieces: Iterator[bytes], response: _Response) -> None:
        self._pieces = pieces
        self._response = response

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            return next(self._pieces)
        except StopIteration:
            raise
        except BaseException as error:
            self._response.end(error)
            raise

    def close(self) -> None:
        self._pieces = iter(())
        self._response.close()

    __del__ = close


def _header(headers: list[tuple[str, str]], wanted: str) -> str | None:
    for name, value in headers:
        if name.lower() == wanted:
            return value
    return None


def _content_length(headers: list[tuple[str, str]]) -> float:
    value = _header(headers, "content-length")
    return math.inf if value is None else int(value)


def _is_wrapped_file(body: Any, file_wrapper: object) -> bool:
    """Is this the server's wrapper round a file on disk, not one that may read from the pool?"""
    if type(body) is not file_wrapper:
        return False
    try:
        file = body.filelike if hasattr(body, "filelike") else body.file  # waitress has `file`
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except (AttributeError, OSError):
        return False
