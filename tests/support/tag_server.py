"""Loopback servers that keep their own books, so that a test need not take the pool's word."""

import asyncio
import os
import resource
import select
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager


def tls_contexts():
    """Return a server's context for 127.0.0.1, and a client's that trusts only that server."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The libraries that issue certificates need `cryptography`, which does not build on 3.13t.
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
        " -subj /CN=tests -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    )
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
        server.load_cert_chain(f"{directory}/cert", f"{directory}/key")
        client.load_verify_locations(f"{directory}/cert")
    return server, client


@contextmanager
def silent_port():
    """Give a port on which connections succeed, and then nothing is ever said."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@contextmanager
def low_descriptors_taken():
    """Those below 1500. A finalizer or an ending thread may free one, so callers try again."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        descriptor = 0
        while descriptor < 1500:
            descriptor = os.open(os.devnull, os.O_RDONLY)
            stack.callback(os.close, descriptor)
        yield


class TagServer:
    """Answers the line `TAG` with `TAG`, and `TAG SECONDS` with `TAG` after that long.

    `TAG hold` is answered by `answer_held()`. Listens on `port`, or on the Unix socket `path`.
    The books are written only by the server's thread:

    - `accepted`, `requests`: totals.
    - `open`: connections now.
    - `peak`: the most that were ever open, not counting those that the client had already closed.
    - `overlaps`: requests that came on a connection which still owed a reply.
    """

    def __init__(self, *, tls=None, path=None):
        self.tls, self.path, self.port = tls, path, 0
        self.accepted = self.requests = self.peak = self.overlaps = 0
        self._peers = set()
        self._held = []

    def __enter__(self):
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._listen())
        return self

    def __exit__(self, *exc_info):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def open(self):
        return len(self._peers)

    def restart(self):
        self._run(self._stop())
        self._run(self._listen())

    def send(self, data):
        """Send `data`, unasked, on every connection."""
        self._run(self._each(lambda transport: transport.write(data)))

    def hang_up(self, *, reset=False):
        """End every connection with a FIN, or with an RST."""
        self._run(self._each(_reset if reset else _abort))

    def say_goodbye(self):
        """End every connection politely: under TLS, with a close_notify."""
        self._run(self._each(lambda transport: transport.close()))

    def stop_reading(self):
        self._run(self._each(lambda transport: transport.pause_reading()))

    def answer_held(self):
        async def answer():
            while self._held:
                peer, tag = self._held.pop()
                peer.reply(tag)

        self._run(answer())

    def _run(self, coro):
        return asyncio.run_coroutine_threadsafe(coro, self._loop).result(10)

    async def _listen(self):
        if self.path:
            listener = socket.create_server(os.fspath(self.path), family=socket.AF_UNIX)
        else:
            listener = socket.create_server(("127.0.0.1", self.port))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Peers inherit it.
            self.port = listener.getsockname()[1]
        self._server = await self._loop.create_server(
            lambda: _Peer(self), sock=listener, ssl=self.tls
        )

    async def _stop(self):
        # Let accepts and handshakes under way finish, or their sockets would be left open.
        while under_way := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(under_way)
        self._server.close()
        if self.path:
            os.unlink(self.path)
        await self._each(_abort)

    async def _each(self, action):
        for peer in list(self._peers):
            action(peer.transport)
        for _ in range(3):  # A transport takes a turn or two to close its socket.
            await asyncio.sleep(0)

    def _admit(self, peer):
        self._peers.add(peer)
        self.accepted += 1
        # The kernel knows of a client's close before this loop hears of it.
        poll = select.poll()
        sockets = [p.transport.get_extra_info("socket") for p in self._peers]
        descriptors = [sock.fileno() for sock in sockets if sock and sock.fileno() >= 0]
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLRDHUP)
        self.peak = max(self.peak, len(descriptors) - len(poll.poll(0)))


def _abort(transport):
    transport.abort()


def _reset(transport):
    linger = struct.pack("ii", 1, 0)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    transport.abort()


class _Peer(asyncio.Protocol):
    def __init__(self, server):
        self.server = server
        self.partial = b""
        self.owed = 0

    def connection_made(self, transport):
        self.transport = transport
        self.server._admit(self)

    def connection_lost(self, error):
        self.server._peers.discard(self)

    def data_received(self, data):
        *lines, self.partial = (self.partial + data).split(b"\n")
        for line in lines:
            tag, _, delay = line.partition(b" ")
            self.server.overlaps += self.owed > 0
            self.owed += 1
            self.server.requests += 1
            if delay == b"hold":
                self.server._held.append((self, tag))
            elif delay:
                asyncio.get_running_loop().call_later(float(delay), self.reply, tag)
            else:
                self.reply(tag)

    def reply(self, tag):
        self.owed -= 1
        if not self.transport.is_closing():
            self.transport.write(tag + b"\n")
