"""What a MySQL session is given when it opens, and how each return brings it back to that."""

from typing import Any, NamedTuple

from pymysql import OperationalError
from pymysql.constants import CR
from pymysql.cursors import Cursor

from shardpool.managers._pymysql_connection import (
    Connection,
    at_rest,
    commit,
    maybe_in_transaction,
    require_at_rest,
)
from shardpool.managers._sessions import Hook, SessionRules


class Sessions(SessionRules):
    """Applies a manager's `configure`, `reset`, `check` and `clean_session`. Any thread may."""

    def set_up(self, conn: Connection) -> None:
        commit(conn)  # Or the first rollback would undo what `init_command` wrote.
        as_dialed = _Settings(conn)
        _run_hook(self._configure, conn)
        login = _Login.of(conn) if self._clean else None
        commit(conn)
        conn.caught = None
        conn.baseline = _Baseline(_Settings(conn), as_dialed, login)

    def check(self, conn: Connection) -> None:
        _run_hook(self._check, conn)

    def reset(self, conn: Connection) -> None:
        baseline: _Baseline = conn.baseline
        require_at_rest(conn)
        caught, conn.caught = conn.caught, None
        if caught is not None:
            self._raise_if_outdated(conn, caught)
        if maybe_in_transaction(conn):
            conn.rollback()  # First, since turning autocommit on would commit.
        if baseline.login is None:
            baseline.configured.restore(conn)
        else:
            _start_afresh(conn, baseline.as_dialed, baseline.login)
            _run_hook(self._configure, conn)
        _run_hook(self._reset, conn)


def is_clean(conn: Connection) -> bool:
    """Say whether a return has nothing to commit, report, roll back or restore."""
    baseline: _Baseline = conn.baseline
    return (
        at_rest(conn)
        and conn.caught is None
        and not maybe_in_transaction(conn)
        and baseline.configured.hold_for(conn)
    )


def _run_hook(hook: Hook, conn: Connection) -> None:
    if hook is not None:
        hook(conn)
        commit(conn)


class _Settings:
    """A record of what PyMySQL's own methods let a borrower change."""

    __slots__ = ("autocommit", "cursorclass", "characters")

    def __init__(self, conn: Connection) -> None:
        self.autocommit = conn.get_autocommit()
        self.cursorclass = conn.cursorclass
        self.characters = conn.charset, conn.collation

    def hold_for(self, conn: Connection) -> bool:
        return bool(
            conn.cursorclass is self.cursorclass
            and conn.get_autocommit() == self.autocommit
            and (conn.charset, conn.collation) == self.characters
        )

    def restore(self, conn: Connection) -> None:
        conn.cursorclass = self.cursorclass
        if conn.get_autocommit() != self.autocommit:
            conn.autocommit(self.autocommit)
        if (conn.charset, conn.collation) != self.characters:
            conn.set_character_set(*self.characters)


class _Login(NamedTuple):
    """What the server keeps when it resets a session."""

    database: str | None
    role: str | None

    @classmethod
    def of(cls, conn: Connection) -> "_Login":
        return cls(*_execute(conn, "SELECT DATABASE(), CURRENT_ROLE()"))

    def restore(self, conn: Connection) -> None:
        found = self.of(conn)
        if found.role != self.role or (found.database and not self.database):
            raise OperationalError(
                CR.CR_UNKNOWN_ERROR, "the borrower chose a role or database that cannot be undone"
            )
        if found.database != self.database:
            conn.select_db(self.database)


class _Baseline(NamedTuple):
    configured: _Settings
    as_dialed: _Settings
    login: _Login | None  # Only with `clean_session`.


def _start_afresh(conn: Connection, as_dialed: _Settings, login: _Login) -> None:
    """Have the server forget the session, and send again what PyMySQL sends after a login."""
    conn._reset_session()
    conn.set_character_set(*as_dialed.characters)
    login.restore(conn)
    if conn.sql_mode is not None:
        _execute(conn, "SET sql_mode = %s", (conn.sql_mode,))
    if conn.init_command is not None:
        _execute(conn, conn.init_command)
    as_dialed.restore(conn)
    commit(conn)


def _execute(conn: Connection, statement: str, arguments: tuple[str] | None = None) -> Any:
    with conn.cursor(Cursor) as cursor:
        cursor.execute(statement, arguments)
        return cursor.fetchone()
