"""The flows that end a lease. Each starts with the lease in custody, and leaves it empty."""

from typing import Any

from .._engine import LeaseBase, now
from .._errors import PoolError
from .._runtime.tls import recover_from_tls
from .._state.records import Outcome
from .flow import Driver, Flow, log, report, wait_for
from .jobs import detach

CLOSE_WAIT = 1.0
"""Seconds that a caller waits for a close. One that takes longer goes on in the background."""


def give_back(driver: Driver, lease: LeaseBase[Any], commit: bool, error: object) -> Flow[None]:
    """The whole return. `error` is what left the `with` block, if anything did."""
    core, hooks, conn = driver.core, driver.hooks, lease._entry.conn
    try:
        if error is not None:
            recover_from_tls(error)
        if commit and hooks.commit is not None:
            if lease._ops:
                log.warning("pool %r: not committed, as an operation is open", driver.config.name)
            else:
                try:
                    yield hooks.commit(conn)
                except Exception as failure:
                    yield from give_back(driver, lease, False, failure)
                    raise
        if error is not None and not isinstance(error, Exception):
            core.discard(lease, True, None)  # let an interruption go on at once
        elif lease._ops or (error is not None and not _survives(driver, conn, error)):
            yield from discard(driver, lease, poisoned=True)
        elif not core.gate.usable(lease._entry, now()):
            yield from discard(driver, lease)
        else:
            fault = None
            try:
                if hooks.reset is not None:
                    yield hooks.reset(conn)
            except Exception as failure:
                fault = failure
            yield from after_reset(driver, lease, fault)
    except BaseException:
        core.discard(lease, True, None)
        raise


def after_reset(driver: Driver, lease: LeaseBase[Any], fault: BaseException | None) -> Flow[None]:
    """The rest of a return. `fault` is what `reset` raised, if anything."""
    core = driver.core
    try:
        if fault is not None:
            if not isinstance(fault, Exception):
                raise fault
            core.count("reset_failures")
            report(driver, "reset", fault)
            yield from discard(driver, lease)
        elif core.put_back(lease):
            if detach(driver, lease._entry):
                core.put_back(lease)
            else:
                yield from discard(driver, lease)
        driver.do_chores(lease._shard)
    except BaseException:
        core.discard(lease, True, None)
        raise


def discard(driver: Driver, lease: LeaseBase[Any], *, poisoned: bool = False) -> Flow[None]:
    outcome = Outcome(driver.bell())
    driver.core.discard(lease, poisoned, outcome)
    yield from wait_for(driver, lease._shard, outcome, now() + CLOSE_WAIT)


def return_for_another(
    driver: Driver, lease: LeaseBase[Any], commit: bool, error: object, outcome: Outcome
) -> Flow[None]:
    """A background job: the return, on the owner's thread or loop, of a lease released elsewhere.

    `outcome.pending` is set while the releaser is there to be told of a failed commit.
    """
    failure: BaseException | None = None
    try:
        yield
        yield from give_back(driver, lease, commit, error)
    except Exception as raised:
        failure = raised
    except BaseException:
        driver.core.discard(lease, False, None)
        if commit and driver.hooks.commit is not None:
            failure = PoolError("not committed: the connection's thread or loop has ended")
        raise
    finally:
        if failure is not None and not outcome.pending:
            report(driver, "the commit of a lease that was released elsewhere", failure)
        outcome.error, outcome.pending = failure, 0
        outcome.bell.ring()


def give_away(driver: Driver, lease: LeaseBase[Any], *, leaked: bool) -> bool:
    """Leave the connection to its holder for good. Says whether the lease still had one."""
    entry = lease._entry
    if entry is None or driver.core.forget(lease, leaked) is False:
        return False
    try:
        driver.hooks.manager.disown(entry.conn)
    except Exception as failure:
        report(driver, "disown", failure)
    return True


def collected(driver: Driver, lease: LeaseBase[Any]) -> None:
    """Account for a lease that was dropped with its connection in it."""
    if not lease._claim():  # a return or a checkout was cut short
        driver.core.discard(lease, True, None)
    elif give_away(driver, lease, leaked=True):  # the connection may still be in use
        log.warning(
            "pool %r: a lease was collected without being released, so its connection has leaked; "
            "use `%s pool.acquire() as conn:`, or keep the lease and release it",
            driver.config.name,
            "async with" if driver.mobility.on_loops else "with",
        )


def _survives(driver: Driver, conn: object, error: object) -> bool:
    try:
        return bool(driver.hooks.manager.survives(conn, error))
    except Exception as failure:
        report(driver, "survives", failure)
        return False
