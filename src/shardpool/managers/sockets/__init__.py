"""Blocking TCP, TLS and Unix sockets for a `Pool`.

A socket is handed out only if its peer has not closed it and no byte waits on it. The check sends
nothing and never blocks. If its block raised, or a read or write on it was given up, a reply may
still be coming, so the socket is closed.
"""

import os
import socket
import time
from functools import partial
from ssl import SSLContext, SSLSocket, SSLWantReadError, SSLWantWriteError
from typing import Any

from shardpool import Manager, Meta, adapters
from shardpool.adapters import Duration, run_steps
from shardpool.managers.sockets import _endpoints

__all__ = ["TCP", "Unix"]

_READS = {"recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into", "read"}
_WRITES = {"send", "sendall", "sendmsg", "sendto", "sendfile", "write"}
_UNGUARDED = socket.socket, SSLSocket  # as when an override of `connect` has begun TLS


class _Guard(_endpoints.Exchanges):
    def __init__(self, conn: Any) -> None:
        super().__init__(conn)
        # Reading, writing or both: which would have blocked, and has not succeeded since. A reading
        # and a writing thread may each change it, under the set's own lock.
        self._waits: set[bool] = set()

    @property
    def unfinished(self) -> bool:
        return super().unfinished or bool(self._waits)

    def call(self, proxy: Any, target: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "makefile":  # The file then reads and writes through the proxy.
            return socket.socket.makefile(_ForFile(proxy, target), *args, **kwargs)  # type: ignore[call-overload]
        if not ((reads := name in _READS) or name in _WRITES):
            return getattr(target, name)(*args, **kwargs)
        try:
            result = getattr(target, name)(*args, **kwargs)
        except (BlockingIOError, SSLWantReadError, SSLWantWriteError):
            if target.gettimeout() is None:  # The kernel's own timeout has passed.
                self.interrupted()
            self._waits.add(reads)
            raise
        except BaseException as error:
            self.interrupted()
            adapters.recover_from_tls(error)
            raise
        self._waits.discard(reads)
        return result


class _ForFile:
    """What a file needs of its socket. It counts itself on the real one, even after the lease."""

    def __init__(self, proxy: Any, sock: Any) -> None:
        self.recv_into, self.send, self.fileno = proxy.recv_into, proxy.send, proxy.fileno
        self._decref_socketios, self._io_refs = sock._decref_socketios, 0
        sock._io_refs += 1


class _Sockets(_endpoints.SocketHooks, Manager[socket.socket]):
    def __init__(self, connect_timeout: Duration | None, timeout: Duration | None) -> None:
        self._connect_timeout = adapters.time_limit("connect_timeout", connect_timeout)
        self._timeout = adapters.time_limit("timeout", timeout)

    def recycle(self, conn: socket.socket, meta: Meta) -> None:
        # Read rather than poll: a healthy TLS socket is readable while session tickets wait on it.
        sock = _Guard.of(conn).conn
        sock.setblocking(False)
        try:
            data = sock.recv(1)
        except (BlockingIOError, SSLWantReadError):
            sock.settimeout(self._timeout)
        else:
            raise _endpoints.not_idle(data)

    def renew(self, conn: socket.socket) -> socket.socket:
        fresh: socket.socket = _Guard.renew(_lend(conn) if type(conn) in _UNGUARDED else conn)
        return fresh

    def reset(self, conn: socket.socket) -> None:
        if _Guard.of(conn).unfinished:
            raise adapters.Spent

    def disconnect(self, conn: socket.socket) -> None:
        guard = _Guard.of(conn)
        # Its number must not be reused under a thread.
        guard.wait(partial(_endpoints.shut_down, guard.conn))
        _endpoints.hang_up(guard.conn)


def _lend(sock: socket.socket) -> socket.socket:
    proxy: socket.socket = _Guard(sock).proxy(sock)
    return proxy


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
        connect_timeout: Duration | None = adapters.CONNECT_TIMEOUT,
        timeout: Duration | None = None,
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
        return _lend(sock)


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
        connect_timeout: Duration | None = adapters.CONNECT_TIMEOUT,
        timeout: Duration | None = None,
    ) -> None:
        super().__init__(connect_timeout, timeout)
        self._path = _endpoints.unix_path(path)

    def connect(self) -> socket.socket:
        sock = run_steps(_endpoints.dial_unix(self._path, self._connect_timeout, time.sleep))
        sock.settimeout(self._timeout)
        return _lend(sock)
