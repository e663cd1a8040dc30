"""A server's URL as people type it. Left to a driver, a mistyped one gets its password quoted."""

import re
from urllib.parse import quote, urlsplit

from ._settings import unwrap

_URL = re.compile(r"([a-z][a-z0-9+._:-]*)://(.*)", re.IGNORECASE | re.DOTALL)
_HOST = r"(\[[^\]]*\]|[^:@#,\[\]]*)(:(\d|%3\d)*)?"
_HOSTS = re.compile(rf"{_HOST}(,{_HOST})*")
_SAFE_IN_LOGIN = "%:!$&'()*+,;="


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
