"""What `AsyncShardPool` knows of psycopg and asyncpg. Other async drivers get only the ping.

`conn` is SQLAlchemy's adapter round the driver's connection, or None once that is closed.
"""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shardpool import Meta, adapters
from shardpool.integrations._on_loops import shutdown_of


def driver_of(conn: Any) -> Any:
    return getattr(conn, "_connection", None)


def socket_of(conn: Any) -> int | None:
    driver = driver_of(conn)
    if _is_closed(driver):
        return None
    return adapters.socket_of(
        driver._transport.get_extra_info("socket") if _is_asyncpg(driver) else driver
    )


def check_connection(
    conn: Any, meta: Meta, ping: Callable[[Any], object], ping_after: float
) -> None:
    """`adapters.check_connection`, in a greenlet and with the loop's timer.

    It shuts the socket down to end a ping. Cancelled, psycopg would wait for the server to agree.
    """
    descriptor = socket_of(conn)
    has_news = _is_closed(driver_of(conn)) if descriptor is None else adapters.watch(descriptor)(0)
    if not has_news and meta.idle_for < ping_after:
        return
    expired = False

    def expire() -> None:
        nonlocal expired
        expired = True
        shutdown(socket.SHUT_RDWR)

    with shutdown_of(descriptor) as shutdown:
        limit = adapters.ping_timeout(meta.time_left)
        timer = None if descriptor is None else asyncio.get_running_loop().call_later(limit, expire)
        try:
            ping(conn)
        except Exception:
            if not expired:
                raise
        finally:
            if timer is not None:
                timer.cancel()
    if expired:
        raise TimeoutError("the server did not answer a ping in time")


def renew_locks(conn: Any) -> None:
    """Fit a psycopg connection for another loop. A lock belongs to any where it was contended."""
    driver_of(conn).lock = asyncio.Lock()
    if hasattr(conn, "_execute_mutex"):
        conn._execute_mutex = asyncio.Lock()


@contextmanager
def closing_fully(conn: Any) -> Iterator[None]:
    """Wrap asyncpg's `close()`, which waits for the server and may be cut short.

    It waits on the connection's own loop. On another, that loop has stopped, so it is skipped.
    """
    if not _is_asyncpg(driver := driver_of(conn)):
        yield
        return
    if driver._loop is not asyncio.get_running_loop():
        driver.terminate()
    try:
        yield
    except asyncio.CancelledError:
        driver.terminate()
        raise


def _is_asyncpg(driver: object) -> bool:
    return hasattr(driver, "_stmt_exclusive_section")


def _is_closed(driver: Any) -> bool:
    return bool(driver.is_closed() if _is_asyncpg(driver) else getattr(driver, "broken", False))
