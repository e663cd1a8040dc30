"""The command line of `python -m stress`."""

import argparse
import math
import random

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
        description="Stress the pools, and judge them by the backend's own books.",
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
