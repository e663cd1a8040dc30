"""What asyncpg has no public way to do: see a running operation, and forget a session's state."""

import gc
from asyncio import AbstractEventLoop
from collections import deque
from typing import Any

import asyncpg
from asyncpg.protocol import NO_TIMEOUT
from asyncpg.protocol.protocol import PreparedStatementState


def at_rest(conn: asyncpg.Connection) -> bool:
    """Say whether the connection is open, with no operation under way. Sends nothing."""
    return not (
        conn.is_closed()
        or conn._protocol._is_cancelling()
        or conn._stmt_exclusive_section._acquired  # A query, also between its round trips.
        or not conn._transport.is_reading()  # A copy, whose output is taking a piece.
        or _awaits_reply(conn._protocol)
    )


def _awaits_reply(protocol: Any) -> bool:
    """Ask the protocol, which shows its state only in how it refuses a command.

    It refuses to close a statement that is in use, but first refuses anything while it is busy.
    """
    in_use = PreparedStatementState("", "", protocol, asyncpg.Record, False)
    in_use.attach()
    try:
        protocol.close_statement(in_use, NO_TIMEOUT).send(None)
    except asyncpg.InternalClientError:
        return False
    except asyncpg.InterfaceError:
        pass
    return True


def has_work_ready(loop: AbstractEventLoop) -> bool:
    """Say whether a task or callback may be waiting for its turn. Asking costs less than a turn."""
    if (ready := getattr(loop, "_ready", None)) is not None:
        return bool(ready)
    # uvloop has the same queue, but shows it only to the collector.
    queues = [each for each in gc.get_referents(loop) if type(each) is deque]
    return not queues or any(queues)


def tracking_codecs(connection_class: type) -> type:
    """Return a subclass that notes the types whose codecs change. asyncpg cannot list them."""

    class Tracking(connection_class):  # type: ignore[misc]
        __slots__ = ("_recoded_types",)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._recoded_types: set[tuple[int, str, str]] = set()  # Only its holder uses it.
            super().__init__(*args, **kwargs)

        async def _introspect_type(self, typename: str, schema: str) -> Any:
            found = await super()._introspect_type(typename, schema)
            self._recoded_types.add((found["oid"], typename, schema))
            return found

    Tracking.__name__ = Tracking.__qualname__ = connection_class.__name__
    return Tracking


async def discard_session(conn: Any) -> None:
    """Make both sides of a connection of a `tracking_codecs` class as they were at the dial."""
    for callbacks in "_listeners", "_log_listeners", "_termination_listeners", "_query_loggers":
        if hasattr(conn, callbacks):  # Query loggers came with asyncpg 0.29.
            getattr(conn, callbacks).clear()
    await conn.execute("discard all")
    conn._mark_stmts_as_closed()
    conn._pool_release_ctr += 1  # The borrower's statements and cursors now refuse to run.
    settings = conn.get_settings()
    while conn._recoded_types:
        settings.remove_python_codec(*conn._recoded_types.pop())
