"""One limit on connections for several pools, and for several processes."""

import os
import sys
import threading
from contextlib import suppress
from typing import Any
from weakref import ref

from .._config import count
from .._copying import NeverCopied
from .._errors import PoolError
from .._runtime.fork import PerProcess
from .file import MOST_PLACES, BudgetFile
from .joining import in_use
from .keeper import Keeper
from .ledger import Ledger
from .location import Location

__all__ = ["Budget"]


class _Account:
    """What all the `Budget`s of one path share in a process."""

    def __init__(self, location: Location | None) -> None:
        self.location = location
        self.kept: BudgetFile | None = None  # for children; written under `_opening`
        self.ledger = PerProcess(lambda: Ledger(self._keeper, has_file=location is not None))

    def _keeper(self, ledger: Ledger) -> Keeper:
        return Keeper(ledger, self.location, self.kept)

    def keep_file(self) -> None:
        """Root's children may give up the right to open the file, so they must inherit it."""
        if (location := self.location) is not None and self.kept is None:
            with suppress(OSError, PoolError):
                get = location.open if location.others_could_create() else location.create
                self.kept = in_use(location)[0] or get()


_accounts: dict[str, ref[_Account]] = {}  # replaced whole under `_opening`, for a child to read
_opening = PerProcess(threading.RLock)


def _account_of(location: Location) -> _Account:
    global _accounts
    with _opening():
        known = _accounts.get(location.name)
        if known is None or (account := known()) is None:
            living = {name: each for name, each in _accounts.items() if each()}
            _accounts = living | {location.name: ref(account := _Account(location))}
        return account


def _before_fork() -> None:
    if _accounts and os.geteuid() == 0:
        with _opening():
            for account in filter(None, (each() for each in _accounts.values())):
                account.keep_file()


if sys.platform == "linux":
    os.register_at_fork(before=_before_fork)


class Budget(NeverCopied):
    """A limit on the connections of all the pools that are given it as `budget=`.

    Args:
        limit: The most that may be open, opening or closing, up to 10,000.
        path: Where its file is made, when a pool first needs it. All the processes on this host
            that name it, as one user or as root, share the limit; where they disagree on that, the
            lowest applies. It needs Linux. Without a path, the limit is for this process alone.
    """

    def __init__(self, limit: int, path: str | bytes | os.PathLike[str] | None = None) -> None:
        self._limit = count("limit", limit, least=1, most=MOST_PLACES)
        if path is None:
            self._path, self._account = None, _Account(None)
            return
        if sys.platform != "linux":
            raise PoolError("a Budget with a path needs Linux: without one, it limits one process")
        (location := Location(path)).check()
        self._path, self._account = location.path, _account_of(location)

    @property
    def limit(self) -> int:
        """The limit that this process asks for."""
        return self._limit

    @property
    def path(self) -> str | None:
        """The file's absolute path."""
        return self._path

    def _ledger(self) -> Ledger:
        return self._account.ledger()

    def __repr__(self) -> str:
        return f"Budget({self._limit}{'' if self._path is None else f', path={self._path!r}'})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is None:
            raise TypeError("only a Budget with a path can be shared with another process")
        return type(self), (self._limit, self._path)
