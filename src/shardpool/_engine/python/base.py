"""What the hit path reads: the clock, a connection's record, and a pool's gate."""

from collections.abc import Generator
from math import inf
from time import monotonic
from typing import Any

PARKED = 0
"""The `home` of a connection in the reservoir."""

Trouble = BaseException | tuple[Generator[Any, Any, Any], object] | None
"""Why a hook is not simply done: what it raised; or its steps, and the first that it awaits."""

_skew = 0.0  # written only by tests


def now() -> float:
    """The one clock of every pool."""
    return monotonic() + _skew


def advance_clock(seconds: float) -> None:
    """Move the clock forward, so that tests need not sleep."""
    global _skew
    _skew += seconds


class EntryBase:
    """The record of one connection. Written only by whoever has it in hand."""

    __slots__ = ("conn", "born", "expires", "idle_since", "uses", "generation", "home", "opener")

    conn: Any
    born: float
    expires: float
    idle_since: float  # infinite while it is leased
    uses: int
    generation: int
    home: int  # the id of the shard that it is charged to, or PARKED
    opener: int  # the id of the shard that dialled it


class Gate:
    """The only pool-wide state that a hit reads. Written under the pool's lock."""

    __slots__ = ("busy", "generation", "idle_timeout", "max_uses")

    def __init__(self) -> None:
        self.busy = False  # someone waits for what any shard frees, or the pool is closed
        self.generation = 0
        self.idle_timeout = inf
        self.max_uses = inf

    def usable(self, entry: EntryBase, moment: float) -> bool:
        """Whether `entry` may still be handed out at `moment`."""
        return (
            entry.generation == self.generation
            and moment < entry.expires
            and moment - entry.idle_since < self.idle_timeout
            and entry.uses < self.max_uses
        )
