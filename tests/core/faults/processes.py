"""For scenarios that need a process of their own, and real sockets."""

import asyncio
import gc
import os
import threading

import shardpool
from shardpool.managers import sockets, streams
from tests.support.scripts import block, run_here
from tests.support.threads import run_script

RUNNERS = {"threads": run_here, "companions": shardpool.run, "own-loops": asyncio.run}
"""The ways in which a thread may run a script. The first is for `Pool`."""


def in_new_process(scenario, *args):
    """Call a test module's function in a new interpreter, which must end cleanly and silently."""
    name = scenario.__name__
    return run_script(f"from {scenario.__module__} import {name}; {name}(*{args!r})")


def tcp_pool(way, port, tcp=None, **options):
    pool_type, managers = (
        (shardpool.Pool, sockets) if way == "threads" else (shardpool.AsyncPool, streams)
    )
    return pool_type(managers.TCP("127.0.0.1", port, **tcp or {}), **options)


async def echo(conn, tag=b"tag"):
    """See that a `TagServer` answers `tag` and nothing else."""
    if isinstance(conn, tuple):
        reader, writer = conn
        writer.write(tag + b"\n")
        reply = await reader.readline()
    else:
        conn.sendall(tag + b"\n")
        reply = conn.recv(100)
    assert reply == tag + b"\n", reply


async def ask(pool, tag=b"tag"):
    async with block(pool.acquire()) as conn:
        await echo(conn, tag)


def footprint():
    gc.collect()
    return {
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/dev/fd")),
        "objects": len(gc.get_objects()),
    }
