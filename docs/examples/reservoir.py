"""Four busy workers leave their connections in the reservoir, and a fifth needs no new dial."""

import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from shardpool import Pool, Reservoir, ThreadPool
from shardpool.managers.sqlite import SQLite


def main():
    with tempfile.TemporaryDirectory() as directory:
        pool = Pool(SQLite(Path(directory, "app.db")), reservoir=Reservoir(4))
        all_busy = threading.Barrier(4)

        def use_one():
            with pool.acquire() as conn:
                conn.execute("select 1")
                all_busy.wait(10)

        def use_four():
            with ExitStack() as stack:
                for _ in range(4):
                    stack.enter_context(pool.acquire()).execute("select 1")

        with ThreadPool(4) as four, ThreadPool(1) as fifth:
            for future in four.broadcast(use_one):
                future.result()
            before = pool.metrics()
            print(f"four workers: {before.created} dials, {before.parked} parked")

            fifth.submit(use_four).result()
            after = pool.metrics()
            print(f"the fifth: {after.created - before.created} dials, {after.unparked} unparked")
        pool.close(wait=5)


if __name__ == "__main__":
    main()
