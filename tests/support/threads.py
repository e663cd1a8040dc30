"""Waiting for other threads, running scripts, and intruding on our own code."""

import contextlib
import gc
import itertools
import select
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.pages import ROOT

PATIENCE = 10  # seconds; only a failing test waits this long


def run_script(source, cwd=ROOT):
    """Run `source` in a new interpreter, which must end cleanly, and return what it printed."""
    # From 3.12 on, forking a process that has threads warns.
    flags = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]
    ended = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=50,
        cwd=cwd,
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stderr
    return ended.stdout.strip()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def collected(ref):
    # Without the GIL, an object that another thread dropped may linger until a collection.
    gc.collect()
    return ref() is None


def on_new_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    thread.join()
    return results[0]


def on_threads(count, work, meanwhile=lambda: None):
    """Run `work(0)` to `work(count - 1)` at once, each on a thread, and return their results."""
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as executor:
        futures = [executor.submit(run, index) for index in range(count)]
        meanwhile()
    return [future.result() for future in futures]


def wait_for_input(sock):
    assert select.select([sock], [], [], 10)[0], "nothing arrived"


def at_each_step(intrude):
    """Yield context managers, of which the nth calls `intrude` at our code's nth step in its block.

    A step is where a signal handler or the collector can run: on entering a function, and on coming
    back from a built-in. A `KeyboardInterrupt` from `intrude` ends at the block.
    """

    @contextlib.contextmanager
    def intruded(target):
        steps = itertools.count()

        def profile(frame, event, _):
            is_ours = frame.f_globals.get("__name__", "").startswith("shardpool.")
            if is_ours and event in ("call", "c_return") and next(steps) == target:
                reached.append(target)
                intrude()

        # A chance collection would add the steps of our callback, whose exceptions Python drops.
        collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(profile)
        try:
            yield
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            if collecting:
                gc.enable()

    reached = []
    for target in itertools.count():
        yield intruded(target)
        if target not in reached:
            return


class Blocker:
    """A job that keeps its worker busy until the `with` block ends."""

    def __init__(self, submit):
        self._started = threading.Event()
        self._released = threading.Event()
        self.future = submit(self._block)
        assert self._started.wait(PATIENCE)

    def _block(self):
        self._started.set()
        return self._released.wait(PATIENCE)

    def release(self):
        self._released.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()


class Thing:
    """Something to hold a weak reference to."""
