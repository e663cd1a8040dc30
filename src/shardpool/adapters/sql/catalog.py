"""What is known of one database's functions, views and triggers, and so of each statement."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from math import inf
from typing import ClassVar, NamedTuple

from .effects import COMMITS, LOCKS, UNKNOWN, WRITES

_MOST_REMEMBERED = 4_000_000  # characters of statements
_LONGEST_REMEMBERED = 40_000
_ENTRY = 200  # what an entry costs beside its text
_FRESH_FOR = 60.0

_BITS = 8  # A name's value has its effects when used, and above them those when written to.
_WHEN_USED = (1 << _BITS) - 1


class Definition(NamedTuple):
    """What the server runs when a statement names a function, a view or a table."""

    name: str
    body: str | int
    """Its SQL, or else its effects."""
    on_write: bool = False
    """Whether it runs only if the statement writes, as a trigger does."""


class _Knowledge:
    """`names` never changes. Any thread adds to the rest, where a race only misjudges `size`."""

    __slots__ = ("names", "answers", "size")

    def __init__(self, names: Mapping[str, int]) -> None:
        self.names = names
        self.answers: dict[str | bytes, int] = {}
        self.size = 0


class Catalog(ABC):
    """Gives the effects of statements, on any thread. A forked child needs one of its own.

    Until it has been loaded, it takes every call of a function for unknown.
    """

    refused_after_loss: ClassVar[int] = WRITES | LOCKS | COMMITS
    """The statements that a `Session` must stop once the server has undone its transaction.

    A savepoint is among them, as going back to a new one would pass for the borrower's rollback.
    """

    def __init__(self) -> None:
        # Each is replaced whole by any thread.
        self._known = _Knowledge({})
        self._due = -inf

    def effects_of(self, sql: str | bytes) -> int:
        """The effects of a text, which may hold several statements. Takes linear time."""
        known = self._known
        try:  # On 3.13t, `get` would lock a table that all threads share.
            return known.answers[sql]
        except KeyError:
            text = sql if isinstance(sql, str) else sql.decode(errors="replace")
        effects = 0
        for tokens in self._readings(text):
            for statement in _statements(tokens):
                own = self._of_statement(statement, known.names)
                effects |= _with_mentions(own, self._mentions(statement), known.names)
        self._remember(known, sql, effects := effects & _WHEN_USED)
        return effects

    @property
    def is_stale(self) -> bool:
        """Whether it was loaded so long ago that another client may have changed the schema."""
        return time.monotonic() >= self._due and bool(self._known.names)

    def claim_load(self) -> bool:
        """Say whether the caller, who is talking to the server anyway, should load it now."""
        if (moment := time.monotonic()) < self._due:
            return False
        if self._known.names:  # Otherwise each caller needs the answer, and none can wait for it.
            self._due = moment + _FRESH_FOR
        return True

    def expire(self) -> None:
        """Have it loaded at the next chance, as the schema has changed."""
        self._due = -inf

    def define(self, definitions: Iterable[Definition]) -> None:
        """Replace what is known. Names are in lower case, and one may have many definitions."""
        definitions = list(definitions)
        names = dict.fromkeys((each.name for each in definitions), 0)
        rules = list(self._rules(definitions, names))
        changed = True
        while changed:  # until the effects of each name have reached all that use it
            changed = False
            for name, own, mentions, on_write in rules:
                effects = _with_mentions(own, mentions, names)
                if on_write:
                    effects = ((effects | effects >> _BITS) & _WHEN_USED) << _BITS
                if effects & ~names[name]:
                    names[name] |= effects
                    changed = True
        self._known, self._due = _Knowledge(names), time.monotonic() + _FRESH_FOR

    def _rules(
        self, definitions: list[Definition], names: Mapping[str, int]
    ) -> Iterator[tuple[str, int, set[str], bool]]:
        for name, body, on_write in definitions:
            if isinstance(body, int):
                yield name, body, set(), on_write
                continue
            for tokens in self._readings(body):
                mentions = names.keys() & self._mentions(tokens)
                yield name, self._of_body(tokens, names), mentions, on_write

    def _remember(self, known: _Knowledge, sql: str | bytes, effects: int) -> None:
        if len(sql) <= _LONGEST_REMEMBERED:
            known.size += len(sql) + _ENTRY
            if known.size > _MOST_REMEMBERED:
                known.answers, known.size = {}, 0
            known.answers[sql] = effects

    @abstractmethod
    def _readings(self, text: str) -> Iterable[list[str]]:
        """Its tokens, in lower case and without comments, for each way the server may read it."""

    def _mentions(self, tokens: list[str]) -> Iterable[str]:
        """The names that these tokens may refer to, without their quotes."""
        return map(unquoted, set(tokens))

    @abstractmethod
    def _of_statement(self, tokens: list[str], names: Mapping[str, int]) -> int:
        """The effects of one statement, but for those of the `names` in it."""

    def _of_body(self, tokens: list[str], names: Mapping[str, int]) -> int:
        """The same for the whole body of a function, a view or a trigger."""
        return UNKNOWN


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def unquoted(token: str) -> str:
    mark = token[:1]
    return token[1:-1].replace(mark * 2, mark) if mark in ("`", '"') else token


def _statements(tokens: list[str]) -> Iterator[list[str]]:
    return (list(group) for is_end, group in groupby(tokens, ";".__eq__) if not is_end)


def _with_mentions(effects: int, mentions: Iterable[str], names: Mapping[str, int]) -> int:
    for name in mentions:
        effects |= names.get(name, 0)
    return effects | effects >> _BITS if effects & WRITES else effects
