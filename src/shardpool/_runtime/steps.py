"""Work that is written once for blocking and for `async` code.

A generator makes each call that may wait, yields the result, and gets back its value. Under
`run_steps` the call has then been made. Under `await_steps`, the result is awaited first.
"""

from collections.abc import Generator
from inspect import isawaitable
from typing import Any, TypeVar

T = TypeVar("T")

Steps = Generator[Any, Any, T]


def run_steps(steps: Steps[T]) -> T:
    """Run steps that block, and give their result."""
    result = None
    try:
        while True:
            result = steps.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    except BaseException:
        steps.close()  # a signal came between two steps
        raise


async def await_steps(steps: Steps[T]) -> T:
    """Run steps, awaiting each that can be awaited, and give their result."""
    try:
        step = next(steps)
        while True:
            try:
                result = await step if isawaitable(step) else step
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
