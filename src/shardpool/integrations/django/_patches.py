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


def _leave_atomic(block: Any, leave: Callable[..., None], kind: object, *exc_info: object) -> None:
    """After a database error that the block caught, Django rolls it back and says nothing."""
    wrapper = get_connection(block.using)
    if hasattr(wrapper, "_notice_fork"):
        wrapper._notice_fork()
    if (borrower := getattr(wrapper, "_borrower", None)) is None:
        return leave(block, kind, *exc_info)
    depth, cause = len(wrapper.atomic_blocks), borrower.failure
    wrote = depth in borrower.wrote_at
    borrower.wrote_at.discard(depth)
    can_undo = not wrapper.savepoint_ids or wrapper.savepoint_ids[-1] is not None
    undone = can_undo and (kind is not None or wrapper.needs_rollback)
    if wrote and not undone and depth > 1:
        borrower.wrote_at.add(depth - 1)
    try:
        leave(block, kind, *exc_info)
    finally:
        if not wrapper.needs_rollback:
            borrower.failure = None
    if wrote and undone and kind is None and cause is not None:
        said = str(cause).partition("\n")[0]
        raise TransactionManagementError(
            "not committed: the 'atomic' block's writes were rolled back after an error that it "
            f"caught, {type(cause).__name__}: {said}. Catch it outside an inner 'atomic' block"
        ) from cause
    return None


def _call_on_thread(call: Any, handle: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under ASGI, error pages run on the loop's shared threads, where no request ever ends."""
    try:
        return handle(call, *args, **kwargs)
    finally:
        if not call._thread_sensitive and call._executor is None:
            for wrapper in keeping_on_this_thread():
                if not wrapper.in_atomic_block:
                    wrapper.close()
