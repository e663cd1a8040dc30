"""`sqlite3` connections for a `Pool`."""

from shardpool.managers.sqlite._manager import SQLite

__all__ = ["SQLite"]

SQLite.__module__ = __name__  # as `repr` shows it
