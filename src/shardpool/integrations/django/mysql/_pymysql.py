"""The pool, the borrower and the proxy on PyMySQL."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from pymysql import OperationalError, ProgrammingError
from pymysql.constants import CR, FLAG

from shardpool import PoolError
from shardpool.adapters import pool_keywords
from shardpool.adapters.sql import CHANGES_SESSION, RECALLS, WRITES, Session
from shardpool.integrations.django._borrower import Borrower
from shardpool.integrations.django._options import pool_options
from shardpool.integrations.django._pool import DatabasePool, DialsThroughDjango, shared_pool
from shardpool.integrations.django._proxies import ConnectionProxy, CursorProxy, statement_of
from shardpool.integrations.django.mysql._params import for_pymysql
from shardpool.managers.pymysql import Connection, PyMySQL

_T = TypeVar("_T")

_FOR_MANAGER = "reset", "clean_session", "ping_after"
_HINTS = "last_insert_id", "identity", "found_rows", "row_count", "warning", "error"
_ASKS = re.compile(
    r"(?P<id>\blast_insert_id\s*\(\s*\)|@@(?:session\.)?(?:identity|last_insert_id)\b)"
    r"|(?P<sets>\bsql_calc_found_rows\b|\Aselect\b.*?\blast_insert_id\s*\(\s*[^\s)])"
    r"|(?P<rows>\bfound_rows\s*\()"
    r"|(?P<outcome>\brow_count\s*\(|@@(?:session\.)?(?:warning|error)_count\b"
    r"|\Ashow\s+(?:count\(\*\)\s+)?(?:warnings|errors)\b)",
    re.DOTALL,
)


class _Manager(DialsThroughDjango, PyMySQL):
    pass


class MySQLPool(DatabasePool):
    connection_class = Connection

    def __init__(self, wrapper: Any) -> None:
        options = pool_options(wrapper.alias, wrapper.settings_dict)
        super().__init__(wrapper, options)
        wrapper._django.get_connection_params(wrapper)  # It also reads the isolation level.
        self._isolation_level = wrapper.isolation_level
        self.manager = _Manager(
            kwargs=lambda: for_pymysql(self.manager.params()) | {"autocommit": True},
            configure=self._configure,
            **{name: options.pop(name) for name in _FOR_MANAGER if name in options},
        )
        self.manager.new_wrapper = self.new_wrapper
        self.pool = self.public = shared_pool(self.manager, **pool_keywords(options))

    @staticmethod
    def session(conn: Any) -> Session:
        return conn.session  # type: ignore[no-any-return]

    def refusal(self, error: PoolError) -> Exception:
        return OperationalError(CR.CR_UNKNOWN_ERROR, str(error))

    def _configure(self, conn: Any) -> None:
        """Set what Django sets in a new session. Its own method needs the wrapper's connection."""
        conn.query("SET SQL_AUTO_IS_NULL = 0")
        if self._isolation_level:
            conn.query(f"SET SESSION TRANSACTION ISOLATION LEVEL {self._isolation_level.upper()}")


class _Connection(ConnectionProxy):
    __slots__ = ()

    def autocommit(self, value: bool) -> None:
        self._borrower.set_autocommit(bool(value))

    @property
    def open(self) -> bool:
        conn = self._borrower.conn
        return bool(not self._borrower.closed if conn is None else conn.open)


class _Cursor(CursorProxy):
    def _send(self, conn: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        send = partial(super()._send, conn, method, args, kwargs)
        return self._borrower.execute(statement_of(method, args, kwargs), send)


class MySQLBorrower(Borrower):
    """Carries `LAST_INSERT_ID()` from lease to lease, and refuses what it cannot carry."""

    proxy_type, cursor_types = _Connection, (_Cursor, _Cursor)
    _insert_id: int | None = 0  # None if the server has not said
    _known: set[str]  # the groups of `_ASKS` that the present lease can answer
    _known_on: Any = None  # that lease's connection

    def execute(self, sql: object, send: Callable[[], _T]) -> _T:
        if self._known_on is not self.conn:
            self._known_on, self._known = self.conn, set()
        text = sql.decode(errors="replace") if isinstance(sql, bytes) else str(sql)
        text, known = text.lstrip().lower(), self._known
        if self._insert_id != 0 or any(map(text.__contains__, _HINTS)):
            self._prepare(sql, text)
        known.add("outcome")
        result = send()
        if (reply := self.conn._result) is not None:
            if reply.field_count:
                known.add("rows")
            if reply.insert_id:
                self._insert_id = reply.insert_id
                known.add("id")
            elif ("returning" in text or text.startswith("call")) and self.effects_of(sql) & WRITES:
                self._insert_id = _returned_id(reply)
                known.add("id")
        return result

    def _prepare(self, sql: object, text: str) -> None:
        asked = {found.lastgroup for found in _ASKS.finditer(text)}
        if "sets" in asked:
            self._pin("a value kept for a later statement")
            asked -= {"sets", "rows"}
        if not self.effects_of(sql) & (RECALLS | CHANGES_SESSION) or self.pool.per_session:
            return
        # To carry the id over takes a statement, which would change the other answers.
        others, owed = asked - {"id"}, "id" not in self._known and self._insert_id != 0
        can_carry = self._insert_id is not None and not others
        if others - self._known or ("id" in asked and owed and not can_carry):
            raise ProgrammingError(
                CR.CR_UNKNOWN_ERROR,
                "this asks about an earlier statement, which may have had another session: "
                "put both in one atomic() block",
            )
        if owed and can_carry:
            self.conn.query(f"DO LAST_INSERT_ID({self._insert_id:d})")
            self._known.add("id")

    def _apply_autocommit(self, conn: Any, value: bool) -> None:
        conn.autocommit(value)

    def _is_busy(self, conn: Any) -> bool:
        return bool(conn.session.changed or conn.in_transaction or conn.has_more)


def _returned_id(reply: Any) -> int | None:
    """The first row's value in the `AUTO_INCREMENT` column of a `RETURNING`, if there is one."""
    if reply.rows:
        for field, value in zip(reply.fields, reply.rows[0], strict=True):
            if field.flags & FLAG.AUTO_INCREMENT:
                return int(value)
    return None
