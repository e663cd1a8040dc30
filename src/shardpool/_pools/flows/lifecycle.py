"""The flows behind `warm()`, `wait()` and `close()`."""

from collections.abc import Callable, Iterator
from contextvars import copy_context
from math import inf

from ..._config import time_limit
from ..._core.backend import PACE
from ..._core.shard import Shard
from ..._core.waiter import CLOSE_WAIT, Completion, Dial
from ..._engine import now
from ..runner import Flow, Runner
from .checkout import CHECK_GRACE, own_copy


def warm(runner: Runner, shard: Shard) -> Flow[None]:
    state, context = runner.state, copy_context()
    for _ in range(2 * runner.config.min_idle):  # a step can be undone, by `invalidate` or a thief
        deadline, step = now() + (runner.config.acquire_timeout or inf), None
        for pause in _pauses(runner, shard):
            step = state.warm(shard, context) if step is None else step
            if isinstance(step, bool) or (step is not None and step.ended):
                break
            if now() >= deadline:
                raise state.warm_timed_out() or state.closed_error()
            yield pause()
        if isinstance(step, Dial) and step.error is not None:
            raise step.error
        if not step:
            break
    runner.require_open()


def await_total(runner: Runner, timeout: float | None) -> Flow[None]:
    started = now()
    for pause in _pauses(runner, None):
        answer = runner.state.await_total(started, inf if timeout is None else started + timeout)
        if isinstance(answer, BaseException):
            raise own_copy(answer)
        if answer:
            return
        yield pause()


def _pauses(runner: Runner, shard: Shard | None) -> Iterator[Callable[[], object]]:
    """For a caller that looks again and again, as one at start-up gains nothing by haste."""
    waker, longest = runner.waker(), 0.0005

    def pause() -> object:
        return waker.wait(min(longest, runner.before_wait(shard, waker)))

    while True:
        runner.require_open()
        runner.prepare()
        yield pause
        longest = min(2 * longest, PACE / 4)


def drain(runner: Runner, own: Shard | None) -> Flow[None]:
    prompt = Completion(runner.waker())
    runner.state.drain(own, prompt)
    yield from runner.wait_for(own, prompt, now() + CLOSE_WAIT)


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
    yield from runner.wait_for(own, prompt, started + min(patience, CLOSE_WAIT))
    return (yield from runner.wait_for(own, whole, started + (wait or 0)))
