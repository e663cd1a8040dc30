"""What every PostgreSQL manager and adapter promises when the server or the network fails."""

import time
from contextlib import closing, suppress

import pytest

from shardpool import PoolTimeout
from tests.support.clients import CLIENTS
from tests.support.programs import python

pytestmark = [pytest.mark.servers, pytest.mark.parametrize("client_class", CLIENTS)]
with_and_without_tls = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])

USES_TLS = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"


@with_and_without_tls
def test_no_caller_sees_a_restart_or_a_termination_even_with_no_pings(client_class, db, tls):
    with closing(client_class(db.url(tls=tls), ping_after=None)) as client:
        assert client.at_once(20, USES_TLS) == [tls] * 20
        before = db.sessions()
        db.server.restart()
        after_restart = set(client.at_once(3))
        db.terminate_sessions()
        after_termination = set(client.at_once(3))

        assert len(before | after_restart | after_termination) == 26
        assert client.pool.metrics().recycle_failures == 23


@with_and_without_tls
def test_a_silent_network_gives_a_timeout_on_time(client_class, db, proxy, tls):
    url = db.url(tls=tls, port=proxy.port)
    with closing(client_class(url, timeout=0.5, ping_after=0)) as client:
        while not client.pool.metrics().acquires:  # the first dial may take longer than the timeout
            with suppress(client.timeout_error):
                client.at_once(1)
        client.at_once(5)
        proxy.silence()
        for _ in ("pinging", "dialling"):
            started = time.monotonic()
            with pytest.raises(client.timeout_error) as caught:
                client.at_once(1)
            assert 0.49 <= time.monotonic() - started < 1.5  # a whole ping would take 2 s
            assert any(isinstance(error, PoolTimeout) for error in causes(caught.value))
            client.pool.invalidate()

        proxy.resume()
        assert client.at_once(2, "select 1") == [1, 1]


def test_a_pinged_connection_is_kept_and_is_in_no_transaction(client_class, db):
    with closing(client_class(db.url(), ping_after=0)) as client:
        assert client.at_once(1) == client.at_once(1) == client.at_once(1)
        states = db.admin("select state from pg_stat_activity where datname = %s", db.name)
        assert states == ["idle"]


def test_a_wrong_password_is_the_drivers_error_at_once(client_class, db):
    url = db.url().replace(db.server.password, "wrong")
    with closing(client_class(url, timeout=None)) as client:
        with pytest.raises(client.login_error, match="password authentication failed"):
            client.at_once(1)
        assert client.pool.metrics().connect_failures == 1


def test_a_forked_child_leaves_its_parents_sessions_alone(client_class, db):
    done = python("fork.py", client_class.__name__, env=db.environment())
    assert (done.stdout, done.stderr) == ("child ok\nparent ok\n", "")


def causes(error):
    while error:
        yield error
        error = error.__cause__
