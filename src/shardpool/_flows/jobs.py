"""The flows that run in the background: dial, detach and close.

Each pauses once before it starts. From then on, closing it settles the books without a call to the
manager, which is how a job ends when its thread or loop is gone.
"""

from .._errors import PoolError
from .._runtime.tls import recover_from_tls
from .._state.records import Entry, Errand, Form, Outcome, Shard
from .flow import Driver, Flow, log, report


def detach(driver: Driver, entry: Entry) -> bool:
    """Call the manager's `detach`, and say whether the connection survived."""
    try:
        parked = driver.hooks.manager.detach(entry.conn)
    except Exception as error:
        entry.form = Form.ATTACHED
        report(driver, "detach", error)
        return False
    entry.wrapped = parked is not entry.conn
    entry.conn, entry.form = parked, Form.DETACHED
    return True


def attach(driver: Driver, entry: Entry) -> Flow[None]:
    entry.form = Form.LOST if entry.wrapped else Form.ATTACHED  # in case this fails
    conn = driver.hooks.manager.attach(entry.conn)
    if driver.mobility.on_loops:  # a thread must not pause here, where a signal would lose `conn`
        conn = yield conn
    entry.conn, entry.form = conn, Form.ATTACHED


def dial(driver: Driver, errand: Errand, aborts: tuple[type[BaseException], ...]) -> Flow[None]:
    """Open a connection. `aborts` are the exceptions that mean that the job was called off."""
    core, config = driver.core, driver.config
    try:
        try:
            yield
            conn = yield driver.hooks.manager.connect()
        except aborts:
            raise
        except BaseException as error:
            if core.dial_failed(errand, error, True) is False:
                report(driver, "a dial whose caller had gone", error)
            else:
                recover_from_tls(error)
        else:
            if core.dialled(errand, conn):
                log.warning(
                    "pool %r has more than max_size=%d connections, as that is a limit per "
                    "thread; set max_total to limit the process",
                    config.name,
                    config.max_size,
                )
    except BaseException:  # called off; or, on a bound main thread, cut short by a signal
        core.dial_failed(errand, PoolError(f"pool {config.name!r}: the dial was cancelled"), False)
        raise


def fetch(driver: Driver, shard: Shard, entry: Entry, errand: Errand | None) -> Flow[None]:
    """Detach an idle connection on its own loop, so that others can take it."""
    intact = False
    try:
        yield
        intact = detach(driver, entry)
    finally:
        driver.core.detached(shard, entry, errand, intact)


def close(
    driver: Driver, entry: Entry, errand: Errand | None, outcome: Outcome | None
) -> Flow[None]:
    """The one path that destroys a connection."""
    try:
        yield
        if entry.form is Form.DETACHED:
            try:
                yield from attach(driver, entry)
            except Exception as error:
                report(driver, "attach", error)
        if entry.form is not Form.LOST:
            yield driver.hooks.manager.disconnect(entry.conn)
    except Exception as error:
        report(driver, "disconnect", error)
    finally:
        try:
            driver.core.disconnected(entry, errand, outcome)
        except BaseException:  # a signal, on a bound main thread
            driver.core.disconnected(entry, errand, outcome)
            raise
