"""Watches what a borrower does through any PEP 249 driver, and ends its transaction."""

import re
import weakref
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from .._errors import PoolError
from ._proxy import Guard, Proxy, origin_of, using
from .sql import CHANGES_SESSION, COMMITS, ROLLS_BACK, UNKNOWN, WRITES, Catalog, Session
from .sql.mysql import MySQL
from .sql.postgresql import PostgreSQL
from .sql.sqlite import SQLite

_CATALOGS: dict[str, type[Catalog]] = {
    **dict.fromkeys(("psycopg", "psycopg2", "pg8000"), PostgreSQL),
    **dict.fromkeys(("pymysql", "MySQLdb", "mysql", "mariadb"), MySQL),
}

# A method that is not in one of these tables may do anything.
_SENDS_SQL = {"execute", "executemany", "executescript", "run", "query", "copy_expert"}
_SENDS_SQL_LATER = {"copy", "stream"}  # as what they return is used
_EFFECTS = {
    **dict.fromkeys(
        """
        cursor close __enter__ __exit__ __iter__ __len__ __getitem__ read seek tell scroll nextset
        results set_result setinputsizes setoutputsize mogrify literal escape escape_string fileno
        cancel cancel_safe interrupt transaction pipeline begin ping notifies poll xid blobopen
        iterdump backup serialize getlimit getconfig get_autocommit get_transaction_status
        get_backend_pid get_parameter_status get_dsn_parameters get_server_info thread_id
        insert_id affected_rows character_set_name show_warnings copy_to
        """.split(),  # noqa: SIM905
        0,
    ),
    **dict.fromkeys(("write", "__setitem__", "truncate", "lobject"), WRITES),
    "commit": COMMITS,
    "rollback": ROLLS_BACK,
}
_FETCHES = {"fetchone", "fetchmany", "fetchall", "__next__"}
_SETTERS = {
    *("autocommit", "set_autocommit", "set_session"),
    *("set_isolation_level", "set_read_only", "set_deferrable"),
}
_SETTINGS = "autocommit", "isolation_level", "readonly", "read_only", "deferrable"
_BLOCKS = {"transaction", "pipeline", "copy"}  # What they return holds the connection until exit.
_UNSEEN = {"pgconn", "adapters"}  # Through these psycopg can change a session.

_IDLE, _FAILED, _LOST = 0, 3, 4  # as in libpq, where 1 and 2 are open transactions
_PG8000_STATUS = {b"I": _IDLE, b"T": 2, b"E": _FAILED}
_UNDOING_CODES = 1020, 1205, 1206, 1213, 2006, 2013, "40001"  # MySQL's, and the standard's
_BEGIN = re.compile(r"\s*begin[\w\s]*+;?\s*$", re.IGNORECASE).match
_ABSENT: Any = object()


class PEP249Guard(Guard):
    """Lend `proxy(conn)`. At a return, call `end_lease`, then perhaps `commit`, and then `reset`.

    Only whoever is using the connection reads or writes its fields.

    Args:
        conn: The driver's connection, with no transaction open.
        catalogs: Where the connections to one database keep what they share. It starts empty.
    """

    def __init__(self, conn: Any, catalogs: dict[type, Catalog] | None = None) -> None:
        super().__init__(conn)
        drivers = [kind.__module__.partition(".")[0] for kind in conn.__class__.__mro__]
        kind = next((_CATALOGS[name] for name in drivers if name in _CATALOGS), SQLite)
        self.session = Session(({} if catalogs is None else catalogs).setdefault(kind, kind()))
        self.exposed = False
        """Whether the borrower has had the driver's own object, and so may go on using it."""
        self.begins = False
        """Whether this borrower's writes need a transaction, even in autocommit mode."""
        self._is_sqlite = "sqlite3" in drivers
        self._is_cut_off = False
        self._handles: set[weakref.ref[Any]] = set()  # The collector removes from it too.
        self._settings: dict[str, object] = {}  # as they were before the borrower's changes
        self._later = 0  # the effects of the latest statement that is sent later
        self._open_blocks = 0

    # The pool's side.

    def learn(self) -> None:
        """Load the catalog, if that is due. A server that will not tell leaves it cautious."""
        catalog: Any = self.session.catalog
        if (self._is_sqlite or not isinstance(catalog, SQLite)) and catalog.claim_load():
            with suppress(Exception), closing(self.conn.cursor()) as cursor:
                cursor.execute(catalog.QUERY)
                rows = [[*r.values()] if isinstance(r, Mapping) else r for r in cursor.fetchall()]
                catalog.load(rows[0][0] if isinstance(catalog, PostgreSQL) else rows)
            self.roll_back()

    def commit(self) -> None:
        """Save all of the borrower's writes, or raise."""
        self._take_back()
        self.session.require_nothing_lost()
        if (status := self._status()) in (_FAILED, _LOST):
            if self.session.unsaved:
                raise PoolError("not committed: the transaction failed, or its connection closed")
        elif status != _IDLE:
            self._end_transaction("commit")

    def reset(self) -> int:
        """Roll back, and restore the driver's settings. Gives the effects of what was sent."""
        self._take_back()
        self.roll_back()  # First, for some drivers commit when a setting changes.
        for name, value in self._settings.items():
            if value is not _ABSENT and _setting(self.conn, name) != value:
                _restore(self.conn, name, value)
                self.roll_back()  # Others have begun a transaction by now.
        effects = self.session.effects
        self.forget()
        if not effects & CHANGES_SESSION and self.session.catalog.is_stale:
            self.learn()
        return effects

    def forget(self) -> None:
        """Take the connection as it is now for what each borrower should find."""
        self._settings.clear()
        self.session.clear()
        self.exposed = self.begins = False

    def roll_back(self) -> None:
        """Roll back, unless the database has no transactions."""
        try:
            if self._status() != _IDLE and hasattr(self.conn, "rollback"):
                self._end_transaction("rollback")
        except Exception as error:
            if not _is_unsupported(error) or _optional(self.conn, "in_transaction") is True:
                raise

    @staticmethod
    def cancel(proxy: Any) -> None:
        """Stop the statement that is running for `proxy`, if the driver can. Any thread may."""
        if isinstance(proxy, Proxy) and proxy._proxied[0].running:
            with suppress(PoolError):  # The lease is over.
                using(proxy, _stop_statement)

    def make_closable(self) -> None:
        """Stop a thread that is still working, wait for it, and close the cursors if they lock."""

        def interrupt() -> None:
            with suppress(Exception):
                _stop_statement(self.conn)

        self.wait(interrupt)
        if self._is_sqlite:  # With a statement unfinished it puts off a close, and keeps its locks.
            with suppress(Exception):  # The borrower closed it.
                self._close_handles()

    def _take_back(self) -> None:
        if self.overrun:
            raise PoolError("not committed: another thread was still using the connection")
        if self._open_blocks:
            raise PoolError("not committed: a block of the driver's own was still open")
        if self._settings.get("errorhandler", _ABSENT) is not _ABSENT:
            self.conn.errorhandler = self._settings["errorhandler"]  # It could hide a failure.
        self._close_handles()

    def _close_handles(self) -> None:
        """A half-read cursor can stop a commit, or hold the next borrower to an old snapshot."""
        while self._handles:
            try:
                handle = self._handles.pop()()
            except KeyError:  # The last one was collected just now.
                return
            if handle is not None:
                self.target_of(handle).close()

    def _end_transaction(self, verb: str) -> None:
        # In autocommit mode, some drivers ignore commit() and rollback() even after a BEGIN.
        status = self._status() or _optional(self.conn, "in_transaction") is True
        if status not in (_IDLE, _LOST) and _optional(self.conn, "autocommit") is True:
            with closing(self.conn.cursor()) as cursor:
                cursor.execute(verb)
        else:
            getattr(self.conn, verb)()

    def _status(self) -> int | None:
        """That of the transaction, if the driver knows it for certain."""
        conn = self.conn
        if self._is_cut_off:
            return _LOST
        if self._is_sqlite:
            try:
                return int(conn.in_transaction)
            except conn.ProgrammingError:  # It is closed.
                return _LOST
        if isinstance(self.session.catalog, PostgreSQL):
            if hasattr(conn, "info"):
                return int(conn.info.transaction_status)
            return _PG8000_STATUS.get(getattr(conn, "_transaction_status", b""))
        return None

    # The borrower's side.

    def get(self, target: Any, name: str) -> Any:
        if name == "driver_connection":
            self.exposed = True
            return self.conn
        if name in _UNSEEN:
            self.session.effects |= CHANGES_SESSION
        return getattr(target, name)

    def set(self, target: Any, name: str, value: Any) -> None:
        if target is self.conn:
            self._note_settings(name)
        setattr(target, name, value)
        self._succeeded(0)  # Some settings commit.

    def call(self, proxy: Any, target: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = getattr(target, name)
        if name in _FETCHES:
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                if not isinstance(error, StopIteration):
                    self._failed(0, error)
                raise
            finally:
                if self._later and origin_of(proxy) == "stream" and not self.session.lost:
                    self._succeeded(self._later)
        if name == "__exit__":
            return self._exit(origin_of(proxy), method, args)
        if name == "backup" and isinstance(into := args[0] if args else kwargs["target"], Proxy):
            kwargs.pop("target", None)
            return using(into, lambda other: method(other, *args[1:], **kwargs))
        effects = self._effects_of(target, name, args, kwargs)
        if self.begins and args and name in _SENDS_SQL | _SENDS_SQL_LATER:
            args = self._begin_if_needed(effects, args[0]), *args[1:]
        result = self._send(effects, method, args, kwargs)
        if name == "__enter__":
            self._open_blocks += origin_of(proxy) in _BLOCKS
        elif result is None or result is target:
            pass
        elif hasattr(result, "close"):  # a cursor, a blob or a generator
            result = self.proxy(result, proxy, name)
            self._handles.add(weakref.ref(result, self._handles.discard))
        elif name in _BLOCKS or hasattr(result, "__next__"):
            result = self.proxy(result, proxy, name)
        return result

    def _begin_if_needed(self, effects: int, sql: Any) -> Any:
        """Gives what to send for `sql`: SQLite would refuse the borrower's BEGIN inside ours."""
        conn, mode = self.conn, _setting(self.conn, "autocommit")
        if mode is True or (self._is_sqlite and mode is not False and conn.isolation_level is None):
            if (status := self._status()) is None:
                status = getattr(conn, "server_status", 1) & 1  # PyMySQL
            if _BEGIN(str(sql)):
                return "" if status and self._is_sqlite else sql
            if status == _IDLE and effects & WRITES:
                with closing(conn.cursor()) as cursor:
                    cursor.execute("begin")
        return sql

    def _effects_of(self, target: Any, name: str, args: Any, kwargs: Any) -> int:
        if name in _SENDS_SQL or name in _SENDS_SQL_LATER:
            sql: Any = args[0] if args else next(iter(kwargs.values()), None)
            if hasattr(sql, "as_string"):  # psycopg's composed statements
                sql = sql.as_string(self.conn)
            is_text = isinstance(sql, str | bytes)
            effects = self.session.catalog.effects_of(sql) if is_text else UNKNOWN
            if name in _SENDS_SQL_LATER:
                self._later = effects
            elif name == "executescript" and getattr(self.conn, "autocommit", -1) == -1:
                self._send(COMMITS, self.conn.commit, (), {})  # as sqlite3 is about to
            return effects
        if name == "cursor" and kwargs.get("withhold"):  # If it is dropped, we cannot close it.
            return CHANGES_SESSION
        if name in _EFFECTS:
            return _EFFECTS[name]
        if target is not self.conn and name.startswith("fetch"):
            return 0
        self._note_settings()
        return 0 if name in _SETTERS else UNKNOWN

    def _exit(self, origin: str, leave: Any, args: Any) -> Any:
        self._open_blocks -= origin in _BLOCKS
        if origin not in ("", "transaction"):
            return self._send(self._later if origin == "copy" else 0, leave, args, {})
        if args[0] is None:
            try:
                self.session.require_nothing_lost()
            except Exception as error:
                self._send(ROLLS_BACK, leave, (type(error), error, None), {})
                raise
        return self._send(COMMITS if args[0] is None else ROLLS_BACK, leave, args, {})

    def _send(self, effects: int, method: Any, args: Any, kwargs: Any) -> Any:
        if effects:
            self.session.sending(effects)
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            self._failed(effects, error)
            raise
        if effects or self.session.unsaved:
            self._succeeded(effects)
        return result

    def _succeeded(self, effects: int) -> None:
        if (status := self._status()) is not None:
            pass
        elif isinstance(flags := getattr(self.conn, "server_status", None), int):  # PyMySQL
            status = flags & 1
        else:
            is_open = not effects & (COMMITS | ROLLS_BACK) or bool(effects & WRITES)
            status = is_open and _setting(self.conn, "autocommit") is not True
        self.session.succeeded(effects, bool(status))

    def _failed(self, effects: int, error: BaseException) -> None:
        self._is_cut_off |= error.args == ("network error",)  # pg8000 keeps no record of it.
        if (status := self._status()) is None:
            undone = bool(error.args) and error.args[0] in _UNDOING_CODES and self._is_undone()
        else:
            undone = status in (_IDLE, _FAILED, _LOST)
        self.session.failed(effects, error, undone=undone)
        # SQLite has ended the transaction, but the borrower will go on as if it were open.
        if self._is_sqlite and status == _IDLE:
            with suppress(Exception):
                if self.session.lost or self.conn.autocommit is False:
                    self.conn.execute("begin")

    def _is_undone(self) -> bool:
        """MySQL's errors do not say whether the transaction is still open, but a ping does."""
        with suppress(Exception):
            if self.session.unsaved and hasattr(self.conn, "server_status"):
                self.conn.ping(reconnect=False)
                return not self.conn.server_status & 1
        return True

    def _note_settings(self, *others: str) -> None:
        for name in (*_SETTINGS, *others):
            if name not in self._settings:
                self._settings[name] = _setting(self.conn, name)


def _stop_statement(conn: Any) -> None:
    for name in "cancel_safe", "cancel", "interrupt":
        if callable(stop := _optional(conn, name)):
            stop()
            return


def _is_unsupported(error: Exception) -> bool:
    """Each driver has exception classes of its own, and PEP 249 gives only their names."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & {"NotImplementedError", "NotSupportedError"})


def _optional(holder: object, name: str) -> Any:
    """Read what a driver may leave out, or may refuse when it is read."""
    try:
        return getattr(holder, name, _ABSENT)
    except Exception as error:
        if _is_unsupported(error):
            return _ABSENT
        raise


def _setting(conn: Any, name: str) -> object:
    """Read an attribute or, as the MySQL drivers have it, the getter beside a setter method."""
    value = _optional(conn, name)
    if name == "autocommit" and callable(value):
        getter = _optional(conn, "get_autocommit")
        return getter() if callable(getter) else _ABSENT
    return value


def _restore(conn: Any, name: str, value: object) -> None:
    if name == "autocommit" and callable(conn.autocommit):
        conn.autocommit(value)
    else:
        setattr(conn, name, value)
