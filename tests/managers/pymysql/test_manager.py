"""The PyMySQL manager on MySQL and MariaDB, beside SQLAlchemy's QueuePool and DBUtils' PooledDB."""

import itertools
import os
import threading
import warnings
from contextlib import closing, contextmanager, suppress

import pymysql
import pytest
from dbutils.pooled_db import PooledDB
from pymysql.cursors import DictCursor, SSCursor
from sqlalchemy.pool import QueuePool

from shardpool import Pool, PoolError
from shardpool.integrations.wsgi import PoolMiddleware, connection
from shardpool.managers.pymysql import PyMySQL
from tests.support.mysql import ask, run, value
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.threads import on_threads

pytestmark = pytest.mark.servers


@pytest.fixture
def make(db, stack):
    """Gives a pool, of one connection unless told otherwise."""

    def make(size=1, **options):
        pool = Pool(PyMySQL(db.url(), **options), max_total=size, acquire_timeout=10)
        stack.callback(pool.close, wait=5)
        return pool

    return make


@pytest.fixture
def proxy(db, stack):
    return stack.enter_context(Proxy(db.server.port))


def rivals(db, stack, make, **options):
    """Each pool as it comes, with one connection: a function that lends it, and never commits."""
    login = db.login() | options
    ours = make(**options)
    queue_pool = QueuePool(lambda: pymysql.connect(**login), pool_size=1, max_overflow=0)
    pooled_db = PooledDB(pymysql, maxconnections=1, **login)
    stack.callback(queue_pool.dispose)
    stack.callback(pooled_db.close)

    @contextmanager
    def borrow():
        lease = ours.acquire()
        try:
            yield lease.conn
        finally:
            lease.release()

    return {
        "ours": borrow,
        "QueuePool": lambda: closing(queue_pool.connect()),
        "PooledDB": lambda: closing(pooled_db.connection()),
    }


def each(pools, case):
    def outcome(borrow):
        try:
            with borrow() as conn:
                return case(conn)
        except pymysql.Error:
            return "error"

    return {name: outcome(borrow) for name, borrow in pools.items()}


@pytest.mark.parametrize("event", ["restart", "kill", "wait_timeout"])
def test_no_borrower_sees_a_session_that_the_server_has_ended(db, stack, make, event):
    pools = rivals(db, stack, lambda: make(ping_after=None, clean_session=False))
    seconds = 1 if event == "wait_timeout" else 600
    each(pools, lambda conn: run(conn, f"set wait_timeout = {seconds}"))
    ends = {"restart": db.server.restart, "kill": db.kill_sessions}
    ends.get(event, db.wait_for_no_sessions)()
    found = each(pools, lambda conn: value(conn, "select 1"))
    assert found == {"ours": 1, "QueuePool": "error", "PooledDB": 1}


def test_a_forked_child_has_sessions_of_its_own(db, stack, make):
    pools = rivals(db, stack, make)
    parents = each(pools, value)
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of threads
        child = os.fork()
    if child == 0:
        try:
            shared = [name for name, id in each(pools, value).items() if id == parents[name]]
            os.write(writing, " ".join(shared).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as report:
        assert report.read() == "QueuePool PooledDB"
    os.waitpid(child, 0)
    assert each(pools, value)["ours"] == parents["ours"]


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_transaction_left_open_is_rolled_back(db, stack, make, autocommit):
    pools = rivals(db, stack, make, autocommit=autocommit)
    begin = ["begin"] if autocommit else []
    each(pools, lambda conn: run(conn, *begin, "insert into items values (1)"))
    found = each(pools, lambda conn: value(conn, "select count(*) from items"))
    assert found == dict.fromkeys(pools, 0)


def test_a_snapshot_does_not_outlive_its_borrower(db, stack, make):
    pools = rivals(db, stack, make)
    each(pools, lambda conn: run(conn, "select n from items"))
    db.admin(f"insert into {db.name}.items values (1)")
    assert each(pools, lambda conn: value(conn, "select n from items")) == dict.fromkeys(pools, 1)


def test_autocommit_does_not_reach_the_next_borrower(db, stack, make):
    pools = rivals(db, stack, make)
    each(pools, lambda conn: run(conn, "set autocommit = 1"))
    found = each(pools, lambda conn: value(conn, "select @@autocommit"))
    assert found == {"ours": 0, "QueuePool": 1, "PooledDB": 1}


def test_a_connection_lost_in_a_transaction_is_never_replaced_in_silence(db, stack, make):
    def transfer(conn):
        run(conn, "insert into items values (1)")
        db.admin(f"kill {value(conn)}")
        run(conn, "insert into items values (2)")
        conn.commit()
        committed = db.items()
        db.admin(f"delete from {db.name}.items")
        return committed

    found = each(rivals(db, stack, make), transfer)
    assert found == {"ours": "error", "QueuePool": "error", "PooledDB": [2]}


def test_a_quiet_checkout_and_return_send_nothing(db, stack, make, proxy):
    def cost(borrow):
        each({"": borrow}, value)
        before = proxy.sent
        each({"": borrow}, lambda conn: None)
        return proxy.sent - before

    pools = rivals(db, stack, lambda **options: make(ping_after=None, **options), port=proxy.port)
    assert [name for name, borrow in pools.items() if not cost(borrow)] == ["ours"]


def test_a_block_commits_and_an_exception_rolls_back_on_the_same_connection(db, make):
    pool = make()
    with pool.acquire() as conn, conn:
        run(conn, "insert into items values (1)")
        session = value(conn)
    with pytest.raises(pymysql.IntegrityError), pool.acquire() as conn:
        run(conn, "insert into items values (2)", "insert into items values (1)")
    with pytest.raises(KeyError), pool.acquire() as conn:
        run(conn, "insert into items values (3)")
        raise KeyError
    assert (ask(pool), db.items()) == (session, [1])


@pytest.mark.parametrize("mysql_server", ["mariadb"], indirect=True)
def test_a_write_that_returns_rows_is_committed(db, make):
    assert ask(make(), "insert into items values (7) returning n") == 7
    assert db.items() == [7]


@pytest.mark.parametrize("ending", ["signal sqlstate '45000'", "select 1"])
def test_a_transaction_that_a_procedure_began_is_rolled_back(db, make, ending):
    pool = make(autocommit=True)
    body = f"start transaction; insert into items values (1); {ending};"
    db.admin(f"create procedure {db.name}.p() begin {body} end")
    lease = pool.acquire()
    with suppress(pymysql.OperationalError):
        lease.conn.cursor().execute("call p()")
    lease.release()
    assert ask(pool, "select count(*) from items") == 0
    assert pool.metrics().created == 1


def test_a_return_restores_what_configure_left(db, make):
    pool = make(configure=lambda conn: conn.autocommit(True))
    with pytest.raises(KeyError), pool.acquire() as conn:
        conn.autocommit(False)
        run(conn, "insert into items values (1)")
        conn.set_character_set("latin1")
        conn.cursorclass = DictCursor
        raise KeyError
    assert ask(pool, "select concat(0 + @@autocommit, ' ', @@character_set_client)") == "1 utf8mb4"
    assert (db.items(), pool.metrics().created) == ([], 1)


def test_threads_share_the_cap_and_lose_no_commit_through_a_restart(db, make):
    pool, restarted = make(3), threading.Event()

    def work(index):
        numbers, done = itertools.count(index, 8), []

        def write():
            number = next(numbers)
            with pool.acquire() as conn:
                run(conn, f"insert into items values ({number})")
            done.append(number)

        while not restarted.is_set():
            with suppress(pymysql.Error):  # It was in use when the server went.
                write()
        for _ in range(5):
            write()
        return done

    def restart():
        try:
            wait_until(lambda: pool.metrics().acquires > 20, "some work")
            db.server.restart()
        finally:
            restarted.set()

    done = {number for numbers in on_threads(8, work, restart) for number in numbers}
    assert done <= set(db.items())
    assert len(db.sessions()) <= 3


def test_a_ping_that_gets_no_answer_leaves_time_to_dial(make, proxy):
    pool = make(port=proxy.port, ping_after=0)
    first = ask(pool)
    proxy.forget()
    with pool.acquire(2) as conn:
        assert value(conn) != first


def test_connect_timeout_covers_the_greeting_but_no_query(db, proxy):
    manager = PyMySQL(db.url(port=proxy.port), connect_timeout=0.3)
    proxy.silence()
    with pytest.raises(pymysql.OperationalError, match="timed out") as raised:
        manager.connect()
    assert manager.retryable(raised.value)
    proxy.resume()
    with closing(manager.connect()) as conn:
        assert value(conn, "select sleep(0.5)") == 0


def test_a_full_account_makes_callers_wait_for_a_return(db):
    with db.account(limits="with max_user_connections 1") as login, Pool(PyMySQL(**login)) as pool:
        lease = pool.acquire()
        session = value(lease.conn)

        def give_back():
            wait_until(lambda: pool.metrics().connect_failures > 1, "a second refusal")
            lease.release()

        assert on_threads(1, lambda _: ask(pool), give_back) == [session]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"password": "hunter2"}, "Access denied"), ({"database": "absent"}, "Unknown database")],
)
def test_a_refused_login_is_not_waited_out(db, options, cause):
    manager = PyMySQL(db.url(), **options)
    with pytest.raises(pymysql.OperationalError, match=cause) as raised:
        manager.connect()
    assert not manager.retryable(raised.value)


@pytest.mark.parametrize("caught", [False, True])
def test_a_demoted_server_retires_every_connection(db, make, caught):
    with db.account() as login:
        pool = make(2, **login)
        with pool.acquire() as one, pool.acquire() as other:
            before = {value(one), value(other)}
        with db.server_setting("read_only", 1), suppress(pymysql.OperationalError):
            with pool.acquire() as conn, suppress(*[pymysql.OperationalError] * caught):
                run(conn, "insert into items values (1)")
        with pool.acquire() as one, pool.acquire() as other:
            assert not before & {value(one), value(other)}


def test_a_request_that_caught_a_deadlock_fails_and_names_it(db, make):
    db.admin(f"insert into {db.name}.items values (1), (2)")
    pool = make(2)

    def app(environ, start_response):
        conn = connection(environ)
        with pool.acquire() as heavier:
            run(heavier, "insert into items values (3), (4), (5)", "delete from items where n = 1")
            run(conn, "delete from items where n = 2")

            def cross(index):
                with suppress(pymysql.OperationalError):
                    run([conn, heavier][index], f"delete from items where n = {index + 1}")

            on_threads(2, cross)
        start_response("200 OK", [])
        return []

    with pytest.raises(PoolError, match=r"not committed.*Deadlock"):
        PoolMiddleware(app, pool)({}, lambda *_: None)


@pytest.mark.parametrize("password", ["pä€", lambda: "pä€"], ids=["text", "function"])
def test_a_password_keyword_is_sent_in_utf_8_like_that_of_a_url(db, make, password):
    with db.account("pä€") as login:
        assert ask(make(user=login["user"], password=password), "select 1") == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda conn: conn.begin(),
        lambda conn: conn.close(),
        lambda conn: conn.autocommit(False),
        lambda conn: conn.set_character_set("latin1"),
        lambda conn: setattr(conn, "cursorclass", DictCursor),
        lambda conn: conn.query("select 1", unbuffered=True),
        lambda conn: run(conn, "select nothing"),
    ],
    ids=["begin", "close", "autocommit", "characters", "cursorclass", "unread", "error"],
)
def test_a_return_skips_its_hooks_only_while_they_have_nothing_to_do(db, use):
    manager = PyMySQL(db.url(), autocommit=True)
    conn = manager.connect()
    is_clean = manager.fast_path(conn).is_clean
    value(conn)
    before = is_clean(conn)
    with suppress(pymysql.OperationalError):
        use(conn)
    assert (before, is_clean(conn)) == (True, False)
    manager.disconnect(conn)


def test_a_block_that_lost_its_connection_does_not_reconnect_or_end_cleanly(db, make):
    pool = make()
    with pytest.raises(pymysql.OperationalError, match="not committed"), pool.acquire() as conn:
        run(conn, "insert into items values (1)")
        db.kill_sessions()
        with warnings.catch_warnings(action="ignore"):
            with pytest.raises(pymysql.OperationalError, match="does not reconnect"):
                conn.ping(reconnect=True)
    assert ask(pool, "select count(*) from items") == 0


def test_closing_inside_the_block_is_no_error_and_take_gives_an_ordinary_connection(make):
    pool = make()
    with pool.acquire() as conn:
        conn.close()
    with pool.acquire().take() as conn:
        assert isinstance(conn, pymysql.Connection)
    assert not conn.open


def test_a_reply_that_was_cut_short_never_reaches_the_next_borrower(make):
    pool = make()
    with pytest.raises(PoolError, match="ValueError"), pool.acquire() as conn:
        run(conn, "insert into items values (1)")
        conn.decoders[pymysql.FIELD_TYPE.VAR_STRING] = int
        with pytest.raises(ValueError):
            conn.query("select 'one' union select 'two'")
    assert ask(pool, "select 'mine'") == "mine"


def test_a_connection_with_rows_still_to_come_is_closed(make):
    pool = make()
    with pytest.raises(pymysql.ProgrammingError, match="SSCursor"), pool.acquire() as conn:
        cursor = conn.cursor(SSCursor)
        cursor.execute("select 1 union select 2")
    with pytest.raises(pymysql.InterfaceError, match="gone back"):
        cursor.fetchone()
    cursor.close()
    with pool.acquire() as conn, conn.cursor(SSCursor) as cursor:
        cursor.execute("select 3 union select 4")
        assert cursor.fetchone() == (3,)
    ask(pool)
    assert pool.metrics().created == 2


def test_what_the_hooks_do_is_committed_and_a_failed_check_gives_another(db, make):
    numbers = iter(range(1, 9))

    def write(conn):
        run(conn, f"insert into items values ({next(numbers)})")

    def check(conn):
        raise ConnectionError

    pool = make(configure=write, reset=write, check=check)
    assert ask(pool) != ask(pool)
    assert db.items() == [1, 2, 3, 4]


def test_a_clean_session_is_as_configure_left_it(db, make):
    pool = make(
        collation="utf8mb4_bin",
        init_command="set @init = 1",
        configure=lambda conn: run(conn, "set @tenant = 'nobody'"),
    )
    state = """select concat_ws(' ', connection_id(), database(), @init, @tenant, @other,
        @@autocommit, @@sql_mode, @@collation_connection, is_free_lock('mine'))"""
    before = ask(pool, state)
    with pool.acquire() as conn:
        run(conn, "set @init = 2, @tenant = 'acme', @other = 3", "do get_lock('mine', 0)")
        run(conn, "create temporary table items (m int)", "set names latin1", "use mysql")
        run(conn, "set autocommit = 1", "set sql_mode = 'NO_BACKSLASH_ESCAPES'")
    with pool.acquire() as conn, conn.cursor() as cursor:
        cursor.execute("select %s, count(n) from items", ["a\\'b"])
        assert cursor.fetchone() == ("a\\'b", 0)
    assert ask(pool, state) == before
