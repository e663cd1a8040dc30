"""Reads a window of a pool's metrics, and says what is wrong and which setting to change.

A false alarm costs more than a late one. So each rule wants a share of enough traffic, and leaves
out what start-up, `max_uses`, `invalidate()` and slow expiry explain.
"""

import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._config import Config
from .._metrics import Metrics
from .holders import Holder

ENOUGH_ACQUIRES = 100
ENOUGH_EVENTS = 5
ENOUGH_DIAL_FAILURES = 3
HARMLESS_DIAL_RATE = 0.1  # a second; no backend notices fewer
SETTLING_SECONDS = 60  # a reservoir gets this long to show its use
LONG_HOLD = 1  # second
FORGOTTEN = 5  # seconds, for a lease whose thread is idle

TOO_SMALL = "oversubscribed", "max-size-too-small", "max-total-too-small", "budget-too-small"
"""The findings that blame a limit, which are left out when the holders are to blame."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One thing that `diagnose()` found wrong. `str()` gives all of it, ready for a log."""

    code: str
    """What kind of finding it is, such as "max-size-too-small". Stable between releases."""
    cause: str
    """What is wrong."""
    evidence: str
    """The figures that show it."""
    setting: str | None
    """The option to change, or None if the cure lies outside the pool."""
    advice: str
    """What to do."""

    def __str__(self) -> str:
        return f"{self.code}: {self.cause}\n  evidence: {self.evidence}\n  fix: {self.advice}"


class Holding(NamedTuple):
    """What the counters do not show."""

    holders: Sequence[Holder] = ()  # the longest first
    named: Holder | None = None  # by the last timeout of the window
    pin_reason: str | None = None  # the latest


def diagnose(
    config: Config, now: Metrics, since: Metrics, holding: Holding, *, movable: bool
) -> list[Finding]:
    """The findings for the time from the reading `since` to `now`, worst first."""
    window = now - since
    misuse = [*_long_holds(window, config, holding), *_pinning(window, holding)]
    findings = [
        *_failed_dials(window),
        *_full_backend(window, config),
        *misuse,
        *_timeouts(window, config),
        *_shedding(window, config),
        *_failover(window),
        *_leaks(window),
        *_waits(window, config),
        *_poisoning(window),
        *_failed_resets(window, since),
        *_dropped_by_backend(window, config, since),
        *_churn(window, config),
        *(_skew(window, config, since) if movable else ()),
        *_reservoir(window, config),
        *_gil(),
    ]
    return [each for each in findings if not (misuse and each.code in TOO_SMALL)]


def _long_holds(window: Metrics, config: Config, holding: Holding) -> Iterator[Finding]:
    long = [each for each in holding.holders if each.seconds >= LONG_HOLD]
    if not _short_of_connections(window):
        # It may be another process that goes short, so a budget's places count too.
        long = [each for each in long if each.activity in ("idle", "ended")]
        limit = config.max_total or (config.budget and config.budget.limit)
        if not limit or 2 * len(long) < limit or long[0].seconds < FORGOTTEN:
            return
    elif 2 * len(long) < len(holding.holders):  # a few, such as listeners, are not the cause
        return
    if long:
        evidence = (
            f"{len(long):,} of {len(holding.holders):,} leases are older than {LONG_HOLD} s: "
        )
        evidence += "; ".join(map(str, long[:3]))
    elif holding.named is not None and holding.named.seconds >= LONG_HOLD:
        evidence = f"at the last timeout, the longest holder was {holding.named}"
    else:
        return
    yield Finding(
        code="long-holds",
        cause="connections are held for long, or never returned, so a higher limit would fill too",
        evidence=evidence,
        setting=None,
        advice="return the connection before slow work, and before a thread goes idle; "
        "holders() lists every lease, and leak_timeout logs where each was taken",
    )


def _pinning(window: Metrics, holding: Holding) -> Iterator[Finding]:
    pinned = [each for each in holding.holders if each.pinned]
    # A pinned lease serves a whole request, and any other just one statement, so a few go far.
    often = window.pins >= max(ENOUGH_EVENTS, 0.05 * window.acquires)
    most = bool(pinned) and 2 * len(pinned) >= len(holding.holders)
    if (often or most) and _short_of_connections(window):
        latest = f"one is held by {pinned[0]}" if pinned else f"the last by {holding.pin_reason}"
        yield Finding(
            code="frequent-pinning",
            cause="requests keep their connections between statements, so few can share them",
            evidence=f"{_share(max(window.pins, len(pinned)), window)} were pinned; {latest}",
            setting=None,
            advice="give session settings to every connection as it opens, or use SET LOCAL in a "
            "transaction, in the place of what pins them",
        )


def _failed_dials(window: Metrics) -> Iterator[Finding]:
    failures = window.connect_failures - window.refused_as_full
    dials = window.connect_failures + window.created
    if failures < ENOUGH_DIAL_FAILURES or failures < 0.1 * dials:
        return
    evidence = f"{failures:,} of {dials:,} dials failed, and {window.acquires:,} acquires succeeded"
    if window.acquires or window.created:
        yield Finding(
            code="dials-refused",
            cause="the backend refuses some dials: it is at its limit, or had an outage",
            evidence=evidence,
            setting="max_total",
            advice="if the dial's error says that the backend is full, set max_total to what "
            "`shardpool size` gives; if it is swamped by bursts, set max_connecting",
        )
    else:
        yield Finding(
            code="backend-unreachable",
            cause="no dial succeeds: the backend is down or full, or the address or login is wrong",
            evidence=evidence,
            setting=None,
            advice="read the dial's error, which acquire() raises unchanged",
        )


def _full_backend(window: Metrics, config: Config) -> Iterator[Finding]:
    if window.refused_as_full:
        yield Finding(
            code="backend-full",
            cause="the backend is at its limit of connections, so callers share what it admits",
            evidence=f"it refused {window.refused_as_full:,} dials, and the pool has "
            f"{_open(window):,} connections, with {_option(config, 'budget')}",
            setting="budget",
            advice="give all the processes one Budget that is below the backend's limit, "
            "as `shardpool size` advises",
        )


def _shedding(window: Metrics, config: Config) -> Iterator[Finding]:
    if window.rejected >= max(ENOUGH_EVENTS, 0.01 * _attempts(window)):
        limit = "max_total" if config.max_total else "budget" if config.budget else "max_size"
        yield Finding(
            code="shedding-load",
            cause="more callers come than the pool can serve or queue, so it turns some away",
            evidence=f"{_share(window.rejected, window)} raised TooManyWaiters, with "
            f"{_option(config, 'max_waiters')} and {_option(config, limit)}",
            setting=limit,
            advice=f"hold leases for less time, or raise {limit} if the backend has room; "
            "for short bursts, raise max_waiters",
        )


def _failover(window: Metrics) -> Iterator[Finding]:
    if window.outdated:
        yield Finding(
            code="failover",
            cause="connections went out of date: the primary moved, or the schema changed",
            evidence=f"errors made the pool replace its connections {window.outdated:,} times; "
            "the `shardpool` log names the first",
            setting=None,
            advice="nothing, if it has stopped; if it goes on, the address still leads to a "
            "read-only server",
        )


def _timeouts(window: Metrics, config: Config) -> Iterator[Finding]:
    # A caller who is queued behind nothing but dials is waiting for the backend too.
    had_connections = _open(window) or window.closed or window.taken or window.waits_at_budget
    for_dials = window.waits_at_max_connecting + window.waits_at_backend
    behind_dials = not had_connections or 2 * for_dials > window.waits
    crowded = 0 if behind_dials else window.timeouts_at_limit
    if behind_dials and window.refused_as_full:  # which is a finding of its own
        return
    if stalled := window.timeouts - crowded:
        yield Finding(
            code="slow-backend",
            cause="dials or checks take longer than callers will wait",
            evidence=f"{_share(stalled, window)} timed out on a dial or a check, "
            f"with {_option(config, 'acquire_timeout')}",
            setting="acquire_timeout",
            advice="check the backend and the network, as a larger pool will not help; "
            "if this is their usual speed, raise acquire_timeout, or dial ahead with min_idle",
        )
    if crowded:
        # With timeout=0 nobody queues, and the cap, if there is one, is the likelier limit.
        at_cap = config.max_total and window.waits_at_max_total >= window.waits_at_max_size
        limit = "max_total" if at_cap else "max_size"
        if config.budget and window.waits_at_budget >= getattr(window, f"waits_at_{limit}"):
            limit = "budget"
        first = "cure the slow backend first, as its dials hold places; then " if stalled else ""
        yield Finding(
            code="oversubscribed",
            cause="callers want more connections than the pool may open",
            evidence=f"{_share(crowded, window)} timed out in the queue, "
            f"with {_option(config, limit)}",
            setting=limit,
            advice=f"{first}{_ask_others(config, limit)}hold leases for less time, "
            f"raise {limit} if the backend has room, or shed load early with max_waiters",
        )


def _leaks(window: Metrics) -> Iterator[Finding]:
    if window.leaked:
        yield Finding(
            code="leaked-leases",
            cause="some code acquires and never releases",
            evidence=f"{_share(window.leaked, window)} left a lease to the garbage collector",
            setting="leak_timeout",
            advice="use `with pool.acquire() as conn:`; "
            "leak_timeout logs where a lease that is held too long was taken",
        )


def _waits(window: Metrics, config: Config) -> Iterator[Finding]:
    # Queueing for dials while the pool grows is what max_connecting is for.
    growing = window.created > 2 * window.closed
    for limit, waits, wanted in (
        ("max_size", window.waits_at_max_size, "connections than one thread may hold"),
        ("max_total", window.waits_at_max_total, "connections than the process may hold"),
        ("budget", window.waits_at_budget, "connections than their pools may hold together"),
        ("max_connecting", 0 if growing else window.waits_at_max_connecting, "dials at once"),
    ):
        if _often(waits, window, 0.1):
            mean = window.wait_seconds / max(sum(window.wait_counts), 1)
            yield Finding(
                code=f"{limit.replace('_', '-')}-too-small",
                cause=f"callers need more {wanted}",
                evidence=f"{_share(waits, window)} queued at {_option(config, limit)}, "
                f"and the mean wait was {mean * 1000:,.1f} ms",
                setting=limit,
                advice=f"{_ask_others(config, limit)}raise {limit}, as far as the backend has room",
            )


def _poisoning(window: Metrics) -> Iterator[Finding]:
    if _often(window.poisoned, window, 0.01):
        yield Finding(
            code="poisoned-connections",
            cause="work is cancelled or fails mid-operation, and each time costs a redial",
            evidence=f"{_share(window.poisoned, window)} ended with the connection poisoned",
            setting=None,
            advice="lengthen the deadline that cancels the work; catch harmless errors inside the "
            "`with` block, or vouch for them in the manager's survives()",
        )


def _failed_resets(window: Metrics, since: Metrics) -> Iterator[Finding]:
    if _outlasts_a_restart(window.reset_failures, window, since):
        yield Finding(
            code="failed-resets",
            cause="connections cannot be cleaned on return, and each time costs a redial",
            evidence=f"{_share(window.reset_failures, window)} ended with reset raising",
            setting=None,
            advice="read the `shardpool` log: borrowers leave work unfinished, or reset has a bug",
        )


def _dropped_by_backend(window: Metrics, config: Config, since: Metrics) -> Iterator[Finding]:
    if _outlasts_a_restart(window.recycle_failures, window, since):
        yield Finding(
            code="dropped-by-backend",
            cause="the backend, or a proxy, drops idle connections before the pool retires them",
            evidence=f"recycle rejected {window.recycle_failures:,} connections in "
            f"{_attempts(window):,} acquires, with {_option(config, 'idle_timeout')}",
            setting="idle_timeout",
            advice="lower idle_timeout below the backend's idle limit, unless it was restarted or "
            "the `shardpool` log shows a bug in recycle",
        )


def _churn(window: Metrics, config: Config) -> Iterator[Finding]:
    for limit, period, expired in (
        ("max_lifetime", config.max_lifetime, window.expired_by_age),
        ("idle_timeout", config.idle_timeout, window.expired_by_idleness),
    ):
        # A shorter window may show one generation ending, or a pool that shrinks after a peak.
        repeated = period is not None and window.seconds >= 3 * period
        if (
            repeated
            and not window.refused_as_full
            and _costly(min(expired, window.created), window)
        ):
            yield Finding(
                code="churn",
                cause="connections expire so soon that they are dialled again and again",
                evidence=f"{expired:,} connections reached {_option(config, limit)} in "
                f"{window.seconds:,.0f} s and {_attempts(window):,} acquires",
                setting=limit,
                advice=f"raise {limit}",
            )


def _skew(window: Metrics, config: Config, since: Metrics) -> Iterator[Finding]:
    # Sharing spares no wait at a thread's own limit, no replacement, and no dial of start-up.
    replaced = max(window.closed - window.expired_by_idleness, 0) + window.taken
    starting = since.acquires < ENOUGH_ACQUIRES
    start_up = max(_open(window) - _open(since), 0) if starting else 0
    if not _costly(window.skewed - window.waits_at_max_size - replaced - start_up, window):
        return
    if config.reservoir is None:
        setting, advice = "reservoir", "add reservoir=Reservoir(n), with min_idle=1"
    elif config.min_idle > 1:
        setting, advice = "min_idle", "lower min_idle, so that more returns reach the reservoir"
    else:
        setting, advice = "reservoir", "enlarge the reservoir; if it never fills, set max_total"
    yield Finding(
        code="skew",
        cause="connections sit idle on some threads while others need them",
        evidence=f"{_share(window.skewed, window)} dialled or queued while another thread had an "
        "idle connection",
        setting=setting,
        advice=advice,
    )


def _reservoir(window: Metrics, config: Config) -> Iterator[Finding]:
    if config.reservoir is None or window.acquires < ENOUGH_ACQUIRES:
        return
    if config.min_idle == 0:
        # Where the limit is the whole pool's, as in adapters, a kept connection would be stolen.
        if config.max_size is None or config.max_total or config.budget or config.reservoir._lazy:
            return
        yield Finding(
            code="reservoir-on-every-return",
            cause="no thread keeps a connection, so every return crosses the shared queue",
            evidence=f"{window.acquires:,} acquires with {config.reservoir!r} and min_idle=0",
            setting="min_idle",
            advice="set min_idle to what one thread usually holds at once, often 1",
        )
    elif (
        window.seconds >= SETTLING_SECONDS
        and window.acquires >= 10 * ENOUGH_ACQUIRES
        and window.unparked + window.stolen <= min(0.001 * window.acquires, 0.1 * window.created)
    ):
        yield Finding(
            code="reservoir-unused",
            cause="threads share next to nothing: min_idle is too high, or the load is not skewed",
            evidence=f"{_share(window.unparked, window)} took another thread's connection from "
            f"the reservoir, with {_option(config, 'min_idle')}",
            setting="min_idle" if config.min_idle > 1 else "reservoir",
            advice=f"{'lower min_idle, or ' if config.min_idle > 1 else ''}remove the reservoir",
        )


def _gil() -> Iterator[Finding]:
    interpreter: Any = sys  # only builds from 3.13 have the call
    if sysconfig.get_config_var("Py_GIL_DISABLED") and interpreter._is_gil_enabled():
        yield Finding(
            code="gil-enabled",
            cause="an import or PYTHON_GIL=1 turned the GIL on, so threads take turns",
            evidence="sys._is_gil_enabled() is true on a free-threaded build",
            setting=None,
            advice="start Python with -W error::RuntimeWarning to see which import it is, "
            "then upgrade or remove that module",
        )


def _short_of_connections(window: Metrics) -> bool:
    waits = window.waits - window.waits_at_max_connecting - window.waits_at_backend
    refused = window.timeouts_at_limit or window.rejected
    return bool(refused or window.waiting or _often(waits, window, 0.1))


def _open(metrics: Metrics) -> int:
    return metrics.live + metrics.parked


def _attempts(window: Metrics) -> int:
    return window.acquires + window.timeouts + window.rejected


def _often(events: int, window: Metrics, share: float) -> bool:
    attempts = _attempts(window)
    return attempts >= ENOUGH_ACQUIRES and events >= max(ENOUGH_EVENTS, share * attempts)


def _outlasts_a_restart(failures: int, window: Metrics, since: Metrics) -> bool:
    """Whether connections fail often, and more of them than one restart would have ended."""
    return failures > max(_open(since), _open(window)) and _often(failures, window, 0.01)


def _costly(dials: int, window: Metrics) -> bool:
    """Whether needless dials are frequent enough for both callers and backend to feel them."""
    return _often(dials, window, 0.05) and dials >= HARMLESS_DIAL_RATE * window.seconds


def _share(events: int, window: Metrics) -> str:
    attempts = max(_attempts(window), events, 1)  # some may have begun before the window
    return f"{events:,} of {attempts:,} acquires ({100 * events / attempts:.3g}%)"


def _ask_others(config: Config, limit: str) -> str:
    """The holders to blame may be in another process."""
    path = limit == "budget" and config.budget and config.budget.path
    return f"look for long holds with `shardpool status {path} --holders`; else " if path else ""


def _option(config: Config, name: str) -> str:
    return f"{name}={getattr(config, name)}".removesuffix(".0")
