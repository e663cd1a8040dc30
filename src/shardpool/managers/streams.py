"""asyncio TCP, TLS and Unix streams for an `AsyncPool`. A connection is `(reader, writer)`.

A stream is handed out only if its peer has not closed it and no byte waits on it. The check sends
nothing. If its block raised, or a read or write on it was cancelled or is still waiting, the stream
is closed. Plain streams move between loops; TLS streams never do.
"""

import asyncio
import os
import socket
from contextlib import suppress
from datetime import timedelta
from ssl import SSLContext

from shardpool import AsyncManager, Meta, adapters
from shardpool.managers.sockets import _endpoints
from shardpool.managers.sockets._endpoints import Exchanges

__all__ = ["TCP", "Unix"]

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_BUFFER_LIMIT = 2**16  # asyncio's own default
_CLOSE_TIMEOUT = 1.0
_TURNS_TO_SETTLE = 8


class _Streams(_endpoints.SocketHooks, AsyncManager[_Stream]):
    def __init__(self, connect_timeout: float | timedelta | None, limit: int) -> None:
        self._connect_timeout = adapters.time_limit("connect_timeout", connect_timeout)
        self._limit = adapters.count("limit", limit, least=1)

    async def recycle(self, conn: _Stream, meta: Meta) -> None:
        # The kernel may hold what the loop has yet to see. Only the loop can tell a TLS session
        # ticket from data, so it gets a turn to read, and then we look again.
        conn = _own(conn)
        for _ in range(_TURNS_TO_SETTLE):
            _require_idle(conn)
            if not adapters.watch(conn[1].get_extra_info("socket").fileno())(0):
                return
            await asyncio.sleep(0)
        raise ConnectionError("an idle connection stays readable")

    def renew(self, conn: _Stream) -> _Stream:
        if type(conn) is not tuple or len(conn) != 2:  # An override of `connect` made it.
            return conn
        guard = Exchanges.of(conn[1])
        guard.end_lease()
        return _lend(guard, _own(conn))

    async def reset(self, conn: _Stream) -> None:
        if isinstance(conn, tuple) and Exchanges.of(conn[1]).unfinished:
            raise adapters.Spent

    def socket_of(self, conn: _Stream) -> int | None:
        return adapters.socket_of(_own(conn)[1].get_extra_info("socket"))

    def detach(self, conn: _Stream) -> socket.socket:
        _require_idle(conn := _own(conn))
        _, writer = conn
        if writer.transport.get_write_buffer_size():
            raise ConnectionError("unsent bytes on an idle connection")
        parked: socket.socket = writer.get_extra_info("socket").dup()
        writer.transport.abort()
        return parked

    async def attach(self, parked: socket.socket) -> _Stream:
        try:
            stream = await self._wrap(parked)
            return _lend(Exchanges(stream[1]), stream)
        except BaseException:
            _endpoints.hang_up(parked)
            raise

    async def _wrap(self, sock: socket.socket) -> _Stream:
        return await asyncio.open_connection(sock=sock, limit=self._limit)

    async def disconnect(self, conn: _Stream) -> None:
        _, writer = _own(conn)
        if not writer.is_closing():
            # After a move, the last loop may still hold its descriptor, and then close() alone
            # would free a place in the pool while the peer goes on seeing the connection.
            if writer.can_write_eof():
                with suppress(OSError):
                    writer.write_eof()
            writer.close()
        # A polite close waits for the peer to take unsent bytes, and to answer a TLS goodbye.
        try:
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                with suppress(OSError):  # How the connection ended no longer matters.
                    await writer.wait_closed()
        except TimeoutError:
            writer.transport.abort()
            await asyncio.sleep(0)  # The descriptor closes on the loop's next turn.
        except asyncio.CancelledError:
            writer.transport.abort()
            raise


def _lend(guard: Exchanges, stream: _Stream) -> _Stream:
    return guard.proxy(stream[0]), guard.proxy(stream[1])


def _own(conn: _Stream) -> _Stream:
    """asyncio's own objects."""
    reader, writer = conn
    return Exchanges.target_of(reader), Exchanges.target_of(writer)


def _require_idle(conn: _Stream) -> None:
    """Raise unless a read would have to wait, as far as the loop knows."""
    reader, writer = conn
    if writer.is_closing():
        raise ConnectionError("the stream is closed")
    # A reader has no peek, so take one step of a read. That also raises any error of the stream.
    read = reader.read(1)
    try:
        read.send(None)
    except StopIteration as finished:
        raise _endpoints.not_idle(finished.value) from None
    finally:
        read.close()


class TCP(_Streams):
    """TCP streams, with `TCP_NODELAY` and `SO_KEEPALIVE` set.

    Args:
        host: A name or an address.
        port: A number, or a string of digits.
        ssl: True for TLS checked against the system's authorities, or a context of your own.
        server_hostname: The name that the certificate must bear, if not `host`.
        connect_timeout: The limit on the whole dial, handshake included.
        limit: The reader's buffer limit, which bounds the length of a line.
    """

    def __init__(
        self,
        host: str,
        port: int | str,
        *,
        ssl: SSLContext | bool | None = None,
        server_hostname: str | None = None,
        connect_timeout: float | timedelta | None = adapters.CONNECT_TIMEOUT,
        limit: int = _BUFFER_LIMIT,
    ) -> None:
        super().__init__(connect_timeout, limit)
        self._endpoint = _endpoints.tcp_endpoint(host, port, ssl, server_hostname)
        if ssl:
            self.immovable_reason = "a TLS stream's session belongs to the loop that opened it"

    async def connect(self) -> _Stream:
        host, port, tls, server_hostname = self._endpoint
        async with asyncio.timeout(self._connect_timeout):
            reader, writer = await asyncio.open_connection(
                host, port, ssl=tls, server_hostname=server_hostname, limit=self._limit
            )
        if not writer.is_closing():
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return _lend(Exchanges(writer), (reader, writer))


class Unix(_Streams):
    """Unix streams.

    Args:
        path: The socket's file name.
        connect_timeout: How long to wait for room in the listener's backlog.
        limit: The reader's buffer limit, which bounds the length of a line.
    """

    def __init__(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        connect_timeout: float | timedelta | None = adapters.CONNECT_TIMEOUT,
        limit: int = _BUFFER_LIMIT,
    ) -> None:
        super().__init__(connect_timeout, limit)
        self._path = _endpoints.unix_path(path)

    async def connect(self) -> _Stream:
        dial = _endpoints.dial_unix(self._path, self._connect_timeout, asyncio.sleep)
        return await self.attach(await adapters.await_steps(dial))

    async def _wrap(self, sock: socket.socket) -> _Stream:
        return await asyncio.open_unix_connection(sock=sock, limit=self._limit)
