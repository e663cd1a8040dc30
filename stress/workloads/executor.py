"""`ThreadPool` under load, with jobs that use a connection pool."""

import threading
import time

from shardpool import ThreadPool

from ..harness.backend import Fault
from ..harness.jitter import jittery
from ..harness.modes import Async
from ..harness.pool import Harness
from ..harness.run import require
from .shapes import any_shape, tight_cap

BATCH = 20
NAME = "stressed"


class _Job:
    """Written by the worker that runs it, and read once its future has settled."""

    def __init__(self, harness, random, starts):
        self._harness, self._random, self._starts = harness, random, starts
        self._error = random.choice((None,) * 10 + (Fault, SystemExit))
        self.runs = []  # the threads that ran it

    def function(self):
        self._begin()
        self._harness.mode.run(self._harness.visit(self._random))
        return self._end()

    async def coroutine(self):
        self._begin()
        await self._harness.visit(self._random)
        return self._end()

    def _begin(self):
        self.runs.append(threading.get_ident())
        self._starts.append(self)

    def _end(self):
        if self._error is not None:
            raise self._error
        return self

    def check(self, future):
        runs = len(self.runs)
        require(runs == 1 or (future.cancelled() and not runs), f"a job ran {runs} times")
        if not future.cancelled():
            got = future.result() if future.exception() is None else future.exception()
            right = got is self if self._error is None else isinstance(got, self._error)
            require(right, f"a job's future gave {got!r}")


def require_ended(executor):
    """After a shutdown no thread is left, and each job has ended once. Returns the metrics."""
    left = [thread.name for thread in threading.enumerate() if thread.name.startswith(NAME)]
    require(not left, f"threads outlived the shutdown: {left}")
    metrics = executor.metrics()
    ended = metrics.completed + metrics.failed + metrics.cancelled
    require(ended == metrics.submitted, f"jobs were lost, or ended twice: {metrics}")
    return metrics


@jittery
def threadpool(run, mode):
    """Jobs are submitted, keyed, broadcast and cancelled, until a shutdown races with them."""
    workers = run.random.randint(1, run.threads)
    max_queue, max_tasks = run.random.choice((None, 4)), run.random.choice((None, 3))
    executor = ThreadPool(workers, NAME, max_queue=max_queue, max_tasks=max_tasks)
    stopping = threading.Event()

    def settled(futures):
        # Not `wait`, which never hears of a future that a shutdown cancelled.
        run.settle(lambda: not all(f.done() for f in futures) and "a future never settled")

    def batch(random):
        kind = random.choice(("function", "coroutine")) if mode is Async else "function"
        key, starts, sent = random.choice((None, random.random())), [], {}
        try:
            for _ in range(BATCH):
                job = _Job(harness, random, starts)
                call = getattr(job, kind)
                sent[job] = executor.submit(call) if key is None else executor.submit_to(key, call)
                if random.random() < 0.1:
                    sent[job].cancel()
            ran_on = executor.broadcast(threading.get_ident)
        except RuntimeError:
            require(stopping.is_set(), "a job was refused before the shutdown")
            ran_on = []
        settled([*sent.values(), *ran_on])
        for job, future in sent.items():
            job.check(future)
        if key is not None:
            begun = starts.copy()
            require(begun == [job for job in sent if job in begun], "keyed jobs ran out of order")
            require(len({job.runs[0] for job in begun}) <= 1, "one key ran on two workers")
        threads = [future.result() for future in ran_on if not future.cancelled()]
        require(len(ran_on) in (0, workers), f"a broadcast reached {len(ran_on)} of {workers}")
        require(len(set(threads)) == len(threads), "a broadcast ran twice on one worker")
        run.count("jobs", len(sent))
        return bool(ran_on)

    def submitter(random):
        while batch(random) and not run.failures:
            pass

    with Harness(
        run, mode, max_size=2, max_total=tight_cap(run), **any_shape(run, mode)
    ) as harness:
        submitters = [run.spawn(submitter, run.new_random()) for _ in range(run.threads)]
        time.sleep(run.duration)
        stopping.set()
        executor.shutdown(cancel_futures=run.random.random() < 0.5)
        for thread in submitters:
            thread.join()
        require_ended(executor)
