"""Lets the worker processes of one server ask each other a question, with no daemon and no file."""

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakMethod, ref

from .._errors import PoolError
from .._runtime import addresses, peers
from .._runtime.fork import OnCollect, PerProcess, in_forked_child, this_process
from .._runtime.loops.companions import Claim, shared_claim
from .._runtime.loops.thread import post
from .._runtime.threads import unless_short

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
        self._users = {0, os.geteuid()}  # a master may be root, where its workers are not
        self._prefix = f"workers-{addresses.digest(os.geteuid(), name).hex()}"
        self._answer = WeakMethod(answer)
        self._listen()
        with _lock():
            _groups = (*(each for each in _groups if each()), ref(self))

    def ask_others(self) -> dict[int, bytes]:
        """The answers, by process id. One that is stopped is left out."""
        this_process()
        names = [name for name in addresses.names() if name.startswith(self._prefix)]
        replies = peers.ask_all(names, self._users, b"?")
        return {pid: reply for pid, reply in replies if pid not in (0, os.getpid())}

    def _listen(self) -> None:
        claim = unless_short(shared_claim)
        if claim and (listener := unless_short(partial(peers.Listener, self._prefix))):
            post(claim.loop, listener.serve, self._users, partial(_reply, self._answer))
            self._end = OnCollect(partial(_stop, claim, listener))


async def _reply(answer: WeakMethod[Callable[[], bytes]], _question: bytes) -> bytes:
    return method() if (method := answer()) else b""


def _stop(claim: Claim, listener: peers.Listener) -> None:
    post(claim.loop, listener.close)


def _join_in_child() -> None:
    for reference in _groups:
        if (group := reference()) is not None:
            group._listen()


in_forked_child(_join_in_child)
