"""Whether anyone still waits for a response. Only the request's loop uses it.

ASGI has one sign for a client that has hung up and for one that another middleware has answered:
`receive` gives a disconnect. An ordinary endpoint never asks, so we read ahead of it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

_MOST_UNREAD = 16
"""Pieces of a body that wait here for the application. The server holds back the rest."""


class Client:
    """Stands in for the server's `receive`."""

    def __init__(self, receive: Receive) -> None:
        self._server_receive = receive
        self._unread: deque[Message | Exception] = deque()
        self._reading = asyncio.Lock()
        self._room = asyncio.Event()
        self._body_ended = self._gone = self._answered = False
        self._on_leaving: Callable[[], None] | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        if not (self._unread or self._gone):
            async with self._reading:
                if not (self._unread or self._gone):
                    await self._read()
        self._room.set()
        message = self._unread.popleft() if self._unread else {"type": "http.disconnect"}
        if isinstance(message, Exception):
            raise message
        return message

    def watch(self, on_leaving: Callable[[], None]) -> None:
        """Call back as soon as the client has left without its answer."""
        if self._answered or self._on_leaving is not None:
            return
        self._on_leaving = on_leaving
        if self._gone:
            on_leaving()
        else:
            self._watcher = asyncio.create_task(self._read_ahead())

    def read_on(self) -> None:
        """Look past a body that the application has left unread."""
        self._room.set()

    def stop_watching(self) -> None:
        """The answer is settled, so a disconnect no longer means anything."""
        self._answered, self._on_leaving = True, None
        if self._watcher is not None:
            self._watcher.cancel()

    def cut_off(self) -> None:
        """The server may no longer be asked."""
        self._gone = True
        self.stop_watching()

    async def _read_ahead(self) -> None:
        last = False
        while not (last or self._gone):
            if len(self._unread) >= _MOST_UNREAD and not self._body_ended:
                self._room.clear()
                await self._room.wait()
            async with self._reading:
                last = self._body_ended  # Only a disconnect may follow the body.
                await self._read()

    async def _read(self) -> None:
        try:
            message = await self._server_receive()
        except Exception as error:  # Such as a limit on the body's size: it is the application's.
            self._body_ended = True
            self._unread.append(error)
            return
        if message["type"] != "http.disconnect":
            self._body_ended = not message.get("more_body")
            self._unread.append(message)
            return
        self._gone = True
        if self._on_leaving is not None:
            self._on_leaving()
