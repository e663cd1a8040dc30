"""The timed loops of the PostgreSQL rows: each pool in the fastest form that its docs allow.

`measure.holding` gives each side a copy, with its own values for the globals below. A loop returns
what its last call of `use` returned.
"""

from itertools import repeat

pool = None
use = None  # if set, called with each connection
ping = None  # if set, called before that, for a pool that cannot ping by itself
roll_back = False  # for a pool that cannot roll back by itself


def shardpool(count):
    result = None
    for _ in repeat(None, count):
        with pool.acquire() as conn:
            if use:
                result = use(conn)
    return result


def sqlalchemy(count):
    result = None
    for _ in repeat(None, count):
        conn = pool.connect()
        try:
            if use:
                result = use(conn)
        finally:
            conn.close()
    return result


def psycopg_pool(count):
    result = None
    for _ in repeat(None, count):
        conn = pool.getconn()
        try:
            if use:
                result = use(conn)
        finally:
            pool.putconn(conn)
    return result


def dbutils(count):
    result = None
    for _ in repeat(None, count):
        conn = pool.connection()
        try:
            if use:
                result = use(conn)
        finally:
            if roll_back:
                conn.rollback()
            conn.close()
    return result


def queue(count):
    result = None
    for _ in repeat(None, count):
        conn = pool.get()
        try:
            if ping:
                ping(conn)
            if use:
                result = use(conn)
        finally:
            if roll_back:
                conn.rollback()
            pool.put(conn)
    return result
