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

    def ours(self, name="shardpool", manager_options=(), **options):
        manager = Psycopg(self.url, autocommit=self.autocommit, **dict(manager_options))
        return self.side(name, loops.shardpool, self.enter_context(Pool(manager, **options)))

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
    library = best(libraries)
    sheet.ratio("rate, over a SimpleQueue's that rolls back", hand_made[-1], us, at_least=1)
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


def one_read(sheet):
    """Both sides are in psycopg's default mode, and end each block with a commit."""
    for threads in sheet.plan.threads:
        url = sheet.plan.url
        with (
            Pool(Psycopg(url)) as plain,
            Pool(Psycopg(url, lazy_begin=True)) as lazy,
            ConnectionPool(url, min_size=threads, open=True) as theirs,
        ):
            sides = {
                "shardpool": plain.acquire,
                "shardpool, lazy_begin": lazy.acquire,
                "psycopg_pool": theirs.connection,
            }
            us, lazily, peer = (
                Side(name, holding(_blocks, borrow=borrow), threads)
                for name, borrow in sides.items()
            )
            sheet.race([us, lazily, peer], seconds=0.15)
        what = f"rate on {threads} threads, over psycopg_pool's"
        sheet.ratio(what, peer, us)
        sheet.ratio(f"with lazy_begin: {what}", peer, lazily, at_least=on_two(threads, 2))


def _blocks(count):
    for _ in range(count):
        with borrow() as conn:  # noqa: F821 (`holding` supplies it)
            select_one(conn)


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
            bounded = make.ours("shardpool, max_waiters", max_total=size, max_waiters=threads)
            heard = timing_waits(make.ours("shardpool, on_event", max_total=size, on_event=id))
            peers = {side.name: timing_waits(side) for side in make.peers()}
            bounded = timing_waits(bounded)
            sheet.race([us, bounded, heard, *peers.values()], seconds=0.35)
        queue, crowd = peers["SimpleQueue"], f"{threads} threads on {size}"
        what, target = f"rate of {crowd}, over a SimpleQueue's", on_two(cores, 0.95)
        sheet.ratio(what, queue, us, at_least=target)
        sheet.ratio("the same with max_waiters", queue, bounded, at_least=target)
        sheet.ratio("rate with on_event, over that without", us, heard, at_least=target)
        what = "p99.9 wait, over psycopg_pool's"
        sheet.ratio(what, us, peers["psycopg_pool"], "p99.9", at_most=on_two(cores, 1))
        fastest = best(peers.values())
        sheet.ratio("rate, over the fastest peer's", fastest, us, against=fastest)


def clean_session(sheet):
    with Sides(sheet.plan.url, 1, 1, select_one) as make:
        plain, clean = make.ours(), make.ours("shardpool, clean_session", {"clean_session": True})
        sheet.race([plain, clean], seconds=0.1)
    sheet.ratio("time of a checkout and select 1, over the time without", clean, plain)
    added = [(a - b) / 1000 for a, b in zip(clean.figures("ns"), plain.figures("ns"), strict=True)]
    sheet.check("time added", added, "µs")
