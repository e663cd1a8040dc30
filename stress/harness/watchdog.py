"""Catches what no caller sees: hangs, and errors on background threads and loops."""

import asyncio
import faulthandler
import gc
import logging
import os
import sys
import threading
import traceback
from collections import defaultdict
from contextlib import contextmanager

from shardpool import PoolError
from shardpool._pools.runner import Overdue

from .backend import Fault

HUNG = 3
"""The exit status after a hang."""


class Interrupt(BaseException):
    """Stands for `KeyboardInterrupt`, so that a real one still stops the run."""


@contextmanager
def deadline(seconds, run):
    """If the block outlasts `seconds`, dump every stack and end the process."""
    timer = threading.Timer(seconds, _report_hang, (seconds, run))
    timer.daemon = True
    timer.start()
    # For a hang that stops all Python code, as one inside a stop-the-world pause does.
    faulthandler.dump_traceback_later(seconds + 10, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        timer.cancel()
        timer.join()


def _report_hang(seconds, run):
    try:
        print(f"HANG: not finished after {seconds:g} s", *run.failures, sep="\n", file=sys.stderr)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = defaultdict(list)  # each is shown once, with all who share it
        for ident, frame in sys._current_frames().items():
            stacks["".join(traceback.format_stack(frame))].append(names.get(ident, str(ident)))
        for task in gc.get_objects():
            if issubclass(type(task), asyncio.Task) and not task.done():
                stacks["".join(traceback.StackSummary.extract(_awaits(task)).format())].append(
                    task.get_name()
                )
        for stack, owners in stacks.items():
            print(f"\n{', '.join(owners)}:\n{stack}", end="", file=sys.stderr)
        sys.stderr.flush()
    finally:
        os._exit(HUNG)


def _awaits(task):
    coroutine = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


class _Listener(logging.Handler):
    def __init__(self, run):
        super().__init__()
        self._run = run

    def handle(self, record):  # not `emit`, which runs under a lock that a signal could leave held
        error = getattr(record, "error", None)
        if record.levelno >= logging.ERROR:
            self._run.fail(f"{record.name} logged: {self.format(record)}")
        elif not isinstance(error, Fault | OSError | Overdue | PoolError | None):
            self._run.blame(error)


@contextmanager
def overhearing(run):
    """Fail the run on any error that is only logged or printed, unless a workload caused it."""

    def unraisable(report):
        if not isinstance(report.exc_value, Interrupt):  # Python drops one that hits a finalizer
            run.blame(report.exc_value)

    listener, hooks = _Listener(run), (threading.excepthook, sys.unraisablehook)
    threading.excepthook = sys.unraisablehook = unraisable
    logging.root.addHandler(listener)
    try:
        yield
    finally:
        logging.root.removeHandler(listener)
        threading.excepthook, sys.unraisablehook = hooks
