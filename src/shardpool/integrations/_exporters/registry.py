"""The pools that one exporter publishes, and the names under which it does."""

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from importlib import import_module
from itertools import chain, count
from typing import Any

from shardpool import AsyncKeyedPool, AsyncPool, KeyedPool, Pool, ThreadPool

_AnyPool = Pool[Any] | AsyncPool[Any] | ThreadPool
_Source = Callable[[], object]
"""Gives what the exporter was given, or None once that has gone. It is asked at each reading, as
an engine or a Django database may have replaced its pool."""


class ExportedPools:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # guards each replacement of the two below
        self._sources: tuple[_Source, ...] = ()
        self._names: dict[tuple[int, Hashable], str] = {}  # by a source's id, and a pool's key

    def add(self, given: object) -> None:
        source: _Source | None = None
        if isinstance(alias := getattr(given, "alias", given), str):
            source = partial(import_module("django.db").connections.__getitem__, alias)
        elif _unwrap(given) is not None:
            # `dispose()` drops a SQLAlchemy pool, but not its `latest`.
            source = weakref.ref(getattr(given, "latest", given))
        if source is None or _unwrap(source()) is None:
            raise TypeError(
                "expected a pool of shardpool's, or an engine, a client or a Django alias that "
                f"uses one, not {repr(given) if isinstance(given, str) else type(given).__name__}"
            )
        with self._lock:
            self._sources += (source,)
        self.named()

    def named(self) -> list[tuple[str, _AnyPool]]:
        """Each pool once. It keeps its name, and hands it on to a pool that replaces it."""
        targets = [(source, source()) for source in self._sources]
        places: dict[_AnyPool, tuple[int, Hashable]] = {}
        for source, target in targets:
            for key, pool in _pools_in(target).items():
                places.setdefault(pool, (id(source), key))
        gone = {id(source) for source, target in targets if target is None}
        with self._lock:
            self._sources = tuple(each for each in self._sources if id(each) not in gone)
            named = {
                (isinstance(pool, ThreadPool), self._names[place]): pool
                for pool, place in places.items()
                if place in self._names
            }
            for pool, place in places.items():
                if place not in self._names and not pool.closed:
                    named[_free_name(pool, named)] = pool
            self._names = {places[pool]: name for (_, name), pool in named.items()}
        return [(name, pool) for (_, name), pool in named.items()]


def _free_name(pool: _AnyPool, named: dict[tuple[bool, str], _AnyPool]) -> tuple[bool, str]:
    """A thread pool's metrics are apart, so it may share a name with a pool of connections."""
    wanted = pool.name if isinstance(pool, ThreadPool) else pool.config.name
    # One lone surrogate, as from a file name, would make a whole export fail to encode.
    wanted = wanted.encode(errors="backslashreplace").decode()
    names = chain([wanted], (f"{wanted}#{number}" for number in count(2)))
    keys = ((isinstance(pool, ThreadPool), name) for name in names)
    return next(key for key in keys if key not in named or named[key].closed)


def _unwrap(target: object) -> Any:
    """From an engine, a Redis client or a Django database to its adapter's pool, and to ours."""
    for name in ("pool", "connection_pool", "shardpool"):
        target = getattr(target, name, target)
    kinds = Pool, AsyncPool, ThreadPool, KeyedPool, AsyncKeyedPool
    return target if isinstance(target, kinds) else None


def _pools_in(target: object) -> dict[Hashable, _AnyPool]:
    if isinstance(pool := _unwrap(target), KeyedPool | AsyncKeyedPool):
        return dict(pool.pools)
    return {} if pool is None else {None: pool}
