"""The pool's books: its limits, its counters, and every connection that it answers for."""

from bisect import bisect_left
from dataclasses import fields
from itertools import islice
from math import inf
from typing import Any

from .._config import Config
from .._engine import now
from .._metrics import GAUGES, Metrics
from .._runtime.process import in_forked_child, keep_forever
from .records import PARKED, Entry, Shard

SKEW_SAMPLE = 32
"""How many connections a slow acquire looks at, for the `skewed` counter."""

_open: set[Entry] = set()
"""Every pool's connections. Held here, none is finalized as part of a cycle that the collector
finds, in a forked child, or at exit. Each pool adds and removes its own, one atomic call at a time.
"""
keep_forever(_open)


def _renew_open() -> None:
    global _open
    _open = set()
    keep_forever(_open)


in_forked_child(_renew_open)


class Ledger:
    """Guarded by the pool's lock."""

    def __init__(self, config: Config) -> None:
        self.max_total = config.max_total or inf
        self.max_connecting = config.max_connecting or inf
        self.entries: set[Entry] = set()  # from the end of the dial to the end of the close
        self.connecting = 0
        self.shards: dict[int, Shard] = {}  # by id: those that run, or still own something
        self.counts: dict[str, Any] = {
            field.name: field.default for field in fields(Metrics) if field.name not in GAUGES
        }
        self._wait_counts = list(self.counts["wait_counts"])
        self._started = now()
        self.dial_error: BaseException | None = None  # the last, until a dial succeeds

    @property
    def total(self) -> int:
        """The places in use: what the backend may be seeing from this pool."""
        return len(self.entries) + self.connecting

    @property
    def full(self) -> bool:
        return len(self.entries) + self.connecting >= self.max_total

    @property
    def may_dial(self) -> bool:
        connecting = self.connecting
        return len(self.entries) + connecting < self.max_total and connecting < self.max_connecting

    def count(self, counter: str, amount: float = 1) -> None:
        self.counts[counter] += amount

    def limit_for(self, shard: Shard) -> str:
        """The option that keeps a waiter of `shard` queued."""
        if shard.size >= shard.max_size:
            return "max_size"
        return "max_total" if self.full else "max_connecting"

    def count_waiters(self, limit: str, number: int) -> None:
        self.counts["waits"] += number
        self.counts[f"waits_at_{limit}"] += number

    def count_wait(self, seconds: float) -> None:
        self.counts["wait_seconds"] += seconds
        self._wait_counts[bisect_left(Metrics.WAIT_BOUNDS, seconds)] += 1

    def count_skew(self, shard: Shard) -> None:
        """Note if an acquire of `shard` goes short while another shard has a connection idle."""
        self.counts["skewed"] += any(
            entry.home > PARKED and entry.home != shard.id and not entry.leased
            for entry in islice(self.entries, SKEW_SAMPLE)
        )

    def admit(self, entry: Entry) -> None:
        self.entries.add(entry)
        _open.add(entry)
        self.count("created")

    def strike(self, entry: Entry, counter: str) -> None:
        """Free a connection's place, counting it as `closed` or `taken`."""
        self.entries.remove(entry)
        _open.discard(entry)
        self.count(counter)

    def drop_shard(self, shard: Shard) -> None:
        """Forget an ended shard that owns nothing, keeping what it counted."""
        if self.shards.pop(shard.id, None) is not None:
            self.count("acquires", shard.acquires)
            self.count("unparked", shard.unparked)
            shard.acquires = shard.unparked = 0

    def metrics(self, *, parked: int, waiting: int, pending: int) -> Metrics:
        figures = {**self.counts, "live": 0, "idle": 0, "parked": parked, "waiting": waiting}
        figures["pending"] = pending
        figures.update(wait_counts=tuple(self._wait_counts), seconds=now() - self._started)
        for shard in self.shards.copy().values():
            figures["live"] += shard.size - shard.reserved
            figures["idle"] += shard.idle_count
            figures["acquires"] += shard.acquires
            figures["unparked"] += shard.unparked
        return Metrics(**figures)
