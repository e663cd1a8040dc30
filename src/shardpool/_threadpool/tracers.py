"""Sentry, OpenTelemetry and other tracers wrap each job by patching the standard `submit`."""

from concurrent.futures import Future, ThreadPoolExecutor, thread
from contextlib import nullcontext
from types import FunctionType, SimpleNamespace
from typing import Any

from .engine.job import Call

_found: Any = vars(ThreadPoolExecutor)["submit"]
# None if a tracer came first. Then every job goes through the standard `submit`, which is harmless.
UNPATCHED = _found if type(_found) is FunctionType and _found.__globals__ is vars(thread) else None


class _Recorder(ThreadPoolExecutor):
    """Has just enough for the standard `submit`, and keeps the work item that it makes."""

    _broken = _shutdown = False
    _shutdown_lock: Any = nullcontext()
    _resolve_work_item_task = staticmethod(lambda *call: call)  # from 3.14

    def __init__(self, size: int, name: str) -> None:
        self.items: list[Any] = []
        self._work_queue: Any = SimpleNamespace(put=self.items.append, qsize=int)
        self._max_workers, self._thread_name_prefix = size, name

    def _adjust_thread_count(self) -> None:
        pass


def traced(size: int, name: str, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call that a standard pool of that size and name would have queued."""
    recorder = _Recorder(size, name)
    recorder.submit(fn, *args, **kwargs)
    if not recorder.items:  # a replacement, and no wrapper
        return fn, args, kwargs
    item = recorder.items[-1]
    call: Call = item.task if hasattr(item, "task") else (item.fn, item.args, item.kwargs)
    return (_run_for, (item.future, call), {}) if item.future._done_callbacks else call


def apply(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs)


def _run_for(future: Future[Any], call: Call) -> Any:
    """The tracer is waiting to hear from the future that it was given."""
    try:
        result = apply(*call)
    except BaseException as error:
        future.set_exception(error)
        raise
    future.set_result(result)
    return result
