"""Under gevent the pool refuses clearly. This runs on a regular build, where gevent installs."""

import pytest

from tests.support.threads import run_script

pytestmark = pytest.mark.gevent

SCRIPT = """
import gevent, gevent.monkey
{first}
import shardpool

class Plain(shardpool.Manager):
    connect = object

pool = shardpool.Pool(Plain())
{later}

def use():
    try:
        with pool.acquire() as conn:
            assert conn not in held
            held.add(conn)
            gevent.sleep(0.01)
            held.remove(conn)
    except shardpool.PoolError as error:
        return str(error)

held = set()
print(*filter(None, [each.get() for each in [gevent.spawn(use) for _ in range(3)]]), sep="\\n")
"""
PATCH = "gevent.monkey.patch_all(ssl=False)"


@pytest.mark.parametrize(
    ("first", "later"), [(PATCH, ""), ("", PATCH), ("", f"pool.acquire().release(); {PATCH}")]
)
def test_no_two_greenlets_share_a_connection_and_the_refusal_names_gevent(first, later):
    refusals = run_script(SCRIPT.format(first=first, later=later)).splitlines()
    assert len(refusals) >= 2
    assert all("gevent" in refusal for refusal in refusals)
