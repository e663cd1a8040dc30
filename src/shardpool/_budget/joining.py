"""How all the processes that name one path come to have one file, wherever the path leads.

Each listens under a name that shows its path and its file. A newcomer whose path leads elsewhere,
or nowhere, gets the open file from one of them. It then listens too, and looks again: of two that
race with different files, the later sees the earlier, and starts over.
"""

import os
import socket
from contextlib import ExitStack, suppress
from itertools import islice

from .._core.backend import entropy
from .._errors import PoolError
from .._runtime import addresses, peers
from .file import BudgetFile
from .location import Location
from .search import search

FOR_THE_FILE, FOR_THE_COUNTS, FOR_THE_HOLDERS = b"f", b"c", b"h"
"""The questions that a process answers."""

PATIENCE = 0.25
"""Seconds for which one attempt waits for the file."""

_ASKED_AT_ONCE = 8


def listen(location: Location, file: BudgetFile) -> peers.Listener:
    return peers.Listener(f"{location.key}-{file.identity}")


def listeners(key: str | None = None, file: BudgetFile | None = None) -> list[str]:
    """The names of those with that path's key, and of those with that file."""
    named = ((name, name.split("-")) for name in addresses.names())
    wanted = file and file.identity
    return [n for n, parts in named if len(parts) == 3 and (parts[0] == key or parts[1] == wanted)]


def in_use(location: Location) -> tuple[BudgetFile | None, str | None]:
    """The file that this path's processes have, if any do; and who gave it, if one had to."""
    names = listeners(location.key)
    with suppress(OSError, PoolError), location.open() as file:
        if file.is_in_use() and not _on_another_file(names, file):
            return file.share(), None
    return _fetch(names, location.users()) or (search(location, {*map(_file_of, names)}), None)


def join(location: Location, kept: BudgetFile | None) -> tuple[BudgetFile, peers.Listener] | None:
    """None if others have another file, and have not handed it over. `kept` is a parent's."""
    file, giver = in_use(location)
    file = file or _kept_or_new(location, kept)
    with ExitStack() as undo, ExitStack() as lines:
        undo.callback(file.close)
        undo.callback((listener := listen(location, file)).close)
        names = listeners(location.key)
        rivals = peers.call(_on_another_file(names, file), location.users(), lines)
        if giver not in names and any(rivals):
            return None
        undo.pop_all()
    return file, listener


def _kept_or_new(location: Location, kept: BudgetFile | None) -> BudgetFile:
    if kept is None or not kept.is_open():
        return location.create()
    if not kept.is_in_use():
        with suppress(PermissionError):
            return location.create()
    return kept.share()


def _file_of(name: str) -> str:
    return name.split("-")[1]


def _on_another_file(names: list[str], file: BudgetFile) -> list[str]:
    return [name for name in names if _file_of(name) != file.identity]


def _fetch(names: list[str], users: set[int]) -> tuple[BudgetFile, str] | None:
    with ExitStack() as lines:
        shuffled = entropy.sample(names, len(names))
        asked = islice(peers.call(shuffled, users, lines), _ASKED_AT_ONCE)
        for peer in peers.answering(asked, FOR_THE_FILE, PATIENCE):
            with suppress(OSError):
                for descriptor in socket.recv_fds(peer.line, 1, 1)[1]:
                    os.set_inheritable(descriptor, False)
                    return BudgetFile.of(descriptor), peer.name
    return None
