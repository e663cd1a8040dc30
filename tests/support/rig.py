"""One pool on a fake backend, its actors, and the check that follows every test."""

from shardpool import AsyncPool, Pool
from tests.support.actors import LoopActor, ThreadActor
from tests.support.backend import MOVES, Backend, make_manager
from tests.support.threads import PATIENCE, eventually

KINDS = {
    "threads": {},
    "hooked-threads": {"hooks": MOVES},
    "bound-threads": {"thread_bound": True},
    "loops": {"awaiting": True, "hooks": MOVES},
    "bound-loops": {"awaiting": True},
}
MOVABLE = ["threads", "hooked-threads", "loops"]
CAPPABLE = [*MOVABLE, "bound-loops"]


class Rig:
    def __init__(self, kind):
        self.kind = kind
        self.awaiting = kind.endswith("loops")
        self.backend = Backend()
        self.pool = None
        self._actors = []

    def start(self, actors=1, *, hooks=(), **options):
        """Make the pool, and give that many actors (or the one)."""
        traits = KINDS[self.kind]
        manager = make_manager(
            self.backend, **{**traits, "hooks": [*hooks, *traits.get("hooks", ())]}
        )
        self.pool = (AsyncPool if self.awaiting else Pool)(manager, **options)
        return self.actor() if actors == 1 else [self.actor() for _ in range(actors)]

    def actor(self, *, awaiting=False):
        kind = LoopActor if self.awaiting or awaiting else ThreadActor
        self._actors.append(kind(self.pool, self.backend))
        return self._actors[-1]

    def expect(self, **figures):
        """Wait for these metrics."""

        def actual():
            metrics = self.pool.metrics()
            return {name: getattr(metrics, name) for name in figures}

        try:
            eventually(lambda: actual() == figures)
        except AssertionError:
            raise AssertionError(f"expected {figures}, not {self.pool.metrics()}") from None

    def queue(self, actor, *timeout):
        """Start an acquire, and see it join the queue."""
        waiting = self.pool.metrics().waiting
        future = actor.start_acquire(*timeout)
        self.expect(waiting=waiting + 1)
        return future

    def at_rest(self):
        """Whether the pool's books balance, and agree with the backend's."""
        with self.backend.lock:
            quiet = not self.backend.running.total()
            dialled, still_open = len(self.backend.conns), len(self.backend.open)
        m = self.pool.metrics()
        kept = m.live + m.parked + m.taken
        return quiet and m.created == dialled == m.closed + kept and still_open == kept

    def check(self):
        config, backend = self.pool.config, self.backend
        assert not backend.violations
        for cap in filter(None, [config.max_total, config.budget and config.budget.limit]):
            assert backend.peak_open <= cap + self.pool.metrics().taken
        if config.max_connecting is not None:
            assert backend.peak_dials <= config.max_connecting

    def finish(self):
        """Whatever the test did, a close must leave nothing open but what was taken."""
        if self.pool is None:
            return
        self.backend.heal()
        closer = self.actor()
        closer.do(self.pool.close)
        for actor in self._actors:
            if actor is not closer:
                actor.end()
        assert closer.do(self.pool.close, PATIENCE / 2), self.pool.metrics()
        closer.end()
        self.expect(live=0, idle=0, parked=0, waiting=0)
        eventually(self.at_rest)
        self.check()
