"""A pool's counters. Guarded by the pool's lock."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any

from .._engine import WaitQueue, now
from .._engine.states import ConnectionState
from .._metrics import BackendState, Metrics
from .connection import Connection
from .shard import Shard

if TYPE_CHECKING:
    from .waiter import Waiter

SKEW_SAMPLE = 32
"""How many connections a slow acquire looks at, for the `skewed` counter."""


class Stats:
    def __init__(self) -> None:
        self._counts = Counter[str]()  # by the name of a field of `Metrics`
        self._started = now()
        self._joined, self._joins_meet = 0, "max_total"  # of the waits that the engine counts

    def count(self, counter: str, amount: int = 1) -> None:
        self._counts[counter] += amount

    def count_joins_at(self, limit: str, joined: int) -> None:
        """From now on, those who join the queue by themselves do so at this limit."""
        self._counts[f"waits_at_{self._joins_meet}"] += joined - self._joined
        self._joined, self._joins_meet = joined, limit

    def count_skew(self, shard: Shard, connections: Iterable[Connection]) -> None:
        """Note if an acquire of `shard` goes short while another shard has a connection idle."""
        self._counts["skewed"] += any(
            each.state == ConnectionState.IDLE and each.home != shard.id
            for each in islice(connections, SKEW_SAMPLE)
        )

    def metrics(
        self,
        shards: list[Shard],
        connections: list[Connection],
        queue: "WaitQueue[Waiter]",
        parked: int,
        backend: BackendState,
    ) -> Metrics:
        counts: dict[str, Any] = self._counts.copy()
        counts["waits"] += queue.joined
        counts[f"waits_at_{self._joins_meet}"] += queue.joined - self._joined
        counts["pins"] += sum(each.pins for each in connections)
        leased = [each.leased_at for each in connections if each.state == ConnectionState.LEASED]
        counts["oldest_lease_seconds"] = max(now() - min(leased, default=inf), 0.0)
        for shard in shards:
            counts["live"] += shard.size - shard.reserved
            counts["idle"] += shard.idle_count
            counts["acquires"] += shard.acquires
            counts["unparked"] += shard.unparked
        return Metrics(
            **counts,
            parked=parked,
            backend=backend,
            waiting=queue.queued,
            pending=queue.pending,
            wait_seconds=queue.wait_seconds,
            wait_counts=tuple(queue.wait_counts),
            seconds=now() - self._started,
        )
