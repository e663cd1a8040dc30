"""A program written against a released version keeps working."""

from pathlib import Path

import pytest

from tests.api.surface import breaks, parse, surface


def test_no_released_name_or_parameter_is_lost():
    released = parse(Path(__file__).with_name("released.txt").read_text())
    assert "shardpool.integrations.django.base.DatabaseWrapper" in released
    assert list(breaks(released, surface())) == []


@pytest.mark.parametrize(
    ("present", "found"),
    [
        ("f a b=1 c=2 * k=3 j=4 **", []),
        ("g a b=1 * k=3 **", ["f is gone"]),
        ("f a * k=3 **", ["f has lost b"]),
        ("f a b=1 * k=3", ["f has lost **"]),
        ("f a * b=1 k=3 **", ["f has moved b"]),
        ("f a b=2 * k=3 **", ["f has another default for b"]),
        ("f a b=1 * k=3 j **", ["f now requires j"]),
    ],
)
def test_each_kind_of_break_is_found(present, found):
    assert list(breaks(parse("f a b=1 * k=3 **"), parse(present))) == found
