"""A budget's path: where it leads just now, and who may use what is there.

A budget belongs to one user, and to root. Root takes that user to be the owner of the folder.
"""

import os
import stat
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from .._errors import PoolError
from .._runtime import addresses
from .file import BudgetFile, Header, looks_like_a_budget

_IN_A_FOLDER = "shardpool.budget"


def wake_name(key: bytes, number: int | str) -> str:
    return f"{key.hex()}-{number}"


def wake_names(key: bytes, users: set[int]) -> set[str]:
    """Those of the processes that use a file with that key, whether or not it has been deleted."""
    bound = {name for name in addresses.names() if name.startswith(wake_name(key, ""))}
    return addresses.without_strangers(bound, users)


class Location:
    """Links in the path are left as they are, since a deploy may switch them."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            raise TypeError(f"path must be a file name, not {type(path).__name__}")
        given = os.fsdecode(path)
        if not given or "\0" in given or given != given.strip().strip("'\"\ufeff"):
            raise ValueError(
                f"path must be a file name, with no quotes or spaces round it: {given!r}"
            )
        self.path = _absolute(os.path.expanduser(given))
        if given.endswith(os.sep) or _is_folder(self.path):
            self.path = os.path.join(self.path, _IN_A_FOLDER)
        self.name = self.path.removesuffix(os.sep + _IN_A_FOLDER)  # the same, folder or not
        self.key = addresses.digest(self.name).hex()

    def refusal(self, why: object) -> PoolError:
        why = why.strerror if isinstance(why, OSError) else why
        return PoolError(f"cannot use {self.path!r} as a budget: {why}")

    def users(self) -> set[int]:
        """Those whose processes this one may believe."""
        return {0, os.geteuid() or _nearest_folder(self._resolve()).st_uid}

    def others_could_create(self) -> bool:
        return _is_open_to_others(_nearest_folder(self._resolve()))

    def route_to(self, home: str) -> tuple[str | None, str] | None:
        """Whether the path leads to that file, or did while a link led to a neighbouring folder.

        Gives any such link, and that folder; or else the file's own.
        """
        resolved = self._resolve().removesuffix(os.sep + _IN_A_FOLDER)
        if (former := home.removesuffix(os.sep + _IN_A_FOLDER)) == resolved:
            return None, os.path.dirname(home)
        for link in filter(Path.is_symlink, Path(self.path).parents):
            target = Path(os.path.realpath(link))
            if len(target.parts) > 2 and Path(resolved).is_relative_to(target):
                beside = target.parent.joinpath(*Path(former).parts[len(target.parts) - 1 :][:1])
                if Path(former) == beside / Path(resolved).relative_to(target):
                    return str(link), str(beside)
        return None

    def has_invited(self, home: str, folder: str) -> bool:
        """Whether only a user whom this one believes could have let anyone make that file."""
        outer, inner = _nearest_folder(folder + os.sep), _nearest_folder(home)
        return outer.st_uid in self.users() and not any(map(_is_open_to_others, (outer, inner)))

    def check(self) -> None:
        """Refuse at once what nobody could use. It creates and changes nothing."""
        with suppress(FileNotFoundError, PermissionError), self.open():
            pass

    def open(self, path: str | None = None) -> BudgetFile:
        """The file that is there. Raises `FileNotFoundError`, `PermissionError` or `PoolError`."""
        path = path or self._resolve()
        try:
            self._check_status(path, status := os.lstat(path))
            file = BudgetFile.if_open(status) or BudgetFile.of(
                os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            )
        except (FileNotFoundError, PermissionError):
            raise
        except OSError as error:
            raise self.refusal(error) from error
        with file:
            self._check_status(path, os.fstat(file.descriptor))  # it may have been swapped since
            if fault := file.fault():
                raise self.refusal(fault)
            return file.share()

    def create(self, path: str | None = None) -> BudgetFile:
        """Open it, having made it if need be."""
        path = path or self._resolve()
        with suppress(FileNotFoundError, PermissionError):
            _remove_roots(path)
        _make(path)
        with self.open(path) as file:
            os.fchmod(file.descriptor, 0o600)
            header, key = file.header(), wake_key(file.user, path)
            # It may be a copy, put in the place of one that is still in use.
            if header is None or (header.key == key and not file.is_in_use()):
                file.write_header(Header(False, key))
            return file.share()

    def _resolve(self) -> str:
        """The folder may have been made, or removed, since the path was given."""
        inside = os.path.join(os.path.realpath(self.name), _IN_A_FOLDER)
        if os.path.lexists(self.name):
            is_folder = (
                os.path.isdir(self.name) if self.path != self.name else _is_folder(self.name)
            )
        else:  # a process of the first release knows a removed folder only by the file in it
            key = wake_key(os.geteuid(), inside)
            is_folder = self.path != self.name or bool(wake_names(key, {os.geteuid()}))
        folder, base = os.path.split(self.name)
        return inside if is_folder else os.path.join(os.path.realpath(folder), base)

    def _check_status(self, path: str, status: os.stat_result) -> None:
        if stat.S_ISLNK(status.st_mode):
            raise self.refusal("it is a symbolic link")
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise self.refusal("it is not a plain file, or has a second name")
        folder = _nearest_folder(path)
        was_invited = status.st_uid == folder.st_uid or not folder.st_mode & stat.S_IWOTH
        if status.st_uid != os.geteuid() and (os.geteuid() or not was_invited):
            advice = "To share it with root, put it in a folder that the service's user owns"
            raise PermissionError(0, f"it belongs to another user. {advice}")


def _remove_roots(path: str) -> None:
    """One that root left, not knowing whose the folder was, and is not using. We cannot read it."""
    status = os.lstat(path)
    is_roots = status.st_uid == 0 != os.geteuid() and looks_like_a_budget(status)
    if is_roots and not wake_names(wake_key(0, path), {0}):
        os.unlink(path)


def _absolute(path: str) -> str:
    if not os.path.isabs(path) and not os.path.normpath(path).startswith(os.pardir + os.sep):
        path = os.path.join(_working_folder(), path)
    return os.sep + os.path.abspath(path).lstrip(os.sep)


def _working_folder() -> str:
    """With the links that led to it: those in a shell's `PWD`, or else a deploy's `current`."""
    here = Path.cwd()
    routes = [Path(os.environ.get("PWD", here))] + [
        above / "current" / here.relative_to(release)
        for release in (here, *here.parents)
        for above in release.parents[:2]
    ]
    found = (each for each in routes if each != here and os.path.realpath(each) == str(here))
    return str(next(found, here))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _nearest_folder(path: str) -> os.stat_result:
    while True:
        with suppress(OSError):
            return os.stat(path := os.path.dirname(path))


def _is_open_to_others(folder: os.stat_result) -> bool:
    return bool(folder.st_mode & stat.S_IWOTH or (folder.st_mode & stat.S_IWGRP and folder.st_gid))


def wake_key(user: int, path: str) -> bytes:
    """It comes out the same for a file that replaces a deleted one, in every release."""
    return addresses.digest(user, _nearest_folder(path).st_dev, path)


def _make(path: str) -> None:
    """Make what is missing of a path. Root gives each part to the owner of the folder above it."""
    parts, folder = path.split(os.sep)[1:], os.open(os.sep, os.O_PATH)
    try:
        for left, part in zip(reversed(range(len(parts))), parts, strict=True):
            above = os.fstat(folder)
            try:
                os.stat(part, dir_fd=folder, follow_symlinks=False)
            except FileNotFoundError:
                with suppress(FileExistsError):
                    _make_part(part, folder, above, is_folder=left > 0)
            if left:
                outer, folder = folder, os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
                os.close(outer)
    finally:
        os.close(folder)


def _make_part(name: str, folder: int, above: os.stat_result, *, is_folder: bool) -> None:
    if is_folder:
        os.mkdir(name, 0o700, dir_fd=folder)
    flags = os.O_DIRECTORY | os.O_NOFOLLOW if is_folder else os.O_RDWR | os.O_CREAT | os.O_EXCL
    with ExitStack() as stack:
        made = os.open(name, flags, 0o600, dir_fd=folder)
        stack.callback(partial(os.close, made) if is_folder else BudgetFile.of(made).close)
        if os.geteuid() == 0 != above.st_uid:
            with suppress(PermissionError):  # as in a container that has dropped that right
                os.fchown(made, above.st_uid, above.st_gid)
