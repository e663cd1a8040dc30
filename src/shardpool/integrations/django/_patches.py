"""Two moments that Django tells no backend of. Nothing changes for a database without our pool."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

from asgiref.sync import SyncToAsync
from django.db.transaction import Atomic, TransactionManagementError, get_connection

from shardpool.integrations.django._borrower import keeping_on_this_thread


def apply() -> None:
    Atomic.__exit__ = partialmethod(_leave_atomic, Atomic.__exit__)
    handler: Any = partialmethod(_call_on_thread, SyncToAsync.thread_handler)
    SyncToAsync.thread_handler = handler  # type: ignore[method-assign]


def _leave_atomic(block: Any, leave: Any, kind: Any, error: Any, trace: Any) -> None:
    """After an error that the block caught, Django rolls it back and says nothing."""
    wrapper = get_connection(block.using)
    if hasattr(wrapper, "_notice_fork"):
        wrapper._notice_fork()
    if (borrower := getattr(wrapper, "_borrower", None)) is None:
        leave(block, kind, error, trace)
        return
    depth, doomed = len(wrapper.atomic_blocks), wrapper.needs_rollback
    wrote = depth in borrower.wrote_at
    borrower.wrote_at.discard(depth)
    cause = wrapper.rollback_exc or error
    try:
        leave(block, kind, error, trace)
    finally:
        wrapper.rollback_exc = cause if wrapper.needs_rollback else None
    if wrote and kind is None and doomed and cause is not None:
        _raise_not_committed(cause)
    if wrote and kind is None and not doomed and depth > 1:
        borrower.wrote_at.add(depth - 1)


def _raise_not_committed(cause: BaseException) -> None:
    while isinstance(cause, TransactionManagementError) and cause.__cause__:
        cause = cause.__cause__
    said = str(cause).partition("\n")[0]
    raise TransactionManagementError(
        "not committed: the 'atomic' block's writes were rolled back after an error that it "
        f"caught, {type(cause).__name__}: {said}. Catch it outside an inner 'atomic' block"
    ) from cause


def _call_on_thread(call: Any, handle: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under ASGI, error pages run on the loop's shared threads, where no request ever ends."""
    try:
        return handle(call, *args, **kwargs)
    finally:
        if not call._thread_sensitive and call._executor is None:
            for wrapper in keeping_on_this_thread():
                if not wrapper.in_atomic_block:
                    wrapper.close()
