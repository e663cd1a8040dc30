import json
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import product

import pytest

from shardpool import Pool, TooManyWaiters, sizing
from shardpool._ops.cli import main
from tests.support.workloads import manager, on, threads


def test_forwards():
    answer = sizing(threads=8, processes=4, max_size=3, min_idle=1, reservoir=5, overlap=1)
    assert (answer.worst_case, answer.during_deploy, answer.steady_idle) == (116, 145, 32)


def test_the_cap_bounds_both_figures():
    answer = sizing(threads=8, processes=4, max_size=3, max_total=5, min_idle=1)
    assert (answer.worst_case, answer.during_deploy, answer.steady_idle) == (20, 40, 20)
    assert "above max_total" in answer.notes[0]


def test_min_idle_is_clamped_as_the_pool_clamps_it():
    assert sizing(threads=2, max_size=3, min_idle=9).steady_idle == 6


def test_backwards_never_passes_the_limit_and_wastes_none_of_it():
    for count, processes, overlap, reservoir in product([1, 7, 64], [1, 3, 20], [0, 2], [0, 4]):
        answer = sizing(
            threads=count,
            processes=processes,
            overlap=overlap,
            reservoir=reservoir,
            limit=100,
            reserved=7,
        )
        peak, max_size = processes + overlap, answer.max_size or 0
        assert answer.during_deploy <= answer.max_total * peak <= 93 < (answer.max_total + 1) * peak
        assert not max_size or max_size * count + reservoir <= answer.max_total
        assert (max_size + 1) * count + reservoir > answer.max_total


@pytest.mark.parametrize("max_total", [None, 5])
def test_a_real_pool_reaches_the_worst_case_and_no_more(max_total):
    options = {"max_size": 2, "max_total": max_total}
    with Pool(manager(), max_waiters=0, **options) as pool, threads(3) as workers:
        with ExitStack() as leases:
            for thread in workers * 4:
                with suppress(TooManyWaiters):
                    leases.enter_context(on(thread, pool.acquire))
            assert pool.metrics().live == sizing(threads=3, **options).worst_case


@pytest.mark.parametrize("value", ["8", 8.0, True, None])
def test_the_function_wants_whole_numbers(value):
    with pytest.raises(TypeError, match="threads must be a whole number"):
        sizing(threads=value, max_size=1)


def test_the_module_runs_as_a_command():
    command = [sys.executable, "-m", "shardpool", "size", "--threads=8", "--max-size=2"]
    assert "16 = max_size 2 x 8 threads" in subprocess.check_output(command, text=True)


def test_where_max_size_cannot_fit_it_points_to_max_total(capsys):
    main(["size", "--threads=64", "--processes=4", "--limit=100", "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert (answer["max_size"], answer["max_total"], answer["during_deploy"]) == (None, 12, 96)
    assert "max_size would fall below 1" in answer["notes"][0]
    assert "max_total=12" in answer["notes"][0]


@pytest.mark.parametrize("option", ["--max-size", "--max_size"])
@pytest.mark.parametrize(
    "typed",
    [" 1000\r", "+1000", "01000", "1,000", "1 000", "1\u202f000", "1_000", "1'000", "1000.0"],
)
def test_numbers_as_people_type_them(option, typed, capsys):
    main(["size", "--threads", "1", option, typed, "--json"])
    assert json.loads(capsys.readouterr().out)["worst_case"] == 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: {size,status}"),
        ("size --limit 100", "required: --threads"),
        ("size --threads 8", "give either"),
        ("size --threads 8", "to have them worked out\n"),
        ("size --threads 8 --limit 100 --max-size 2", "give either"),
        ("size --threads 8 --limit 100 --max-size 2", "but not both"),
        ("size --threads 0 --limit 100", "threads must be at least 1, not 0"),
        ("size --threads 8 --limit -5", "limit must be at least 1, not -5"),
        ("size --threads 8 --limit 1.000", "--limit: '1.000' is ambiguous"),
        ("size --threads 2.5 --limit 100", "--threads: '2.5' is not a whole number"),
        ("size --threads 2,5 --limit 100", "'2,5' is not a whole number"),
        ("size --threads= --limit 100", "'' is not a whole number"),
        ("size --threads 8 --limit 1k", "'1k' is not a whole number"),
        ("size --threads 8 --limit 100 --reserved 10%", "'10%' is not a whole number"),
        ("size --threads 8 --limit 100 --reserved 100", "leaves nothing"),
        ("size --threads 8 --max-size 2 --reserved 5", "needs limit"),
        ("size --threads 8 --limit 10 --processes 6 --json", "not even one each"),
    ],
)
def test_nonsense_gets_a_message_and_a_failing_exit(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    output = capsys.readouterr()
    assert (stop.value.code, output.out) == (2, "")
    assert message in output.err
