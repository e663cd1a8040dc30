"""What a pool has: its settings, shards, connections, dials and counters. Guarded by its lock.

A loop's shard and connections are held weakly, so that a loop that is dropped takes them with it.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from math import inf
from typing import Any, NamedTuple, Protocol
from weakref import ref

from .._config import Config
from .._engine import Ring, SharedFlags, WaitQueue, now
from .._engine.states import ConnectionState
from .._metrics import BackendState, Metrics
from .._runtime.stacks import Stack
from .connection import Connection, Mobility
from .shard import Shard
from .waiter import Completion, Dial, Transfer, Waiter

SKEW_SAMPLE = 32
"""How many connections a slow acquire looks at, for the `skewed` counter."""


class Jobs(Protocol):
    """Asked under the lock for I/O, which it starts in the background once that is released."""

    def start_dial(self, dial: Dial) -> None: ...

    def cancel_dial(self, dial: Dial) -> None:
        """Only a task can be cancelled."""
        return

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

    def maintain_every(self, seconds: float) -> None: ...


class Leased(NamedTuple):
    """What a pool knows of one lease."""

    pool: str
    since: float
    shard: Shard
    task: Any  # a task, a `WeakTask` or None
    pinned: str | None
    taken_at: Stack | None


class Registry:
    def __init__(self, config: Config, mobility: Mobility, jobs: Jobs) -> None:
        self.config, self.mobility, self.jobs = config, mobility, jobs
        self.flags = SharedFlags()
        self.ring = Ring(config.reservoir.capacity) if config.reservoir else None
        self.queue = WaitQueue[Waiter](0, Metrics.WAIT_BOUNDS)
        self.counts = Counter[str]()  # by the name of a field of `Metrics`
        self.dials: dict[Dial, None] = {}  # in flight, oldest first
        self.closing = 0  # of the connections
        self._shards: dict[int, Callable[[], Shard | None]] = {}  # that run, or own something
        self._connections: dict[int, ref[Connection]] = {}  # from dial's end to close's end
        self._started = now()
        self._joined, self._joined_at = 0, "max_total"  # of the waits that the engine counts

    @property
    def open(self) -> int:
        return len(self._connections)

    @property
    def usable(self) -> int:
        """The connections that are open, and not closing."""
        return len(self._connections) - self.closing

    @property
    def parked(self) -> int:
        return 0 if self.ring is None else self.ring.count()

    def shard(self, shard_id: int) -> Shard | None:
        return each() if (each := self._shards.get(shard_id)) else None

    def shards(self) -> list[Shard]:
        """This and `connections` are safe without the lock too."""
        return [*filter(None, (each() for each in self._shards.copy().values()))]

    def connections(self) -> list[Connection]:
        return [*filter(None, (each() for each in self._connections.copy().values()))]

    def owners(self) -> Iterator[Shard]:
        """The shards that own a connection. This costs the connections, and not the threads."""
        return filter(None, map(self.shard, sorted({each.home for each in self.connections()})))

    def add_shard(self, shard: Shard) -> None:
        owned_by_loop = shard.loop is not None and not shard.ended
        self._shards[shard.id] = ref(shard) if owned_by_loop else lambda: shard

    def shrink(self, shard: Shard) -> None:
        shard.shrink()
        self.forget_if_spent(shard)

    def forget_if_spent(self, shard: Shard) -> None:
        """Drop a shard that has ended and owns nothing, keeping what it counted."""
        if shard.ended and not shard.size and self._shards.pop(shard.id, None) is not None:
            self.counts.update(acquires=shard.acquires, unparked=shard.unparked)
            shard.acquires = shard.unparked = 0

    def add(self, connection: Connection) -> None:
        connection.number = self.counts["created"] = self.counts["created"] + 1
        self._connections[connection.number] = ref(connection)

    def remove(self, connection: Connection) -> None:
        closed = connection.state == ConnectionState.CLOSING
        del self._connections[connection.number]
        self.closing -= closed
        self.counts["closed" if closed else "taken"] += 1
        self.counts["pins"] += connection.pins
        connection.state = ConnectionState.GONE
        connection.keep_alive(False)

    def count_joins_at(self, limit: str) -> None:
        """From now on, those whom the engine puts in the queue by itself wait at this limit."""
        self.counts[f"waits_at_{self._joined_at}"] += self.queue.joined - self._joined
        self._joined, self._joined_at = self.queue.joined, limit

    def count_skew(self, shard: Shard) -> None:
        """Note if an acquire of `shard` goes short while another shard has a connection idle."""
        sample = filter(None, (each() for each in islice(self._connections.values(), SKEW_SAMPLE)))
        self.counts["skewed"] += any(
            each.state == ConnectionState.IDLE and each.home != shard.id for each in sample
        )

    def leases(self) -> list[Leased]:
        """Hits go on meanwhile, as they take no lock."""
        leases = []
        for each in self.connections():
            uses, shard = each.uses, self.shard(each.home)
            if each.state == ConnectionState.LEASED and shard is not None:
                use, stack = each.taken_at
                details = each.task, each.pin_reason, stack if use == uses else None
                lease = Leased(self.config.name, each.leased_at, shard, *details)
                if each.uses == uses:  # else it has changed hands as we read
                    leases.append(lease)
        return leases

    def metrics(self, backend: BackendState) -> Metrics:
        queue, connections = self.queue, self.connections()
        counts: dict[str, Any] = self.counts.copy()
        counts["waits"] += queue.joined
        counts[f"waits_at_{self._joined_at}"] += queue.joined - self._joined
        counts["pins"] += sum(each.pins for each in connections)
        leased = [each.leased_at for each in connections if each.state == ConnectionState.LEASED]
        counts["oldest_lease_seconds"] = max(now() - min(leased, default=inf), 0.0)
        for shard in self.shards():
            counts["live"] += shard.size - shard.reserved
            counts["idle"] += shard.idle_count
            counts["acquires"] += shard.acquires
            counts["unparked"] += shard.unparked
        return Metrics(
            **counts,
            parked=self.parked,
            backend=backend,
            waiting=queue.queued,
            pending=queue.pending,
            wait_seconds=queue.wait_seconds,
            wait_counts=tuple(queue.wait_counts),
            seconds=now() - self._started,
        )
