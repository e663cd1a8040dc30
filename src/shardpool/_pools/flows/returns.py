"""The flows that end a lease. Each starts with the lease in custody, and leaves it empty."""

from ..._core.shard import AnyLease
from ..._core.waiter import CLOSE_WAIT, Completion
from ..._engine import now
from ..._errors import PoolError
from ..._runtime.cancellation import CancelledError
from ..._runtime.tls import recover_from_tls
from ..runner import Flow, Runner, log
from .cancels import cancel_query
from .jobs import detach


def give_back(runner: Runner, lease: AnyLease, commit: bool, error: object) -> Flow[None]:
    """The whole return. `error` is what left the `with` block, if anything did."""
    state, hooks, conn = runner.state, runner.hooks, lease._connection.conn
    cancelled = lease._job is not None and lease._job.cancelled
    struck = cancelled and hooks.cancel is not None  # or it is about to be
    try:
        if error is not None:
            recover_from_tls(error)
            learn_from(runner, lease, error)
        if commit and hooks.commit is not None:
            try:
                if cancelled:
                    raise CancelledError("not committed: the job was cancelled")
                if lease._ops:
                    raise PoolError("not committed: an operation from begin_op() is still open")
                yield hooks.commit(conn)
            except Exception as failure:
                yield from give_back(runner, lease, False, failure)
                raise
        if error is not None and not isinstance(error, Exception):
            if struck:  # the borrower has gone, but its query may not have
                state.lock.run(cancel_query, runner, lease._connection, lease._job)
            state.discard(lease, "poisoned", None)  # let an interruption go on at once
        elif struck or lease._ops or not (error is None or runner.ask("survives", conn, error)):
            yield from discard(runner, lease, "poisoned")
        elif not state.flags.usable(lease._connection, now()):
            yield from discard(runner, lease)
        else:
            fault = None
            try:
                if hooks.reset is not None:
                    yield hooks.reset(conn)
            except Exception as failure:
                fault = failure
            yield from after_reset(runner, lease, fault)
    except BaseException:
        state.discard(lease, "poisoned", None)
        raise


def after_reset(
    runner: Runner, lease: AnyLease, fault: BaseException | None, *, leaves: bool = False
) -> Flow[None]:
    """The rest of a return. `fault` is what `reset` raised. If it `leaves`, another loop waits."""
    state = runner.state
    try:
        if fault is not None:
            if not isinstance(fault, Exception):
                raise fault
            if not (outdated := learn_from(runner, lease, fault)):
                runner.report("reset", fault)
            yield from discard(runner, lease, None if outdated else "reset_failed")
        elif leaves or state.put_back(lease):
            if not detach(runner, lease._connection):
                yield from discard(runner, lease)
            elif not (leaves and lease._hand_off_detached()):
                state.put_back(lease)
        runner.run_owner_jobs(lease._shard)
    except BaseException:
        state.discard(lease, "poisoned", None)
        raise


def discard(runner: Runner, lease: AnyLease, why: str | None = None) -> Flow[None]:
    completion = Completion(runner.waker())
    runner.state.discard(lease, why, completion)
    yield from runner.wait_for(lease._shard, completion, now() + CLOSE_WAIT)


def return_for_another(
    runner: Runner, lease: AnyLease, commit: bool, error: object, completion: Completion
) -> Flow[None]:
    """A background job: the return, on the owner's thread or loop, of a lease released elsewhere.

    `completion.pending` is set while the releaser is there to be told of a failed commit.
    """
    failure: BaseException | None = None
    try:
        yield
        yield from give_back(runner, lease, commit, error)
    except Exception as raised:
        failure = raised
    except BaseException:
        runner.state.discard(lease, None, None)
        if commit and runner.hooks.commit is not None:
            failure = PoolError("not committed: the connection's thread or loop has ended")
        raise
    finally:
        if failure is not None and not completion.pending:
            runner.report("the commit of a lease that was released elsewhere", failure)
        completion.error, completion.pending = failure, 0
        completion.waker.wake()


def give_away(runner: Runner, lease: AnyLease, *, leaked: bool) -> bool:
    """Leave the connection to its holder for good. Says whether the lease still had one."""
    connection = lease._connection
    if connection is None or runner.state.give_away(lease, leaked) is False:
        return False
    try:
        runner.hooks.manager.disown(connection.conn)
    except Exception as failure:
        runner.report("disown", failure)
    return True


def collected(runner: Runner, lease: AnyLease) -> None:
    """Account for a lease that was dropped with its connection in it."""
    held = True  # if in doubt, since the connection may still be in use
    try:
        if not (held := lease._claim()):  # a return or a checkout was cut short
            runner.state.discard(lease, "poisoned", None)
        leaked = held and give_away(runner, lease, leaked=True)
    except BaseException:  # a signal, and nothing comes after a finalizer
        if held:
            runner.state.give_away(lease, True)
        else:
            runner.state.discard(lease, "poisoned", None)
        raise
    if leaked:
        log.warning(
            "pool %r: a lease was collected without being released, so its connection has leaked; "
            "use `%s pool.acquire() as conn:`, or keep the lease and release it",
            runner.config.name,
            "async with" if runner.mobility.on_loops else "with",
        )


def learn_from(runner: Runner, lease: AnyLease, error: object) -> bool:
    """If a borrower's error shows that the connection is out of date, see that it is retired."""
    connection = lease._connection
    if connection is None or not isinstance(error, Exception):
        return False
    if outdated := runner.ask("outdated", connection.conn, error):
        runner.state.outdated(connection, error, outdated == "connection")
        runner.log_reports()
    return bool(outdated)
