"""The flows behind `warm()` and `close()`."""

from math import inf

from .._config import seconds
from .._engine import now
from .._state.records import Outcome, Shard, Ticket
from .checkout import CHECK_GRACE, require_open
from .flow import Driver, Flow, wait_for
from .returns import CLOSE_WAIT


def warm(driver: Driver, shard: Shard) -> Flow[None]:
    timeout = driver.config.acquire_timeout or inf
    outcome = Outcome(driver.bell())
    for _ in range(2 * driver.config.min_idle):  # a step can be undone, by `invalidate` or a thief
        require_open(driver)
        if not driver.core.warm(shard, outcome):
            break
        deadline = now() + timeout
        if not (yield from wait_for(driver, shard, outcome, deadline)):
            ticket = Ticket(shard, shard.lease_type(shard), outcome.bell, deadline)
            driver.core.warm_timed_out(ticket)
            outcome.error = ticket.error
        if outcome.error is not None:
            raise outcome.error
    require_open(driver)


def drain(driver: Driver, own: Shard | None) -> Flow[None]:
    prompt = Outcome(driver.bell())
    driver.core.drain(own, prompt)
    yield from wait_for(driver, own, prompt, now() + CLOSE_WAIT)


def resolve_wait(wait: object) -> float | None:
    if wait is None:
        return None
    checked = seconds("wait", wait, zero=True)
    return inf if checked is None else checked


def close(driver: Driver, own: Shard | None, wait: float | None) -> Flow[bool]:
    """Close the pool. Says whether all its connections are closed by the time this returns."""
    started = now()
    prompt, whole = Outcome(driver.bell()), Outcome(driver.bell())
    driver.shut(own, prompt, whole)
    patience = CLOSE_WAIT if wait is None else max(wait, CHECK_GRACE)
    yield from wait_for(driver, own, prompt, started + min(patience, CLOSE_WAIT))
    return (yield from wait_for(driver, own, whole, started + (wait or 0)))
