"""What a hit reads and writes: a connection's record, and its pool's flags."""

from math import inf
from typing import Any

from ..states import ConnectionState

NO_SHARD = 0

_IDLE, _LEASED = ConnectionState.IDLE, ConnectionState.LEASED  # quicker to reach than the enum's


class ConnectionBase:
    """The record of one connection. Written only by whoever has it in hand."""

    __slots__ = (
        "conn", "state", "born", "expires", "idle_since", "uses", "generation", "home", "opener",
        "descriptor", "ping_after", "is_clean", "leased_at", "task", "job",
    )  # fmt: skip

    conn: Any  # the driver's own
    state: ConnectionState
    born: float
    expires: float
    idle_since: float  # infinite while it is leased
    uses: int
    generation: int
    home: int  # the id of the shard that it is charged to, or NO_SHARD
    opener: int  # the id of the shard that dialled it
    # Its `FastPath`, by which the native engine skips hooks. This one always calls them.
    descriptor: int
    ping_after: float
    is_clean: Any
    # Of its present lease. Any thread may read them.
    leased_at: float
    task: Any  # a weak reference to the task that took it, or None
    job: Any  # the `Cancellation` of the job that took it, or None

    def lease(self, moment: float) -> None:
        self.leased_at = moment
        self.uses += 1
        self.idle_since = inf
        self.state = _LEASED

    def check_in(self, moment: float) -> None:
        self.idle_since = moment
        self.state = _IDLE

    def park(self) -> None:
        self.home = NO_SHARD
        self.state = ConnectionState.PARKED

    def move_to(self, home: int) -> None:
        """From the reservoir, or from another shard."""
        self.home = home
        self.state = _IDLE


class SharedFlags:
    """The only pool-wide state that a hit reads. Written under the pool's lock."""

    __slots__ = ("busy", "generation", "idle_timeout", "max_uses")

    def __init__(self) -> None:
        self.busy = False  # what any shard frees is awaited, or is to be closed
        self.generation = 0
        self.idle_timeout = inf
        self.max_uses = inf

    def usable(self, connection: ConnectionBase, moment: float) -> bool:
        """Whether `connection` may still be handed out at `moment`."""
        return (
            connection.generation == self.generation
            and moment < connection.expires
            and moment - connection.idle_since < self.idle_timeout
            and connection.uses < self.max_uses
        )
