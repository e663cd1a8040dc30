"""Managers for psycopg 3.

A connection is handed out alive, outside any transaction, and as `configure` left it. After
ordinary reads and writes, a checkout and a return together make one system call and send nothing.
No check of ours waits beyond the acquire's deadline.
"""

from shardpool.managers.psycopg._connection import session_of
from shardpool.managers.psycopg._managers import AsyncPsycopg, Psycopg

__all__ = ["Psycopg", "AsyncPsycopg", "session_of"]
