"""A budget's open file. docs/budget.md gives the format.

Locks on its bytes are the truth: the kernel frees them when their process dies, and a child does
not inherit them. What is written in it is a hint, and is never trusted with the limit.

Closing any descriptor of a file drops all of this process's locks on it. So a process has one
`BudgetFile` for each file, which closes nothing until its last user has finished.
"""

import errno
import os
import stat
import struct
import sys
import threading
import zlib
from contextlib import suppress
from typing import NamedTuple, Self

from .._runtime.fork import PerProcess

if sys.platform != "win32":
    import fcntl

MOST_PROCESSES = 1024
MOST_PLACES = 10_000
VERSION = 1
FIRST_PLACE = 1 << 20  # the byte whose lock is place 0. A process's slot is the byte of its number

SILENT_AFTER = 0.25
"""Seconds by which a heartbeat is late before its process is neither waited for nor counted on."""

_MAGIC = b"shardpool budget"
_BLOCK = 64
_EMPTY = bytes(_BLOCK)
_HEADER = struct.Struct("<16sH?x16s28x")
_RECORD = struct.Struct("<6I2?2x2d2HfI4x")  # these two are followed by a checksum
_PLAN, _ORDER = struct.Struct("<2I3H?xd"), struct.Struct("<2H")
_PLAN_AT = _BLOCK * (1 + MOST_PROCESSES)
_PLAN_SIZE = _PLAN.size + _ORDER.size * MOST_PROCESSES
_NO_ORDER = b"\xff" * _ORDER.size
_FLOCK = struct.Struct("hhqqi4x")


class Header(NamedTuple):
    settled: bool  # no process is left on an earlier file of this path
    key: bytes  # of the addresses at which processes are woken


class Record(NamedTuple):
    """What one process says of itself. Times are on the host's monotonic clock."""

    pid: int
    limit: int
    held: int
    kept: int  # those of `held` that are not being closed
    need: int
    waiting: int  # callers
    stuck: bool
    resting: bool
    since: float
    heartbeat: float  # 0, unless it is watching the others
    # The first release writes zeros from here on.
    floor: int = 0
    dials: int = 0  # in flight
    pause: float = 0.0  # until its next heartbeat, if that is long
    address: int = 0  # the number at which it is woken, if that is not its slot

    def is_watching(self, moment: float) -> bool:
        return self.heartbeat > 0 and abs(moment - self.heartbeat) < self.pause + SILENT_AFTER


class Plan(NamedTuple):
    """What one process, the planner, has read in all the records, so that others need not."""

    slot: int  # the planner's
    address: int  # likewise
    limit: int  # the lowest
    watchers: int  # 0 once there is nothing to decide
    dials: int
    floors_fit: bool
    time: float  # when it began to read


class Order(NamedTuple):
    """A plan's part for one process."""

    target: int  # the places that it should have
    ceiling: int  # the places that it may hold now, as others have yet to give up the rest


def identity(status: os.stat_result) -> str:
    return f"{status.st_dev:x}x{status.st_ino:x}"


def looks_like_a_budget(status: os.stat_result) -> bool:
    sizes = *range(0, _PLAN_AT + 1, _BLOCK), _PLAN_AT + _PLAN_SIZE + 4
    return status.st_mode == stat.S_IFREG | 0o600 and status.st_size in sizes


_files: tuple["BudgetFile", ...] = ()  # replaced whole under the lock, for a child to read
_lock = PerProcess(threading.RLock)


class BudgetFile:
    """Get one from `of` or `if_open`, and `close` it once. A forked child may go on using it."""

    def __init__(self, status: os.stat_result) -> None:
        self.identity, self.user = identity(status), status.st_uid
        self._descriptors: list[int] = []  # guarded by `_lock`, like `_users`
        self._users = 0
        # Who has each byte. The kernel would let two paths to this file lock the same one in one
        # process. Each change is one atomic call.
        self._owners: PerProcess[dict[int, object]] = PerProcess(dict)
        self._parsed: dict[bytes, Record | None] = {}  # the blocks last read; replaced whole

    @staticmethod
    def of(descriptor: int) -> "BudgetFile":
        """It takes over the descriptor."""
        global _files
        status = os.fstat(descriptor)
        with _lock():
            if (file := BudgetFile.if_open(status)) is None:
                file = BudgetFile(status)
                file._users, _files = 1, (*_files, file)
            file._descriptors.append(descriptor)
        return file

    @staticmethod
    def if_open(status: os.stat_result) -> "BudgetFile | None":
        with _lock():
            for file in _files:
                if file.identity == identity(status) and file.is_open():
                    return file.share()
        return None

    def share(self) -> Self:
        """For one more user, who must `close` it too."""
        with _lock():
            self._users += 1
        return self

    def close(self) -> None:
        global _files
        with _lock():
            self._users -= 1
            if not self._users:
                _files = tuple(each for each in _files if each is not self)
                for descriptor in self._descriptors if self.is_open() else ():
                    os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def descriptor(self) -> int:
        return self._descriptors[-1]

    def is_open(self) -> bool:
        """A program that closes all its descriptors, as a daemon does, may reuse the number."""
        with suppress(OSError, IndexError):
            return identity(os.fstat(self.descriptor)) == self.identity
        return False

    # Hints, read with `pread`, as a mapped file that someone truncates kills its reader

    def fault(self) -> str | None:
        """Why it is not a budget that we can use. One that is empty, or cut short, is."""
        data = os.pread(self.descriptor, _BLOCK, 0)
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            return "it is some other file. Choose another path, or delete it"
        if len(data) == _BLOCK and _HEADER.unpack(data)[1] != VERSION:
            return f"its format is not version {VERSION}: upgrade shardpool"
        return None

    def header(self) -> Header | None:
        if len(data := os.pread(self.descriptor, _BLOCK, 0)) < _BLOCK:
            return None
        magic, version, settled, key = _HEADER.unpack(data)
        return Header(settled, key) if (magic, version) == (_MAGIC, VERSION) else None

    def write_header(self, header: Header) -> None:
        os.pwrite(self.descriptor, _HEADER.pack(_MAGIC, VERSION, *header), 0)

    def records(self) -> dict[int, Record]:
        """By slot. Only the blocks that have changed are parsed."""
        data = os.pread(self.descriptor, _BLOCK * MOST_PROCESSES, _BLOCK)
        blocks = [data[at : at + _BLOCK] for at in range(0, len(data.rstrip(b"\0")), _BLOCK)]
        known = self._parsed
        self._parsed = parsed = {block: known.get(block) or _record(block) for block in blocks}
        return {slot: each for slot, block in enumerate(blocks) if (each := parsed[block])}

    def write_record(self, slot: int, record: Record | None) -> None:
        block = _EMPTY if record is None else _sealed(_RECORD.pack(*record))
        os.pwrite(self.descriptor, block, _BLOCK * (slot + 1))

    def plan(self, slot: int) -> tuple[Plan | None, Order | None]:
        """The latest plan, and its order for that slot."""
        if (data := _unsealed(os.pread(self.descriptor, _PLAN_SIZE + 4, _PLAN_AT))) is None:
            return None, None
        order = data[_PLAN.size + _ORDER.size * slot :][: _ORDER.size]
        plan = Plan(*_PLAN.unpack_from(data))
        return plan, None if order == _NO_ORDER else Order(*_ORDER.unpack(order))

    def write_plan(self, plan: Plan, orders: dict[int, Order]) -> None:
        data = bytearray(_PLAN.pack(*plan) + _NO_ORDER * MOST_PROCESSES)
        for slot, order in orders.items():
            _ORDER.pack_into(data, _PLAN.size + _ORDER.size * slot, *order)
        os.pwrite(self.descriptor, _sealed(bytes(data)), _PLAN_AT)

    # Locks

    def try_lock(self, byte: int, owner: object) -> bool:
        if self._owners().setdefault(byte, owner) is not owner:
            return False
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            del self._owners()[byte]
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def unlock(self, byte: int, owner: object) -> None:
        if self._owners().get(byte) is owner:
            with suppress(OSError):
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, byte)
            del self._owners()[byte]

    def is_locked(self, byte: int, count: int = 1) -> bool:
        """Whether anyone has that byte, or another process any of `count` from there."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, count, 0)
        answer = fcntl.fcntl(self.descriptor, fcntl.F_GETLK, question)
        return byte in self._owners() or _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK

    def is_deleted(self) -> bool:
        return not os.fstat(self.descriptor).st_nlink

    def is_in_use(self) -> bool:
        return bool(self._owners()) or self.is_locked(0, MOST_PROCESSES)


def _record(block: bytes) -> Record | None:
    body = _unsealed(block) if len(block) == _BLOCK else None
    return None if body is None else Record(*_RECORD.unpack(body))


def _sealed(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


def _unsealed(data: bytes) -> bytes | None:
    return data[:-4] if len(data) >= _BLOCK and _sealed(data[:-4]) == data else None
