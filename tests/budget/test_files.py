"""A budget's file: what is refused, what is mended, and the format that must go on being read."""

import copy
import fcntl
import gc
import os
import pickle
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest

from shardpool import Budget, Pool, PoolError, PoolTimeout
from shardpool._budget.file import Header, Record
from shardpool._budget.location import Location
from shardpool._budget.member import Member
from shardpool._ops.cli import main
from tests.support.backend import Backend, make_manager
from tests.support.threads import eventually, run_script

VERSION_1 = bytes.fromhex(
    "7368617264706f6f6c20627564676574 0100 01 00 000102030405060708090a0b0c0d0e0f"
    + "00" * 28
    + "00" * 64
    + "d2040000 5a000000 03000000 02000000 05000000 04000000 01 00 0000"
    + "000000000000f83f 0000000000000440"
    + "00" * 16
    + "3fb267fb"
)


def test_a_file_of_version_1_is_read_and_written_as_it_always_was(tmp_path):
    header = Header(settled=True, key=bytes(range(16)))
    record = Record(1234, 90, 3, 2, 5, 4, stuck=True, resting=False, since=1.5, heartbeat=2.5)
    (stored := tmp_path / "stored").write_bytes(VERSION_1)
    with Location(stored).open() as file:
        assert (file.header(), file.records()) == (header, {1: record})

    with Location(tmp_path / "fresh").create() as fresh:
        fresh.write_header(header)
        fresh.write_record(1, record)
    assert (tmp_path / "fresh").read_bytes() == VERSION_1


def use(budget):
    with Pool(make_manager(Backend()), budget=budget) as pool:
        pool.acquire().release()


def test_it_is_private_and_made_with_its_folder_at_first_use(tmp_path):
    budget = Budget(1, path=(path := tmp_path / "new" / ("x" * 200)))
    assert list(tmp_path.iterdir()) == []
    use(budget)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_an_empty_file_that_others_could_read_is_taken_over(tmp_path):
    (path := tmp_path / "db").touch(0o666)
    use(Budget(1, path=path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_spellings_of_a_path_are_one_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(tmp_path)
    spellings = "db", b"db", Path("db"), "~/db", "link/db", f"{tmp_path}/x/../db"
    with Pool(make_manager(Backend()), budget=Budget(1, path="db")) as pool, pool.acquire():
        for path in spellings:
            with Pool(make_manager(Backend()), budget=Budget(1, path=path)) as other:
                with pytest.raises(PoolTimeout, match="budget"):
                    other.acquire(0.05)
        assert pool.metrics().live == 1
    assert Budget(1, path=tmp_path).path == Budget(1, path=f"{tmp_path}/").path
    monkeypatch.setenv("PWD", str(tmp_path / "link"))
    assert Budget(1, path="db").path == str(tmp_path / "link" / "db")


@pytest.mark.parametrize("release", ["v1", "releases/v1"])
def test_a_relative_path_goes_through_a_deploys_link(tmp_path, monkeypatch, release):
    (tmp_path / release / "src").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / release / "src")
    monkeypatch.delenv("PWD", raising=False)
    assert Budget(1, path="db").path == str(tmp_path / release / "src" / "db")
    (tmp_path / "current").symlink_to(release)
    assert Budget(1, path="db").path == str(tmp_path / "current" / "src" / "db")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("my notes"), "some other file"),
        (lambda path: path.write_bytes(VERSION_1[:16] + b"\2" + VERSION_1[17:]), "upgrade"),
        (lambda path: path.symlink_to(path.with_name("target")), "symbolic link"),
        (lambda path: path.hardlink_to(path.with_name("target")), "second name"),
        (os.mkfifo, "not a plain file"),
    ],
)
def test_what_is_not_a_budget_is_refused_and_left_alone(tmp_path, make, cause):
    (tmp_path / "target").touch()
    make(path := tmp_path / "db")
    size = path.stat().st_size
    with pytest.raises(PoolError, match=cause):
        Budget(1, path=path)
    assert path.stat().st_size == size


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PoolError, match=r"cannot use .*file/db"):
        Budget(1, path=tmp_path / "file" / "db")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((0,), ValueError, "at least 1"),
        ((10_001,), ValueError, "at most 10,000"),
        (("90",), TypeError, "whole number"),
        ((1, 5), TypeError, "file name"),
        ((1, ""), ValueError, "file name"),
        ((1, "db\n"), ValueError, "quotes or spaces"),
        ((1, '"db"'), ValueError, "quotes or spaces"),
    ],
)
def test_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        Budget(*arguments)


def test_a_path_needs_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(PoolError, match="needs Linux"):
        Budget(1, path=tmp_path / "db")
    assert Budget(1).path is None


def test_a_copy_does_not_double_the_limit(tmp_path):
    budget = Budget(3)
    assert copy.copy(budget) is copy.deepcopy([budget])[0] is budget
    with pytest.raises(TypeError, match="with a path"):
        pickle.dumps(budget)
    shared = Budget(3, path=tmp_path / "db")
    assert repr(pickle.loads(pickle.dumps(shared))) == repr(shared)


def test_status_says_what_is_wrong_with_a_path(tmp_path, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["status", str(tmp_path / "db")])
    assert (ended.value.code, list(tmp_path.iterdir())) == (2, [])
    assert "No such file" in capsys.readouterr().err


@pytest.mark.long
def test_status_in_a_process_that_holds_places_leaves_them_locked(fleet_of, capsys):
    fleet = fleet_of(1)
    budget = Budget(1, path=fleet.path)
    with Pool(make_manager(Backend()), budget=budget) as pool, pool.acquire():
        main(["status", fleet.path])
        assert "1 of 1 held" in capsys.readouterr().out
        assert "budget" in fleet.start().hold(1, 0.3)


@pytest.mark.long
def test_one_process_too_many_is_refused(fleet_of, monkeypatch):
    fleet = fleet_of(2)
    fleet.start().hold(1)
    monkeypatch.setattr("shardpool._budget.member.MOST_PROCESSES", 1)
    with Pool(make_manager(Backend()), budget=Budget(2, path=fleet.path)) as pool:
        with pytest.raises(PoolError, match="1 processes already share it"):
            pool.acquire()


def replace(path):
    (other := path.with_name("other")).touch()
    other.replace(path)


HARM = {
    "deleted": Path.unlink,
    "deleted with its folder": lambda path: shutil.rmtree(path.parent),
    "replaced": replace,
    "emptied": lambda path: os.truncate(path, 0),
    "cut in its header": lambda path: os.truncate(path, 10),
    "cut after its header": lambda path: os.truncate(path, 70),
}


@pytest.mark.long
@pytest.mark.parametrize("harm", HARM)
def test_a_harmed_file_is_mended(fleet_of, harm):
    fleet = fleet_of(3)
    old = fleet.start()
    old.hold(2)
    HARM[harm](Path(fleet.path))

    new = fleet.start()
    assert isinstance(new.hold(1), float)
    assert "budget" in new.hold(1, 0.4)
    old.release()
    assert isinstance(new.hold(2), float)


@pytest.mark.long
def test_a_stopped_old_process_on_a_deleted_file_keeps_its_place_and_no_more(fleet_of):
    fleet = fleet_of(3)
    old = fleet.start(old=True)
    old.hold(1)
    old.send_signal(signal.SIGSTOP)
    os.unlink(fleet.path)
    first = fleet.start()
    assert isinstance(first.hold(2), float)
    assert "budget" in first.hold(1, 0.2)
    first.kill()
    fleet.start(old=True).hold(1, 0.1)  # which makes a second file
    new = fleet.start()
    assert "a process still uses the old one" in new.hold(1, 0.3)
    old.send_signal(signal.SIGCONT)
    assert isinstance(new.hold(1), float)


@pytest.mark.long
@pytest.mark.parametrize("how", ["overwritten", "replaced"])
def test_running_processes_outlive_a_foreign_file(fleet_of, how):
    fleet = fleet_of(2)
    first, second = fleet.start(), fleet.start()
    for worker in first, second:
        worker.hold(1)
        worker.release()
    if how == "replaced":
        replace(Path(fleet.path))
    Path(fleet.path).write_bytes(b"garbage " * 100)

    with pytest.raises(AssertionError, match="some other file"):
        fleet.start().hold(1)
    assert isinstance(first.hold(2), float)
    eventually(lambda: fleet.shares(first, second) == [2, 0])


@pytest.mark.long
def test_a_process_that_reads_the_file_gets_its_locks_back(fleet_of):
    fleet = fleet_of(3)
    careless, other = fleet.start(), fleet.start()
    careless.hold(2)
    careless.read_the_file()
    careless.send_signal(signal.SIGSTOP)
    other.hold(1)
    assert "budget" in other.hold(1, 0.3)
    careless.send_signal(signal.SIGCONT)
    other.load(1)
    with Location(fleet.path).open() as file:
        eventually(lambda: file.is_locked(0))


@pytest.mark.long
def test_other_budgets_of_the_same_file_come_and_go_and_leave_its_locks(fleet_of, tmp_path):
    fleet = fleet_of(2)
    (tmp_path / "link").symlink_to("run")
    probe = f"""
        from shardpool._budget.file import FIRST_PLACE
        from shardpool._budget.location import Location
        print(Location({fleet.path!r}).open().is_locked(FIRST_PLACE, 2))
    """
    with Pool(make_manager(Backend()), budget=Budget(2, path=fleet.path)) as pool, pool.acquire():
        before = threading.enumerate()
        use(Budget(2, path=tmp_path / "link" / "db"))
        gc.collect()
        ours = {each for each in threading.enumerate() if each.name == "shardpool-budget"}
        eventually(lambda: not any(each.is_alive() for each in ours - set(before)))
        assert run_script(probe) == "True"


def test_only_the_budgets_thread_touches_the_file(tmp_path, monkeypatch):
    budget, threads = Budget(1, path=tmp_path / "db"), set()
    for module, name in (os, "pread"), (os, "pwrite"), (fcntl, "lockf"):

        def call(*args, real=getattr(module, name)):  # noqa: B008
            threads.add(threading.current_thread().name)
            return real(*args)

        monkeypatch.setattr(module, name, call)
    use(budget)
    assert threads == {"shardpool-budget"}


def test_a_timeout_blames_no_dial_that_has_yet_to_get_its_place(tmp_path, monkeypatch):
    go, hold = threading.Event(), Member.hold

    def slow(self, totals):
        assert not totals.charged or go.wait(10)
        hold(self, totals)

    monkeypatch.setattr(Member, "hold", slow)
    with Pool(make_manager(Backend()), budget=Budget(1, path=tmp_path / "db")) as pool:
        with pytest.raises(PoolTimeout, match="budget's answer"):
            pool.acquire(0.02)
        go.set()


@pytest.mark.long
def test_a_process_that_opened_the_file_before_the_others_left_it_finds_them(fleet_of, monkeypatch):
    fleet, take_slot = fleet_of(2), Member._take_slot
    (old := fleet.start(old=True)).hold(1)

    def late(self):
        os.unlink(fleet.path)
        old.hold(1)  # in a new file
        os.unlink(fleet.path)
        take_slot(self)

    monkeypatch.setattr(Member, "_take_slot", late)
    with Pool(make_manager(Backend()), budget=Budget(2, path=fleet.path)) as pool:
        with pytest.raises(PoolTimeout, match="budget"):
            pool.acquire(1)
        old.release()
        pool.acquire(10).release()


def test_an_exit_is_quiet(tmp_path):
    script = f"""
        import threading
        from shardpool import Budget
        budget = Budget(1, path={str(tmp_path)!r})
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """
    assert run_script(script) == ""
