"""Addresses at which the processes of one Linux host find each other.

They are abstract Unix sockets. So they need no file, cannot be deleted, and go with their process.
But any user can bind any of them, so an address alone proves nothing.
"""

import hashlib
import re
import socket
import struct
import threading
from collections.abc import Container, Iterator
from contextlib import suppress

from .fork import PerProcess, in_forked_child

_LISTED = re.compile(rb" @shardpool-([0-9a-z-]+)$", re.MULTILINE)

# From the kernel's sock_diag(7): a request for the name and the user of every Unix socket.
_SOCK_DIAG, _NAME, _USER, _HEADERS = 4, 0, 7, 32
_LIST_SOCKETS = struct.pack("=IHH8xB3xIII8x", 40, 20, 0x301, 1, 0xFFFFFFFF, 0, 0x41)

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


def digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()[:16]


def address(name: str) -> bytes:
    return b"\0shardpool-" + name.encode()


def bind(name: str, kind: int = socket.SOCK_DGRAM) -> socket.socket | None:
    """A non-blocking socket of that name, unless another has it."""
    global _bound
    with _lock():
        _bound += (sock := socket.socket(socket.AF_UNIX, kind),)
    try:
        sock.setblocking(False)
        sock.bind(address(name))
    except OSError:
        unbind(sock)
        return None
    return sock


def unbind(sock: socket.socket) -> None:
    global _bound
    sock.close()
    with _lock():
        _bound = tuple(each for each in _bound if each is not sock)


def names() -> set[str]:
    """All that are bound, by anyone."""
    with open("/proc/self/net/unix", "rb") as table:
        return set(map(bytes.decode, _LISTED.findall(table.read())))


def without_strangers(among: set[str], users: Container[int]) -> set[str]:
    """Leave out the names that other users have bound, as far as the kernel will say."""
    strangers = set()
    with suppress(OSError):
        for fields in _all_sockets() if among else ():
            if _USER in fields and struct.unpack("I", fields[_USER])[0] not in users:
                strangers.add(fields.get(_NAME))
    return {name for name in among if address(name) not in strangers}


def _all_sockets() -> Iterator[dict[int, bytes]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(_LIST_SOCKETS)
        data = b""
        while True:
            data = data or kernel.recv(65536)
            size, kind = struct.unpack_from("IH", data)
            if kind != 20:  # the end, or an error
                return
            fields, at = {}, _HEADERS
            while at < size:
                length, field = struct.unpack_from("HH", data, at)
                fields[field] = data[at + 4 : at + length]
                at += (length + 3) & ~3
            yield fields
            data = data[at:]


def is_bound(name: str) -> bool:
    """Ask without waking its owner."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address(name)) == 0


def wake(name: str) -> None:
    """From a socket of its own, as those that a stopped process leaves unread fill the sender's."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"\0", socket.MSG_DONTWAIT, address(name))
