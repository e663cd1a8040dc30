"""What the kit says that a statement leaves behind, against what PostgreSQL then shows."""

import random
import re
import sys

import psycopg
import pytest

from shardpool.adapters.sql import CHANGES_SESSION, LOCKS, WRITES
from shardpool.adapters.sql.postgresql import PostgreSQL

pytestmark = pytest.mark.servers

SCHEMA = """
create table audited (n int); create table parent (id int primary key);
create table child (id int references parent on delete cascade);
create table stamped (n int, at timestamptz); create table "Odd ""one" ("update" int);
create table split (n int) partition by range (n);
create table part partition of split default;
create function set_tenant(int) returns text language sql
    as $$ select set_config('app.tenant', $1::text, false) $$;
create function mislabelled() returns text stable language sql as 'select set_tenant(1)';
create function dynamic() returns int language plpgsql
    as $$ begin execute 'se' || 't work_mem = 999'; return 1; end $$;
create function plain_set() returns int language plpgsql
    as $$ begin if true then set work_mem = 998; end if; return 1; end $$;
create function atomic_body() returns text language sql begin atomic select set_tenant(7); end;
create function by_default(t text default set_tenant(8)) returns text language sql as 'select t';
create function locking(items) returns text language sql as 'select pg_advisory_lock(5)::text';
create function double(n int) returns int language plpgsql
    as $$ declare twice numeric(9) := n * 2; begin if (n < 0) then return 0; end if;
    return (twice); end $$;
create function adds() returns int language sql as 'insert into items values (1) returning n';
create procedure sets() language sql as 'select set_tenant(2)';
create function mark() returns trigger language plpgsql
    as $$ begin perform set_tenant(3); return null; end $$;
create function stamp() returns trigger language plpgsql
    as $$ begin new.at := now(); return new; end $$;
create trigger mark after insert on audited for each row execute function mark();
create trigger mark after delete on child for each row execute function mark();
create trigger mark after insert on part for each row execute function mark();
create trigger stamp before insert on stamped for each row execute function stamp();
create table defaulted (t text default set_tenant(4));
create view setting as select set_config('app.tenant', 'view', false);
create view nested as select * from setting;
create view writable as select * from audited;
create view harmless as select double(n), random() from items;
create operator ### (function = set_tenant, rightarg = int);
create function step(text, int) returns text language sql as 'select set_tenant($2)';
create aggregate folded(int) (sfunc = step, stype = text);
create domain checked as int check (set_tenant(value) is not null);
create table of_domain (n checked);
insert into items values (1)
"""
STATE = """
select array(select name || setting from pg_settings where source = 'session' order by 1),
    coalesce(current_setting('app.tenant', true), ''), current_user, session_user,
    array(select relname from pg_class where relnamespace = pg_my_temp_schema()),
    array(select objid from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
    array(select pg_listening_channels()), array(select name from pg_prepared_statements),
    array(select name from pg_cursors where is_holdable)
"""
# {text} is any literal. A space may become any comment or white space.
READS = """
select {text}
select n , count ( * ) over ( partition by n ) from items where n in ( 1 , 2 ) and not ( n = 3 )
with a ( x ) as ( select 1 ) , b ( y , z ) as ( select 2 , {text} ) select * from a , b
select distinct on ( n ) lower ( {text} ) from items as i ( n )
( select cast ( 1 as numeric ( 5 , 2 ) ) , {text} :: varchar ( 9 ) ) union all ( select 2 , {text} )
select * from ( values ( 1 ) ) v ( x ) , unnest ( array [ 1 ] ) u ( y ) , harmless
select "update" , double ( 2 ) , coalesce ( {text} , {text} ) from "Odd~""one"
select extract ( year from now ( ) ) , pg_catalog . md5 ( {text} ) from audited , writable
show work_mem
table items
explain ( analyze ) select 1
"""
ORDINARY = """
insert into public . items ( n ) values ( length ( {text} ) ) on conflict do nothing
insert into stamped ( n ) select adds ( )
update items set n = 1 where {text} = {text}
with gone as ( delete from stamped returning n ) select * from gone
select * from items for no key update
select pg_advisory_xact_lock ( 1 ) , set_config ( 'app.tenant' , {text} , true )
set local work_mem = 997
lock items
declare passing cursor for select 1
select adds ( )
"""
CHANGES = """
set work_mem = 996
set session app.tenant = 'x'
set local.looking = 1 ; set role pg_read_all_data
set session authorization pg_read_all_data
set session characteristics as transaction read only
set time zone 'Asia/Tokyo'
select set_config ( 'app.tenant' , 'x' , false )
select set_config ( 'app.tenant' , 'x' , not true )
select "set_config" ( 'app.tenant' , concat ( 'x' , true ) , false )
select U&"s\\0065t_tenant" ( 1 )
select {text} , public . set_tenant ( 5 )
select distinct on ( 1 ) set_tenant ( 5 )
select * from set_tenant ( 5 ) as t ( x )
select mislabelled ( )
select dynamic ( )
select plain_set ( )
select atomic_body ( )
select by_default ( )
select items . locking from items
select ### 1
select folded ( 1 )
select 1 :: checked
insert into of_domain values ( 1 )
select pg_try_advisory_lock ( 1 )
select query_to_xml ( 'select~set_tenant(1)' , true , true , '' )
table nested
insert into audited values ( 1 )
insert into writable values ( 1 )
insert into split values ( 1 )
insert into defaulted default values
with made as ( insert into parent values ( 1 ) ) insert into child values ( 1 ) ; delete from parent
update pg_settings set setting = 995 where name = 'work_mem'
call sets ( )
do 'begin~perform~set_tenant(1);~end'
listen news
prepare named as select 1
create temp table mine ( )
create table pg_temp . mine ( )
select 1 into temp mine
select 1 as update into temp mine
explain analyze create temp table mine as select 1
declare held cursor with hold for select 1
"""
LITERALS = [
    "'plain'",
    "'it''s; set role x; --'",
    "'/* set_tenant(1)'",
    r"E'\'; set role x; \\'",
    "$$; set role x; '$$",
    "$a$ $A$; listen x; $$ $a$",
    "'é\"'",
    "'a'\n'; listen x'",
]
GAPS = [" ", "\n", "\t ", "/**/", " /* ' /* ; set role x; */ \" */ ", " -- '; listen x\n", " --\r"]


@pytest.fixture
def conn(db):
    with psycopg.connect(db.url(), prepare_threshold=None, autocommit=True) as conn:
        conn.execute(SCHEMA)
        yield conn


@pytest.fixture
def catalog(conn):
    (catalog := PostgreSQL()).load(conn.execute(PostgreSQL.QUERY).fetchone()[0])
    return catalog


def disguised(dice, statement):
    words = [
        dice.choice([word, word.upper()]) if word.isalpha() else word for word in statement.split()
    ]
    text = "".join(dice.choice(GAPS) + word for word in words).replace("~", " ")
    return re.sub("{text}", lambda _: dice.choice(LITERALS), text)


def test_the_server_bears_out_each_judgement(conn, catalog):
    dice = random.Random(20)
    reads, ordinary, changes = (each.strip().splitlines() for each in (READS, ORDINARY, CHANGES))
    before, wrong = conn.execute(STATE).fetchone(), set()
    for statement in (reads + ordinary + changes) * 5:
        others = dice.sample(reads, dice.randrange(3))
        text = ";".join(disguised(dice, each) for each in [*others[:1], statement, *others[1:]])
        effects = catalog.effects_of(text)
        with conn.transaction():
            conn.execute(text)
            wrote = conn.execute("select txid_current_if_assigned()").fetchone()[0]
        changed = conn.execute(STATE).fetchone() != before
        assert changed == (statement in changes), text
        if (
            changed != bool(effects & CHANGES_SESSION)
            or (wrote and not effects & (WRITES | LOCKS))
            or (effects == 0) != (statement in reads)
        ):
            wrong.add(statement)
        if changed:
            conn.execute(PostgreSQL.CLEAN)
    assert wrong == set()


def test_a_backslash_is_read_both_ways_as_the_server_may_do_either(conn, catalog):
    for strings, text in (
        ("on", r"select '\'; listen x; --'"),
        ("off", r"select '\''; listen x; --'"),
    ):
        conn.execute(f"unlisten *; set standard_conforming_strings = {strings}")
        conn.execute(text)
        assert conn.execute("select pg_listening_channels()").fetchall() == [("x",)]
        assert catalog.effects_of(text) & CHANGES_SESSION


def test_what_was_defined_since_the_catalog_was_loaded_is_unknown(catalog):
    for text in "select newer(1)", "select distinct on (1) newer(1)", 'select a."in"(1)':
        assert catalog.effects_of(text) & CHANGES_SESSION
    assert PostgreSQL().effects_of("select lower('A')") & CHANGES_SESSION


@pytest.mark.parametrize("piece", ["f(", "f(a,b", "/* ", "$a$ $b", "e'\n", "a.", "x(a),", "(1),"])
def test_the_work_grows_no_faster_than_the_text(piece):
    def steps(repeats):
        counted = []

        def count(frame, event, _):
            counted.append(None)
            return count

        text, usual = "select " + piece * repeats + "f(", sys.gettrace()
        sys.settrace(count)
        try:
            PostgreSQL().effects_of(text)
        finally:
            sys.settrace(usual)
        return len(counted)

    assert steps(1000) <= 11 * steps(100)
