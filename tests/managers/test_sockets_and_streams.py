"""One set of rules for blocking sockets and asyncio streams, over TCP, TLS and Unix sockets."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from datetime import timedelta

import pytest
import uvloop

from shardpool import AsyncPool, Pool, PoolError, PoolTimeout, Reservoir
from shardpool.adapters import Guard, drain
from shardpool.managers import sockets, streams
from tests.support.scripts import done
from tests.support.tag_server import (
    TagServer,
    low_descriptors_taken,
    silent_port,
    tls_contexts,
)
from tests.support.threads import eventually

SERVER_TLS, CLIENT_TLS = tls_contexts()


class Blocking:
    """Drives a `Pool` from a coroutine, so that one test serves both kinds."""

    managers = sockets

    def __init__(self, manager, **options):
        self.pool = Pool(manager, **options)

    @asynccontextmanager
    async def lease(self):
        lease = self.pool.acquire()
        with lease:
            yield lease

    async def send(self, conn, line):
        conn.sendall(line + b"\n")

    async def receive(self, conn, timeout=10):
        conn.settimeout(timeout)
        return conn.recv(100).strip()

    def socket(self, conn):
        return conn

    async def warm(self):
        self.pool.warm()

    async def close(self):
        return self.pool.close(wait=10)

    async def ask(self, tag):
        async with self.lease() as lease:
            await self.send(lease.conn, tag)
            return await self.receive(lease.conn)


class Awaiting(Blocking):
    managers = streams

    def __init__(self, manager, **options):
        self.pool = AsyncPool(manager, **options)

    @asynccontextmanager
    async def lease(self):
        lease = await self.pool.acquire()
        async with lease:
            yield lease

    async def send(self, conn, line):
        conn[1].write(line + b"\n")

    async def receive(self, conn, timeout=10):
        async with asyncio.timeout(timeout):
            return (await conn[0].readline()).strip()

    def socket(self, conn):
        return conn[1].get_extra_info("socket")

    async def warm(self):
        await self.pool.warm()

    async def close(self):
        return await self.pool.close(wait=10)


@pytest.fixture(params=[Blocking, Awaiting])
def kind(request):
    return request.param


@pytest.fixture(params=["tcp", "tls", "unix"])
def server(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s" if request.param == "unix" else None
    with TagServer(tls=SERVER_TLS if request.param == "tls" else None, path=path) as server:
        yield server


def manager_for(managers, server):
    if server.path:
        return managers.Unix(server.path)
    return managers.TCP("127.0.0.1", server.port, ssl=server.tls and CLIENT_TLS)


@pytest.fixture
def play(kind, server):
    """Run a scenario on a new pool, close the pool, and compare its books with the server's."""

    async def main(scenario, options):
        client = kind(manager_for(kind.managers, server), **options)
        try:
            await scenario(client)
        finally:
            assert await client.close()
        return client.pool.metrics()

    def play(scenario, **options):
        metrics = asyncio.run(main(scenario, options))
        eventually(lambda: (server.accepted, server.open) == (metrics.created, 0))
        assert metrics.closed == metrics.created
        assert server.overlaps == 0
        return metrics

    return play


def test_a_quiet_connection_is_reused_and_the_check_sends_nothing(play, server):
    async def scenario(client):
        for tag in b"a", b"b", b"c":
            assert await client.ask(tag) == tag

    assert play(scenario).created == 1
    assert server.requests == 3


def test_a_warmed_connection_is_kept_though_tls_tickets_wait_on_it(play, server):
    async def scenario(client):
        await client.warm()
        eventually(lambda: server.open == 1)
        server.send(b"")  # By the time that this returns, the tickets have been written.
        assert await client.ask(b"a") == b"a"

    assert play(scenario, min_idle=1).recycle_failures == 0


FAULTS = {
    "stray bytes": lambda server: server.send(b"stray\n"),
    "error then FIN": lambda server: (server.send(b"going down\n"), server.hang_up()),
    "goodbye": lambda server: server.say_goodbye(),
    "FIN": lambda server: server.hang_up(),
    "RST": lambda server: server.hang_up(reset=True),
}


@pytest.mark.parametrize("loop_turns", [0, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_connection_that_spoke_or_ended_while_idle_is_rejected(play, server, fault, loop_turns):
    async def scenario(client):
        await client.ask(b"a")
        FAULTS[fault](server)
        for _ in range(loop_turns):
            await asyncio.sleep(0)
        assert await client.ask(b"b") == b"b"

    metrics = play(scenario)
    assert (metrics.created, metrics.recycle_failures) == (2, 1)


def test_a_reply_left_half_read_is_not_passed_on(play):
    async def scenario(client):
        async with client.lease() as lease:
            await client.send(lease.conn, b"first")
            if isinstance(lease.conn, tuple):
                assert await lease.conn[0].read(1) == b"f"
            else:
                assert lease.conn.recv(1) == b"f"
        assert await client.ask(b"second") == b"second"

    assert play(scenario).created == 2


def test_a_connection_closed_by_its_borrower_is_replaced(play):
    async def scenario(client):
        await client.ask(b"a")
        async with client.lease() as lease:
            (lease.conn[1] if isinstance(lease.conn, tuple) else lease.conn).close()
        assert await client.ask(b"b") == b"b"

    assert play(scenario).created == 2


def test_no_caller_sees_a_restart(play, server):
    async def scenario(client):
        async with AsyncExitStack() as stack:
            for _ in range(20):
                await stack.enter_async_context(client.lease())
        eventually(lambda: server.open == 20)
        server.restart()
        assert await client.ask(b"a") == b"a"

    metrics = play(scenario, max_size=20)
    assert (metrics.created, metrics.recycle_failures) == (21, 20)


@pytest.mark.parametrize("how", ["timeout", "caught timeout", "cancel", "ctrl-c"])
def test_the_next_borrower_never_reads_an_interrupted_reply(play, server, how):
    async def interrupted(client):
        async with client.lease() as lease:
            await client.send(lease.conn, b"first hold")
            if how == "caught timeout":
                with pytest.raises(TimeoutError):
                    await client.receive(lease.conn, timeout=0.001)
            elif how == "timeout":
                await client.receive(lease.conn, timeout=0.001)
            else:
                raise asyncio.CancelledError if how == "cancel" else KeyboardInterrupt

    async def scenario(client):
        with ExitStack() as stack:
            if how != "caught timeout":
                errors = TimeoutError, asyncio.CancelledError, KeyboardInterrupt
                stack.enter_context(pytest.raises(errors))
            await interrupted(client)
        eventually(lambda: server.requests == 1)
        async with client.lease() as lease:
            server.answer_held()  # After the check, which therefore cannot be what saves us.
            await client.send(lease.conn, b"second")
            assert await client.receive(lease.conn) == b"second"

    assert play(scenario).created == 2


def test_a_high_descriptor_is_reused(play):
    async def scenario(client):
        while max(dialled, default=0) < 1500:
            await done(drain(client.pool))
            with low_descriptors_taken():
                async with client.lease() as lease:
                    dialled.append(client.socket(lease.conn).fileno())
        assert await client.ask(b"a") == b"a"

    dialled = []
    assert play(scenario).created == len(dialled)


def test_acquire_times_out_while_a_handshake_is_still_silent(kind):
    async def main():
        with silent_port() as port:
            manager = kind.managers.TCP("127.0.0.1", port, ssl=CLIENT_TLS, connect_timeout=None)
            client = kind(manager, acquire_timeout=0.05)
            with pytest.raises(PoolTimeout):
                await client.ask(b"a")
        assert await client.close()

    asyncio.run(main())


def dial_error(kind, manager):
    async def main():
        client = kind(manager)
        with pytest.raises(OSError) as caught:
            await client.ask(b"a")
        assert await client.close()
        assert client.pool.metrics().connect_failures == 1
        return caught.type

    return asyncio.run(main())


def test_connect_timeout_ends_a_silent_handshake(kind):
    with silent_port() as port:
        limit = timedelta(milliseconds=30)
        manager = kind.managers.TCP("127.0.0.1", port, ssl=CLIENT_TLS, connect_timeout=limit)
        assert dial_error(kind, manager) is TimeoutError


def test_ssl_true_checks_the_certificate(kind):
    with TagServer(tls=SERVER_TLS) as server:
        manager = kind.managers.TCP("127.0.0.1", server.port, ssl=True)
        assert dial_error(kind, manager) is ssl.SSLCertVerificationError


def test_server_hostname_is_the_name_that_is_checked(kind):
    with TagServer(tls=SERVER_TLS) as server:
        manager = kind.managers.TCP(
            "127.0.0.1", server.port, ssl=CLIENT_TLS, server_hostname="other.test"
        )
        assert dial_error(kind, manager) is ssl.SSLCertVerificationError


def test_a_missing_unix_socket_gives_the_systems_error(kind, tmp_path):
    assert dial_error(kind, kind.managers.Unix(tmp_path / "s")) is FileNotFoundError


def test_a_full_unix_backlog_is_waited_for_until_the_connect_timeout(kind, tmp_path):
    path = str(tmp_path / "s")
    with socket.create_server(path, family=socket.AF_UNIX, backlog=0):
        with sockets.Unix(path).connect():
            assert dial_error(kind, kind.managers.Unix(path, connect_timeout=0.03)) is TimeoutError


def test_an_address_may_come_straight_from_a_settings_file(kind):
    async def main(port):
        client = kind(kind.managers.TCP(" 127.0.0.1\n", f"{port}\n"))
        async with client.lease() as lease:
            sock = client.socket(lease.conn)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert await client.close()

    with TagServer() as server:
        asyncio.run(main(server.port))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("host", "redis://user:hunter2@localhost"),
        ("host", "localhost:6379"),
        ("host", ""),
        ("host", None),
        ("port", 0),
        ("port", 70000),
        ("port", "hunter2"),
        ("port", True),
        ("ssl", "false"),
        ("server_hostname", "localhost"),
        ("connect_timeout", 0),
        ("connect_timeout", float("nan")),
        ("connect_timeout", "5"),
    ],
)
def test_a_bad_option_is_named_and_not_repeated(kind, option, value):
    with pytest.raises((TypeError, ValueError), match=f"^{option} ") as caught:
        kind.managers.TCP(**{"host": "localhost", "port": 1, option: value})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("path", ["", "unix:///run/app.sock", None])
def test_a_bad_unix_path_is_named(kind, path):
    with pytest.raises((TypeError, ValueError), match=r"^path "):
        kind.managers.Unix(path)


def test_a_sockets_timeout_is_set_afresh_for_each_borrower():
    with TagServer() as server, Pool(sockets.TCP("127.0.0.1", server.port, timeout=7)) as pool:
        for _ in range(2):
            with pool.acquire() as sock:
                assert sock.gettimeout() == 7
                sock.setblocking(False)
        assert pool.close(wait=10)


def test_a_socket_ends_although_a_file_made_from_it_is_still_open():
    with TagServer() as server, Pool(sockets.TCP("127.0.0.1", server.port)) as pool:
        lease = pool.acquire()
        with lease.conn.makefile("rb"):
            lease.discard()
            eventually(lambda: (server.accepted, server.open) == (1, 0))


def test_nothing_works_after_the_return_and_closing_does_no_harm(play):
    async def scenario(client):
        async with client.lease() as lease:
            stale = lease.conn
        with pytest.raises(PoolError, match="gone back to the pool"):
            await client.send(stale, b"stale")
        with pytest.raises(PoolError, match="gone back to the pool"):
            await client.receive(stale)
        if isinstance(stale, tuple):
            assert isinstance(stale[0], asyncio.StreamReader)
            stale[1].close()
            await stale[1].wait_closed()
        else:
            assert isinstance(stale, socket.socket)
            stale.shutdown(socket.SHUT_RDWR)
            stale.close()
        assert await client.ask(b"a") == b"a"

    assert play(scenario).created == 1


sockets_only = pytest.mark.parametrize("kind", [Blocking])


@sockets_only
def test_a_file_keeps_the_rules_of_its_socket(play):
    async def scenario(client):
        with client.pool.acquire() as sock:
            stale = sock.makefile("rwb", buffering=0)
            stale.write(b"a\n")
            assert stale.readline() == b"a\n"
        with pytest.raises(PoolError), stale:
            stale.write(b"stale\n")
        with client.pool.acquire() as sock, sock.makefile() as file:
            assert client.pool.metrics().created == 1
            sock.settimeout(0.001)
            with pytest.raises(TimeoutError):
                file.readline()
        assert await client.ask(b"b") == b"b"

    assert play(scenario).created == 2


@sockets_only
def test_a_read_that_would_have_blocked_and_was_given_up_costs_the_socket(play):
    async def scenario(client):
        with client.pool.acquire() as sock, pytest.raises((BlockingIOError, ssl.SSLWantReadError)):
            sock.setblocking(False)
            sock.recv(1)
        assert await client.ask(b"a") == b"a"

    assert play(scenario).created == 2


@sockets_only
def test_a_socket_that_a_thread_still_reads_is_not_lent(play):
    async def scenario(client):
        with ThreadPoolExecutor(1) as thread:
            with client.pool.acquire() as sock:
                stray = thread.submit(sock.recv, 99)
                eventually(lambda: Guard.of(sock).running)
            assert await client.ask(b"a") == b"a"
            assert stray.exception(10) or stray.result() == b""

    assert play(scenario).created == 2


streams_only = pytest.mark.parametrize("kind", [Awaiting])


@streams_only
def test_a_read_that_is_cancelled_before_it_starts_costs_the_stream(play):
    async def scenario(client):
        async with client.lease() as lease:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(lease.conn[0].readline(), 0)
        assert await client.ask(b"a") == b"a"

    assert play(scenario).created == 2


@streams_only
def test_a_stream_that_a_stray_task_still_reads_is_rejected(play):
    async def scenario(client):
        async with client.lease() as lease:
            stray = asyncio.create_task(lease.conn[0].readline())
            await asyncio.sleep(0)
        assert await client.ask(b"a") == b"a"
        assert await stray == b""

    assert play(scenario).created == 2


@streams_only
def test_closing_a_stream_does_not_wait_for_ever_on_a_silent_peer(play, server, monkeypatch):
    monkeypatch.setattr(streams, "_CLOSE_TIMEOUT", 0.02)

    async def scenario(client):
        await client.ask(b"a")
        server.stop_reading()
        async with client.lease() as lease:
            sock = client.socket(lease.conn)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            lease.conn[1].write(bytes(2**22))
        assert await client.close()
        assert sock.fileno() == -1
        server.hang_up()

    play(scenario)


@pytest.mark.parametrize("server", ["tcp", "unix"], indirect=True)
def test_a_plain_stream_moves_between_loops_and_is_checked_on_arrival(server):
    client = Awaiting(manager_for(streams, server), reservoir=Reservoir(1))
    for tag in b"a", b"b", b"c":
        assert asyncio.run(client.ask(tag)) == tag
    assert server.accepted == 1
    server.restart()
    assert asyncio.run(client.ask(b"d")) == b"d"
    assert asyncio.run(client.close())
    eventually(lambda: (server.accepted, server.open) == (2, 0))


@pytest.mark.parametrize("server", ["tcp", "unix"], indirect=True)
def test_a_plain_stream_moves_to_and_from_uvloop(server):
    client = Awaiting(manager_for(streams, server), reservoir=Reservoir(1))
    for run in uvloop.run, asyncio.run, uvloop.run, uvloop.run:
        assert run(client.ask(b"a")) == b"a"
    assert server.accepted == 1
    server.restart()
    assert uvloop.run(client.ask(b"b")) == b"b"
    assert uvloop.run(client.close())
    eventually(lambda: server.open == 0)


@pytest.mark.parametrize("server", ["tcp", "unix"], indirect=True)
def test_a_move_does_not_hide_unread_bytes(server):
    client = Awaiting(manager_for(streams, server), reservoir=Reservoir(1))

    async def main():
        async with client.lease() as lease:
            await client.send(lease.conn, b"first")
            await lease.conn[0].read(1)
        assert await client.ask(b"second") == b"second"
        assert await client.close()

    asyncio.run(main())
    assert server.accepted == 2


@pytest.mark.parametrize("server", ["tcp", "unix"], indirect=True)
def test_a_cancelled_attach_frees_the_socket(server):
    async def main():
        manager = manager_for(streams, server)
        parked = manager.detach(await manager.connect())
        attaching = asyncio.create_task(manager.attach(parked))
        await asyncio.sleep(0)
        attaching.cancel()
        with pytest.raises(asyncio.CancelledError):
            await attaching
        assert parked.fileno() == -1

    asyncio.run(main())
    eventually(lambda: (server.accepted, server.open) == (1, 0))


@pytest.mark.parametrize("server", ["tcp", "unix"], indirect=True)
def test_a_moved_stream_ends_although_its_last_loop_has_not_let_go(server):
    manager = manager_for(streams, server)

    async def close_parked():
        await manager.disconnect(await manager.attach(parked))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as stalled:
        parked = manager.detach(stalled.run(manager.connect()))
        asyncio.run(close_parked())
        eventually(lambda: (server.accepted, server.open) == (1, 0))


def test_a_reservoir_for_tls_streams_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="TLS"):
        AsyncPool(streams.TCP("127.0.0.1", 1, ssl=CLIENT_TLS), reservoir=Reservoir(1))


def test_loops_in_turn_lose_no_place_under_a_cap(server):
    client = Awaiting(manager_for(streams, server), max_total=2, acquire_timeout=10)
    for _ in range(20 if server.tls else 100):
        assert asyncio.run(client.ask(b"a")) == b"a"
    assert asyncio.run(client.close())
    eventually(lambda: server.open == 0)
    assert server.accepted == (20 if server.tls else 1)
    assert server.peak <= 2
