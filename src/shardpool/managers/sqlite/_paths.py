"""Settles a SQLite path into a name under which every connection finds the same database.

SQLite creates whatever file it is asked for, so a slip in a name gives an empty database and no
error. A name under which a file exists is taken as it stands. Any other is repaired or refused.
"""

import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from shardpool.adapters import unwrap

_URI = re.compile(r"file:(//[^/?#]*)?([^?#]*)(\?[^#]*)?(#.*)?", re.IGNORECASE | re.DOTALL)
_URL = re.compile(r"://|^(jdbc:)?sqlite3?(\+\w+)?:", re.IGNORECASE)
_PARAMETERS = re.compile(r"\?\w+=|[&;](mode|cache|vfs|immutable)=")
_LEFTOVERS = re.compile(r"""^["']|["']$|^(export )?[A-Z_]+=""")

_PRIVATE = (
    "path names an in-memory or temporary database, so each connection of the pool would "
    "get an empty one of its own. Use a file, if need be in a temporary directory"
)


def database_name(path: str | bytes | os.PathLike[str], *, uri: bool | None) -> str:
    """Return an absolute file name, or a URI. `uri` is the option of `sqlite3.connect`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    name = os.fsdecode(path)
    if name.strip() in ("", ":memory:"):
        raise ValueError(_PRIVATE)
    means_uri = name.startswith("file:") and (uri is None or uri)
    if (parts := _URI.fullmatch(_unwrapped(name))) and (means_uri or not os.path.isfile(name)):
        return _settle_uri(parts, as_typed=_URI.fullmatch(name))
    return _settle_file(os.path.expanduser(name))


def _settle_uri(parts: re.Match[str], as_typed: re.Match[str] | None) -> str:
    authority, path, query, fragment = parts.groups("")
    name = _decoded(path)
    options = dict(parse_qsl(query[1:]))
    in_memory = name == ":memory:" or options.get("mode") == "memory"
    if options.get("vfs") == "memdb":
        if not name.startswith("/"):
            raise ValueError(_PRIVATE)
    elif not name or (in_memory and options.get("cache") != "shared"):
        raise ValueError(_PRIVATE)
    elif not in_memory and authority in ("", "//", "//localhost"):
        # A file's name may have been put after `file:` without escaping its % or #.
        unescaped, mark, later_query = (path + fragment).partition("?")
        readings = [
            (_decoded((as_typed or parts)[2]), query),
            (unescaped, query or mark + later_query),
        ]
        name, query = next((each for each in readings if os.path.isfile(each[0])), (name, query))
        return Path(_settle_file(name)).as_uri() + query
    return f"file:{authority}{path}{query}"


def _decoded(path: str) -> str:
    name = unquote(path, errors="surrogateescape").partition("\0")[0]
    return name[1:] if os.name == "nt" and re.match(r"/\w:", name) else name


def _settle_file(name: str) -> str:
    if not os.path.isfile(name):
        name = os.path.expanduser(_unwrapped(name))
    if not os.path.isfile(name):
        _refuse_slips(name)
    path = Path(name).absolute()  # Later dials may follow a chdir.
    if ".." in path.parts:  # After a link, this leads to the parent of its target.
        last = len(path.parts) - path.parts[::-1].index("..")
        path = Path(os.path.realpath(Path(*path.parts[:last])), *path.parts[last:])
    return str(path)


def _refuse_slips(name: str) -> None:
    if name.lower() in ("", ":memory:"):
        raise ValueError(_PRIVATE)
    if _URL.search(name):
        raise ValueError("path must be a file name such as 'app.db', or a 'file:' URI, not a URL")
    if _PARAMETERS.search(name):
        raise ValueError("path has parameters, which only work as in 'file:app.db?mode=ro'")
    if _LEFTOVERS.search(name):
        raise ValueError("path has a stray quote or a NAME= in front, and no file has that name")


def _unwrapped(name: str) -> str:
    while (inner := unwrap(name)) != name:
        name = inner
    return name
