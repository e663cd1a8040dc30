"""The flows behind `warm()` and `close()`."""

from math import inf

from .._config import time_limit
from .._engine import now
from .._state.pacer import PACE
from .._state.shard import Shard
from .._state.waiter import CLOSE_WAIT, Completion
from .checkout import CHECK_GRACE, own_copy, require_open
from .flow import Flow, Runner, wait_for


def warm(runner: Runner, shard: Shard) -> Flow[None]:
    timeout = runner.config.acquire_timeout or inf
    completion = Completion(runner.waker())
    for _ in range(2 * runner.config.min_idle):  # a step can be undone, by `invalidate` or a thief
        deadline = now() + timeout
        if not (yield from _begin_step(runner, shard, completion, deadline)):
            break
        if not (yield from wait_for(runner, shard, completion, deadline)):
            completion.error = runner.state.warm_timed_out(shard)
        if completion.error is not None:
            raise completion.error
    require_open(runner)


def _begin_step(
    runner: Runner, shard: Shard, completion: Completion, deadline: float
) -> Flow[bool]:
    while True:
        require_open(runner)
        runner.prepare()
        if runner.state.warm(shard, completion):
            return True
        if not runner.state.warm_awaits_pace(shard):
            return bool(runner.state.warm(shard, completion))  # the pace may have ended between
        if now() >= deadline:
            raise runner.state.warm_timed_out(shard) or runner.state.refusals.closed()
        yield completion.waker.wait(min(PACE / 4, max(deadline - now(), 0)))


def await_total(runner: Runner, timeout: float | None) -> Flow[None]:
    """It looks again and again, since a readiness probe is rare and gains nothing by haste."""
    started, waker, pause = now(), runner.waker(), 0.001
    while True:
        require_open(runner)
        runner.prepare()
        if isinstance(answer := runner.state.await_total(started), BaseException):
            raise own_copy(answer)
        if answer:
            return
        late = timeout is not None and now() >= started + timeout
        if late and (error := runner.state.total_timed_out()):
            raise error
        yield waker.wait(pause := min(2 * pause, PACE / 4, runner.before_wait(None, waker)))


def drain(runner: Runner, own: Shard | None) -> Flow[None]:
    prompt = Completion(runner.waker())
    runner.state.drain(own, prompt)
    yield from wait_for(runner, own, prompt, now() + CLOSE_WAIT)


def resolve_wait(wait: object) -> float | None:
    if wait is None:
        return None
    checked = time_limit("wait", wait, zero=True)
    return inf if checked is None else checked


def close(runner: Runner, own: Shard | None, wait: float | None) -> Flow[bool]:
    """Close the pool. Says whether all its connections are closed by the time this returns."""
    started = now()
    prompt, whole = Completion(runner.waker()), Completion(runner.waker())
    runner.shut(own, prompt, whole)
    patience = CLOSE_WAIT if wait is None else max(wait, CHECK_GRACE)
    yield from wait_for(runner, own, prompt, started + min(patience, CLOSE_WAIT))
    return (yield from wait_for(runner, own, whole, started + (wait or 0)))
