"""What a forked child replaces, and what keeps our threads from harming it."""

from .lost_threads import safe_to_lose
from .process import (
    OnCollect,
    PerProcess,
    in_forked_child,
    keep_forever,
    process_mark,
    this_process,
)
from .quiesce import note_woken, quiesce, wait_until_asleep

__all__ = [
    "this_process", "process_mark", "PerProcess", "in_forked_child", "keep_forever", "OnCollect",
    "safe_to_lose", "note_woken", "quiesce", "wait_until_asleep",
]  # fmt: skip
