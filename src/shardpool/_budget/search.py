"""Finds a budget's file in `/proc`, when the path does not lead to it and nobody hands it over.

Its processes may be stopped, or of the first release, or of a user whom root has yet to believe.
"""

import os
import re
import stat
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from .file import MOST_PROCESSES, BudgetFile, identity
from .location import Location

_LOCK = re.compile(r"^\d+: POSIX +\w+ +WRITE (\d+) \w+:\w+:(\d+) \d+ (\d+)$", re.MULTILINE)
_NAMESPACES = "ns/net", "ns/user"


def search(location: Location, announced: Container[str]) -> BudgetFile | None:
    """`announced` has the identities of the files that this path's listeners say they have."""
    for descriptor, status in _with_a_slot_locked():
        with suppress(OSError):
            if _is_the_file(location, descriptor, status, identity(status) in announced):
                with BudgetFile.of(os.open(descriptor, os.O_RDWR | os.O_NONBLOCK)) as file:
                    if file.identity == identity(status) and not file.fault():
                        return file.share()
    return None


def _with_a_slot_locked() -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(OSError):
        for pid, inode, last_byte in _LOCK.findall(Path("/proc/locks").read_text()):
            if int(last_byte) < MOST_PROCESSES:
                for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
                    with suppress(OSError):
                        status = descriptor.stat()
                        if status.st_ino == int(inode) and status.st_mode == stat.S_IFREG | 0o600:
                            yield descriptor, status


def _is_the_file(
    location: Location, descriptor: Path, status: os.stat_result, announced: bool
) -> bool:
    process, believed = descriptor.parents[1], status.st_uid in location.users()
    if announced and believed:
        return True
    home = os.readlink(descriptor).removesuffix(" (deleted)")
    if (route := location.route_to(home)) is None or not _shows_a_true_path(descriptor):
        return False
    link, folder = route
    # The first release keeps only the resolved path, and a neighbour's would look the same.
    if link and not announced and not _was_started_through(process, link):
        return False
    return believed or location.has_invited(home, folder)


def _shows_a_true_path(descriptor: Path) -> bool:
    """A container's paths are its own, and in a user namespace anyone can mount anything."""
    process = descriptor.parents[1]
    if any(os.readlink(process / ns) != os.readlink(f"/proc/self/{ns}") for ns in _NAMESPACES):
        return False
    info = (process / "fdinfo" / descriptor.name).read_bytes().split()
    mounts = (process / "mountinfo").read_bytes().splitlines()
    return info[info.index(b"mnt_id:") + 1] in {mount.split()[0] for mount in mounts}


def _was_started_through(process: Path, link: str) -> bool:
    named = re.compile(re.escape(os.fsencode(link)) + rb"(?![\w.-])")
    return any(named.search((process / part).read_bytes()) for part in ("cmdline", "environ"))
