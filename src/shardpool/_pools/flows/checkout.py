"""The flow of an acquire that the hit path could not finish."""

import copy
import logging
from contextlib import suppress
from math import inf
from typing import Any

from ..._config import time_limit
from ..._core.connection import Connection, Form
from ..._core.shard import AnyLease, Shard
from ..._core.waiter import Waiter
from ..._engine import now
from ..._engine.states import IN_QUEUE, WaiterState
from ..._errors import PoolTimeout, TooManyWaiters
from ..._runtime import cancellation, stacks
from ..._runtime.cancellation import Cancellation, CancelledError
from ..runner import Flow, Overdue, Runner
from .jobs import attach, detach

CHECK_GRACE = 0.05
"""Seconds that a check gets however late it starts, so that `timeout=0` spares a sound one."""

SILENCE = 0.1
"""Seconds after which a check that times out has met silence, and not just a hurried caller."""

NO_QUEUE: float = type("NoQueue", (float,), {})(-1)
"""As a timeout, this very object means: wait for a dial, however long, but not for a return."""


def resolve_timeout(runner: Runner, timeout: object) -> float | None:
    if timeout is ...:
        return runner.config.acquire_timeout
    return NO_QUEUE if timeout is NO_QUEUE else time_limit("timeout", timeout, zero=True)


def checkout(
    runner: Runner,
    shard: Shard,
    timeout: float | None,
    started: float,
    lease: AnyLease | None,
    rejection: BaseException | None,
    waiter: Waiter | None,
) -> Flow[Any]:
    """Give a lease. One passed in is in custody; `rejection` is what its `recycle` raised."""
    state, job = runner.state, cancellation.current()
    if lease is None:
        runner.require_open()
        runner.run_owner_jobs(shard)
        lease = shard.lend() or shard.lease_type(shard)
    if waiter is None:
        waiter = Waiter(lease, runner.waker())
        if lease._connection is not None:
            waiter.set_state(WaiterState.GRANTED)
    waiter.since, wake = started, waiter.waker.wake
    hurried = timeout == 0 or timeout is NO_QUEUE
    if hurried:
        waiter.queues, waiter.takes_spare = timeout is not NO_QUEUE, False
    if timeout is not None and timeout is not NO_QUEUE:
        waiter.deadline = started + timeout
    try:
        if rejection is not None:
            _reject(runner, waiter, "recycle", rejection, started)
        if job is not None:
            job.add_callback(wake)
        while True:
            if waiter.state in IN_QUEUE:
                yield from _wait(runner, waiter, job)
            if job is not None and job.cancelled:
                raise CancelledError(f"pool {runner.config.name!r}: the caller's job was cancelled")
            if waiter.error is not None:
                if waiter.timed_out_at_limit and (holder := runner.longest.find()):
                    waiter.error.args = (f"{waiter.error}; the longest holder is {holder}",)
                raise own_copy(waiter.error) if waiter.error_is_shared else waiter.error
            if waiter.state == WaiterState.GRANTED:
                yield from _check(runner, waiter, lease._connection)
            if waiter.state in (WaiterState.GRANTED, WaiterState.DIALLED) and lease._hand_out():
                break
            if job is not None and job.cancelled:
                continue
            if hurried or not waiter.try_join():
                _ask_again(runner, waiter, patient=not hurried)
        if lease._connection.uses == 1 or runner.config.leak_timeout is not None:
            lease._connection.taken_at = lease._connection.uses, stacks.of_caller()
        if waiter.waits:
            runner.announce("waited", since=started)
        runner.run_owner_jobs(shard)
    except BaseException as error:
        state.give_up(waiter)
        if isinstance(error, PoolTimeout | TooManyWaiters):
            timed_out = isinstance(error, PoolTimeout)
            runner.announce("timed_out" if timed_out else "rejected", since=started, error=error)
        runner.run_owner_jobs(shard)
        raise
    finally:
        rejection = None  # or it, its traceback and this frame make a cycle
        if job is not None:
            job.remove_callback(wake)
    waiter.leave()
    return lease


def _ask_again(runner: Runner, waiter: Waiter, *, patient: bool) -> None:
    if waiter.state == WaiterState.REFUSED:
        return
    runner.require_open()
    runner.prepare()
    if patient and waiter.state == WaiterState.CHECKING and now() >= waiter.deadline:
        runner.state.look_again(waiter)
    else:
        runner.state.request(waiter)


def _wait(runner: Runner, waiter: Waiter, job: Cancellation | None) -> Flow[None]:
    while True:
        longest = runner.before_wait(waiter.shard, waiter.waker)
        if waiter.state not in IN_QUEUE or (job is not None and job.cancelled):
            return
        if (left := runner.state.dispatcher.look_at(waiter) - now()) > 0:
            yield waiter.waker.wait(min(left, longest))
        elif runner.state.lock.defunct():
            raise runner.state.closed_error()
        else:
            runner.state.look_again(waiter)
            runner.log_reports()


def _check(runner: Runner, waiter: Waiter, connection: Connection) -> Flow[None]:
    """Make the waiter's grant fit for use. If it is not, the waiter is left CHECKING."""
    recycle = runner.hooks.recycle
    if recycle is None and connection.form is Form.ATTACHED:
        return
    if not runner.state.flags.usable(connection, now()):
        return
    waiter.set_state(WaiterState.CHECKING)
    if connection.form is Form.MOVED and not detach(runner, connection):
        return
    hook, began = "attach", now()
    deadline = max(waiter.deadline, began + CHECK_GRACE)
    try:
        if connection.form is Form.DETACHED:
            yield runner.within(deadline, runner.step(attach(runner, connection)))
        if recycle is not None:
            hook = "recycle"
            left = None if waiter.deadline == inf else max(0.0, waiter.deadline - now())
            yield runner.within(deadline, recycle(connection.conn, waiter.lease._meta(left)))
    except Exception as error:
        _reject(runner, waiter, hook, error, began)
    else:
        waiter.set_state(WaiterState.GRANTED)


def _reject(runner: Runner, waiter: Waiter, hook: str, error: BaseException, began: float) -> None:
    waiter.set_state(WaiterState.CHECKING)
    if not isinstance(error, Exception):
        raise error
    waiter.lease._connection.closed_as = f"{hook}_failed"
    if hook == "recycle":
        silent = isinstance(error, TimeoutError | Overdue) and now() - began >= SILENCE
        runner.state.check_failed(waiter.lease._connection, began if silent else None)
    runner.report(hook, error, logging.INFO if hook == "recycle" else logging.WARNING)
    if isinstance(error, Overdue):
        waiter.deadline = -inf  # a loop's timer may be a little early
        runner.state.look_again(waiter)


def own_copy(error: BaseException) -> BaseException:
    """Raising an exception writes to it, so callers who share one would mix their tracebacks."""
    with suppress(Exception):  # not every exception can be rebuilt from its arguments
        twin = copy.copy(error)
        if type(twin) is type(error) and str(twin) == str(error):
            twin.__cause__, twin.__context__ = error.__cause__, error.__context__
            twin.__suppress_context__ = error.__suppress_context__
            return twin
    return error.with_traceback(None)  # or each caller would add to it without end
