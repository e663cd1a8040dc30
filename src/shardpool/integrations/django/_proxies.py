"""The connection and the cursors that Django is given in the place of the driver's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from shardpool.adapters import follow_job
from shardpool.integrations.django._borrower import Borrower

_BEFORE_A_STATEMENT = {"description": None, "rowcount": -1, "_query": None, "_executed": None}
_READING = frozenset({"results", "scroll", "set_result", "setinputsizes", "setoutputsize"})
_END = object()


class ConnectionProxy:
    """`connection.connection`. What Django itself does not need of it pins the connection."""

    __slots__ = ("_borrower",)

    _borrower: Any

    def __init__(self, borrower: Borrower) -> None:
        object.__setattr__(self, "_borrower", borrower)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._borrower.pool.connection_class

    def commit(self) -> None:
        self._borrower.commit()

    def rollback(self) -> None:
        self._borrower.rollback()

    def close(self) -> None:
        self._borrower.close()

    def __enter__(self) -> Self:
        self._borrower.expose()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._borrower.expose().__exit__(*exc_info)

    def __getattr__(self, name: str) -> Any:
        # Tracers and task queues try attributes, which must neither pin nor fail in another way.
        borrower = self._borrower
        if not borrower.mark[0] or not (borrower.conn or name in borrower.pool.manager.attributes):
            raise AttributeError(f"this connection has no attribute {name!r} here")
        return getattr(borrower.expose(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
        else:
            setattr(self._borrower.expose(), name, value)


class CursorProxy:
    """Has a driver's cursor on each connection that it is lent. The latest keeps the results."""

    _borrower: Any
    _name: str | None
    _assigned: dict[str, object]  # what each of the driver's cursors must be told
    _cursor: Any = None
    _conn: Any = None  # that of `_cursor`
    closed = False

    def __init__(self, borrower: Borrower, name: str | None = None) -> None:
        fields = self.__dict__
        fields["_borrower"], fields["_name"], fields["_assigned"] = borrower, name, {}

    @property
    def connection(self) -> Any:
        return self._borrower.proxy or self._borrower.proxy_type(self._borrower)

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self._borrower.use(self._send, "execute", args, kwargs)

    def mogrify(self, *args: Any, **kwargs: Any) -> Any:
        spare = CursorProxy(self._borrower)  # Another cursor in ours would drop our results.
        return self._borrower.use(lambda conn: spare._on(conn).mogrify(*args, **kwargs))

    def fetchone(self) -> Any:
        return self._read(self._latest().fetchone)

    def fetchmany(self, *args: Any, **kwargs: Any) -> Any:
        return self._read(self._latest().fetchmany, *args, **kwargs)

    def fetchall(self) -> Any:
        return self._read(self._latest().fetchall)

    def nextset(self) -> Any:
        return self._read(self._latest().nextset)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = iter(self._latest())
        held = self._conn is self._borrower.conn
        return iter(partial(self._read, next, rows, _END), _END) if held else rows

    def __next__(self) -> Any:
        return next(iter(self))

    def close(self) -> None:
        self.__dict__["closed"] = True
        if self._cursor is not None and self._borrower.mark[0]:
            self._read(self._cursor.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if self._cursor is None and name in _BEFORE_A_STATEMENT:
            return _BEFORE_A_STATEMENT[name]
        if self._cursor is None and name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._latest(), name)
        if not hasattr(value, "__self__"):
            return value
        return partial(self._read, value) if name in _READING else partial(self._call, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._assigned[name] = value
        if self._cursor is not None:
            setattr(self._cursor, name, value)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._borrower.use(self._send, method, args, kwargs)

    def _send(self, conn: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cursor, borrower = self._on(conn), self._borrower
        if borrower._kept_in is not None:
            follow_job(borrower._lease)
        result = getattr(cursor, method)(*args, **kwargs)
        if borrower.wrapper.atomic_blocks:
            borrower.note_statement(statement_of(method, args, kwargs))
        return self if result is cursor else result

    def _read(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A cursor whose connection has gone back has all of its results."""
        if self._conn is not self._borrower.conn:
            return method(*args, **kwargs)
        return self._borrower.use(lambda _: method(*args, **kwargs))

    def _latest(self) -> Any:
        return self._borrower.use(self._on) if self._cursor is None else self._cursor

    def _on(self, conn: Any) -> Any:
        if self._conn is not conn:
            borrower, fields = self._borrower, self.__dict__
            cursor = borrower.pool.create_cursor(borrower.on_connection, self._name)
            for name in self._assigned:
                setattr(cursor, name, self._assigned[name])
            if self.closed:
                cursor.close()
            fields["_cursor"], fields["_conn"] = cursor, conn
        return self._cursor


def statement_of(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The SQL in a call of a cursor's method, or None."""
    return args[0] if args and method != "callproc" else kwargs.get("query")
