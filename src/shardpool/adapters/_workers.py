"""Lets the worker processes of one server ask each other a question, with no daemon and no file."""

import asyncio
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from weakref import WeakMethod, ref

from .._errors import PoolError
from .._runtime import addresses
from .._runtime.loops import Claim, shared_claim
from .._runtime.process import OnCollect, PerProcess, in_forked_child, this_process
from .._runtime.threads import unless_short
from .._runtime.ticker import post

PATIENCE = 1.0
"""Seconds that all the others get to answer. One that is stopped is left out."""

_CREDENTIALS = struct.Struct("iII")

_groups: tuple[ref["WorkerGroup"], ...] = ()  # replaced whole under the lock, for a child to read
_lock = PerProcess(threading.RLock)


class WorkerGroup:
    """The processes of this user, on this Linux host, that have made one with this `name`.

    `answer` is a method, which is held weakly and called on a thread of ours. Forked children join
    by themselves.
    """

    def __init__(self, name: str, answer: Callable[[], bytes]) -> None:
        global _groups
        if sys.platform != "linux":
            raise PoolError("only on Linux can the workers of a server ask each other")
        this_process()
        self._key, self._answer = addresses.group_key("workers", name), WeakMethod(answer)
        self._users = {0, os.geteuid()}  # a master may be root, where its workers are not
        self._listen()
        with _lock():
            _groups = (*(each for each in _groups if each()), ref(self))

    def ask_others(self) -> dict[int, bytes]:
        """The answers, by process id."""
        this_process()
        answers, deadline = {}, time.monotonic() + PATIENCE
        with ExitStack() as stack:
            for pid, line in self._call_all(stack).items():
                with suppress(OSError), line.makefile("rb") as reply:
                    line.settimeout(max(deadline - time.monotonic(), 0.001))
                    answers[pid] = reply.read()
        return answers

    def _call_all(self, stack: ExitStack) -> dict[int, socket.socket]:
        lines: dict[int, socket.socket] = {}
        line = None
        for number in range(addresses.MOST_PROCESSES):
            line = line or stack.enter_context(socket.socket(socket.AF_UNIX))
            line.setblocking(False)
            if line.connect_ex(addresses.address(self._key, number)) == 0:
                if (pid := _peer(line, self._users)) and pid != os.getpid():
                    lines[pid] = line
                line = None
        return lines

    def _listen(self) -> None:
        numbers = range(addresses.MOST_PROCESSES)
        free = filter(None, (addresses.bind(self._key, n, socket.SOCK_STREAM) for n in numbers))
        if (claim := unless_short(shared_claim)) is not None and (door := next(free, None)):
            door.listen()
            serve = partial(_accept, door, self._users, self._answer)
            post(claim.loop, claim.loop.add_reader, door, serve)
            self._end = OnCollect(partial(post, claim.loop, _stop, claim, door))


def _peer(line: socket.socket, users: set[int]) -> int | None:
    """Its process id, unless it is another user's."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid if user in (*users, os.geteuid()) else None


def _accept(door: socket.socket, users: set[int], answer: WeakMethod[Callable[[], bytes]]) -> None:
    async def reply(line: socket.socket) -> None:
        with line, suppress(OSError):
            line.setblocking(False)
            if _peer(line, users) is not None and (method := answer()) is not None:
                await asyncio.wait_for(loop.sock_sendall(line, method()), PATIENCE)

    loop = asyncio.get_running_loop()
    with suppress(OSError):
        loop.create_task(reply(door.accept()[0]))  # noqa: RUF006 (our loops keep their tasks)


def _stop(claim: Claim, door: socket.socket) -> None:
    claim.loop.remove_reader(door)
    addresses.unbind(door)


def _join_in_child() -> None:
    for reference in _groups:
        if (group := reference()) is not None:
            group._listen()


in_forked_child(_join_in_child)
