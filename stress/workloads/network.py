"""Load over real sockets, while the process forks or the server restarts or goes silent."""

import faulthandler
import gc
import os
import signal
import time
import warnings
from contextlib import contextmanager

from shardpool import Metrics, PoolTimeout

from .. import judges
from ..rig import Rig
from ..server import Server
from ..sides import result
from ..trial import require
from ..wires import wire_to
from .shapes import any_shape, tight_cap

IMPATIENCE = 0.05
"""The timeout of callers who expect silence."""


@contextmanager
def _served_rig(trial, side, *, pings=False):
    cap = tight_cap(trial) + 1
    with Server(trial, cap) as server:
        wire, shape = wire_to(server, trial, side, pings=pings), any_shape(trial, side, checks=True)
        with Rig(trial, side, wire=wire, max_size=2, max_total=cap, **shape) as rig:
            yield server, rig


async def _request(rig, lease):
    async with rig.block(lease) as conn:
        await rig.backend.wire.exchange(conn.wire, rig.trial.stall)


def fork(trial, side):
    """The main thread forks again and again, holding a lease. The parent never notices."""

    async def caller(random):
        for _ in trial.laps():
            await _request(rig, await rig.borrow())

    def forker():
        for _ in trial.laps():
            lease = side.run(rig.borrow())
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()
            if not child:
                _live_as_child(rig, lease)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            require(not status, f"a forked child ended with status {status}; see its output above")
            side.run(_request(rig, lease))
            trial.count("forks")

    with _served_rig(trial, side) as (_, rig):
        rig.crowd(caller, meanwhile=forker)
        broken = rig.pool.metrics().recycle_failures
        require(not broken, f"{broken} of the parent's sockets were disturbed")


def _live_as_child(rig, inherited):
    trial = rig.trial

    async def release():
        await result(inherited.release())

    def live():
        rig.open_books()
        rig.side.run(release())
        gc.collect()
        metrics = rig.pool.metrics()
        require(metrics == Metrics(seconds=metrics.seconds), f"the child began with {metrics}")
        judges.final(rig)

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)  # a hang dumps the stacks, and kills
        signal.alarm(round(1.5 * trial.stall))
        trial.attempt(live)
        for failure in trial.failures:
            os.write(2, f"in a forked child: {failure}\n".encode())
        os._exit(bool(trial.failures))
    finally:
        os._exit(2)


def restart(trial, side):
    """The server drops everything, again and again. Only a request that overlaps that may fail."""

    async def caller(random):
        for _ in trial.laps():
            began = time.monotonic()
            try:
                lease = await rig.borrow()
                if lease.conn.uses == 1:  # it may come straight from an older dial, unchecked
                    began = min(began, lease.conn.dialled)
                await _request(rig, lease)
            except OSError as error:
                require(began <= server.up_since, f"{error!r} reached a caller after the restart")
            await side.sleep(random.uniform(0, 0.01))

    def restarter():
        for _ in trial.laps():
            time.sleep(trial.random.uniform(0.02, 0.08))
            server.restart(trial.random.choice((0, 0.01)))
            trial.count("restarts")

    with _served_rig(trial, side) as (server, rig):
        rig.crowd(caller, meanwhile=restarter)
        trial.count("rejected", rig.pool.metrics().recycle_failures)


def silence(trial, side):
    """The server stops answering dials, checks and requests, until every caller has timed out.

    So a caller who is stuck behind a hung call is never let off. The late replies are then sent.
    """
    timed_out = set()  # callers add themselves; the main thread clears it
    over = []

    async def caller(random):
        while not (over or trial.failures):
            try:
                lease = await rig.borrow(IMPATIENCE)
            except PoolTimeout:
                timed_out.add(random)
                continue
            async with rig.block(lease) as conn:
                try:
                    with lease.begin_op():
                        await rig.backend.wire.exchange(conn.wire, IMPATIENCE)
                except TimeoutError:
                    conn.unfit = "still owed a reply"

    def stuck():
        count = trial.threads - len(timed_out)
        return count and f"{count} callers never timed out while the server was silent"

    def silencer():
        try:
            for _ in trial.laps():
                time.sleep(trial.random.uniform(0.02, 0.1))
                server.silent = True
                timed_out.clear()
                trial.settle(stuck)
                server.silent = False
                trial.count("silences")
        finally:
            server.silent = False
            over.append(True)

    with _served_rig(trial, side, pings=trial.random.random() < 0.5) as (server, rig):
        rig.crowd(caller, meanwhile=silencer)
