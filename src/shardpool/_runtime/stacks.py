"""Where threads and tasks are now. It reads no source line and no variable.

Without the GIL, reading the frames of running code can crash the process, even those that
`sys._current_frames()` gives. So a thread is read only while the interpreter holds all threads
still, and a task only by its own loop.
"""

import asyncio
import faulthandler
import gc
import os
import re
import sys
import sysconfig
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic, sleep
from traceback import walk_stack, walk_tb
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from .._engine import read_stacks
from .loops.thread import post

LOOP_PATIENCE = 0.1
"""Seconds that other loops get to say where their tasks are."""


class Call(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


Stack = list[Call]
"""The innermost call comes first."""


# Threads


def of_caller() -> Stack:
    return _walk(sys._getframe(1))


def of_error(error: BaseException) -> Stack:
    """The calls that it has left so far."""
    calls = [_call(frame)._replace(line=line) for frame, line in walk_tb(error.__traceback__)]
    return calls[::-1]


def of_threads() -> dict[int, Stack]:
    """By thread id. It pauses every thread for a moment, and leaves out any that it cannot read."""
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        return {thread: _walk(frame) for thread, frame in sys._current_frames().items()}
    stacks = defaultdict[int, Stack](list)
    with suppress(OSError):  # there may be no file to be had
        for thread, file, line, function in read_stacks() or _dumped_calls():
            stacks[thread].append(Call(file, line, function))
    return dict(stacks)


def thread_name(thread: int) -> str | None:
    """Unlike `threading.current_thread()`, it makes no record of a thread that C code started."""
    return getattr(threading._active.get(thread), "name", None)  # type: ignore[attr-defined]


def _walk(innermost: FrameType) -> Stack:
    return [_call(frame) for frame, _ in walk_stack(innermost)]


def _call(frame: FrameType) -> Call:
    return Call(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


_DUMPED = re.compile(r'^\w[\w ]+ 0x(\w+) |^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def _dumped_calls() -> Iterator[tuple[int, str, int, str]]:
    """For an engine that cannot read stacks. `faulthandler` shows the 100 newest threads."""
    if sys.version_info < (3, 13, 2):  # it did not yet stop the threads
        return
    for _ in range(5):
        with tempfile.TemporaryFile("w+", encoding="latin-1") as dump:
            faulthandler.dump_traceback(dump, all_threads=True)
            dump.seek(0)
            text = _ESCAPE.sub(lambda code: chr(int(code[0][2:], 16)), dump.read())
        if "<freed thread state>" not in text:  # it stops at a thread that is just starting
            break
        sleep(0.001)
    thread = 0
    for heading, file, line, function in _DUMPED.findall(text):
        if heading:
            thread = int(heading, 16)
        else:
            yield thread, file, int(line), function


# Tasks


def of_tasks(tasks: Iterable[asyncio.Task[Any]]) -> dict[asyncio.Task[Any], Stack]:
    """Those that are unfinished. One is left out if another keeps its loop from answering."""
    by_loop = defaultdict[asyncio.AbstractEventLoop, list[asyncio.Task[Any]]](list)
    for task in tasks:
        by_loop[task.get_loop()].append(task)
    stacks: dict[asyncio.Task[Any], Stack] = {}  # each loop adds its own, in one call

    def read(tasks: list[asyncio.Task[Any]], answered: threading.Event) -> None:
        own = asyncio.current_task()
        found = {task: of_caller() if task is own else _awaits(task) for task in tasks}
        stacks.update({task: stack for task, stack in found.items() if not task.done()})
        answered.set()

    asked = {}
    for loop, its_tasks in by_loop.items():
        answered = threading.Event()
        if loop is asyncio._get_running_loop():
            read(its_tasks, answered)
        elif loop.is_running() and post(loop, read, its_tasks, answered):
            asked[loop] = answered
    deadline = monotonic() + LOOP_PATIENCE
    blocked = [loop for loop, each in asked.items() if not each.wait(deadline - monotonic())]
    blockers = [(loop, asyncio.current_task(loop)) for loop in blocked]
    threads = of_threads() if blockers else {}
    for loop, blocker in blockers:
        if blocker in by_loop[loop] and (stack := threads.get(thread_of(loop) or 0)):
            stacks[blocker] = stack
    return stacks.copy()


def thread_of(loop: asyncio.AbstractEventLoop | None) -> int | None:
    """The thread that is running a loop, if the loop says."""
    return getattr(loop, "_thread_id", None)


_SUSPENDED = {
    CoroutineType: ("cr_frame", "cr_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
}


def _awaits(task: asyncio.Task[Any]) -> Stack:
    stack: Stack = []
    awaited: object = task.get_coro()
    while awaited is not None:
        if type(awaited) in _SUSPENDED:
            frame, awaited = (getattr(awaited, name) for name in _SUSPENDED[type(awaited)])
            stack += [_call(frame)] if frame else []
        else:  # such as what `anext` gives, which has no attribute for its generator
            wraps = gc.get_referents(awaited) if type(awaited).__module__ == "builtins" else []
            awaited = next((each for each in wraps if type(each) in _SUSPENDED), None)
    return stack[::-1]


# Whose code it is

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(threading.__file__) + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")
_PLUMBING = {
    "anyio", "asgiref", "asyncpg", "celery", "django", "fastapi", "flask", "gunicorn", "psycopg",
    "psycopg2", "pymysql", "redis", "sqlalchemy", "starlette", "uvicorn", "werkzeug",
}  # fmt: skip


def innermost(stack: Stack) -> Call | None:
    """The innermost call in the application's code; failing that, in an installed package's.

    None if it is all the standard library's or ours, as in a worker that has no job.
    """
    ranked = [(rank, depth) for depth, call in enumerate(stack) if (rank := _rank(call.file))]
    return stack[min(ranked)[1]] if ranked else None


def place(stack: Stack) -> str | None:
    """The same, as text."""
    return None if (call := innermost(stack)) is None else str(call)


def _rank(file: str) -> int | None:
    """1 for the application, and more for files that are less likely to be part of it."""
    if file.startswith((_OURS, "<frozen ")):
        return None
    if package := _INSTALLED.search(file):
        return 3 if package[1] in _PLUMBING else 2
    if file.startswith(_STANDARD):
        return None
    generated = file == "<string>" and hasattr(sys.modules.get("__main__"), "__file__")
    return 3 if generated or file.startswith(_SCRIPTS) else 1
