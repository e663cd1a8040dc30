"""Blocking TCP, TLS and Unix sockets for a `Pool`.

A socket is handed out only if its peer has not closed it and no byte waits on it. The check sends
nothing and never blocks. A socket whose block raised is closed, since a reply may still be coming.
"""

import os
import socket
import time
from datetime import timedelta
from ssl import SSLContext, SSLWantReadError

from shardpool import Manager, Meta, adapters
from shardpool.managers import _endpoints

__all__ = ["TCP", "Unix"]


class _Sockets(Manager[socket.socket]):
    def __init__(
        self, connect_timeout: float | timedelta | None, timeout: float | timedelta | None
    ) -> None:
        self._connect_timeout = adapters.time_limit("connect_timeout", connect_timeout)
        self._timeout = adapters.time_limit("timeout", timeout)

    def retryable(self, error: Exception) -> bool:
        return adapters.retryable(error)

    def recycle(self, conn: socket.socket, meta: Meta) -> None:
        # Read rather than poll: a healthy TLS socket is readable while session tickets wait on it.
        conn.setblocking(False)
        try:
            data = conn.recv(1)
        except (BlockingIOError, SSLWantReadError):
            conn.settimeout(self._timeout)
        else:
            raise _endpoints.not_idle(data)

    def disconnect(self, conn: socket.socket) -> None:
        _endpoints.hang_up(conn)


class TCP(_Sockets):
    """TCP sockets, with `TCP_NODELAY` and `SO_KEEPALIVE` set.

    Args:
        host: A name or an address.
        port: A number, or a string of digits.
        ssl: True for TLS checked against the system's authorities, or a context of your own.
        server_hostname: The name that the certificate must bear, if not `host`.
        connect_timeout: The limit on reaching each of the host's addresses, and on the handshake.
        timeout: The socket's own timeout, set afresh at every checkout.
    """

    def __init__(
        self,
        host: str,
        port: int | str,
        *,
        ssl: SSLContext | bool | None = None,
        server_hostname: str | None = None,
        connect_timeout: float | timedelta | None = adapters.CONNECT_TIMEOUT,
        timeout: float | timedelta | None = None,
    ) -> None:
        super().__init__(connect_timeout, timeout)
        self._endpoint = _endpoints.tcp_endpoint(host, port, ssl, server_hostname)

    def connect(self) -> socket.socket:
        host, port, tls, server_hostname = self._endpoint
        sock = socket.create_connection((host, port), self._connect_timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if tls is not None:
                sock = tls.wrap_socket(sock, server_hostname=server_hostname)
            sock.settimeout(self._timeout)
        except BaseException:
            sock.close()
            raise
        return sock


class Unix(_Sockets):
    """Unix stream sockets.

    Args:
        path: The socket's file name.
        connect_timeout: How long to wait for room in the listener's backlog.
        timeout: The socket's own timeout, set afresh at every checkout.
    """

    def __init__(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        connect_timeout: float | timedelta | None = adapters.CONNECT_TIMEOUT,
        timeout: float | timedelta | None = None,
    ) -> None:
        super().__init__(connect_timeout, timeout)
        self._path = _endpoints.unix_path(path)

    def connect(self) -> socket.socket:
        began, allowed = time.monotonic(), self._connect_timeout
        while (sock := _endpoints.try_unix(self._path)) is None:
            if allowed is not None and time.monotonic() - began >= allowed:
                raise TimeoutError(f"the backlog of {self._path} stayed full for {allowed:g} s")
            time.sleep(_endpoints.BACKLOG_PAUSE)
        sock.settimeout(self._timeout)
        return sock
