"""Rows on PostgreSQL. Every side uses the same driver, options and statement.

The peers hold as many connections as they need from the start. Ours has its default dead-peer check
and its check for an open transaction in every row, whatever the peers are spared.
"""

from contextlib import ExitStack
from functools import partial
from queue import LifoQueue, SimpleQueue
from time import perf_counter_ns as clock

import psycopg
from dbutils.persistent_db import PersistentDB
from dbutils.pooled_db import PooledDB
from psycopg_pool import ConnectionPool
from sqlalchemy import create_engine

from shardpool import Pool
from shardpool.managers.psycopg import Psycopg

from . import postgres_loops as loops
from .measure import Side, best, holding, on_two


def select_one(conn):
    """Run the query, and return when the connection was handed over."""
    handed_over = clock()
    cursor = conn.cursor()
    cursor.execute("select 1")
    if cursor.fetchone() != (1,):
        raise RuntimeError("wrong answer")
    return handed_over


def empty_query(conn):
    """The cheapest ping, which is also psycopg_pool's."""
    conn.execute("")
    return True


class Sides(ExitStack):
    """Makes the sides of one race, and closes their pools afterwards.

    With a query to `use`, all connections are in autocommit mode, so the query is one round trip
    and the peers need no reset. With none, they are in psycopg's default mode, and every side sees
    to it that a returned connection is outside any transaction.
    """

    def __init__(self, url, threads, size, use=None):
        super().__init__()
        self.url, self.threads, self.size, self.use = url, threads, size, use
        self.autocommit = use is not None
        self.roll_back = not self.autocommit

    def connect(self):
        conn = psycopg.connect(self.url, autocommit=self.autocommit)
        self.callback(conn.close)
        return conn

    def filled(self, queue):
        for _ in range(self.size):
            queue.put(self.connect())
        return queue

    def side(self, name, loop, pool, *, pinging=False, **names):
        work = holding(loop, pool=pool, use=self.use, **names)
        return Side(f"{name}, pinging" if pinging else name, work, self.threads)

    def ours(self, **options):
        pool = self.enter_context(Pool(Psycopg(self.url, autocommit=self.autocommit), **options))
        return self.side("shardpool", loops.shardpool, pool)

    def libraries(self, *, pinging=False):
        side = partial(self.side, pinging=pinging)
        engine = create_engine(
            "postgresql+psycopg://",
            creator=self.connect,
            pool_size=self.size,
            max_overflow=0,
            pool_pre_ping=pinging,
            pool_reset_on_return="rollback" if self.roll_back else None,
        )
        for conn in [engine.pool.connect() for _ in range(self.size)]:
            conn.close()
        yield side("QueuePool", loops.sqlalchemy, engine.pool)

        pool = ConnectionPool(
            self.url,
            kwargs={"autocommit": self.autocommit},
            min_size=self.size,
            check=ConnectionPool.check_connection if pinging else None,
            open=False,
        )
        self.enter_context(pool).wait()
        yield side("psycopg_pool", loops.psycopg_pool, pool)

        ping = empty_query if pinging else 0
        sizes = {"mincached": self.size, "maxconnections": self.size, "blocking": True}
        pool = PooledDB(self.connect, reset=self.roll_back, ping=ping, **sizes)
        yield side("PooledDB", loops.dbutils, pool)

        if self.size >= self.threads:  # It ties a connection to each thread, and has no cap.
            pool = PersistentDB(self.connect, ping=ping)
            yield side("PersistentDB", loops.dbutils, pool, roll_back=self.roll_back)

    def hand_made(self, *, pinging=False):
        names = {"ping": empty_query if pinging else None, "roll_back": self.roll_back}
        for kind in LifoQueue, SimpleQueue:
            yield self.side(
                kind.__name__, loops.queue, self.filled(kind()), pinging=pinging, **names
            )

    def peers(self, *, pinging=False):
        return [*self.libraries(pinging=pinging), *self.hand_made(pinging=pinging)]


def checkout(sheet):
    with Sides(sheet.plan.url, threads=1, size=1) as make:
        us, libraries, hand_made = make.ours(), [*make.libraries()], [*make.hand_made()]
        # Not a peer, as it would hand out an open transaction; but nothing can be faster.
        bare = make.side("SimpleQueue, no rollback", loops.queue, make.filled(SimpleQueue()))
        sheet.race([us, *libraries, *hand_made, bare])
    peer, library = best(libraries + hand_made), best(libraries)
    sheet.ratio("rate, over the best unchecked peer's", peer, us, against=peer, at_least=3)
    sheet.ratio("rate, over the best unchecked library's", library, us, against=library)
    sheet.ratio("rate, over a SimpleQueue's with no rollback", bare, us)


def select(sheet):
    for threads in sheet.plan.threads:
        with Sides(sheet.plan.url, threads, threads, select_one) as make:
            us, unchecked, pinging = make.ours(), make.peers(), make.peers(pinging=True)
            sheet.race([us, *unchecked, *pinging], seconds=0.08)
        for kind, peer, target in (
            ("unchecked", best(unchecked), 1.1),
            ("pinging", best(pinging), 1.7),
        ):
            what = f"rate on {threads} threads, over the best {kind} peer's"
            sheet.ratio(what, peer, us, against=peer, at_least=on_two(threads, target))


def timing_waits(side):
    """The same side, whose percentiles are of the wait for a connection alone."""

    def sample(count):
        waits = []
        for _ in range(count):
            asked = clock()
            waits.append(side.work(1) - asked)
        return waits

    return Side(side.name, None, side.threads, sample)


def crowd(sheet):
    """The end of a turn frees a starved thread, which flatters an unfair pool's longest waits."""
    for cores in sheet.plan.threads:
        threads, size = 16 * cores, 2 * cores
        with Sides(sheet.plan.url, threads, size, select_one) as make:
            us = timing_waits(make.ours(max_total=size))
            libraries = [*map(timing_waits, make.libraries())]
            peers = [*libraries, *map(timing_waits, make.hand_made())]
            sheet.race([us, *peers], seconds=0.35)
        fastest, fairest, target = best(peers), best(peers, "p99.9"), on_two(cores, 1)
        what = f"rate of {threads} threads on {size}, over the fastest peer's"
        sheet.ratio(what, fastest, us, against=fastest, at_least=target)
        what = f"p99.9 wait of {threads} threads on {size}, over the fairest peer's"
        sheet.ratio(what, us, fairest, "p99.9", against=fairest, at_most=target)
        fastest, fairest = best(libraries), best(libraries, "p99.9")
        sheet.ratio("rate, over the fastest library's", fastest, us, against=fastest)
        sheet.ratio("p99.9 wait, over the fairest library's", us, fairest, "p99.9", against=fairest)
