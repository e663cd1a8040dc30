"""Every crew of the process: their work is finished at exit, and forgotten in a forked child."""

import threading
import weakref
from typing import Protocol

from .._process import in_forked_child, this_process


class Member(Protocol):
    def close(self) -> None: ...

    def join(self) -> None: ...

    def forget_inherited(self) -> None: ...


# Any thread adds, discards or copies, each in one atomic call.
_crews: set[weakref.ref[Member]] = set()
exiting = False  # set once, by the main thread, before it copies `_crews`


def enlist(crew: Member) -> None:
    _crews.add(weakref.ref(crew, _crews.discard))


def _living() -> list[Member]:
    return [crew for ref in _crews.copy() if (crew := ref()) is not None]


def _finish_at_exit() -> None:
    global exiting
    this_process()
    exiting = True
    crews = _living()
    for crew in crews:
        crew.close()
    for crew in crews:
        crew.join()


def _forget_inherited() -> None:
    global exiting
    exiting = False
    for crew in _living():
        crew.forget_inherited()


# `atexit` is too late: it runs after the interpreter has waited for the workers.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
in_forked_child(_forget_inherited)
