"""The workloads. Each is `workload(trial, side)`, and runs on both `Pool` and `AsyncPool`."""

from .executor import threadpool
from .groups import groups
from .interruptions import cancellation, signals
from .load import churn, crowd, reservoir, skewed, steady, wakeups
from .network import fork, restart, silence
from .outages import flapping, full, hanging
from .parallel import mapping, nesting
from .races import close, faults, invalidate

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        steady, skewed, crowd, churn, wakeups, reservoir, faults, cancellation, invalidate, close,
        signals, fork, restart, silence, flapping, full, hanging, threadpool, mapping, nesting,
        groups,
    )
}  # fmt: skip
