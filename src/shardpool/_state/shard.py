"""A shard, and the connections that are on their way to one. Guarded by the pool's lock."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

from .._engine import LeaseBase, ShardBase
from .connection import Connection
from .limiter import Permit
from .lock import PoolLock

if TYPE_CHECKING:
    from .waiter import Completion, Waiter


class Shard(ShardBase[Connection]):
    """One thread's share of a pool; for `AsyncPool`, one loop's."""

    lock: PoolLock
    thread_name: str  # its owner's, kept for when that has ended; written by the owner

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Each of these holds room in it, and so counts in `size`.
        self.dials: list[Dial] = []
        self.transfers = 0
        self.top_up: Dial | None = None  # the latest dial in flight for `min_idle`
        self.refill_failures = 0  # in a row
        self.refill_after = 0.0

    @property
    def reserved(self) -> int:
        return len(self.dials) + self.transfers


AnyLease = LeaseBase[Any, Shard]


class Purpose(Enum):
    CALLER = auto()  # a waiter started it, and gets its error
    SPARE = auto()  # that waiter was served first, so the shard's next may rely on it
    WARM = auto()
    REFILL = auto()
    TOTAL = auto()  # for `min_total`
    CANCELLED = auto()  # it was stuck, and its place is needed


class Dial:
    """A connection that is being opened. It is in flight for as long as its shard lists it."""

    __slots__ = (
        "shard", "permit", "generation", "purpose", "waiter", "warmers", "number", "started", "job",
    )  # fmt: skip

    number: int  # in order of starting
    started: float
    job: Callable[[], Any]  # a weak reference to its flow

    def __init__(self, shard: Shard, permit: Permit, generation: int, purpose: Purpose) -> None:
        self.shard = shard
        self.permit = permit
        self.generation = generation
        self.purpose = purpose
        self.waiter: Waiter | None = None  # the one that relies on it
        self.warmers: list[Completion] = []  # the calls of `warm` that wait for it
        shard.dials.append(self)

    def move_to(self, shard: Shard) -> None:
        self.shard.dials.remove(self)
        self.shard = shard
        shard.dials.append(self)


class Transfer:
    """Another loop is detaching a connection, or closing it for its place, for a waiter."""

    __slots__ = ("waiter",)

    def __init__(self) -> None:
        self.waiter: Waiter | None = None  # until it leaves, or loses patience


class Jobs(Protocol):
    """Asked under the lock for I/O, which it starts in the background once that is released."""

    def start_dial(self, dial: Dial) -> None: ...

    def cancel_dial(self, dial: Dial) -> None: ...

    def watch_later(self, seconds: float) -> None: ...

    def start_detach(
        self, shard: Shard, connection: Connection, transfer: Transfer | None
    ) -> None: ...

    def start_close(
        self,
        shard: Shard | None,
        connection: Connection,
        transfer: Transfer | None,
        completion: Completion | None,
    ) -> None: ...
