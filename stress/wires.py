"""Real connections to `server`, through the package's own socket and stream managers."""

import asyncio
import itertools
import os

from shardpool.managers import sockets, streams

from .sides import Async, result


class _Wire:
    """A dial ends with a greeting, and if `pings`, so does a check. So silence hangs both."""

    def __init__(self, trial, port, pings):
        self._trial, self._pings = trial, pings
        self._manager = self.manager_type("127.0.0.1", port)
        self._tags = itertools.count()  # `next` is atomic

    async def exchange(self, conn, timeout):
        request = b"%d %d\n" % (os.getpid(), next(self._tags))
        reply = await self._ask(conn, request, timeout)
        if not reply:
            raise ConnectionError("the server hung up")
        if reply != request:
            self._trial.fail(f"sent {request}, and read someone else's reply: {reply}")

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


class _Socket(_Wire):
    manager_type = sockets.TCP

    async def _ask(self, sock, request, timeout):
        sock.settimeout(timeout)
        sock.sendall(request)
        return sock.recv(4096)


class _Stream(_Wire):
    manager_type = streams.TCP

    async def _ask(self, stream, request, timeout):
        reader, writer = stream
        writer.write(request)
        async with asyncio.timeout(timeout):
            return await reader.readline()


def wire_to(server, trial, side, *, pings=False):
    return (_Stream if side is Async else _Socket)(trial, server.port, pings)
