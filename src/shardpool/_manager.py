"""The interface between a pool and one kind of connection."""

import inspect
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from ._dial_errors import is_full

C = TypeVar("C")

Outdated = Literal["connection", "all"] | None

PLAIN_HOOKS = (
    "survives", "can_commit", "disown", "detach", "retryable", "backend_full", "outdated",
    "socket_of", "fast_path", "begin", "renew",
)  # fmt: skip


class Meta(NamedTuple):
    """What `recycle` is told about a connection. Times are in seconds."""

    age: float
    """Time since it was opened."""
    idle_for: float
    """Time since it was last returned."""
    uses: int
    """Checkouts so far, not counting this one."""
    generation: int
    """How many times the pool had been invalidated when it began opening."""
    time_left: float | None
    """What remains of this acquire's timeout, or None if it has none."""


class FastPath(NamedTuple):
    """When one connection's hooks would have nothing to do, so that the pool may skip them."""

    descriptor: int
    """Its socket. `recycle` is needed if input, an error or a close has arrived there."""
    ping_after: float
    """`recycle` is also needed once it has been idle for this many seconds. 0 means always."""
    is_clean: Callable[[Any], object] | None = None
    """Called with it at a return. If the answer is true, neither `commit` nor `reset` is needed."""


class _Hooks(ABC, Generic[C]):
    """The members that are plain functions on both kinds of manager."""

    thread_bound: bool = False
    """If true, connections never move, and every call is made on the thread that owns them."""

    immovable_reason: str | None = None
    """If set, connections never move between shards, and this is why a reservoir is refused."""

    # The latest `fast_path` in the class's line, and the hooks as they stood beside it.
    _with_fast_path: ClassVar[dict[str, object]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.fast_path is not cls._with_fast_path.get("fast_path"):
            names = "fast_path", "recycle", "commit", "reset"
            cls._with_fast_path = {name: getattr(cls, name) for name in names}

    def retryable(self, error: Exception) -> bool:
        """Say whether a dial that raised `error` may succeed later, so that callers should wait."""
        return False

    def backend_full(self, error: Exception) -> bool:
        """Say whether a `retryable` error means that the backend is at its limit of connections.

        By default, the codes and wordings of PostgreSQL, its poolers, MySQL and Redis do.
        """
        return is_full(error)

    def outdated(self, conn: C, error: Exception) -> Outdated:
        """Say what must be replaced to cure a borrower's `error`: "connection", "all" or None."""
        return None

    def survives(self, conn: C, error: Exception) -> bool:
        """Say whether `conn` is provably clean although `error` left the `with` block."""
        return False

    def can_commit(self, conn: C) -> bool:
        """Say whether `commit` would save the block's work, if it does not raise.

        Override it where a commit can do nothing and report nothing. The WSGI middleware asks.
        """
        return True

    def socket_of(self, conn: C) -> int | None:
        """Give the descriptor of the socket that `conn` alone uses, if it has one.

        Under a `Budget`, the pool then sees the server hang up before it passes the place on.
        """
        return conn.fileno() if isinstance(conn, socket.socket) else None

    def fast_path(self, conn: C) -> FastPath | None:
        """Say, once for each new connection, when `recycle`, `commit` and `reset` may be skipped.

        It is not asked if one of those three has been overridden or patched since this was defined.
        """
        return None

    def begin(self, conn: C) -> None:
        """Keep the rest of this lease's work in a transaction, which only `commit` saves.

        The middlewares call it, so that a failed request can be rolled back. It must not do I/O.
        """

    def renew(self, conn: C) -> C:
        """As a lease ends, make `conn` useless to its borrower, and give a new object in its place.

        The other hooks and the next borrower get that one. It is called on whichever thread ends
        the lease, so it must neither block nor do I/O.
        """
        return conn

    def disown(self, conn: C) -> None:
        """Undo what marks `conn` as pooled, now that `take()` or a leak has given it away."""

    def detach(self, conn: C) -> Any:
        """Prepare `conn` to leave its shard. The result is what `attach` gets."""
        return conn


class Manager(_Hooks[C]):
    """Tells a `Pool` how to open, check and close connections. Only `connect` is required.

    Methods are called from many threads at once, never under a lock of the pool's, and never
    twice at once for one connection. Those that are not overridden are not called at checkout or
    return.
    """

    @abstractmethod
    def connect(self) -> C:
        """Open a connection. Runs on a helper thread, unless `thread_bound`."""

    def recycle(self, conn: C, meta: Meta) -> None:
        """Check a connection before it is handed out, and raise to reject it: no result counts.

        Only one that comes straight from `connect` is not checked. The pool cannot interrupt this
        call, so anything that blocks should honour `meta.time_left`. A `TimeoutError` says that a
        ping got no answer, and retires the other idle connections too.
        """

    def commit(self, conn: C) -> None:
        """Finish the work of a `with` block that ended cleanly. An error reaches the caller."""

    def reset(self, conn: C) -> None:
        """Clean a returned connection for its next user, or raise to have it closed."""

    def cancel(self, conn: C) -> None:
        """Ask the server to stop the query that is running on `conn`, if one is.

        It alone is called while another thread uses the connection, whose lease may just be over.
        """

    def attach(self, parked: Any) -> C:
        """Turn the result of `detach` back into a connection, in its new shard.

        If this fails it must free `parked`, unless that is the connection itself.
        """
        return parked  # type: ignore[no-any-return]

    def disconnect(self, conn: C) -> None:
        """Close a connection: by default with its `close()`, if it has one. Errors are logged."""
        if close := getattr(conn, "close", None):
            close()


class AsyncManager(_Hooks[C]):
    """The `Manager` of an `AsyncPool`. The hooks that it defines here are coroutines.

    Every call for a connection is made on the loop that owns it; except that, if that loop is not
    running and callers wait at a limit, another may `detach` or `disconnect` an idle one.
    Connections move between loops only if both `detach` and `attach` are overridden.
    """

    @abstractmethod
    async def connect(self) -> C:
        """Open a connection. Runs in a task of its own, which outlives a cancelled caller."""

    async def recycle(self, conn: C, meta: Meta) -> None:
        """Check a connection, and raise to reject it. Cancelled at the acquire's deadline."""

    async def commit(self, conn: C) -> None:
        """Finish the work of a block that ended cleanly. An error reaches the caller."""

    async def reset(self, conn: C) -> None:
        """Clean a returned connection for its next user, or raise to have it closed."""

    async def cancel(self, conn: C) -> None:
        """Ask the server to stop the query that is running on `conn`, if one is."""

    async def attach(self, parked: Any) -> C:
        """Turn the result of `detach` into a connection on the running loop.

        If this fails or is cancelled, it must free `parked`, unless that is the connection itself.
        """
        return parked  # type: ignore[no-any-return]

    async def disconnect(self, conn: C) -> None:
        """Close a connection: by default with its `close()`, awaited if need be."""
        if (close := getattr(conn, "close", None)) and inspect.isawaitable(closing := close()):
            await closing


def check_kind(manager: object, wanted: type[Any]) -> None:
    """Refuse what is not a `wanted`, and an `async` hook that nothing would await."""
    if isinstance(manager, type):
        raise TypeError(f"pass a manager, not its class: {manager.__name__}(...)")
    name = f"{type(manager).__module__}.{type(manager).__qualname__}"
    if not isinstance(manager, Manager | AsyncManager):
        raise TypeError(f"the manager must subclass {wanted.__name__}, and {name} does not")
    blocking = isinstance(manager, Manager)
    if not isinstance(manager, wanted):
        use = "a Manager: use Pool" if blocking else "an AsyncManager: use AsyncPool"
        raise TypeError(f"{name} is {use}")
    awaited = ("connect", "recycle", "commit", "reset", "cancel", "attach", "disconnect")
    for hook in (*PLAIN_HOOKS, *(awaited if blocking else ())):
        if inspect.iscoroutinefunction(getattr(manager, hook)):
            raise TypeError(f"{name}.{hook} must be a plain function: it is never awaited")


def override(manager: Manager[Any] | AsyncManager[Any], name: str) -> Any:
    """Return the manager's method `name`, or None if that is only the default."""
    method = getattr(manager, name)
    defaults = getattr(Manager, name), getattr(AsyncManager, name)
    return None if getattr(method, "__func__", None) in defaults else method


class Hooks:
    """A manager's methods. Those that would do nothing are None."""

    def __init__(self, manager: Manager[Any] | AsyncManager[Any]) -> None:
        self.manager: Any = manager
        self.recycle = override(manager, "recycle")
        self.renew = override(manager, "renew")
        self.commit = override(manager, "commit")
        self.reset = override(manager, "reset")
        self.cancel = override(manager, "cancel")
        as_written = all(  # the hooks are still those that its `fast_path` was written for
            getattr(getattr(manager, name), "__func__", None) is function
            for name, function in manager._with_fast_path.items()
        )
        self.fast_path = override(manager, "fast_path") if as_written else None
