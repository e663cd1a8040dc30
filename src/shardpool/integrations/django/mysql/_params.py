"""Turns mysqlclient's keywords, which Django's settings are written for, into PyMySQL's."""

import os
from pathlib import Path
from typing import Any

from pymysql.constants import CLIENT
from pymysql.optionfile import Parser

from shardpool.managers.pymysql import connect_keywords

_RENAMED = {"db": "database", "passwd": "password"}
_NO_EFFECT = "compress", "auth_plugin"  # The server says which plugin an account has.
_TIMEOUTS = "connect_timeout", "read_timeout", "write_timeout"
_USUAL_SOCKETS = "/run/mysqld/mysqld.sock", "/var/lib/mysql/mysql.sock", "/tmp/mysql.sock"
_USUAL_PORT = 3306


def for_pymysql(given: dict[str, Any]) -> dict[str, Any]:
    params = {
        _RENAMED.get(name, name): value
        for name, value in given.items()
        if name not in _NO_EFFECT and (value or name not in _TIMEOUTS)
    }
    if params.pop("multi_statements", True):
        params["client_flag"] = params.get("client_flag", 0) | CLIENT.MULTI_STATEMENTS
    if isinstance(password := params.get("password"), str):
        params["password"] = password.encode()  # PyMySQL would use Latin-1.
    if path := params.pop("server_public_key_path", None):
        params["server_public_key"] = Path(path).read_bytes()
    mode = str(params.get("ssl_mode")).upper()
    if mode in ("PREFERRED", "REQUIRED") and isinstance(tls := params.get("ssl"), dict):
        params["ssl"] = {"check_hostname": False} | tls
    if socket := _local_socket(params):
        params["unix_socket"] = socket
    return connect_keywords("", params)


def _local_socket(params: dict[str, Any]) -> str | None:
    """To mysqlclient `localhost` means the Unix socket, which an account may need to log in."""
    chosen = _option_file(params) | {name: value for name, value in params.items() if value}
    if chosen.get("host", "localhost") != "localhost" or {"unix_socket", "socket"} & chosen.keys():
        return None
    usual = _USUAL_SOCKETS if int(chosen.get("port", _USUAL_PORT)) == _USUAL_PORT else ()
    return os.environ.get("MYSQL_UNIX_PORT") or next(filter(os.path.exists, usual), None)


def _option_file(params: dict[str, Any]) -> dict[str, Any]:
    parser, group = Parser(), params.get("read_default_group") or "client"
    parser.read(os.path.expanduser(params.get("read_default_file") or ""))
    names = parser.options(group) if parser.has_section(group) else ()
    return {name: parser.get(group, name) for name in names if name in ("host", "port", "socket")}
