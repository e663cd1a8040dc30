"""The effects of PostgreSQL's statements."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, starmap

from .catalog import Catalog, Definition, unquoted, word_set
from .effects import (
    CHANGES_SCHEMA,
    CHANGES_SESSION,
    COMMITS,
    LOCKS,
    RECALLS,
    ROLLS_BACK,
    UNKNOWN,
    WRITES,
)

__all__ = ["PostgreSQL", "FORGET_SEQUENCES", "FORGET_UNLESS_USED"]

FORGET_SEQUENCES = "DISCARD SEQUENCES"
"""Keeps `lastval()` and `currval()` from giving an earlier borrower's values."""

FORGET_UNLESS_USED = """DO $$ BEGIN IF NOT EXISTS (
    SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class c ON c.oid = relation
    WHERE pid = pg_backend_pid() AND relkind = 'S') THEN DISCARD SEQUENCES; END IF; END $$"""
"""The same, unless the open transaction has used a sequence, which it would have locked."""


def _scanner(plain_string: str) -> re.Pattern[str]:
    """What is left unclosed takes the rest of the text, so that no part is read twice."""
    comment = r"/\*(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/"
    for _ in range(8):  # Comments nest. A deeper one is not understood.
        comment = rf"/\*(?:[^*/]++|\*(?!/)|/(?!\*)|{comment})*+\*/"
    line_comment, letter = r"--[^\n\r]*+", r"[^\x00-@\[-^`{-\x7f]"
    continued = rf"(?:[ \t\n\r\f\v]|{line_comment})++{_ESCAPED_STRING}"
    return re.compile(
        rf"[ \t\n\r\f\v]++|{line_comment}|{comment}"
        rf"|[eE](?P<escaped>(?='))(?:{_ESCAPED_STRING})(?:{continued})*+"
        rf"|(?P<quote>(?=')){plain_string}"
        rf"|(?P<tag>\$(?:{letter}(?:{letter}|[0-9])*+)?\$).*?(?:(?P=tag)|\Z)"
        rf'|(?P<token>/\*.*|[uU]&"|{letter}(?:{letter}|[0-9$])*+|(?:"[^"]*+"?)++|::|[0-9]++|.)',
        re.DOTALL,
    )


_ESCAPED_STRING = r"'(?:[^'\\]++|\\.?|'')*+'?"
_STANDARD = _scanner(r"'[^']*+'?")
_NOT_STANDARD = _scanner(_ESCAPED_STRING)  # with `standard_conforming_strings` off

_QUERIES = word_set("( select values table with insert update delete merge truncate show")
_COMMANDS = {
    **dict.fromkeys(word_set("begin start savepoint release lock fetch move close"), LOCKS),
    **dict.fromkeys(word_set("reset listen unlisten deallocate discard"), LOCKS | CHANGES_SESSION),
    **dict.fromkeys(("commit", "end"), COMMITS),
    **dict.fromkeys(("rollback", "abort"), ROLLS_BACK),
    "notify": WRITES,
}
_WRITING = word_set("insert update delete merge truncate")
_WITHIN_TRANSACTION = word_set("local transaction constraints")  # after SET
_TEMPORARY = word_set("temp temporary pg_temp")

# In a function's body, a statement follows one of the first, and is not harmless if it begins with
# one of the second. A few words tell anywhere.
_BEFORE_STATEMENT = word_set("; begin then else loop atomic")
_UTILITIES = word_set("alter create deallocate discard do drop listen load prepare reset unlisten")
_UNSAFE_IN_BODY = word_set("execute hold") | _TEMPORARY

# A word before a parenthesis calls a function, unless it is one of the first or follows one of the
# second, as the name of a table or a type does.
_KEYWORDS = word_set("""
    all and any array as between by case cast coalesce conflict copy cube distinct else escape
    except exists explain filter first from greatest group grouping having ilike in include
    intersect into join lateral least like limit materialized next not nullif offset on only or
    over repeatable returning rollup row rows select set sets some symmetric then to trim union
    using values when where with zone insert default operator stdin stdout
    force_quote force_null force_not_null
    bit char character dec decimal float interval numeric time timestamp varchar varying
    current_time current_timestamp localtime localtimestamp
    xmlattributes xmlconcat xmlelement xmlforest xmlparse xmlserialize xmltable columns
    json json_array json_arrayagg json_exists json_object json_objectagg json_query json_table
    json_value if elsif while return query perform assert loop
""")
_BEFORE_NAME = word_set("as into with recursive copy ordinality ::")

# The server calls these volatile, but their effects are known.
_VOLATILE = {
    **dict.fromkeys(
        word_set("""
            random random_normal gen_random_uuid uuidv4 uuidv7 clock_timestamp timeofday pg_sleep
            pg_sleep_for pg_sleep_until pg_is_in_recovery pg_relation_size pg_total_relation_size
            pg_table_size pg_indexes_size pg_database_size pg_current_wal_lsn current_query
            pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_blocking_pids system bernoulli
            uuid_generate_v1 uuid_generate_v1mc uuid_generate_v4 gen_random_bytes gen_salt
            pgp_sym_encrypt pgp_pub_encrypt moddatetime suppress_redundant_updates_trigger
            tsvector_update_trigger tsvector_update_trigger_column
        """),
        0,
    ),
    **dict.fromkeys(
        word_set("""
            pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_try_advisory_xact_lock
            pg_try_advisory_xact_lock_shared txid_current pg_current_xact_id set_config
        """),  # The arguments of `set_config` decide the rest.
        LOCKS,
    ),
    **dict.fromkeys(("nextval", "setval", "pg_notify"), WRITES),
    **dict.fromkeys(("lastval", "currval"), RECALLS),
}

# It takes no lock on a user's table, as `pg_get_viewdef` would, so a migration cannot hold it up.
# Objects from 16384 on are the users'. Rows are names, their SQL, and whether only writes run it.
_QUERY = r"""
with calls as (
    select classid, objid, refobjid as function from pg_catalog.pg_depend
        where refclassid = 'pg_catalog.pg_proc'::regclass and refobjid >= 16384
), checks(type, function) as (
    select casttarget, castfunc from pg_catalog.pg_cast where oid >= 16384
    union select contypid, function from calls
        join pg_catalog.pg_constraint c on (classid, objid) = (c.tableoid, c.oid)
), uses(relation, function, on_write) as (
    select tgrelid, tgfoid, true from pg_catalog.pg_trigger where not tgisinternal
    union select ev_class, found[1]::oid, false from pg_catalog.pg_rewrite,
        regexp_matches(ev_action::text, ':(?:op)?funcid (\d+)', 'g') found where oid >= 16384
    union select coalesce(adrelid, conrelid, polrelid), function, polrelid is null from calls
        left join pg_catalog.pg_attrdef a on (classid, objid) = (a.tableoid, a.oid)
        left join pg_catalog.pg_constraint c on (classid, objid) = (c.tableoid, c.oid)
        left join pg_catalog.pg_policy p on (classid, objid) = (p.tableoid, p.oid)
    union select objid, function, true from checks join pg_catalog.pg_depend
        on (refclassid, refobjid, classid)
            = ('pg_catalog.pg_type'::regclass, type, 'pg_catalog.pg_class'::regclass)
), reaches(relation, other, on_write) as (
    select ev_class, refobjid, ev_type <> '1' from pg_catalog.pg_rewrite r
        join pg_catalog.pg_depend on (classid, objid) = (r.tableoid, r.oid)
        where r.oid >= 16384 and refclassid = 'pg_catalog.pg_class'::regclass
    union select inhparent, inhrelid, true from pg_catalog.pg_inherits
    union select confrelid, conrelid, true from pg_catalog.pg_constraint
        where contype = 'f' and (confdeltype not in ('a', 'r') or confupdtype not in ('a', 'r'))
), definitions(name, body, on_write) as (
    select proname, case
            when p.oid >= 16384 and lanname in ('sql', 'plpgsql') and prosrc <> '' then prosrc
            when provolatile <> 'v' then '' end, false
        from pg_catalog.pg_proc p join pg_catalog.pg_language l on l.oid = prolang
    union select relname, quote_ident(proname) || '()', on_write from uses
        join pg_catalog.pg_class c on c.oid = relation and relkind <> 'm'
        join pg_catalog.pg_proc p on p.oid = function
    union select c.relname, quote_ident(o.relname), on_write from reaches
        join pg_catalog.pg_class c on c.oid = relation and relkind <> 'm'
        join pg_catalog.pg_class o on o.oid = other and other <> relation
    union select relname, null, true from pg_catalog.pg_class
        where relnamespace = pg_my_temp_schema()
    union select oprname, quote_ident(proname) || '()', false from pg_catalog.pg_operator o
        join pg_catalog.pg_proc p on p.oid = oprcode where o.oid >= 16384
    union select typname, quote_ident(proname) || '()', false from checks
        join pg_catalog.pg_type t on t.oid = type join pg_catalog.pg_proc p on p.oid = function
    union select caller.proname, quote_ident(p.proname) || '()', false from calls
        join pg_catalog.pg_proc caller on (classid, objid) = (caller.tableoid, caller.oid)
        join pg_catalog.pg_proc p on p.oid = function
)
select json_agg(json_build_array(name, body, on_write))::text from definitions
"""


class PostgreSQL(Catalog):
    """Whenever `claim_load()` says so, run `QUERY` and give its one value to `load`."""

    QUERY = _QUERY

    CLEAN = "DISCARD ALL"
    """Gives a session the state that it had at the login. It cannot run in a transaction."""

    refused_after_loss = COMMITS  # The server itself refuses the rest.

    recalls = False
    """Whether the program has asked for `lastval()` or `currval()`. Any thread sets it."""

    def load(self, answer: str | bytes | None) -> None:
        """None says that the query failed, as it may on a server that only resembles PostgreSQL."""
        if answer is None and self._known.names:
            return
        definitions = [Definition("pg_settings", CHANGES_SESSION, on_write=True)]
        for name, body, on_write in json.loads(answer or "[]"):
            if not body:  # It is compiled, and None if it is volatile.
                body = _VOLATILE.get(name, 0 if body == "" else UNKNOWN)
            definitions.append(Definition(sys.intern(name.lower()), body, on_write))
        self.define(definitions)

    def _readings(self, text: str) -> Iterator[list[str]]:
        for scanner in [_STANDARD, _NOT_STANDARD] if "\\'" in text else [_STANDARD]:
            yield [
                found["token"].lower() if found.lastgroup == "token" else "'"
                for found in scanner.finditer(text)
                if found.lastgroup
            ]

    def _mentions(self, tokens: list[str]) -> Iterable[str]:
        operators = re.findall(r"[-+*/<>=~!@#%^&|`?]+", "".join(tokens))
        return {*super()._mentions(tokens), *operators}

    def _of_statement(self, tokens: list[str], names: Mapping[str, int]) -> int:
        command, words = tokens[0], set(tokens)
        if command in _COMMANDS:
            return _COMMANDS[command]
        if command == "set":
            return _of_set(tokens[1:3])
        if command == "prepare":
            return COMMITS if tokens[1:] == ["transaction", "'"] else LOCKS | CHANGES_SESSION
        if command in ("create", "alter", "do"):
            return UNKNOWN if _TEMPORARY & set(tokens[:4]) else UNKNOWN | CHANGES_SCHEMA
        if "into" in words and any(starmap(_makes_a_table, pairwise(tokens))):
            return UNKNOWN
        if command == "explain" and not words & {"create", "declare", "execute", "refresh"}:
            return _of_query(tokens, names)
        if command == "declare":
            held = ("with", "hold") in pairwise(tokens)
            return _of_query(tokens, names) | LOCKS | (CHANGES_SESSION if held else 0)
        if command == "call" or (command == "copy" and tokens[1:2] != ["("] and "from" in words):
            return _of_query(tokens, names) | WRITES
        return _of_query(tokens, names) if command in _QUERIES or command == "copy" else UNKNOWN

    def _of_body(self, tokens: list[str], names: Mapping[str, int]) -> int:
        effects = UNKNOWN if _UNSAFE_IN_BODY.intersection(tokens) else _of_query(tokens, names)
        for at, (before, word) in enumerate(pairwise([";", *tokens])):
            if before not in _BEFORE_STATEMENT:
                continue
            if word == "set":
                effects |= _of_set(tokens[at + 1 : at + 3])
            elif word in _UTILITIES:
                effects |= UNKNOWN
            elif word in ("lock", "open", "notify", "refresh"):
                effects |= LOCKS | WRITES
        return effects


def _makes_a_table(first: str, second: str) -> bool:
    """Whether two words in a row belong to a SELECT INTO."""
    if first == "into":
        return second in _TEMPORARY or second in ("local", "global")
    return second == "into" and first not in ("insert", "merge")


def _of_set(after: list[str]) -> int:
    local = len(after) == 2 and after[0] in _WITHIN_TRANSACTION and after[1] != "."
    return LOCKS if local else LOCKS | CHANGES_SESSION


def _of_query(tokens: list[str], names: Mapping[str, int]) -> int:
    """The effects of its clauses, and of its calls of functions that are not among `names`."""
    effects, closed, opened_by = 0, "", []
    for at, (before, token) in enumerate(pairwise(["", *tokens])):
        if token == "(":
            opened_by.append(name := unquoted(before))
            if name not in names and _is_call(tokens, at, closed):
                effects |= UNKNOWN
        elif token == ")":
            closed = opened_by.pop() if opened_by else ""
            if closed == "set_config" and tokens[at - 2 : at] != [",", "true"]:
                effects |= CHANGES_SESSION
        elif token in ("update", "share") and before in ("for", "key"):
            effects |= LOCKS
        elif token in _WRITING:
            effects |= WRITES
        elif token == 'u&"' or token.startswith("/*"):  # an escaped name; a comment too deep
            effects |= UNKNOWN
    return effects


def _is_call(tokens: list[str], at: int, closed: str) -> bool:
    """Whether the parenthesis `at` that place may open a function's arguments.

    `closed` is the word that stood before the latest pair of parentheses.
    """
    word = tokens[at - 1] if at else "("
    if not (word[0].isalpha() or word[0] in '_"' or not word.isascii()):
        return False
    start = at - 1
    while start >= 2 and tokens[start - 1] == ".":
        start -= 2
    if start == at - 1 and word in _KEYWORDS:
        return False
    before = tokens[start - 1] if start else ""
    if before in _BEFORE_NAME or (before == ")" and closed not in ("on", "operator")):  # an alias
        return False
    end = at + 1  # The columns of a later query in a WITH are names alone, and AS ( follows.
    while tokens[end + 1 : end + 2] == [","] and tokens[end] != "(":
        end += 2
    return before != "," or tokens[end + 1 : end + 4] != [")", "as", "("]
