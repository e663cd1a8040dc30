"""Measure shardpool beside its peers, on a free-threaded Python and an otherwise idle machine."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.servers import Postgres

from . import report
from .rows import ROWS


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m stress.benchmarks",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:12}{row.title}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help="default: all")
    add("--threads", nargs="+", type=positive, default=[2], metavar="N", help="default: 2")
    add("--rounds", type=positive, metavar="N", help="turns that each side takes; default: 9")
    add("--quick", action="store_true", help="only check that it runs: the figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="save the results, for the charts")
    arguments = parser.parse_args()
    if "t" not in sys.abiflags:
        parser.error("this needs a free-threaded Python, such as python3.14t")
    return arguments


@contextmanager
def database(threads):
    """Start PostgreSQL, with room for the connections of every side at once. Yields its URL."""
    import psycopg

    with Postgres() as server:
        with psycopg.connect(server.url(), autocommit=True) as conn:
            conn.execute(f"alter system set max_connections = {50 + 20 * threads}")
        server.restart()
        yield server.url()


def run_row(name, plan):
    """Run a row in a process of its own, where it finds its engine and no other row's leavings."""
    row, environment = ROWS[name], dict(os.environ)
    environment["SHARDPOOL_ENGINE"] = row.engine
    environment.pop("PYTHON_GIL", None)
    if row.imports_cffi and sys.version_info < (3, 14):
        environment["PYTHON_GIL"] = "0"
    command = [sys.executable, "-m", f"{__package__}.rows", name, json.dumps(plan)]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(f"the row {name!r} failed with status {child.returncode}")
    return json.loads(child.stdout)


def main():
    arguments = parse_arguments()
    plan = {
        "threads": sorted(set(arguments.threads)),
        "rounds": arguments.rounds or (1 if arguments.quick else 9),
        "pace": 0.04 if arguments.quick else 1,
    }
    run = report.circumstances() | {"plan": dict(plan), "rows": {}}
    print(report.heading(run), flush=True)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for name in arguments.only:
            if sys.version_info < ROWS[name].since:
                print("\n{}: needs Python {}.{}t".format(name, *ROWS[name].since))
                continue
            if ROWS[name].needs_postgres and "url" not in plan:
                plan["url"] = stack.enter_context(database(max(plan["threads"])))
            run["rows"][name] = result = run_row(name, plan)
            print(report.row(name, result), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    print(report.verdict(run))


if __name__ == "__main__":
    main()
