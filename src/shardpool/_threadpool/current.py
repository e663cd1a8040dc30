"""Which thread of a pool is running this code, if any."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .threads import PoolThread


class _Current(threading.local):
    thread: "PoolThread | None" = None


current = _Current()
