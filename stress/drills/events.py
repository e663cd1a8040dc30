"""The events. Each takes a stage, which has a backend's servers and relay, and the load."""

import time

SILENCE = 5  # seconds after which a client's TCP gives up on a flow that gets no answer


def _stop_for(stage, seconds):
    stage.server.stop()
    time.sleep(seconds)
    stage.server.start()


def restart(stage, load):
    """The server is down for 2 s."""
    _stop_for(stage, 2)


def outage(stage, load):
    """The server is down for 20 s."""
    _stop_for(stage, 20)


def full(stage, load):
    """The server ends every session, and for 5 s admits only 2, while 4 are wanted."""
    with stage.admitting(2):
        time.sleep(5)


def _fall_idle(load):
    load.pause()
    time.sleep(1.5)


def nat(stage, load):
    """The load pauses, and a NAT forgets the idle flows. New ones work."""
    _fall_idle(load)
    stage.relay.forget(give_up_after=SILENCE)
    load.resume()


def partition(stage, load):
    """The same, and for 8 s new flows get no answer either."""
    _fall_idle(load)
    stage.relay.forget(new_too=True, give_up_after=SILENCE)
    load.resume()
    time.sleep(8)
    stage.relay.resume()


def failover(stage, load):
    """The address moves to a new primary. The old one stays up, read-only."""
    stage.relay.target = stage.successor.port
    stage.demote()


EVENTS = {event.__name__: event for event in (restart, outage, full, nat, partition, failover)}
