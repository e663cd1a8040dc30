"""A prometheus-client collector. It reads pools when scraped, and adds nothing to a checkout."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shardpool import Metrics, ThreadPoolMetrics
from shardpool.adapters import WorkerGroup

from .._exporters.figures import Reading, ThreadReading
from .._exporters.registry import Registry
from ._families import AnyReading, families

__all__ = ["PoolCollector"]


class PoolCollector(Collector):
    """Publishes the `Metrics` of pools as `shardpool_*`, with each pool's name in the label `pool`.

    Those of a `ThreadPool` appear as `shardpool_threadpool_*`.

    Register one with a registry, and give it all the pools. It holds them weakly. A pool whose name
    another open pool already has appears as `name#2`. In a pool's place it takes an adapter's pool,
    a SQLAlchemy engine, a Redis client or a Django alias, and follows that to each new pool.

    Args:
        group: A name that the worker processes of one server share. A scrape of any then gives the
            figures of all, with the label `pid`. It needs Linux, and starts a thread.
    """

    def __init__(self, *pools: object, group: str | None = None) -> None:
        if not isinstance(group, str | None):
            raise TypeError(f"group must be a string, not {type(group).__name__}")
        self._registry = Registry()
        for pool in pools:
            self.add(pool)
        self._group = WorkerGroup(group, self._answer) if group else None

    def add(self, pool: object) -> None:
        """Publish one more pool. Adding it again does nothing."""
        self._registry.add(pool)

    def describe(self) -> Iterator[Metric]:
        """The families without samples, by which a registry refuses a second collector."""
        return families([], [])

    def collect(self) -> Iterator[Metric]:
        """Read each pool once."""
        own = self._read()
        if self._group is None:
            return families(["pool"], [([each.name], each) for each in own])
        by_pid = {pid: _decode(answer) for pid, answer in self._group.ask_others().items()}
        by_pid[os.getpid()] = own
        series = [([each.name, str(pid)], each) for pid in sorted(by_pid) for each in by_pid[pid]]
        return families(["pool", "pid"], series)

    def _read(self) -> list[AnyReading]:
        return [*self._registry.read(), *self._registry.read_thread_pools()]

    def _answer(self) -> bytes:
        return json.dumps([(*each[:-1], asdict(each.metrics)) for each in self._read()]).encode()


def _decode(answer: bytes) -> list[AnyReading]:
    """In a deploy it may come from another version, or be cut short as its worker ends."""
    try:
        return [_reading(*entry) for entry in json.loads(answer)]
    except ValueError:
        return []


def _reading(name: str, *rest: Any) -> AnyReading:
    *limits, figures = rest
    kind: Any = Metrics if limits else ThreadPoolMetrics
    metrics = kind(
        **{each.name: figures[each.name] for each in fields(kind) if each.name in figures}
    )
    if not limits:
        return ThreadReading(name, metrics)
    cap, budget = limits
    return Reading(name, cap, budget, metrics)
