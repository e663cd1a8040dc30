"""What the sync and async drivers share: starting the core's jobs, and the timers."""

import sys
from abc import ABC, abstractmethod
from itertools import count
from math import inf
from threading import get_ident
from typing import Any, ClassVar

from .._config import Config
from .._engine import Ring, now
from .._flows import jobs
from .._flows.flow import Flow, Hooks, log
from .._manager import Meta
from .._runtime.loops import shared_loop
from .._runtime.ticker import Ticker
from .._state import lock
from .._state.idle import Mobility
from .._state.pool_state import Core
from .._state.records import Bell, Entry, Errand, Outcome, Shard

COARSE_ENOUGH = 10.0
"""Seconds from which an expiry may come a few milliseconds early, for a cheaper clock."""


class DrivenShard(Shard):
    """A shard that knows its driver."""

    def __init__(self, driver: "BaseDriver", lease_type: type[Any], loop: Any = None) -> None:
        config, hooks = driver.config, driver.hooks
        shortest_limit = min(config.max_lifetime or inf, config.idle_timeout or inf)
        super().__init__(
            id=next(driver.shard_ids),
            owner=get_ident(),
            loop=loop,
            gate=driver.core.gate,
            ring=driver.ring,
            parks=not driver.mobility.hooked,
            direct=config.leak_timeout is None,
            coarse=hooks.recycle is None and shortest_limit >= COARSE_ENOUGH,
            max_size=min(config.max_size or sys.maxsize, sys.maxsize),
            min_idle=min(config.min_idle, sys.maxsize),
            timeout=config.acquire_timeout and config.acquire_timeout * 1.0,  # a copy of its own
            lease_type=lease_type,
            meta_type=Meta,
            recycle=_own_copy(hooks.recycle),
            commit=_own_copy(hooks.commit),
            reset=_own_copy(hooks.reset),
            locking=lock.locking,
            mark=driver.core.guard.mark,
        )
        self.driver = driver
        self.ticker: Ticker | None = None  # set once, by the owner

    def settle(self) -> None:
        self.driver.core.settle(self)

    def stop_ticker(self) -> None:
        if self.ticker is not None:
            self.ticker.stop()


def _own_copy(hook: Any) -> Any:
    """Bind a method afresh, so that this thread shares one reference count fewer."""
    return hook.__func__.__get__(hook.__self__) if hasattr(hook, "__func__") else hook


class BaseDriver(ABC):
    """One pool in one process. A forked child gets a new one."""

    aborts: tuple[type[BaseException], ...] = (GeneratorExit,)
    shield: ClassVar[Any] = None

    def __init__(self, config: Config, hooks: Hooks, mobility: Mobility, ring: Ring | None) -> None:
        self.config = config
        self.hooks = hooks
        self.mobility = mobility
        self.ring = ring
        self.core = Core(config, mobility, ring, self, type(self).shield)
        self.shard_ids = count(1)  # `next` is atomic
        self._unstarted = [True]  # whoever pops it starts the pool-wide timers
        self._tickers: list[Ticker] = []

    @abstractmethod
    def current_shard(self) -> DrivenShard | None:
        """The caller's shard, if it has one."""

    @abstractmethod
    def bell(self) -> Bell: ...

    @abstractmethod
    def step(self, flow: Flow[None]) -> Any: ...

    @abstractmethod
    def within(self, deadline: float, step: Any) -> Any: ...

    @abstractmethod
    def do_chores(self, shard: Any, bell: Any = None) -> None: ...

    @abstractmethod
    def launch(self, kind: str, shard: Any, job: Flow[None]) -> None:
        """Run a primed job where `shard` allows (anywhere, if None); or close it, if nowhere."""

    def start(self, kind: str, shard: Shard | None, job: Flow[None]) -> None:
        next(job)
        self.launch(kind, shard, job)

    def start_dial(self, errand: Errand) -> None:
        self.start("dial", errand.shard, jobs.dial(self, errand, self.aborts))

    def start_detach(self, shard: Shard, entry: Entry, errand: Errand | None) -> None:
        self.start("detach", shard, jobs.fetch(self, shard, entry, errand))

    def start_close(
        self, shard: Shard | None, entry: Entry, errand: Errand | None, outcome: Outcome | None
    ) -> None:
        home = None if self.mobility.portable(entry) else shard
        self.start("close", home, jobs.close(self, entry, errand, outcome))

    def enrol(self, shard: DrivenShard) -> None:
        """Register a new shard, whose ticker is already running."""
        self.core.enrol(shard)
        if self.core.closed:  # too late for `shut` to have seen it
            shard.stop_ticker()
        elif self.ring is not None or self.config.leak_timeout is not None:
            self._keep_house()

    def retire(self, shard: DrivenShard, *, dead: bool) -> None:
        """End a shard, and see that whatever it leaves is still reaped."""
        if self.core.end(shard, dead) is not False and self.mobility.movable:
            self._keep_house()

    def shut(self, own: Shard | None, prompt: Outcome | None, whole: Outcome | None) -> None:
        shards: Any = self.core.close(own, prompt, whole)
        for shard in shards or ():
            shard.stop_ticker()
        self._stop_tickers()

    def _keep_house(self) -> None:
        """Start the timers for what no shard's own reaper covers."""
        try:
            self._unstarted.pop()
        except IndexError:
            return
        if self.core.closed:
            return
        config, loop = self.config, shared_loop()
        self._tickers.append(Ticker(loop, config.reap_interval, self.core.reap_common))
        if config.leak_timeout is not None:
            period = min(config.leak_timeout / 4, config.reap_interval)
            self._tickers.append(Ticker(loop, period, self._report_overdue))
        if self.core.closed:
            self._stop_tickers()

    def _stop_tickers(self) -> None:
        for ticker in self._tickers.copy():
            ticker.stop()

    def _report_overdue(self) -> None:
        assert self.config.leak_timeout is not None
        for loan in self.core.overdue_loans(self.config.leak_timeout) or ():
            log.warning(
                "pool %r: a lease has been held for %.3g s, past leak_timeout. Taken at:\n%s",
                self.config.name,
                now() - loan.since,
                loan.stack,
            )
