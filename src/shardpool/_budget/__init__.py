"""One limit on connections for several pools, and for several processes."""

import os
import sys
import threading
from typing import Any
from weakref import WeakValueDictionary

from .._config import count
from .._copying import NeverCopied
from .._errors import PoolError
from .._runtime.process import PerProcess
from .file import MOST_PLACES, BudgetFile, locate
from .ledger import Ledger

__all__ = ["Budget"]


class _Account:
    """What all the `Budget`s of one path share, as a process must open its file only once."""

    def __init__(self, path: str | None) -> None:
        self.file = None if path is None else BudgetFile(path)
        self.ledger = PerProcess(lambda: Ledger(self.file, self))


_accounts: WeakValueDictionary[str, _Account] = WeakValueDictionary()  # written under `_opening`
_opening = PerProcess(threading.RLock)


class Budget(NeverCopied):
    """A limit on the connections of all the pools that are given it as `budget=`.

    Args:
        limit: The most that may be open, opening or closing, up to 10,000.
        path: A file, which is made if need be. All the processes of this user on this host that
            name it share the limit; where they disagree on that, the lowest applies. It needs
            Linux. Without a path, the limit is for this process alone.
    """

    def __init__(self, limit: int, path: str | bytes | os.PathLike[str] | None = None) -> None:
        self._limit = count("limit", limit, least=1)
        if self._limit > MOST_PLACES:
            raise ValueError(f"limit must be at most {MOST_PLACES:,}, not {self._limit:,}")
        if path is None:
            self._path, self._account = None, _Account(None)
            return
        if sys.platform != "linux":
            raise PoolError("a Budget with a path needs Linux: without one, it limits one process")
        self._path = locate(path)
        with _opening():
            self._account = _accounts.get(self._path) or _Account(self._path)
            _accounts[self._path] = self._account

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


def file_in_use(path: str) -> BudgetFile | None:
    """The file at a located path, if this process has it open."""
    return account.file if (account := _accounts.get(path)) else None
