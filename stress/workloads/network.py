"""Load over real sockets, while the process forks or the server restarts or goes silent."""

import faulthandler
import gc
import os
import signal
import time
import warnings
from contextlib import contextmanager

from shardpool import Metrics, PoolTimeout

from ..harness import checks
from ..harness.echo import Server, client_of
from ..harness.modes import result
from ..harness.pool import Harness
from ..harness.run import require
from .shapes import any_shape, tight_cap

IMPATIENCE = 0.05
"""The timeout of callers who expect silence."""


@contextmanager
def _served_harness(run, mode, *, pings=False):
    cap = tight_cap(run) + 1
    with Server(run, cap) as server:
        client, shape = client_of(server, run, mode, pings=pings), any_shape(run, mode, checks=True)
        with Harness(run, mode, client=client, max_size=2, max_total=cap, **shape) as harness:
            yield server, harness


async def _request(harness, lease):
    async with harness.block(lease) as conn:
        await harness.backend.client.exchange(conn.socket, harness.run.stall)


def fork(run, mode):
    """The main thread forks again and again, holding a lease. The parent never notices."""

    async def caller(random):
        for _ in run.laps():
            await _request(harness, await harness.borrow())

    def forker():
        for _ in run.laps():
            lease = mode.run(harness.borrow())
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if not child:
                _live_as_child(harness, lease)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            require(not status, f"a forked child ended with status {status}; see its output above")
            mode.run(_request(harness, lease))
            run.count("forks")

    with _served_harness(run, mode) as (_, harness):
        harness.crowd(caller, meanwhile=forker)
        broken = harness.pool.metrics().recycle_failures
        require(not broken, f"{broken} of the parent's sockets were disturbed")


def _live_as_child(harness, inherited):
    run = harness.run

    async def release():
        await result(inherited.release())

    def live():
        harness.start_monitor()
        harness.mode.run(release())
        gc.collect()
        metrics = harness.pool.metrics()
        require(metrics == Metrics(seconds=metrics.seconds), f"the child began with {metrics}")
        checks.final(harness)

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)  # a hang dumps the stacks, and kills
        signal.alarm(round(1.5 * run.stall))
        run.attempt(live)
        for failure in run.failures:
            os.write(2, f"in a forked child: {failure}\n".encode())
        os._exit(bool(run.failures))
    finally:
        os._exit(2)


def restart(run, mode):
    """The server drops everything, again and again. Only a request that overlaps that may fail."""

    async def caller(random):
        for _ in run.laps():
            began = time.monotonic()
            try:
                lease = await harness.borrow()
                if lease.conn.uses == 1:  # it may come straight from an older dial, unchecked
                    began = min(began, lease.conn.dialled)
                await _request(harness, lease)
            except OSError as error:
                require(began <= server.up_since, f"{error!r} reached a caller after the restart")
            await mode.sleep(random.uniform(0, 0.01))

    def restarter():
        for _ in run.laps():
            time.sleep(run.random.uniform(0.02, 0.08))
            server.restart(run.random.choice((0, 0.01)))
            run.count("restarts")

    with _served_harness(run, mode) as (server, harness):
        harness.crowd(caller, meanwhile=restarter)
        run.count("rejected", harness.pool.metrics().recycle_failures)


def silence(run, mode):
    """The server stops answering dials, checks and requests, until every caller has timed out.

    So a caller who is stuck behind a hung call is never let off. The late replies are then sent.
    """
    timed_out = set()  # callers add themselves; the main thread clears it
    over = []

    async def caller(random):
        while not (over or run.failures):
            try:
                lease = await harness.borrow(IMPATIENCE)
            except PoolTimeout:
                timed_out.add(random)
                continue
            async with harness.block(lease) as conn:
                try:
                    with lease.begin_op():
                        await harness.backend.client.exchange(conn.socket, IMPATIENCE)
                except TimeoutError:
                    conn.unfit = "still owed a reply"

    def stuck():
        count = run.threads - len(timed_out)
        return count and f"{count} callers never timed out while the server was silent"

    def silencer():
        try:
            for _ in run.laps():
                time.sleep(run.random.uniform(0.02, 0.1))
                server.silent = True
                timed_out.clear()
                run.settle(stuck)
                server.silent = False
                run.count("silences")
        finally:
            server.silent = False
            over.append(True)

    with _served_harness(run, mode, pings=run.random.random() < 0.5) as (server, harness):
        harness.crowd(caller, meanwhile=silencer)
