"""The `atomics` engine: plain Python, with its ring built on the `atomics` package.

It assumes only that one method call on a list or deque is atomic and that attribute reads and
writes are sequentially consistent, both of which free-threaded CPython provides without the GIL.
"""

from .awaiting import AcquiringBase
from .base import EntryBase, Gate, advance_clock, now
from .lease import BlockingLeaseBase, LeaseBase
from .pool import BlockingPoolBase, PoolBase, forget_shards
from .ring import Ring
from .shard import ShardBase

__all__ = [
    "AcquiringBase",
    "BlockingLeaseBase",
    "BlockingPoolBase",
    "EntryBase",
    "Gate",
    "LeaseBase",
    "PoolBase",
    "Ring",
    "ShardBase",
    "advance_clock",
    "forget_shards",
    "now",
]
