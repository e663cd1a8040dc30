"""A group's cancellation reaches the queries that its jobs are running on real servers."""

import runpy
import time
from concurrent.futures import ThreadPoolExecutor

from tests.integration.servers import wait_until
from tests.support.pages import ROOT

SLEEPING = "select count(*) from pg_stat_activity where datname = %s and wait_event = 'PgSleep'"


def sleeping(db):
    return db.admin(SLEEPING, db.name)[0]


def test_the_examples_slow_requests_end_at_their_deadline_and_fail_no_other(db):
    def get(seconds):
        response = app.test_client().get(f"/report?seconds={seconds}")
        return response.status_code, response.json

    example = runpy.run_path(ROOT / "docs" / "examples" / "deadlines.py")
    app = example["create_app"](db.url(), deadline=3)
    with app.extensions["pool"], app.extensions["workers"], ThreadPoolExecutor(7) as clients:
        began = time.monotonic()
        slow = [clients.submit(get, 600) for _ in range(2)]
        wait_until(lambda: sleeping(db) == 8, "the slow requests to hold every worker")
        time.sleep(max(0, began + 2.5 - time.monotonic()))  # so that these queue, with time left
        quick = [clients.submit(get, 0) for _ in range(5)]
        assert [each.result()[0] for each in slow] == [504, 504]
        assert sleeping(db) == 0
        assert [each.result() for each in quick] == [(200, [0, 1, 2, 3])] * 5
