"""What a psycopg session is given when it opens, and how each return brings it back to that."""

from collections.abc import Callable
from typing import Any

from psycopg import Error, ProgrammingError

from shardpool import FastPath
from shardpool.adapters import PerProcess, SessionRules, Steps, flag, ping_threshold, watch
from shardpool.adapters.sql import CHANGES_SESSION
from shardpool.adapters.sql.postgresql import PostgreSQL
from shardpool.managers.psycopg._connection import disown, pgconn_of, track
from shardpool.managers.psycopg._liveness import deliver_notifications, require_at_rest
from shardpool.managers.psycopg._settings import Settings
from shardpool.managers.psycopg._tracking import DOOMED, Tracker

Hook = Callable[[Any], object] | None


class Baseline(Tracker):
    """Also what a return restores."""

    readable: Callable[[float], object]
    as_dialed: Settings
    configured: Settings


class Sessions(SessionRules):
    """The managers' base: applies `configure`, `reset`, `check` and `clean_session`."""

    def __init__(self, *rules: Any, lazy_begin: bool, ping_after: Any, awaited: bool) -> None:
        super().__init__(*rules, awaited=awaited)
        self._ping_after = ping_threshold(ping_after)
        self._lazy_begin = flag("lazy_begin", lazy_begin)
        self._catalog = PerProcess(PostgreSQL)

    def adopt(self, conn: Any) -> Steps[None]:
        """For an adapter that dials by itself: do all that `connect` does after the dial."""
        try:
            baseline = Baseline(self._catalog(), lazy_begin=self._lazy_begin)
            baseline.readable, baseline.as_dialed = watch(conn.fileno()), Settings(conn, whole=True)
            track(conn, baseline)
            yield from self._run_configure(conn)
            yield from self._settle(conn)
            self._outdated.opened(conn)
        except BaseException:
            disown(conn)
            conn.pgconn.finish()  # `close` could not be awaited in a task that is ending.
            raise

    def _settle(self, conn: Any) -> Steps[None]:
        """Take the session as it is now for what each borrower should find."""
        baseline: Baseline = conn._tracker
        baseline.forget_borrower()
        yield from _load_catalog(conn)
        if self._lazy_begin:
            level = yield from _ask(conn, "SHOW default_transaction_isolation")
            baseline.default_is_read_committed = level == "read committed"
        baseline.configured = Settings(conn, whole=self._clean is not False)
        baseline.session.clear()

    def fast_path(self, conn: Any) -> FastPath:
        skips = None if self.always_resets else is_untouched
        return FastPath(conn.fileno(), 0 if self.always_checks else self._ping_after, skips)

    def _run_check(self, conn: Any) -> Steps[None]:
        yield from _run_hook("check", self._check, conn)
        conn._tracker.forget_borrower()

    def _needs_reset(self, conn: Any) -> bool:
        """If it does not, it is now ready for its next borrower."""
        baseline: Baseline = conn._tracker
        if self.always_resets or baseline.session.effects & CHANGES_SESSION or not _is_idle(conn):
            return True
        if self._is_stale(baseline):
            return True
        baseline.forget_borrower()
        return False

    def _restore(self, conn: Any) -> Steps[None]:
        baseline: Baseline = conn._tracker
        require_at_rest(conn)
        pgconn, changed = pgconn_of(conn), baseline.session.changed or bool(baseline.held_cursors)
        if baseline.caught is not None:
            self._raise_if_outdated(conn, baseline.caught)
        if changed or conn._num_transactions or conn._tpc:
            yield conn.rollback()
        elif pgconn.transaction_status:  # `rollback` would also drop the prepared statements.
            yield conn.wait(conn._exec_command(b"ROLLBACK"))
        baseline.held_cursors.clear()
        if self._clean or (changed and self._clean is None):
            yield from self._start_afresh(conn)
        else:
            baseline.configured.restore(conn)
            if self._is_stale(baseline):
                yield from _load_catalog(conn)
        baseline.forget_borrower()
        yield from _run_hook("reset", self._reset, conn)
        baseline.forget_borrower()

    def _is_stale(self, baseline: Baseline) -> bool:
        """Whether the catalog is due to be read again, and anything depends on it."""
        return (self._clean is None or self._lazy_begin) and baseline.catalog.is_stale

    def _start_afresh(self, conn: Any) -> Steps[None]:
        yield conn.wait(conn._exec_command(PostgreSQL.CLEAN))
        deliver_notifications(conn)  # Or libpq would keep them for the next borrower.
        conn._notifies_backlog.clear()
        conn._prepared = type(conn._prepared)()  # The server has forgotten the statements.
        conn._tracker.as_dialed.restore(conn)
        conn._tracker.forget_borrower()
        yield from self._run_configure(conn)
        yield from self._settle(conn)

    def _run_configure(self, conn: Any) -> Steps[None]:
        if self._configure:
            yield self._configure(conn)
            yield conn.commit()


def is_untouched(conn: Any) -> bool:
    """The test of every return: whether there is nothing to commit, restore or forget."""
    baseline: Baseline = conn._tracker
    return not (baseline.session.effects or baseline.owes_begin) and _is_idle(conn)


def _is_idle(conn: Any) -> bool:
    baseline: Baseline = conn._tracker
    pgconn, configured = baseline.pgconn, baseline.configured
    return (
        not (pgconn.transaction_status or pgconn.error_message or conn.lock.locked())
        and configured.read(conn) == configured.values
        and not baseline.held_cursors
    )


def _load_catalog(conn: Any) -> Steps[None]:
    if (catalog := conn._tracker.catalog).claim_load():
        catalog.load((yield from _ask(conn, PostgreSQL.QUERY)))


def _ask(conn: Any, query: str) -> Steps[str | None]:
    """Its one value, without beginning a transaction; or None, if the server refuses it."""
    try:
        result = yield conn.wait(conn._exec_command(query))
    except Error:
        if conn.closed:
            raise
        return None
    return bytes(result.get_value(0, 0)).decode(conn.info.encoding, "replace")


def _run_hook(option: str, hook: Hook, conn: Any) -> Steps[None]:
    if hook is not None:
        yield hook(conn)
        require_at_rest(conn)
        if pgconn_of(conn).transaction_status in DOOMED:
            raise ProgrammingError(f"{option} left the connection in a failed transaction")
        yield conn.commit()
