"""A place is given back exactly once, whatever else fails."""

import pytest

from shardpool import Pool, PoolError
from shardpool._state.limiter import Limiter
from tests.support.backend import Backend, Fault, make_manager
from tests.support.threads import PATIENCE


def test_a_limiter_gives_no_more_permits_than_its_limit_and_takes_each_back_once():
    limiter = Limiter(Pool(make_manager(Backend()), max_total=2).config)
    first, second, third = (limiter.try_acquire() for _ in range(3))
    assert (bool(first), bool(second), third, limiter.full) == (True, True, None, True)
    first.release()
    with pytest.raises(RuntimeError, match="twice"):
        first.release()
    assert (limiter.in_use, limiter.full) == (1, False)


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
