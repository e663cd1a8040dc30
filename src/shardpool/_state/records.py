"""The records that the core keeps. Fields are written under the pool's lock unless they say."""

from __future__ import annotations

from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple, Protocol

from .._engine import EntryBase, LeaseBase, ShardBase

PARKED = 0
CLOSING = -1
"""The `home` of a connection that no shard is charged for."""

PATIENCE = 0.1
"""Seconds that a waiter relies on another's dial, or on another loop, before it looks elsewhere."""


class Bell(Protocol):
    """How one caller sleeps until the core has news. It may wake for nothing."""

    def ring(self) -> None:
        """Wake the caller, now or at its next wait. Safe from any thread."""

    def wait(self, seconds: float) -> Any:
        """A step that ends at the next ring, or after `seconds`."""


class Form(Enum):
    """What `detach` and `attach` still owe a connection. Without them it is always ATTACHED."""

    ATTACHED = auto()
    MOVED = auto()  # it changed shards under the lock, so its new owner calls both
    DETACHED = auto()  # `conn` is what `detach` returned
    LOST = auto()  # `attach` failed, and nothing is left to disconnect


class Loan(NamedTuple):
    """A checkout, kept while `leak_timeout` is set."""

    since: float
    uses: int
    stack: str


class Entry(EntryBase):
    """One connection. Written by whoever has it in hand."""

    __slots__ = ("form", "wrapped", "slot", "loan")

    def __init__(self, conn: object, opener: int, generation: int, born: float, lifetime: float):
        self.conn = conn
        self.home = self.opener = opener
        self.generation = generation
        self.born = self.idle_since = born
        self.expires = born + lifetime
        self.uses = 0
        self.form = Form.ATTACHED
        self.wrapped = False  # `detach` returned something other than the connection
        self.slot: int | None = None  # its place in the ring, reserved while it is detached
        self.loan: Loan | None = None

    @property
    def leased(self) -> bool:
        return self.idle_since == inf


class Shard(ShardBase):
    """One thread's share of a pool; for `AsyncPool`, one loop's."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.reserved = 0  # of `size`, the room that errands hold
        self.spare: list[Errand] = []  # dials that its next waiter may rely on
        self.unstarted: list[None] = []  # counts jobs decided on and not yet started; atomic
        self.relays = False  # its owner may use the relay; set once, by the owner
        self.ended = False  # its thread or loop is over
        self.top_up: Errand | None = None  # the latest dial in flight for `min_idle`
        self.refill_failures = 0  # in a row
        self.refill_after = 0.0


class Ticket:
    """One acquire on the slow path. Its caller reads it without the lock once it is `answered`.

    While it is `relayed`, the thread that takes it from the relay writes its answer.
    """

    __slots__ = (
        "shard", "lease", "bell", "deadline", "turn", "line", "errand", "patient_until",
        "insists", "queued_at", "waited", "fresh", "checking", "error", "answered",
        "relayed", "joined_at", "abandoned", "queues",
    )  # fmt: skip

    def __init__(self, shard: Shard, lease: LeaseBase[Any], bell: Bell, deadline: float) -> None:
        self.shard = shard
        # Made by the caller's thread, because CPython may put off finalizing an object that dies
        # on another thread than its maker's, and that would delay the report of a leak.
        self.lease = lease
        self.bell = bell
        self.deadline = deadline
        self.turn = 0  # its place in the order of arrival, kept if a grant is rejected
        self.line: Any = None  # the Line that it stands in
        self.errand: Errand | None = None  # the one that covers it
        self.patient_until = inf  # when it gives up on that errand
        self.insists = False  # it has given up on a spare dial, and relies on no other
        self.queues = True  # else it waits for a dial or a close, but never for a return
        self.queued_at: float | None = None  # while it is queued at a limit
        self.waited = False  # counted in `waits`
        self.fresh = False  # its grant comes straight from its own dial
        self.checking = False  # a hook has its grant, or rejected it; written by the caller
        self.relayed = False  # it joined the relay, at `joined_at`, and the core has not seen it
        self.joined_at = 0.0
        self.abandoned = False  # its caller has gone
        self.error: BaseException | None = None
        self.answered = False  # it has a grant or an error; written last


class Errand:
    """A dial, or a fetch from another loop. It holds room in `shard`, and may cover a ticket."""

    __slots__ = (
        "shard",
        "generation",
        "fetches",
        "over",
        "refills",
        "ticket",
        "caller",
        "heir",
        "warmers",
    )

    def __init__(self, shard: Shard, generation: int, *, fetches: bool = False) -> None:
        self.shard = shard
        self.generation = generation
        self.fetches = fetches
        self.over = False  # its dial has ended
        self.refills = False  # started by the reaper
        self.ticket: Ticket | None = None  # the waiter that it covers
        self.caller = False  # that waiter started it, and so gets its error
        self.heir: Shard | None = None  # the shard that lists it as spare
        self.warmers: list[Outcome] = []  # the calls of `warm` that wait for it


class Outcome:
    """Lets a caller wait for background work."""

    __slots__ = ("bell", "pending", "error")

    def __init__(self, bell: Bell) -> None:
        self.bell = bell
        self.pending = 0
        self.error: BaseException | None = None
