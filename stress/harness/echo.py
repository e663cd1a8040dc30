"""A loopback echo server that can restart or go silent, and its clients.

A request is a line that starts with the sender's process id. The clients connect through the
package's own socket and stream managers.
"""

import asyncio
import itertools
import os
import selectors
import socket
import threading
import time
from contextlib import suppress

from shardpool.managers import sockets, streams

from .modes import Async, result


class _Peer:
    def __init__(self):
        self.pid = None  # of its first request
        self.unanswered = b""


class Server:
    """Fails the run if a socket serves two processes, carries a request while it owes a reply,
    or is one more than `limit` from its process.
    """

    def __init__(self, run, limit):
        self._run, self._limit = run, limit
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._stopping = False  # written by the workload's thread, like the next two
        self.silent = False
        self.up_since = 0.0  # infinite during a restart
        self._lock = threading.Lock()  # guards `_peers`
        self._peers = {}

    def __enter__(self):
        self._thread = self._run.spawn(self._serve)
        return self

    def __exit__(self, *error):
        try:
            self._run.settle(lambda: self._peers and "sockets are still open after close()")
        finally:
            self._stopping = True
            self._thread.join()
            self._drop_all()
            self._listener.close()

    def restart(self, downtime):
        """Drop every connection, and each new one for a while. The port stays ours."""
        self.up_since = float("inf")
        self._drop_all()
        time.sleep(downtime)
        with self._lock:
            self.up_since = time.monotonic()

    def _serve(self):
        while not self._stopping:
            with self._lock:
                watched = selectors.PollSelector()  # unlike epoll, a fork cannot share it
                for sock in (self._listener, *self._peers):
                    watched.register(sock, selectors.EVENT_READ)
            watched.select(0.01)
            with self._lock:
                self._accept()
                self._exchange()

    def _accept(self):
        with suppress(BlockingIOError):
            while True:
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                self._peers[sock] = _Peer()
                if self.up_since == float("inf"):
                    self._drop(sock)

    def _exchange(self):
        greeted = {pid for sock in list(self._peers) if (pid := self._read(sock))}
        for pid in greeted:
            self._count(pid)
        for sock, peer in self._peers.items():
            if peer.unanswered and not self.silent:
                with suppress(OSError):
                    sock.send(peer.unanswered)
                peer.unanswered = b""

    def _read(self, sock):
        """Take in all that `sock` has sent. Gives its process id if this is its first request."""
        peer, newcomer = self._peers[sock], None
        try:
            while request := sock.recv(4096):
                pid = request.split()[0]
                if peer.pid is None:
                    peer.pid = newcomer = pid
                if pid != peer.pid:
                    self._run.fail("the server saw two processes on one socket")
                peer.unanswered += request
                if peer.unanswered.count(b"\n") > 1:
                    self._run.fail("the server got a request on a socket that was owed a reply")
        except BlockingIOError:
            return newcomer
        except ConnectionError:
            pass
        self._drop(sock)
        return None

    def _count(self, pid):
        suspects = [sock for sock, peer in self._peers.items() if peer.pid == pid]
        if len(suspects) > self._limit:
            time.sleep(0.02)  # a close that came first may not have been delivered yet
            for sock in suspects:
                self._read(sock)
            if (count := len(self._peers.keys() & suspects)) > self._limit:
                self._run.fail(f"the server saw {count} sockets, with max_total={self._limit}")

    def _drop_all(self):
        with self._lock:
            for sock in list(self._peers):
                self._drop(sock)

    def _drop(self, sock):
        del self._peers[sock]
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        sock.close()


class _Client:
    """A dial ends with a greeting, and if `pings`, so does a check. So silence hangs both."""

    def __init__(self, run, port, pings):
        self._run, self._pings = run, pings
        self._manager = self.manager_type("127.0.0.1", port)
        self._tags = itertools.count()  # `next` is atomic

    async def exchange(self, conn, timeout):
        request = b"%d %d\n" % (os.getpid(), next(self._tags))
        reply = await self._ask(conn, request, timeout)
        if not reply:
            raise ConnectionError("the server hung up")
        if reply != request:
            self._run.fail(f"sent {request}, and read someone else's reply: {reply}")

    async def connect(self):
        conn = await result(self._manager.connect())
        try:
            await self.exchange(conn, None)
        except BaseException:
            await self.disconnect(conn)
            raise
        return conn

    async def recycle(self, conn, meta):
        await result(self._manager.recycle(conn, meta))
        if self._pings:
            await self.exchange(conn, max(meta.time_left, 0.001))

    async def detach(self, conn):
        return self._manager.detach(conn)

    async def attach(self, parked):
        return await result(self._manager.attach(parked))

    async def disconnect(self, conn):
        if conn is not None:
            await result(self._manager.disconnect(conn))


class _Socket(_Client):
    manager_type = sockets.TCP

    async def _ask(self, sock, request, timeout):
        sock.settimeout(timeout)
        sock.sendall(request)
        return sock.recv(4096)


class _Stream(_Client):
    manager_type = streams.TCP

    async def _ask(self, stream, request, timeout):
        reader, writer = stream
        writer.write(request)
        async with asyncio.timeout(timeout):
            return await reader.readline()


def client_of(server, run, mode, *, pings=False):
    return (_Stream if mode is Async else _Socket)(run, server.port, pings)
