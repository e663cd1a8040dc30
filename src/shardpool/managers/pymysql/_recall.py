"""Keeps `LAST_INSERT_ID()`, `FOUND_ROWS()`, `ROW_COUNT()` and warnings from the next borrower.

Ordinary statements set them, so clearing them at the return would cost every borrower a round trip.
They are cleared just before a statement that reads them, sparing those that are the borrower's own.
"""

import re
from typing import Any

from pymysql import ProgrammingError
from pymysql.constants import CR, FLAG

_ASKED_FOR = re.compile(
    rb"(?P<id>last_insert_id|identity|\bcall\b)|(?P<found>found_rows)"
    rb"|(?P<count>row_count(?!\s*+[=`]))|(?P<warnings>warning|error|diagnostics)"
)
_MOST_IDS = 1000

# MariaDB keeps its warnings until a statement uses a table.
_CLEAR_ALL = "DO (SELECT LAST_INSERT_ID(0) FROM (SELECT 1) t)"
_CLEAR_ALL_BUT_ID = "DO (SELECT 1 FROM (SELECT 1) t)"
_CLEAR_ID_UNLESS = "SET last_insert_id = LAST_INSERT_ID() * (LAST_INSERT_ID() IN ({}))"


class Recall:
    """Which of these values one borrower has set. Only that borrower reads or writes it."""

    __slots__ = ("started", "_ids", "_selected", "_warned", "_changed_rows")

    def __init__(self) -> None:
        self.started = self._selected = self._warned = self._changed_rows = False
        # The server reports an id that was supplied just like one that it made, though only the
        # second sets LAST_INSERT_ID(). None once the value is known to be the borrower's.
        self._ids: set[int] | None = {0}

    @property
    def is_full(self) -> bool:
        return self._ids is not None and len(self._ids) > _MOST_IDS

    def succeeded(self, result: Any, wrote: bool) -> None:
        self.started = True
        self._warned |= bool(result.warning_count)
        self._changed_rows = not result.field_count and bool(result.affected_rows)
        if result.field_count:
            self._selected = True
        if self._ids is not None:
            if not result.field_count:
                self._ids.add(result.insert_id)
            elif wrote:
                self._ids = _with_returned_id(self._ids, result)

    def failed(self) -> None:
        self.started = self._warned = True
        self._changed_rows = False

    def clearing(self, sql: bytes) -> list[str]:
        """The statements to run before `sql`, which may read any of these values."""
        if not self.started:
            self._ids, self._selected, self._warned = None, True, True
            return [_CLEAR_ALL]
        asked = {found.lastgroup for found in _ASKED_FOR.finditer(sql.lower())}
        ids = self._ids if not asked or "id" in asked else None
        rows = "found" in asked and not self._selected
        warnings = "warnings" in asked and not self._warned
        if "count" in asked and self._changed_rows:  # Any statement would overwrite it.
            if rows or (ids == {0} and b"last_insert_id" in sql.lower()):
                raise ProgrammingError(
                    CR.CR_UNKNOWN_ERROR,
                    "beside ROW_COUNT(), this asks for a value that no statement has set since the "
                    "connection was acquired: ask for ROW_COUNT() in a statement of its own",
                )
            return []
        statements = []
        if rows or warnings:
            self._selected = self._warned = True
            statements.append(_CLEAR_ALL_BUT_ID)
        if ids is not None:
            self._ids = None
            statements.append(_CLEAR_ID_UNLESS.format(",".join(map(str, ids))))
        return statements


def _with_returned_id(ids: set[int], result: Any) -> set[int] | None:
    """MariaDB's INSERT ... RETURNING reports no id, unless that is among the columns."""
    for at, field in enumerate(result.fields):
        if field.flags & FLAG.AUTO_INCREMENT and result.rows:
            ids.add(int(result.rows[0][at]))
            return ids
    return None
