"""The flows behind `warm()` and `close()`."""

from math import inf

from .._config import seconds
from .._engine import now
from .._state.shard import Shard
from .._state.waiter import CLOSE_WAIT, Completion
from .checkout import CHECK_GRACE, require_open
from .flow import Flow, Runner, wait_for


def warm(runner: Runner, shard: Shard) -> Flow[None]:
    timeout = runner.config.acquire_timeout or inf
    completion = Completion(runner.waker())
    for _ in range(2 * runner.config.min_idle):  # a step can be undone, by `invalidate` or a thief
        require_open(runner)
        if not runner.state.warm(shard, completion):
            break
        if not (yield from wait_for(runner, shard, completion, now() + timeout)):
            completion.error = runner.state.warm_timed_out(shard)
        if completion.error is not None:
            raise completion.error
    require_open(runner)


def drain(runner: Runner, own: Shard | None) -> Flow[None]:
    prompt = Completion(runner.waker())
    runner.state.drain(own, prompt)
    yield from wait_for(runner, own, prompt, now() + CLOSE_WAIT)


def resolve_wait(wait: object) -> float | None:
    if wait is None:
        return None
    checked = seconds("wait", wait, zero=True)
    return inf if checked is None else checked


def close(runner: Runner, own: Shard | None, wait: float | None) -> Flow[bool]:
    """Close the pool. Says whether all its connections are closed by the time this returns."""
    started = now()
    prompt, whole = Completion(runner.waker()), Completion(runner.waker())
    runner.shut(own, prompt, whole)
    patience = CLOSE_WAIT if wait is None else max(wait, CHECK_GRACE)
    yield from wait_for(runner, own, prompt, started + min(patience, CLOSE_WAIT))
    return (yield from wait_for(runner, own, whole, started + (wait or 0)))
