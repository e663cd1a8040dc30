"""What is done on an asyncpg connection, seen where every route meets: at its protocol."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from shardpool import PoolError
from shardpool.adapters.sql import (
    CHANGES_SESSION,
    COMMITS,
    RECALLS,
    ROLLS_BACK,
    UNKNOWN,
    WRITES,
    Session,
)
from shardpool.adapters.sql.postgresql import PostgreSQL

# The protocol's other members that leave nothing behind.
_HARMLESS = {
    "get_server_pid", "get_settings", "get_record_class", "is_in_transaction", "is_connected",
    "is_closed", "is_ssl", "queries_count", "_get_timeout", "_is_cancelling",
}  # fmt: skip


class InterfaceError(asyncpg.InterfaceError, PoolError):  # type: ignore[misc]
    """The pool's refusal, which code written for asyncpg catches too."""


def _sending(method: str, *, runs: bool = True) -> Callable[..., Awaitable[Any]]:
    """Wrap a method of the protocol. If it `runs` SQL, it first takes that, or a statement."""

    def send(self: "ProtocolTracker", *args: Any, **options: Any) -> Awaitable[Any]:
        effects = 0
        if runs:
            first = args[0] if args else options["state"]
            text = getattr(first, "query", first)
            effects = self.catalog.effects_of(text) if isinstance(text, str) else UNKNOWN
        return self._send(effects, getattr(self._protocol, method), *args, **options)

    return send


class ProtocolTracker:
    """Stands in for one connection's protocol, for life. Only the connection's loop uses it."""

    def __init__(self, raw: Any, catalog: PostgreSQL) -> None:
        self.raw = raw
        """The driver's own connection. What is sent through it is not tracked."""
        self.catalog = catalog
        self.session = Session(catalog, InterfaceError)
        self.begins = False
        """Whether a statement outside a transaction begins one, which `commit` ends."""
        self.recoded: set[tuple[int, str, str]] = set()
        """The types whose codecs have been set. asyncpg cannot list them."""
        self._protocol = raw._protocol
        self._running = 0
        self._has_sequences = False  # `lastval()` may give an earlier borrower's value.
        self._cancelling: asyncio.Future[None] | None = None
        self._suspect: BaseException | None = None  # An error that may have undone the transaction.
        self.mark_clean()

    @property
    def changed(self) -> bool:
        """Whether either side of the session may differ from what `mark_clean` saw."""
        return self.session.changed or self._callbacks() != self._clean_callbacks

    @property
    def at_rest(self) -> bool:
        """Whether the connection is open, with no operation under way."""
        return not (
            self._running
            or self.raw.is_closed()
            or self._protocol._is_cancelling()
            or self.raw._stmt_exclusive_section._acquired
        )

    def mark_clean(self) -> None:
        """Take the session as it is now for the one that each borrower should find."""
        self.session.clear()
        listeners, *others = self._callbacks()
        by_channel = {channel: set(callbacks) for channel, callbacks in listeners.items()}
        self._clean_callbacks = [by_channel, *map(set, others)]

    async def load_catalog(self) -> None:
        """Learn the database's functions, if that is due. Call it outside a transaction."""
        if self.catalog.claim_load():
            try:
                self.catalog.load(await self.raw.fetchval(self.catalog.QUERY))
            except asyncpg.PostgresError:
                if self.raw.is_closed():
                    raise
                self.catalog.load(None)

    async def commit(self) -> None:
        """Commit a transaction that `begins` opened. Raises if any write is left unsaved."""
        session = self.session
        if self.raw.is_closed() and self._suspect is not None:
            session.failed(0, self._suspect, undone=True)
        session.require_nothing_lost()
        if self.raw.is_closed():
            cause = "the connection was closed in a transaction"
        elif not self.begins or self.raw._top_xact is not None:
            cause = "a transaction was left open. Commit it, or use `async with conn.transaction()`"
        elif self._running:
            raise InterfaceError("not committed: another task is still using the connection")
        else:
            if self._protocol.is_in_transaction():
                await self.query("commit", None)
            return
        if session.unsaved:
            raise InterfaceError(f"not committed: {cause}")

    async def roll_back(self) -> None:
        """End whatever transaction the borrower has left."""
        self.begins, self._suspect, self.raw._top_xact = False, None, None
        self._has_sequences |= bool(self.session.effects & WRITES)
        if self._protocol.is_in_transaction():
            await self.query("rollback", None)

    async def clean(self) -> None:
        """Make both sides of the session as they were at the dial, with no statement prepared."""
        for callbacks in self._callbacks():
            callbacks.clear()
        await self.query(self.catalog.CLEAN, None)
        self._has_sequences = False
        self.raw._mark_stmts_as_closed()
        self.raw._pool_release_ctr += 1  # Statements and cursors that remain now refuse to run.
        while self.recoded:
            self._protocol.get_settings().remove_python_codec(*self.recoded.pop())

    async def cancel(self) -> None:
        """Ask the server to stop the statement that is running. The next waits for its answer."""
        if self._running and not self.raw.is_closed():
            if self._cancelling is None or self._cancelling.done():
                self._cancelling = self.raw._loop.create_future()
                self.raw._cancel_current_command(self._cancelling)
            await asyncio.wait([self._cancelling])

    def _callbacks(self) -> list[Any]:
        raw = self.raw
        loggers: object = getattr(raw, "_query_loggers", set())  # They came with asyncpg 0.29.
        return [raw._listeners, raw._log_listeners, raw._termination_listeners, loggers]

    # The rest is the protocol, as asyncpg's connections, statements and cursors call it.

    query = _sending("query")
    copy_in = _sending("copy_in")
    copy_out = _sending("copy_out")
    bind = _sending("bind")
    execute = _sending("execute")
    bind_execute = _sending("bind_execute")
    bind_execute_many = _sending("bind_execute_many")
    close_portal = _sending("close_portal", runs=False)
    close_statement = _sending("close_statement", runs=False)

    async def prepare(self, name: str, query: str, *args: Any, **options: Any) -> Any:
        if name and not name.startswith("__asyncpg_"):  # The next borrower may want that name.
            self.session.effects |= CHANGES_SESSION
        if self._has_sequences and isinstance(query, str):  # Later, it would drop an unnamed one.
            await self._forget_sequences(self.catalog.effects_of(query))
        return await self._send(0, self._protocol.prepare, name, query, *args, **options)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._protocol, name)
        if name not in _HARMLESS:
            self.session.effects |= UNKNOWN
        elif callable(member):
            setattr(self, name, member)  # It is found at once from now on.
        return member

    async def _send(self, effects: int, call: Any, /, *args: Any, **options: Any) -> Any:
        session, protocol = self.session, self._protocol
        if effects & COMMITS and not effects & ROLLS_BACK and self._suspect and session.unsaved:
            await self._probe()
        if self._has_sequences and effects & (WRITES | RECALLS):
            await self._forget_sequences(effects)
        session.sending(effects)
        self._running += 1
        try:
            if self._cancelling is not None:
                await asyncio.wait([self._cancelling])
                self._cancelling = None
            if self.begins and not protocol.is_in_transaction():
                await protocol.query("begin", None)
            result = await call(*args, **options)
        except BaseException as error:
            if self._suspect is None or not isinstance(error, asyncpg.InFailedSQLTransactionError):
                self._suspect = error
            from_server = getattr(error, "severity", None) is not None
            session.failed(effects, self._suspect, undone=from_server)
            raise
        finally:
            self._running -= 1
        if effects:
            self._suspect = None
        session.succeeded(effects, protocol.is_in_transaction())
        return result

    async def _forget_sequences(self, effects: int) -> None:
        """Only a program that asks for `lastval()` pays for this, before a borrower's first use."""
        if effects & RECALLS:
            self.catalog.recalls = True
        if self.catalog.recalls and effects & (WRITES | RECALLS):
            if not self.session.effects & WRITES:
                await self._send(0, self._protocol.query, "discard sequences", None)
            self._has_sequences = False

    async def _probe(self) -> None:
        """Find out whether an error of the client's, such as a timeout, undid the transaction.

        The server would answer a commit by rolling back, and asyncpg would not notice.
        """
        try:
            await self.query("select", None)
        except asyncpg.InFailedSQLTransactionError:
            self.session.require_nothing_lost()
