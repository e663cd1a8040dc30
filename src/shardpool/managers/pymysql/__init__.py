"""A manager for PyMySQL, and so for MySQL and MariaDB.

A connection is handed out alive, outside any transaction, and with the session that `configure`
left. After ordinary reads and writes, a return sends nothing but the commit, if one is needed.

An adapter whose host dials by itself can use the same parts: `Connection.wrap` what was dialed,
make a `Baseline` of it, and at each return call `Connection.renew` and `Baseline.restore`.
"""

from shardpool.managers.pymysql._baseline import Baseline
from shardpool.managers.pymysql._connection import SESSION_TRACK, Connection
from shardpool.managers.pymysql._manager import PyMySQL
from shardpool.managers.pymysql._url import connect_keywords

__all__ = ["PyMySQL", "Connection", "Baseline", "SESSION_TRACK", "connect_keywords"]
