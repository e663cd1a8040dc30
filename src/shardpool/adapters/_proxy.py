"""Stand-ins for a driver's objects, which work until their lease ends and never after.

They serve where the driver's own object cannot be copied for each lease, as when it is written in
C. A proxy passes `isinstance` for the class of what it stands for.
"""

import inspect
import time
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, Self

from .._errors import PoolError
from .._runtime.fork import PerProcess

_PROTOCOLS = {
    *("__enter__", "__exit__", "__iter__", "__next__", "__aiter__", "__anext__"),
    *("__len__", "__getitem__", "__setitem__"),
}
# What these methods give once the lease has ended, so that tidying up does no harm.
_WHEN_ENDED: dict[str, object] = {
    **dict.fromkeys(("close", "shutdown", "wait_closed", "__exit__")),
    "is_closing": True,
    "fileno": -1,
}
_RESULTS = {"rowcount", "lastrowid", "description", "statusmessage"}  # These can still be read.
_PAUSE = 0.01


class Guard:
    """Makes the proxies of one connection, and sees each use of them. Subclass it to watch those.

    Any thread may be using a proxy. All else is for whoever holds the connection for the pool.
    """

    def __init__(self, conn: Any) -> None:
        self.conn = conn
        """The driver's own object."""
        # Each lease has a list of its own, with an entry for each call in progress. A caller adds
        # its entry and then checks that the list is current; `end_lease` replaces the list and then
        # copies it. The list's lock orders the two, so at least one of them sees the other.
        self._calls: list[None] = []
        self._overrun: list[None] | None = None

    @classmethod
    def of(cls, conn: Any) -> Self:
        """The guard behind a proxy. What a subclass of the manager made instead gets a new one."""
        return conn._proxied[0] if hasattr(conn, "_proxied") else cls(conn)

    @staticmethod
    def target_of(proxy: Any) -> Any:
        """What a proxy stands for. Anything else stands for itself."""
        return proxy._proxied[2] if isinstance(proxy, Proxy) else proxy

    def proxy(self, target: Any, parent: Any = None, origin: str = "") -> Any:
        """Stand in for `target` during this lease. The method `origin` of `parent` returned it."""
        proxy = _new(_classes().get(type(target)) or _make_class(type(target)))
        calls = self._calls if parent is None else parent._proxied[1]
        _set_state(proxy, (self, calls, target, parent, origin))
        return proxy

    @staticmethod
    def renew(conn: Any) -> Any:
        """A manager's `renew`."""
        if not isinstance(conn, Proxy):
            return conn
        guard, _, target, _, _ = conn._proxied
        guard.end_lease()
        return guard.proxy(target)

    def end_lease(self) -> None:
        """Stop every proxy made so far."""
        calls, self._calls = self._calls, []
        if calls.copy():
            self._overrun = calls

    @property
    def running(self) -> bool:
        """Whether the borrower is in a call."""
        return bool(self._calls)

    @property
    def overrun(self) -> bool:
        """Whether a call outlasted its lease. The connection must then only be closed."""
        return self._overrun is not None

    def wait(self, interrupt: Callable[[], object]) -> None:
        """Wait until no thread is in a call, after which the connection is safe to close."""
        self.end_lease()
        while self._overrun:
            interrupt()
            time.sleep(_PAUSE)

    def call(self, proxy: Any, target: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Call a method of `target` for its `proxy`."""
        return getattr(target, name)(*args, **kwargs)

    def get(self, target: Any, name: str) -> Any:
        return getattr(target, name)

    def set(self, target: Any, name: str, value: Any) -> None:
        setattr(target, name, value)

    def interrupted(self) -> None:
        """An awaited call has been cancelled, or has timed out."""


class Proxy:
    """Each class that is stood in for has a subclass of this, with a method for each of its own."""

    __slots__ = ("_proxied", "__dict__", "__weakref__")
    _proxied: tuple[Guard, list[None], Any, Any, str]  # guard, calls, target, parent, origin

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._proxied[2].__class__

    def __repr__(self) -> str:
        return f"<pooled {self.__class__.__module__}.{self.__class__.__qualname__}>"

    def __getattr__(self, name: str) -> Any:
        if name == "_proxied":  # A copy is being made.
            raise AttributeError(name)
        guard, calls, target, _, _ = self._proxied
        if name in _RESULTS:
            return getattr(target, name)
        if guard._calls is not calls:
            if name == "closed":
                return True
            if name.startswith("__"):
                raise AttributeError(name)
        value = using(self, guard.get, name)
        if isinstance(value, MethodType | BuiltinMethodType) and (
            name not in getattr(target, "__dict__", ())  # where a callback would be
        ):
            return partial(_forward(name), self)
        if name == "connection" and value is guard.conn:
            return _root(self)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(type(self)):  # A patched method lasts for this lease.
            object.__setattr__(self, name, value)
        else:
            using(self, self._proxied[0].set, name, value)


def using(proxy: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(target, *args)` as a use of `proxy`: raises if its lease has ended."""
    guard, calls, target, _, _ = proxy._proxied
    try:
        calls.append(None)
        if guard._calls is not calls:
            raise _ended(proxy)
        return function(target, *args)
    finally:
        calls.pop()


def origin_of(proxy: Any) -> str:
    """The method that returned it, or "" if it is the connection."""
    origin: str = proxy._proxied[4]
    return origin


def _root(proxy: Any) -> Any:
    while (parent := proxy._proxied[3]) is not None:
        proxy = parent
    return proxy


def _ended(proxy: Proxy) -> PoolError:
    return PoolError(
        f"this {proxy.__class__.__name__} cannot be used, as its connection has gone back to the "
        "pool: finish with it inside the block, or acquire another"
    )


def _when_ended(proxy: Proxy, name: str) -> object:
    if name not in _WHEN_ENDED:
        raise _ended(proxy)
    return _WHEN_ENDED[name]


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        guard, calls, target, _, _ = self._proxied
        try:
            calls.append(None)
            if guard._calls is not calls:
                return _when_ended(self, name)
            result = guard.call(self, target, name, args, kwargs)
            return self if result is target else result
        finally:
            calls.pop()

    return method


def _forward_awaited(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        self._proxied[1].append(None)  # Now, as a task can be cancelled before its first step.
        return finish(self, args, kwargs)

    async def finish(self: Proxy, args: Any, kwargs: Any) -> Any:
        guard, calls, target, _, _ = self._proxied
        try:
            if guard._calls is not calls:
                return _when_ended(self, name)
            return await guard.call(self, target, name, args, kwargs)
        except BaseException as error:
            if isinstance(error, TimeoutError) or not isinstance(error, Exception):
                guard.interrupted()
            raise
        finally:
            calls.pop()

    return method


def _make_class(kind: type) -> type[Proxy]:
    methods: dict[str, object] = {"__slots__": ()}
    for name in dir(kind):
        if name in _PROTOCOLS or not name.startswith("_"):
            member = getattr(kind, name, None)
            if inspect.iscoroutinefunction(member):
                methods[name] = _forward_awaited(name)
            elif inspect.isfunction(member) or (
                inspect.ismethoddescriptor(member) and callable(member)
            ):
                methods[name] = _forward(name)
    return _classes().setdefault(kind, type(kind.__name__, (Proxy,), methods))


_classes = PerProcess(dict[type, type[Proxy]])  # Any thread adds to it, under the dict's own lock.
_new, _set_state = object.__new__, vars(Proxy)["_proxied"].__set__
