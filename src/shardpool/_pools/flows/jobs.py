"""The flows that run in the background: dial, detach and close.

Each pauses once before it starts. From then on, closing it settles the books without a call to the
manager, which is how a job ends when its thread or loop is gone.
"""

import socket
from array import array
from contextlib import ExitStack
from functools import partial
from inspect import iscoroutinefunction
from math import inf
from weakref import ref

from ..._core.backend import Failure
from ..._core.connection import Connection, Form, Mobility
from ..._core.lock import put_off
from ..._core.shard import Shard
from ..._core.share import Place
from ..._core.waiter import Completion, Dial, Transfer
from ..._engine import ThreadWaker, Waker, now
from ..._errors import PoolError
from ..._manager import FastPath
from ..._runtime import sockets
from ..._runtime.steps import run_steps
from ..._runtime.tls import recover_from_tls
from ..runner import Flow, Runner, log

HANG_UP_WAIT = 0.1
"""Seconds for which a budget's place is kept after a close, until the server has hung up too."""


class JobRunner(Runner):
    """Starts these flows, as the pool's transitions ask."""

    def start_dial(self, dial: Dial) -> None:
        job = open_connection(self, dial)
        dial.job = ref(job)
        self.start_later("dial", dial.shard, job)

    def start_detach(self, shard: Shard, connection: Connection, transfer: Transfer | None) -> None:
        self.start_later("detach", shard, detach_idle(self, shard, connection, transfer))

    def start_close(
        self,
        shard: Shard | None,
        connection: Connection,
        transfer: Transfer | None,
        completion: Completion | None,
    ) -> None:
        home = None if self.mobility.portable(connection) else shard
        job = close(self, connection, transfer, completion)
        if (cancelling := connection.cancelling) is None:
            self.start_later("close", home, job)
        else:
            cancelling.close = partial(self.start_later, "close", home, job)
            self.state.lock.later(cancelling.wake)


def detach(runner: Runner, connection: Connection) -> bool:
    """Call the manager's `detach`, and say whether the connection survived."""
    try:
        parked = runner.hooks.manager.detach(connection.conn)
    except Exception as error:
        connection.form, connection.closed_as = Form.ATTACHED, "detach_failed"
        runner.report("detach", error)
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


def open_connection(runner: Runner, dial: Dial) -> Flow[None]:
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
        except runner.aborts:
            raise
        except BaseException as error:
            runner.announce("dial_failed", since=dial.started, error=error)
            if state.dial_failed(dial, _classify(runner, error)):
                runner.report("a background dial", error)
            else:
                recover_from_tls(error)
        else:
            identity = sockets.identify(runner.ask("socket_of", conn)) if shared else None
            fast_path = None
            try:
                fast_path = _fast_path(runner, conn)
                runner.announce("opened", since=dial.started)
            finally:
                state.dialled(dial, conn, identity, fast_path)
        runner.log_reports()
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
        runner.report("fast_path", error)
        return None


def _classify(runner: Runner, error: BaseException) -> Failure:
    if isinstance(error, Exception) and runner.ask("retryable", error):
        return Failure(error, retryable=True, full=bool(runner.ask("backend_full", error)))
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
                runner.report("attach", error)
        if connection.form is not Form.LOST:
            descriptor = runner.config.budget and runner.ask("socket_of", connection.conn)
            with sockets.duplicate(descriptor) as sock:
                yield runner.hooks.manager.disconnect(connection.conn)
                has_disconnected = True
                if sock is not None:
                    yield from _await_hang_up(sock, runner.waker())
    except Exception as error:
        runner.report("disconnect", error)
    finally:
        try:
            if not (has_disconnected or put_off(_hang_up, runner, connection)):
                _hang_up(runner, connection)
            with_pool = runner.state.closed and connection.closed_as == "invalidated"
            reason = "pool_closed" if with_pool else connection.closed_as
            runner.announce("closed", since=connection.born, reason=reason)
            runner.state.disconnected(connection, transfer, completion)
        except BaseException:  # a signal, on a bound main thread
            runner.state.disconnected(connection, transfer, completion)
            raise


def _hang_up(runner: Runner, connection: Connection) -> None:
    """End a session that its driver has not, as when its loop is closed, to free its place."""
    limited = runner.config.budget or runner.config.max_total
    if limited and connection.form is Form.ATTACHED and not runner.state.lock.defunct():
        with sockets.duplicate(runner.ask("socket_of", connection.conn)) as sock:
            if sock is not None:
                run_steps(_await_hang_up(sock, ThreadWaker()))


def _await_hang_up(sock: socket.socket, waker: Waker) -> Flow[None]:
    """A server counts a session until it has seen it end, and the next dial could overtake that."""
    deadline = now() + HANG_UP_WAIT
    while not sockets.has_hung_up(sock) and now() < deadline:
        yield waker.wait(0.001)
