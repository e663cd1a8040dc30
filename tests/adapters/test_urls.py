import pytest

from shardpool.adapters import clean_url, read_url


@pytest.mark.parametrize(
    "text",
    [
        "redis://h",
        "redis://:p%40ss@h:6379/0?client_name=a@b",
        "postgresql://u:p@[::1]:5432,h2:5433/db?options=-c%20a%3Db",
        "postgresql://%2Fvar%2Frun/db",
        "postgresql:///db?host=/tmp",
        "postgresql://h:5432/db@site",
        "unix:///run/redis@1/sock",
        "unix://u:p@/run/redis.sock",
        "host=h password='a b'",
        "",
    ],
)
def test_clean_text_is_left_alone(text):
    assert clean_url("url", text) == text


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ('\ufeff "REDIS://U:P@h"\r\n', "redis://U:P@h"),
        ("\u200bredis://h/2\u200b\n", "redis://h/2"),
        ("redis://u:a b@h", "redis://u:a%20b@h"),
        ("redis://me@corp:a@b@h/0", "redis://me%40corp:a%40b@h/0"),
        ("redis://u:a#b?c=[d]@h:1/0", "redis://u:a%23b%3Fc=%5Bd%5D@h:1/0"),
        ("redis://u:é@h", "redis://u:%C3%A9@h"),
        ("redis://h:1?password=a@b", "redis://h:1?password=a%40b"),
    ],
)
def test_a_slip_is_repaired(typed, clean):
    assert clean_url("url", typed) == clean


@pytest.mark.parametrize(
    "rest",
    [
        *("u:s3c/s3c@h", "u:12/s3c@h:1/0", "u:s3c@s3c/s3c@h/0", ":22/s3c@h", "u:s3c@h/s3c@h"),
        *("u:s3c", "u:12,s3c", "u:s3c@h:port", "u:s3c@[::1", "u:s3c@h\u2100", "/u:s3c@h"),
    ],
)
def test_a_password_that_could_pass_for_a_host_or_port_is_refused_unquoted(rest):
    with pytest.raises(ValueError, match=r"^url has no valid host") as caught:
        clean_url("url", f"redis://{rest}")
    assert "s3c" not in repr(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("rest", "parts"),
    [
        ("", {}),
        (
            "u:a%40b+c@[::1]:7/d/",
            {"user": "u", "password": "a@b+c", "host": "::1", "port": "7", "database": "d"},
        ),
        ("%2Frun%2FDB?a=b+c&password=b+c&", {"host": "/run/DB", "a": "b c", "password": "b+c"}),
        (":%ff@h", {"password": "\udcff", "host": "h"}),
    ],
)
def test_a_url_is_taken_apart(rest, parts):
    assert read_url("url", f"db://{rest}", "db") == parts
