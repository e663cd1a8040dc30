"""An ASGI response on its way to the server. Only its loop uses it, so nothing is locked."""

import logging
import sys
import traceback
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from shardpool.integrations._http import UNAVAILABLE, Policy, RequestFailed, body_length

from ._client import Client, Message
from ._loan import Abandoned, AwaitedLoan

Scope = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

_START, _BODY = "http.response.start", "http.response.body"
_PIECES = (_BODY, "http.response.pathsend", "http.response.zerocopysend")
_TIMEOUTS = (408, 503, 504)  # What a timeout answers, while the work may go on behind it.
_CLIENT_CLOSED = 499

_log = logging.getLogger("shardpool.asgi")


class ASGIResponse:
    """Stands between application and server, and decides when the loan is committed."""

    def __init__(
        self, loan: AwaitedLoan, client: Client, send: Send, head: bool, policy: Policy
    ) -> None:
        self._loan = loan
        self._client, self._server_send = client, send
        self._head = head
        self._policy = policy
        self._status = 0
        self._left: float = 0  # The bytes that the client still expects.
        self._held: list[Message] = []  # The server has yet to get these.
        self._postponed = False  # The last piece is held until the application returns.
        self._settled = False  # The response may now be completed.
        self._failure: Exception | None = None  # Of the commit, or that the request was cancelled.
        self.started = False  # The server has a status.
        self.refused = False  # That is our 503, and the application's response is dropped.

    async def send(self, message: Message) -> None:
        if self._failure is not None:
            raise self._failure
        if self.refused:
            return
        if message["type"] == _START and not self._status:
            await self._begin(message)
        elif message["type"] in _PIECES and self._status and not self._settled:
            await self._pass_on(message)
        else:
            await self._server_send(message)

    async def refuse(self, refusal: BaseException) -> None:
        """Answer 503 in the application's place."""
        _log.warning("Answering 503: %s", refusal)
        headers = [_encoded(header) for header in self._policy.unavailable_headers]
        self.started = self.refused = True
        await self._server_send({"type": _START, "status": 503, "headers": headers})
        await self._server_send({"type": _BODY, "body": b"" if self._head else UNAVAILABLE})

    async def answer_nobody(self) -> None:
        """Outer middleware needs a response to finish, even one that no client will get."""
        if not self.started:
            with suppress(Exception):  # A server may refuse it.
                await self._server_send({"type": _START, "status": _CLIENT_CLOSED, "headers": []})
                await self._server_send({"type": _BODY, "body": b""})

    def cut_off(self) -> None:
        """The server has stopped listening: send it no more, and commit no more."""
        self._failure, self.started = Abandoned(), True
        self._held.clear()
        self._client.cut_off()
        self._loan.abandon()

    async def finish(self) -> None:
        """The application has returned. Commit what it did after its response, if that was good."""
        if self._failure is not None:
            raise self._failure
        if self._postponed:
            await self._settle()
            await self._flush()
        if self._settled and self._succeeds():
            self._require_commit()
            await self._loan.end(None)
        else:
            # A framework may have swallowed an error mid-command, so a plain release would not do.
            await self._loan.end(RequestFailed(self._status))

    async def _begin(self, start: Message) -> None:
        """Keep the status back until the body begins, as it may yet become a 503 or a 500."""
        start = {**start, "headers": list(start.get("headers", ()))}
        headers = {bytes(name).lower(): value for name, value in start["headers"]}
        self._status = start["status"]
        if (refusal := self._loan.refusal) is not None:
            if self._status == 500:  # The framework took it for a bug.
                return await self.refuse(refusal)
            if self._status == 503 and b"retry-after" not in headers:
                start["headers"].append(_encoded(self._policy.retry_after))
        if self._status in _TIMEOUTS:
            self._loan.abandon()
        self._left = 0 if self._head else body_length(self._status, headers.get(b"content-length"))
        self._held.append(start)
        if self._left and headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            await self._flush()  # Its first event may be a long time in coming.
        return None

    async def _pass_on(self, piece: Message) -> None:
        last = not piece.get("more_body")
        size = piece.get("count") or len(piece.get("body", b""))
        self._left -= size
        if size or last or self._left > 0:
            self._held.append(piece)
        if last and self._left > 0 and self._loan.lease is not None and self._succeeds():
            self._postponed = _is_relayed()
            if self._postponed:
                return None
        if last or self._left < 0:  # Bytes that nobody will get may go on for ever.
            await self._settle()
        elif self._left == 0 and (self._loan.lease is not None or not size):
            return None  # The client would have it all, and the application has not finished.
        return await self._flush()

    def _succeeds(self) -> bool:
        return self._status < self._policy.commit_below and self._status not in _TIMEOUTS

    async def _settle(self) -> None:
        if self._succeeds():
            try:
                self._require_commit()
                await self._loan.commit()
            except Exception as error:
                self._failure = error
                raise
        self._client.stop_watching()
        self._settled = True

    def _require_commit(self) -> None:
        if self._status < 400:
            self._loan.require_commit()

    async def _flush(self) -> None:
        self.started = True
        while self._held:
            await self._server_send(self._held.pop(0))


def _is_relayed() -> bool:
    """Whether the caller sends through Starlette's `BaseHTTPMiddleware`.

    That ends the body of a stream that has failed as if it were whole, and raises only afterwards.
    """
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_qualname == "BaseHTTPMiddleware.__call__" for frame, _ in frames)


def _encoded(header: tuple[str, str]) -> tuple[bytes, bytes]:
    return header[0].lower().encode(), header[1].encode()
