"""No borrower of a MySQL or MariaDB connection inherits, loses or shares anything."""

import threading
from contextlib import closing, suppress

import pymysql
import pytest
from pymysql.constants import CLIENT
from pymysql.cursors import SSCursor

from shardpool import Pool, PoolError
from shardpool.managers.pymysql import PyMySQL
from tests.support.mysql import MySQLDatabase, ask, column, run, value
from tests.support.servers import MariaDB, wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers


@pytest.fixture
def make(db, stack):
    def make(**options):
        manager = PyMySQL(**db.login() | options, ping_after=None)
        return stack.enter_context(Pool(manager, max_total=1, acquire_timeout=10))

    return make


@pytest.fixture
def other(db, stack):
    """A session outside the pool."""
    return stack.enter_context(pymysql.connect(**db.login(), autocommit=True))


def borrow(pool, *statements):
    with pool.acquire() as conn:
        run(conn, *statements)


def is_running(db, statement):
    return db.admin(f"select id from information_schema.processlist where info = {statement!r}")


# Clean sessions


@pytest.mark.parametrize("clean_session", [None, True, False])
def test_only_a_borrower_who_may_have_changed_the_session_costs_a_cleaning(make, clean_session):
    cleanings = []
    pool = make(configure=cleanings.append, clean_session=clean_session)
    borrow(pool, "insert into items (n) values (1)", "select count(*) from items for update")
    assert len(cleanings) == 1 + bool(clean_session)
    borrow(pool, "select @tenant := 5")
    assert ask(pool, "select @tenant") == (5 if clean_session is False else None)
    assert pool.metrics().created == 1


def test_ordinary_statements_cost_no_round_trip(make):
    def questions(conn):
        with conn.cursor() as cursor:
            cursor.execute("show session status like 'Questions'")
            return int(cursor.fetchone()[1])

    pool = make(autocommit=True)
    with pool.acquire() as conn, conn.cursor() as cursor:
        before = questions(conn)
        cursor.execute("insert into items values (length(%s))", ['it\'s f(@a := "1") \\'])
    borrow(pool, "select n from items")
    with pool.acquire() as conn:
        assert questions(conn) == before + 3


def test_what_no_statement_names_is_cleaned_too(db, make, other, stack):
    run(
        other,
        "create function f() returns int no sql return @tenant := 1",
        "create view v as select f()",
        "create trigger t before insert on items for each row set @tenant = 2",
    )
    pool = make(**stack.enter_context(db.account(privileges="select, insert, execute")))
    for statement in "select f()", "select * from v", "insert into items values (1)":
        borrow(pool, statement)
        assert ask(pool, "select @tenant") is None, statement


def test_a_trigger_is_noticed_as_soon_as_it_is_made(make, other):
    pool = make()
    borrow(pool)
    run(other, "create trigger t before insert on items for each row set time_zone = '+01:00'")
    borrow(pool, "insert into items values (1)")
    assert ask(pool, "select @@time_zone") == "SYSTEM"
    borrow(pool, "create trigger u before delete on items for each row do get_lock('mine', 0)")
    borrow(pool, "delete from items")
    assert value(other, "select is_free_lock('mine')") == 1


def test_a_role_and_a_database_are_undone_without_a_dial(db, make, stack):
    for role in "auditor", "clerk":
        db.admin(f"create role {role}")
        stack.callback(db.admin, f"drop role {role}")
        db.admin(f"grant {role} to {db.server.user}")
    state = "select concat_ws(' ', connection_id(), database(), current_role())"
    for pool in make(database=None), make(init_command="set role clerk"):
        before = ask(pool, state)
        borrow(pool, "set role auditor", "use mysql")
        assert ask(pool, state) == before


def test_locks_handlers_and_xa_end_with_their_borrower(db, make):
    pool = make()
    borrow(pool, "handler items open", "prepare p from 'do 1'", "lock tables items read")
    lease = pool.acquire()
    run(lease.conn, "xa start 'x'", "insert into items values (1)")
    lease.release()
    borrow(pool, "set transaction read only")
    borrow(pool, "insert into items values (2)")
    for statement in "execute p", "handler items close":
        with pytest.raises(pymysql.Error, match="Unknown"):
            borrow(pool, statement)
    assert (db.items(), pool.metrics().created) == ([2], 1)


def test_rows_in_a_temporary_table_of_configures_do_not_stay(make):
    pool = make(configure=lambda conn: run(conn, "create temporary table scratch (n int)"))
    borrow(pool, "insert into scratch values (1)")
    assert ask(pool, "select count(*) from scratch") == 0


def test_init_connect_holds_for_every_borrower_whom_the_server_gives_it(db, make, stack):
    script = "\"set time_zone = '+09:00'; set names latin1; set @shard = 7\""
    stack.enter_context(db.server_setting("init_connect", script))
    state = "select concat_ws(' ', @@time_zone, 0 + @shard, @@character_set_client)"
    user = make(**stack.enter_context(db.account()))
    for pool, expected in (user, "+09:00 7 utf8mb4"), (make(), "SYSTEM utf8mb4"):
        assert ask(pool, state) == expected
        borrow(pool, "set time_zone = '+01:00', @shard = 1")
        assert (ask(pool, state), pool.metrics().created) == (expected, 1)
    with pytest.raises(pymysql.ProgrammingError):
        borrow(user, "do 1; do 2")


@pytest.mark.parametrize("autocommit", [False, True, None])
def test_a_server_whose_default_is_no_autocommit(db, make, other, stack, autocommit):
    db.admin("set global autocommit = 0")
    stack.callback(db.admin, "set global autocommit = 1")
    pool = make(autocommit=autocommit)
    for number in 1, 2:  # before and after a cleaning
        borrow(pool, f"insert into items values ({number})")
        borrow(pool, "select n from items for update")
        assert len(column(other, "select n from items for update nowait")) == number
        assert ask(pool, "select @a := @@autocommit") == bool(autocommit)


def test_a_double_byte_character_does_not_hide_a_statement(make, other):
    run(other, "create view v as select '中' a")  # whose definition then arrives in GBK
    pool = make(init_command="set names gbk")
    with pool.acquire() as conn:
        conn.query(b"select hex('\xbf\\') a, @tenant := 1 -- '")
    assert ask(pool, "select @tenant") is None


def test_what_a_statement_leaves_for_the_next_is_only_ever_the_borrowers_own(make, other):
    run(other, "create table made (id int primary key auto_increment) auto_increment = 41")
    pool = make(autocommit=True)

    def after_another(*statements):
        borrow(pool, "insert into made values (), (), ()", "select * from made")
        borrow(
            pool,
            "update made set id = id + 100 where id > 50",
            "do cast('secret' as signed)",
        )
        with pool.acquire() as conn:
            return [column(conn, each) for each in statements][-1]

    assert after_another("insert into made values ()", "select last_insert_id()") == [44]
    for first in "select last_insert_id()", "insert into made values (7)", "select 1":
        assert after_another(first, "select last_insert_id()") == [0]
    assert after_another("select @@identity") == [0]
    assert after_another("select found_rows()") == [1]
    assert after_another("insert into items values (1)", "select found_rows()") == [1]
    assert after_another("select 1 union select 2", "select found_rows()") == [2]
    assert after_another("show warnings") == after_another("select 1", "show warnings") == []
    assert after_another("do cast('mine' as signed)", "show warnings") == ["Warning"]
    read = "get diagnostics condition 1 @text = message_text"
    assert "mine" in after_another("do cast('mine' as signed)", read, "select @text")[0]
    if "MariaDB" in other.server_version:
        for given, made in ("8", False), ("", True):
            insert = f"insert into made values ({given}) returning id"
            assert after_another(insert, "select last_insert_id() > 0") == [made]
    both = "select row_count() + last_insert_id() - max(id) from made"
    assert after_another("insert into made values ()", both) == [1]
    with pytest.raises(pymysql.ProgrammingError, match="statement of its own"):
        after_another("delete from items", both)
    borrow(pool, "insert into items values (1), (2)")
    assert ask(pool, "select row_count()") == 0


# No silent loss


@pytest.mark.parametrize("autocommit", [False, True])
def test_nothing_is_committed_alone_after_a_deadlock(db, make, other, autocommit):
    run(other, "insert into items values (1), (2)", "begin")
    run(other, "insert into items values (3), (4), (5)", "delete from items where n = 1")
    with pytest.raises(PoolError, match="Deadlock"), make(autocommit=autocommit).acquire() as conn:
        run(conn, "begin", "delete from items where n = 2")

        def cross(index):
            with suppress(pymysql.OperationalError):
                run([conn, other][index], f"delete from items where n = {index + 1}")

        on_threads(2, cross)
        other.rollback()
        for later in lambda: run(conn, "insert into items values (9)"), conn.commit, conn.begin:
            with pytest.raises(pymysql.OperationalError, match="Deadlock"):
                later()
    assert db.items() == [1, 2]


def test_any_error_that_undoes_the_transaction_is_a_loss_until_a_rollback():
    server = MariaDB(innodb_rollback_on_timeout="on", loose_innodb_snapshot_isolation="on")
    with server, MySQLDatabase(server, "app") as db, Pool(PyMySQL(db.url())) as pool:
        with pymysql.connect(**db.login(), autocommit=True) as other:
            run(other, "create table hits (n int)", "insert into hits values (0)")

            def lose(conn, *rival):
                run(conn, "set innodb_lock_wait_timeout = 0")
                run(conn, "insert into items values (1)", "select n from hits")
                run(other, *rival, "update hits set n = n + 1")
                with suppress(pymysql.OperationalError):
                    run(conn, "update hits set n = n + 1")
                other.rollback()

            for rival, code in ([], "1020"), (["begin"], "1205"):
                with pytest.raises(PoolError, match=code), pool.acquire() as conn:
                    lose(conn, *rival)
            with pool.acquire() as conn:
                lose(conn)
                run(conn, "rollback", "insert into items values (2)")
        assert db.items() == [2]


def test_a_block_that_lost_nothing_ends_quietly(db, make):
    pool = make()
    failures = "insert into items values (1)", "select '\ud83d'", "create table items (n int)"
    with pool.acquire() as conn:
        for number, failure in enumerate(failures, 1):
            run(conn, f"insert into items values ({number})")
            with pytest.raises((pymysql.Error, UnicodeError)):
                run(conn, failure)
        run(conn, "insert into items values (4)")
    with pool.acquire() as conn, pytest.raises(pymysql.OperationalError):
        run(conn, "select n from items")
        db.kill_sessions()
        run(conn, "select 1")
    assert db.items() == [1, 2, 3, 4]


def test_the_begin_hook_overrides_autocommit_for_one_lease(db):
    manager = PyMySQL(db.url(), autocommit=True)
    with Pool(manager, max_total=1) as pool:
        for n, begins, fails in (1, True, True), (2, True, False), (3, False, True):
            with suppress(KeyError), pool.acquire() as conn:
                if begins:
                    manager.begin(conn)
                run(conn, f"insert into items values ({n})")
                if fails:
                    raise KeyError
        assert (db.items(), pool.metrics().created) == ([2, 3], 1)


def test_closing_with_writes_unsaved_is_a_loss(make):
    with pytest.raises(PoolError, match="closed before a commit"), make().acquire() as conn:
        run(conn, "insert into items values (1)")
        conn.close()


def test_an_unread_error_in_a_script_fails_the_block(db, make):
    pool = make(client_flag=CLIENT.MULTI_STATEMENTS)
    with pytest.raises(pymysql.IntegrityError), pool.acquire() as conn:
        conn.cursor().execute("insert into items values (1); insert into items values (1)")
    with pool.acquire() as conn:
        conn.cursor().execute("select 1; insert into items values (2)")
    assert db.items() == [2]


# Nothing works after the return


def test_what_was_kept_from_a_lease_cannot_touch_the_next(db, make):
    pool = make()
    with pool.acquire() as stale:
        cursor, streaming = stale.cursor(), stale.cursor(SSCursor)
        cursor.execute("select connection_id()")
    with pool.acquire() as conn:
        run(conn, "insert into items values (1)")
        for use in (
            *(stale.cursor, stale.commit, stale.rollback, stale.ping, stale.connect),
            lambda: stale.autocommit(True),
            lambda: streaming.execute("delete from items"),
        ):
            with pytest.raises(pymysql.InterfaceError, match="gone back"):
                use()
        assert cursor.fetchone() == (value(conn),)
        for each in cursor, streaming, stale:
            each.close()
    assert db.items() == [1]


def test_a_thread_that_outlives_the_lease_is_interrupted_and_its_session_closed(db, make, other):
    pool, blocked, errors = make(), "delete from items where n = 2", []
    run(other, "begin", "insert into items values (2)")

    def work():
        with pytest.raises(pymysql.OperationalError) as raised:
            run(conn, blocked)
        errors.append(raised.value.args[1])

    with pytest.raises(PoolError, match="another thread"), pool.acquire() as conn:
        session = value(conn)
        run(conn, "insert into items values (1)")
        (thread := threading.Thread(target=work)).start()
        wait_until(lambda: is_running(db, blocked), "the statement")
    assert ask(pool) != session
    thread.join()
    wait_until(lambda: session not in db.sessions(), "the session to end")
    assert (errors, db.items()) == (["Query execution was interrupted"], [])


# Cancelling, and tracers


def test_cancel_stops_the_running_statement_and_no_other(db, other, stack):
    manager, blocked = PyMySQL(db.url()), "delete from items"
    run(other, "insert into items values (1)", "begin", "select n from items for update")
    conn = stack.enter_context(closing(manager.connect()))

    def cancel():
        wait_until(lambda: is_running(db, blocked), "the statement")
        manager.cancel(conn)

    def work(_):
        with pytest.raises(pymysql.OperationalError, match="interrupted"):
            run(conn, blocked)

    on_threads(1, work, cancel)
    manager.cancel(conn)
    stack.enter_context(closing(fresh := manager.renew(conn)))
    assert value(fresh, "select sleep(0.01)") == 0


def test_cancel_spares_a_session_of_the_same_number_on_another_server(mariadb, mysql8):
    urls = iter([mysql8.url(), mariadb.url()])
    manager, kills = PyMySQL(lambda: next(urls)), "show global status like 'Com_kill'"
    with closing(manager.connect()) as conn, closing(PyMySQL(mariadb.url()).connect()) as watcher:
        before = watcher.ask(kills)
        conn.query("select 1", unbuffered=True)
        manager.cancel(conn)
        assert (watcher.ask(kills), next(urls, None)) == (before, None)


def test_a_tracer_that_wraps_connect_sees_each_borrowers_cursors(make, monkeypatch):
    cursors, connect = [], pymysql.connect

    class Traced:
        def __init__(self, **keywords):
            self.inner = connect(**keywords)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def cursor(self, *args):
            cursors.append(self.inner.cursor(*args))
            return cursors[-1]

    pool = make()
    with monkeypatch.context() as patch:
        patch.setattr(pymysql, "connect", Traced)
        borrow(pool, "select 1")
    borrow(pool, "select 2")
    assert [each._executed for each in cursors] == ["select 1", "select 2"]
