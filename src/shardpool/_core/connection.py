"""One connection, and what its manager allows it."""

from asyncio import Task
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import Any
from weakref import ref

from .._engine import ConnectionBase, SharedFlags, Waker, now
from .._engine.states import ConnectionState
from .._manager import FastPath
from .._runtime.fork import this_process
from .._runtime.sockets import Identity
from .._runtime.stacks import Stack
from .share import Place


class Form(Enum):
    """What `detach` and `attach` still owe a connection. Without them it is always ATTACHED."""

    ATTACHED = auto()
    MOVED = auto()  # it changed shards under the lock, so its new owner calls both
    DETACHED = auto()  # `conn` is what `detach` returned
    LOST = auto()  # `attach` failed, and nothing is left to disconnect


class WeakTask(ref[Task[Any]]):
    """A task that holds a `Pool`'s connection, which must not keep it and its lease alive."""

    __slots__ = ("_name",)

    def __init__(self, task: Task[Any]) -> None:
        self._name = task.get_name()

    def get_name(self) -> str:
        return self._name


@dataclass(eq=False)
class Cancelling:
    """The requests that stop a cancelled job's queries on one connection."""

    owed: bool = True  # one is to be sent even if the lease is over; cleared by the sender
    waker: Waker | None = None  # written by the sender
    close: Callable[[], None] | None = None  # starts a close that waits; under the pool's lock

    def wake(self) -> None:
        if self.waker is not None:
            self.waker.wake()


class Connection(ConnectionBase):
    """Written by whoever has it in hand. The engine has the transitions that a hit makes."""

    __slots__ = (
        "number",
        "place",
        "form",
        "wrapped",
        "slot",
        "taken_at",
        "cancelling",
        "retired_as",
        "closed_as",
        "socket",
        "pins",
        "_last_pin",
        "__weakref__",
    )

    def __init__(self, conn: object, place: Place | None, home: int, generation: int, born: float):
        self.conn = conn
        self.number = 0  # in the order of opening
        self.place = place  # if there is a budget
        self.home = self.opener = home
        self.generation = generation
        self.born = born
        self.uses = 0
        self.form = Form.ATTACHED
        self.wrapped = False  # `detach` returned something other than the connection
        self.slot: int | None = None  # its place in the ring, reserved while it is detached
        self.task = self.job = None
        self.taken_at: tuple[int, Stack] = -1, []  # one of its `uses`, and the stack that took it
        self.cancelling: Cancelling | None = None  # under the pool's lock
        self.retired_as: str | None = None  # the counter in `Metrics` that says why
        self.closed_as: str | None = None  # the reason that its `Event` will give
        self.socket: Identity | None = None  # under a budget that processes share
        self.pins = 0  # the leases of it that were pinned
        self._last_pin = -1, ""  # which of its `uses` that was, and why
        self.check_in(born)

    @property
    def is_idle(self) -> bool:
        """In a shard or in the reservoir."""
        return self.state in (ConnectionState.IDLE, ConnectionState.PARKED)

    @property
    def pin_reason(self) -> str | None:
        """Why its latest lease was pinned, if it was."""
        uses, reason = self._last_pin
        return reason if uses == self.uses else None

    def note_pin(self, reason: str) -> None:
        self.pins += 1
        self._last_pin = self.uses, reason

    def set_fast_path(self, fast_path: FastPath | None) -> None:
        self.descriptor, self.ping_after, self.is_clean = fast_path or (-1, 0.0, None)

    def retire(self, counter: str = "invalidated") -> None:
        """Have it closed when next it is in hand. Any holder of the pool's lock may call this."""
        self.expires, self.retired_as = -inf, counter

    def retirement(self, flags: SharedFlags) -> str | None:
        """Why it is not to be used again, if it is not: the counter in `Metrics` that says so."""
        moment = now()
        if self.retired_as:
            return self.retired_as
        if self.generation != flags.generation:
            return "invalidated"
        if self.uses >= flags.max_uses:
            return "expired_by_uses"
        if moment >= self.expires:
            return "expired_by_age"
        return "expired_by_idleness" if moment - self.idle_since >= flags.idle_timeout else None

    def keep_alive(self, keep: bool = True) -> None:
        """Keep it from being finalized. Not while attached to a loop, which it would keep too."""
        kept = this_process().kept
        (kept.add if keep else kept.discard)(self)


class Mobility(Enum):
    """Where the manager lets a connection be used."""

    ANY_THREAD = True, False, False
    ANY_THREAD_WITH_HOOKS = True, True, False
    ONE_THREAD = False, False, False
    ANY_LOOP = True, True, True
    ONE_LOOP = False, False, True

    def __init__(self, movable: bool, hooked: bool, on_loops: bool) -> None:
        self.movable = movable  # connections may change shards
        self.hooked = hooked  # a move calls `detach` and `attach`
        self.on_loops = on_loops  # only a shard's own loop may touch an attached connection

    def portable(self, connection: Connection) -> bool:
        """Whether another shard can take `connection` as it is."""
        return self.movable and (not self.on_loops or connection.form is Form.DETACHED)
