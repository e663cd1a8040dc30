"""MySQL URLs as people type them: each works like the clean form, or gets a message that helps."""

import traceback
from contextlib import closing
from ssl import create_default_context
from urllib.parse import quote

import pymysql
import pytest

from shardpool.managers.pymysql import PyMySQL
from tests.support.mysql import value
from tests.support.servers import HOST, MariaDB

pytestmark = pytest.mark.servers

CIPHER = """select variable_value from information_schema.session_status
    where variable_name = 'ssl_cipher'"""


def ask(url, statement="select database()", **keywords):
    with closing(PyMySQL(url, **keywords).connect()) as conn:
        return value(conn, statement)


def test_what_surrounds_a_url_and_how_its_scheme_is_spelled_do_not_matter(mysql_db):
    url = mysql_db.url()
    wrapped = [f" {url}\r\n", f"\ufeff{url}", f'"{url}"', f"export DATABASE_URL='{url}'"]
    schemes = "MySQL", "mariadb", "mysql+pymysql", "mariadb+mariadbconnector", "mysql2"
    respelled = [url.replace("mysql", scheme, 1) for scheme in (*schemes, "jdbc:mysql")]
    for each in *wrapped, *respelled, url.replace("?", "/?"), f"{url}&reconnect=true", lambda: url:
        assert ask(each) == mysql_db.name


@pytest.mark.parametrize("password", ["p@ss", "a#b?c", "two words", "[x]:y+z", "pässwörd✓", "100%"])
def test_a_password_works_as_typed_and_encoded(mysql_db, password):
    with mysql_db.account(password) as login:
        place = f"{HOST}:{login['port']}/{mysql_db.name}?ssl=false"
        for typed in password, quote(password, safe=""):
            assert ask(f"mysql://{login['user']}:{typed}@{place}") == mysql_db.name
        in_query = f"mysql://{place}&user={login['user']}&password={quote(password, safe='+')}"
        assert ask(in_query) == mysql_db.name


def test_parameters_get_their_types_and_keywords_override_them(mysql_db):
    url = mysql_db.url() + "&autocommit=True&read_timeout=5&init_command=set+@a=7&charset=latin1"
    assert ask(url, "select @@autocommit + @a") == 8
    assert ask(url.replace("=True", "=false"), "select @@autocommit") == 0
    assert ask(url, "select @@character_set_client", charset="ascii") == "ascii"
    wrong = url.replace(mysql_db.server.password, "stale")
    assert ask(wrong, password=lambda: mysql_db.server.password) == mysql_db.name


def test_a_unix_socket_may_be_a_parameter_or_the_host(mariadb):
    login, path = f"mysql://{mariadb.user}:{mariadb.password}@", str(mariadb.unix_socket)
    places = f"/?unix_socket={path}", f"localhost/?unix_socket={path}", quote(path, safe="")
    for place in places:
        assert ask(login + place, "select user()", ssl_disabled=True) == f"{mariadb.user}@localhost"


def test_tls_is_used_as_the_url_asks(mariadb):
    ca = mariadb.certificate
    assert not ask(mariadb.url(**{"ssl-mode": "DISABLED"}), CIPHER)
    assert ask(mariadb.url(**{"ssl-mode": "REQUIRED"}), CIPHER)
    assert ask(mariadb.url(ssl="true"), CIPHER)
    assert ask(mariadb.url(sslmode="verify_identity", ssl_ca=ca), CIPHER)
    by_another_name = mariadb.url(ssl_ca=ca).replace(f"@{HOST}", "@localhost")
    assert ask(by_another_name + "&ssl-mode=VERIFY_CA", CIPHER)
    manager = PyMySQL(by_another_name)
    with pytest.raises(pymysql.OperationalError, match="certificate") as raised:
        manager.connect()
    assert not manager.retryable(raised.value)


@pytest.mark.parametrize(
    "query",
    [
        "ssl-mode=VERIFY_IDENTITY",
        "ssl_verify_cert=true",
        'ssl={"rejectUnauthorized":true}',
        "sslaccept=strict",
    ],
)
def test_verifying_uses_the_systems_authorities_or_one_given_by_keyword(
    mariadb, monkeypatch, query
):
    url, ca = f"{mariadb.url().partition('?')[0]}?{query}", str(mariadb.certificate)
    with pytest.raises(pymysql.OperationalError, match="certificate verify failed"):
        ask(url)
    for keywords in {"ssl_ca": ca}, {"ssl": {"ca": ca}}, {"ssl": create_default_context(cafile=ca)}:
        assert ask(url, CIPHER, **keywords)
    monkeypatch.setenv("SSL_CERT_FILE", ca)
    assert ask(url, CIPHER)
    with pytest.raises(pymysql.OperationalError, match="mismatch"):
        ask(url, host="localhost")
    with pytest.raises(pymysql.OperationalError, match="mismatch"):
        ask(url, host="localhost", ssl={"ca": ca})


def test_a_url_that_requires_tls_never_falls_back_to_plain_text():
    """PyMySQL did before 1.2, which is why the extra asks for that."""
    with MariaDB(ssl=0) as server:
        assert not ask(server.url(sslmode="PREFERRED"), CIPHER)
        for parameters in {"sslmode": "REQUIRED"}, {"ssl_ca": server.certificate}:
            with pytest.raises(pymysql.OperationalError, match="SSL is required"):
                ask(server.url(**parameters))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("me:hunter2@{server}/app", "scheme mysql://"),
        ("postgresql://me:hunter2@{server}/app", "scheme mysql://"),
        ("mysql://me:hunter2/x@{server}/app", "%2F"),
        ("mysql://me:hunter2@{server}x/app", "host and port"),
        ("mysql://me%ff:hunter2@{server}/app", "UTF-8"),
        ("mysql://me:hunter2@{server}/app?useSSL=true", "unknown parameter 'useSSL'"),
        ("mysql://{server}/app?password=a&hunter2=b", "unknown parameter: "),
        ("mysql://{server}/app?user=me;password=hunter2", "holds a URL, a login or a password"),
        ("mysql://{server}/app;password=hunter2", "holds a URL, a login or a password"),
        ("mysql://{server}/app?autocommit=hunter2", "autocommit in url must be true or false"),
        ("mysql://me:hunter2@{server}/app?ssl-mode=always", "must be one of DISABLED"),
    ],
)
def test_a_slip_is_named_without_the_password(mariadb, url, cause):
    with pytest.raises(pymysql.ProgrammingError, match=cause) as raised:
        ask(url.format(server=f"{HOST}:{mariadb.port}"))
    assert raised.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_url_given_as_the_host_is_refused(mariadb):
    with pytest.raises(pymysql.ProgrammingError, match="Pass a URL as the first argument"):
        ask("", host=mariadb.url(), port=mariadb.port)


def test_a_url_that_is_not_set_is_refused_at_once():
    with pytest.raises(TypeError, match="url must be a string"):
        PyMySQL(None)
