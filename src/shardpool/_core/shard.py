"""One thread's share of a pool; for `AsyncPool`, one loop's."""

from typing import Any

from .._engine import LeaseBase, ShardBase
from .connection import Connection
from .lock import PoolLock


class Shard(ShardBase[Connection]):
    lock: PoolLock
    thread_name: str  # its owner's, kept for when that has ended; written by the owner
    reserved = 0  # of its `size`, the connections that are yet to come; under the pool's lock


AnyLease = LeaseBase[Any, Shard]
