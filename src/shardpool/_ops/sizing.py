"""The arithmetic between a pool's per-thread options and what the backend sees."""

import re
from dataclasses import dataclass

from .. import _config as check
from .._budget.file import MOST_PLACES

_ADVICE = (
    "If the processes are on one host, give every pool budget=Budget({}, path=...) instead.\n"
    "A busy process can then use them all, and a deploy needs none set aside."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizing:
    """The answer of `sizing()`. `str()` shows the arithmetic."""

    max_size: int | None
    """The limit for each thread. None if it was not given, or if not even 1 would fit."""
    max_total: int | None
    """The cap for each process."""
    worst_case: int
    """The most connections that all the processes can hold together."""
    during_deploy: int
    """The same while old and new processes overlap."""
    steady_idle: int
    """The connections that `min_idle` keeps open in all the processes when there is no work."""
    steps: tuple[str, ...]
    """The arithmetic, a line for each figure."""
    notes: tuple[str, ...]
    """What to do about figures that do not fit."""
    budget: int | None = None
    """The limit of one `Budget` for all the processes, if a backend's `limit` was given."""

    def __str__(self) -> str:
        advice = [] if self.budget is None else [_ADVICE.format(self.budget)]
        return "\n\n".join(["\n".join(self.steps), *self.notes, *advice])


def sizing(
    *,
    threads: int,
    processes: int = 1,
    max_size: int | None = None,
    max_total: int | None = None,
    min_idle: int = 0,
    reservoir: int = 0,
    limit: int | None = None,
    reserved: int = 0,
    overlap: int | None = None,
) -> Sizing:
    """Work out what a pool asks of its backend, or the options that fit a backend.

    Give `max_size`, `max_total` or both to go forwards. Give `limit`, the connections that the
    backend allows, to go backwards; `reserved` of those are left for others.

    `threads` counts those of one process that use the pool (for an `AsyncPool`, the loops), and
    `processes` those on all hosts. `reservoir` is a capacity. `overlap` is how many more processes
    run during a deploy: by default as many again. Nonsense raises `ValueError` or `TypeError`.
    """
    threads = check.count("threads", threads, least=1)
    processes = check.count("processes", processes, least=1)
    max_size = check.limit("max_size", max_size)
    max_total = check.limit("max_total", max_total)
    min_idle = check.count("min_idle", min_idle, least=0)
    reservoir = check.count("reservoir", reservoir, least=0)
    limit = check.limit("limit", limit)
    reserved = check.count("reserved", reserved, least=0)
    overlap = processes if overlap is None else check.count("overlap", overlap, least=0)
    if (limit is None) == (max_size is None and max_total is None):
        raise ValueError(
            "give either the pool's max_size or max_total, to see what the backend will get, "
            "or the backend's limit, to have them worked out" + (", but not both" if limit else "")
        )
    if limit is None and reserved:
        raise ValueError("reserved is a part of the backend's limit, so it needs limit")

    steps: list[str] = []
    notes: list[str] = []

    def show(label: str, value: int, working: str) -> int:
        working = re.sub(r"\b1 (thread|process)e?s", r"1 \1", working)
        steps.append(f"{label:<16}{value:>6} = {working}")
        return value

    peak, at_peak = processes + overlap, f"({processes} processes + {overlap} overlapping)"
    if limit is not None:
        if reserved >= limit:
            raise ValueError(f"reserved ({reserved}) leaves nothing of the limit ({limit})")
        usable = show("usable", limit - reserved, f"limit {limit} - {reserved} reserved")
        if usable < peak:
            raise ValueError(
                f"{usable} usable connections are not even one each for {at_peak}: run fewer "
                "processes, overlap fewer in a deploy, or put a pooling proxy before the backend. "
                f"On one host, they can take turns under Budget({usable}, path=...)"
            )
        max_total = show("max_total", usable // peak, f"{usable} // {at_peak}")
        room = f"({max_total} - {reservoir} reservoir)" if reservoir else max_total
        working = f"{room} // {threads} threads"
        if max_total - reservoir >= threads:
            max_size = show("max_size", (max_total - reservoir) // threads, working)
        else:
            notes.append(
                f"max_size would fall below 1: {working}.\nLeave it alone and set "
                f"max_total={max_total}, under which the threads share connections."
            )

    bounds = {}
    if max_size is not None:
        parked = f" + {reservoir} reservoir" if reservoir else ""
        bounds[f"max_size {max_size} x {threads} threads{parked}"] = max_size * threads + reservoir
    if max_total is not None:
        bounds[f"max_total {max_total}"] = max_total
    lesser = "the lesser of " if len(bounds) > 1 else ""
    each = show("each process", min(bounds.values()), lesser + " and ".join(bounds))

    min_idle = min(min_idle, max_size or min_idle)
    idle, working = min_idle * threads, f"min_idle {min_idle} x {threads} threads"
    if idle > each:
        notes.append(f"{working} is above max_total, so some threads will keep fewer.")
        idle, working = each, f"max_total {each}"
    return Sizing(
        max_size=max_size,
        max_total=max_total,
        worst_case=show("worst case", each * processes, f"{each} x {processes} processes"),
        during_deploy=show("during a deploy", each * peak, f"{each} x {at_peak}"),
        steady_idle=show("steady idle", idle * processes, f"{working} x {processes} processes"),
        steps=tuple(steps),
        notes=tuple(notes),
        budget=None if limit is None else min(limit - reserved, MOST_PLACES),
    )
