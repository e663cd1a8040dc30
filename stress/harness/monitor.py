"""The backend's own record of its connections. It checks each event as it happens.

Dials and closes take the monitor's lock. A checkout writes only to its own connection, so the
monitor adds no ordering between threads that could hide a race.
"""

import threading
import time
from math import inf


class Conn:
    """Written by whoever holds `claim`."""

    def __init__(self, monitor, serial):
        self.monitor = monitor
        self.serial = serial  # dials that began before this one
        self.dialled = time.monotonic()
        self.claim = threading.Lock()  # never waited for: finding it taken is the violation
        self.user = None  # who has the claim
        self.unfit = None  # why it must never be handed out again
        self.uses = 0
        self.first_used = inf
        self.home = None  # the thread or loop that it is attached to, where that is known
        self.detached = False
        self.ended = False  # closed or taken
        self.shard = None  # the set that lists it as leased
        self.socket = None  # the real connection, if there is one

    def __repr__(self):
        return f"connection {self.serial}"


class _Local(threading.local):
    def __init__(self):
        self.leased = set()


class Monitor:
    """`place` names the caller's thread or loop. If `pinned`, only its home may touch a connection;
    if `moves`, it changes homes only by `detach` and `attach`.
    """

    def __init__(self, fail, config, place=threading.get_ident, *, pinned=False, moves=False):
        self._fail = fail
        self._place, self._pinned, self._moves = place, pinned, moves
        self._max_total = config.max_total or inf
        self._max_connecting = config.max_connecting or inf
        self._max_size = config.max_size or inf
        self._max_uses = config.max_uses or inf
        self._max_lifetime = config.max_lifetime or inf
        self._local = _Local()
        self.unseen_leaks = lambda: 0  # set before use, where signals can drop a lease unseen
        self._lock = threading.Lock()  # guards all that follows
        self.open = set()  # from the end of the dial to the end of the close
        self.dials = self.dialling = self.opened = self.closed = self.taken = 0
        self.retired_below = 0  # a serial; read without the lock
        self._past_uses = 0

    @property
    def checkouts(self):
        with self._lock:
            return self._past_uses + sum(conn.uses for conn in self.open)

    def expected_metrics(self):
        """What a pool at rest must report. `held` stands for `live + parked`."""
        leaks = self.unseen_leaks()
        with self._lock:
            return {
                "created": self.opened,
                "closed": self.closed,
                "taken": self.taken + leaks,
                "held": len(self.open) + self.dialling - leaks,
            }

    # Opening and closing

    def begin_dial(self):
        with self._lock:
            conn = Conn(self, self.dials)
            self.dials += 1
            self.dialling += 1
            dialling, total = self.dialling, self.dialling + len(self.open)
        if dialling > self._max_connecting:
            self._fail(f"{dialling} dials at once, with max_connecting={self._max_connecting}")
        if total > self._max_total and total - self.unseen_leaks() > self._max_total:
            self._fail(f"{total} connections at once, with max_total={self._max_total}")
        if self._pinned:
            conn.home = self._place()
        return conn

    def end_dial(self, conn, *, opened):
        with self._lock:
            self.dialling -= 1
            if opened:
                self.opened += 1
                self.open.add(conn)

    def strike(self, conn, *, taken=False):
        conn.unfit = "taken" if taken else "closed"
        conn.ended = True
        with self._lock:
            self.open.discard(conn)
            self._past_uses += conn.uses
            self.taken += taken
            self.closed += not taken

    def retire_all(self, invalidate):
        """Call `invalidate`. No acquire that starts later may get what had begun opening."""
        begun = self.dials
        invalidate()
        with self._lock:
            self.retired_below = max(self.retired_below, begun)

    # Using

    def enter(self, conn, user):
        """Give `conn` to a borrower or a hook, until `leave`."""
        if not conn.claim.acquire(False):
            self._fail(f"{conn} went to {user} while {conn.user} had it")
        conn.user = user
        if conn.monitor is not self:
            self._fail(f"{conn} went to {user} in a process that did not open it")
        if conn.ended:
            self._fail(f"{conn} went to {user} after it was {conn.unfit}")
        away = self._pinned and not conn.detached and conn.home != self._place()
        # The one exception: another loop may free the idle connection of a loop that has stopped.
        if away and not (
            user in ("detach", "disconnect") and getattr(conn.home, "winding_down", 0)
        ):
            self._fail(f"{conn} went to {user} away from its own thread or loop")

    def leave(self, conn):
        try:
            conn.claim.release()
        except RuntimeError:
            pass  # it had two users, which `enter` has reported

    def touch(self, conn):
        """A whole checkout, at the least cost: it checks only who else has or had `conn`."""
        self.enter(conn, "a borrower")
        conn.uses += 1
        if conn.unfit:
            self._fail(f"{conn} was handed out although it was {conn.unfit}")
        self.leave(conn)

    def lend(self, conn, retired_below, asked):
        """Judge a checkout. The last two arguments were read before the acquire began."""
        self.enter(conn, "a borrower")
        conn.uses += 1
        conn.first_used = min(conn.first_used, time.monotonic())
        if flaw := self._flaw(conn, retired_below, asked):
            self._fail(f"{conn} was handed out although it was {flaw}")
        conn.home = self._place()
        conn.shard = leased = self._local.leased
        leased.add(conn)
        if len(leased) > self._max_size:
            self._fail(f"one shard has {len(leased)} leases, with max_size={self._max_size}")

    def take_back(self, conn):
        """The borrower is about to end its lease."""
        conn.shard.discard(conn)
        self.leave(conn)

    def move(self, conn, *, detached):
        if conn.detached == detached:
            self._fail(f"{conn} was {'detached' if detached else 'attached'} twice running")
        conn.detached = detached
        conn.home = self._place() if self._pinned and not detached else None

    def _flaw(self, conn, retired_below, asked):
        if conn.serial < retired_below:
            return "invalidated"
        if conn.uses > self._max_uses:
            return "past max_uses"
        if asked - conn.first_used > self._max_lifetime:
            return "past max_lifetime"
        if conn.detached:
            return "detached"
        if self._moves and conn.home not in (None, self._place()):
            return "moved without detach and attach"
        return conn.unfit
