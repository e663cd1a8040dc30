"""May another connection be opened? Guarded by the pool's lock."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from .._config import Config
from .._engine.waker import Waker


class Claim(NamedTuple):
    """What a pool, or a process, has of a budget and would like."""

    kept: int = 0  # places, but for those that a close is about to free
    need: int = 0  # what it has used of late, or would have
    waiting: int = 0  # callers
    stuck: bool = False  # nothing has come back for a while, so it may have none to give
    resting: bool = False  # none is in use
    since: float = 0.0  # when it last gained its first place, or began to wait with none
    floor: int = 0  # places that others cannot take

    @property
    def starves(self) -> bool:
        """Whether it needs more, and has nothing above its floor."""
        return self.kept < self.need and self.kept <= self.floor


@dataclass(slots=True)
class Place:
    """One place in a budget. Each side writes its field, and then reads the other's."""

    granted: bool | None  # written by the budget; None while another process may yet have it
    waker: Waker | None = None  # written by the dial that waits to know


class BudgetShare(Protocol):
    """A pool's way to its budget. No call blocks, or raises."""

    @property
    def refused(self) -> bool:
        """Whether it has just said no, so that asking again is pointless."""

    @property
    def trouble(self) -> str | None: ...

    @property
    def may_dial(self) -> bool:
        """False while the pool has as many dials in flight as may be allowed to hang."""

    def take(self, *, needed: bool) -> Place | None:
        """For a dial. One that is not `needed`, as no caller waits, is never another's loss."""

    def dial_ended(self) -> None: ...

    def give_back(self, place: Place) -> None: ...

    def set_floor(self, floor: int) -> None: ...

    def ask(self) -> None:
        """Have places sought for this pool, for as long as its claims show that it needs them."""

    def leave(self) -> None: ...


class Permit:
    """A place under the pool's limits, held from before a dial until after the close."""

    __slots__ = ("_limiter", "place")

    def __init__(self, limiter: "Limiter", place: Place | None) -> None:
        self._limiter: Limiter | None = limiter
        self.place = place  # if there is a budget

    def release(self) -> None:
        """Give the place back. The transition that does so ends by offering it to the waiters."""
        limiter, self._limiter = self._limiter, None
        if limiter is None:
            raise RuntimeError("a permit was released twice")
        limiter.in_use -= 1
        if limiter.share is not None and self.place is not None:
            limiter.share.give_back(self.place)


class Limiter:
    def __init__(self, config: Config, share: BudgetShare | None = None) -> None:
        self.config = config
        self.share = share
        self.in_use = 0  # the most that the backend may be seeing from this pool

    @property
    def room(self) -> float:
        """Under `max_total`. A resize can make it negative."""
        return (self.config.max_total or inf) - self.in_use

    @property
    def obstacle(self) -> str | None:
        """The option that keeps the pool from growing, if one does."""
        if self.room <= 0:
            return "max_total"
        return "budget" if self.share is not None and self.share.refused else None

    @property
    def full(self) -> bool:
        return self.obstacle is not None

    def try_acquire(self, *, needed: bool = True) -> Permit | None:
        place = None
        if self.full or (self.share and (place := self.share.take(needed=needed)) is None):
            return None
        self.in_use += 1
        return Permit(self, place)
