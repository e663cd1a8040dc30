"""The states that both engines know. The native one keeps their numbers, so compare with `==`."""

from enum import IntEnum


class ConnectionState(IntEnum):
    IDLE = 0  # a shard has it, and nobody is using it
    LEASED = 1
    PARKED = 2  # in the reservoir
    CLOSING = 3
    GONE = 4  # closed, or given away


class WaiterState(IntEnum):
    NEW = 0
    QUEUED = 1  # a limit keeps it waiting
    EXPECTING = 2  # a dial, or a transfer from another loop, is under way for it
    GRANTED = 3  # its lease has a connection, which is yet to be checked
    DIALLED = 4  # the same, but straight from its own dial, so no check is needed
    CHECKING = 5  # the manager has that connection, or has rejected it
    REFUSED = 6
    DONE = 7  # its caller has gone, with a lease or without


IN_QUEUE = WaiterState.QUEUED, WaiterState.EXPECTING
