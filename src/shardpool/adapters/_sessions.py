"""What the managers of databases share about a session: its hooks, and going out of date."""

import time
from collections.abc import Callable
from typing import Any

from .._config import callback, flag
from .._manager import Outdated
from ._any_driver import socket_of
from ._dialing import RetriesOutages
from ._outdated import OutdatedErrors

Hook = Callable[[Any], object] | None

_CAUGHT_PAUSE = 0.5
"""Seconds between reports of an error that a borrower caught, as each costs its connection."""


class SessionRules(RetriesOutages):
    """A manager's base, which holds its `configure`, `reset`, `check` and `clean_session`."""

    def __init__(
        self,
        configure: Hook,
        reset: Hook,
        check: Hook,
        clean_session: bool | None,
        *,
        awaited: bool,
    ) -> None:
        self._configure = callback("configure", configure, awaited=awaited)
        self._reset = callback("reset", reset, awaited=awaited)
        self._check = callback("check", check, awaited=awaited)
        self._clean = None if clean_session is None else flag("clean_session", clean_session)
        self.always_resets = bool(self._clean) or reset is not None
        self.always_checks = check is not None
        self._outdated = OutdatedErrors()
        self._quiet_until = 0.0  # Replaced whole by any thread. A race costs one connection.

    def outdated(self, conn: Any, error: Exception) -> Outdated:
        return self._outdated(conn, error)

    def socket_of(self, conn: Any) -> int | None:
        return socket_of(conn)

    def _raise_if_outdated(self, conn: object, caught: Exception) -> None:
        """From `reset`, show the pool an error that the borrower kept from it."""
        if time.monotonic() >= self._quiet_until and self._outdated(conn, caught):
            self._quiet_until = time.monotonic() + _CAUGHT_PAUSE
            raise caught  # The pool will ask again, and retire the others.
