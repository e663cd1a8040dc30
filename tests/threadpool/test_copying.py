"""To copy a pool of any kind never harms it."""

import copy
import pickle

import pytest

from shardpool import AsyncKeyedPool, AsyncPool, KeyedPool, Pool, ThreadPool
from tests.support.backend import Backend, make_manager

KINDS = {
    "ThreadPool": ThreadPool,
    "Pool": lambda: Pool(make_manager(Backend())),
    "AsyncPool": lambda: AsyncPool(make_manager(Backend(), awaiting=True)),
    "KeyedPool": lambda: KeyedPool(lambda _: KINDS["Pool"]()),
    "AsyncKeyedPool": lambda: AsyncKeyedPool(lambda _: KINDS["AsyncPool"]()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_the_pool_itself_and_pickling_is_refused(kind):
    pool = KINDS[kind]()
    assert copy.copy(pool) is pool
    assert copy.deepcopy({"pool": pool})["pool"] is pool
    with pytest.raises(TypeError, match=f"{kind} cannot be pickled"):
        pickle.dumps(pool)
