"""Forks in a transaction, while another thread has an idle connection.

The child dials the server directly, so whatever passes the proxy was sent on an inherited socket.
"""

import gc
import os
import sys
import threading

from shardpool import Pool
from shardpool.managers.psycopg import Psycopg

parent = os.getpid()
pool = Pool(
    Psycopg(lambda: os.environ["PROXY_URL" if os.getpid() == parent else "DATABASE_URL"]),
    max_total=2,
    acquire_timeout=5,
)
lease = pool.acquire()
lease.conn.execute("insert into items values (1)")
idle, finish = threading.Event(), threading.Event()


def keep_one_idle():
    pool.acquire().release()
    idle.set()
    finish.wait()


threading.Thread(target=keep_one_idle, daemon=True).start()
idle.wait()
input("ready to fork\n")

if (child := os.fork()) == 0:
    with pool.acquire() as first, pool.acquire() as second:
        first.execute("insert into items values (2)")
        second.execute("insert into items values (3)")
    lease.release()
    del lease
    gc.collect()
    sys.exit()

assert os.waitpid(child, 0)[1] == 0
input("child has gone\n")
lease.conn.commit()
with pool.acquire() as other:
    other.execute("insert into items values (4)")
lease.release()
assert pool.metrics().created == 2
