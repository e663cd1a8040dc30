"""Who holds a budget's places, and who waits. The file has the places; each process, the rest."""

from dataclasses import dataclass, fields
from typing import Any

from .._budget.location import Location
from .._budget.survey import ask_pools, survey
from .holders import Holder


@dataclass(frozen=True)
class ProcessStatus:
    pid: int
    held: int
    idle: int | None  # None if it did not answer, as is `leased`
    leased: int | None
    waiting: int
    limit: int


@dataclass(frozen=True)
class Status:
    path: str
    limit: int | None  # while any process is using it
    held: int
    waiting: int
    processes: list[ProcessStatus]
    holders: dict[int, list[Holder]]  # by process id, if they were asked for

    def __str__(self) -> str:
        if not self.processes:
            return f"{self.path}: no process is using it"
        lines = [f"{self.path}: {self.held} of {self.limit} held, {self.waiting} waiting", ""]
        rows = [vars(self.processes[0]), *(vars(each).values() for each in self.processes)]
        lines += ["".join(f"{'?' if cell is None else cell:>9}" for cell in row) for row in rows]
        for pid, holders in self.holders.items():
            lines += ["", f"process {pid}:"] if holders else []
            lines += [_printable(f"  pool {each.pool!r}: {each}") for each in holders]
        return "\n".join(lines)


def status(path: str, *, holders: bool = False) -> Status:
    """Look at a budget, and change nothing. Raises `PoolError` if it is not one."""
    records = sorted(survey(path), key=lambda record: record.pid)
    answers = ask_pools(path, holders=holders)

    def total(pid: int, figure: str) -> int | None:
        return sum(pool[figure] for pool in answers[pid]) if pid in answers else None

    return Status(
        path=Location(path).path,
        limit=min((each.limit for each in records), default=None),
        held=sum(each.held for each in records),
        waiting=sum(each.waiting for each in records),
        processes=[
            ProcessStatus(
                r.pid, r.held, total(r.pid, "idle"), total(r.pid, "leased"), r.waiting, r.limit
            )
            for r in records
        ],
        holders={pid: _holders(answers[pid]) for pid in sorted(answers) if holders},
    )


def _holders(pools: list[Any]) -> list[Holder]:
    """The longest first. In a deploy, another version may give fields that this one lacks."""
    names = {each.name for each in fields(Holder)}
    given = [holder for pool in pools for holder in pool["holders"]]
    found = [Holder(**{name: each[name] for name in names & each.keys()}) for each in given]
    return sorted(found, key=lambda holder: -holder.seconds)


def _printable(text: str) -> str:
    """A file's name must not be able to command the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
