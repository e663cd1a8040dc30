"""A PyMySQL connection that records what its borrower does, and stops working at the return."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import Any

import pymysql
from pymysql import Error, InterfaceError, OperationalError, ProgrammingError
from pymysql.constants import CR, SERVER_STATUS
from pymysql.protocol import MysqlPacket

from shardpool import PoolError
from shardpool.adapters.sql import (
    CHANGES_SESSION,
    COMMITS,
    LOCKS,
    RECALLS,
    ROLLS_BACK,
    UNKNOWN,
    WRITES,
    Session,
)
from shardpool.adapters.sql.mysql import MySQL
from shardpool.managers.pymysql._recall import Recall

_Driver: Any = pymysql.connections.Connection  # Its stubs leave out the fields that are used here.

SESSION_TRACK = 1 << 23
"""The `client_flag` with which MySQL reports that a trigger or a function changed the session."""

_STATE_CHANGED = 1 << 14  # the status flag of that report
_DOUBLE_BYTE = "big5", "cp932", "gb18030", "gbk", "sjis"
_HALF_OR_MARK = re.compile(rb"[\x80-\xff][\\`]")  # In those sets, it may be a single character.


class WritesLost(PoolError, OperationalError):
    """The server has undone writes of the transaction, so the rest cannot be committed."""


class Returned(PoolError, InterfaceError):
    """A connection or a cursor was used after its lease had ended."""


class Connection(_Driver):  # type: ignore[misc]
    """One lease's handle on a session. Whoever talks to the server holds `_lock`, and owns it all.

    Other threads only set `_returned` and `_closing`, and read `waiting` and `running`.
    """

    session: Session
    catalog: MySQL
    recall: Recall
    baseline: Any = None
    """The `Baseline` that a return restores."""
    pooled = True
    """Once false, it is an ordinary connection."""
    begins = False
    """Whether this borrower's writes need a transaction, even in autocommit mode."""
    caught: Error | None = None
    """A copy of the latest error, until the return reads it."""
    client_charset = ""
    """The character set in which the server reads statements."""
    has_temporary_tables = False
    """Whether the baseline has any. Ordinary writes can then change the session."""
    waiting = False
    """Whether an exchange with the server is under way."""
    busy_predecessor: "Connection | None" = None
    """The last lease's object, if it kept the socket because a thread was working on it."""
    cancelling: threading.Lock
    """Held while a KILL is on its way. No statement ends meanwhile, so it cannot hit the next."""

    server_status: int
    decoders: dict[int, Any]
    use_unicode: bool
    _read_timeout: float | None
    _write_timeout: float | None
    _result: Any
    _sock: Any
    _tracer: Any
    _lock: threading.RLock
    _effects = 0  # of the latest text, whose results may still be coming
    _returned = _closing = False

    @classmethod
    def wrap(cls, dialed: Any, catalog: MySQL) -> "Connection":
        """Take over what `pymysql.connect` gave, which may be a tracer's proxy or not yet open."""
        inner = dialed.thread_id.__self__
        conn = cls._copy_of(inner)
        inner._sock = inner._rfile = None
        conn.catalog, conn.session = catalog, Session(catalog, WritesLost)
        conn.cancelling = threading.Lock()
        conn._tracer = None if dialed is inner else dialed
        return conn

    @classmethod
    def _copy_of(cls, other: Any) -> "Connection":
        conn: Connection = object.__new__(cls)
        conn.__dict__ = other.__dict__.copy()
        conn._lock, conn.recall = threading.RLock(), Recall()
        conn._returned = conn.begins = False
        return conn

    def renew(self) -> "Connection":
        """Stop this object and its cursors, and give a new one for the session. Does no I/O."""
        self._returned = True
        locked = self._lock.acquire(blocking=False)
        try:
            fresh = self._copy_of(self)
            if locked and not self.waiting:
                fresh._result, fresh._affected_rows = self._result if self.has_more else None, 0
                self._sock = self._rfile = None
                self._abandon_results()
                return fresh
        finally:
            if locked:
                self._lock.release()
        # The thread that is still working keeps the socket, and closes it when it has finished.
        fresh._sock = fresh._rfile = fresh._result = None
        fresh.waiting, fresh.busy_predecessor = False, self
        fresh.session = Session(self.catalog, WritesLost)
        fresh.session.lost = Returned(
            "the lease ended while another thread was running a statement"
        )
        self.close()
        return fresh

    def _abandon_results(self) -> None:
        """Let a cursor that has more to read be closed, or collected, without reading it."""
        if self.has_more:
            self._result._finish_unbuffered_query = lambda: None
            self._result = None

    @property
    def in_transaction(self) -> bool:
        return bool(self.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    @property
    def running(self) -> bool:
        """Whether a reply is on its way, or an `SSCursor` has rows to come."""
        result = self._result
        return self.waiting or (result is not None and result.unbuffered_active)

    @property
    def has_more(self) -> bool:
        """Whether rows or results of the latest text are unread."""
        result = self._result
        return result is not None and bool(result.unbuffered_active or result.has_next)

    def finish(self) -> None:
        """Commit if there is anything to, and raise if writes have been lost."""
        self.session.require_nothing_lost()
        if self.open:
            self.read_to_end()
            if self.in_transaction:
                self.commit()

    def read_to_end(self) -> None:
        """Read the later results of the latest text, which may begin a transaction or fail."""
        if self.running:
            raise ProgrammingError(
                CR.CR_COMMANDS_OUT_OF_SYNC,
                "some rows were not read: close any SSCursor before the lease ends",
            )
        while self.has_more:
            self.next_result()

    def ask(self, sql: str) -> list[tuple[str, ...]]:
        """Run a statement of the pool's own. Every value comes as text, which for NULL is empty."""
        with self._lock:
            usual = self.decoders, self.use_unicode
            self.decoders, self.use_unicode = {}, False
            try:
                self._talk(0, _Driver.query, sql, trusted=True)
            finally:
                self.decoders, self.use_unicode = usual
            rows = self._result.rows or ()
        return [tuple((v or b"").decode(self.encoding, "replace") for v in row) for row in rows]

    def send(self, command: int, payload: bytes = b"") -> None:
        """Send a command for which PyMySQL has no method, and log in again if the server asks."""

        def exchange(_: object) -> None:
            self._execute_command(command, payload)
            if (reply := self._read_packet()).is_auth_switch_request() and len(reply._data) > 5:
                reply.read_uint8()
                self._process_auth(reply.read_string(), reply)

        with self._lock:
            self._talk(0, exchange)

    def load_catalog(self) -> None:
        """Call it outside a transaction. If the server refuses, this borrower counts as unseen."""
        try:
            self.catalog.load(self.ask(self.catalog.QUERY))
        except Error:
            if not self.open:
                raise
            self.catalog.expire()
            self.session.effects |= UNKNOWN
        if self.in_transaction:
            self.commit()

    # PyMySQL's own methods

    def __exit__(self, *exc_info: object) -> None:
        if not self.pooled:
            self.close()

    def connect(self, sock: Any = None) -> None:
        self._require_lease()
        if self.pooled and self.baseline:  # It would lose its transaction, and its session.
            raise OperationalError(
                CR.CR_SERVER_GONE_ERROR, "a pooled connection does not reconnect: acquire another"
            )
        # PyMySQL's `connect_timeout` ends before the greeting, for which it would wait for ever.
        usual = self._read_timeout, self._write_timeout
        self._read_timeout, self._write_timeout = (each or self.connect_timeout for each in usual)
        self._closing = False
        try:
            super().connect(sock)
        finally:
            self._read_timeout, self._write_timeout = usual

    def close(self, wait: float = 0) -> None:
        """Under a thread that is working, it takes effect when that one's statement has ended."""
        self._closing = True
        if self._lock.acquire(timeout=wait):
            try:
                if self.open and not self.waiting:
                    closed = InterfaceError("the connection was closed before a commit")
                    self.session.failed(0, closed, undone=True)
                    self._abandon_results()
                    super().close()
                    self.waiting = False
            finally:
                self._lock.release()

    def cursor(self, cursor: Any = None) -> Any:
        self._require_lease()
        kind = cursor or self.cursorclass
        return kind(self) if self._tracer is None else self._tracer.cursor(lambda _: kind(self))

    def query(self, sql: str | bytes, unbuffered: bool = False) -> Any:
        data = sql.encode(self.encoding) if isinstance(sql, str) else bytes(memoryview(sql))
        return self._guarded(self._query, data, unbuffered)

    def next_result(self, unbuffered: bool = False) -> Any:
        return self._guarded(self._result_of, _Driver.next_result, unbuffered)

    def begin(self) -> None:
        self._guarded(self._talk, COMMITS | LOCKS, _Driver.begin)

    def commit(self) -> None:
        self._guarded(self._talk, COMMITS, _Driver.commit)

    def rollback(self) -> None:
        self._guarded(self._talk, ROLLS_BACK, _Driver.rollback)

    def autocommit(self, value: bool) -> None:
        self.begins = False
        self._guarded(self._talk, 0, _Driver.autocommit, value, trusted=True)

    def ping(self, reconnect: bool = False) -> None:
        self._guarded(self._talk, 0, _Driver.ping, reconnect)

    def select_db(self, db: str) -> None:
        self._guarded(self._talk, CHANGES_SESSION, _Driver.select_db, db)

    def set_character_set(self, charset: str, collation: str | None = None) -> None:
        self._guarded(self._talk, CHANGES_SESSION, _Driver.set_character_set, charset, collation)

    def show_warnings(self) -> Any:
        with self._lock:
            self.query("SHOW WARNINGS")
            return self._result.rows

    def _write_bytes(self, data: bytes) -> None:
        self.waiting = True
        super()._write_bytes(data)

    def _read_packet(self, packet_type: Any = MysqlPacket) -> Any:
        """PyMySQL drops the status that follows rows, and so misses a SELECT's transaction."""
        self.waiting = True
        packet = _Driver._read_packet(self, packet_type)
        if len(data := packet._data) == 5 and data[0] == 0xFE:
            self.server_status = data[3] | data[4] << 8
        return packet

    # What they share

    def _require_lease(self) -> None:
        if self._returned:
            raise Returned("this connection has gone back to its pool: acquire another")

    def _guarded(self, action: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            with self._lock:
                self._require_lease()
                return action(*args, **options)
        finally:
            if self._closing:
                self.close()

    def _query(self, sql: bytes, unbuffered: bool) -> Any:
        while self.has_more and not self.running:
            self.next_result()
        lent = self.pooled and self.baseline is not None
        if lent and not (self.recall.started or self.in_transaction) and self.catalog.claim_load():
            self.load_catalog()
        effects = self._effects_of(sql)
        if self.begins and effects & (WRITES | LOCKS):
            self.autocommit(False)  # A BEGIN would undo LOCK TABLES, and not outlast a commit.
        if lent and (effects & RECALLS or self.recall.is_full):
            for statement in self.recall.clearing(sql if effects & RECALLS else b""):
                self.ask(statement)
        self._effects = effects
        return self._result_of(_Driver.query, sql, unbuffered, text=sql)

    def _effects_of(self, sql: bytes) -> int:
        escapes = not self.server_status & SERVER_STATUS.SERVER_STATUS_NO_BACKSLASH_ESCAPES
        effects = self.catalog.effects_of(
            sql.decode(self.encoding, "replace"), backslash_escapes=escapes
        )
        if self.client_charset in _DOUBLE_BYTE and _HALF_OR_MARK.search(sql):
            effects |= UNKNOWN
        if self.baseline is None:
            self.has_temporary_tables |= b"temporary" in sql.lower()
        if self.has_temporary_tables and effects & WRITES:
            effects |= CHANGES_SESSION
        return effects

    def _result_of(self, method: Callable[..., Any], *args: Any, text: bytes = b"") -> Any:
        try:
            rows = self._talk(self._effects, method, *args, text=text)
        except Error:
            self.recall.failed()
            raise
        self.recall.succeeded(self._result, self._effects == WRITES)
        if self._result.unbuffered_active:  # It reads each row without another call of ours.
            self._result.connection = SimpleNamespace(_read_packet=self._read_row)
        return rows

    def _read_row(self) -> Any:
        return self._guarded(self._talk, self._effects, Connection._read_packet)

    def _talk(
        self,
        effects: int,
        method: Callable[..., Any],
        *args: Any,
        text: bytes = b"",
        trusted: bool = False,
    ) -> Any:
        """Run one exchange, and tell the session. A change that is `trusted` needs no cleaning."""
        session = self.session
        if self.pooled:
            session.sending(effects)
        try:
            result = method(self, *args)
        except BaseException as error:
            if self.waiting:  # Otherwise nothing was sent.
                self._failed(effects, error, text)
            raise
        finally:
            self.waiting = False
            if self.cancelling.locked():
                with self.cancelling:
                    pass
        if effects & (COMMITS | WRITES) == COMMITS:  # though another transaction may have begun
            session.unsaved = False
        session.succeeded(effects, self.in_transaction)
        if self.server_status & _STATE_CHANGED:
            self.server_status ^= _STATE_CHANGED
            session.effects |= 0 if trusted else CHANGES_SESSION
        return result

    def _failed(self, effects: int, error: BaseException, text: bytes) -> None:
        """An error carries no status, so ask whether the transaction is still there."""
        try:
            if isinstance(error, Error) and error.args[:1] != (CR.CR_COMMANDS_OUT_OF_SYNC,):
                self.caught = copy(error)  # which leaves out the borrower's frames
                with suppress(Error):
                    _Driver.ping(self, False)  # It leaves the error for SHOW WARNINGS.
                    self.waiting = False
        finally:
            if self.waiting:  # The rest of a reply may yet come.
                self._force_close()
            undone = not (self.open and self.in_transaction)
            if undone and self.open and self.catalog.commits_first(text):
                self.session.unsaved = False
            self.session.failed(effects, error, undone=undone)
            if self.server_status & _STATE_CHANGED:
                self.session.effects |= CHANGES_SESSION
