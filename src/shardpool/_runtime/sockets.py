"""Makes a server's count of sessions agree with ours, across a close and across a fork."""

import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from .fork import PerProcess

FORK_WAIT = 0.1
"""Seconds for which a fork waits for dials. A child cannot let go of a socket that nobody knows."""

# The dials and the forks under way, as two lengths. Whoever adds to one then looks at the other.
_dials, _forks = PerProcess(list[None]), PerProcess(list[None])


def _before_fork() -> None:
    _forks().append(None)
    deadline = time.monotonic() + FORK_WAIT
    while _dials() and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork() -> None:
    with suppress(IndexError):  # this module was imported by another hook
        _forks().pop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)


@contextmanager
def delaying_forks() -> Iterator[bool]:
    """Round a dial. Gives false if a fork has begun first, and then the dial must wait."""
    (dials := _dials()).append(None)
    try:
        yield not _forks()
    finally:
        dials.pop()


class Identity(NamedTuple):
    descriptor: int
    inode: int  # since the number may have been reused


def identify(descriptor: object) -> Identity | None:
    """None for anything but an open socket's descriptor."""
    if os.name == "posix" and type(descriptor) is int:
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                return Identity(descriptor, status.st_ino)
    return None


def let_go(inherited: Identity) -> None:
    """In a forked child: stop holding a socket open, so that it ends if the parent dies.

    The number stays in use, for the driver's object still has it.
    """
    if identify(inherited.descriptor) == inherited:
        with suppress(OSError), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), inherited.descriptor, inheritable=False)


@contextmanager
def duplicate(descriptor: object) -> Iterator[socket.socket | None]:
    """Keep sight of a socket that a driver is about to close, if that is possible."""
    sock = None
    if (identity := identify(descriptor)) is not None:
        with suppress(OSError):
            sock = socket.socket(fileno=os.dup(identity.descriptor))
    try:
        yield sock
    finally:
        if sock is not None:
            sock.close()


def has_hung_up(sock: socket.socket) -> bool:
    """Say goodbye, if the driver has not, and whether the peer has too."""
    try:
        sock.settimeout(0)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        return not sock.recv(65536)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
