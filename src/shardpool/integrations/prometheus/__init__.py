"""A prometheus-client collector. It reads pools when scraped, and adds nothing to a checkout."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shardpool.adapters import WorkerGroup

from .._exporters.figures import COUNTERS, GAUGES, Points, figures_of
from .._exporters.registry import ExportedPools

__all__ = ["PoolCollector"]

_Reading = tuple[dict[str, str], dict[str, Points]]  # a pool's labels, and its figures
_KINDS = (  # each with its families, and the endings of their samples' names
    ("gauge", GAUGES, [""]),
    ("counter", COUNTERS, ["_total"]),
    ("histogram", {"wait_seconds": "Time spent queued."}, ["_bucket", "_count", "_sum"]),
)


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
        self._registry, self._has_group = ExportedPools(), bool(group)
        for pool in pools:
            self.add(pool)
        # The number is that of the answer's format, which two releases in one deploy may not share.
        self._group = WorkerGroup(f"{group}/2", self._answer) if group else None

    def add(self, pool: object) -> None:
        """Publish one more pool. Adding it again does nothing."""
        self._registry.add(pool)

    def describe(self) -> Iterator[Metric]:
        """The families without samples, by which a registry refuses a second collector."""
        return _families([])

    def collect(self) -> Iterator[Metric]:
        """Read each pool once."""
        readings = self._read()
        for answer in self._group.ask_others().values() if self._group else ():
            with suppress(ValueError):  # It was cut short, as its worker ended.
                readings += json.loads(answer)
        return _families(readings)

    def _read(self) -> list[_Reading]:
        pid = {"pid": str(os.getpid())} if self._has_group else {}
        return [({"pool": name} | pid, figures_of(pool)) for name, pool in self._registry.named()]

    def _answer(self) -> bytes:
        return json.dumps(self._read()).encode()


def _families(readings: list[_Reading]) -> Iterator[Metric]:
    for kind, texts, suffixes in _KINDS:
        for name, text in texts.items():
            family = Metric(f"shardpool_{name}", text, kind)
            for (labels, figures), suffix in product(readings, suffixes):
                for value, own in figures.get(name + suffix.removesuffix("_total"), ()):
                    family.add_sample(family.name + suffix, labels | own, value)
            yield family
