"""The ring, the cache, the wait queue and the hit path: in C and in Python.

The Python twin is the reference and documents the interface. `SHARDPOOL_ENGINE` forces one;
otherwise the extension is used where it was built.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from .waker import Waker as Waker

_MODULES = {"native": f"{__name__}._native", "atomics": f"{__name__}.python"}


def _choose() -> str:
    built = find_spec(_MODULES["native"]) is not None
    wanted = os.environ.get("SHARDPOOL_ENGINE", "").strip().lower()
    if not wanted:
        return "native" if built else "atomics"
    if wanted not in _MODULES:
        raise ImportError(f"SHARDPOOL_ENGINE must be 'native' or 'atomics', not {wanted!r}")
    if wanted == "native" and not built:
        raise ImportError(
            "SHARDPOOL_ENGINE is 'native', but the extension was not built: "
            "install a C compiler, then install shardpool again"
        )
    return wanted


name = _choose()

if TYPE_CHECKING:
    from . import python as _twin
else:
    _twin = import_module(_MODULES[name])

AcquiringBase = _twin.AcquiringBase
BlockingLeaseBase = _twin.BlockingLeaseBase
BlockingPoolBase = _twin.BlockingPoolBase
ConnectionBase = _twin.ConnectionBase
LeaseBase = _twin.LeaseBase
PoolBase = _twin.PoolBase
Ring = _twin.Ring
ShardBase = _twin.ShardBase
SharedFlags = _twin.SharedFlags
ThreadWaker = _twin.ThreadWaker
WaitQueue = _twin.WaitQueue
WaiterBase = _twin.WaiterBase
advance_clock = _twin.advance_clock
forget_shards = _twin.forget_shards
now = _twin.now
read_stacks = _twin.read_stacks
