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

    sheet = _Sheet(threads, processes, overlap, reservoir)
    if limit is not None:
        max_total = sheet.fit_max_total(limit, reserved)
        max_size = sheet.fit_max_size(max_total)
    each = sheet.per_process(max_size, max_total)
    return Sizing(
        max_size=max_size,
        max_total=max_total,
        worst_case=sheet.show("worst case", each * processes, f"{each} x {processes} processes"),
        during_deploy=sheet.show("during a deploy", each * sheet.peak, f"{each} x {sheet.at_peak}"),
        steady_idle=sheet.steady_idle(min(min_idle, max_size or min_idle), each),
        steps=tuple(sheet.steps),
        notes=tuple(sheet.notes),
        budget=None if limit is None else min(limit - reserved, MOST_PLACES),
    )


class _Sheet:
    """Does the sums for one deployment, and writes each down."""

    def __init__(self, threads: int, processes: int, overlap: int, reservoir: int) -> None:
        self.threads = threads
        self.processes = processes
        self.reservoir = reservoir
        self.peak = processes + overlap
        self.at_peak = f"({processes} processes + {overlap} overlapping)"
        self.steps: list[str] = []
        self.notes: list[str] = []

    def show(self, label: str, value: int, working: str) -> int:
        working = re.sub(r"\b1 (thread|process)e?s", r"1 \1", working)
        self.steps.append(f"{label:<16}{value:>6} = {working}")
        return value

    def fit_max_total(self, limit: int, reserved: int) -> int:
        if reserved >= limit:
            raise ValueError(f"reserved ({reserved}) leaves nothing of the limit ({limit})")
        usable = self.show("usable", limit - reserved, f"limit {limit} - {reserved} reserved")
        if usable < self.peak:
            raise ValueError(
                f"{usable} usable connections are not even one each for {self.at_peak}: run fewer "
                "processes, overlap fewer in a deploy, or put a pooling proxy before the backend. "
                f"On one host, they can take turns under Budget({usable}, path=...)"
            )
        return self.show("max_total", usable // self.peak, f"{usable} // {self.at_peak}")

    def fit_max_size(self, max_total: int) -> int | None:
        room = f"({max_total} - {self.reservoir} reservoir)" if self.reservoir else max_total
        working = f"{room} // {self.threads} threads"
        if (max_size := (max_total - self.reservoir) // self.threads) >= 1:
            return self.show("max_size", max_size, working)
        self.notes.append(
            f"max_size would fall below 1: {working}.\nLeave it alone and set "
            f"max_total={max_total}, under which the threads share connections."
        )
        return None

    def per_process(self, max_size: int | None, max_total: int | None) -> int:
        bounds = []
        if max_size is not None:
            parked = f" + {self.reservoir} reservoir" if self.reservoir else ""
            working = f"max_size {max_size} x {self.threads} threads{parked}"
            bounds.append((max_size * self.threads + self.reservoir, working))
        if max_total is not None:
            bounds.append((max_total, f"max_total {max_total}"))
        values, workings = zip(*bounds, strict=True)
        lesser = "the lesser of " if len(bounds) > 1 else ""
        return self.show("each process", min(values), lesser + " and ".join(workings))

    def steady_idle(self, min_idle: int, most: int) -> int:
        each, working = min_idle * self.threads, f"min_idle {min_idle} x {self.threads} threads"
        if each > most:
            self.notes.append(f"{working} is above max_total, so some threads will keep fewer.")
            each, working = most, f"max_total {most}"
        working += f" x {self.processes} processes"
        return self.show("steady idle", each * self.processes, working)
