"""Shares out a database's options between the PyMySQL manager and the `Pool`."""

from typing import Any

from shardpool.integrations._pool_options import RENAMED, within_limits

_FOR_MANAGER = "check", "reset", "clean_session", "ping_after"


def split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the manager's keywords and the pool's. Of two names for one option, ours wins."""
    for_pool = dict(options)
    for_manager = {name: for_pool.pop(name) for name in _FOR_MANAGER if name in for_pool}
    if for_pool.get("max_waiting") == 0:  # which to psycopg_pool means no limit
        for_pool["max_waiting"] = None
    if least := for_pool.pop("min_size", None):
        kept = within_limits(least, for_pool["max_total"], for_pool.get("budget"))
        for_pool.setdefault("min_total", kept)
    for theirs, ours in RENAMED.items():
        if theirs in for_pool:
            for_pool.setdefault(ours, for_pool.pop(theirs))
    return for_manager, for_pool | {"max_size": None}
