"""The flow of an acquire that the hit path could not finish."""

import logging
import sys
import traceback
from math import inf
from threading import get_ident
from typing import Any

from .._config import seconds
from .._engine import LeaseBase, now
from .._errors import PoolError
from .._state import lock
from .._state.records import Form, Loan, Shard, Ticket
from .flow import Driver, Flow, Overdue, report
from .jobs import attach, detach

CHECK_GRACE = 0.05
"""Seconds that a check gets however late it starts, so that `timeout=0` spares a sound one."""

UNCOUNTED_WAITS = 500
"""How many of the relay's waits may pile up before a caller has them counted."""

NO_QUEUE = -1.0
"""As a timeout, this very object means: wait for a dial, however long, but never for a return."""


def resolve_timeout(driver: Driver, timeout: object) -> float | None:
    if timeout is NO_QUEUE:
        return NO_QUEUE
    return (
        driver.config.acquire_timeout if timeout is ... else seconds("timeout", timeout, zero=True)
    )


def require_open(driver: Driver) -> None:
    """Refuse a call that could never be answered."""
    if driver.core.closed or driver.core.guard.defunct():
        raise driver.core.closed_error()
    if get_ident() in lock.locking:
        raise PoolError("a finalizer that interrupts a pool can release, but cannot acquire")


def checkout(
    driver: Driver,
    shard: Shard,
    timeout: float | None,
    lease: LeaseBase[Any] | None = None,
    rejection: BaseException | None = None,
    started: float | None = None,
) -> Flow[Any]:
    """Give a lease. One passed in is in custody; `rejection` is what its `recycle` raised."""
    core = driver.core
    deadline = inf if timeout is None or timeout is NO_QUEUE else (started or now()) + timeout
    if lease is None:
        if get_ident() in lock.locking:
            require_open(driver)
        if shard.summoned:
            driver.do_chores(shard)
        lease = shard.lend() or shard.lease_type(shard)
    ticket = Ticket(shard, lease, driver.bell(), deadline)
    ticket.queues = timeout is not NO_QUEUE
    ticket.insists = timeout == 0 or not ticket.queues
    try:
        if rejection is not None:
            _reject(driver, ticket, "recycle", rejection)
        while True:
            if lease._entry is not None and not ticket.checking:
                yield from _check(driver, ticket)
                if not ticket.checking and lease._hand_out():
                    break
            if ticket.checking and timeout and now() >= deadline:
                core.time_out(ticket)
            else:
                if not (core.relay.open and _join_relay(driver, ticket)):
                    require_open(driver)
                    core.request(ticket)
                if not ticket.answered:
                    yield from _wait(driver, ticket)
            if ticket.error is not None:
                raise ticket.error
        if driver.config.leak_timeout is not None:
            lease._entry.loan = Loan(now(), lease._entry.uses, _stack())
        if shard.summoned:
            driver.do_chores(shard)
    except BaseException:
        core.give_up(ticket)
        driver.do_chores(shard)
        raise
    finally:
        ticket.error = rejection = None  # or they, their tracebacks and this frame make a cycle
    del ticket.lease  # another thread may still refer to the ticket, and must not hide a leak
    return lease


def _join_relay(driver: Driver, ticket: Ticket) -> bool:
    """Join, if this is a newcomer with nothing to settle, and whose shard owns nothing."""
    shard, relay = ticket.shard, driver.core.relay
    if not shard.relays or shard.size or shard.busy or ticket.turn or ticket.insists:
        return False
    if not relay.join(ticket) or len(relay.waits) > UNCOUNTED_WAITS:
        driver.core.check_relay()
    return True


def _wait(driver: Driver, ticket: Ticket) -> Flow[None]:
    while True:
        if not ticket.relayed:
            driver.do_chores(ticket.shard, ticket.bell)
        if ticket.answered:
            return
        moment = now()
        if moment >= ticket.deadline:
            driver.core.time_out(ticket)
            if not ticket.answered:  # a returner has it in hand
                yield ticket.bell.wait(CHECK_GRACE)
        elif moment >= ticket.patient_until:
            driver.core.insist(ticket)
        else:
            yield ticket.bell.wait(min(ticket.deadline, ticket.patient_until) - moment)


def _check(driver: Driver, ticket: Ticket) -> Flow[None]:
    """Make the ticket's grant fit for use. If it is not, `ticket.checking` stays set."""
    lease, recycle = ticket.lease, None if ticket.fresh else driver.hooks.recycle
    entry = lease._entry
    if (recycle is None and entry.form is Form.ATTACHED) or not driver.core.gate.usable(
        entry, now()
    ):
        return
    ticket.checking = True
    if entry.form is Form.MOVED and not detach(driver, entry):
        return
    deadline = max(ticket.deadline, now() + CHECK_GRACE)
    hook = "attach"
    try:
        if entry.form is Form.DETACHED:
            yield driver.within(deadline, driver.step(attach(driver, entry)))
        if recycle is not None:
            hook = "recycle"
            left = None if ticket.deadline == inf else max(0.0, ticket.deadline - now())
            yield driver.within(deadline, recycle(entry.conn, lease._meta(left)))
    except Exception as error:
        _reject(driver, ticket, hook, error)
    else:
        ticket.checking = False


def _reject(driver: Driver, ticket: Ticket, hook: str, error: BaseException) -> None:
    ticket.checking = True
    if not isinstance(error, Exception):
        raise error
    if hook == "recycle":
        driver.core.count("recycle_failures")
    report(driver, hook, error, logging.INFO if hook == "recycle" else logging.WARNING)
    if isinstance(error, Overdue):
        driver.core.time_out(ticket)
        if ticket.error is not None:
            raise ticket.error


def _stack() -> str:
    """Where the caller is. Source lines are left out, as one might hold a password."""
    frames = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_globals.get("__name__", "").startswith("shardpool._")
    ]
    return "\n".join(reversed(frames))
