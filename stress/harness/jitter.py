"""Pauses threads between lines of the package, so that races too narrow to meet by chance open."""

import sys
import time
from contextlib import contextmanager, nullcontext
from functools import wraps
from pathlib import Path

import shardpool

PACKAGE = str(Path(shardpool.__file__).parent)
TOOL = 4  # a `sys.monitoring` id that no standard tool claims


@contextmanager
def jitter(random, chance, longest):
    """Before each line, with this `chance`, sleep for up to `longest` seconds."""
    monitoring = sys.monitoring

    def before_line(code, line):
        if not code.co_filename.startswith(PACKAGE):
            return monitoring.DISABLE
        if random.random() < chance:
            time.sleep(random.uniform(0, longest))
        return None

    monitoring.use_tool_id(TOOL, "stress")
    monitoring.register_callback(TOOL, monitoring.events.LINE, before_line)
    monitoring.set_events(TOOL, monitoring.events.LINE)
    try:
        yield
    finally:
        monitoring.set_events(TOOL, 0)
        monitoring.free_tool_id(TOOL)


def jittery(workload):
    """Run half of a workload's runs with jitter."""

    @wraps(workload)
    def wrapped(run, mode):
        pace = run.random.choice((None, None, (0.003, 0.005), (0.02, 0.001)))
        with jitter(run.new_random(), *pace) if pace else nullcontext():
            workload(run, mode)

    return wrapped
