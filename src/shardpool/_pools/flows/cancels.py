"""Stops the queries of a job that has been cancelled.

A request to cancel travels apart from the query, so it may come too early or too late. For the
first, it is repeated while the lease lasts. For the second, the connection is never lent again, and
is closed only after the last request has been answered.

A connection names its `job` until its lease begins to end. The return clears that and then reads
`cancelled`; we read `cancelled` and then see that it is still set. So either we leave the
connection alone, or its return knows to close it.
"""

import threading

from ..._core.connection import Cancelling, Connection
from ..._core.waiter import CLOSE_WAIT
from ..._engine.states import ConnectionState
from ..._runtime.cancellation import Cancellation
from ..runner import Flow, Runner

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.25
"""Seconds between two requests. The pause doubles each time."""


def cancel_queries(runner: Runner) -> None:
    """Under the pool's lock: begin to cancel on each connection that a cancelled job holds."""
    for connection in runner.state.registry.connections():
        job = connection.job
        if job and job.cancelled and connection.job is job and connection.cancelling is None:
            cancel_query(runner, connection, job)


def cancel_query(runner: Runner, connection: Connection, job: Cancellation) -> None:
    """Under the pool's lock: see that at least one more request is sent."""
    if connection.cancelling is not None:
        connection.cancelling.owed = True
    elif connection.state != ConnectionState.CLOSING:
        job.interrupted = True
        connection.cancelling = cancelling = Cancelling()
        shard = runner.state.registry.shard(connection.home) if runner.mobility.on_loops else None
        runner.start_later("cancel", shard, _keep_cancelling(runner, connection, job, cancelling))


def _keep_cancelling(
    runner: Runner, connection: Connection, job: Cancellation, cancelling: Cancelling
) -> Flow[None]:
    finished, pause, failed = threading.Event(), FIRST_PAUSE, False

    def wait_until_finished() -> None:
        cancelling.wake()
        finished.wait(CLOSE_WAIT)

    try:
        yield
        cancelling.waker = waker = runner.waker()
        if not runner.mobility.on_loops:  # a lease may outlive the job, and serve its thread's next
            job.at_end.append(wait_until_finished)
        while (cancelling.owed or connection.job is job) and not job.ended:
            cancelling.owed = False
            try:
                yield runner.hooks.manager.cancel(connection.conn)
            except Exception as error:
                if not failed and connection.job is job:
                    runner.report("cancel", error)
                failed = True
            if connection.job is job:
                yield waker.wait(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
    finally:
        finished.set()
        runner.state.lock.run(_finish, connection, cancelling)


def _finish(connection: Connection, cancelling: Cancelling) -> None:
    connection.cancelling = None
    if cancelling.close is not None:
        cancelling.close()
