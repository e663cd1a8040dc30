"""What a pool and its budget say to each other."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .._engine import Waker


class Demand(NamedTuple):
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
        """Have places sought for this pool, for as long as its demands show that it needs them."""

    def leave(self) -> None: ...
