"""Rows through SQLAlchemy's engine, on PostgreSQL."""

import time
from contextlib import contextmanager

from sqlalchemy import QueuePool, create_engine, text
from sqlalchemy.orm import Session

from shardpool.integrations.sqlalchemy import ShardPool

from .checkout import on_new_threads
from .measure import Side, holding, on_two

SELECT = text("select 1")
FOUR = {"pool_size": 4, "max_overflow": 0}

engine = None  # each side has its own: see `holding`


def _connect(count):
    for _ in range(count):
        engine.connect().close()


def _select(count):
    for _ in range(count):
        with engine.connect() as conn:
            _read(conn)


def _one_read(count):
    for _ in range(count):
        with Session(engine) as session:
            _read(session)


def _read_wait_read(count):
    for _ in range(count):
        with Session(engine) as session:
            _read(session)
            time.sleep(0.05)
            _read(session)


def _read(conn):
    if conn.scalar(SELECT) != 1:
        raise RuntimeError("wrong answer")


@contextmanager
def _sides(sheet, work, threads, *, lazy_begin=False, **options):
    url = sheet.plan.url.replace("postgresql", "postgresql+psycopg", 1)
    ours = create_engine(url, poolclass=ShardPool, lazy_begin=lazy_begin, **options)
    theirs = create_engine(url, poolclass=QueuePool, **options)
    engines = {"ShardPool, lazy_begin" if lazy_begin else "ShardPool": ours, "QueuePool": theirs}
    yield [Side(name, holding(work, engine=each), threads) for name, each in engines.items()]
    ours.dispose()
    theirs.dispose()


def connect(sheet):
    for what, work in ("rate", _connect), ("rate with select 1", _select):
        for threads in sheet.plan.threads:
            with _sides(sheet, work, threads) as (us, peer):
                sheet.race([us, peer], seconds=0.15)
            title = f"{what} on {threads} threads, over QueuePool's"
            sheet.ratio(title, peer, us, at_least=on_two(threads, 1))
    with _sides(sheet, _select, 1) as sides:
        us, peer = map(on_new_threads, sides)
        sheet.race([us, peer], seconds=0.15)
    sheet.ratio("rate with select 1 on a new thread each time, over QueuePool's", peer, us)


def one_read(sheet):
    for threads in sheet.plan.threads:
        with _sides(sheet, _one_read, threads, lazy_begin=True, **FOUR) as (us, peer):
            sheet.race([us, peer], seconds=0.15)
        title = f"rate on {threads} threads, over QueuePool's"
        sheet.ratio(title, peer, us, at_least=on_two(threads, 1.2))


def waiting(sheet):
    with _sides(sheet, _read_wait_read, 64, lazy_begin=True, **FOUR) as (us, peer):
        us.batch = peer.batch = 1
        sheet.race([us, peer], seconds=0.5)
    sheet.ratio("rate of 64 threads on 4 connections, over QueuePool's", peer, us, at_least=8)
