"""Numbered addresses at which the processes of a group, on one Linux host, find each other.

They are abstract Unix sockets. So they need no file, cannot be deleted, and go with their process.
"""

import hashlib
import os
import socket
import threading
from contextlib import suppress

from .process import PerProcess, in_forked_child

MOST_PROCESSES = 1024

# Replaced whole under the lock, so that a child can read it however its parent's threads stood.
_bound: tuple[socket.socket, ...] = ()
_lock = PerProcess(threading.RLock)


def _close_inherited() -> None:
    """A child that kept one open would keep its parent's address alive."""
    global _bound
    inherited, _bound = _bound, ()
    for sock in inherited:
        sock.close()


in_forked_child(_close_inherited)


def group_key(*parts: object) -> bytes:
    return hashlib.sha256(repr((os.geteuid(), *parts)).encode()).digest()[:16]


def address(key: bytes, number: int) -> bytes:
    return b"\0shardpool-%s-%d" % (key.hex().encode(), number)


def bind(key: bytes, number: int, kind: int = socket.SOCK_DGRAM) -> socket.socket | None:
    """A non-blocking socket at that address, unless another has it."""
    global _bound
    with _lock():
        _bound += (sock := socket.socket(socket.AF_UNIX, kind),)
    try:
        sock.setblocking(False)
        sock.bind(address(key, number))
    except OSError:
        unbind(sock)
        return None
    return sock


def unbind(sock: socket.socket) -> None:
    global _bound
    sock.close()
    with _lock():
        _bound = tuple(each for each in _bound if each is not sock)


def is_bound(key: bytes, number: int) -> bool:
    """Ask without waking its owner."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address(key, number)) == 0


def bound_in(key: bytes) -> list[int]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return [n for n in range(MOST_PROCESSES) if probe.connect_ex(address(key, n)) == 0]


def wake(key: bytes, number: int) -> None:
    """From a socket of its own, as those that a stopped process leaves unread fill the sender's."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"\0", socket.MSG_DONTWAIT, address(key, number))
