"""Every decision of a pool, free of I/O and shared by `Pool` and `AsyncPool`.

`Core` holds the state transitions, which run under one lock. The flows are the procedures between
them, which call the manager outside it. A driver runs both, blocking or awaiting as it must.
"""
