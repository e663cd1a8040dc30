"""The kinds of state that a PostgreSQL session keeps."""

CONFIGURE = "set app.tenant = 'a'; set work_mem = '7MB'; listen configured"
# What a borrower does, and a query that shows it.
ON_THE_SERVER = [
    ("set work_mem = '9MB'", "show work_mem"),
    ("set app.tenant = 'b'", "show app.tenant"),
    ("set client_encoding = latin1", "show client_encoding"),
    ("set default_transaction_read_only = on", "show transaction_read_only"),
    ("set role pg_read_all_data", "select current_user"),
    ("set role none", "select current_user"),
    ("set session authorization pg_read_all_data", "select session_user || current_user"),
    ("create temp table mine ()", "select to_regclass('mine')::text"),
    ("select pg_advisory_lock(1)", "select count(*) from pg_locks where locktype = 'advisory'"),
    ("declare c cursor with hold for select", "select count(*) from pg_cursors where name = 'c'"),
    ("prepare p as select", "select count(*) from pg_prepared_statements where from_sql"),
    ("listen mine", "select array(select pg_listening_channels())"),
    ("unlisten *", "select array(select pg_listening_channels())"),
]
