"""The `shardpool` command."""

import json
import re
import sys
import time
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from .._errors import PoolError
from .sizing import sizing
from .status import status

WATCH_PERIOD = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"

_SIZE_OPTIONS = {
    "threads": "threads (for an AsyncPool, loops) that use the pool in each process",
    "processes": "processes on all hosts together (default: 1)",
    "max_size": "the pool's limit for each thread",
    "max_total": "the pool's cap for each process",
    "min_idle": "idle connections that each thread keeps (default: 0)",
    "reservoir": "the reservoir's capacity (default: 0)",
    "limit": "connections that the backend allows, such as PostgreSQL's max_connections",
    "reserved": "how many of those to leave for others (default: 0)",
    "overlap": "extra processes that run during a deploy (default: as many again)",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="shardpool")
    commands = parser.add_subparsers(title="commands", required=True)
    size = commands.add_parser(
        "size",
        help="work out connection counts",
        description="Give --max-size or --max-total to see how many connections the backend may "
        "get, or give --limit to find the settings that fit it.",
    )
    for name, text in _SIZE_OPTIONS.items():
        size.add_argument(
            *dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]),
            type=_whole_number,
            metavar="N",
            required=name == "threads",
            default=SUPPRESS,
            help=text,
        )
    budget = commands.add_parser(
        "status",
        help="show who holds a budget's places, and who waits",
        description="Read the file of a Budget. Run it as the user whose processes share that.",
    )
    budget.add_argument("path", metavar="PATH", help="the path that the Budget was given")
    budget.add_argument("--holders", action="store_true", help="list each lease and its holder")
    budget.add_argument("--watch", action="store_true", help="repeat every second, until Ctrl-C")
    for command, work in (size, sizing), (budget, status):
        command.add_argument("--json", action="store_true", help="print the answer as JSON")
        command.set_defaults(command=command, work=work)

    options = vars(parser.parse_args(arguments))
    as_json, command, work = (options.pop(name) for name in ("json", "command", "work"))
    watch = options.pop("watch", False)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        while True:
            try:
                answer = work(**options)
            except (ValueError, PoolError) as error:
                command.exit(2, f"{command.prog}: error: {error}\n")
            if as_json:
                print(json.dumps(asdict(answer), indent=None if watch else 2), flush=True)
            else:
                clear = _CLEAR_SCREEN if watch and sys.stdout.isatty() else ""
                print(f"{clear}{answer}", flush=True)
            if not watch:
                return
            time.sleep(WATCH_PERIOD)


def _whole_number(text: str) -> int:
    """Read 1000, 1,000, 1 000, 1_000 or 1000.0. Refuse 1.000, which means two things."""
    number = text.strip()
    if re.fullmatch(r"\d{1,3}(\.\d{3})+", number):
        raise ArgumentTypeError(f"{text!r} is ambiguous: write it without the point")
    match = re.fullmatch(r"([+-]?(?:\d+|\d{1,3}(?:[,_'\s]\d{3})+))(?:\.0*)?", number)
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a whole number in digits, such as 8 or 1000")
    return int(re.sub(r"[,_'\s]", "", match[1]))
