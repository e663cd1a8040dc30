"""The effects of SQLite's statements. They also serve for a database that we do not know."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from .catalog import Catalog, Definition
from .effects import CHANGES_SESSION, COMMITS, LOCKS, ROLLS_BACK, UNKNOWN, WRITES

__all__ = ["SQLite"]

# What is left unclosed takes the rest of the text, so that no part is read twice.
_SCANNER = re.compile(
    r"""[\s\ufeff]++|--[^\n]*+|/\*.*?(?:\*/|\Z)"""
    r"""|('[^']*+'?|"[^"]*+"?|`[^`]*+`?|\[[^\]]*+\]?|\w++|.)""",
    re.DOTALL,
)
_QUOTES = "'\"`[]"
_WRITING = {"insert", "update", "delete", "replace", "merge"}
_COMMANDS = {
    **dict.fromkeys(("(", "select", "values", "with", "explain", "show", "describe"), 0),
    **dict.fromkeys((*_WRITING, "create", "alter", "drop", "truncate"), WRITES),
    **dict.fromkeys(("analyze", "reindex", "vacuum"), WRITES),
    **dict.fromkeys(("begin", "savepoint", "release"), LOCKS),
    **dict.fromkeys(("commit", "end"), COMMITS),
    "rollback": ROLLS_BACK,
}
_TEMPORARY = {"temp", "temporary", "volatile", "#"}
# With a value, any other pragma sets something for the connection.
_PRAGMAS = {
    **dict.fromkeys(("table_info", "table_xinfo", "table_list", "foreign_key_list"), 0),
    **dict.fromkeys(("index_info", "index_xinfo", "index_list", "wal_checkpoint"), 0),
    **dict.fromkeys(("integrity_check", "quick_check", "foreign_key_check"), 0),
    **dict.fromkeys(("user_version", "application_id", "incremental_vacuum", "optimize"), WRITES),
}


class SQLite(Catalog):
    """Give `load` the rows of `QUERY`, from a connection that has been configured."""

    QUERY = "select name from sqlite_temp_master"

    def load(self, rows: Iterable[tuple[str]]) -> None:
        self.define(Definition(name.lower(), CHANGES_SESSION, on_write=True) for (name,) in rows)

    def _readings(self, text: str) -> Iterator[list[str]]:
        yield [token.lower() for token in _SCANNER.findall(text) if token]

    def _mentions(self, tokens: list[str]) -> Iterable[str]:
        return {token.strip(_QUOTES) for token in tokens}

    def _of_statement(self, tokens: list[str], names: Mapping[str, int]) -> int:
        command = tokens[0]
        if "pragma" in tokens[:4] and command in ("pragma", "explain"):
            return _of_pragma(tokens[tokens.index("pragma") + 1 :])
        effects = _COMMANDS.get(command, UNKNOWN)
        if command == "with" and _WRITING.intersection(tokens):
            effects |= WRITES
        if (
            (command == "create" and _makes_temporary(tokens))
            or (command == "select" and "into" in tokens)
            or (":", "=") in pairwise(tokens)
            or ("load_extension", "(") in pairwise(tokens)
        ):
            effects |= UNKNOWN
        return effects


def _makes_temporary(tokens: list[str]) -> bool:
    """Whether a CREATE says so before its first parenthesis or query."""
    for token in tokens:
        if token.strip(_QUOTES) in _TEMPORARY:
            return True
        if token in ("(", "as", "on"):
            break
    return False


def _of_pragma(tokens: list[str]) -> int:
    name, *value = (tokens[2:] if tokens[1:2] == ["."] else tokens) or [""]
    return _PRAGMAS.get(name, CHANGES_SESSION) if value else 0
