"""Who holds a budget's places, and who waits."""

from dataclasses import dataclass

from .location import Location
from .survey import survey


@dataclass(frozen=True)
class Process:
    pid: int
    limit: int
    held: int
    waiting: int


@dataclass(frozen=True)
class Status:
    path: str
    limit: int | None  # while any process is using it
    held: int
    waiting: int
    processes: list[Process]

    def __str__(self) -> str:
        if not self.processes:
            return f"{self.path}: no process is using it"
        lines = [f"{self.path}: {self.held} of {self.limit} held, {self.waiting} waiting", ""]
        lines.append(f"{'pid':>8} {'held':>6} {'waiting':>8} {'limit':>6}")
        lines += [f"{p.pid:>8} {p.held:>6} {p.waiting:>8} {p.limit:>6}" for p in self.processes]
        return "\n".join(lines)


def status(path: str) -> Status:
    """Read a budget's file, and change nothing. Raises `PoolError` if it is not one."""
    processes = [Process(r.pid, r.limit, r.held, r.waiting) for r in survey(path)]
    return Status(
        path=Location(path).path,
        limit=min((each.limit for each in processes), default=None),
        held=sum(each.held for each in processes),
        waiting=sum(each.waiting for each in processes),
        processes=sorted(processes, key=lambda each: each.pid),
    )
