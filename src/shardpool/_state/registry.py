"""Every shard and connection that a pool answers for. Guarded by the pool's lock.

A loop's shard and connections are held weakly, so that a loop that is dropped takes them with it.
"""

from collections.abc import Callable, Iterator
from weakref import ref

from .._engine.states import ConnectionState
from .connection import Connection
from .limiter import Permit
from .shard import Shard
from .stats import Stats


class Registry:
    def __init__(self, stats: Stats) -> None:
        self.closing = 0  # of the connections
        self._stats = stats
        # By id: those that run, or still own something.
        self._shards: dict[int, Callable[[], Shard | None]] = {}
        self._connections: dict[Permit, ref[Connection]] = {}  # from dial's end to close's end

    @property
    def open(self) -> int:
        return len(self._connections)

    def shard(self, shard_id: int) -> Shard | None:
        return each() if (each := self._shards.get(shard_id)) else None

    def shards(self) -> list[Shard]:
        return [shard for each in self._shards.copy().values() if (shard := each()) is not None]

    def connections(self) -> Iterator[Connection]:
        return filter(None, (each() for each in self._connections.values()))

    def owners(self) -> Iterator[Shard]:
        """The shards that own a connection. This costs the connections, and not the threads."""
        homes = {connection.home for connection in self.connections()}
        return filter(None, map(self.shard, sorted(homes)))

    def snapshot(self) -> list[Connection]:
        """The same, for a caller who may not have the lock."""
        return [*filter(None, (each() for each in self._connections.copy().values()))]

    def everything(self) -> list[object]:
        """For a caller who cannot take the lock: a forked child, or the interpreter's exit."""
        return [*self.shards(), *self.snapshot()]

    def add_shard(self, shard: Shard) -> None:
        owned_by_loop = shard.loop is not None and not shard.ended
        self._shards[shard.id] = ref(shard) if owned_by_loop else lambda: shard

    def shrink(self, shard: Shard) -> None:
        shard.shrink()
        self.forget_if_spent(shard)

    def forget_if_spent(self, shard: Shard) -> None:
        """Drop a shard that has ended and owns nothing, keeping what it counted."""
        if shard.ended and not shard.size and self._shards.pop(shard.id, None) is not None:
            self._stats.count("acquires", shard.acquires)
            self._stats.count("unparked", shard.unparked)
            shard.acquires = shard.unparked = 0

    def add(self, connection: Connection) -> None:
        self._connections[connection.permit] = ref(connection)
        self._stats.count("created")

    def remove(self, connection: Connection) -> None:
        """The one way by which a connection's place is freed."""
        closed = connection.state == ConnectionState.CLOSING
        del self._connections[connection.permit]
        self.closing -= closed
        self._stats.count("closed" if closed else "taken")
        self._stats.count("pins", connection.pins)
        connection.end()
