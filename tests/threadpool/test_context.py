"""`copy_context`."""

import contextvars

import pytest

from shardpool import ThreadPool

request = contextvars.ContextVar("request", default=None)


def swap(_=None):
    seen = request.get()
    request.set("changed")
    return seen


async def get():
    return request.get()


WAYS = {
    "submit": lambda pool: [pool.submit(swap).result() for _ in range(2)],
    "submit_within": lambda pool: [pool.submit_within(1, swap).result() for _ in range(2)],
    "submit_to": lambda pool: [pool.submit_to(0, swap).result() for _ in range(2)],
    "broadcast": lambda pool: [call.result() for call in pool.broadcast(swap)],
    "map": lambda pool: list(pool.map(swap, range(500))),
    "returned coroutine": lambda pool: [pool.submit(lambda: get()).result()],
    "mapped coroutine": lambda pool: list(pool.map(lambda _: get(), range(2))),
    "nested": lambda pool: pool.submit(lambda: list(pool.map(swap, range(9)))).result(),
}


@pytest.fixture(autouse=True)
def in_a_request():
    token = request.set("mine")
    yield
    request.reset(token)


@pytest.mark.parametrize("max_queue", [None, 5])
@pytest.mark.parametrize("way", WAYS)
def test_each_function_gets_its_own_copy_of_the_submitters_context(way, max_queue):
    with ThreadPool(2, copy_context=True, max_queue=max_queue) as pool:
        assert set(WAYS[way](pool)) == {"mine"}
    assert request.get() == "mine"


@pytest.mark.parametrize("max_queue", [None, 5])
def test_a_buffered_map_keeps_the_context_in_which_it_was_called(max_queue):
    with ThreadPool(2, copy_context=True, max_queue=max_queue) as pool:
        results = pool.map(swap, range(9), buffersize=2)
        request.set("later")
        assert set(results) == {"mine"}


def test_by_default_a_function_has_the_workers_context():
    with ThreadPool(1) as pool:
        assert [*pool.map(swap, [0]), pool.submit(swap).result()] == [None, "changed"]


def test_a_string_is_refused():
    with pytest.raises(TypeError, match="copy_context"):
        ThreadPool(copy_context="false")
