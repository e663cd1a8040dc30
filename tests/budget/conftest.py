from contextlib import ExitStack

import pytest

from tests.support.fleet import Fleet


@pytest.fixture
def fleet_of(tmp_path):
    """Makes a fleet. Whatever the test does to it, the server never sees more than the limit."""
    with ExitStack() as stack:
        fleets = []

        def make(limit):
            fleets.append(stack.enter_context(Fleet(tmp_path / "run" / "db", limit)))
            return fleets[-1]

        yield make
        assert all(fleet.server.peak <= fleet.limit for fleet in fleets)
