"""The session that every borrower of a connection is given, and how a return brings it back."""

import re
import struct
from collections.abc import Callable
from typing import Any

from pymysql import Error, OperationalError
from pymysql.charset import charset_by_name
from pymysql.constants import CLIENT, COMMAND, CR
from pymysql.cursors import Cursor

from shardpool.managers.pymysql._connection import Connection
from shardpool.managers.pymysql._recall import Recall

Hook = Callable[[Any], object] | None

_COM_RESET_CONNECTION = 0x1F
_ALLOW_SCRIPTS, _FORBID_SCRIPTS = b"\0\0", b"\1\0"
_KEPT_BY_RESET = "DATABASE(), COALESCE(/*!80000 CURRENT_ROLE(), */ /*M! CURRENT_ROLE(), */ 'NONE')"
_IDENTITY = """SELECT CONCAT_WS(' ', id, host, @@hostname, @@port)
    FROM information_schema.processlist WHERE id = {}"""


class Baseline:
    """Making one runs `configure`, records the session, and becomes the connection's `baseline`.

    Only the connection's holder writes to it.

    Args:
        configure: Called now, and again after each cleaning. What it does is committed.
        clean_session: True cleans at every return, False never, and None after what may have
            changed the session.
    """

    def __init__(self, conn: Connection, configure: Hook, clean_session: bool | None) -> None:
        self._configure, self._clean_session = configure, clean_session
        conn.finish()  # Or the first rollback would undo what `init_command` wrote.
        login = conn.ask(f"SELECT {_KEPT_BY_RESET}, 0 + @@autocommit")
        self._database, self._role, autocommit = login[0]
        [(init_connect,)] = _optional(conn, "SELECT @@global.init_connect") or [("",)]
        self._init_connect = init_connect if init_connect and _gets_init_connect(conn) else ""
        wanted = conn.autocommit_mode
        self._dialed_autocommit = autocommit == "1" if wanted is None else bool(wanted)
        self._dialed_characters = conn.charset, conn.collation
        self._dialed_attributes = _attributes(conn)
        self._identity = _optional(conn, _IDENTITY.format("CONNECTION_ID()"))
        conn.has_temporary_tables |= "temporary" in f"{init_connect} {conn.init_command}".lower()
        self._set_up(conn)
        if conn.catalog.claim_load():
            conn.load_catalog()
        _forget_borrower(conn)
        conn.baseline = self

    def holds_for(self, conn: Connection) -> bool:
        """Say whether a return has nothing to commit, report, roll back or restore."""
        return (
            conn.open
            and not (conn.in_transaction or conn.session.changed or conn.has_more)
            and not (conn.caught or self._clean_session)
            and conn.get_autocommit() == self._autocommit
            and self._has_attributes(conn)
        )

    def restore(self, conn: Connection) -> None:
        """Roll back, and clean if need be. If it raises, the connection must be closed."""
        if not conn.open:
            raise OperationalError(CR.CR_SERVER_GONE_ERROR, "the connection is closed")
        conn.read_to_end()
        if conn.in_transaction and not self._must_clean(conn):
            conn.rollback()  # First, since turning autocommit on would commit.
        if self._must_clean(conn):  # The reply to the rollback may have reported a change.
            conn.session.clear()
            self._clean(conn)
        else:
            conn.autocommit(self._autocommit)
            if (conn.charset, conn.collation) != self._characters:
                conn.set_character_set(*self._characters)
            if not self._has_attributes(conn):
                _set_attributes(conn, self._attributes)
        _forget_borrower(conn)

    def run(self, hook: Hook, conn: Connection) -> None:
        """Call a hook between borrowers. What it does is committed, and needs no cleaning."""
        if hook is not None:
            hook(conn)
            conn.finish()
            _forget_borrower(conn)

    def cancel(self, conn: Connection, side: Connection) -> None:
        """Stop the statement that `conn` is running, by way of another connection."""
        if not self._identity:
            raise OperationalError(CR.CR_UNKNOWN_ERROR, "the server does not list its sessions")
        number = int(self._identity[0][0].split()[0])
        # After a failover, or behind a balancer, that number may be another client's.
        if side.ask(_IDENTITY.format(number)) == self._identity:
            with conn.cancelling:
                if conn.open and conn.running:
                    side.ask(f"KILL QUERY {number}")

    def _must_clean(self, conn: Connection) -> bool:
        return conn.session.changed if self._clean_session is None else self._clean_session

    def _has_attributes(self, conn: Connection) -> bool:
        return (conn.cursorclass, conn.encoders, conn.decoders) == self._attributes

    def _set_up(self, conn: Connection) -> None:
        # MySQL's status flag starts as on, whatever the server's default, and follows only changes.
        conn.ask(f"SET autocommit = 1, autocommit = {self._dialed_autocommit:d}")
        _optional(conn, "SET session_track_state_change = ON")
        self.run(self._configure, conn)
        conn.client_charset = conn.ask("SELECT @@character_set_client LIMIT 1")[0][0]
        self._autocommit = conn.get_autocommit()
        self._characters = conn.charset, conn.collation
        self._attributes = _attributes(conn)

    def _clean(self, conn: Connection) -> None:
        """Have the server forget the session, and repeat all that followed the login."""
        _set_attributes(conn, self._dialed_attributes)
        conn.send(_COM_RESET_CONNECTION)
        conn.set_character_set(*self._dialed_characters)
        self._restore_login(conn)
        if self._init_connect:
            _run_script(conn, self._init_connect)
            conn.set_character_set(*self._dialed_characters)
        if conn.sql_mode is not None:
            conn.ask(f"SET sql_mode = {conn.escape(conn.sql_mode)}")
        if conn.init_command is not None:
            with Cursor(conn) as cursor:
                cursor.execute(conn.init_command)
        conn.finish()
        self._set_up(conn)

    def _restore_login(self, conn: Connection) -> None:
        database, role = conn.ask(f"SELECT {_KEPT_BY_RESET}")[0]
        if database != self._database:
            if self._database:
                conn.select_db(self._database)
            else:
                _log_in_again(conn)
                conn.set_character_set(*self._dialed_characters)
                _, role = conn.ask(f"SELECT {_KEPT_BY_RESET}")[0]
        if role != self._role:
            bare = "MariaDB" in conn.server_version and self._role != "NONE"  # MySQL quotes it.
            quoted = "`{}`".format(self._role.replace("`", "``")) if bare else self._role
            conn.ask(f"SET ROLE {quoted}")


def _forget_borrower(conn: Connection) -> None:
    conn.session.clear()
    conn.recall, conn.caught = Recall(), None


def _attributes(conn: Connection) -> tuple[Any, ...]:
    return conn.cursorclass, conn.encoders.copy(), conn.decoders.copy()


def _set_attributes(conn: Connection, attributes: tuple[Any, ...]) -> None:
    conn.cursorclass, encoders, decoders = attributes
    conn.encoders, conn.decoders = encoders.copy(), decoders.copy()


def _optional(conn: Connection, sql: str) -> list[tuple[str, ...]]:
    """Run a statement that a proxy, or another make of server, may refuse."""
    try:
        return conn.ask(sql)
    except Error:
        if not conn.open:
            raise
        return []


def _gets_init_connect(conn: Connection) -> bool:
    """The server does not run it for its administrators."""
    privileges = "ALL PRIVILEGES|CONNECTION.ADMIN"
    if not re.match(r"(5\.5\.5-)?(1[1-9]|[2-9]\d)\..*MariaDB", conn.server_version):
        privileges += "|SUPER"  # which from MariaDB 11 no longer includes the other
    exempt = re.compile(rf"GRANT [\w, ]*\b({privileges})\b[\w, ]* ON \*\.\* ")
    return not any(exempt.match(grant) for (grant,) in conn.ask("SHOW GRANTS"))


def _run_script(conn: Connection, script: str) -> None:
    """Run a text of several statements, even if borrowers may not."""
    conn.send(COMMAND.COM_SET_OPTION, _ALLOW_SCRIPTS)
    conn.ask(script)
    conn.read_to_end()
    if not conn.client_flag & CLIENT.MULTI_STATEMENTS:
        conn.send(COMMAND.COM_SET_OPTION, _FORBID_SCRIPTS)


def _log_in_again(conn: Connection) -> None:
    """Nothing else leaves a session with no database. Naming no method makes the server pick it."""
    charset: Any = charset_by_name(conn.charset)
    login = conn.user + b"\0\0\0" + struct.pack("<H", charset.id) + b"none\0\0"
    conn.send(COMMAND.COM_CHANGE_USER, login)
