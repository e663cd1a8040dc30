"""A WSGI response on its way to the server. One thread at a time uses it, so nothing is locked."""

import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from shardpool import PoolError
from shardpool.integrations._http import Policy, RequestFailed, RequestLoan

from ._pieces import Pieces

_SERVER_ERROR = "500 Internal Server Error"


class _Enough(BaseException):
    """Stops an application that goes on calling `write()`, as `close()` stops a generator."""


class WSGIResponse:
    """Stands between application and server, and decides when and how the loan ends."""

    def __init__(
        self, loan: RequestLoan, start_response: StartResponse, head: bool, policy: Policy
    ) -> None:
        self._loan = loan
        self._server_start = start_response
        self._head = head
        self._commit_below = policy.commit_below
        self._retry_after = policy.retry_after
        self._status = ""
        self._headers: list[tuple[str, str]] = []
        self._failed = False  # The request is to be rolled back.
        self._shows_success = False  # The client will take the status to mean a commit.
        self._pieces = Pieces(200, None, head=False)
        self._body: Iterable[bytes] = ()  # The application's, while it is ours to close.
        self._sent_bytes = False  # The server has had a piece that was not empty.
        self.started = False  # The server has a status.

    def start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.started:
            self._failed = True  # Even if the application swallows what is raised here.
            if not exc_info:
                raise RuntimeError("start_response was called twice")
            if self._sent_bytes:
                raise exc_info[1]
            # Only the server knows whether an empty piece made it send the headers.
            self._server_write = self._server_start(status, headers, exc_info)
        code = int(status[:3])
        self._status, self._headers = status, headers
        self._failed = code >= self._commit_below or exc_info is not None
        # A redirect that comes with an error leads to an error page.
        self._shows_success = code < min(self._commit_below, 400 if exc_info is None else 300)
        self._pieces = Pieces(code, _header(headers, "content-length"), head=self._head)
        return self._write

    def deliver(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterable[bytes]:
        """Call `app`, and return what the server should iterate, having given it the status."""
        with suppress(_Enough):
            self._body = app(environ, self.start_response)
        body = self._body
        if isinstance(body, list | tuple):
            pieces = list(self._pieces.last if self._pieces.holding else body)
            self._start()
            self._end(None)
            return pieces
        if not self._pieces.holding and _is_file_on_disk(body, environ.get("wsgi.file_wrapper")):
            # It needs no connection, and the server must get its own wrapper to use sendfile.
            self._start()
            self._settle()
            return body
        # Run up to the first piece here: until then, the answer can still become a 503 or a 500.
        stream = self._stream()
        return _Body(chain(list(islice(stream, 1)), stream), self)

    def close(self) -> None:
        """The server wants no more. Short of the end, that means that the client has gone."""
        self._end(None if self._pieces.complete else RequestFailed("the response was cut short"))

    def fail(self, error: BaseException) -> None:
        """Roll back, and take back a status that may be unsent: uWSGI would send it regardless."""
        try:
            self._end(error)
        finally:
            if self.started and not self._sent_bytes:
                exc_info: Any = type(error), error, error.__traceback__
                with suppress(Exception):  # The server raises if it is too late.
                    self._server_start(_SERVER_ERROR, [("Content-Length", "0")], exc_info)

    def _end(self, error: BaseException | None) -> None:
        """Close the body, which may still use the connection, and then end the loan. Idempotent."""
        body, self._body = self._body, ()
        try:
            if close := getattr(body, "close", None):
                close()
        except BaseException as failure:
            self._loan.end(failure)
            raise
        if error is None:
            self._settle()
        else:
            self._loan.end(error)

    def _settle(self) -> None:
        """End the loan as the status says. Raises rather than let a false success through."""
        try:
            if self._shows_success and self._loan.lease is not None:
                if self._failed:
                    raise PoolError(
                        "not committed: the application reported an error to start_response, "
                        f"and yet the status is {self._status}"
                    )
                self._loan.require_commit()
        except BaseException as error:
            self._loan.end(error)
            raise
        # A framework may have swallowed an error mid-command, so a plain release would not do.
        self._loan.end(RequestFailed(self._status) if self._failed else None)

    def _stream(self) -> Iterator[bytes]:
        with suppress(_Enough):
            for piece in self._body:
                if not (piece or self._status):
                    continue
                was_holding = self._pieces.holding
                if self._admit(piece):
                    yield piece
                elif self._pieces.enough:
                    break
                elif was_holding and self._sent_bytes:
                    yield b""  # The server gets its turn, and the response stays incomplete.
        self._start()
        if self._loan.lease is not None or self._pieces.enough:
            self._end(None)
        self._pieces.complete = True
        yield from self._pieces.last

    def _write(self, piece: bytes) -> None:
        if self._admit(piece, written=True):
            self._server_write(piece)
        elif self._pieces.enough:
            raise _Enough

    def _admit(self, piece: bytes, *, written: bool = False) -> bool:
        if not self._pieces.admit(piece, leased=self._loan.lease is not None, written=written):
            return False
        self._start()
        if piece:
            self._sent_bytes = True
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

    def __init__(self, pieces: Iterator[bytes], response: WSGIResponse) -> None:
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
            self._response.fail(error)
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


def _is_file_on_disk(body: Any, file_wrapper: object) -> bool:
    """Is this a file on disk, not one that may read from the pool? uWSGI leaves it unwrapped."""
    try:
        if type(body) is file_wrapper:
            file = body.filelike if hasattr(body, "filelike") else body.file  # waitress has `file`
        elif type(body) in (io.BufferedReader, io.FileIO):
            file = body
        else:
            return False
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except (AttributeError, OSError):
        return False
