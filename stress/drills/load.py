"""Steady load on one pool, an event in the middle of it, and what the callers saw."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import NamedTuple

RATE = 50  # requests a second. They keep coming, however many are waiting.
CAP = 8
TIMEOUT = 10  # for a connection
CONNECT_TIMEOUT = 2
AFTERMATH = 3  # seconds of load after the event


class Request(NamedTuple):
    began: float
    got_connection: float  # infinite if it never did
    ended: float
    failed: bool


class Result(NamedTuple):
    requests: int
    failed: int
    in_flight: int  # those of `failed` that had a connection
    longest_wait: float
    dials_a_second: float
    recovery: float


class Load:
    """`serve(got_connection)` makes one request, and calls its argument once it can send."""

    def __init__(self, serve):
        self._serve = serve
        self._requests = []  # each append is atomic
        self._running, self._ended = threading.Event(), threading.Event()

    def pause(self):
        self._running.clear()

    def resume(self):
        self._running.set()

    def through(self, event, relay):
        """Run `event(self)`, which returns once the backend is well."""
        with ThreadPoolExecutor(RATE * (TIMEOUT + 10)) as threads:
            arrivals = threads.submit(self._arrive, threads)
            try:
                self.resume()
                time.sleep(1 + 0.75 / RATE)  # between two requests, so that luck plays no part
                began = time.monotonic()
                event(self)
                over = time.monotonic()
                time.sleep(AFTERMATH)
            finally:
                self._ended.set()
                arrivals.result()
        return self._judge(began, over, relay.dials)

    def _arrive(self, threads):
        due = time.monotonic()
        while not self._ended.wait(max(0, (due := due + 1 / RATE) - time.monotonic())):
            if self._running.is_set():
                threads.submit(self._request)

    def _request(self):
        began, got, failed = time.monotonic(), [], False
        try:
            self._serve(lambda: got.append(time.monotonic()))
        except Exception:
            failed = True
        self._requests.append(Request(began, min(got, default=inf), time.monotonic(), failed))

    def _judge(self, began, over, dials):
        requests = [each for each in self._requests if each.ended >= began]
        failures = [each for each in requests if each.failed]
        served = min((r.ended for r in requests if r.ended > over and not r.failed), default=inf)
        still_failing = max((r.ended for r in failures if r.began > over), default=over)
        during = sum(began <= moment <= over for moment in dials)
        return Result(
            requests=len(requests),
            failed=len(failures),
            in_flight=sum(each.got_connection < inf for each in failures),
            longest_wait=max(each.ended - each.began for each in requests),
            dials_a_second=during / max(over - began, 1),
            recovery=max(served, still_failing) - over,
        )


def fill(borrow):
    """Open every connection that the pool may have, as a peak of load would."""
    together = threading.Barrier(CAP)

    def hold(_):
        with borrow():
            together.wait(30)

    with ThreadPoolExecutor(CAP) as threads:
        list(threads.map(hold, range(CAP)))
