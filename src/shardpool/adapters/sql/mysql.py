"""The effects of MySQL's and MariaDB's statements."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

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

__all__ = ["MySQL"]

_LETTER = r"[^\x00-#%-/:-@\[-^`{-\x7f\xa0]"  # or a digit. In Latin-1, A0 is a space.
_QUOTED_NAME = r'(?:`[^`]*+`?)++|(?:"(?:[^"\\]++|\\.?)*+"?)++'
_DASHES = r"--(?![!-~\x80-\U0010ffff])"
_COMMENT = r"/\*(?!M?!)"  # The server runs what is in /*! */, and MariaDB what is in /*M! */ too.

# It captures all but strings, comments and whole numbers. What is left unclosed takes the rest of
# the text, so that no part is read twice.
_CODE = re.compile(
    rf"'(?:[^'\\]++|\\.?)*+'?|(?:#|{_DASHES})[^\n]*+|{_COMMENT}.*?(?:\*/|\Z)"
    rf"""|((?:[^'"`#/\-0-9]++|{_QUOTED_NAME}|(?!{_DASHES})-|(?!{_COMMENT})/"""
    rf"|(?<={_LETTER})[0-9]++|[0-9]++(?={_LETTER}))++)|[0-9]++",
    re.DOTALL,
)
_TOKEN = re.compile(
    rf"{_LETTER}++|{_QUOTED_NAME}|/\*m?![0-9]*+|--(?={_LETTER})|@@|:=|[^ \t-\r\xa0]", re.DOTALL
)
# A token whose meaning depends on the server's version, its character set or its `sql_mode`.
_AMBIGUOUS = re.compile(r'/\*|--|[\[\\$]|".*\\"', re.DOTALL)

_QUERIES = word_set("( select with table values do show explain describe desc")
_WRITING = word_set("insert replace update delete")
_DEFINING = word_set("create alter drop rename")
_COMMITTING = _DEFINING | word_set("truncate lock grant revoke optimize repair flush")
_ENDINGS = word_set("work and no chain")  # after COMMIT or ROLLBACK
_RECALLING_FUNCTIONS = word_set("last_insert_id found_rows row_count")
_RECALLING_VARIABLES = word_set("last_insert_id identity warning_count error_count")
_SEQUENCES = word_set("nextval currval")

_UNSAFE_IN_BODY = word_set("@ call temporary execute")
_BEFORE_STATEMENT = word_set("; then do")
_HAVE_SET_CLAUSE = word_set("update insert replace signal resignal")

# A word before a parenthesis calls a function that may do anything, unless it follows one of the
# first, as the name of a table does, or is one of the second.
_BEFORE_NAME = word_set("into insert replace ignore as with recursive")
_HARMLESS = word_set("""
    against all and any as between binary by case columns distinct div do else elseif escape except
    exists explain from having high_priority in index intersect interval join key lateral like match
    not of on or over partition regexp return rlike rollup row select some straight_join then union
    until using value values when where while xor
    bigint bit char character datetime dec decimal double enum float int integer mediumint nchar
    numeric smallint tinyint varbinary varchar
    cast coalesce convert default greatest if ifnull isnull least nullif
    avg bit_and bit_or bit_xor count group_concat grouping max min std stddev stddev_pop stddev_samp
    sum var_pop var_samp variance cume_dist dense_rank first_value lag last_value lead median
    nth_value ntile percent_rank percentile_cont percentile_disc rank row_number any_value
    abs acos asin atan atan2 bit_count ceil ceiling conv cos cot crc32 degrees exp floor ln log
    log10 log2 mod pi pow power radians rand round sign sin sqrt tan truncate
    ascii bin bit_length char_length character_length charset chr coercibility collation concat
    concat_ws elt export_set field find_in_set format from_base64 hex insert instr lcase left length
    locate lower lpad ltrim make_set mid oct octet_length ord position quote regexp_instr
    regexp_like regexp_replace regexp_substr repeat replace reverse right rpad rtrim soundex space
    strcmp substr substring substring_index to_base64 trim ucase unhex upper weight_string
    adddate addtime convert_tz curdate current_date current_time current_timestamp curtime date
    date_add date_format date_sub datediff day dayname dayofmonth dayofweek dayofyear extract
    from_days from_unixtime get_format hour last_day localtime localtimestamp makedate maketime
    microsecond minute month monthname now period_add period_diff quarter sec_to_time second
    str_to_date subdate subtime sysdate time time_format time_to_sec timediff timestamp timestampadd
    timestampdiff to_days to_seconds unix_timestamp utc_date utc_time utc_timestamp week weekday
    weekofyear year yearweek
    json_array json_array_append json_array_insert json_arrayagg json_compact json_contains
    json_contains_path json_depth json_equals json_exists json_extract json_insert json_keys
    json_length json_merge json_merge_patch json_merge_preserve json_object json_objectagg
    json_overlaps json_pretty json_query json_quote json_remove json_replace json_schema_valid
    json_search json_set json_table json_type json_unquote json_valid json_value
    point mbrcontains mbrintersects mbrwithin st_area st_asbinary st_asgeojson st_astext st_aswkb
    st_buffer st_centroid st_contains st_distance st_distance_sphere st_geomfromgeojson
    st_geomfromtext st_geomfromwkb st_intersects st_length st_srid st_within st_x st_y
    aes_decrypt aes_encrypt compress md5 random_bytes sha sha1 sha2 uncompress bin_to_uuid is_uuid
    uuid uuid_short uuid_to_bin inet6_aton inet6_ntoa inet_aton inet_ntoa is_ipv4 is_ipv6
    benchmark connection_id current_role current_user database is_free_lock is_used_lock schema
    session_user sleep system_user user version last_insert_id found_rows row_count
""")

# Rows are names, their SQL (empty if the account may not read it), and whether only writes run it.
_QUERY = """
select table_name, view_definition, '', 0 from information_schema.views
    where table_schema not in ('sys', 'mysql', 'information_schema')
union all select routine_name, routine_definition, concat(sql_mode), 0
    from information_schema.routines where routine_type = 'FUNCTION' and routine_schema <> 'sys'
union all select event_object_table, action_statement, concat(sql_mode), 1
    from information_schema.triggers
limit 18446744073709551615
"""


class MySQL(Catalog):
    """Whenever `claim_load()` says so, run `QUERY` and give its rows to `load`."""

    QUERY = _QUERY

    def effects_of(self, sql: str | bytes, *, backslash_escapes: bool = True) -> int:
        """Drivers put values into the text, so it is remembered without them."""
        return super().effects_of(_code(sql, backslash_escapes))

    def commits_first(self, sql: str | bytes) -> bool:
        """Whether the server commits before it runs this text, so that an error undoes nothing."""
        tokens = _TOKEN.findall(_code(sql, True).lower())
        return bool(_COMMITTING.intersection(tokens[:1])) and "temporary" not in tokens[:4]

    def load(self, rows: Iterable[Sequence[Any]]) -> None:
        definitions = [Definition("sys", CHANGES_SESSION)]  # Its views set user variables.
        for name, body, mode, on_write in rows:
            bodies: list[str | int] = [UNKNOWN]
            if body:
                bodies = [_code(body, "NO_BACKSLASH_ESCAPES" not in mode)]
                if "'" in body:  # MySQL drops the escapes in strings, so any part may be code.
                    bodies.append(re.sub(r"""['"\\]""", " ", body))
            definitions += [Definition(name.lower(), each, on_write in (1, "1")) for each in bodies]
        self.define(definitions)

    def _readings(self, text: str) -> Iterator[list[str]]:
        yield _TOKEN.findall(text.lower())

    def _of_statement(self, tokens: list[str], names: Mapping[str, int]) -> int:
        command, rest = tokens[0], tokens[1:]
        effects = _of_query(tokens, names)
        if command in _QUERIES:
            shows = command == "show" and {"warnings", "errors", "variables"}.intersection(rest)
            return effects | (RECALLS if shows else 0)
        if command in _WRITING:
            return effects | WRITES
        if command in ("commit", "rollback") and (_ENDINGS.issuperset(rest) or "to" in rest):
            return effects | (COMMITS if command == "commit" else ROLLS_BACK)
        if tokens in (["begin"], ["begin", "work"]) or tokens[:2] == ["start", "transaction"]:
            return effects | COMMITS | LOCKS
        if command in ("savepoint", "release"):
            return effects | LOCKS
        if command == "use" or (command == "set" and rest[:1] != ["statement"]):
            return effects | CHANGES_SESSION
        if command in _DEFINING:
            return effects | UNKNOWN | (0 if "temporary" in rest[:3] else CHANGES_SCHEMA)
        return UNKNOWN | RECALLS

    def _of_body(self, tokens: list[str], names: Mapping[str, int]) -> int:
        if _UNSAFE_IN_BODY.intersection(tokens) or not _sets_only_its_own(tokens):
            return UNKNOWN | RECALLS
        return _of_query(tokens, names)


def _code(sql: str | bytes, backslash_escapes: bool) -> str:
    text = sql if isinstance(sql, str) else sql.decode(errors="replace")
    return " ".join(_CODE.findall(text if backslash_escapes else text.replace("\\", "\\\\")))


def _of_query(tokens: list[str], names: Mapping[str, int]) -> int:
    """The effects of its clauses, and of its calls of functions that are not among `names`."""
    words = set(tokens)
    effects = RECALLS if "@@" in words and words & _RECALLING_VARIABLES else 0
    if any(map(_AMBIGUOUS.match, words)) or words & _SEQUENCES:
        effects |= UNKNOWN | RECALLS
    if {"@", ":="} <= words:
        effects |= CHANGES_SESSION
    for at, (before, token) in enumerate(pairwise(["", *tokens, ""])):
        if token == "(":
            if unquoted(before) in _RECALLING_FUNCTIONS:
                effects |= RECALLS
            if unquoted(before) not in names and _is_unknown_call(tokens, at):
                effects |= UNKNOWN
        elif before in ("insert", "replace"):  # and no parenthesis, so not the function
            effects |= WRITES
        elif token in ("update", "share") and before.endswith(("for", "in")):
            effects |= LOCKS
        elif token in ("update", "delete"):
            effects |= WRITES
        elif token == "@" and before.endswith("into"):  # A number may touch it, as in 1e1into.
            effects |= CHANGES_SESSION
        elif token == "value" and before == "next":
            effects |= UNKNOWN
    return effects


def _is_unknown_call(tokens: list[str], at: int) -> bool:
    """Whether the parenthesis `at` that place may open the arguments of a doubtful function."""
    word = tokens[at - 1] if at else "("
    if word.isascii() and not (word[0].isalnum() or word[0] in '_`"'):
        return False
    start = at - 1
    while start >= 2 and tokens[start - 1] == ".":
        start -= 2
    if (start == at - 1 and word in _HARMLESS) or (start and tokens[start - 1] in _BEFORE_NAME):
        return False
    end = at + 1  # The columns of a later query in a WITH are names alone, and AS ( follows.
    while tokens[end + 1 : end + 2] == [","] and tokens[end] != "(":
        end += 2
    return tokens[end + 1 : end + 4] != [")", "as", "("]


def _sets_only_its_own(tokens: list[str]) -> bool:
    """Whether each SET in a body is a clause, or assigns to the new row or a declared variable."""
    own, listing, has_clause, depth = {"new"}, "", False, 0
    for before, token in pairwise(["", *tokens]):
        depth += (token == "(") - (token == ")")
        if depth == 0 and listing and before in (listing, ","):
            if listing == "declare":
                own.add(unquoted(token))
            elif unquoted(token) not in own:
                return False
        if token == ";":
            listing = ""
        if token in _BEFORE_STATEMENT:
            has_clause = False
        elif before in _HAVE_SET_CLAUSE and depth == 0:
            has_clause = True
        if token == "declare" or (token == "set" and not has_clause and before != "character"):
            listing = token
    return True
