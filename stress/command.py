"""Runs each engine in a process of its own, and reports."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import arguments, watchdog
from .cases import Case
from .workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}t"


def main(argv=None):
    options = arguments.parse(argv, WORKLOADS)
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "stress needs a free-threaded Python, such as 3.13t: `nox -s stress` finds one"
    print(f"Python {PYTHON}, seed {options.seed}", flush=True)
    if options.workload == [arguments.SCALING]:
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
    command = [sys.executable, "-m", "stress.worker", engine, mode, json.dumps(plan)]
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
