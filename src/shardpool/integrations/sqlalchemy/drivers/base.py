"""One connection, as the pool needs to see it. The managers' own tracking does the work."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, ClassVar, NamedTuple

from sqlalchemy import exc

from shardpool import PoolError
from shardpool.adapters import PerProcess
from shardpool.adapters.sql import Session

_LEVELS = """select current_setting('transaction_isolation') || ', '
    || current_setting('default_transaction_isolation')"""


class CommitRefused(PoolError, exc.PendingRollbackError):
    """The server has undone writes of the transaction, so the rest cannot be committed."""


class DriverOptions(NamedTuple):
    """What the connections of one pool have in common."""

    dialect: Any
    clean_session: bool | None
    lazy_begin: bool
    shared: PerProcess[dict[Any, Any]]
    """Where they keep their catalog. Any thread adds to it, with `setdefault`."""


class Driver(ABC):
    """Knows what each borrower has done to a connection, and undoes it.

    It is made before the connect listeners run. Only the connection's holder uses it, but for
    `cancel`. For an async driver it is called in a greenlet, where plain code can await.

    Args:
        conn: The DBAPI connection, just dialled.
        configure: Runs the connect listeners again.
    """

    packages: ClassVar[set[str]]
    """Those of the connections that it can serve."""
    wraps_cursors: ClassVar[bool] = False
    """Whether it sees a statement only if that is sent through `watching`."""
    reads_on_demand: ClassVar[bool] = False
    """Whether an ordinary cursor needs the connection for each row."""

    session: Session

    def __init__(self, conn: Any, settings: DriverOptions, configure: Callable[[], None]) -> None:
        self._is_async = settings.dialect.is_async
        self.conn = conn
        """What SQLAlchemy's record holds."""
        self.raw = conn._connection if self._is_async else conn
        """The driver's own connection, which for an async one is inside SQLAlchemy's adapter."""
        self.lent = conn
        """What a borrower uses."""
        self.may_skip_begin = False
        """Whether `lazy_begin` is on, and a read gives the same rows with no transaction."""
        self._settings, self._configure = settings, configure

    @classmethod
    def serves(cls, conn: Any, dialect: Any) -> bool:
        """A `creator` may give something other than the dialect's kind of connection."""
        kinds = dialect.get_driver_connection(conn).__class__.__mro__
        return any(kind.__module__.partition(".")[0] in cls.packages for kind in kinds)

    @staticmethod  # noqa: B027
    def prepare_dial(args: Any, keywords: dict[str, Any]) -> None:
        """Add to the keywords of the driver's `connect`."""

    @abstractmethod
    def settle(self) -> None:
        """Commit, and take the session as it is now for what each borrower should find."""

    @abstractmethod
    def renew(self) -> None:
        """Make all that the borrower may have kept raise. It can replace `conn` and `lent`."""

    @abstractmethod
    def reset(self) -> bool:
        """Roll back, and clean if need be. False, or an error, if it must be closed instead."""

    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def cancel(self, dial: Callable[[], Any]) -> Any:
        """The manager's hook, to be awaited if async. `dial` opens one more DBAPI connection."""

    def expose(self) -> Any:
        """The DBAPI connection, for the application's own use."""
        return self.lent

    def driver_connection(self) -> Any:
        return self._settings.dialect.get_driver_connection(self.expose())

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        """A cursor for the application's own use."""
        return self.lent.cursor(*args, **kwargs)

    def watching(self, cursor: Any) -> Any:
        """What to call `execute` on, for a cursor of `conn`."""
        return cursor

    def commit(self) -> None:
        self.lent.commit()

    def roll_back(self) -> None:
        self.lent.rollback()

    def autocommit_switch(self) -> tuple[Any, str, object]:
        """An object, its attribute and a value that turn autocommit on, and send nothing."""
        return self.conn, "autocommit", True

    def is_busy(self) -> bool:
        """Whether a thread, a task or a generator is in the middle of using it."""
        return False

    def cut_off(self) -> None:
        """Close a connection that is busy, with no harm to whoever is using it."""
        self.conn.close()

    def disown(self) -> None:  # noqa: B027
        """Make `conn` an ordinary connection."""

    def closing(self) -> AbstractContextManager[None]:
        """Wraps the pool's close of an async connection."""
        return nullcontext()

    def learn_level(self) -> None:
        """The server, the role or the engine may each have chosen a stricter one."""
        if self._settings.lazy_begin:
            with closing(self.conn.cursor()) as cursor:
                cursor.execute(_LEVELS)
                row = cursor.fetchone()
            (levels,) = row.values() if isinstance(row, dict) else row
            self.may_skip_begin = levels == "read committed, read committed"
            self.usual_level = self.level()

    def level(self) -> object:
        """The one that the driver would ask for as it begins a transaction."""
        return getattr(self.autocommit_switch()[0], "isolation_level", None)

    def _must_clean(self, changed: bool) -> bool:
        always = self._settings.clean_session
        return changed if always is None else always

    def _replace(self, raw: Any) -> None:
        """Serve `raw` from now on. An async driver's old adapter stays with its old connection."""
        if self._is_async:
            old, self.conn = self.conn, object.__new__(type(self.conn))
            for kind in type(old).__mro__:
                for name in vars(kind).get("__slots__", ()):
                    setattr(self.conn, name, getattr(old, name))
            self.conn._connection = raw
        else:
            self.conn = raw
        self.lent, self.raw = self.conn, raw
