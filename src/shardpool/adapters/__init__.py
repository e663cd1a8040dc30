"""The kit for writing a manager, or an adapter for a framework. Ours use nothing else."""

from .._config import Duration, callback, count, flag, seconds, time_limit
from .._manager import Outdated
from .._runtime.fork import PerProcess, keep_forever, process_mark
from .._runtime.steps import Steps, await_steps, run_steps
from .._runtime.tls import recover_from_tls
from ._any_driver import check_connection, closing_fully, cut_off_if_silent, shutdown_of, socket_of
from ._borrowing import acquire, begin, drain, follow_job, pin, report_error, require_commit
from ._dialing import CONNECT_TIMEOUT, RetriesOutages, libpq_timeout, retryable
from ._from_loop import TaskLease
from ._liveness import LONGEST_PING, ping_is_due, ping_threshold, ping_timeout, ping_waits, watch
from ._loop_loans import LoopLoans, close_soon, drop
from ._outdated import OutdatedErrors, Spent
from ._pep249 import PEP249Guard
from ._proxy import Guard
from ._sessions import SessionRules
from ._settings import SETTINGS, TUNING, all_from_text, from_text, pool_keywords, unwrap
from ._urls import clean_url, connection_string, dialing, read_url
from ._workers import WorkerGroup

__all__ = [
    "Duration",
    "seconds",
    "time_limit",
    "count",
    "flag",
    "callback",
    "TUNING",
    "SETTINGS",
    "pool_keywords",
    "from_text",
    "all_from_text",
    "unwrap",
    "clean_url",
    "read_url",
    "connection_string",
    "dialing",
    "SessionRules",
    "CONNECT_TIMEOUT",
    "libpq_timeout",
    "retryable",
    "RetriesOutages",
    "Outdated",
    "OutdatedErrors",
    "Spent",
    "report_error",
    "LONGEST_PING",
    "watch",
    "ping_threshold",
    "ping_timeout",
    "ping_is_due",
    "ping_waits",
    "cut_off_if_silent",
    "check_connection",
    "closing_fully",
    "socket_of",
    "shutdown_of",
    "Guard",
    "PEP249Guard",
    "recover_from_tls",
    "acquire",
    "drain",
    "pin",
    "follow_job",
    "begin",
    "require_commit",
    "TaskLease",
    "LoopLoans",
    "drop",
    "close_soon",
    "Steps",
    "run_steps",
    "await_steps",
    "PerProcess",
    "process_mark",
    "keep_forever",
    "WorkerGroup",
]
