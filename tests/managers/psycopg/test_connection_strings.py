"""A mistyped connection string works like the clean one, or is refused without its password."""

import asyncio
import socket

import psycopg
import pytest

from shardpool.managers.asyncpg import Asyncpg
from shardpool.managers.psycopg import AsyncPsycopg, Psycopg
from tests.support.scripts import done
from tests.support.servers import HOST, free_port

pytestmark = pytest.mark.servers

MANAGERS = [Psycopg, AsyncPsycopg, Asyncpg]


@pytest.fixture(autouse=True)
def no_lookups(monkeypatch):
    real = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host != HOST:
            pytest.fail("a name was looked up")
        return real(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def dial(manager):
    async def main():
        await done(manager.disconnect(await done(manager.connect())))

    asyncio.run(main())


def refusal(manager):
    """Return the error of a dial, having seen that it holds no part of the password."""
    with pytest.raises(Exception) as caught:
        dial(manager)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert "s3c" not in f"{caught.value} {caught.value!r}"
    return caught.value


@pytest.mark.parametrize("manager_class", MANAGERS)
@pytest.mark.parametrize(
    "spelling",
    [
        "POSTGRESQL://{}",
        "Postgres://{}",
        "PostgreSQL+Psycopg2://{}",
        "postgis://{}",
        "jdbc:postgresql://{}",
        '"postgresql://{}"',
        "\ufeff 'postgresql://{}'\r\n",
        "DATABASE_URL=postgres://{}",
        'export DATABASE_URL="postgres://{}"',
    ],
)
def test_a_url_is_repaired(postgres, manager_class, spelling):
    dial(manager_class(spelling.format(postgres.url().partition("://")[2])))


@pytest.fixture
def login(postgres):
    """Gives a function that makes the role `odd`, with a password."""
    with psycopg.connect(postgres.url(), autocommit=True) as conn:
        conn.execute("create role odd login")
        yield lambda password: conn.execute(f"alter role odd password '{password}'")
        conn.execute("drop role odd")


@pytest.mark.parametrize("password", ["a b", "a@b", "a#b", "a?b=c", "[a]", "a:b", "pwd=é"])
def test_a_password_need_not_be_encoded(postgres, login, password):
    login(password)
    for manager_class in MANAGERS:
        dial(manager_class(f"postgresql://odd:{password}@{HOST}:{postgres.port}/postgres"))


def test_what_only_one_driver_takes_still_works(postgres, login):
    login("100%zz")
    dial(Asyncpg(f"postgresql://odd:100%zz@{HOST}:{postgres.port}/postgres"))
    login("a;pwd=b c")
    dial(Psycopg(f"host={HOST} port={postgres.port} dbname=postgres user=odd password='a;pwd=b c'"))


REFUSED_BY_ALL = {
    "app:s3cret@{}/db": "scheme",
    "app:s3cret@{}/db?sslmode=disable": "scheme",
    "mysql://app:s3cret@{}/db": "scheme",
    '"postgresql://app:s3cret@{}/db': "scheme",
    "postgresql//app:s3cret@{}/db": "scheme",
    "postgresql:/app:s3cret@{}/db": "scheme|login",
    "postgresql:///app:s3cret@{}/db": "login",
    "postgresql://app:s3cret/db": "host and port",
    "postgresql://app:s3c/s3c@{}/db": "%2F",
    "postgresql://app:s3c@s3c/s3c@{}/db": "%2F",
    "postgresql://{}/db?password=s3c&s3c": "percent-encode",
    "postgresql://{}/db;password=s3cret": "Separate",
    "postgresql://{}/db?sslmode=disable;password=s3cret": "Separate|percent-encode",
}
REFUSED_BY_PSYCOPG = {
    "postgresql://app:s3c%zz@{}/db": "%25",
    "postgresql://app:s3c%ff@{}/db": "%25",
    "postgresql://app:s3c%00@{}/db": "%25",
    "postgresql://app:s3cret@{}/db?sslmod=require": '"sslmod"',
    "postgresql://{}/db?password=s3c&s3c=s3c": "unknown parameter",
    "password=my s3cret": "single quotes",
    "password=my s3c=ret": "single quotes",
    "password='s3cret": "not closed",
    "host=127.0.0.1;password=s3cret": "Separate",
    "host= password=s3cret": "Separate",
    "host=app:s3cret@127.0.0.1": "login",
    "dbname=postgresql://app:s3cret@{}/db": "first argument",
}


@pytest.mark.parametrize("manager_class", MANAGERS)
@pytest.mark.parametrize("text", REFUSED_BY_ALL | REFUSED_BY_PSYCOPG)
def test_a_refusal_names_the_cause(manager_class, text):
    kind, cause = psycopg.ProgrammingError, (REFUSED_BY_ALL | REFUSED_BY_PSYCOPG)[text]
    if manager_class is Asyncpg:
        kind, cause = ValueError, REFUSED_BY_ALL.get(text, "scheme")
        text = text if text in REFUSED_BY_ALL else text.removeprefix("postgresql://")
    with pytest.raises(kind, match=cause):
        raise refusal(manager_class(text.format(f"{HOST}:{free_port()}")))


@pytest.mark.parametrize("manager_class", MANAGERS)
@pytest.mark.parametrize("keyword", ["host", "database"])
def test_a_url_given_as_a_keyword_is_refused(manager_class, keyword):
    keyword = "dbname" if keyword == "database" and manager_class is not Asyncpg else keyword
    manager = manager_class(**{keyword: f"postgresql://app:s3cret@{HOST}/db"})
    assert f"value of {keyword}" in str(refusal(manager))


@pytest.mark.parametrize("manager_class", MANAGERS)
def test_a_database_name_that_may_be_the_rest_of_a_password_is_not_quoted(postgres, manager_class):
    assert "%2F" in str(refusal(manager_class(postgres.url("s3c@host"))))
