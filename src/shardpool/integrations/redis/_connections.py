"""How the Redis pools open, check and close connections.

They are typed `Any` here: `connection_class` can be any class, and redis-py's own are untyped.
"""

import asyncio
import socket
import time
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from redis._parsers.socket import SocketBuffer
from redis.asyncio import SSLConnection

from shardpool import AsyncManager, FastPath, Manager, Meta, adapters
from shardpool.adapters import PerProcess, Spent, Steps, await_steps, run_steps

from ._metrics import IDLE, USED, Tally, record_dial
from ._session import Session

_UNENCRYPTED = redis.Connection, redis.UnixDomainSocketConnection
_UNFIT = "the connection is closed, or has an unread reply"
_SILENT = "the server did not answer a ping in time"


class BaseConnections(adapters.SessionRules):
    """Gets each connection from its owner's `make_connection()`, and knows which are open."""

    def __init__(self, owner: Any, ping_after: float, clean_session: bool | None) -> None:
        super().__init__(None, None, None, clean_session, awaited=False)
        self._ping_after = ping_after
        self._owner = weakref.ref(owner)  # so that dropping the owner closes its connections
        self._class, self.connection_kwargs = owner.connection_class, owner.connection_kwargs
        # An entry is added by the dial, and removed by whoever closes the connection, gives it
        # away or collects it. The dict's own lock guards those single steps. The keys are weak,
        # as the pool lets go of a closed loop's connections without a call to `disconnect`.
        self._open = PerProcess(dict[weakref.ref[Any], Tally])

    def all(self) -> set[Any]:
        return {conn for key in self._open().copy() if (conn := key()) is not None}

    def take_back(self, conn: Any) -> bool:
        """Say whether a returned connection can be kept, and if so refuse further commands."""
        session = conn._shardpool
        # One that has reconnected by itself has another socket than the pool is watching.
        has_moved = session.sock is not getattr(conn, "_sock", None)
        if has_moved or session.unanswered or not _is_reusable(conn):
            return False
        session.is_idle = True
        if session.tally.state is USED:
            session.tally.count_as(IDLE)
        return True

    def disown(self, conn: Any) -> None:
        self._unlist(weakref.ref(conn))

    def _unlist(self, key: weakref.ref[Any]) -> None:
        if tally := self._open().pop(key, None):
            tally.count_as(None)

    def _make(self) -> Any:
        if (owner := self._owner()) is None:  # Someone kept `.shardpool`, and dropped the rest.
            return self._class(**self.connection_kwargs)
        conn = owner.make_connection()
        unlimited = getattr(conn, "socket_connect_timeout", 0) is None
        if unlimited and "socket_connect_timeout" not in owner.connection_kwargs:
            conn.socket_connect_timeout = adapters.CONNECT_TIMEOUT
        return conn

    def _connect(self: Any, conn: Any) -> Steps[Any]:
        started, tally = time.monotonic(), Tally(self._owner() or self)
        # Listed before it connects, so that a `set_retry` or a new token meanwhile reaches it.
        self._open()[weakref.ref(conn, self._unlist)] = tally
        try:
            yield conn.connect()
            yield self._ping(conn, adapters.CONNECT_TIMEOUT)  # A server that is loading refuses it.
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # Its loop has gone.
                yield self.disconnect(conn)
            raise
        conn._shardpool = Session(conn, tally)
        tally.count_as(IDLE)
        if (owner := self._owner()) is not None:
            record_dial(connection_pool=owner, duration_seconds=time.monotonic() - started)
        return conn

    def _must_clean(self, conn: Any) -> Any:
        return conn._shardpool.changed if self._clean is None else self._clean

    def _start_afresh(self, conn: Any) -> Steps[None]:
        """Raises if `RESET` and a new handshake would not give a session like a new one."""
        session = conn._shardpool
        if session.beyond_reset or not _has_usual_set_up(conn):
            raise Spent
        session.is_idle = False
        try:
            yield conn.send_command("RESET", check_health=False)
            while (yield conn.read_response(disable_decoding=True)) != b"RESET":
                pass  # A subscriber's messages come first.
            if conn.redis_connect_func is not None:
                yield conn.redis_connect_func(conn)
            else:
                yield conn.on_connect_check_health(check_health=False)
        except redis.ResponseError as error:  # Servers before 6.2 and most proxies have no `RESET`.
            raise Spent from error
        session.clear()
        session.is_idle = True


class Connections(BaseConnections, Manager[Any]):
    def connect(self) -> Any:
        return run_steps(self._connect(self._make()))

    def recycle(self, conn: Any, meta: Meta) -> None:
        conn._shardpool.is_idle = False
        if not hasattr(conn, "_sock"):
            conn.connect()  # It may not say whether it is closed, and this is harmless if not.
        if not _is_reusable(conn) or conn.can_read():  # That raises if the server has closed.
            raise redis.ConnectionError(_UNFIT)
        if meta.idle_for >= self._ping_after:
            self._ping(conn, adapters.ping_timeout(meta.time_left))
        conn.re_auth()

    def _ping(self, conn: Any, timeout: float) -> None:
        if isinstance(getattr(conn, "_sock", None), socket.socket):
            conn.send_command("PING", check_health=False)
            if not conn.can_read(timeout=timeout):
                raise TimeoutError(_SILENT)
            with suppress(redis.ResponseError):  # A user who may not ping has had an answer.
                conn.read_response()

    def reset(self, conn: Any) -> None:
        if self._must_clean(conn):
            with adapters.cut_off_if_silent(conn, None):
                run_steps(self._start_afresh(conn))
        if (unread := _unread_bytes(conn)) and unread():
            raise Spent

    def fast_path(self, conn: Any) -> FastPath | None:
        """Where we know every buffer, a poll does the work of `can_read`'s three system calls."""
        if self._clean or _unread_bytes(conn) is None:
            return None
        return FastPath(conn._sock.fileno(), self._ping_after, _is_clean)

    def disconnect(self, conn: Any) -> None:
        self.disown(conn)
        conn.disconnect()


class AsyncConnections(BaseConnections, AsyncManager[Any]):
    immovable_reason = "a redis.asyncio connection works only on the event loop that opened it"

    async def connect(self) -> Any:
        conn = self._make()
        if isinstance(conn, SSLConnection) and "_connect" not in vars(conn):
            vars(conn)["_connect"] = partial(_connect_and_note, weakref.ref(conn))
        return await await_steps(self._connect(conn))

    async def recycle(self, conn: Any, meta: Meta) -> None:
        conn._shardpool.is_idle = False
        if not _is_reusable(conn) or await self._has_input(conn):
            raise redis.ConnectionError(_UNFIT)
        if meta.idle_for >= self._ping_after:
            await self._ping(conn, adapters.ping_timeout(meta.time_left))
            conn._shardpool.unanswered = 0
        await conn.re_auth()

    async def _ping(self, conn: Any, timeout: float) -> None:
        if _transport(conn) is not None:
            await conn.send_command("PING", check_health=False)
            with suppress(redis.ResponseError):
                if await conn.read_response(timeout=timeout) is None:
                    raise TimeoutError(_SILENT)

    async def reset(self, conn: Any) -> None:
        if self._must_clean(conn):
            async with asyncio.timeout(adapters.LONGEST_PING):
                await await_steps(self._start_afresh(conn))

    async def _has_input(self, conn: Any) -> bool:
        """Look in the parser, in the stream, which redis-py 7 does not, and in the socket.

        Input stays in the socket until the loop turns, which it may not have done for long.
        """
        can_read = getattr(conn, "can_read", None) or conn.can_read_destructive
        if await can_read() or getattr(getattr(conn, "_reader", None), "_buffer", None):
            return True
        if (descriptor := self.socket_of(conn)) is None:
            return _transport(conn) is not None  # It has been lost.
        return bool(adapters.watch(descriptor)(0))

    async def disconnect(self, conn: Any) -> None:
        self.disown(conn)
        await self.hang_up(conn)

    async def hang_up(self, conn: Any) -> None:
        """Wait neither for the server, nor for the connection's loop, which may have stopped."""
        transport = _transport(conn) or getattr(conn, "_latest_transport", None)
        shutdown = adapters.shutdown_of(self.socket_of(conn))
        await conn.disconnect(nowait=True)
        shutdown(socket.SHUT_WR)
        if transport is not None:
            transport.abort()  # TLS would wait for the server's goodbye.
            await asyncio.sleep(0)  # The socket closes at the loop's next turn.

    def socket_of(self, conn: Any) -> int | None:
        if (transport := _transport(conn)) is None or transport.is_closing():
            return None
        return adapters.socket_of(transport.get_extra_info("socket"))


def _unread_bytes(conn: Any) -> Any:
    """The method that counts what the parser holds, if nothing else can hold any."""
    buffer = getattr(conn._parser, "_buffer", None) if type(conn) in _UNENCRYPTED else None
    return buffer.unread_bytes if isinstance(buffer, SocketBuffer) else None


def _is_clean(conn: Any) -> bool:
    return not (conn._shardpool.changed or conn._parser._buffer.unread_bytes())


def _has_usual_set_up(conn: Any) -> bool:
    """Whether the handshake is all that is done to a new connection."""
    owners = (getattr(conn, name, None) for name in ("connect", "connect_check_health"))
    is_stock = all(getattr(each, "__module__", "").startswith("redis.") for each in owners)
    return is_stock and not conn._connect_callbacks


async def _connect_and_note(reference: weakref.ref[Any]) -> None:
    """When cancelled, redis-py begins TLS's goodbye and forgets the transport. We must abort it."""
    conn: Any = reference()
    await type(conn)._connect(conn)
    conn._latest_transport = _transport(conn)


def _transport(conn: Any) -> Any:
    writer = getattr(conn, "_writer", None)
    return writer.transport if isinstance(writer, asyncio.StreamWriter) else None


def _is_reusable(conn: Any) -> bool:
    """Say whether it is open, as far as it tells, and still leads where a new one would."""
    sentinel: Any = getattr(conn, "connection_pool", None)
    if getattr(sentinel, "is_master", False) and sentinel.master_address != (conn.host, conn.port):
        return False
    return (
        getattr(conn, "_sock", True) is not None
        and getattr(conn, "is_connected", True)
        and not conn.should_reconnect()
    )
