"""What the socket and stream managers share: where to dial, and when to reject a connection.

The rule for an idle connection is that it must have nothing to say. Bytes on it answer some earlier
borrower, or announce that the server is leaving.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ssl import SSLContext, create_default_context
from typing import Any

from shardpool.adapters import Guard, Outdated, RetriesOutages, Spent, Steps, count, from_text

_BACKLOG_PAUSE = 0.005


class Exchanges(Guard):
    """Knows whether a read or write was given up, so that a reply may come for nobody."""

    _interrupted = False  # Any of the borrower's threads may set it.

    def interrupted(self) -> None:
        self._interrupted = True

    @property
    def unfinished(self) -> bool:
        return self._interrupted or self.overrun


class SocketHooks(RetriesOutages):
    """Goes before `Manager` or `AsyncManager` among the bases."""

    def outdated(self, conn: Any, error: Exception) -> Outdated:
        """Has an unfinished one closed with no warning, as the borrower knows what went wrong."""
        return "connection" if isinstance(error, Spent) else None


def tcp_endpoint(
    host: str, port: int | str, ssl: SSLContext | bool | None, server_hostname: str | None
) -> tuple[str, int, SSLContext | None, str | None]:
    """Check the arguments, and give them in the forms that a dial takes."""
    host, port = _host(host), count("port", from_text("port", port), least=1, most=65535)
    if ssl is None or ssl is False:
        if server_hostname is not None:
            raise ValueError("server_hostname is only for TLS: pass ssl=True as well")
        return host, port, None, None
    tls = create_default_context() if ssl is True else ssl
    if not isinstance(tls, SSLContext):
        raise TypeError(f"ssl must be a bool or an ssl.SSLContext, not {type(ssl).__name__}")
    return host, port, tls, server_hostname or host


def _host(host: str) -> str:
    if not isinstance(host, str):
        raise TypeError(f"host must be a string, not {type(host).__name__}")
    host = host.strip().removeprefix("[").removesuffix("]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        if not host or any(mark in host for mark in ":/@ "):
            raise ValueError(
                "host must be a bare name or address, with no scheme, user, port or path"
            ) from None
    return host


def unix_path(path: str | bytes | os.PathLike[str]) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "://" in name:
        raise ValueError("path must be the socket's file name, with no scheme")
    return os.path.expanduser(name)


def dial_unix(path: str, limit: float | None, sleep: Callable[[float], object]) -> Steps[Any]:
    """Connect, and try again for up to `limit` seconds while the listener's backlog is full.

    No event announces room in it. Left to themselves, a socket with a timeout fails at once, and
    asyncio returns an unconnected stream.
    """
    began = time.monotonic()
    while True:
        with ExitStack() as unless_connected, suppress(BlockingIOError):
            sock = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
            sock.setblocking(False)
            sock.connect(path)
            unless_connected.pop_all()
            return sock
        if limit is not None and time.monotonic() - began >= limit:
            raise TimeoutError(f"the backlog of {path} stayed full for {limit:g} s")
        yield sleep(_BACKLOG_PAUSE)


def hang_up(sock: socket.socket) -> None:
    """Close, and tell the peer so even if a `makefile()`, a duplicate or a fork has the socket."""
    with sock:
        shut_down(sock)


def shut_down(sock: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # TLS's would drop the state that is in use.


def not_idle(data: bytes) -> ConnectionError:
    """The error for an idle connection on which a read returned `data`."""
    return ConnectionError("unread bytes on an idle connection" if data else "closed by the peer")
