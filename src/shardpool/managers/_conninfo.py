"""PostgreSQL connection strings, as people type them. MySQL's URLs share some of the rules.

Both drivers quote what they cannot parse, and the server quotes a name that it does not know. So a
string is repaired, or refused in our own words, before it gets to either.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from shardpool.adapters import clean_url, unwrap

_VARIABLE = re.compile(r"^(export\s+)?\w*(url|uri|dsn)\s*=", re.IGNORECASE)
_SCHEME = re.compile(r"^(jdbc:)?(postgres(ql)?|postgis|pgsql|psql)(\+\w+)?://", re.IGNORECASE)
_OTHER_SCHEME = re.compile(r"[\w+.:-]+://")
_HOLDS_PASSWORD = re.compile(r"(password|passwd|pwd)\s*=|://.*:.*@", re.IGNORECASE | re.DOTALL)
_FREE_TEXT = re.compile(r"password|secret|options|application_name")
_AT_AFTER_HOST = re.compile(r"postgresql://[^/]*:[^/]*/(?![^@]*\?\w+=)[^@]*@")


def require_text(option: str, value: object) -> str:
    if not isinstance(value, str):
        kind = type(value).__name__
        raise TypeError(f"{option} must be a string or a function that returns one, not {kind}")
    return value


@contextmanager
def dialing(
    option: str,
    value: object,
    keywords: Mapping[str, Any],
    parse: Callable[[str], Mapping[str, Any]],
    refusal: type[Exception],
) -> Iterator[str]:
    """Give the block a clean connection string to dial, or raise `refusal`.

    Args:
        keywords: What the driver gets beside the string.
        parse: Returns the string's options as the driver will read them, or raises a `ValueError`
            that quotes no secret.
    """
    try:
        typed = _bare(require_text(option, value))
        address = _repaired(option, typed)
        given = {name: value for name, value in keywords.items() if value is not None}
        refuse_misplaced_password({**parse(address), **given})
    except UnicodeError:
        raise_alone(refusal(f"{option} is not valid UTF-8: percent-encode a % as %25"))
    except ValueError as error:
        raise_alone(refusal(str(error)))
    try:
        yield address
    except Exception as error:
        if not _AT_AFTER_HOST.match(typed):
            raise
        kind = refusal if isinstance(error, ValueError) else type(error)
        raise_alone(
            kind(
                f"the dial failed, and the reason is withheld because {option} has an @ after its "
                "host: percent-encode any / in the password as %2F, and any other @ as %40"
            )
        )


def _bare(text: str) -> str:
    """Remove what surrounds the string, and give PostgreSQL's scheme its one spelling."""
    return _SCHEME.sub("postgresql://", without_wrapping(text))


def without_wrapping(text: str) -> str:
    """`unwrap`, and also remove a `DATABASE_URL=` in front."""
    return unwrap(_VARIABLE.sub("", unwrap(text)))


def _repaired(option: str, text: str) -> str:
    if _OTHER_SCHEME.match(text) and not text.startswith("postgresql://"):
        raise ValueError(f"{option} has a scheme other than postgresql://")
    return clean_url(option, text)


def refuse_misplaced_password(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        for text in value if isinstance(value, list | tuple) else [value]:
            if isinstance(text, str) and not _FREE_TEXT.search(name) and _is_misplaced(name, text):
                raise ValueError(
                    f"the value of {name} holds a URL, a login or a password. Pass a URL as the "
                    "first argument. Separate keywords with spaces, and a URL's parameters with &"
                )


def _is_misplaced(name: str, text: str) -> bool:
    if name in ("host", "hostaddr"):
        has_login = any(re.match(r"[^/@].*@", host) for host in text.split(","))
    else:
        has_login = name in ("dbname", "database") and bool(re.search(":.*@", text))
    return has_login or bool(_HOLDS_PASSWORD.search(text))


def raise_alone(error: Exception) -> NoReturn:
    """Raise with no context at all. `from None` only hides it, and error trackers still read it."""
    try:
        raise error from None
    finally:
        error.__context__ = None
