"""Tells a connection's `Session` of each operation of psycopg's.

An operation is a generator that has not started, so its name and arguments can be read. One that is
not listed here may have done anything.
"""

from collections.abc import Callable, Generator
from typing import Any

from psycopg import InternalError, IsolationLevel, OperationalError, sql
from psycopg.pq import TransactionStatus

from shardpool import PoolError
from shardpool.adapters.sql import COMMITS, LOCKS, RECALLS, ROLLS_BACK, UNKNOWN, WRITES, Session
from shardpool.adapters.sql.postgresql import FORGET_SEQUENCES, FORGET_UNLESS_USED, PostgreSQL

Operation = Generator[Any, Any, Any]

IDLE, ACTIVE = int(TransactionStatus.IDLE), int(TransactionStatus.ACTIVE)
DOOMED = TransactionStatus.INERROR, TransactionStatus.UNKNOWN  # The second is a closed one's.

_EXECUTE, _STREAM = "BaseCursor._execute_gen", "BaseCursor._stream_send_gen"
_DECLARE, _CLOSE = "ServerCursorMixin._declare_gen", "ServerCursorMixin._close_gen"
_ENTER, _EXIT = "BaseTransaction._enter_gen", "BaseTransaction._exit_gen"
_STATEMENTS = {  # and the argument that holds the SQL
    _EXECUTE: "query",
    _STREAM: "query",
    _DECLARE: "query",
    "BaseCursor._executemany_gen_pipeline": "query",
    "BaseCursor._executemany_gen_no_pipeline": "query",
    "BaseCursor._start_copy_gen": "statement",
}
_EFFECTS = {
    "BaseConnection._commit_gen": COMMITS,
    "BaseConnection._rollback_gen": ROLLS_BACK,
    "BaseConnection._tpc_begin_gen": LOCKS,
    "BaseConnection._tpc_prepare_gen": COMMITS,
    _ENTER: LOCKS,
    **dict.fromkeys(
        f"""
        BaseConnection._set_autocommit_gen BaseConnection._set_isolation_level_gen
        BaseConnection._set_read_only_gen BaseConnection._set_deferrable_gen
        BaseCursor._stream_fetchone_gen ServerCursorMixin._fetch_gen ServerCursorMixin._scroll_gen
        BasePipeline._enter_gen BasePipeline._sync_gen BasePipeline._exit_gen
        BasePipeline._fetch_gen BaseCopy._read_gen BaseCopy._read_row_gen
        BaseCopy._end_copy_out_gen copy_to copy_end notifies {_CLOSE}
        """.split(),
        0,
    ),
}


class NotCommitted(PoolError, InternalError):
    """Its second base is that of psycopg's own error for a statement in a failed transaction."""


class Tracker:
    """What is known of one connection. Written under the connection's lock, or between leases."""

    current: Callable[[], Any]
    """Gives the object that stands for the connection now."""
    pgconn: Any

    def __init__(self, catalog: PostgreSQL, *, lazy_begin: bool) -> None:
        self.session = Session(catalog, NotCommitted)
        self.catalog = catalog
        self.lazy_begin = lazy_begin
        self.default_is_read_committed = False
        self.held_cursors: set[str] = set()  # those `WITH HOLD`, which outlast their transaction
        self._has_sequences = False  # whether `lastval()` could give an earlier borrower's value
        self.owes_begin = False  # The borrower counts as in a transaction that has not been begun.
        self.begins = False  # It does so for its whole lease, even after a commit of its own.
        self.caught: Exception | None = None  # the server's latest error
        self._unanswered = 0  # the effects of a statement whose result is yet to come

    def forget_borrower(self) -> None:
        self._has_sequences |= bool(self.session.effects & WRITES)
        self.owes_begin = self.begins = False
        self._unanswered, self.caught = 0, None
        self.session.clear()

    def watch(self, conn: Any, operation: Any) -> Operation:
        """The same operation, after whatever must go before it."""
        fields, session, name = conn.__dict__, self.session, operation.__qualname__
        if fields.get("_tracker") is not self:
            _ = conn._tracker  # raises, as the lease has just ended
        pgconn = fields["pgconn"]
        if name in _EFFECTS:  # On 3.13t, `get` would lock a table that all threads share.
            effects = _EFFECTS[name]
        else:
            effects = self._effects_of(conn, operation)
            if self._unanswered:  # In a pipeline, its sender has taken it for done.
                in_transaction = not fields["_autocommit"] or fields["_num_transactions"] > 0
                session.succeeded(self._unanswered, in_transaction)
                self._unanswered = 0
        if effects:
            yield from self._prepare(conn, pgconn, operation, effects)
        elif self.lazy_begin and name in (_EXECUTE, _STREAM) and self._needs_no_begin(fields):
            operation = self._without_begin(fields, operation)
        if name in (_DECLARE, _CLOSE):
            operation = self._noting_hold(pgconn, operation)
        effects, self._unanswered = effects | self._unanswered, 0
        try:
            result = yield from operation
        except Exception as error:
            from_server = getattr(error, "sqlstate", None) is not None
            self.caught = error if from_server else self.caught
            session.failed(
                effects, error, undone=from_server or pgconn.transaction_status in DOOMED
            )
            raise
        if effects or session.unsaved:
            status = pgconn.transaction_status
            if status == ACTIVE or (name == _EXIT and fields["_pipeline"]):  # or only queued
                self._unanswered = effects
            elif status not in DOOMED:
                session.succeeded(effects, status != IDLE)
        return result

    def note_unseen_loss(self, pgconn: Any) -> None:
        """The transaction may have ended by no statement of ours, as it does at a `close()`."""
        if self.session.unsaved and pgconn.transaction_status in DOOMED:
            said = pgconn.error_message.decode(errors="replace") if pgconn.status == 0 else ""
            self.session.failed(
                0, OperationalError(said or "the connection is closed"), undone=True
            )

    def _effects_of(self, conn: Any, operation: Any) -> int:
        name = operation.__qualname__
        if name in _STATEMENTS:
            query = operation.gi_frame.f_locals[_STATEMENTS[name]]
            effects = self.catalog.effects_of(query if type(query) is str else _text(conn, query))
            return effects | LOCKS if name == _DECLARE else effects
        if name == _EXIT:
            given = operation.gi_frame.f_locals
            if given["exc_val"] or given["self"].force_rollback:
                return ROLLS_BACK
            return COMMITS if given["self"]._outer_transaction else LOCKS
        if name == "BaseConnection._tpc_finish_gen":
            return COMMITS if operation.gi_frame.f_locals["action"] == "COMMIT" else ROLLS_BACK
        return UNKNOWN

    def _prepare(self, conn: Any, pgconn: Any, operation: Any, effects: int) -> Operation:
        has_committed = self.session.effects & WRITES and not self.session.unsaved
        if effects & COMMITS:
            self.note_unseen_loss(pgconn)
        try:
            self.session.sending(effects)
        except NotCommitted as error:
            if operation.__qualname__ == _EXIT:  # The block is over, so its transaction must end.
                yield from operation.gi_frame.f_locals["self"]._exit_gen(type(error), error, None)
                self.session.succeeded(ROLLS_BACK, False)
            raise
        if self.owes_begin and operation.__qualname__ == _ENTER:
            yield from conn._start_query()  # Or the block would commit, and not nest.
        self.owes_begin = self.begins
        if effects & RECALLS:
            self.catalog.recalls = True
        # Only a program that asks for `lastval()` pays for it, before its first use of a sequence.
        if self._has_sequences and self.catalog.recalls and effects & (WRITES | RECALLS):
            self._has_sequences = False
            if pgconn.transaction_status not in DOOMED and not has_committed:
                unsure = self.session.unsaved
                yield from conn._exec_command(FORGET_UNLESS_USED if unsure else FORGET_SEQUENCES)

    def _needs_no_begin(self, fields: dict[str, Any]) -> bool:
        if fields["_autocommit"] or fields["_pipeline"] or fields["pgconn"].transaction_status:
            return False
        if (level := fields["_isolation_level"]) is None:
            return self.default_is_read_committed and not self.session.changed
        return bool(level <= IsolationLevel.READ_COMMITTED)

    def _without_begin(self, fields: dict[str, Any], operation: Operation) -> Operation:
        fields["_autocommit"] = self.owes_begin = True
        try:
            return (yield from operation)
        finally:
            fields["_autocommit"] = False

    def _noting_hold(self, pgconn: Any, operation: Any) -> Operation:
        cursor = operation.gi_frame.f_locals["self"]
        if cursor.withhold:
            self.held_cursors.add(cursor.name)
        yield from operation
        if operation.__qualname__ == _CLOSE and pgconn.transaction_status not in DOOMED:
            self.held_cursors.discard(cursor.name)


def _text(conn: Any, query: Any) -> str | bytes:
    if isinstance(query, str | bytes):
        return query
    render: Any = sql  # Template strings came with psycopg 3.3.
    text: str = (
        query.as_string(conn) if hasattr(query, "as_string") else render.as_string(query, conn)
    )
    return text
