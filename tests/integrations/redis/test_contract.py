"""Each case runs on redis-py's `BlockingConnectionPool` and on ours, and must give the same."""

import gc
import os
import queue
import traceback
import weakref
from contextlib import ExitStack

import pytest
import redis
from redis.auth.token import SimpleToken
from redis.backoff import NoBackoff
from redis.event import AfterConnectionReleasedEvent, EventDispatcher, EventListenerInterface
from redis.maint_notifications import MaintNotificationsConfig
from redis.retry import Retry

from shardpool.integrations.redis import ConnectionPool
from tests.support.forks import FORKS
from tests.support.pages import ROOT
from tests.support.programs import python

pytestmark = pytest.mark.servers

CASES = {}


def gives(expected):
    def register(case):
        CASES[case.__name__] = case, expected
        return case

    return register


class Bench:
    """Makes pools of one class, or of a subclass, and closes them afterwards."""

    def __init__(self, pool_class, server, stack):
        self.pool_class, self.server, self._stack = pool_class, server, stack
        # For the methods that redis-py 7's blocking pool gets wrong.
        self.plain_class = pool_class if pool_class is ConnectionPool else redis.ConnectionPool

    def pool(self, pool_class=None, query="", **options):
        return self.own((pool_class or self.pool_class).from_url(self.url + query, **options))

    def own(self, pool):
        self._stack.callback(pool.close)
        return pool

    @property
    def url(self):
        return self.server.url()


def client(pool):
    return redis.Redis(connection_pool=pool)


def room(pool, most=5):
    """How many more connections the pool lends."""
    held = []
    try:
        while len(held) < most:
            held.append(pool.get_connection())
    except redis.ConnectionError as error:
        if not str(error).startswith("No connection available."):
            raise
    for connection in held:
        pool.release(connection)
    return len(held)


def ask(connection, *command):
    connection.send_command(*command)
    return connection.read_response()


def on_release(function):
    class Listener(EventListenerInterface):
        def listen(self, event):
            function(event.connection)

    dispatcher = EventDispatcher()
    dispatcher.register_listeners({AfterConnectionReleasedEvent: [Listener()]})
    return dispatcher


@gives((50, 20, redis.Connection, queue.LifoQueue, True))
def defaults(bench):
    pool = bench.pool()
    classes = pool.connection_class, pool.queue_class
    return pool.max_connections, pool.timeout, *classes, pool.pid == os.getpid()


@gives((3, 7, redis.SSLConnection, queue.Queue))
def positional_arguments(bench):
    pool = bench.own(bench.pool_class(3, 7, redis.SSLConnection, queue.Queue))
    return pool.max_connections, pool.timeout, pool.connection_class, pool.queue_class


@gives(2)
def a_timeout_of_zero_dials_but_does_not_queue(bench):
    return room(bench.pool(query="?timeout=0&max_connections=2"))


@gives(1)
def an_assigned_timeout_applies(bench):
    pool = bench.pool(max_connections=1, timeout=None)
    pool.timeout = 0
    return room(pool)


@gives((1, 3))
def an_assigned_cap_applies_from_the_next_reset(bench):
    pool = bench.pool(max_connections=1, timeout=0)
    pool.max_connections = 3
    before = room(pool)
    pool.reset()
    return before, room(pool)


@gives((True, 5))
def assigned_connection_arguments_apply(bench):
    class Mine(redis.Connection):
        pass

    pool = bench.pool()
    pool.connection_class = Mine
    pool.connection_kwargs = pool.connection_kwargs | {"db": 5}
    return isinstance(pool.make_connection(), Mine), client(pool).client_info()["db"]


@gives((True, 2, b"mine"))
def reset_starts_afresh_and_spares_a_connection_in_use(bench):
    pool = bench.pool(max_connections=2, timeout=0)
    held, session = pool.get_connection(), client(pool).client_id()
    pool.reset()
    result = client(pool).client_id() != session, room(pool), ask(held, "ECHO", "mine")
    held.disconnect()
    return result


@gives([(1, True), (1, False)])
def the_cap_holds_across_disconnect(bench):
    pool, results = bench.pool(max_connections=2, timeout=0), []
    held = pool.get_connection()
    for in_use in False, True:
        pool.disconnect(inuse_connections=in_use)
        results.append((room(pool), held._sock is not None))
    return results


@gives((False, b"mine"))
def free_connections_can_be_disconnected(bench):
    pool = bench.pool()
    held, session = pool.get_connection(), client(pool).client_id()
    pool.disconnect_free_connections()
    return client(pool).client_id() == session, ask(held, "ECHO", "mine")


@gives(False)
def active_connections_can_be_marked_for_a_reconnect(bench):
    pool = bench.pool()
    held = pool.get_connection()
    session = ask(held, "CLIENT", "ID")
    pool.update_active_connections_for_reconnect()
    pool.release(held)
    return client(pool).client_id() == session


@gives(([7, 7, 7], True))
def set_retry_reaches_every_connection_without_a_redial(bench):
    pool = bench.pool(bench.plain_class)
    held, session = pool.get_connection(), client(pool).client_id()
    pool.set_retry(Retry(NoBackoff(), 7))
    idle, new = pool.get_connection(), pool.get_connection()
    retries = [each.retry.get_retries() for each in (held, idle, new)]
    return retries, ask(idle, "CLIENT", "ID") == session


@gives(([b"renewed", b"renewed"], True))
def a_new_token_reaches_every_connection_without_a_redial(bench):
    pool = bench.pool(bench.plain_class)
    held = pool.get_connection()
    ask(held, "ACL", "SETUSER", "renewed", "on", ">token", "+@all")
    sessions = {ask(held, "CLIENT", "ID"), client(pool).client_id()}
    pool.re_auth_callback(SimpleToken("token", -1, 0, {"oid": "renewed"}))
    pool.release(held)
    both = pool.get_connection(), pool.get_connection()
    users = [ask(each, "ACL", "WHOAMI") for each in both]
    return users, {ask(each, "CLIENT", "ID") for each in both} == sessions


@gives(["reset", "get_connection", "make_connection", "release", "owns_connection"])
def overrides_are_called(bench):
    calls = []

    def noted(name):
        def method(self, *arguments):
            calls.append(name)
            return getattr(bench.pool_class, name)(self, *arguments)

        return method

    names = "reset", "get_connection", "make_connection", "release", "owns_connection"
    client(bench.pool(type("Sub", (bench.pool_class,), {n: noted(n) for n in names}))).ping()
    return list(dict.fromkeys(calls))


@gives((3, 1))
def a_connection_that_is_not_owned_is_replaced(bench):
    class Sub(bench.pool_class):
        def owns_connection(self, connection):
            return False

    pool = bench.pool(Sub, max_connections=1, timeout=5)
    sessions = {client(pool).client_id() for _ in range(3)}
    pool.timeout = 0
    return len(sessions), room(pool)


@gives([b"mine"] * 2)
def a_connection_class_needs_no_private_attribute(bench):
    class Wrapped:
        def __init__(self, **options):
            self._inner = redis.Connection(**options)

        def __getattr__(self, name):
            if name in ("_sock", "is_connected"):
                raise AttributeError(name)
            return getattr(self._inner, name)

    pool, replies = bench.pool(connection_class=Wrapped, max_connections=1), []
    for _ in range(2):
        connection = pool.get_connection()
        replies.append(ask(connection, "ECHO", "mine"))
        connection.disconnect()
        pool.release(connection)
    return replies


@gives((True, False))
def notifications_may_be_switched_off(bench):
    pool = bench.pool(maint_notifications_config=MaintNotificationsConfig(enabled=False))
    return client(pool).ping(), bool(pool.maint_notifications_enabled())


@pytest.mark.parametrize("pool_class", [redis.BlockingConnectionPool, ConnectionPool])
@pytest.mark.parametrize("name", CASES)
def test_both_pools_agree(redis_server, name, pool_class):
    case, expected = CASES[name]
    with ExitStack() as stack:
        assert case(Bench(pool_class, redis_server, stack)) == expected


@pytest.fixture
def bench(redis_server):
    with ExitStack() as stack:
        yield Bench(ConnectionPool, redis_server, stack)


def test_every_public_name_of_the_blocking_pool_is_there_but_its_queue(bench):
    theirs, ours = bench.pool(redis.BlockingConnectionPool), bench.pool()
    assert {name for name in set(dir(theirs)) - set(dir(ours)) if name[0] != "_"} == {"pool"}


@pytest.mark.parametrize("pool_class", [redis.ConnectionPool, ConnectionPool])
def test_a_release_is_announced(bench, pool_class):
    released = []
    pool = bench.pool(pool_class, event_dispatcher=on_release(released.append))
    connection = pool.get_connection()
    pool.release(connection)
    pool.release(connection)
    assert released == [connection]


def test_a_pipeline_can_be_collected_during_a_release(bench):
    pipelines = []
    pool = bench.pool(event_dispatcher=on_release(lambda _: pipelines.clear()))
    pipelines.append(client(pool).pipeline())
    pipelines[0].watch("key")
    client(pool).ping()
    assert pool.shardpool.metrics().idle == 2


def test_a_listener_that_raises_costs_no_place(bench):
    pool = bench.pool(max_connections=1, timeout=5, event_dispatcher=on_release(lambda _: 1 / 0))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            pool.release(pool.get_connection())


def test_an_override_of_ensure_connection_runs_at_each_checkout_and_may_refuse(bench):
    class Sub(ConnectionPool):
        def ensure_connection(self, connection):
            raise LookupError

    pool = bench.pool(Sub, max_connections=1, timeout=5)
    for _ in range(2):
        with pytest.raises(LookupError):
            pool.get_connection()


def test_redis_pys_own_figures_are_those_of_its_own_pool(redis_server):
    """A version that has no such figure gives none for either pool."""
    script = """
import collections, sys, redis
figures = collections.Counter()
class Collector:
    def record_connection_count(self, pool_name, connection_state, counter):
        figures[connection_state.value] += counter
    def __getattr__(self, name):
        return lambda **_: figures.update([name] if "_time" in name else [])
if recorder := sys.modules.get("redis.observability.recorder"):
    recorder._metrics_collector = Collector()
from shardpool.integrations.redis import ConnectionPool
for pool_class in redis.BlockingConnectionPool, ConnectionPool:
    figures.clear()
    pool = pool_class.from_url(sys.argv[1], max_connections=3, timeout=0)
    held = [pool.get_connection() for _ in range(3)]
    try:
        pool.get_connection()
    except redis.ConnectionError:
        pass
    pool.release(held[0])
    counts = [count for count, _ in getattr(pool, "get_connection_count", list)()]
    before = sorted(figures.items())
    pool.reset()
    print(counts, before, figures["idle"], figures["used"])
    for connection in held:
        connection.disconnect()
"""
    theirs, ours = python("-c", script, redis_server.url(), env={}).stdout.splitlines()
    assert ours == theirs
    assert ("('used', 2)" in ours) == hasattr(redis.connection, "record_connection_count")


def test_disconnect_and_reset_keep_the_pool_underneath(bench):
    pool = bench.pool()
    underneath = pool.shardpool
    for clear in pool.disconnect, pool.close, pool.reset:
        client(pool).ping()
        clear()
        assert (pool.shardpool, underneath.metrics().live) == (underneath, 0)


def test_a_dropped_pool_is_freed_without_a_collection_and_its_shardpool_still_works(bench):
    gc.disable()
    try:
        pool = ConnectionPool.from_url(bench.url)
        pool.release(pool.get_connection())
        reference, underneath = weakref.ref(pool), pool.shardpool
        del pool
        assert reference() is None
    finally:
        gc.enable()
    with underneath, underneath.acquire(), underneath.acquire() as connection:
        assert ask(connection, "ECHO", "mine") == b"mine"


@pytest.mark.parametrize(
    ("query", "options", "settled"),
    [
        ("?timeout=None&max_connections=none&db=0", {}, (None, None)),
        ("", {"timeout": "None", "max_connections": "None"}, (None, None)),
        ("?timeout=None", {"timeout": 5, "max_connections": None}, (None, 50)),
    ],
)
def test_none_may_be_text(bench, query, options, settled):
    pool = bench.pool(query=query, **options)
    assert client(pool).ping()
    assert (pool.timeout, pool.shardpool.config.max_total) == settled


def test_notifications_are_refused_by_name(bench):
    config = MaintNotificationsConfig(enabled=True)
    with pytest.raises(ValueError, match="maint_notifications_config"):
        bench.pool(maint_notifications_config=config)
    with pytest.raises(ValueError, match="maint_notifications_config"):
        bench.pool().update_maint_notifications_config(
            config, oss_cluster_maint_notifications_handler=None
        )


@pytest.mark.parametrize(
    ("form", "password"),
    [
        ('"redis://{}"', "hunter2"),
        ("\ufeffredis://{}\r\n", "hunter2"),
        ("REDIS://{}", "hunter2"),
        *(("redis://{}", f"hunter2{mark}x") for mark in "#?@[]"),
    ],
)
def test_a_mistyped_url_works(bench, form, password):
    client(bench.pool()).execute_command("ACL SETUSER", "typist", "on", f">{password}", "+@all")
    url = form.format(f"typist:{password}@127.0.0.1:{bench.server.port}/0")
    pool = bench.own(ConnectionPool.from_url(url))
    assert client(pool).acl_whoami() in ("typist", b"typist")
    assert "hunter2" not in repr(pool)


@pytest.mark.parametrize("stray", "\"';,")
def test_a_stray_mark_after_the_database_number_does_not_lead_to_database_0(stray):
    assert ConnectionPool.from_url(f"redis://127.0.0.1:1/2{stray}").connection_kwargs["db"] == 2


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1:1/0",
        "redis://:22/hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1\u2100:1",
        "redis://user:hunter2",
        "redis:/:hunter2@127.0.0.1:1",
        "REDIS_URL=redis://:hunter2@127.0.0.1:1",
    ],
)
def test_a_url_that_cannot_be_read_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match="Redis URL") as caught:
        ConnectionPool.from_url(url)
    assert "hunter2" not in "".join(traceback.format_exception_only(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize("fork", FORKS)
def test_a_child_leaves_its_parents_connections_alone(redis_server, fork):
    script = """
import os, signal, sys, redis
from shardpool.integrations.redis import ConnectionPool
from tests.support.forks import FORKS
pool = ConnectionPool.from_url(sys.argv[1], max_connections=2)
client, held = redis.Redis(connection_pool=pool), pool.get_connection()
parents = client.client_id()
if not FORKS[sys.argv[2]]():
    signal.alarm(10)
    pool.release(held)
    print(client.client_id() == parents, pool.pid == os.getpid(), flush=True)
    pool.disconnect()
    pool.reset()
    os._exit(0)
os.wait()
held.send_command("ECHO", "mine")
print(client.client_id() == parents, held.read_response(), pool.shardpool.metrics().created)
pool.close()
"""
    done = python("-c", script, redis_server.url(), fork, env={}, cwd=ROOT)
    assert done.stdout == "False True\nTrue b'mine' 2\n"
