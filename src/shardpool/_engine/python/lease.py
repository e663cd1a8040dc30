"""A lease's one-shot state, and the clean return."""

from math import inf
from threading import get_ident
from types import TracebackType
from typing import Any, Generic, TypeVar

from ..._errors import PoolError
from .base import now

C = TypeVar("C")


class LeaseBase(Generic[C]):
    """Carries a connection from the moment that it leaves the pool until it is back.

    A lease with an entry is either *held*, by the user, or in the pool's *custody*: being checked,
    or being returned. Whoever wins `_claim` has the custody. As the connection is never out of both
    the pool and a lease, an interrupted call cannot lose it: the lease's finalizer is the backstop.
    """

    __slots__ = ("_shard", "_entry", "_held", "_ops", "__weakref__")

    def __init__(self, shard: Any) -> None:
        self._shard = shard
        self._entry: Any = None  # written by the custodian, or for it under the pool's lock
        self._held: list[C] = []  # the connection while held; popping it is the claim
        self._ops = 0  # operations begun and not completed; written by the holder

    @property
    def conn(self) -> C:
        """The driver's own connection. Raises `PoolError` once the lease has ended."""
        try:
            return self._held[0]
        except (IndexError, AttributeError):
            raise PoolError("this lease has ended: acquire another") from None

    def _hand_out(self, moment: float | None = None) -> bool:
        """Pass from custody to the user, unless the connection has expired."""
        shard, entry = self._shard, self._entry
        if not shard.gate.usable(entry, now() if moment is None else moment):
            return False
        entry.uses += 1
        entry.idle_since = inf
        shard.acquires += 1
        self._held.append(entry.conn)
        return True

    def _claim(self) -> bool:
        """Pass from the user to custody. Of any number of callers, one gets True."""
        try:
            self._held.pop()
        except (IndexError, AttributeError):
            return False
        return True

    def _count_op(self, change: int) -> None:
        self._ops += change

    def _meta(self, time_left: float | None, moment: float | None = None) -> Any:
        entry = self._entry
        moment = now() if moment is None else moment
        return self._shard.meta_type(
            moment - entry.born, moment - entry.idle_since, entry.uses, entry.generation, time_left
        )

    def _stow(self) -> bool:
        """As the shard's owner, put a clean connection away if that needs no lock."""
        shard, moment = self._shard, now()
        return bool(shard.gate.usable(self._entry, moment) and shard._stow(self, moment))

    def __del__(self) -> None:
        if getattr(self, "_entry", None) is not None:
            self._collected()

    def _collected(self) -> None:
        """Account for a lease that was collected with its connection still in it."""
        raise NotImplementedError


class BlockingLeaseBase(LeaseBase[C]):
    """Adds the return of a sync lease. Anything but the clean case goes to `_return`."""

    __slots__ = ()

    def __enter__(self) -> C:
        return self.conn

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._claim():
            return
        if kind is None:
            self._return_clean(True)
        else:
            self._return(False, kind if error is None else error)

    def release(self) -> None:
        """Give the connection back without committing. A second call does nothing."""
        if self._claim():
            self._return_clean(False)

    def _return_clean(self, commit: bool) -> None:
        shard, entry, thread = self._shard, self._entry, get_ident()
        if shard.owner != thread or self._ops or thread in shard.locking:
            return self._return(commit, None)
        if commit and shard.commit is not None:
            try:
                shard.commit(entry.conn)
            except BaseException as error:
                self._return(False, error)
                raise
        moment = now()
        if not shard.gate.usable(entry, moment):
            return self._return(False, None)
        if shard.reset is not None:
            try:
                shard.reset(entry.conn)
            except BaseException as error:
                return self._after_reset(error)
        if not shard._stow(self, moment):
            self._after_reset(None)
        return None

    def _return(self, commit: bool, error: object) -> None:
        """Do the whole return. `error` is what left the block, or what `commit` raised."""
        raise NotImplementedError

    def _after_reset(self, error: BaseException | None) -> None:
        """Finish a return whose `reset` is done, or has raised `error`."""
        raise NotImplementedError
