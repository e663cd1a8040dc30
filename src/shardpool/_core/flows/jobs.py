"""The flows that run in the background: dial, detach and close.

Each pauses once before it starts. From then on, closing it settles the books without a call to the
manager, which is how a job ends when its thread or loop is gone.
"""

import socket
from array import array
from contextlib import ExitStack
from inspect import iscoroutinefunction
from math import inf

from ..._engine import now
from ..._errors import PoolError
from ..._manager import FastPath
from ..._runtime import sockets
from ..._runtime.tls import recover_from_tls
from ..backend import Failure
from ..connection import Connection, Form, Mobility
from ..lock import put_off
from ..shard import Shard
from ..share import Place
from ..waiter import Completion, Dial, Transfer
from .flow import Flow, Runner, announce, ask, log, log_reports, report

HANG_UP_WAIT = 0.1
"""Seconds for which a budget's place is kept after a close, until the server has hung up too."""


def detach(runner: Runner, connection: Connection) -> bool:
    """Call the manager's `detach`, and say whether the connection survived."""
    try:
        parked = runner.hooks.manager.detach(connection.conn)
    except Exception as error:
        connection.form, connection.closed_as = Form.ATTACHED, "detach_failed"
        report(runner, "detach", error)
        return False
    connection.wrapped = parked is not connection.conn
    if connection.wrapped:
        connection.set_fast_path(None)  # `attach` will make another connection of it
    connection.conn, connection.form = parked, Form.DETACHED
    connection.keep_alive()
    return True


def attach(runner: Runner, connection: Connection) -> Flow[None]:
    connection.form = Form.LOST if connection.wrapped else Form.ATTACHED  # in case this fails
    conn = runner.hooks.manager.attach(parked := connection.conn)
    if runner.mobility.on_loops:  # a thread must not pause here, where a signal would lose `conn`
        conn = yield conn
        connection.keep_alive(False)
    connection.conn, connection.form = conn, Form.ATTACHED
    if conn is not parked:
        connection.set_fast_path(None)


def open_connection(
    runner: Runner, dial: Dial, aborts: tuple[type[BaseException], ...]
) -> Flow[None]:
    """Open a connection. `aborts` are the exceptions that mean that the job was called off."""
    state, config = runner.state, runner.config
    shared = config.budget is not None and config.budget.path is not None
    until_admitted = ExitStack()
    try:
        try:
            yield
            if dial.context and runner.mobility is not Mobility.ONE_THREAD:  # else it has it
                for variable, value in dial.context.items():  # a job starts in an empty context
                    variable.set(value)
            if (place := dial.place) and not (yield from _is_granted(runner, place)):
                state.dial_called_off(dial, None)
                return
            dial.started = now() if place else dial.started  # the wait was not the backend's fault
            while shared and not until_admitted.enter_context(sockets.delaying_forks()):
                until_admitted.close()
                yield runner.waker().wait(0.001)
            conn = yield runner.hooks.manager.connect()
        except aborts:
            raise
        except BaseException as error:
            announce(runner, "dial_failed", since=dial.started, error=error)
            if state.dial_failed(dial, _classify(runner, error)):
                report(runner, "a dial that failed no caller", error)
            else:
                recover_from_tls(error)
        else:
            identity = sockets.identify(ask(runner, "socket_of", conn)) if shared else None
            fast_path = None
            try:
                fast_path = _fast_path(runner, conn)
                announce(runner, "opened", since=dial.started)
            finally:
                outgrown = state.dialled(dial, conn, identity, fast_path)
            if outgrown:
                log.warning(
                    "pool %r has more than max_size=%d connections, as that is a limit per "
                    "thread; set max_total to limit the process",
                    config.name,
                    config.max_size,
                )
        log_reports(runner)
    except BaseException:  # called off; or, on a bound main thread, cut short by a signal
        state.dial_called_off(dial, PoolError(f"pool {config.name!r}: the dial was cancelled"))
        raise
    finally:
        until_admitted.close()


def _is_granted(runner: Runner, place: Place) -> Flow[bool]:
    place.waker = waker = runner.waker()
    try:
        while place.granted is None:
            yield waker.wait(inf)
    finally:
        place.waker = None  # or the connection's place would keep its first loop alive
    return place.granted


def _fast_path(runner: Runner, conn: object) -> FastPath | None:
    """The manager's answer. Its numbers are made fit for C here, where a failure harms nothing."""
    try:
        if runner.hooks.fast_path is None or (given := runner.hooks.fast_path(conn)) is None:
            return None
        descriptor, ping_after, is_clean = given
        if iscoroutinefunction(is_clean):  # its coroutine would pass for true, and lose commits
            log.warning("pool %r: is_clean must be a plain function", runner.config.name)
            return None
        return FastPath(array("i", [descriptor])[0], float(ping_after), is_clean)
    except Exception as error:
        report(runner, "fast_path", error)
        return None


def _classify(runner: Runner, error: BaseException) -> Failure:
    if isinstance(error, Exception) and ask(runner, "retryable", error):
        return Failure(error, retryable=True, full=bool(ask(runner, "backend_full", error)))
    return Failure(error)


def detach_idle(
    runner: Runner, shard: Shard, connection: Connection, transfer: Transfer | None
) -> Flow[None]:
    """Detach an idle connection on its own loop, so that others can take it."""
    intact = False
    try:
        yield
        intact = detach(runner, connection)
    finally:
        runner.state.detached(shard, connection, transfer, intact)


def close(
    runner: Runner, connection: Connection, transfer: Transfer | None, completion: Completion | None
) -> Flow[None]:
    """The one path that destroys a connection."""
    has_disconnected = False
    try:
        yield
        if connection.form is Form.DETACHED:
            try:
                yield from attach(runner, connection)
            except Exception as error:
                report(runner, "attach", error)
        if connection.form is not Form.LOST:
            descriptor = runner.config.budget and ask(runner, "socket_of", connection.conn)
            with sockets.duplicate(descriptor) as sock:
                yield runner.hooks.manager.disconnect(connection.conn)
                has_disconnected = True
                if sock is not None:
                    yield from _await_hang_up(runner, sock)
    except Exception as error:
        report(runner, "disconnect", error)
    finally:
        try:
            if not (has_disconnected or put_off(_hang_up, runner, connection)):
                _hang_up(runner, connection)
            with_pool = runner.state.closed and connection.closed_as == "invalidated"
            reason = "pool_closed" if with_pool else connection.closed_as
            announce(runner, "closed", since=connection.born, reason=reason)
            runner.state.disconnected(connection, transfer, completion)
        except BaseException:  # a signal, on a bound main thread
            runner.state.disconnected(connection, transfer, completion)
            raise


def _hang_up(runner: Runner, connection: Connection) -> None:
    """End a session that its driver has not, as when its loop is closed, to free its place."""
    limited = runner.config.budget or runner.config.max_total
    if limited and connection.form is Form.ATTACHED and not runner.state.lock.defunct():
        with sockets.duplicate(ask(runner, "socket_of", connection.conn)) as sock:
            if sock is not None:
                sockets.hang_up(sock, HANG_UP_WAIT)


def _await_hang_up(runner: Runner, sock: socket.socket) -> Flow[None]:
    """A server counts a session until it has seen it end, and the next dial could overtake that."""
    deadline, waker = now() + HANG_UP_WAIT, runner.waker()
    while not sockets.has_hung_up(sock) and now() < deadline:
        yield waker.wait(0.001)
