"""Looks at a budget from outside, and changes nothing."""

import json
from collections import defaultdict
from contextlib import suppress
from time import monotonic
from typing import Any

from .._runtime import peers
from .file import BudgetFile, Record
from .joining import FOR_THE_COUNTS, FOR_THE_HOLDERS, in_use, listeners
from .location import Location
from .planner import is_alive


def survey(path: str) -> list[Record]:
    """The processes that use it. Raises `PoolError` if it is not a budget."""
    with _open(Location(path)) as file:
        key, moment = header.key if (header := file.header()) else b"", monotonic()
        return [
            record if record.is_watching(moment) else record._replace(waiting=0)
            for slot, record in file.records().items()
            if is_alive(file, key, slot, record)
        ]


def ask_pools(path: str, *, holders: bool) -> dict[int, list[Any]]:
    """By process id, what each pool says of itself. A process that does not answer is left out."""
    pools = defaultdict[int, list[Any]](list)
    with _open(location := Location(path)) as file:
        names, users = listeners(file=file), location.users() | {file.user}
    for pid, reply in peers.ask_all(names, users, FOR_THE_HOLDERS if holders else FOR_THE_COUNTS):
        with suppress(ValueError):  # it was cut short
            pools[pid] += json.loads(reply)
    return dict(pools)


def _open(location: Location) -> BudgetFile:
    try:
        return in_use(location)[0] or location.open()
    except OSError as error:
        raise location.refusal(error) from error
