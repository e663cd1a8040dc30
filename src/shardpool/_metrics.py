"""A pool's figures at one moment."""

from dataclasses import dataclass, field, fields, replace
from math import inf
from operator import sub
from typing import ClassVar, Literal

GAUGES = ("live", "idle", "parked", "waiting", "pending", "backend", "oldest_lease_seconds")

BackendState = Literal["healthy", "failing", "full"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """Process-wide figures of one pool.

    The first seven are gauges, which may disagree for a moment while the pool is in use. The rest
    are counters, which never go down. At rest, `created == closed + live + parked + taken`.

    `later - earlier` gives the window between two readings: what the counters gained, with the
    later gauges.
    """

    WAIT_BOUNDS: ClassVar[tuple[float, ...]] = (
        0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 30.0, inf,
    )  # fmt: skip
    """The upper bounds, in seconds, of the buckets of `wait_counts`."""

    live: int = 0
    """Connections that shards own, idle or leased."""
    idle: int = 0
    """Those of `live` that are not leased."""
    parked: int = 0
    """Connections in the reservoir."""
    waiting: int = 0
    """Callers queued at a limit. One who only awaits a dial is not counted."""
    pending: int = 0
    """Callers who wait for a connection: those of `waiting`, and those who await a dial."""
    backend: BackendState = "healthy"
    """What dials show: "failing" in an outage, and "full" at the backend's connection limit."""
    oldest_lease_seconds: float = field(default=0.0, compare=False)
    """How long the oldest lease has been held; 0 if there is none."""

    created: int = 0
    """Dials that succeeded."""
    closed: int = 0
    """Connections whose close has finished."""
    acquires: int = 0
    """Leases handed out."""
    waits: int = 0
    """Acquires that queued at a limit, once each."""
    timeouts: int = 0
    """Acquires that raised `PoolTimeout`."""
    rejected: int = 0
    """Acquires that raised `TooManyWaiters`."""
    poisoned: int = 0
    """Connections closed because they came back in an unknown state."""
    recycle_failures: int = 0
    """Connections that `recycle` rejected."""
    reset_failures: int = 0
    """Connections closed because `reset` raised."""
    unparked: int = 0
    """Connections claimed from the reservoir by a thread that did not open them."""
    stolen: int = 0
    """Idle connections taken from another shard."""
    taken: int = 0
    """Connections that the pool gave up, by `take()` or a leak."""
    leaked: int = 0
    """Leases collected without a release."""
    pins: int = 0
    """Leases that an adapter kept between statements, as for a change to the session."""
    connect_failures: int = 0
    """Dials that raised."""
    refused_as_full: int = 0
    """Those of `connect_failures` in which the backend said that it was full."""
    retries: int = 0
    """Dials begun when the last to end had failed."""
    outages: int = 0
    """Times that `backend` became "failing"."""
    outdated: int = 0
    """Times that an error showed the connections to be out of date, and all were retired."""
    wait_seconds: float = 0.0
    """Time that the acquires counted in `waits` spent queued."""
    wait_counts: tuple[int, ...] = (0,) * len(WAIT_BOUNDS)
    """Finished spells in the queue, by length. Not cumulative; one acquire may have several."""

    waits_at_max_size: int = 0
    """Those of `waits` whose own shard was full."""
    waits_at_max_total: int = 0
    """Those of `waits` that met the process-wide cap."""
    waits_at_max_connecting: int = 0
    """Those of `waits` that met the limit on dials in flight."""
    waits_at_budget: int = 0
    """Those of `waits` that found every place of the budget taken."""
    waits_at_backend: int = 0
    """Those of `waits` that met no limit of the pool's, but a backend that was full or failing."""
    timeouts_at_limit: int = 0
    """Those of `timeouts` that were queued. The rest were in a dial or a check."""
    skewed: int = 0
    """Acquires that queued or dialled while another shard was seen to hold an idle connection."""
    expired_by_age: int = 0
    """Connections retired at `max_lifetime`."""
    expired_by_idleness: int = 0
    """Connections retired at `idle_timeout`."""
    expired_by_uses: int = 0
    """Connections retired at `max_uses`."""
    invalidated: int = 0
    """Connections retired by `invalidate()` or `close()`, or because of the backend's state."""
    yielded: int = 0
    """Connections closed to free their places for others in the budget, or by `resize()`."""
    seconds: float = field(default=0.0, compare=False)
    """What the counters cover, which is the pool's age in this process or a window's length."""

    def __sub__(self, earlier: "Metrics") -> "Metrics":
        if not isinstance(earlier, Metrics):
            return NotImplemented
        gains = {
            each.name: getattr(self, each.name) - getattr(earlier, each.name)
            for each in fields(self)
            if each.name not in (*GAUGES, "wait_counts")
        }
        if min(gains.values()) < 0:
            raise ValueError("a counter went down: subtract an earlier reading of the same pool")
        wait_counts = tuple(map(sub, self.wait_counts, earlier.wait_counts))
        return replace(self, wait_counts=wait_counts, **gains)
