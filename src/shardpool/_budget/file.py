"""A budget's file. docs/budget.md gives the format.

Locks on its bytes are the truth: the kernel frees them when their process dies, and a child does
not inherit them. What is written in it is a hint, and is never trusted with the limit.

Closing any descriptor of the file drops all of this process's locks on it.
"""

import errno
import os
import stat
import struct
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._errors import PoolError
from .._runtime.addresses import MOST_PROCESSES, group_key

if sys.platform != "win32":
    import fcntl

MOST_PLACES = 10_000
VERSION = 1
FIRST_PLACE = 1 << 20  # the byte whose lock is place 0. A process's slot is the byte of its number

_MAGIC = b"shardpool budget"
_BLOCK = 64
_HEADER = struct.Struct("<16sH?x16s28x")
_RECORD = struct.Struct("<6I2?2x2d16x")  # and a checksum
_FLOCK = struct.Struct("hhqqi4x")
_IN_A_FOLDER = "shardpool.budget"


class Header(NamedTuple):
    settled: bool  # no process is left on an earlier file of this path
    key: bytes  # of the processes' addresses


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


def locate(path: object) -> str:
    """The one spelling of a path that a user gave."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a file name, not {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name or name != name.strip().strip("'\"\ufeff"):
        raise ValueError(f"path must be a file name, with no quotes or spaces round it: {name!r}")
    name = os.path.expanduser(name)
    if name.endswith(os.sep) or (os.path.isdir(name) and not os.path.islink(name)):
        name = os.path.join(name, _IN_A_FOLDER)
    folder, base = os.path.split(os.path.abspath(name))
    return os.path.join(os.path.realpath(folder), base)


class BudgetFile:
    """Used by one thread at a time, under its ledger's lock. A forked child goes on using it."""

    _descriptor = -1

    def __init__(self, path: str, *, writable: bool = True) -> None:
        self.path = path
        self._writable = writable
        self._open()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._descriptor >= 0 and self._is_ours():
            os.close(self._descriptor)

    def is_current(self) -> bool:
        """Whether the path still leads to the file that is open."""
        try:
            return self._is_ours() and os.path.samestat(self._identity, os.lstat(self.path))
        except PermissionError:  # a worker that has given up its master's privileges
            return True
        except OSError:
            return False

    def reopen(self) -> None:
        """Open what the path leads to now. The old file's locks go; unless this raises."""
        old, identity, was_ours = self._descriptor, self._identity, self._is_ours()
        self._open()
        if was_ours and not os.path.samestat(identity, self._identity):
            os.close(old)

    # Hints

    def read(self) -> tuple[Header | None, dict[int, Record]]:
        """With `pread`, as a mapped file that someone truncates kills its reader."""
        data = os.pread(self._descriptor, _BLOCK * (1 + MOST_PROCESSES), 0)
        records = {}
        for slot in range(len(data) // _BLOCK - 1):
            block = data[_BLOCK * (slot + 1) : _BLOCK * (slot + 2)]
            body, checksum = block[: _RECORD.size], block[_RECORD.size :]
            if zlib.crc32(body).to_bytes(4, "little") == checksum:
                records[slot] = Record(*_RECORD.unpack(body))
        return _header(data), records

    def write_header(self, header: Header) -> None:
        os.pwrite(self._descriptor, _HEADER.pack(_MAGIC, VERSION, *header), 0)

    def write(self, slot: int, record: Record | None) -> None:
        block = bytes(_BLOCK)
        if record is not None:
            body = _RECORD.pack(*record)
            block = body + zlib.crc32(body).to_bytes(4, "little")
        os.pwrite(self._descriptor, block, _BLOCK * (slot + 1))

    # Locks

    def try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def unlock(self, byte: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)

    def is_locked(self, byte: int) -> bool:
        """By another process."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        answer = fcntl.fcntl(self._descriptor, fcntl.F_GETLK, question)
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    def _open(self) -> None:
        flags = os.O_RDWR | os.O_CREAT if self._writable else os.O_RDONLY
        try:
            if self._writable:
                os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            descriptor = os.open(self.path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
            try:
                identity, key = self._check(descriptor)
            except BaseException:
                os.close(descriptor)
                raise
        except OSError as error:
            linked = error.errno == errno.ELOOP
            raise self.refusal("it is a symbolic link" if linked else error.strerror) from error
        self._descriptor, self._identity, self.key = descriptor, identity, key

    def _check(self, descriptor: int) -> tuple[os.stat_result, bytes]:
        """Refuse what is not ours to write to, and give an empty file its header."""
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise self.refusal("it is not a plain file")
        if self._writable and (status.st_uid != os.geteuid() or status.st_nlink > 1):
            raise self.refusal("it belongs to another user, or has a second name")
        data = os.pread(descriptor, _BLOCK, 0)
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise self.refusal("it is some other file. Choose another path, or delete it")
        if (header := _header(data)) is None and len(data) == _BLOCK:
            raise self.refusal(f"its format is not version {VERSION}: upgrade shardpool")
        if header is None:
            folder = os.stat(os.path.dirname(self.path))
            header = Header(False, group_key(folder.st_dev, self.path))
            if self._writable:
                os.pwrite(descriptor, _HEADER.pack(_MAGIC, VERSION, *header), 0)
        if self._writable and status.st_mode & 0o077:
            os.fchmod(descriptor, 0o600)
        return status, header.key

    def refusal(self, why: object) -> PoolError:
        return PoolError(f"cannot use {self.path!r} as a budget: {why}")

    def _is_ours(self) -> bool:
        """A program that closes all its descriptors, as a daemon does, may reuse the number."""
        with suppress(OSError):
            return os.path.samestat(self._identity, os.fstat(self._descriptor))
        return False


def _header(data: bytes) -> Header | None:
    if len(data) < _BLOCK:
        return None
    magic, version, settled, key = _HEADER.unpack_from(data)
    return Header(settled, key) if (magic, version) == (_MAGIC, VERSION) else None
