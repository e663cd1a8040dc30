"""Lets the processes of one Linux host ask each other a question. Each end checks the other's user.

A listener's name ends in a random part, so that no other user can take it first.
"""

import asyncio
import errno
import os
import select
import socket
import struct
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from time import monotonic
from typing import NamedTuple

from . import addresses

PATIENCE = 1.0
"""Seconds that a listener spends on one caller, and a caller on all that it asks."""

_CREDENTIALS = struct.Struct("iII")

Reply = bytes | int
"""Data, or a descriptor to share."""


class Peer(NamedTuple):
    name: str
    pid: int  # 0 if it is in another namespace
    line: socket.socket


class Listener:
    """It can be found from the start, and answers once it has been given a loop."""

    def __init__(self, prefix: str) -> None:
        sock = addresses.bind(f"{prefix}-{os.urandom(8).hex()}", socket.SOCK_STREAM)
        if sock is None:
            raise OSError(errno.EADDRNOTAVAIL, "it cannot listen on a Unix socket")
        sock.listen()
        self._socket = sock
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(self, users: Container[int], answer: Callable[[bytes], Awaitable[Reply]]) -> None:
        """Call it on a loop of ours. A question is one byte."""
        loop = self._loop = asyncio.get_running_loop()

        async def reply(line: socket.socket) -> None:
            with line, suppress(OSError):
                line.setblocking(False)
                async with asyncio.timeout(PATIENCE):
                    if not (question := await loop.sock_recv(line, 1)):
                        return
                    if isinstance(given := await answer(question), int):
                        socket.send_fds(line, [b"\0"], [given])
                    else:
                        await loop.sock_sendall(line, given)
                line.shutdown(socket.SHUT_WR)  # a child forked meanwhile has it open too

        def accept() -> None:
            try:
                line, _ = self._socket.accept()
            except OSError:  # with no descriptor to be had, the caller would keep the loop spinning
                loop.remove_reader(self._socket)
                loop.call_later(PATIENCE / 10, listen)
                return
            if _pid_of(line, users) is None:
                line.close()
            else:
                loop.create_task(reply(line))  # noqa: RUF006 (our loops keep their tasks)

        def listen() -> None:
            if self._socket.fileno() >= 0:
                loop.add_reader(self._socket, accept)

        listen()

    def close(self) -> None:
        """On its loop, if it has one."""
        if self._loop is not None:
            self._loop.remove_reader(self._socket)
        addresses.unbind(self._socket)


def _pid_of(line: socket.socket, users: Container[int]) -> int | None:
    """None unless the other end is root's, this user's or one of `users`'."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid if user in (0, os.geteuid()) or user in users else None


def is_running(pid: int) -> bool:
    """False once a process has closed all that it had open."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        return not (b"State:\tZ" in (status := file.read()) and b"Threads:\t1\n" in status)
    try:
        os.kill(pid, 0)  # /proc may hide other users' processes
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def call(names: Iterable[str], users: Container[int], lines: ExitStack) -> Iterator[Peer]:
    """Connect to each in turn, leaving out other users, and listeners that outlive their process.

    One with a full backlog, as a process that has long been stopped has, gets a closed line.
    """
    for name in names:
        line = lines.enter_context(socket.socket(socket.AF_UNIX))
        line.setblocking(False)
        error = line.connect_ex(addresses.address(name))
        if not error and (pid := _pid_of(line, users)) is not None and is_running(pid):
            yield Peer(name, pid, line)
            continue
        line.close()
        if error == errno.EAGAIN and addresses.without_strangers({name}, users):
            yield Peer(name, 0, line)


def answering(peers: Iterable[Peer], question: bytes, seconds: float) -> Iterator[Peer]:
    """Ask them all, and give each as its reply begins. Its line then blocks for the time left."""
    deadline, poll, asked = monotonic() + seconds, select.poll(), {}
    for peer in peers:
        with suppress(OSError):
            peer.line.send(question, socket.MSG_NOSIGNAL)
            asked[peer.line.fileno()] = peer
            poll.register(peer.line, select.POLLIN)
    while asked and (ready := poll.poll(max(deadline - monotonic(), 0) * 1000)):
        for descriptor, _ in ready:
            poll.unregister(descriptor)
            (peer := asked.pop(descriptor)).line.settimeout(max(deadline - monotonic(), 0.01))
            yield peer


def ask_all(
    names: Iterable[str], users: Container[int], question: bytes
) -> list[tuple[int, bytes]]:
    """The replies that come in time, each with its process id."""
    replies = []
    with ExitStack() as lines:
        for peer in answering(call(names, users, lines), question, PATIENCE):
            with suppress(OSError), peer.line.makefile("rb") as file:
                if reply := file.read():
                    replies.append((peer.pid, reply))
    return replies
