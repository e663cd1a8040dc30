"""Sees every command that a connection sends, and knows whether any has changed its session."""

import re
import weakref
from collections.abc import Iterator
from typing import Any

from shardpool import PoolError

from ._metrics import Tally

_CHANGING = b"""
    select auth hello reset readonly readwrite asking subscribe psubscribe ssubscribe monitor
""".split()
_BEYOND_RESET = b"sync", b"psync", b"replconf", b"quit"
_OF_TRANSACTIONS = b"watch", b"unwatch", b"multi", b"exec", b"discard"
_RESETTABLE_CLIENT = b"setname reply tracking caching no-evict no-touch".split()
_HARMLESS_CLIENT = b"""
    id info list getname getredir trackinginfo kill pause unpause unblock help
""".split()

# A command's name starts a line, so what has none of these need not be parsed.
_NAMES = b"|".join([*_CHANGING, *_BEYOND_RESET, *_OF_TRANSACTIONS, b"client", b"script"])
_MAY_MATTER = re.compile(rb"\n(?:%b)\s" % _NAMES, re.IGNORECASE).search
_LENGTH = re.compile(rb"[*$](\d+)\r\n").match
_WRAPPED = "send_packed_command", "read_response"
_RETURNED = "this connection has gone back to the pool: call get_connection()"


class Session:
    """Takes the place of the two methods through which all of a connection's traffic passes.

    Only the connection's holder reads or writes it. It is the connection's `_shardpool`.
    """

    def __init__(self, conn: Any, tally: Tally) -> None:
        self._conn = weakref.ref(conn)  # so that dropping the connection closes it
        self._own = {name: vars(conn).get(name) for name in _WRAPPED}
        self.tally, self.sock = tally, getattr(conn, "_sock", None)
        self.is_idle = False
        self.unanswered = 0  # the sends that no read has followed
        self.clear()
        if all(hasattr(type(conn), name) for name in _WRAPPED):  # Else it delegates, unseen.
            conn.send_packed_command, conn.read_response = self._send, self._read

    def clear(self) -> None:
        """Note that the session is as the next borrower should find it."""
        self.changed = self.beyond_reset = self._lasting = self._watching = self._in_multi = False

    def _send(self, command: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_idle:
            raise PoolError(_RETURNED)
        pieces: list[Any] = [command] if isinstance(command, bytes | str) else list(command)
        if pieces and (pieces[0][:1] != b"*" or any(map(_MAY_MATTER, pieces))):
            self._note_all(pieces)
        self.unanswered += 1
        if own := self._own["send_packed_command"]:
            return own(pieces, *args, **kwargs)
        conn: Any = self._conn()
        return type(conn).send_packed_command(conn, pieces, *args, **kwargs)

    def _read(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_idle:
            raise PoolError(_RETURNED)
        # Any other read either gets its reply or closes the connection.
        may_miss = kwargs.get("timeout") is not None or "disconnect_on_error" in kwargs
        self.unanswered = max(self.unanswered, 1) if may_miss else max(self.unanswered - 1, 0)
        if own := self._own["read_response"]:
            return own(*args, **kwargs)
        conn: Any = self._conn()
        return type(conn).read_response(conn, *args, **kwargs)

    def _note_all(self, pieces: list[Any]) -> None:
        try:
            for words in _commands(b"".join(pieces)):
                self._note(*words)
        except (TypeError, ValueError):  # It is not a list of whole commands.
            self.beyond_reset = True
        self.changed = self._lasting or self._watching or self._in_multi or self.beyond_reset

    def _note(self, name: bytes, second: bytes = b"") -> None:
        if name == b"watch":
            self._watching = True
        elif name == b"multi":
            self._in_multi = True
        elif name == b"unwatch" or (name in (b"exec", b"discard") and self._in_multi):
            self._watching = False
            self._in_multi &= name == b"unwatch"
        elif name == b"auth" and getattr(self._conn(), "_re_auth_token", None) is not None:
            pass  # It is the pool's new token, or that is about to follow it.
        elif name in _CHANGING or (name == b"client" and second in _RESETTABLE_CLIENT):
            self._lasting = True
        elif name == b"client":
            self.beyond_reset |= second not in _HARMLESS_CLIENT
        else:
            self.beyond_reset |= name in _BEYOND_RESET or (name, second) == (b"script", b"debug")


def _commands(data: bytes) -> Iterator[list[bytes]]:
    """The first two words of each, in lower case."""
    at = 0
    while at < len(data):
        words, (count, at) = [], _length(data, at)
        for place in range(count):
            size, at = _length(data, at)
            if place < 2:
                words.append(data[at : at + min(size, 20)].lower())
            at += size + 2
        yield words


def _length(data: bytes, at: int) -> tuple[int, int]:
    if (found := _LENGTH(data, at)) is None:
        raise ValueError
    return int(found[1]), found.end()
