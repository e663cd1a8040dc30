"""What the socket and stream managers share: where to dial, and when to reject a connection.

The rule for an idle connection is that it must have nothing to say. Bytes on it answer some earlier
borrower, or announce that the server is leaving.
"""

import ipaddress
import os
import socket
from contextlib import suppress
from ssl import SSLContext, create_default_context
from typing import NamedTuple

from shardpool.adapters import Guard, Outdated, count, from_text

BACKLOG_PAUSE = 0.005


class _Unfinished(ConnectionError):
    pass


class Exchanges(Guard):
    """Knows whether a read or write was given up, so that a reply may come for nobody."""

    _interrupted = False  # Any of the borrower's threads may set it.

    def interrupted(self) -> None:
        self._interrupted = True

    @property
    def unfinished(self) -> bool:
        return self._interrupted or self.overrun

    def require_finished(self) -> None:
        if self.unfinished:
            raise _Unfinished("a read or write was left unfinished")


def outdated(error: Exception) -> Outdated:
    """Has such a connection closed with no warning, as the borrower knows what went wrong."""
    return "connection" if isinstance(error, _Unfinished) else None


class TCPEndpoint(NamedTuple):
    host: str
    port: int
    tls: SSLContext | None
    server_hostname: str | None


def tcp_endpoint(
    host: str, port: int | str, ssl: SSLContext | bool | None, server_hostname: str | None
) -> TCPEndpoint:
    host, port = _host(host), count("port", from_text("port", port), least=1, most=65535)
    if ssl is None or ssl is False:
        if server_hostname is not None:
            raise ValueError("server_hostname is only for TLS: pass ssl=True as well")
        return TCPEndpoint(host, port, None, None)
    tls = create_default_context() if ssl is True else ssl
    if not isinstance(tls, SSLContext):
        raise TypeError(f"ssl must be a bool or an ssl.SSLContext, not {type(ssl).__name__}")
    return TCPEndpoint(host, port, tls, server_hostname or host)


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


def try_unix(path: str) -> socket.socket | None:
    """Connect without blocking, or return None if the listener's backlog is full.

    No event announces room in a Unix backlog, so callers try again after `BACKLOG_PAUSE`. Left to
    themselves, a socket with a timeout fails at once, and asyncio returns an unconnected stream.
    """
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        sock.connect(path)
    except BaseException as error:
        sock.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return sock


def hang_up(sock: socket.socket) -> None:
    """Close, and tell the peer so even if a `makefile()`, a duplicate or a fork has the socket."""
    with sock, suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def not_idle(data: bytes) -> ConnectionError:
    """The error for an idle connection on which a read returned `data`."""
    return ConnectionError("unread bytes on an idle connection" if data else "closed by the peer")
