"""The `atomics` engine: plain Python, with its ring built on the `atomics` package.

It assumes only that one method call on a list or deque is atomic and that attribute reads and
writes are sequentially consistent, both of which free-threaded CPython provides without the GIL.
"""

from .awaiting import AcquiringBase
from .clock import advance_clock, now
from .connection import ConnectionBase, SharedFlags
from .lease import BlockingLeaseBase, LeaseBase
from .pool import BlockingPoolBase, PoolBase, forget_shards, read_stacks
from .ring import Ring
from .shard import ShardBase
from .wait_queue import WaitQueue
from .waiter import ThreadWaker, WaiterBase

__all__ = [
    "AcquiringBase",
    "BlockingLeaseBase",
    "BlockingPoolBase",
    "ConnectionBase",
    "LeaseBase",
    "PoolBase",
    "Ring",
    "ShardBase",
    "SharedFlags",
    "ThreadWaker",
    "WaitQueue",
    "WaiterBase",
    "advance_clock",
    "forget_shards",
    "now",
    "read_stacks",
]
