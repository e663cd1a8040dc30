"""A manager for asyncpg. `track` serves an adapter whose host opens the connections itself."""

from .connection import track
from .manager import Asyncpg
from .tracker import Tracker

__all__ = ["Asyncpg", "Tracker", "track"]
