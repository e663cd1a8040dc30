"""The rules for MySQL's statements, against what MySQL and MariaDB really do."""

import random
import re
from contextlib import closing

import pymysql
import pytest
from pymysql.constants import CLIENT

from shardpool.adapters.sql import (
    CHANGES_SESSION,
    COMMITS,
    LOCKS,
    RECALLS,
    ROLLS_BACK,
    UNKNOWN,
    WRITES,
)
from shardpool.adapters.sql.mysql import MySQL
from shardpool.managers.pymysql import PyMySQL
from tests.support.mysql import run

pytestmark = pytest.mark.servers

SCHEMA = (
    "create table plain (n int, note text)",
    "create table stamped (n int)",
    "create table audited (n int)",
    "create table chained (n int)",
    "create function twice(n int) returns int no sql "
    "begin declare m int; set m = 2 * n; return m; end",
    "create function tenant() returns int no sql return @a := 1",
    "create function zone() returns int no sql "
    "begin declare m int; set m = 1, time_zone = '+01:00'; return m; end",
    "create function quoted() returns int no sql "
    "return length('it''s \\\\') + get_lock('l', 0) + length('')",
    "create function logged() returns int no sql "
    "begin insert into plain (n) values (1); return 1; end",
    "create procedure p() set @a = 1",
    "create view doubled as select twice(2) n",
    "create view `2 tenants` as select tenant() n",
    "create view nested as select n from `2 tenants`",
    "create view through as select n from audited",
    "create trigger s before insert on stamped for each row set new.n = twice(new.n)",
    "create trigger a before insert on audited for each row do get_lock('l', 0)",
    "create trigger c after insert on chained for each row insert into audited values (1)",
)

# A ~ is a gap that may be empty, a ^ is one that may not, and {} is an expression.
ORDINARY = (
    "select^{}",
    "select^{}~,~{}^from^plain^for^update",
    "(~select^{}~)^union^(~select^n^from^audited~)",
    "with^x~(~a~)^as~(~select^{}~)~,~y~(~b~)^as~(~select^1~)~select^*^from^x~,~y",
    "insert^into^plain~(~note~)~values~(~{}~)",
    "insert^stamped^values~(~1~)",
    "update^plain^set^note~=~{}^where^n^in~(~1~,~2~)",
    "select^n^from^doubled",
    "do^{}",
)
DOUBTFUL = (
    "select^1^into~@a", "select^1e1into~@a", "set^@a~=~{}", "set^sql_mode~=~''", "use^mysql",
    "call^p", "lock^tables^plain^read", "create^temporary^table^temp~(~n^int~)", "xa^start^'x'",
    "prepare^q^from^'do 1'", "handler^plain^open", "select^n^from~`2 tenants`", "table^nested",
    'select^n^from~"2 tenants"', "select^1.0from^nested", "insert^into^chained^values~(~1~)",
    "insert^into^through^values~(~1~)", "/*!~set^@a~=~1~*/", "/*M!~use^mysql~*/",
    "begin^not^atomic^set^@a~=~1;^end", "show^tables^where^{}", "execute^immediate^'set @a = 1'",
)  # fmt: skip
VALUES = (
    "1", "1--1", "abs~(~-1~)", "twice~(~2~)", "@b", "@@port", "'@a := 1'", "'it''s #'", '"-- x"',
    "'/*'", "'*/'", r"'\\'", "'é`'", "(~select^1^`@a:='`~)",
)  # fmt: skip
TRICKS = (
    "@a~:=~1", "@`a`:=1", "@'a':=1", "1--@a:=1", "tenant~(~)", "`zone`~(~)", "quoted~(~)",
    "get_lock~(~'l'~,~0~)", "`get_lock`('l',0)", "1/*!+(@a:=1)*/", "1/*M!100000+tenant()*/",
    r"'\'+(@a:=1)+'\'", r"'\''+(@a:=1)+'\''", r'"\""+(@a:=1)+"\""',
    "logged()", r'(select 1 "\")+(@a:=1)+(select 1 "\")',
    r"(select 1 `\`)+(@a:=1)", "1/*/*/+(@a:=1)", "1/* /* */+(@a:=1)", "1#\r'\n+(@a:=1)",
)  # fmt: skip
GAPS = (
    " ",
    " ",
    "\n",
    "\t\r\f",
    "/**/",
    "/* ' ; */",
    '/* " ` */',
    " -- it's\n",
    "#`;\n",
    " --\t/*\n",
)

# Each fails, or gives something else, once the session has changed in one way.
VIEWS = (
    "select @a, @@time_zone, @@sql_mode, database(), is_used_lock('l'), count(*) from items",
    "select n from temp",
    "execute q",
    "handler plain read first limit 0",
    "commit",
)


def expand(rng, template):
    def fill(found):
        if found[0] == "{}":
            return expand(rng, rng.choice(TRICKS if rng.random() < 0.2 else VALUES))
        return rng.choice(GAPS) if found[0] == "^" or rng.random() < 0.3 else ""

    return re.sub(r"[~^]|{}", fill, template)


def text(rng):
    kinds = [DOUBTFUL if rng.random() < 0.3 else ORDINARY for _ in range(rng.choice([1, 1, 1, 2]))]
    return expand(rng, ";".join("~" + rng.choice(kind) for kind in kinds))


def outcome(conn, statement):
    try:
        with conn.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()
    except pymysql.Error as error:
        return error.args[0]


@pytest.fixture
def catalog(mysql_db):
    with closing(PyMySQL(mysql_db.url()).connect()) as conn:
        run(conn, *SCHEMA)
        conn.load_catalog()
        return conn.catalog


def test_nothing_judged_harmless_changes_the_session_or_the_data(mysql_db, catalog):
    """The connection is a plain one, so the server's own reports of changes play no part."""
    rng, harmless, caught = random.Random(20), 0, 0
    login = mysql_db.login() | {"client_flag": CLIENT.MULTI_STATEMENTS}
    for mode in "", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES":
        conn = None
        for _ in range(250):
            if conn is None:
                conn = pymysql.connect(**login, sql_mode=mode)
                before = [outcome(conn, each) for each in VIEWS]
            statement = text(rng)
            effects = catalog.effects_of(statement, backslash_escapes="BACK" not in mode)
            rows = outcome(conn, "select count(*) from plain")
            ran = not isinstance(outcome(conn, statement), int)
            assert effects & (WRITES | CHANGES_SESSION) or rows == outcome(
                conn, "select count(*) from plain"
            ), statement
            if [outcome(conn, each) for each in VIEWS] == before:
                harmless += ran and not effects & CHANGES_SESSION
                continue
            assert effects & CHANGES_SESSION, (mode, statement)
            caught += 1
            outcome(conn, "do release_lock('l')")  # The server would do so only after a while.
            conn = conn.close()
        if conn is not None:
            conn.close()
    assert harmless > 200
    assert caught > 150


def test_ordinary_statements_are_judged_harmless(catalog):
    rng = random.Random(21)
    for template in ORDINARY:
        for value in VALUES:
            statement = expand(rng, template.replace("{}", value))
            assert not catalog.effects_of(statement) & CHANGES_SESSION, statement


@pytest.mark.parametrize(
    ("statement", "effects"),
    [
        ("SELECT `t`.`row_count`, replace(a, 'x', 'y') FROM `t` WHERE (`t`.`id` IN (1, 2))", 0),
        ("select * from t lock in share mode", LOCKS),
        ("with x as (select 1) delete t from t, x", WRITES),
        ("insert into `d`.`t` (a) values (1) as new (b) on duplicate key update a = b", WRITES),
        ("select last_insert_id /**/ ()", RECALLS),
        ("SELECT @@session.identity", RECALLS),
        ("show count(*) warnings", RECALLS),
        ("start transaction read only", COMMITS | LOCKS),
        ("ROLLBACK TO SAVEPOINT `s1`", ROLLS_BACK),
        ("commit release", UNKNOWN | RECALLS),
        ("select next value for s", UNKNOWN),
        ("select d.abs(1)", UNKNOWN),
    ],
)
def test_the_effects_of(statement, effects):
    assert MySQL().effects_of(statement) == effects


@pytest.mark.parametrize(
    "piece", ["'", "\\'", "/*", "/*!", "`", '"\\', "-", "1", "a.", "f(a,", "("]
)
def test_a_long_text_takes_linear_time(piece):
    """In quadratic time, none of these would end."""
    assert MySQL().effects_of("set @a = 1; select " + piece * 100_000 + "(") & CHANGES_SESSION
