"""Reads a connection string as libpq does, with errors that quote no secret."""

import re
from collections.abc import Mapping
from typing import Any

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

_QUOTE = "Put a value that has a space in single quotes, as in password='a b'"
_ENCODE = "percent-encode any & = or space in a value"

# By a phrase in libpq's message. One in another language gets the general advice.
_CAUSES = {
    "percent-encoded token": "has a % that begins no escape: percent-encode it as %25",
    "forbidden value %00": "has a %00: percent-encode its % as %25",
    "unterminated quoted string": r"has a quote that is not closed. Write one in a value as \'",
    'missing "=" after': f"has a word that is no keyword=value pair. {_QUOTE}",
    "invalid connection option": f"has an unknown keyword{{name}}. {_QUOTE}",
    "invalid URI query parameter": f"has an unknown parameter{{name}}: {_ENCODE}",
    "key/value separator": f"has a parameter that is no name=value pair: {_ENCODE}",
    "unexpected spaces": "has a space in its URL: percent-encode it as %20",
}


def parse(option: str, conninfo: str, scheme: str) -> Mapping[str, Any]:
    try:
        return conninfo_to_dict(conninfo)
    except ProgrammingError as error:
        raise ValueError(f"{option} {_cause(conninfo, str(error))}") from None


def _cause(conninfo: str, message: str) -> str:
    if re.match(r"postgresql://|\w+\s*=", conninfo):
        for phrase, cause in _CAUSES.items():
            if phrase in message:
                return cause.format(name=_harmless_name(conninfo, message))
    return "must be a URL that begins with the scheme postgresql://, or keyword=value pairs"


def _harmless_name(conninfo: str, message: str) -> str:
    """Return the name that libpq quotes, unless it may be the rest of a password."""
    if quoted := re.search(r'"(\w+)"$', message.strip()):
        before, _, after = conninfo.rpartition(quoted[1])
        if not re.search(r"(pass|pwd|secret)\w*\s*=", before, re.I) and not re.search(
            "@|%40", after
        ):
            return f" {quoted[0]}"
    return ""
