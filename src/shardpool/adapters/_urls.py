"""A server's URL as people type it.

Drivers quote what they cannot parse, and servers quote a name that they do not know. So a URL is
repaired, or refused in words that leave out its password, before it gets to either.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

from ._settings import unwrap

_URL = re.compile(r"([a-z][a-z0-9+._:-]*)://(.*)", re.IGNORECASE | re.DOTALL)
_HOST = r"(\[[^\]]*\]|[^:@#,\[\]]*)(:(\d|%3\d)*)?"
_HOSTS = re.compile(rf"{_HOST}(,{_HOST})*")
_SAFE_IN_LOGIN = "%:!$&'()*+,;="

_VARIABLE = re.compile(r"^(export\s+)?\w*(url|uri|dsn)\s*=", re.IGNORECASE)
_SPELLINGS = {"postgresql": "postgresql|postgres|postgis", "mysql": "mysql2?|mariadb"}
_HOLDS_PASSWORD = re.compile(r"(password|passwd|pwd)\s*=|://.*:.*@", re.IGNORECASE | re.DOTALL)
_FREE_TEXT = re.compile(r"passw|secret|options|_name|_command")
_AT_AFTER_HOST = re.compile(r"postgresql://[^/]*:[^/]*/(?![^@]*\?\w+=)[^@]*@")


def clean_url(option: str, text: str) -> str:
    """`unwrap` a URL, put its scheme in lower case, and percent-encode its user and password.

    Raises `ValueError`, quoting nothing, where part of a password could be taken for a host or a
    port. Only PostgreSQL's URLs may list several hosts, or have an @ in the path after a host.
    Text that is no URL is only unwrapped.
    """
    text = unwrap(text)
    if (url := _URL.fullmatch(text)) is None:
        return text
    scheme, rest = url[1].lower(), url[2]
    before_path = rest.partition("/")[0]
    # An @ in a query is no end of a login, and a ? in a password is no start of a query.
    for authority in re.split(r"\?\w+=", before_path)[0], before_path:
        login, at, hosts = authority.rpartition("@")
        hosts = re.split("[?#]", hosts)[0] if at or "@" not in before_path else hosts
        after = rest[len(login + at + hosts) :]
        if _HOSTS.fullmatch(hosts) and not (hosts and _names_a_server(after)):
            login = quote(login, _SAFE_IN_LOGIN, errors="surrogateescape")
            if after.startswith("?"):  # libpq would take an @ there for the end of a login.
                after = after.replace("@", "%40")
            if scheme.startswith("postgres") or _is_one_server(hosts, after):
                return f"{scheme}://{login}{at}{hosts}{after}"
    raise ValueError(
        f"{option} has no valid host and port: check that it has the form "
        "scheme://user:password@host:port/, and percent-encode any / in the password as %2F"
    )


def _is_one_server(hosts: str, after: str) -> bool:
    """Whether `urlsplit` can read the host and port, and no @ in the path casts doubt on them."""
    try:
        url = urlsplit(f"//{hosts}{after}")
        _ = url.port
    except ValueError:
        return False
    return not re.search("@" if hosts else ":.*@", url.path)


def _names_a_server(path: str) -> bool:
    """Whether a path is really the rest of a password, and then the host."""
    return re.match(r"/[^?]*@[^?]*[:/]", path) is not None


def read_url(option: str, text: str, scheme: str) -> dict[str, str]:
    """Give a clean URL's user, password, host, port and database, if it has them, and parameters.

    Bytes of a password that are not UTF-8 come as surrogates. An error is a `ValueError`.
    """
    if text and not text.startswith(f"{scheme}://"):
        raise ValueError(f"{option} must be a URL that begins with the scheme {scheme}://")
    try:
        url = urlsplit(text, allow_fragments=False)
    except ValueError:
        raise ValueError(f"{option} has no valid host and port") from None
    parts = {
        "user": url.username,
        "password": url.password,
        "host": url.hostname,
        "port": re.split(r"[@\]]", url.netloc)[-1].partition(":")[2],
        "database": url.path.strip("/"),
    }
    found = {name: part for name, part in parts.items() if part}
    for pair in filter(None, url.query.split("&")):
        name, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(r"[\w.-]+", name)):
            raise ValueError(
                f"{option} has a parameter that is no name=value pair: "
                "percent-encode any & in a value as %26"
            )
        # A + stands for a space, as in `urlencode`, but in a password it is far likelier a +.
        found[name] = value if "passw" in name else value.replace("+", " ")
    return {
        name: unquote(value, errors="surrogateescape" if name == "password" else "strict")
        for name, value in found.items()
    }


def connection_string(option: str, value: Any) -> Callable[[], Any]:
    """Check what may be a string or a function that returns one, and give it as a function."""
    if not (callable(value) or isinstance(value, str)):
        kind = type(value).__name__
        raise TypeError(f"{option} must be a string or a function that returns one, not {kind}")
    return value if callable(value) else lambda: value


@contextmanager
def dialing(
    option: str,
    text: object,
    keywords: Mapping[str, Any],
    scheme: str,
    refusal: type[Exception] = ValueError,
    read: Callable[[str, str, str], Mapping[str, Any]] = read_url,
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Give the block a clean connection string and what `read` finds in it, or raise `refusal`.

    Args:
        keywords: What the driver gets beside the string.
        scheme: "postgresql" or "mysql", which stands for all its usual spellings.
        read: Like `read_url`, it raises a `ValueError` that quotes no secret.
    """
    if not isinstance(text, str):
        raise TypeError(f"{option} must be a string, not {type(text).__name__}")
    spelling = rf"(?i)^(jdbc:)?({_SPELLINGS.get(scheme, scheme)})(\+\w+)?://"
    text = re.sub(spelling, f"{scheme}://", unwrap(_VARIABLE.sub("", unwrap(text))))
    try:
        if _URL.match(text) and not text.startswith(f"{scheme}://"):
            raise ValueError(f"{option} must begin with the scheme {scheme}://")
        found = read(option, address := clean_url(option, text), scheme)
        _refuse_misplaced_password({**found, **{k: v for k, v in keywords.items() if v}})
    except UnicodeError:
        _raise_alone(refusal(f"{option} is not valid UTF-8: percent-encode a % as %25"))
    except ValueError as error:
        _raise_alone(refusal(str(error)))
    try:
        yield address, found
    except Exception as error:
        if not _AT_AFTER_HOST.match(text):
            raise
        kind = refusal if isinstance(error, ValueError) else type(error)
        _raise_alone(
            kind(
                f"the dial failed, and the reason is withheld because {option} has an @ after its "
                "host: percent-encode any / in the password as %2F, and any other @ as %40"
            )
        )


def _refuse_misplaced_password(options: Mapping[str, Any]) -> None:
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


def _raise_alone(error: Exception) -> NoReturn:
    """Raise with no context at all. `from None` only hides it, and error trackers still read it."""
    try:
        raise error from None
    finally:
        error.__context__ = None
