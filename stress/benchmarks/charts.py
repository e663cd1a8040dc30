"""Draw SVG charts of benchmark results, or print their table as Markdown."""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from . import report

OURS, PEERS, INK = "#0b6bcb", "#a3abb5", "#1f2328"
STYLE = {
    "svg.fonttype": "none",  # Text stays text,
    "svg.hashsalt": "shardpool",  # and the same results give the same file.
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "ytick.labelcolor": INK,
    "ytick.left": False,
    "axes.edgecolor": PEERS,
    "figure.facecolor": "white",  # Opaque, so that a dark page cannot swallow the text.
}


class Measure(NamedTuple):
    """A bar's length, from one of a side's figures."""

    caption: str
    key: str
    length: Callable[[float], float]
    label: Callable[[float], str]


def _short(rate):
    unit, size = ("M", 1e6) if rate >= 1e6 else ("k", 1e3) if rate >= 1e3 else ("", 1)
    return report.number(rate / size) + unit


RATE = Measure("a second (longer is better)", "ns", lambda ns: 1e9 / ns, _short)
TIME = Measure("time for each (shorter is better)", "ns", float, report.duration)
WAIT = Measure("p99.9 wait (shorter is better)", "p99.9", float, report.duration)
LATENCY = Measure("p99 latency (shorter is better)", "p99", float, report.duration)


class Panel(NamedTuple):
    row: str
    title: str
    measure: Measure
    threads: int | None = None  # None: the most that the row was run with


def _rate(of):
    return RATE._replace(caption=f"{of} {RATE.caption}")


def _web(row, name):
    title = f"{name}, {{threads}} clients"
    return [Panel(row, title, _rate("requests")), Panel(row, title, LATENCY)]


CHARTS = {
    "django-waiting": _web("django-waiting", "Django, a view that waits")[:1],
    "lazy-begin": [
        Panel("session-waiting", "Sessions that wait, {threads} threads", _rate("sessions")),
        Panel("session", "A Session with one read", _rate("sessions")),
        Panel("one-read", "A block with one read", _rate("blocks")),
    ],
    "requests": [*_web("flask", "Flask"), *_web("django", "Django")],
    "crowd": [
        Panel("crowd", "{threads} threads, 8 to a connection", _rate("queries")),
        Panel("crowd", "{threads} threads, 8 to a connection", WAIT),
    ],
    "checkout": [Panel("hit", "A checkout and its return", TIME)],
    "threadpool": [
        Panel("submit", "Tiny functions", _rate("jobs")),
        Panel("skew", "A map with the work at the front", _rate("items")),
    ],
}


def _sides(panel, run):
    sides = run["rows"][panel.row]["sides"]
    threads = panel.threads or max(side["threads"] for side in sides)
    return [side for side in sides if side["threads"] == threads]


def _draw_panel(axes, panel, run, order):
    """Bars from zero, on a linear scale. A whisker spans the quartiles."""
    measure, sides = panel.measure, {side["name"]: side for side in _sides(panel, run)}
    for place, name in enumerate(order):
        if name not in sides:
            continue
        figure = sides[name][measure.key]
        low, median, high = sorted(map(measure.length, figure.values()))
        ours = re.split("[,(]", name)[0] in ("shardpool", "ShardPool", "ThreadPool")
        axes.barh(place, median, height=0.7, color=OURS if ours else PEERS)
        axes.plot([low, high], [place, place], color=INK, linewidth=0.8)
        axes.annotate(
            measure.label(median),
            (high, place),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            weight="bold" if ours else "normal",
        )
    title = panel.title.format(threads=next(iter(sides.values()))["threads"])
    axes.set_title(f"{title}, Python {run['python']}\n{measure.caption}", loc="left", size=9.5)
    axes.set_yticks(range(len(order)), order)
    axes.set(xticks=[], ylim=(len(order) - 0.5, -0.5))
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(panels, runs):
    """A line for each panel, and a column for each run. Panels of one measure share a scale."""
    orders = [
        [side["name"] for side in sorted(_sides(panel, runs[-1]), key=lambda s: s["ns"]["median"])]
        for panel in panels
    ]
    heights = [0.24 * len(order) for order in orders]
    size = 2.2 + 3.2 * len(runs), sum(heights) + 0.6 * len(panels) + 0.3
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(
        len(panels), len(runs), sharey="row", squeeze=False, height_ratios=heights
    )
    scales = {}
    for line, panel, order in zip(grid, panels, orders, strict=True):
        for axes, run in zip(line, runs, strict=True):
            _draw_panel(axes, panel, run, order)
            scales.setdefault((panel.row, panel.measure), []).append(axes)
    for group in scales.values():
        longest = max(axes.dataLim.xmax for axes in group)
        for axes in group:
            axes.set_xlim(0, 1.25 * longest)
    machines = "; ".join(dict.fromkeys(run["machine"] for run in runs))
    figure.supxlabel(f"Medians and quartiles. {machines}", size=7.5, color="#59636e")
    return figure


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}.charts", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULT.json")
    parser.add_argument("--out", type=Path, metavar="DIRECTORY", help="draw the charts there")
    parser.add_argument("--format", choices=("svg", "png"), default="svg")
    parser.add_argument("--table", action="store_true", help="print the Markdown table")
    arguments = parser.parse_args()
    if not (arguments.out or arguments.table):
        parser.error("give --out, --table or both")
    runs = [json.loads(path.read_text()) for path in arguments.results]
    if arguments.table:
        print(report.markdown(runs))
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        matplotlib.rcParams.update(STYLE)
        for name, panels in CHARTS.items():
            if whole := [run for run in runs if all(p.row in run["rows"] for p in panels)]:
                path = arguments.out / f"{name}.{arguments.format}"
                draw(panels, whole).savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
