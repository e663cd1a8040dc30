"""The workers of every pool: their work is finished at exit, and forgotten in a forked child."""

import threading
import weakref
from typing import Protocol

from .._runtime.process import in_forked_child, this_process


class Member(Protocol):
    def close(self) -> None: ...

    def join(self) -> None: ...

    def disown(self) -> None: ...


# Any thread adds, discards or copies, each in one atomic call.
_living_workers: set[weakref.ref[Member]] = set()
exiting = False  # set once, by the main thread, before it copies `_living_workers`


def register(workers: Member) -> None:
    _living_workers.add(weakref.ref(workers, _living_workers.discard))


def _living() -> list[Member]:
    return [workers for ref in _living_workers.copy() if (workers := ref()) is not None]


def _finish_at_exit() -> None:
    global exiting
    this_process()
    exiting = True
    pools = _living()
    for workers in pools:
        workers.close()
    for workers in pools:
        workers.join()


def _forget_inherited() -> None:
    global exiting, _living_workers
    exiting = False
    for workers in _living():
        workers.disown()
    _living_workers = set()


# `atexit` is too late: it runs after the interpreter has waited for the workers.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
in_forked_child(_forget_inherited)
