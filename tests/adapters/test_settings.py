"""The one table of options, as adapters read it."""

import dataclasses
import inspect
import math

import pytest

from shardpool import Budget, Config, Pool
from shardpool._config import OPTIONS
from shardpool.adapters import from_text, pool_keywords


def test_the_table_has_every_option_of_a_pool():
    fields = [field.name for field in dataclasses.fields(Config)]
    assert list(OPTIONS) == fields == list(inspect.signature(Pool).parameters)[1:]


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        (
            {"timeout": "'1.5'", "max_idle": math.inf},
            {"acquire_timeout": 1.5, "idle_timeout": None},
        ),
        ({"max_waiting": "0"}, {"max_waiters": None}),
        ({"max_waiters": 0, "max_waiting": 3}, {"max_waiters": 0}),
        ({"min_size": 9, "max_size": 5}, {"min_total": 5, "max_total": 5}),
    ],
)
def test_settings_become_a_pools_keywords(settings, keywords):
    assert pool_keywords(settings) == keywords | {"max_size": None}


def test_no_more_are_kept_open_than_the_budget_allows():
    assert pool_keywords({"min_size": 9, "budget": Budget(2)})["min_total"] == 2


def test_an_error_has_the_name_that_was_given():
    with pytest.raises(ValueError, match=r"^num_workers must be at least 1"):
        pool_keywords({"num_workers": 0})


def test_only_a_switch_is_read_as_true_or_false():
    read = [from_text("clean_session", text) for text in (" TRUE", "0", "None")]
    assert read == [True, False, None]
    for option, text in ("lazy_begin", "2"), ("max_total", "true"):
        with pytest.raises(ValueError, match=option):
            from_text(option, text)
