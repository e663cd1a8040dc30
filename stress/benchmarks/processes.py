"""Four processes share 8 connections to PostgreSQL: by a budget, by division, or by PgBouncer.

Each side has its own four processes, which live through the rounds and are idle in the others'
turns. All use autocommit and no prepared statements, which this PgBouncer cannot carry.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

from psycopg_pool import ConnectionPool

from shardpool import Budget, Pool
from shardpool.managers.psycopg import Psycopg
from tests.support.servers import PgBouncer

PROCESSES, LIMIT = 4, 8
SETTINGS = {"autocommit": True, "prepare_threshold": None}
WARM_UP, TURN = 0.5, 1.0  # seconds. Places move during the first, which no side counts
# The threads of each process, the query, and the targets against the two peers.
LOADS = {
    "even": ((2, 2, 2, 2), "select 1", (1.0, 1.5)),
    "skewed": ((8, 0, 0, 0), "select pg_sleep(0.002)", (3.5, 1.0)),
}


def _serve(line, url, size, path):
    if path:
        pool = Pool(Psycopg(url, **SETTINGS), budget=Budget(size, path=path))
        borrow = pool.acquire
    else:
        pool = ConnectionPool(url, min_size=size, kwargs=SETTINGS, open=True)
        pool.wait()
        borrow = pool.connection

    def work(query, begins, ends):
        count = 0
        while (moment := time.monotonic()) < ends:
            with borrow() as conn:
                conn.execute(query).fetchone()
            count += moment >= begins
        return count

    with pool, ThreadPoolExecutor(LIMIT) as threads:
        line.send("ready")
        while order := line.recv():
            count, *job = order
            line.send(
                sum(each.result() for each in [threads.submit(work, *job) for _ in range(count)])
            )


class Side(ExitStack):
    def __init__(self, name, *settings):
        super().__init__()
        self.name, self._lines = name, []
        context = multiprocessing.get_context("spawn")
        for _ in range(PROCESSES):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, *settings))
            process.start()
            theirs.close()
            self.callback(process.join)
            self.callback(ours.send, None)
            self._lines.append(ours)
        for line in self._lines:
            line.recv()

    def rate(self, threads, query, pace):
        begins = time.monotonic() + WARM_UP * max(pace, 0.2)
        seconds = TURN * max(pace, 0.2)
        for line, count in zip(self._lines, threads, strict=True):
            line.send((count, query, begins, begins + seconds))
        return sum(line.recv() for line in self._lines) / seconds


def budget(sheet):
    url, parts = sheet.plan.url, urlsplit(sheet.plan.url)
    server = SimpleNamespace(user=parts.username, password=parts.password, port=parts.port)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        bouncer = stack.enter_context(PgBouncer(server, "transaction", LIMIT))
        proxied = url.replace(f":{parts.port}/", f":{bouncer.port}/")
        ours, *peers = sides = [
            stack.enter_context(Side(*settings))
            for settings in (
                ("shardpool", url, LIMIT, f"{folder}/db"),
                ("psycopg_pool with 2 each", url, LIMIT // PROCESSES, None),
                ("psycopg_pool through PgBouncer", proxied, LIMIT, None),
            )
        ]
        rates = {(load, side): [] for load in LOADS for side in sides}
        for _ in range(sheet.plan.rounds):
            for load, (threads, query, _) in LOADS.items():
                for side in sides:
                    rates[load, side].append(side.rate(threads, query, sheet.plan.pace))
            sides.append(sides.pop(0))
    for load, (*_, targets) in LOADS.items():
        sheet.check(f"{load} load: queries a second", rates[load, ours], "")
        for peer, target in zip(peers, targets, strict=True):
            ratios = [a / b for a, b in zip(rates[load, ours], rates[load, peer], strict=True)]
            sheet.check(f"{load} load: rate, over {peer.name}", ratios, "x", at_least=target)
