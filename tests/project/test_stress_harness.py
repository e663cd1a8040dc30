"""A stress run proves something only if its checks can fail. Here each is made to."""

import socket
import subprocess
import sys
import sysconfig
import threading

import pytest

import shardpool
from shardpool import Reservoir
from shardpool._engine import ThreadWaker
from stress.harness import checks, command, soak, watchdog, worker
from stress.harness.backend import MOVES
from stress.harness.echo import Server
from stress.harness.modes import Sync, finish
from stress.harness.pool import Harness
from stress.harness.run import Run, Violation
from stress.workloads import WORKLOADS


@pytest.fixture
def run():
    return Run(seed=0, threads=2)


@pytest.fixture
def make_harness(run):
    harnesses = []

    def make(*hooks, **options):
        harnesses.append(Harness(run, Sync, hooks, **options))
        return harnesses[-1]

    yield make
    for harness in harnesses:
        harness.close()


def dial(harness):
    """A connection that the backend knows of and the pool does not."""
    return finish(harness.backend.connect())


def lend(harness, conn):
    harness.monitor.lend(conn, harness.monitor.retired_below, 0)


def assert_failed(run, words):
    assert any(words in failure for failure in run.failures), run.failures


@pytest.mark.parametrize("mode", worker.MODES.values())
def test_a_sound_pool_passes(run, mode):
    WORKLOADS["faults"].__wrapped__(run, mode)
    assert run.failures == []
    assert run.tally["checkouts"]


@pytest.mark.parametrize("hook", ["disconnect", "detach", "reset"])
def test_a_hook_called_on_a_leased_connection_fails(run, make_harness, hook):
    harness = make_harness()
    lend(harness, conn := dial(harness))
    finish(getattr(harness.backend, hook)(conn))
    assert_failed(run, f"went to {hook} while a borrower had it")


@pytest.mark.parametrize("again", [lend, lambda harness, conn: harness.monitor.touch(conn)])
def test_two_holders_fail(run, make_harness, again):
    harness = make_harness()
    lend(harness, conn := dial(harness))
    again(harness, conn)
    assert_failed(run, "went to a borrower while a borrower had it")


@pytest.mark.parametrize(
    ("spoil", "flaw"),
    [
        (lambda harness, conn: finish(harness.backend.disconnect(conn)), "closed"),
        (lambda harness, conn: finish(harness.backend.detach(conn)), "detached"),
        (lambda harness, conn: harness.invalidate(), "invalidated"),
        (lambda harness, conn: harness.monitor.touch(conn), "past max_uses"),
        (lambda harness, conn: setattr(conn, "first_used", -1e4), "past max_lifetime"),
        (lambda harness, conn: setattr(conn, "home", "another thread"), "moved without detach"),
    ],
)
def test_handing_out_a_spoilt_connection_fails(run, make_harness, spoil, flaw):
    harness = make_harness(*MOVES, max_uses=1)
    spoil(harness, conn := dial(harness))
    lend(harness, conn)
    assert_failed(run, f"although it was {flaw}")


def test_keeping_a_poisoned_connection_fails(run, make_harness):
    harness = make_harness()
    harness.manager.survives = lambda conn, error: True
    finish(harness.visit(run.random, ["raise"]))
    finish(harness.visit(run.random))
    assert_failed(run, "although it was poisoned")


def test_touching_a_bound_connection_from_another_thread_fails(run, make_harness):
    harness = make_harness(bound=True)
    run.spawn(harness.monitor.touch, dial(harness)).join()
    assert_failed(run, "away from its own thread")


@pytest.mark.parametrize("limit", ["max_total", "max_connecting", "max_size"])
def test_passing_a_limit_fails(run, make_harness, limit):
    harness = make_harness(**{limit: 1})
    lend(harness, harness.monitor.begin_dial())
    assert run.failures == []
    lend(harness, harness.monitor.begin_dial())
    assert_failed(run, f"with {limit}=1")


def test_a_connection_that_the_pool_forgot_fails(run, make_harness):
    harness = make_harness()
    dial(harness)
    run.stall = 0
    with pytest.raises(Violation, match="the pool has created=0 but the backend has 1"):
        checks.at_rest(harness)


def test_a_lost_place_fails(run, make_harness):
    harness = make_harness(max_total=1, acquire_timeout=0.01)
    with harness.pool.acquire(None):
        checks.full_capacity(harness)
    assert_failed(run, "capacity is lost")


def test_a_lost_reservoir_slot_fails(run, make_harness):
    harness = make_harness(max_total=2, reservoir=Reservoir(2))
    harness.pool._runner.state.registry.ring.reserve()
    run.settle = Run(seed=0, stall=0).settle
    with pytest.raises(Violation, match="the reservoir took only 1 of 2"):
        checks.full_capacity(harness)


def test_a_lost_wake_up_fails(run, make_harness, monkeypatch):
    harness = make_harness(acquire_timeout=0.05)
    run.stall = 0.05
    waiting = threading.Event()
    connect = harness.manager.connect
    harness.manager.connect = lambda: waiting.wait() and connect()

    class Deaf(ThreadWaker):
        def wait(self, seconds):
            waiting.set()
            threading.Event().wait(seconds)
            Run(seed=0).settle(
                lambda: not harness.pool.metrics().created and "the dial never ended"
            )

    with monkeypatch.context() as patch:
        patch.setattr("shardpool._pools.threads.runner.ThreadWaker", Deaf)
        with pytest.raises(Violation, match="woken only by its timeout"):
            finish(harness.borrow(1))


@pytest.mark.parametrize(
    ("requests", "words"),
    [([b"1 a\n", b"2 b\n"], "two processes on one socket"), ([b"1 a\n1 b\n"], "owed a reply")],
)
def test_the_server_objects_to_a_shared_socket(run, requests, words):
    with Server(run, 1) as server, socket.create_connection(("127.0.0.1", server.port)) as sock:
        for request in requests:
            sock.sendall(request)
            sock.recv(100)
    assert_failed(run, words)


def test_the_server_objects_to_too_many_sockets(run):
    with Server(run, 0) as server, socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(b"1 a\n")
        sock.recv(100)
    assert_failed(run, "saw 1 sockets, with max_total=0")


def test_an_error_on_a_background_thread_fails(run):
    with watchdog.overhearing(run):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
    assert_failed(run, "ZeroDivisionError")


def test_a_hang_dumps_every_stack_and_fails():
    script = """if True:
        import asyncio, threading
        from stress.harness import run, watchdog

        async def stuck_task():
            await asyncio.Event().wait()

        def stuck_thread():
            asyncio.run(main())

        async def main():
            task = asyncio.create_task(stuck_task())
            await asyncio.sleep(0)
            started.set()
            await task

        started, hung = threading.Event(), run.Run(0)
        thread = hung.spawn(stuck_thread)
        started.wait()
        with watchdog.deadline(0.01, hung):
            thread.join()
    """
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=command.ROOT, capture_output=True, text=True
    )
    assert ended.returncode == watchdog.HUNG
    for words in ("HANG", "MainThread", "in stuck_thread", "in stuck_task"):
        assert words in ended.stderr


def test_a_hang_is_reported_with_its_command_and_the_rest_still_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "stress/harness").mkdir(parents=True)
    (tmp_path / "stress" / "__init__.py").touch()
    (tmp_path / "stress/harness/worker.py").write_text(f"""if True:
        import json, sys
        case = json.loads(sys.argv[3])["cases"][0]
        print(json.dumps(dict(begins=case)))
        if case[1] == "Pool":
            sys.exit({watchdog.HUNG})
        print(json.dumps(dict(failures=[], tally=dict(), seconds=0)))
    """)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: 1)
    assert command.main(["--engine", "native", "--workload", "fork", "--seed", "7"]) == 1
    output = capsys.readouterr().out
    assert "it hung" in output
    assert "nox -s stress -- --engine native --workload fork --pool Pool --seed 7 " in output
    assert "1 of 2 passed" in output


def test_the_wrong_engine_fails():
    with pytest.raises(Violation, match=f"the engine is {shardpool.engine}"):
        worker.check_interpreter("another")


def test_the_gil_being_on_fails(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: 1)
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: True, raising=False)
    with pytest.raises(Violation, match="the GIL is on"):
        worker.check_interpreter(shardpool.engine)


def test_native_never_inherits_a_forced_gil(monkeypatch):
    monkeypatch.setenv("PYTHON_GIL", "0")
    assert "PYTHON_GIL" not in command.environment("native")
    assert ("PYTHON_GIL" in command.environment("atomics")) == (sys.version_info < (3, 14))


@pytest.mark.parametrize("name", soak.Usage._fields)
def test_a_soak_allows_warm_up_but_no_growth_after_it(name):
    level = soak.Usage(megabytes=100, blocks=100_000, threads=70, descriptors=200)
    rising = [level._replace(**{name: getattr(level, name) * (0.6 + n / 20)}) for n in range(8)]
    assert soak.growth([*rising[:2], *[level] * 6]) == []
    [complaint] = soak.growth(rising)
    assert complaint.startswith(f"{name} grew")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--workload stedy", "'stedy' is not one of steady, "),
        ("--engine rust", "not one of native, atomics"),
        ("--threads 0", "from 1 to"),
        ("--duration nan", "seconds above 0"),
        ("--soak -1", "seconds above 0"),
        ("--soak 5 --short", "not allowed with"),
        ("--workload scaling,fork", "scaling runs alone"),
    ],
)
def test_a_bad_argument_is_explained(capsys, line, words):
    with pytest.raises(SystemExit):
        command.parse(line.split(), WORKLOADS)
    assert words in capsys.readouterr().err
