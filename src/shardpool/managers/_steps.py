"""Work that is written once for a blocking driver and an `async` one.

A generator makes each call that may wait, and yields its result. With a blocking driver the call
has then been made. With an `async` one, the result is awaited before the generator goes on.
"""

import inspect
from collections.abc import Iterator

Steps = Iterator[object]


def run(steps: Steps) -> None:
    for _ in steps:
        pass


async def run_async(steps: Steps) -> None:
    for result in steps:
        if inspect.isawaitable(result):
            await result
