"""A manager for asyncpg. `track` serves an adapter whose host opens the connections itself."""

from ._connection import renew, track
from ._manager import Asyncpg
from ._tracker import ProtocolTracker

__all__ = ["Asyncpg", "ProtocolTracker", "renew", "track"]
