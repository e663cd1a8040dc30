"""A place is given back exactly once, whatever else fails."""

import pytest

from shardpool import PoolError
from tests.support.backend import Fault
from tests.support.threads import PATIENCE


@pytest.mark.kinds("threads", "loops")
@pytest.mark.parametrize("failing", ["dial", "close"])
def test_a_job_that_cannot_start_loses_neither_its_place_nor_the_other_jobs(
    rig, monkeypatch, caplog, failing
):
    a = rig.start(max_total=3)
    conns = a.use(2)
    runner, faults = rig.pool._runner, [Fault()]
    launch = runner.launch

    def fail_once(kind, shard, job):
        if kind == failing and faults:
            raise faults.pop()
        launch(kind, shard, job)

    monkeypatch.setattr(runner, "launch", fail_once)
    rig.pool.invalidate()
    acquiring = a.start_acquire()  # in one transition: two closes, a dial and a wake-up
    if failing == "dial":
        assert isinstance(acquiring.exception(PATIENCE), PoolError)
    else:
        a.release(acquiring.result(PATIENCE))
        conns[1].closed = True  # left to its own finalizer
    rig.expect(closed=2)
    assert "raised Fault" in caplog.text
    a.use(3)
