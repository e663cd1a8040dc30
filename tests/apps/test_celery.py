import json

import pytest

pytestmark = pytest.mark.apps

SEND = """
import json
from celery_tasks import add_group
results = [add_group.delay(number) for number in range(60)]
print(json.dumps([result.get(timeout=60) for result in results]))
"""


@pytest.mark.parametrize("workers", ["prefork", "threads"])
def test_a_worker_runs_tasks_that_use_the_orm(project, db, redis_server, workers):
    project.env["REDIS_URL"] = redis_server.url()
    project.use_settings("celery_settings")
    project.django("migrate")

    with project.running("celery", "-A", "celery_tasks", "worker", "-P", workers, "-c", "4"):
        saved = json.loads(project.python("-c", SEND))

    assert saved == [number % 3 != 0 for number in range(60)]
    assert db.query("select name::int from auth_group order by 1") == [
        n for n in range(60) if n % 3
    ]
