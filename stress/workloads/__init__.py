"""The workloads. Each listed here is `workload(run, mode)`, and runs on both kinds of pool.

`budget`, `django` and `scaling` are run by commands of their own.
"""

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
