"""Turns results into text: for the terminal, and as Markdown for the docs."""

import os
import platform
import re
import shlex
import sys
from importlib.metadata import distributions
from pathlib import Path

PACKAGES = {
    "asyncpg", "atomics", "dbutils", "django", "fastapi", "flask", "gunicorn", "psycopg",
    "psycopg-c", "psycopg-pool", "redis", "sqlalchemy", "uvicorn",
}  # fmt: skip
SAMPLES_NEEDED = {"p50": 2, "p99": 100, "p99.9": 1000, "max": 1}  # in a round, to be shown
VERDICTS = {True: "met", False: "MISSED", None: ""}


def circumstances():
    """What a reader needs to repeat the run."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    return {
        "python": "{}.{}t".format(*sys.version_info),
        "version": platform.python_version(),
        "machine": f"{os.process_cpu_count()} cores of {model[1] if model else platform.machine()}",
        "load": os.getloadavg()[0],
        "command": shlex.join(["python", "-m", __package__, *sys.argv[1:]]),
        "packages": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }


def number(value):
    """Three significant digits at least, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(ns):
    unit, size = ("ms", 1e6) if ns >= 1e6 else ("µs", 1e3) if ns >= 1e3 else ("ns", 1)
    return f"{number(ns / size)} {unit}"


def _with_unit(text, check):
    return text + check["unit"] if check["unit"] in ("x", "") else f"{text} {check['unit']}"


def _measured(check):
    median, low, high = (number(check[key]) for key in ("median", "low", "high"))
    return _with_unit(median, check) + (f" ({low} to {high})" if low != high else "")


def _target(check):
    return _with_unit(check["target"], check) if check["target"] else ""


def _columns(lines):
    """Align the first column to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in lines
    ]


def heading(run):
    packages = ", ".join(f"{name} {version}" for name, version in run["packages"].items())
    return (
        f"Python {run['version']}t on {run['machine']}, load {run['load']:.1f}\n{packages}\n"
        f"Medians and quartiles over the rounds ({run['plan']['rounds']}). "
        "'each' is wall time over the operations of all threads."
    )


def row(name, result):
    lines = ["", f"{name}: {result['title']}"]
    if result["sides"]:
        table = [("", "threads", "a second", "each", "quartiles", *SAMPLES_NEEDED)]
        for side in result["sides"]:
            low, median, high = (side["ns"][key] for key in ("low", "median", "high"))
            cells = [side["name"], str(side["threads"]), number(1e9 / median), duration(median)]
            cells.append(f"{low / median - 1:+.0%} {high / median - 1:+.0%}")
            for key, needed in SAMPLES_NEEDED.items():
                enough = side["samples"]["median"] >= needed
                cells.append(duration(side[key]["median"]) if enough else "")
            table.append(cells)
        lines += _columns(table)
    table = [
        (
            f"> {check['what']}" + (f" ({check['against']})" if check["against"] else ""),
            _measured(check),
            _target(check),
            VERDICTS[check["met"]],
        )
        for check in result["checks"]
    ]
    return "\n".join(lines + _columns(table))


def verdict(run):
    if run["plan"]["pace"] < 1:
        return "\nEvery row ran. The turns of a quick run are too short to judge by."
    judged = [
        (name, check)
        for name, result in run["rows"].items()
        for check in result["checks"]
        if check["target"]
    ]
    missed = [f"  missed {name}: {check['what']}" for name, check in judged if not check["met"]]
    return "\n".join(["", f"{len(judged) - len(missed)} of {len(judged)} targets met", *missed])


def _markdown_cell(check):
    if check is None:
        return ""
    return _measured(check) + (f", against {check['against']}" if check["against"] else "")


def markdown(runs):
    """One line for each figure, with a column for each run; then how each run was made."""
    figures = {}
    for column, run in reversed(list(enumerate(runs))):  # the last run has the most rows
        for result in run["rows"].values():
            for check in result["checks"]:
                checks = figures.setdefault((result["title"], check["what"]), [None] * len(runs))
                checks[column] = check
    table = [["work", "figure", *(run["python"] for run in runs)]]
    table.append(["---"] * len(table[0]))
    previous = None
    for (title, what), checks in figures.items():
        table.append(["" if title == previous else title, what, *map(_markdown_cell, checks)])
        previous = title
    notes = [
        f"- Python {run['version']}t on {run['machine']}, {run['plan']['rounds']} rounds: "
        f"`{run['command']}`"
        for run in runs
    ]
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), "", *notes])
