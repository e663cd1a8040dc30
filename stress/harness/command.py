"""`python -m stress`: reads its arguments, runs each engine in its own process, and reports."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

from ..workloads import WORKLOADS
from . import watchdog
from .worker import Case

ROOT = Path(__file__).parents[2]
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}t"
ENGINES = ("native", "atomics")
POOLS = ("Pool", "AsyncPool")
SCALING = "scaling"
DURATION, SHORT_DURATION = 1.0, 0.2
MAX_THREADS = 500


def _name_in(names):
    def parse(text):
        for name in names:
            if name.lower() == text.strip().lower():
                return name
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")

    return parse


def _names_in(names):
    return lambda text: [_name_in(names)(part) for part in text.split(",")]


def _seconds(text):
    try:
        seconds = float(text.strip().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _threads(text):
    if not (text.strip().isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_THREADS}")
    return int(text)


def parse(argv, workloads):
    summaries = [f"  {name:13} {run.__doc__.splitlines()[0]}" for name, run in workloads.items()]
    summaries.append(
        f"  {SCALING:13} 100 against 1,000 threads, waiters and connections. On request."
    )
    parser = argparse.ArgumentParser(
        prog="nox -s stress --",
        description="Stress the pools, and check them against what their backend sees.",
        epilog="\n".join(["workloads:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    for option, names in (
        ("--engine", ENGINES),
        ("--workload", (*workloads, SCALING)),
        ("--pool", POOLS),
    ):
        choices = "see below" if option == "--workload" else " or ".join(names)
        add(option, type=_names_in(names), action="extend", help=f"{choices}; default: all")
    add("--seed", type=int, default=random.randrange(10**6), metavar="N", help="default: random")
    add("--threads", type=_threads, default=8, metavar="N", help="callers; default: 8")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--duration", type=_seconds, metavar="S", help=f"of each case; default: {DURATION:g}")
    length("--short", action="store_true", help=f"the same as --duration {SHORT_DURATION:g}")
    length("--soak", type=_seconds, metavar="S", help="rotate the workloads in one process")

    options = parser.parse_args(argv)
    options.engine = list(dict.fromkeys(options.engine or ENGINES))
    options.workload = list(dict.fromkeys(options.workload or workloads))
    options.pool = list(dict.fromkeys(options.pool or POOLS))
    options.duration = options.duration or (SHORT_DURATION if options.short else DURATION)
    if SCALING in options.workload and (options.soak or len(options.workload) > 1):
        parser.error(f"{SCALING} runs alone: not with --soak or another workload")
    return options


def main(argv=None):
    options = parse(argv, WORKLOADS)
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "stress needs a free-threaded Python, such as 3.13t: `nox -s stress` finds one"
    print(f"Python {PYTHON}, seed {options.seed}", flush=True)
    if options.workload == [SCALING]:
        rows = [_whole(engine, "scaling", {}, "--workload scaling") for engine in options.engine]
        return int(not all(rows))
    cases = [
        Case(workload, pool, options.seed, options.threads, options.duration)
        for workload in options.workload
        for pool in options.pool
    ]
    if options.soak:
        plan = {"cases": cases, "seconds": options.soak}
        again = (
            f"--soak {options.soak:g} --seed {options.seed} --threads {options.threads} "
            f"--workload {','.join(options.workload)} --pool {','.join(options.pool)}"
        )
        rows = [_whole(engine, "soak", plan, again) for engine in options.engine]
        return int(not all(rows))
    results = {engine: _run_cases(engine, cases) for engine in options.engine}
    return int(not _closing_table(cases, results))


def environment(engine):
    """Only `atomics` on 3.13t may force the GIL off. Elsewhere that would hide it coming on."""
    variables = {**os.environ, "SHARDPOOL_ENGINE": engine}
    variables.pop("PYTHON_GIL", None)
    if engine == "atomics" and sys.version_info < (3, 14):
        variables["PYTHON_GIL"] = "0"
    return variables


def _events(engine, mode, plan):
    """Start a worker, print its lines, and give its other events. Its death is a last failure."""
    command = [sys.executable, "-m", "stress.harness.worker", engine, mode, json.dumps(plan)]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment(engine), stdout=subprocess.PIPE, text=True
    ) as worker:
        case = None
        for event in map(json.loads, worker.stdout):
            if "line" in event:
                print(event["line"], flush=True)
            elif "begins" in event:
                case = Case(*event["begins"])
            else:
                yield case, event
                case = None
    if status := worker.returncode:
        death = (
            "it hung; the stacks are above" if status == watchdog.HUNG else f"exit status {status}"
        )
        yield case, {"failures": [death], "tally": {}, "seconds": 0}


def _run_cases(engine, cases):
    """A worker stops at a failure, which may have left it in any state. Another does the rest."""
    results = {}
    while left := [case for case in cases if case not in results]:
        for case, result in _events(engine, "cases", {"cases": left}):
            if case is None:  # the worker could not start, or could not exit
                _print_failure(engine, result, _again(left[0]))
                return results | dict.fromkeys(left, result)
            results[case] = result
            tally = ", ".join(f"{count:,} {what}" for what, count in result["tally"].items())
            print(
                f"[{len(results):2}/{len(cases)}] {engine:7} {case.workload:12} {case.pool:9} "
                f"{_verdict(result):6} {result['seconds']:4.1f} s  {tally}",
                flush=True,
            )
            _print_failure(engine, result, _again(case))
    return results


def _whole(engine, mode, plan, again):
    """Run a soak or the scaling measurements, and say whether they passed."""
    passed = True
    for case, result in _events(engine, mode, plan):
        passed &= not result["failures"]
        _print_failure(engine, result, _again(case) if case else again)
    print(f"{mode} on {PYTHON}, {engine}: {'ok' if passed else 'FAILED'}\n", flush=True)
    return passed


def _verdict(result):
    return "FAILED" if result["failures"] else "ok"


def _again(case):
    return (
        f"--workload {case.workload} --pool {case.pool} --seed {case.seed} "
        f"--threads {case.threads} --duration {case.duration}"
    )


def _print_failure(engine, result, again):
    if failures := list(dict.fromkeys(result["failures"])):
        shown = failures if len(failures) <= 5 else [*failures[:4], "...", failures[-1]]
        print(f"\nFAILED on {PYTHON}:", *shown, sep="\n  ")
        print(f"Rerun with: nox -s stress -- --engine {engine} {again}\n", flush=True)


def _closing_table(cases, results):
    """Print checkouts and verdicts, and say whether all passed."""
    print(f"\n{f'Checkouts on {PYTHON}':22}", *(f"{engine:>12} {'':6}" for engine in results))
    for case in cases:
        cells = [
            f"{each[case]['tally'].get('checkouts', 0):12,} {_verdict(each[case]):6}"
            for each in results.values()
        ]
        print(f"{case.workload:12} {case.pool:9}", *cells)
    failed = [
        f"nox -s stress -- --engine {engine} {_again(case)}"
        for engine, each in results.items()
        for case, result in each.items()
        if result["failures"]
    ]
    total = len(cases) * len(results)
    print(f"\n{total - len(failed)} of {total} passed, seed {cases[0].seed}", *failed, sep="\n")
    return not failed
