"""Two moments that Django tells no backend of. Nothing changes for a database without our pool."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

from asgiref.sync import SyncToAsync
from django.db.transaction import Atomic, TransactionManagementError, get_connection

from shardpool.integrations.django._borrower import close_on_this_thread


def apply() -> None:
    Atomic.__exit__ = partialmethod(_leave_atomic, Atomic.__exit__)
    handler: Any = partialmethod(_call_on_thread, SyncToAsync.thread_handler)
    SyncToAsync.thread_handler = handler  # type: ignore[method-assign]


def _leave_atomic(block: Any, leave: Any, kind: Any, error: Any, trace: Any) -> None:
    """After a caught error or a `close()`, Django rolls the block back and says nothing."""
    wrapper = get_connection(block.using)
    if (wrote_at := getattr(wrapper, "_wrote_at", None)) is None:
        leave(block, kind, error, trace)
        return
    wrapper._notice_fork()
    depth, doomed = len(wrapper.atomic_blocks), wrapper.needs_rollback
    if doomed and depth == 1 and wrapper._borrower is not None:
        wrapper._borrower.note_unseen_writes()
    wrote = depth in wrote_at
    wrote_at.discard(depth)
    cause = wrapper.rollback_exc or error
    try:
        leave(block, kind, error, trace)
    finally:
        wrapper.rollback_exc = cause if wrapper.needs_rollback else None
    if wrote and kind is None and doomed and cause is not None:
        _raise_not_committed(cause)
    if wrote and kind is None and not doomed and depth > 1:
        wrote_at.add(depth - 1)


def _raise_not_committed(cause: BaseException) -> None:
    while isinstance(cause, TransactionManagementError) and cause.__cause__:
        cause = cause.__cause__
    said = str(cause).partition("\n")[0].rstrip(".")
    raise TransactionManagementError(
        f"not committed: the 'atomic' block's writes were rolled back at {type(cause).__name__}: "
        f"{said}. To go on after an error, catch it outside an inner 'atomic' block"
    ) from cause


def _call_on_thread(call: Any, handle: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under ASGI, error pages run on the loop's shared threads, where no request ever ends."""
    try:
        return handle(call, *args, **kwargs)
    finally:
        if not call._thread_sensitive and call._executor is None:
            close_on_this_thread()
