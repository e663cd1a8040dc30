"""A connection pool and thread pool for free-threaded Python."""

from ._budget import Budget
from ._config import Config, Reservoir
from ._engine import name as _engine_name
from ._errors import PoolClosed, PoolError, PoolTimeout, TooManyWaiters
from ._events import Event
from ._manager import AsyncManager, FastPath, Manager, Meta
from ._metrics import Metrics
from ._ops.diagnosis import Finding
from ._ops.holders import Holder
from ._ops.sizing import Sizing, sizing
from ._pools.keyed import AsyncKeyedPool, KeyedPool
from ._pools.lease import Operation
from ._pools.loops.pool import AsyncLease, AsyncPool
from ._pools.threads.pool import Lease, Pool
from ._runtime.cancellation import cancelled
from ._runtime.loops.companions import set_max_loops
from ._runtime.loops.run import run
from ._threadpool import Group, ThreadPool, ThreadPoolMetrics

engine: str = _engine_name
"""The engine in use, "native" or "atomics"."""

__all__ = [
    "Pool",
    "Lease",
    "Manager",
    "AsyncPool",
    "AsyncLease",
    "AsyncManager",
    "KeyedPool",
    "AsyncKeyedPool",
    "Budget",
    "ThreadPool",
    "Group",
    "Reservoir",
    "Config",
    "Meta",
    "FastPath",
    "Metrics",
    "Event",
    "ThreadPoolMetrics",
    "Finding",
    "Holder",
    "Sizing",
    "Operation",
    "PoolError",
    "PoolTimeout",
    "PoolClosed",
    "TooManyWaiters",
    "cancelled",
    "engine",
    "run",
    "set_max_loops",
    "sizing",
]
