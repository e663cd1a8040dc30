"""A stress run proves something only if its judges can fail. Here each is made to."""

import socket
import subprocess
import sys
import sysconfig
import threading

import pytest

import shardpool
from shardpool import Reservoir
from shardpool._engine import ThreadWaker
from stress import arguments, cases, command, judges, soak, watchdog
from stress.backend import MOVES
from stress.rig import Rig
from stress.server import Server
from stress.sides import Sync, finish
from stress.trial import Trial, Violation
from stress.workloads import WORKLOADS


@pytest.fixture
def trial():
    return Trial(seed=0, threads=2)


@pytest.fixture
def make_rig(trial):
    rigs = []

    def make(*hooks, **options):
        rigs.append(Rig(trial, Sync, hooks, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


def dial(rig):
    """A connection that the backend knows of and the pool does not."""
    return finish(rig.backend.connect())


def lend(rig, conn):
    rig.books.lend(conn, rig.books.retired_below, 0)


def assert_failed(trial, words):
    assert any(words in failure for failure in trial.failures), trial.failures


@pytest.mark.parametrize("side", cases.SIDES.values())
def test_a_sound_pool_passes(trial, side):
    WORKLOADS["faults"].__wrapped__(trial, side)
    assert trial.failures == []
    assert trial.tally["checkouts"]


@pytest.mark.parametrize("hook", ["disconnect", "detach", "reset"])
def test_a_hook_called_on_a_leased_connection_fails(trial, make_rig, hook):
    rig = make_rig()
    lend(rig, conn := dial(rig))
    finish(getattr(rig.backend, hook)(conn))
    assert_failed(trial, f"went to {hook} while a borrower had it")


@pytest.mark.parametrize("again", [lend, lambda rig, conn: rig.books.touch(conn)])
def test_two_holders_fail(trial, make_rig, again):
    rig = make_rig()
    lend(rig, conn := dial(rig))
    again(rig, conn)
    assert_failed(trial, "went to a borrower while a borrower had it")


@pytest.mark.parametrize(
    ("spoil", "flaw"),
    [
        (lambda rig, conn: finish(rig.backend.disconnect(conn)), "closed"),
        (lambda rig, conn: finish(rig.backend.detach(conn)), "detached"),
        (lambda rig, conn: rig.invalidate(), "invalidated"),
        (lambda rig, conn: rig.books.touch(conn), "past max_uses"),
        (lambda rig, conn: setattr(conn, "first_used", -1e4), "past max_lifetime"),
        (lambda rig, conn: setattr(conn, "home", "another thread"), "moved without detach"),
    ],
)
def test_handing_out_a_spoilt_connection_fails(trial, make_rig, spoil, flaw):
    rig = make_rig(*MOVES, max_uses=1)
    spoil(rig, conn := dial(rig))
    lend(rig, conn)
    assert_failed(trial, f"although it was {flaw}")


def test_keeping_a_poisoned_connection_fails(trial, make_rig):
    rig = make_rig()
    rig.manager.survives = lambda conn, error: True
    finish(rig.visit(trial.random, ["raise"]))
    finish(rig.visit(trial.random))
    assert_failed(trial, "although it was poisoned")


def test_touching_a_bound_connection_from_another_thread_fails(trial, make_rig):
    rig = make_rig(bound=True)
    trial.spawn(rig.books.touch, dial(rig)).join()
    assert_failed(trial, "away from its own thread")


@pytest.mark.parametrize("limit", ["max_total", "max_connecting", "max_size"])
def test_passing_a_limit_fails(trial, make_rig, limit):
    rig = make_rig(**{limit: 1})
    lend(rig, rig.books.begin_dial())
    assert trial.failures == []
    lend(rig, rig.books.begin_dial())
    assert_failed(trial, f"with {limit}=1")


def test_a_connection_that_the_pool_forgot_fails(trial, make_rig):
    rig = make_rig()
    dial(rig)
    trial.stall = 0
    with pytest.raises(Violation, match="the pool has created=0 but the backend has 1"):
        judges.at_rest(rig)


def test_a_lost_place_fails(trial, make_rig):
    rig = make_rig(max_total=1, acquire_timeout=0.01)
    with rig.pool.acquire(None):
        judges.full_capacity(rig)
    assert_failed(trial, "capacity is lost")


def test_a_lost_reservoir_slot_fails(trial, make_rig):
    rig = make_rig(max_total=2, reservoir=Reservoir(2))
    rig.pool._runner.ring.reserve()
    trial.settle = Trial(seed=0, stall=0).settle
    with pytest.raises(Violation, match="the reservoir took only 1 of 2"):
        judges.full_capacity(rig)


def test_a_lost_wake_up_fails(trial, make_rig, monkeypatch):
    rig = make_rig(acquire_timeout=0.05)
    trial.stall = 0.05
    waiting = threading.Event()
    connect = rig.manager.connect
    rig.manager.connect = lambda: waiting.wait() and connect()

    class Deaf(ThreadWaker):
        def wait(self, seconds):
            waiting.set()
            threading.Event().wait(seconds)
            Trial(seed=0).settle(lambda: not rig.pool.metrics().created and "the dial never ended")

    with monkeypatch.context() as patch:
        patch.setattr("shardpool._pools.threads.runner.ThreadWaker", Deaf)
        with pytest.raises(Violation, match="woken only by its timeout"):
            finish(rig.borrow(1))


@pytest.mark.parametrize(
    ("requests", "words"),
    [([b"1 a\n", b"2 b\n"], "two processes on one socket"), ([b"1 a\n1 b\n"], "owed a reply")],
)
def test_the_server_objects_to_a_shared_socket(trial, requests, words):
    with Server(trial, 1) as server, socket.create_connection(("127.0.0.1", server.port)) as sock:
        for request in requests:
            sock.sendall(request)
            sock.recv(100)
    assert_failed(trial, words)


def test_the_server_objects_to_too_many_sockets(trial):
    with Server(trial, 0) as server, socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(b"1 a\n")
        sock.recv(100)
    assert_failed(trial, "saw 1 sockets, with max_total=0")


def test_an_error_on_a_background_thread_fails(trial):
    with watchdog.overhearing(trial):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
    assert_failed(trial, "ZeroDivisionError")


def test_a_hang_dumps_every_stack_and_fails():
    script = """if True:
        import asyncio, threading
        from stress import trial, watchdog

        async def stuck_task():
            await asyncio.Event().wait()

        def stuck_thread():
            asyncio.run(main())

        async def main():
            task = asyncio.create_task(stuck_task())
            await asyncio.sleep(0)
            started.set()
            await task

        started, hung = threading.Event(), trial.Trial(0)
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
    (tmp_path / "stress").mkdir()
    (tmp_path / "stress" / "__init__.py").touch()
    (tmp_path / "stress" / "worker.py").write_text(f"""if True:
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
        cases.check_interpreter("another")


def test_the_gil_being_on_fails(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: 1)
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: True, raising=False)
    with pytest.raises(Violation, match="the GIL is on"):
        cases.check_interpreter(shardpool.engine)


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
        arguments.parse(line.split(), WORKLOADS)
    assert words in capsys.readouterr().err
