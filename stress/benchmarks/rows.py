"""The table of rows, and the process that runs one. Run it directly to profile a row:

python -m stress.benchmarks.rows hit '{"rounds": 50}'
"""

import json
import pkgutil
import sys
from typing import NamedTuple

from .measure import Plan, Sheet


class Row(NamedTuple):
    function: str  # imported only when it runs, so that a row needs only its own peers
    title: str
    engine: str = "native"
    needs_postgres: bool = False
    imports_cffi: bool = False  # which on 3.13t turns the GIL on, unless PYTHON_GIL=0
    since: tuple[int, int] = (3, 13)  # the first Python for which its packages have wheels


ROWS = {
    "flask": Row("web:flask", "Flask under gunicorn", needs_postgres=True),
    "django": Row("web:django", "Django, three ORM reads", needs_postgres=True),
    "django-waiting": Row("web:django_waiting", "Django, a view that waits", needs_postgres=True),
    "fastapi": Row("web:fastapi", "FastAPI under uvicorn", needs_postgres=True, since=(3, 14)),
    "hit": Row("checkout:hit", "Checkout and return"),
    "limits": Row("checkout:limits", "Checkout with limits set"),
    "python": Row("checkout:python", "Checkout on the Python engine", "atomics"),
    "scaling": Row("checkout:scaling", "Checkouts on several threads"),
    "new-thread": Row("checkout:new_thread", "A new thread for each checkout"),
    "reservoir": Row("checkout:reservoir", "Every return through the reservoir"),
    "atomics": Row(
        "checkout:reservoir", "Every return through the atomics ring", "atomics", imports_cffi=True
    ),
    "psycopg": Row("postgres:checkout", "Checkout of a psycopg connection", needs_postgres=True),
    "select": Row("postgres:select", "select 1 on PostgreSQL", needs_postgres=True),
    "one-read": Row("postgres:one_read", "A block that makes one read", needs_postgres=True),
    "crowd": Row("postgres:crowd", "8 threads to each connection", needs_postgres=True),
    "async": Row("async_pools:checkout", "AsyncPool checkout", needs_postgres=True),
    "async-crowd": Row("async_crowd:crowd", "AsyncPool at its cap"),
    "sqlalchemy": Row("engines:connect", "SQLAlchemy's engine.connect()", needs_postgres=True),
    "session": Row("engines:one_read", "A Session that makes one read", needs_postgres=True),
    "session-waiting": Row("engines:waiting", "Sessions that wait", needs_postgres=True),
    "redis": Row("redis_get:get", "redis-py's GET"),
    "clean": Row("postgres:clean_session", "clean_session=True", needs_postgres=True),
    "budget": Row("processes:budget", "4 processes under a limit of 8", needs_postgres=True),
    "functions": Row("executors:functions", "ThreadPool, small functions"),
    "cpu": Row("executors:cpu", "ThreadPool, CPU-bound work"),
    "coroutines": Row("executors:coroutines", "ThreadPool, small coroutines"),
    "submit": Row("executors:submit", "ThreadPool, 10,000 tiny functions"),
    "group": Row("executors:grouped", "ThreadPool, the same in a group"),
    "map": Row("executors:tiny_map", "ThreadPool, map of tiny items"),
    "skew": Row("executors:skewed_map", "ThreadPool, map with the work at the front"),
    "recursion": Row("executors:recursion", "ThreadPool, a recursive job"),
    "memory": Row("memory:memory", "Memory and idleness"),
}


def main(name, plan="{}"):
    row, sheet = ROWS[name], Sheet(Plan(**json.loads(plan)))
    pkgutil.resolve_name(f"{__package__}.{row.function}")(sheet)
    result = {"title": row.title, "sides": sheet.sides, "checks": sheet.checks}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
