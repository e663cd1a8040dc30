"""A pool's figures at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """Process-wide figures of one pool.

    The first four are gauges, which may disagree for a moment while the pool is in use. The rest
    are counters, which never go down. At rest, `created == closed + live + parked + taken`.
    """

    live: int = 0
    """Connections that shards own, idle or leased."""
    idle: int = 0
    """Those of `live` that are not leased."""
    parked: int = 0
    """Connections in the reservoir."""
    waiting: int = 0
    """Callers queued at a limit. One who only awaits a dial is not counted."""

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
    poisoned: int = 0
    """Connections closed because they came back in an unknown state."""
    recycle_failures: int = 0
    """Connections that `recycle` rejected."""
    unparked: int = 0
    """Connections claimed from the reservoir by a thread that did not open them."""
    stolen: int = 0
    """Idle connections taken from another shard."""
    taken: int = 0
    """Connections that the pool gave up, by `take()` or a leak."""
    leaked: int = 0
    """Leases collected without a release."""
    connect_failures: int = 0
    """Dials that raised."""
    wait_seconds: float = 0.0
    """Time that the acquires counted in `waits` spent queued."""
