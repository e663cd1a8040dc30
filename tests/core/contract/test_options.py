"""What the constructors accept, and what they say about the rest."""

import dataclasses
import threading
from datetime import timedelta
from fractions import Fraction

import pytest

from shardpool import AsyncPool, Metrics, Pool, Reservoir
from tests.support import backend
from tests.support.backend import CHECKS, MOVES, Backend, make_manager

COUNTS = ["max_size", "max_uses", "max_total", "max_connecting", "max_waiters", "min_idle"]
DURATIONS = ["acquire_timeout", "max_lifetime", "idle_timeout", "reap_interval", "leak_timeout"]


@pytest.fixture(params=[Pool, AsyncPool])
def make(request):
    def make(traits=(), **options):
        manager = make_manager(Backend(), awaiting=request.param is AsyncPool, **dict(traits))
        return request.param(manager, **options)

    return make


def test_the_defaults(make):
    threads = set(threading.enumerate())
    pool = make()
    assert set(threading.enumerate()) <= threads
    settled = dataclasses.asdict(pool.config)
    assert settled.pop("name") != make().config.name
    assert {option: value for option, value in settled.items() if value is not None} == {
        "max_size": 16,
        "min_idle": 0,
        "acquire_timeout": 30,
        "max_lifetime": 1800,
        "idle_timeout": 600,
        "reap_interval": 30,
        "retry_for": 5,
        "min_total": 0,
    }
    assert pool.metrics() == Metrics()
    with pytest.raises(AttributeError):
        pool.config.max_size = 1


def test_max_size_rises_to_max_total_unless_it_is_given(make):
    assert make(max_total=50).config.max_size == 50
    assert make(max_total=50, min_idle=40).config.min_idle == 40
    assert make(max_total=50, max_size=16).config.max_size == 16
    assert make(max_total=50, max_size=None).config.max_size is None
    assert repr(make(max_total=5).config.max_size) == "16"


def test_retry_for_is_a_duration_that_may_be_zero(make):
    settled = [make(retry_for=value).config.retry_for for value in (0, timedelta(seconds=2), None)]
    assert settled == [0, 2, None]
    with pytest.raises(ValueError, match="retry_for"):
        make(retry_for=-1)


@pytest.mark.parametrize("option", DURATIONS)
@pytest.mark.parametrize("value", [1.5, timedelta(seconds=1.5), Fraction(3, 2)], ids=repr)
def test_a_duration_settles_as_seconds(make, option, value):
    assert getattr(make(**{option: value}).config, option) == 1.5


@pytest.mark.parametrize("option", COUNTS + DURATIONS)
@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), ("5", TypeError), (True, TypeError)]
)
def test_a_bad_value_names_its_option(make, option, value, error):
    with pytest.raises(error, match=option):
        make(**{option: value})


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[(option, 0) for option in COUNTS[:4] + DURATIONS[1:]],
        ("max_size", 2.5),
        ("min_idle", None),
        ("idle_timeout", float("nan")),
        ("reap_interval", None),
        ("reservoir", 5),
        ("name", 5),
    ],
)
def test_a_senseless_value_names_its_option(make, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        make(**{option: value})


def test_huge_limits_work(rig):
    huge = dict.fromkeys([*COUNTS[:5], "max_lifetime", "acquire_timeout"], 10**400)
    if rig.kind == "bound-threads":
        del huge["max_total"]
    a = rig.start(**huge)
    assert a.use() == a.use()


def test_a_name_stays_text(rig, caplog):
    a = rig.start(name="100%s {0}\n\u00e9")
    rig.backend.fail("disconnect")
    a.discard(a.acquire())
    assert repr(rig.pool.config.name) in caplog.text
    assert repr(rig.pool.config.name) in repr(rig.pool)


def test_each_pool_wants_its_own_kind_of_manager():
    with pytest.raises(TypeError, match="use AsyncPool"):
        Pool(make_manager(Backend(), awaiting=True))
    with pytest.raises(TypeError, match="use Pool"):
        AsyncPool(make_manager(Backend()))
    with pytest.raises(TypeError, match=r"not its class: FakeManager\(...\)"):
        Pool(type(make_manager(Backend())))
    with pytest.raises(TypeError, match="must subclass Manager"):
        Pool(print)


@pytest.mark.parametrize(
    ("pool", "hook"),
    [
        *[(Pool, hook) for hook in ("connect", "disconnect", "survives", *CHECKS, *MOVES)],
        *[(AsyncPool, hook) for hook in ("survives", "detach")],
    ],
)
def test_an_async_hook_that_nothing_would_await_is_refused(pool, hook):
    async def never_awaited(*_):
        return False

    with pytest.raises(TypeError, match=f"{hook} must be a plain function"):
        pool(make_manager(Backend(), awaiting=pool is AsyncPool, **{hook: never_awaited}))


@pytest.mark.parametrize("hook", ["recycle", "reset"])
def test_a_bug_in_a_hook_is_a_warning_that_says_where(rig, hook, caplog):
    a = rig.start(hooks=CHECKS)
    rig.backend.fail(hook, error=AttributeError())
    a.use()
    a.use()
    assert f"{hook} raised AttributeError at {backend.__file__}:" in caplog.text
    assert ("async def" in caplog.text) == rig.awaiting
    rig.expect(**{f"{hook}_failures": 1})


def test_what_cannot_move_gets_no_reservoir_and_is_told_why(make):
    with pytest.raises(ValueError, match="thread_bound"):
        make({"thread_bound": True}, reservoir=Reservoir(1))
    with pytest.raises(ValueError, match="max_total"):
        make({"thread_bound": True}, max_total=1)
    with pytest.raises(ValueError, match="it is glued down"):
        make({"immovable_reason": "it is glued down"}, reservoir=Reservoir(1))


def test_an_async_manager_needs_both_hooks_for_a_reservoir():
    with pytest.raises(ValueError, match="both detach and attach"):
        AsyncPool(make_manager(Backend(), awaiting=True, hooks=["detach"]), reservoir=Reservoir(1))


def test_a_reservoir_belongs_to_one_pool_and_a_refused_pool_does_not_claim_it():
    reservoir, manager = Reservoir(3), make_manager(Backend())
    with pytest.raises(ValueError, match="max_size"):
        Pool(manager, reservoir=reservoir, max_size=0)
    assert Pool(manager, reservoir=reservoir).config.reservoir.capacity == 3
    with pytest.raises(ValueError, match="another pool"):
        Pool(manager, reservoir=reservoir)
    assert repr(reservoir) == "Reservoir(3)"


@pytest.mark.parametrize("capacity", [0, -1, 10**9, 1.5, None, "3"])
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises((TypeError, ValueError), match="capacity"):
        Reservoir(capacity)


@pytest.mark.kinds("threads")
@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (
            Exception('relation "scratch" does not exist\nLINE 1: hunter2'),
            'relation "scratch" does',
        ),
        (Exception(1146, "Table 'shop.scratch' doesn't exist"), "Table 'shop.scratch' doesn't"),
        (OSError(2, "hunter2", "hunter2"), "No such file or directory"),
        (Exception('syntax error at or near "hunter2"'), "syntax error\n"),
        (ValueError("the login hunter2 failed"), "ValueError at "),
    ],
)
def test_a_failed_hook_is_logged_with_its_cause_and_no_secret(rig, error, shown, caplog):
    a = rig.start(hooks=CHECKS)
    rig.backend.fail("reset", error=error)
    a.use()
    assert shown in caplog.text
    assert "hunter2" not in caplog.text
