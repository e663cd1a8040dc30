"""Turns a MySQL URL, as people type it, into PyMySQL's keywords. No error quotes a password."""

import re
from collections.abc import Callable, Mapping
from ssl import CERT_REQUIRED, SSLContext
from typing import Any

from pymysql import ProgrammingError

from shardpool.adapters import dialing, read_url

_VERIFIES = re.compile(r'{\s*"rejectUnauthorized"\s*:\s*true\s*}')
_YES, _NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


def _flag(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ValueError
    return text.lower() in _YES


_TEXT = (
    *("user", "password", "host", "database", "unix_socket", "bind_address", "charset"),
    *("sql_mode", "init_command", "program_name", "read_default_file", "read_default_group"),
    *("collation", "ssl_mode", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password"),
)
_FLAGS = (
    *("autocommit", "local_infile", "use_unicode", "reconnect"),
    *("ssl", "ssl_disabled", "ssl_verify_cert", "ssl_verify_identity"),
)
# How each parameter is read, and what it must be for that.
_PARAMETERS: dict[str, tuple[Callable[[str], object], str]] = {
    **dict.fromkeys(_TEXT, (str, "text")),
    **dict.fromkeys(_FLAGS, (_flag, "true or false")),
    **dict.fromkeys(("port", "client_flag", "max_allowed_packet"), (int, "a whole number")),
    **dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), (float, "a number")),
}
_OTHER_NAMES = {
    "db": "database",
    "passwd": "password",
    "sslmode": "ssl_mode",
    "sslaccept": "ssl_mode",
    "sslrootcert": "ssl_ca",
    "ssl_check_hostname": "ssl_verify_identity",
}
_TLS_MODES: dict[str, dict[str, Any]] = {
    "DISABLED": {"ssl_disabled": True},
    "PREFERRED": {},
    "REQUIRED": {"ssl": True},
    "VERIFY_CA": {"ssl_verify_cert": True, "ssl_verify_identity": False},
    "VERIFY_IDENTITY": {"ssl_verify_cert": True, "ssl_verify_identity": True},
}
_OTHER_MODES = {  # libpq's and Prisma's
    **dict.fromkeys(("VERIFY_FULL", "STRICT"), "VERIFY_IDENTITY"),
    **dict.fromkeys(("REQUIRE", "ACCEPT_INVALID_CERTS"), "REQUIRED"),
}
_TLS_FILES = {"ssl_ca": "ca", "ssl_cert": "cert", "ssl_key": "key", "ssl_key_password": "password"}


def connect_keywords(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the URL says, overridden by what is `given`, or raise `ProgrammingError`."""

    def read(option: str, text: str, scheme: str) -> dict[str, Any]:
        found = _typed(read_url(option, text, scheme), text.partition("?")[2]) | dict(given)
        if given.get("ssl_ca") and given.get("ssl_verify_cert") and "ssl_mode" not in found:
            found.setdefault("ssl_verify_identity", False)  # as with `pymysql.connect`
        return _tls(found)

    with dialing("url", url, given, "mysql", ProgrammingError, read) as (_, keywords):
        return dict(keywords)


def _typed(parts: dict[str, str], query: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for typed, text in parts.items():
        name = typed.lower().replace("-", "_")
        name = "unix_socket" if name == "host" and text[:1] == "/" else _OTHER_NAMES.get(name, name)
        if name not in _PARAMETERS:
            # It may be the rest of a password that has an & or a ?.
            quoted = "" if re.search("@|%40|passw", query, re.IGNORECASE) else f" {typed!r}"
            raise ValueError(
                f"url has an unknown parameter{quoted}: use the name of a keyword of "
                "pymysql.connect, and percent-encode any & in a value as %26"
            )
        read, wanted = _PARAMETERS[name]
        if name == "ssl" and _VERIFIES.fullmatch(text):  # Hosts hand this out for Node's driver.
            name = "ssl_verify_identity"
            text = "true"
        try:
            found[name] = read(text)
        except ValueError:
            raise ValueError(f"{name} in url must be {wanted}") from None
    found.pop("reconnect", None)  # Some hosts add it for Ruby's driver. The pool does that job.
    if "ssl_ca" in found:
        found.setdefault("ssl_verify_cert", True)
    return found


def _tls(found: dict[str, Any]) -> dict[str, Any]:
    """Spell out the TLS keywords. Left to itself, PyMySQL verifies less than they seem to ask."""
    mode = (found.pop("ssl_mode", None) or "PREFERRED").upper().replace("-", "_")
    if (mode := _OTHER_MODES.get(mode, mode)) not in _TLS_MODES:
        raise ValueError(f"ssl-mode must be one of {', '.join(_TLS_MODES)}")
    found = _TLS_MODES[mode] | found
    given = found.get("ssl")
    if isinstance(given, bool):
        found |= {"ssl": {"check_hostname": False}} if given else {"ssl_disabled": True}
    elif isinstance(given, dict) and given.get("check_hostname"):
        found.setdefault("ssl_verify_identity", True)
    if not (found.get("ssl_verify_cert") or found.get("ssl_verify_identity")):
        return found
    found.pop("ssl_verify_cert", None)
    identity = found.pop("ssl_verify_identity", True)
    files = {name: found.pop(keyword, None) for keyword, name in _TLS_FILES.items()}
    if isinstance(given, SSLContext):
        if given.verify_mode != CERT_REQUIRED or (identity and not given.check_hostname):
            raise ValueError("the server is to be verified, but the context given as ssl does not")
        return found
    options = {name: file for name, file in files.items() if file}
    options |= given if isinstance(given, dict) else {}
    if not options.get("ca"):
        # PyMySQL would use the system's authorities anyway, but would not check the host's name.
        options.setdefault("capath", "")
    return found | {"ssl": options | {"verify_mode": True, "check_hostname": bool(identity)}}
